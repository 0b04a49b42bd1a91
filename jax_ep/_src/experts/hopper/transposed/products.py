"""A consumer's loops along K, one for each way in which weights reach the tensor cores.

Each returns the float32 sums of the consumer's slabs. They all sum in rising order. A stage is
released once its products have ended, and with them the reads that decoded their operands.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.backends.base import FP8
from jax_ep._src.experts.hopper.base import HALF, Ref, rem
from jax_ep._src.experts.hopper.ring import Ring
from jax_ep._src.experts.hopper.transposed import decode, ptx
from jax_ep._src.experts.hopper.transposed.decode import BLOCK, BLOCKS, Source
from jax_ep._src.experts.hopper.transposed.ptx import SWIZZLED, Registers, each
from jax_ep._src.experts.hopper.transposed.tiles import Tiling
from jax_ep._src.experts.operand import FOUR_BITS, HALVES, STEP, Format

# The bytes of a swizzled row, and those of it that one `wgmma` sums over.
ROW_BYTES, _SUMMED_BYTES = 128, 32


class Work(NamedTuple):
    """One consumer's part of one tile.

    A stage has the rows in one or two buffers, then each array's values, then each array's scales.
    """

    tiling: Tiling
    format: Format
    arrays: int
    # That of the rows.
    dtype: Any
    ring: Ring
    first: Array
    steps: int
    height: int
    thread: Array

    def zeros(self) -> list[Registers]:
        """Each is a new register. If two loops shared one, ptxas would wait for each wgmma."""
        count = self.height // 2
        text = " ".join(f"mov.b32 ${i}, 0;" for i in range(count))
        return [ptx.run(text, "f" * count) for _ in range(self.arrays * self.tiling.slabs)]

    def wait(self, index: Array) -> tuple[list[Array], Sequence[Ref]]:
        """The rows' address for each `wgmma` of a step, and the buffers of the weights."""
        buffers, count = self.ring.wait(self.first + index), self.dtype.itemsize
        rows = [ptx.address(buffer, SWIZZLED) for buffer in buffers[:count]]
        offsets = range(0, ROW_BYTES, _SUMMED_BYTES)
        return [part + offset for part in rows for offset in offsets], buffers[count:]

    def release_last(self, index: Array) -> None:
        """Step 0 arrives at a spare barrier, as a branch makes ptxas wait for each wgmma."""
        stages = self.ring.stages
        stage = jnp.where(index > 0, rem(self.first + index - 1, stages), stages)
        plgpu.barrier_arrive(self.ring.empty.at[stage])

    def finish(self, step: Any) -> list[Registers]:
        """Runs steps that leave their last products in flight."""
        sums = ptx.wait(0, lax.fori_loop(jnp.int32(0), jnp.int32(self.steps), step, self.zeros()))
        self.ring.release(self.first + self.steps - 1)
        return sums

    def sources(self, buffers: Sequence[Ref]) -> list[Source]:
        transforms, lane = () if self.format.name in FOUR_BITS else SWIZZLED, self.thread & 3
        return [
            Source(
                self.format,
                ptx.address(values, transforms),
                ptx.address(scales),
                self.tiling.width,
                column,
                lane,
            )
            for column in own_columns(self.tiling, self.thread)
            for values, scales in zip(buffers[: self.arrays], buffers[self.arrays :], strict=True)
        ]


def own_columns(tiling: Tiling, thread: Array) -> list[Array]:
    """The first of the thread's two columns in each of its slabs."""
    first = (thread >> 7) * (tiling.slabs * HALF) + (thread >> 5 & 3) * 16 + (thread >> 2 & 7)
    return [first + slab * HALF for slab in range(tiling.slabs)]


def of_plain_weights(work: Work) -> list[Registers]:
    """The tensor cores read the weights from shared memory. Each slab has a buffer."""
    assert work.format.name in HALVES and work.tiling.consumers == 1

    def step(index: Array, sums: list[Registers]) -> list[Registers]:
        rows, buffers = work.wait(index)
        weights = [ptx.address(buffer, SWIZZLED) for buffer in buffers]
        lefts = [[w + k * ROW_BYTES for k in range(0, STEP, 16)] for w in weights]
        sums = ptx.wgmma(work.dtype, sums, lefts, rows)
        ptx.wait(1)
        work.release_last(index)
        return sums

    return work.finish(step)


def of_decoded_weights(work: Work) -> list[Registers]:
    """Each block of weights is decoded while the tensor cores multiply the one before."""
    # The slabs of one group of `wgmma`. High tiles have few registers left for their operands.
    count = 2 if work.height <= HALF else 1

    def step(index: Array, sums: list[Registers]) -> list[Registers]:
        rows, buffers = work.wait(index)
        decoders = [decode.in_16_bits(source, work.dtype) for source in work.sources(buffers)]
        for block in range(BLOCKS):
            rights = rows[2 * block : 2 * block + 2]
            for first in range(0, len(sums), count):
                slabs = slice(first, first + count)
                lefts = [decoder(block) for decoder in decoders[slabs]]
                sums[slabs] = ptx.wgmma(work.dtype, sums[slabs], lefts, rights)
                ptx.wait(1)
                if block == first == 0:
                    work.release_last(index)
        return sums

    return work.finish(step)


class _Pending(NamedTuple):
    """An FP8 product in flight."""

    product: Registers
    # The address of the rows' scales, and the scales of the thread's two columns, if there are any.
    row_scales: Array
    column_scales: Registers

    def added_to(self, total: Registers) -> tuple[Registers, Registers]:
        """The new sum, and the product's registers, which are free again."""
        [product] = ptx.wait(0, [self.product])
        pairs = [ptx.load(self.row_scales, 8 * i, "ff") for i in range(0, len(total), 4)]
        scales = [scale for pair in pairs for scale in pair * 2]
        if self.column_scales:
            columns = [self.column_scales[i // 2 % 2] for i in range(len(total))]
            scales = each("mul.rn.f32", scales, columns)
        return each("fma.rn.f32", product, scales, total), product


def of_fp8_rows(work: Work, row_scales: Ref, table: Ref) -> list[Registers]:
    """A step's product is scaled and added to the sum, as FP8 `wgmma` has a short accumulator.

    A slab is decoded while the tensor cores multiply the one before.
    """
    is_mxfp4 = work.format.name == "mxfp4"

    def left(source: Source) -> Sequence[Any]:
        if is_mxfp4:
            return decode.mxfp4_in_fp8(source, ptx.address(table))
        slab = source.values + (source.column & -HALF) * ROW_BYTES
        return [slab + block * BLOCK for block in range(BLOCKS)]

    def scales_at(index: Array | int) -> Array:
        stage = rem(work.first + index, work.ring.stages)
        return ptx.address(row_scales.at[stage]) + (work.thread & 3) * 8

    def step(index: Array, carry: tuple[list[Registers], _Pending]) -> Any:
        (sums, pending), (rows, buffers) = carry, work.wait(index)
        for slab, source in enumerate(work.sources(buffers)):
            if len(sums) == 1:
                # A consumer's only slab is decoded into the registers that its last product reads.
                pending = pending._replace(product=ptx.wait(0, [pending.product])[0])
            lefts = left(source)
            columns = [] if is_mxfp4 else [scale for [scale] in source.scale_words()]
            sums[slab - 1], free = pending.added_to(sums[slab - 1])
            # If ptxas knew that `keep` is 0, it would give each product registers of its own.
            [product] = ptx.wgmma(FP8, [free], [lefts], rows, keep=work.first >> 31)
            pending = _Pending(product, scales_at(index), columns)
            if slab == 0:
                work.release_last(index)
        return sums, pending

    nothing = _Pending(work.zeros()[0], scales_at(0), [jnp.float32(0)] * (0 if is_mxfp4 else 2))
    bounds = jnp.int32(0), jnp.int32(work.steps)
    sums, pending = lax.fori_loop(*bounds, step, (work.zeros(), nothing))
    sums[-1], _ = pending.added_to(sums[-1])
    # The reads of the columns' scales must end before the copy engine refills the stage. In the
    # loop they have, since a product cannot start before the last one has been scaled.
    ptx.run("fence.proxy.async.shared::cta;")
    work.ring.release(work.first + work.steps - 1)
    return sums
