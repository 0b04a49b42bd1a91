"""What the kernels for rows do with an epilogue's values: store them, cast them, or sum them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.backends.base import FP8
from jax_ep._src.experts.forms import Epilogue, cut
from jax_ep._src.experts.hopper import casts, instructions
from jax_ep._src.experts.hopper.base import ALIGN, HALF, STEP, TILE_M, Ref, div
from jax_ep._src.experts.hopper.writer import Writer


@dataclasses.dataclass(frozen=True)
class Results:
    """The outputs are the arrays, the scales of those that are cast, and each chunk's row sums."""

    epilogue: Epilogue
    dtype: Any
    shape: Sequence[int]
    # The columns that the epilogue takes at a time.
    chunk: int

    @property
    def _casts(self) -> int:
        fp8 = self.epilogue.fp8
        return self.epilogue.casts if fp8 and fp8.block == self.chunk == casts.BLOCK else 0

    def types(self, columns: int) -> list[jax.ShapeDtypeStruct]:
        """For tiles that cover so many columns."""
        pairs = zip(self.shape, (ALIGN, STEP), strict=True)
        padded = tuple(max(size + -size % multiple, TILE_M) for size, multiple in pairs)
        dtypes = [FP8] * self._casts + [self.dtype] * (self.epilogue.results - self._casts)
        vectors = jax.ShapeDtypeStruct(
            (columns // self.chunk, casts.scales_length(self.shape[0])), "float32"
        )
        arrays = [jax.ShapeDtypeStruct(padded, dtype) for dtype in dtypes]
        return arrays + [vectors] * (self._casts + self.epilogue.sums_rows)

    def store(
        self,
        arguments: Sequence[Array],
        outputs: Sequence[Ref],
        writer: Writer,
        rows: Sequence[Array],
        column: Array,
    ) -> None:
        """Runs the epilogue on a chunk. `rows` is its first row, and the range to store."""
        (origin, *own), count = rows, self.epilogue.results

        def within(value: Array) -> Array:
            """Columns past the last must not count in a sum or a scale."""
            if self.shape[1] % self.chunk == 0:
                return value
            columns = plgpu.broadcasted_iota(jnp.int32, value.shape, 1, layout=plgpu.Layout.WGMMA)
            return jnp.where(columns < self.shape[1] - column, value, jnp.zeros_like(value))

        def store_vector(vector: Array, output: Ref) -> None:
            place = output.at[div(column, self.chunk), pl.ds(origin, HALF)]
            instructions.store_range(place, vector, *own)

        values = self.epilogue(*arguments)
        sums = [within(value).sum(axis=1) for value in values[count:]]
        # Without the barrier, float32 intermediates stay live across the stores, and spill.
        values, sums = lax.optimization_barrier(
            ([v.astype(self.dtype) for v in values[:count]], sums)
        )
        for vector in sums:
            store_vector(vector, outputs[-1])
        for index, value in enumerate(values):
            if self.epilogue.fp8 and index < self._casts:
                value, scales = casts.by_rows(within(value), self.epilogue.fp8)
                store_vector(scales, outputs[count + index])
            writer.store(value, outputs[index], origin, column, own)

    def of(self, outputs: Sequence[Array]) -> list[Any]:
        """The epilogue's results, from the kernel's outputs."""
        count = self.epilogue.results
        pairs = zip(outputs[: self._casts], outputs[count:], strict=False)
        found: list[Any] = [casts.as_rows(*pair, self.shape) for pair in pairs]
        found += [cut(output, self.shape) for output in outputs[self._casts : count]]
        if self.epilogue.sums_rows:
            sums = cut(outputs[-1], (pl.cdiv(self.shape[1], self.chunk), self.shape[0]))
            found.append(sums.sum(0)[:, None])
        return found
