"""The kernel whose results are rows: `x @ w` and `y @ w.T`, with an elementwise epilogue.

A group's tiles start at its first row, rounded down to a multiple of 8. A tile may therefore read
rows of other groups, or of the tail. They affect only their own rows, which it does not store.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.experts.forms import Call, Epilogue, Form, Operands, pad
from jax_ep._src.experts.hopper import pipeline
from jax_ep._src.experts.hopper.base import (
    ALIGN,
    HALF,
    STEP,
    TILE_M,
    Ref,
    div,
    load_vector,
    repeat,
    spread,
)
from jax_ep._src.experts.hopper.pipeline import Tile
from jax_ep._src.experts.hopper.results import Results
from jax_ep._src.experts.hopper.ring import Ring
from jax_ep._src.experts.hopper.writer import Writer
from jax_ep._src.runtime.card import Gpu

# The epilogue works on so many columns at a time, to save registers.
CHUNK = 64
# Up to this K, an epilogue with saved arrays takes as long as its product, and narrow tiles win.
_SHORT_K = 2048


def _padded_rows(array: Array) -> Array:
    return pad(array, (ALIGN, STEP), TILE_M)


def is_for_rows(saved: Array) -> bool:
    return saved.shape[1] == 1 and saved.dtype == jnp.float32


class Inputs(NamedTuple):
    """`Operands` as a kernel takes them."""

    terms: Sequence[Any]
    biases: Sequence[Any]
    saved: Sequence[Any]
    # The saved arrays that have one value for each row.
    vectors: Sequence[Any]


def with_terms(operands: Operands, terms: Any) -> Inputs:
    """Plain loads read biases and vectors, with no check of bounds, so they cover any last tile."""
    # A pair's last two tiles, of 256 columns each, may both reach past the last column.
    biases = [
        b if b is None else jnp.pad(b, ((0, 0), (0, 512 + -b.shape[1] % STEP)))
        for b in operands.biases
    ]
    arrays = [_padded_rows(array) for array in operands.saved if not is_for_rows(array)]
    vectors = [jnp.pad(array[:, 0], (0, TILE_M)) for array in operands.saved if is_for_rows(array)]
    return Inputs(terms, biases, arrays, vectors)


def m_tiles(start: Array, end: Array) -> Array:
    return jnp.where(start < end, div(end - div(start, ALIGN) * ALIGN + TILE_M - 1, TILE_M), 0)


def first_row(tile: Tile) -> Array:
    return div(tile.start, ALIGN) * ALIGN + tile.m * TILE_M


def own_rows(tile: Tile, half: Array) -> tuple[Array, Array, Array]:
    """A consumer's first row, and the range of its rows that belong to the tile's group."""
    origin = first_row(tile) + half * HALF
    return origin, jnp.clip(tile.start - origin, 0, HALF), jnp.clip(tile.end - origin, 0, HALF)


def is_busy(tile: Tile, begin: Array, end: Array) -> Array:
    """Whether a consumer with these rows multiplies.

    One with no rows rests only in a group of one tile, as in decoding. In a larger group its block
    would get ahead of those that share its weights, and each would read them from memory.
    """
    return (begin < end) | (m_tiles(tile.start, tile.end) > 1)


def with_biases(
    sums: Sequence[Array],
    biases: Sequence[Ref | None],
    group: Array,
    column: Array,
    layout: Any = plgpu.Layout.WGMMA,
) -> list[Array]:
    """Each sum, plus its bias from `column` on."""
    values = list(sums)
    for index, bias in enumerate(biases):
        if bias is not None:
            vector = load_vector(bias.at[group, pl.ds(column, sums[index].shape[1])], 1, layout)
            values[index] += spread(vector.astype(jnp.float32), sums[index].shape, 1, layout)
    return values


def describe(
    call: Call, operands: Operands, epilogue: Epilogue, sizes: Array, paired: bool = False
) -> tuple[pipeline.Kernel, Inputs, list[jax.ShapeDtypeStruct]]:
    """The kernel, its inputs and its padded outputs.

    Saved arrays, of which there are at most two, come only with `Form.X`.
    """
    form, shape = call.form, operands.shape(call.form, sizes)
    given = iter(operands.parts)

    def parts_of(w: Any) -> list[Array]:
        return [pad(part, (1, STEP, STEP), TILE_M) for part in next(given, [w.values])]

    terms = [(_padded_rows(x.values), [*map(parts_of, ws)]) for x, ws in operands.terms]
    inputs, (left, weights) = with_terms(operands, terms), terms[0]
    padded = form.shape(left.shape, weights[0][0].shape, len(sizes))
    is_narrow = len(weights) > 1 or (inputs.saved and left.shape[1] <= _SHORT_K)
    width = 128 if is_narrow else pipeline.tile_width(padded[1])
    term_steps = left.shape[1] // STEP
    steps = len(operands.terms) * term_steps
    # The saved arrays come through the ring too, after the operands, so they are prefetched.
    saved_steps = width // CHUNK if inputs.saved else 0

    def produce(refs: Inputs, ring: Ring, tile: Tile, first: Array) -> int:
        rows, columns = pl.ds(first_row(tile), TILE_M), pl.ds(tile.n * width, width)

        def fill_term(first: Array, left: Ref, weights: Sequence[Sequence[Ref]]) -> None:
            def fill(part: Sequence[Ref], group: Array, step: Array) -> None:
                summed = pl.ds(step * STEP, STEP)
                place = (summed, columns) if form is Form.Y else (columns, summed)
                sources = [w.at[group, *place] for w in part]
                ring.fill(first + step, [left.at[rows, summed], *sources], tile.is_stacked)

            group = tile.group
            for part in zip(*weights, strict=True):
                is_here = len(weights[0]) == 1 or (group >= 0) & (group < part[0].shape[0])
                count = term_steps if is_here is True else jnp.where(is_here, term_steps, 0)
                repeat(count, functools.partial(fill, part, group))
                group -= part[0].shape[0]

        def fill_saved(step: Array) -> None:
            chunk = pl.ds(tile.n * width + step * CHUNK, CHUNK)
            # A stage's barrier counts two copies, so a single array is copied twice.
            arrays = refs.saved[0], refs.saved[-1]
            ring.fill(first + steps + step, [array.at[rows, chunk] for array in arrays])

        for index, term in enumerate(refs.terms):
            fill_term(first + index * term_steps, *term)
        if saved_steps:
            repeat(saved_steps, fill_saved)
        return steps + saved_steps

    def consume(
        refs: Inputs,
        outputs: Sequence[Ref],
        ring: Ring,
        tile: Tile,
        first: Array,
        half: Array,
        writer: Writer,
    ) -> int:
        mine, own = pl.ds(half * HALF, HALF), own_rows(tile, half)
        vectors = [load_vector(ref.at[pl.ds(own[0], HALF)], 0) for ref in refs.vectors]

        def step(accumulators: Sequence[Ref], buffers: Sequence[Ref]) -> None:
            for accumulator, w in zip(accumulators, buffers[1:], strict=True):
                w = w if form is Form.Y else w.transpose((1, 0))
                plgpu.wgmma(accumulator, buffers[0].at[mine], w)

        widths = [width] * len(weights)
        sums = ring.accumulate(first, steps, is_busy(tile, *own[1:]), widths, step)
        for chunk, offset in enumerate(range(0, width, CHUNK)):
            column = tile.n * width + offset
            values = [total[:, offset : offset + CHUNK] for total in sums]
            values = with_biases(values, refs.biases, tile.group, column)
            if saved_steps:
                values += ring.take(first + steps + chunk, mine, len(refs.saved))
            values += [spread(vector, (HALF, CHUNK), 0) for vector in vectors]
            results.store(values, outputs, writer, own, column)
        return steps + saved_steps

    buffers = [(TILE_M, STEP)] + [(STEP, width) if form is Form.Y else (width, STEP)] * len(weights)
    n_tiles = pl.cdiv(padded[1], width)
    kernel = pipeline.Kernel(epilogue.name, buffers, m_tiles, n_tiles, produce, consume, paired)
    results = Results(epilogue, call.dtype, shape, CHUNK)
    return kernel, inputs, results.types((n_tiles + paired) * width)


def multiply(
    call: Call, operands: Operands, epilogue: Epilogue, sizes: Array, gpu: Gpu
) -> list[Array]:
    paired = pipeline.takes_pairs(call, operands, gpu)
    kernel, inputs, outputs = describe(call, operands, epilogue, sizes, paired)
    found = kernel(sizes, inputs, outputs, call.blocks(gpu))
    return Results(epilogue, call.dtype, operands.shape(call.form, sizes), CHUNK).of(found)
