"""Computes `x @ w` as `w.T @ x.T`, so that the weights are `wgmma`'s left operand.

That operand may come from registers, where packed weights are decoded. And the right one may be as
small as 8 rows, so that a few rows cost no more than reading their weights, in narrow tiles that
spread over all SMs. As in the other kernels, a producer fills a ring of stages for the consumers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.backends.base import FP8
from jax_ep._src.experts.forms import Call, Epilogue, Operands, Unfit, cut, pad
from jax_ep._src.experts.hopper import pipeline
from jax_ep._src.experts.hopper.base import FEW_ROWS, HALF, Ref, div, rem, repeat
from jax_ep._src.experts.hopper.ring import Ring
from jax_ep._src.experts.hopper.transposed import decode, products, ptx, tiles
from jax_ep._src.experts.hopper.transposed.products import ROW_BYTES
from jax_ep._src.experts.hopper.transposed.ptx import SWIZZLED, Registers, each
from jax_ep._src.experts.hopper.transposed.stores import Stores
from jax_ep._src.experts.hopper.transposed.tiles import Tile, Tiling
from jax_ep._src.experts.operand import COLUMNS, FOUR_BITS, HALVES, STEP, Format, Operand
from jax_ep._src.fp8 import Fp8
from jax_ep._src.runtime.card import Gpu

# The formats whose weights FP8 holds, so that FP8 rows can meet them on the FP8 tensor cores.
_FIT_FP8 = ("mxfp4", "fp8")
# With more than four heights in a kernel, ptxas runs out of registers and waits for each wgmma.
_LOW, _HIGH = (16, 32, 48, 64), (32, 64, 96, 128)
# An SM's 227 KiB, less the barriers, the scales of FP8 rows, the table, and their alignment.
_SHARED_BYTES = 216 * 1024
_MOST_STAGES = 12


def _tiling(x: Operand, weights: Sequence[Operand], rows: int, blocks: int) -> Tiling:
    """For so many rows in use."""
    groups, _, width = weights[0].shape
    every: tuple[int, ...] = _LOW if rows <= FEW_ROWS * groups else _HIGH
    if x.scales is not None and weights[0].format.name == "mxfp4":
        every = tuple(h for h in every if h < 128)  # That leaves too few registers for decoding.
    heights = tuple(h for i, h in enumerate(every) if i == 0 or every[i - 1] < len(x.values))

    def time(tiling: Tiling) -> int:
        """That of the busiest block, for evenly spread rows. Fixed costs count as 32 columns."""
        tiles = max(min(rows, groups), rows // heights[-1]) * pl.cdiv(width, tiling.width)
        return pl.cdiv(tiles, blocks) * (tiling.width + 32)

    # With nothing to decode, one consumer keeps up.
    consumers = 1 if weights[0].format.name in HALVES else 2
    return min((Tiling(consumers, n, heights) for n in (2 // len(weights), 1)), key=time)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    tiling: Tiling
    stores: Stores
    epilogue: Epilogue
    steps: int

    def _with_height(self, tile: Tile, function: Callable[[int], Any]) -> Any:
        *lower, _ = heights = self.tiling.heights
        index = sum(((tile.rows > height).astype(jnp.int32) for height in lower), jnp.int32(0))
        return lax.switch(index, [functools.partial(function, height) for height in heights])

    def ring(self, x: Operand, weights: Sequence[Operand]) -> Ring:
        dtype, w, width = x.values.dtype, weights[0], self.tiling.width
        rows = (self.tiling.heights[-1], ROW_BYTES // dtype.itemsize), dtype, SWIZZLED
        values: Any = [((width, STEP), w.values.dtype, SWIZZLED)]
        if w.format.name in HALVES:  # A swizzled row holds the columns of one slab.
            values = [((STEP, HALF), w.values.dtype, SWIZZLED)] * self.tiling.slabs
        elif w.format.name in FOUR_BITS:
            values = [((width // COLUMNS, w.values.shape[3]), jnp.uint32, ())]
        buffers = [rows] * dtype.itemsize + values * len(weights)
        if w.scales is not None:
            buffers += [((w.format.scale_words, width), jnp.uint32, ())] * len(weights)
        size = sum(math.prod(shape) * jnp.dtype(dtype).itemsize for shape, dtype, _ in buffers)
        stages = min((_SHARED_BYTES - self.stores.scratch().shape[0]) // size, _MOST_STAGES)
        return Ring(
            [plgpu.SMEM((stages, *shape), dtype, transforms=t) for shape, dtype, t in buffers],
            plgpu.Barrier(num_arrivals=self.tiling.consumers, num_barriers=stages + 1),
            # The scales of FP8 rows arrive by themselves.
            [plgpu.Barrier(num_arrivals=len(buffers) + (dtype == FP8), num_barriers=stages)],
        )

    def produce(self, refs: Operands, ring: Ring, row_scales: Ref, tile: Tile, turn: Array) -> None:
        [(x, weights)], columns = refs.terms, pl.ds(tile.column, self.tiling.width)

        def values(w: Operand, step: Array) -> list[Ref]:
            if w.format.name in HALVES:
                slabs = (pl.ds(tile.column + i * HALF, HALF) for i in range(self.tiling.slabs))
                return [w.values.at[tile.group, pl.ds(step * STEP, STEP), slab] for slab in slabs]
            if w.format.name in FOUR_BITS:
                part = pl.ds(div(tile.column, COLUMNS), self.tiling.width // COLUMNS)
                return [w.values.at[tile.group, step, part]]
            return [w.values.at[tile.group, step, columns]]

        def fill(height: int, step: Array) -> None:
            count, words = ROW_BYTES // x.values.dtype.itemsize, weights[0].format.scale_words
            parts = (pl.ds(step * STEP + k, count) for k in range(0, STEP, count))
            sources = [x.values.at[pl.ds(tile.row, height), part] for part in parts]
            sources += [part for w in weights for part in values(w, step)]
            scales = [w.scales for w in weights if w.scales is not None]
            sources += [s.at[tile.group, pl.ds(step * words, words), columns] for s in scales]
            number = turn * self.steps + step
            if x.scales is None:
                return ring.fill(number, sources)
            # Each thread brings the scale of one row, as a copy cannot gather them.
            row, stage = ptx.thread() & 127, rem(number, ring.stages)
            scale = x.scales[tile.row + jnp.minimum(row, tile.rows - 1), step]
            ring.fill(number, sources)
            ptx.store(ptx.address(row_scales.at[stage]) + row * 4, 0, [scale])
            plgpu.barrier_arrive(ring.full[0].at[stage])

        self._with_height(tile, lambda h: repeat(self.steps, functools.partial(fill, h)))

    def consume(
        self, refs: Operands, outputs: list[Ref], scratch: dict[str, Any], tile: Tile, turn: Array
    ) -> None:
        [(x, weights)], tiling = refs.terms, self.tiling
        format, in_fp8 = weights[0].format, x.scales is not None
        gain = 0.5**decode.TABLE_GAIN if in_fp8 else 1.0

        def affine(w: Operand, bias: Ref | None, first: Array) -> list[list[Any]]:
            """The factors and the biases of the thread's two columns."""
            factors: list[Any] = [1.0, 1.0]
            biases: list[Any] = [0.0, 0.0]
            for i, column in enumerate([tile.column + first, tile.column + first + 8]):
                if w.factor is not None:
                    place = jnp.minimum(div(column, COLUMNS), w.factor.shape[2] - 1)
                    factors[i] = w.factor[tile.group, 0, place] * gain
                if bias is not None:
                    place = jnp.minimum(column, bias.shape[1] - 1)
                    biases[i] = bias[tile.group, place].astype(jnp.float32)
            return [factors, biases]

        def affines() -> list[Any]:
            pairs = [*zip(weights, refs.biases, strict=True)]
            return [
                affine(*pair, first)
                for first in products.own_columns(tiling, ptx.thread())
                for pair in pairs
            ]

        def multiply(height: int) -> list[Registers]:
            """Each slab's sums with their factors and biases, filled up to the greatest height."""
            arguments = x.values.dtype, scratch["ring"], turn * self.steps, self.steps, height
            work = products.Work(tiling, format, len(weights), *arguments, ptx.thread())
            # The products hide the latency of these loads, if there are registers to spare.
            early = affines() if height <= HALF else None
            if in_fp8:
                sums = products.of_fp8_rows(work, scratch["row_scales"], scratch["table"])
            elif format.name in HALVES:
                sums = products.of_plain_weights(work)
            else:
                sums = products.of_decoded_weights(work)
            # This also moves the sums out of their accumulators. If those of different heights
            # had to share registers, ptxas would wait for each wgmma.
            rest = [jnp.float32(0)] * ((tiling.heights[-1] - height) // 2)
            return [
                each("fma.rn.f32", one, *([p[i // 2 % 2] for i in range(len(one))] for p in pairs))
                + rest
                for one, pairs in zip(sums, early or affines(), strict=True)
            ]

        def of_rows(array: Ref, offset: int) -> Array:
            """A `[C, 1]` array's values, in the places of the sums from that row on."""
            first, last = offset + (ptx.thread() & 3) * 2, tile.rows - 1
            pairs = (
                [array[tile.row + jnp.minimum(first + row + i, last), 0] for i in range(2)]
                for row in range(0, min(self.stores.rows, tiling.heights[-1] - offset), 8)
            )
            return ptx.as_array([value for pair in pairs for value in pair * 2])

        def store(offset: int) -> None:
            part = slice(offset // 2, (offset + self.stores.rows) // 2)
            saved = [of_rows(array, offset) for array in refs.saved]
            results = [
                self.epilogue(*(ptx.as_array(s[part]) for s in slab), *saved) for slab in slabs
            ]
            for index, values in enumerate(zip(*results, strict=True)):
                registers = [ptx.as_registers(value.astype(jnp.float32)) for value in values]
                targets = [outputs[index], *outputs[-1:] * (self.stores.casts and index == 0)]
                self.stores.store(scratch["staging"], registers, targets, tile, offset)

        sums, count = self._with_height(tile, multiply), len(weights)
        slabs = [sums[first : first + count] for first in range(0, len(sums), count)]
        for offset in range(0, tiling.heights[-1], self.stores.rows):
            pl.when(offset < tile.rows)(functools.partial(store, offset))

    def run(
        self, blocks: int, sizes: Ref, refs: Operands, outputs: Sequence[Ref], **scratch: Any
    ) -> None:
        [(x, weights)], ring, warpgroup = refs.terms, scratch["ring"], lax.axis_index("warpgroup")
        for_each = functools.partial(
            tiles.for_each, sizes, self.tiling, outputs[0].shape[1], blocks
        )

        @pl.when(warpgroup == 2)
        def producer() -> None:
            plgpu.set_max_registers(40, action="decrease")
            if x.scales is not None and weights[0].format.name == "mxfp4":
                # The consumers see the table once the first stage is full.
                for first in (0, 128):
                    decode.write_table(ptx.address(scratch["table"]), first + (ptx.thread() & 127))
            turns = for_each(functools.partial(self.produce, refs, ring, scratch["row_scales"]))
            # Pallas requires that every arrival at a barrier is waited for.
            stages = jnp.minimum(turns * self.steps, ring.stages)
            repeat(stages, lambda stage: plgpu.barrier_wait(ring.empty.at[stage]))

        @pl.when(warpgroup < self.tiling.consumers)
        def consumer() -> None:
            plgpu.set_max_registers(232, action="increase")
            for_each(functools.partial(self.consume, refs, list(outputs), scratch))


def _rows(x: Operand, format: Format) -> Operand:
    """As the kernel reads them. FP8 holds the weights of few formats, so the others get 16 bits."""
    if x.scales is not None and (format.name not in _FIT_FP8 or x.format.block != STEP):
        x = Operand.of(x.dequantize(jnp.bfloat16))
    # A copy needs rows of whole 16 bytes.
    return dataclasses.replace(x, values=pad(x.values, (1, 16 // x.values.dtype.itemsize)))


def _weights(w: Operand) -> Operand:
    """A copy is faster with long rows, so 8 columns of 4 bits count as one. This moves nothing."""
    if w.format.name not in FOUR_BITS:
        return w
    return dataclasses.replace(w, values=w.values.reshape(*w.values.shape[:2], -1, 16 * COLUMNS))


def multiply(
    call: Call, operands: Operands, epilogue: Epilogue, sizes: Array, gpu: Gpu
) -> list[Any]:
    [(x, weights)], (rows, width) = operands.terms, operands.shape(call.form, sizes)
    format, depth, blocks = weights[0].format, x.shape[1], call.blocks(gpu)
    in_use = call.rows_in_use(rows)
    if format.name in HALVES and (in_use > FEW_ROWS * len(sizes) or width % COLUMNS):
        raise Unfit("the transposed kernel takes plain weights only for a few rows")
    x = _rows(x, format)
    casts = epilogue.fp8 == Fp8(STEP) and width % COLUMNS == 0
    casts = casts and x.scales is not None and call.dtype.itemsize == 2
    tiling = _tiling(x, weights, in_use, blocks)
    kernel = _Kernel(tiling, Stores(tiling, call.dtype, casts), epilogue, pl.cdiv(depth, STEP))
    padded = rows, width + -width % COLUMNS
    outputs = [jax.ShapeDtypeStruct(padded, call.dtype)] * epilogue.results
    if casts:
        outputs[0] = jax.ShapeDtypeStruct(padded, FP8)
        outputs.append(jax.ShapeDtypeStruct((rows, pl.cdiv(width, STEP)), jnp.float32))
    operands = operands._replace(terms=[(x, [*map(_weights, weights)])])
    ring = kernel.ring(x, operands.terms[0][1])
    scratch = {
        "ring": ring,
        "staging": kernel.stores.scratch(),
        "row_scales": plgpu.SMEM((ring.stages, 128), jnp.float32),
        "table": plgpu.SMEM((decode.TABLE_BYTES,), jnp.int8),
    }
    body = functools.partial(kernel.run, blocks)
    results = pipeline.launch(epilogue.name, body, sizes, operands, outputs, blocks, **scratch)
    if casts:
        return [Operand(results[0], results[-1], format=Format("e4m3", STEP)), *results[1:-1]]
    return [cut(result, (rows, width)) for result in results]
