"""All three products on Blackwell's `tcgen05` tensor cores, for 16-bit operands.

The order of tiles, the copies and the stores are the Hopper kernels'. Beside their producer, one
warpgroup issues the matmuls, and another runs the epilogue. Tensor memory holds two tiles' sums, so
those two overlap.

A tile belongs to one block. Two could share it and save reads of shared memory, but Pallas's
interpreter cannot look for races in such a kernel.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.experts.forms import Call, Epilogue, Form, Operands, cut
from jax_ep._src.experts.hopper import pipeline, rows, weight_gradient
from jax_ep._src.experts.hopper.base import STEP, TILE_M, Ref, load_vector, rem, repeat, spread
from jax_ep._src.experts.hopper.pipeline import Tile
from jax_ep._src.experts.hopper.ring import Ring
from jax_ep._src.experts.hopper.writer import Writer, staging_scratch
from jax_ep._src.runtime.card import Gpu

# Tensor memory has 512 columns, in two slots.
_SLOT = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Sums:
    """Tensor memory. A block's n-th tile, its turn n, takes slot n modulo 2."""

    memory: Ref
    # The tensor cores arrive here when a slot is summed, and the epilogue when it has read one.
    summed: Ref
    read: Ref

    def columns(self, turn: Array, first: int, count: int) -> Ref:
        return self.memory.at[:, pl.ds(rem(turn, 2) * _SLOT + first, count)]


@dataclasses.dataclass(frozen=True)
class _Product:
    form: Form
    kernel: pipeline.Kernel
    epilogue: Epilogue
    count_steps: Callable[[Tile], int | Array]

    @property
    def width(self) -> int:
        return self.kernel.buffers[1][0 if self.form is Form.X else 1]

    def issue(self, ring: Ring, sums: _Sums, tile: Tile, turn: Array, first: Array) -> Array:
        """Issues a tile's matmuls from that step of the ring on, and returns the next step."""
        pl.when(turn >= 2)(lambda: plgpu.barrier_wait(sums.read.at[rem(turn, 2)]))
        steps = self.count_steps(tile)

        def step(index: Array) -> None:
            left, *rights = ring.wait(first + index)
            left = left.transpose((1, 0)) if self.form is Form.W else left
            for number, right in enumerate(rights):
                right = right.transpose((1, 0)) if self.form is Form.X else right
                total = sums.columns(turn, number * self.width, self.width)
                plgpu.tcgen05_mma(total, left, right, accumulate=index > 0)
            plgpu.tcgen05_commit_arrive(ring.empty.at[rem(first + index, ring.stages)])

        # Nothing would keep the other warps in step with this one, so they must not wait as well.
        @plgpu.warp_map
        def _(warp: Array) -> None:
            @pl.when(warp == 0)
            def _() -> None:
                repeat(steps, step)
                plgpu.tcgen05_commit_arrive(sums.summed.at[rem(turn, 2)])

        return first + steps

    def finish(
        self,
        inputs: Any,
        outputs: Sequence[Ref],
        sums: _Sums,
        staging: Ref,
        tile: Tile,
        turn: Array,
    ) -> None:
        """Runs the epilogue on a tile's sums, and stores its results."""
        if self.form is Form.W:
            outputs, origin = [outputs[0].at[tile.group]], tile.m * TILE_M
            bounds = jnp.int32(0), outputs[0].shape[0]
        else:
            origin, bounds = rows.first_row(tile), (tile.start, tile.end)
        own = [jnp.clip(bound - origin, 0, TILE_M) for bound in bounds]
        writer, layout = Writer(staging), plgpu.Layout.TCGEN05
        refs = () if self.form is Form.W else inputs.vectors
        vectors = [load_vector(ref.at[pl.ds(origin, TILE_M)], 0, layout) for ref in refs]
        plgpu.barrier_wait(sums.summed.at[rem(turn, 2)])
        for offset in range(0, self.width, rows.CHUNK):
            column = tile.n * self.width + offset
            firsts = [n * self.width + offset for n in range(len(self.kernel.buffers) - 1)]
            values = [
                plgpu.async_load_tmem(sums.columns(turn, first, rows.CHUNK), layout=layout)
                for first in firsts
            ]
            plgpu.wait_load_tmem()
            if self.form is Form.W:  # An empty group has no step, so its slot holds older sums.
                values = [jnp.where(tile.start < tile.end, values[0], 0)]
            else:
                values = rows.with_biases(values, inputs.biases, tile.group, column, layout)
            values += [spread(vector, values[0].shape, 0, layout) for vector in vectors]
            # Without the barrier, float32 intermediates stay live across the stores, and spill.
            values = lax.optimization_barrier(
                [v.astype(staging.dtype) for v in self.epilogue(*values)]
            )
            for value, output in zip(values, outputs, strict=True):
                writer.store(value, output, origin, column, own)
        plgpu.barrier_arrive(sums.read.at[rem(turn, 2)])

    def __call__(
        self, sizes: Array, inputs: Any, outputs: Sequence[jax.ShapeDtypeStruct], blocks: int
    ) -> list[Array]:
        kernel = self.kernel

        def body(
            sizes: Ref, inputs: Any, outputs: Any, ring: Ring, sums: _Sums, staging: Ref
        ) -> None:
            warpgroup, zero = lax.axis_index("warpgroup"), jnp.int32(0)
            pl.when(warpgroup == 0)(lambda: kernel.run_producer(sizes, blocks, inputs, ring))

            @pl.when(warpgroup == 1)
            def issuer() -> None:
                def issue(tile: Tile, state: tuple[Array, Array]) -> tuple[Array, Array]:
                    return state[0] + 1, self.issue(ring, sums, tile, *state)

                turns, _ = kernel.fold_tiles(sizes, blocks, issue, (zero, zero))
                # Pallas requires that every arrival at a barrier is waited for.
                repeat(jnp.minimum(turns, 2), lambda slot: plgpu.barrier_wait(sums.read.at[slot]))

            @pl.when(warpgroup == 2)
            def finisher() -> None:
                def finish(tile: Tile, turn: Array) -> Array:
                    self.finish(inputs, outputs, sums, staging, tile, turn)
                    return turn + 1

                kernel.fold_tiles(sizes, blocks, finish, zero)
                plgpu.wait_smem_to_gmem(0)

        slots = plgpu.Barrier(num_barriers=2, orders_tensor_core=True)
        scratch = {
            "ring": kernel.ring_scratch(jax.tree.leaves(inputs)[0].dtype, orders_tensor_core=True),
            "sums": _Sums(plgpu.TMEM((TILE_M, 2 * _SLOT), jnp.float32), slots, slots),
            "staging": staging_scratch((2, TILE_M), outputs[0].dtype),
        }
        return pipeline.launch(kernel.name, body, sizes, inputs, outputs, blocks, **scratch)


def multiply(
    call: Call, operands: Operands, epilogue: Epilogue, sizes: Array, gpu: Gpu
) -> list[Array]:
    if epilogue.sums_rows or any(
        call.form is Form.W or not rows.is_for_rows(a) for a in operands.saved
    ):
        # The producer would bring saved arrays through the ring, which only the matmuls read.
        bare = Epilogue(lambda *products, in_kernel: products, len(operands.biases), epilogue.name)
        products = multiply(call, operands._replace(saved=()), bare, sizes, gpu)
        return epilogue.in_xla([*products, *operands.saved], call.dtype)
    inputs: Any
    if call.form is Form.W:
        kernel, inputs, outputs = weight_gradient.describe(call, operands, sizes)
        product = _Product(call.form, kernel, epilogue, weight_gradient.count_steps)
    else:
        kernel, inputs, outputs = rows.describe(call, operands, epilogue, sizes)
        steps = len(inputs.terms) * inputs.terms[0][0].shape[1] // STEP
        product = _Product(call.form, kernel, epilogue, lambda _: steps)
    results = product(sizes, inputs, outputs, call.blocks(gpu))
    return [cut(result, operands.shape(call.form, sizes)) for result in results]
