"""The kernel for `x.T @ y`, which sums over each group's rows.

It must not read a row of another group, since a NaN there would survive a product with zero. So it
reads whole, aligned steps of rows in place. The rows before and after those are gathered beforehand
into a small array, which is padded with zeros.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.experts.forms import Call, Epilogue, Form, Operands, cut, pad
from jax_ep._src.experts.hopper import pipeline
from jax_ep._src.experts.hopper.base import ALIGN, HALF, STEP, TILE_M, Ref, div, repeat
from jax_ep._src.experts.hopper.pipeline import Tile
from jax_ep._src.experts.hopper.ring import Ring
from jax_ep._src.experts.hopper.writer import Writer
from jax_ep._src.runtime.card import Gpu


def _split(start: Array, end: Array) -> tuple[Array, Array, Array]:
    """A group's first aligned row, its whole steps from there, and how many rows are left over."""
    aligned = div(start + ALIGN - 1, ALIGN) * ALIGN
    whole = div(jnp.maximum(end - aligned, 0), STEP)
    return aligned, whole, end - start - whole * STEP


def _leftovers(rows: Array, sizes: Array) -> Array:
    """`[L, 72, width]`. The copy engine fills the rest of a second step with zeros."""
    ends = jnp.cumsum(sizes)[:, None]
    starts = ends - sizes[:, None]
    aligned, whole, count = _split(starts, ends)
    index = jnp.arange(STEP + ALIGN, dtype=jnp.int32)
    source = starts + index + jnp.where(starts + index < aligned, 0, whole * STEP)
    return rows.at[jnp.where(index < count, source, len(rows))].get(mode="fill", fill_value=0)


def count_steps(tile: Tile) -> Array:
    _, whole, count = _split(tile.start, tile.end)
    return whole + div(count + STEP - 1, STEP)


def describe(
    call: Call, operands: Operands, sizes: Array, paired: bool = False
) -> tuple[pipeline.Kernel, list[Array], list[Any]]:
    """The kernel, its inputs and its padded output. A saved array is added to the product."""
    [(left, [right])] = operands.terms
    x, y = (pad(operand.values, (ALIGN, STEP), TILE_M) for operand in (left, right))
    padded = Form.W.shape(x.shape, y.shape, len(sizes))
    width = pipeline.tile_width(y.shape[1])
    # The addend comes through the ring too, in one more step for each consumer.
    addends = [pad(array, (1, STEP, STEP), TILE_M) for array in operands.saved]
    added_steps = 2 * len(addends)

    def produce(refs: Sequence[Ref], ring: Ring, tile: Tile, first: Array) -> Array:
        aligned, whole, _ = _split(tile.start, tile.end)
        columns = pl.ds(tile.m * TILE_M, TILE_M), pl.ds(tile.n * width, width)

        def fill(step: Array, arrays: Sequence[Ref], row: Array) -> None:
            parts = [a.at[pl.ds(row, STEP), c] for a, c in zip(arrays, columns, strict=True)]
            ring.fill(first + step, parts, tile.is_stacked)

        leftovers, steps = [array.at[tile.group] for array in refs[2:4]], count_steps(tile)
        repeat(whole, lambda step: fill(step, refs[:2], aligned + step * STEP))
        repeat(steps - whole, lambda step: fill(whole + step, leftovers, step * STEP))
        for half in range(added_steps):
            rows = pl.ds(tile.m * TILE_M + half * HALF, HALF)
            # A stage's barrier counts two copies, so a few rows of x come along.
            sources = (
                refs[0].at[pl.ds(0, ALIGN), columns[0]],
                refs[4].at[tile.group, rows, columns[1]],
            )
            ring.fill(first + steps + half, sources)
        return steps + added_steps

    def consume(
        _: Any,
        outputs: Sequence[Ref],
        ring: Ring,
        tile: Tile,
        first: Array,
        half: Array,
        writer: Writer,
    ) -> Array:
        origin, steps = tile.m * TILE_M + half * HALF, count_steps(tile)

        def step(accumulators: Sequence[Ref], buffers: Sequence[Ref]) -> None:
            mine = buffers[0].at[:, pl.ds(half * HALF, HALF)]
            plgpu.wgmma(accumulators[0], mine.transpose((1, 0)), buffers[1])

        [total] = ring.accumulate(first, steps, True, [width], step)
        rows = jnp.int32(0), jnp.where(origin < x.shape[1], jnp.int32(HALF), 0)
        output = outputs[0].at[tile.group]
        if not addends:
            writer.store(total, output, origin, tile.n * width, rows)
            return steps
        ring.skip(first + steps + 1 - half, jnp.int32(1))
        _, addend = ring.wait(first + steps + half)
        for offset in range(0, width, STEP):
            value = total[:, offset : offset + STEP] + addend[:, pl.ds(offset, STEP)].astype(
                total.dtype
            )
            writer.store(value, output, origin, tile.n * width + offset, rows)
        # The store's own `commit_smem` has ended the reads, so the stage may be refilled.
        ring.release(first + steps + half)
        return steps + added_steps

    kernel = pipeline.Kernel(
        "grouped_matmul_weight_gradient",
        [(STEP, TILE_M), (STEP, width)],
        lambda start, end: jnp.int32(pl.cdiv(x.shape[1], TILE_M)),
        pl.cdiv(y.shape[1], width),
        produce,
        consume,
        paired,
    )
    inputs = [x, y, _leftovers(x, sizes), _leftovers(y, sizes), *addends]
    return kernel, inputs, addends or [jax.ShapeDtypeStruct(padded, call.dtype)]


def multiply(call: Call, operands: Operands, _: Epilogue, sizes: Array, gpu: Gpu) -> list[Array]:
    if operands.saved and call.dtype != operands.terms[0][0].values.dtype:  # The ring's dtype.
        return [multiply(call, operands._replace(saved=()), _, sizes, gpu)[0] + operands.saved[0]]
    paired = pipeline.takes_pairs(call, operands, gpu)
    kernel, inputs, outputs = describe(call, operands, sizes, paired)
    [result] = kernel(sizes, inputs, outputs, call.blocks(gpu))
    return [cut(result, operands.shape(Form.W, sizes))]
