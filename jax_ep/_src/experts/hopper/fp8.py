"""The kernels for all three products in FP8, with a scale for each block of 128 summed values.

The tensor cores multiply one block at a time. Each such product is scaled and added to a float32
sum in registers, which also avoids the short accumulator of FP8 `wgmma`. While one consumer adds,
the other multiplies.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.backends.base import FP8
from jax_ep._src.experts.forms import Call, Epilogue, Form, Operands, Unfit, cut
from jax_ep._src.experts.hopper import casts, instructions, pipeline, rows
from jax_ep._src.experts.hopper.base import (
    ALIGN,
    FEW_ROWS,
    HALF,
    STEP,
    SWIZZLED,
    TILE_M,
    Ref,
    aliased,
    div,
    load_vector,
    repeat,
    spread,
)
from jax_ep._src.experts.hopper.casts import BLOCK, block
from jax_ep._src.experts.hopper.pipeline import Tile
from jax_ep._src.experts.hopper.results import Results
from jax_ep._src.experts.hopper.ring import Ring, empty_barriers
from jax_ep._src.experts.hopper.writer import Writer
from jax_ep._src.experts.operand import Operand
from jax_ep._src.runtime.card import Gpu

# A tile has two parts of one block of columns each.
_PARTS = range(2)
# A consumer's staging buffers. FP8 tiles spend so much of their time on stores that the shared
# memory is worth more here than as a fourth stage.
_STAGED = 5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Memory:
    """A stage has a block of the left operand, its rows' scales if it has any, and two parts."""

    # Seen as FP8, and as the 16-bit arrays that an epilogue reads.
    views: Any
    scales: Sequence[Ref]
    empty: Ref
    full: Sequence[Ref]
    paired: bool = dataclasses.field(metadata={"static": True})
    stages = 3

    @classmethod
    def scratch(cls, paired: bool, has_scales: bool, saved: Sequence[Array] = ()) -> "_Memory":
        views = [plgpu.SMEM((cls.stages, 3 * BLOCK, BLOCK), FP8, transforms=(SWIZZLED,))]
        for array in saved[:1]:
            tiled = plgpu.TilingTransform((ALIGN, STEP)), SWIZZLED
            views.append(plgpu.SMEM((cls.stages, 3 * HALF, BLOCK), array.dtype, transforms=tiled))
        return cls(
            aliased(views),
            [plgpu.SMEM((cls.stages, TILE_M), jnp.float32)] * has_scales,
            empty_barriers(paired, num_arrivals=2, num_barriers=cls.stages),
            [plgpu.Barrier(num_arrivals=n, num_barriers=cls.stages) for n in (2 + has_scales, 1)],
            paired,
        )

    def ring(self) -> Ring:
        left, *parts = (self.views[0].at[:, pl.ds(i * BLOCK, BLOCK)] for i in range(3))
        return Ring([left, *self.scales, *parts], self.empty, self.full, self.paired)

    def saved_ring(self) -> Ring:
        return Ring([self.views[1]], self.empty, self.full[1:], self.paired)


def _zeros() -> list[Array]:
    return [plgpu.layout_cast(jnp.zeros((HALF, BLOCK), jnp.float32), plgpu.Layout.WGMMA)] * 2


def _accumulate(
    ring: Ring,
    first: Array,
    steps: Array,
    half: Array,
    load_scales: Callable[[Array], list[Array]],
    sums: Sequence[Array],
) -> list[Array]:
    """Adds the steps to each part's sums. `load_scales(step)` gives a factor for each part."""
    mine = pl.ds(half * HALF, HALF)

    def add_block(step: Array, carry: Any) -> Any:
        sums, of_parts = list(carry[0]), carry[1]
        for part in _PARTS:
            # A wait between the two products also keeps ptxas from giving each its own
            # accumulator, for which there are too few registers.
            left, *of_rows, first_part, second_part = ring.wait(first + step, part)
            product = instructions.start_product(left.at[mine], (first_part, second_part)[part])
            if part == 0:
                # These loads are here so that the product hides their latency.
                upcoming = load_scales(jnp.minimum(step + 1, steps - 1))
                for scales in (load_vector(ref.at[mine], 0) for ref in of_rows):
                    vectors = lax.optimization_barrier([scales * scale for scale in of_parts])
                    of_parts = [spread(vector, product.shape, 0) for vector in vectors]
            plgpu.wgmma_wait(0)
            product = lax.optimization_barrier(product)
            if part == 1:
                ring.release(first + step)
            # This becomes one `fma`, and so gives the bits of the kernel for few rows.
            sums[part] = lax.optimization_barrier(sums[part] + product * of_parts[part])
        return sums, upcoming

    carry = list(sums), load_scales(jnp.int32(0))
    return lax.fori_loop(jnp.int32(0), steps, add_block, carry)[0]


def multiply(
    call: Call, operands: Operands, epilogue: Epilogue, sizes: Array, gpu: Gpu
) -> list[Any]:
    left, rights = operands.terms[0]
    if any(operand.format.block != BLOCK for operand in (left, *rights)):
        raise Unfit("the FP8 kernel needs Fp8(block=128)")
    if rights[0].format.name == "fp8":
        _require_many_rows_and_tiles(call, left, rights[0])
    blocks, paired = call.blocks(gpu), pipeline.takes_pairs(call, operands, gpu)
    if call.form is Form.W:
        return [_weight_gradient(call, left, rights[0], sizes, blocks, paired)]
    return _rows(call, operands, epilogue, sizes, blocks, paired)


def _require_many_rows_and_tiles(call: Call, x: Operand, packed: Operand) -> None:
    """Columns that were cut or joined after packing may start inside a tile of scales."""
    groups, _, width = packed.shape
    if call.rows_in_use(len(x.values)) <= FEW_ROWS * groups:
        raise Unfit("the FP8 kernel takes packed weights only for many rows")
    if width != packed.format.tiled_columns or width < BLOCK:
        raise Unfit("the FP8 kernel needs a scale for each 128 x 128 weights")


def _rows(
    call: Call, operands: Operands, epilogue: Epilogue, sizes: Array, blocks: int, paired: bool
) -> list[Any]:
    def by_columns(w: Operand) -> tuple[Array, Array]:
        if w.format.name == "fp8":
            return w.values, w.scales[..., ::BLOCK].view(jnp.float32)
        return casts.padded(w.values.mT if call.form is Form.Y else w.values), w.scales

    def part_of(w: Ref, group: Array, n: Array, step: Array) -> Ref:
        is_packed = len(w.shape) == 4
        return w.at[group, step, block(n)] if is_packed else w.at[group, block(n), block(step)]

    shape, (left, rights) = operands.shape(call.form, sizes), operands.terms[0]
    terms = [
        ((casts.padded(x.values), casts.scales_by_block(x)), [*map(by_columns, ws)])
        for x, ws in operands.terms
    ]
    inputs, results = rows.with_terms(operands, terms), Results(epilogue, call.dtype, shape, BLOCK)
    saved = inputs.saved
    term_steps, last = pl.cdiv(left.shape[1], BLOCK), pl.cdiv(shape[1], BLOCK) - 1
    steps = len(operands.terms) * term_steps
    # The parts are the same block of two matrices, or neighbouring blocks of the only one.
    across = 2 // len(rights)

    def parts(weights: Sequence[Any], tile: Tile) -> list[tuple[Any, Array]]:
        return [(w, tile.n * across + index) for index in range(across) for w in weights]

    def produce(refs: rows.Inputs, memory: Any, tile: Tile, first: Array) -> int:
        own = pl.ds(rows.first_row(tile), TILE_M)

        def fill(first: Array, x: Any, weights: Sequence[Any], step: Array) -> None:
            sources = [part_of(w[0], tile.group, n, step) for w, n in parts(weights, tile)]
            lefts = x[0].at[own, block(step)], x[1].at[step, own]
            memory.ring().fill(first + step, [*lefts, *sources], tile.is_stacked)

        for index, term in enumerate(refs.terms):
            repeat(term_steps, functools.partial(fill, first + index * term_steps, *term))
        for index, (ref, n) in enumerate(parts(refs.saved, tile)):
            memory.saved_ring().fill(first + steps + index, [ref.at[own, block(n)]])
        return steps + across * len(saved)

    def consume(
        refs: rows.Inputs,
        outputs: Sequence[Ref],
        memory: Any,
        tile: Tile,
        first: Array,
        half: Array,
        writer: Writer,
    ) -> int:
        def load_scales(weights: Sequence[Any], step: Array) -> list[Array]:
            order = 1 if call.form is Form.Y else -1
            return [
                w[1][tile.group, *(step, jnp.minimum(n, last))[::order]]
                for w, n in parts(weights, tile)
            ]

        place = origin, begin, end = rows.own_rows(tile, half)
        # A consumer with no rows rests, which leaves more of the card's power to the others.
        busy = jnp.where(begin < end, jnp.int32(term_steps), 0)
        memory.ring().skip(first, steps - len(refs.terms) * busy)
        vectors = [load_vector(ref.at[pl.ds(origin, HALF)], 0) for ref in refs.vectors]
        sums = _zeros()
        for index, (_, weights) in enumerate(refs.terms):
            load = functools.partial(load_scales, weights)
            sums = _accumulate(memory.ring(), first + index * term_steps, busy, half, load, sums)
        if saved:  # Rounding leaves the epilogue the registers for what it reads.
            sums = lax.optimization_barrier([total.astype(call.dtype) for total in sums])
        for index in range(across):
            column = (tile.n * across + index) * BLOCK
            values = rows.with_biases(
                sums[index : index + len(rights)], refs.biases, tile.group, column
            )
            for step in range(steps + index * len(saved), steps + (index + 1) * len(saved)):
                values += memory.saved_ring().take(first + step, pl.ds(half * HALF, HALF), 1)
            values += [spread(vector, (HALF, BLOCK), 0) for vector in vectors]
            results.store(values, outputs, writer, place, column)
        return steps + across * len(saved)

    n_tiles = last // across + 1
    outputs = results.types((n_tiles + paired) * across * BLOCK)
    name = f"{epilogue.name}_fp8"
    kernel = pipeline.Kernel(name, (), rows.m_tiles, n_tiles, produce, consume, paired)
    memory = _Memory.scratch(paired, True, saved)
    return results.of(kernel(sizes, inputs, outputs, blocks, memory, _STAGED))


def _weight_gradient(
    call: Call, x: Operand, y: Operand, sizes: Array, blocks: int, paired: bool
) -> Array:
    shape = Form.W.shape(x.shape, y.shape, len(sizes))
    inputs = casts.in_slabs(x, sizes), casts.in_slabs(y, sizes)
    height, width = (values.shape[1] for values, _ in inputs)
    last = pl.cdiv(shape[2], BLOCK) - 1

    def slabs(tile: Tile) -> tuple[Array, Array]:
        count = div(tile.end - tile.start + BLOCK - 1, BLOCK)
        return casts.first_slab(tile.group, tile.start), count

    def produce(refs: Any, memory: Any, tile: Tile, first: Array) -> Array:
        ((x, _), (y, _)), (slab, steps) = refs, slabs(tile)

        def fill(step: Array) -> None:
            parts = [y.at[slab + step, block(2 * tile.n + part)] for part in _PARTS]
            left = x.at[slab + step, block(tile.m)]
            memory.ring().fill(first + step, [left, *parts], tile.is_stacked)

        repeat(steps, fill)
        return steps

    def consume(
        refs: Any,
        outputs: Sequence[Ref],
        memory: Any,
        tile: Tile,
        first: Array,
        half: Array,
        writer: Writer,
    ) -> Array:
        ((_, of_x), (_, of_y)), (slab, steps) = refs, slabs(tile)

        def load_scales(step: Array) -> list[Array]:
            columns = (jnp.minimum(2 * tile.n + part, last) for part in _PARTS)
            return [of_x[slab + step, tile.m] * of_y[slab + step, n] for n in columns]

        origin = tile.m * TILE_M + half * HALF
        own = jnp.int32(0), jnp.where(origin < height, jnp.int32(HALF), 0)
        for part, total in enumerate(
            _accumulate(memory.ring(), first, steps, half, load_scales, _zeros())
        ):
            writer.store(total, outputs[0].at[tile.group], origin, (2 * tile.n + part) * BLOCK, own)
        return steps

    kernel = pipeline.Kernel(
        "grouped_matmul_weight_gradient_fp8",
        (),
        lambda start, end: jnp.int32(pl.cdiv(shape[1], TILE_M)),
        last // 2 + 1,
        produce,
        consume,
        paired,
    )
    outputs = [jax.ShapeDtypeStruct((len(sizes), height, width), call.dtype)]
    [result] = kernel(sizes, inputs, outputs, blocks, _Memory.scratch(paired, False), _STAGED)
    return cut(result, shape)
