"""The shape of the tiles, and which of them a block takes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_ep._src.experts.hopper import pipeline
from jax_ep._src.experts.hopper.base import HALF, Ref, div, rem, repeat
from jax_ep._src.experts.hopper.transposed import ptx

_LANES = 32


class Tiling(NamedTuple):
    consumers: int
    # A consumer has so many slabs of 64 columns in each array of weights.
    slabs: int
    # A tile is computed with the first of these numbers of rows that holds it.
    heights: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.consumers * self.slabs * HALF


class Tile(NamedTuple):
    group: Array
    # Its first row and column in the result, and the number of its rows.
    row: Array
    column: Array
    rows: Array


def _warp_sum(values: list[Array]) -> Array:
    text = "redux.sync.add.s32 $0, $1, -1;"
    return ptx.run(text, "r", sum(values[1:], values[0]))[0]


def _sum_of_earlier_lanes(value: Array) -> Array:
    text = "{{ .reg .pred p; shfl.sync.up.b32 $0|p, $1, {}, 0, -1; @!p mov.b32 $0, 0; }}"
    inclusive = value
    for distance in (1, 2, 4, 8, 16):
        inclusive += ptx.run(text.format(distance), "r", inclusive)[0]
    return inclusive - value


def for_each(
    sizes: Ref, tiling: Tiling, width: int, blocks: int, body: Callable[[Tile, Array], None]
) -> Array:
    """Runs `body(tile, turn)` on this block's tiles, and returns their number.

    The lanes of a warp share the groups among them, so that the search for a tile takes about as
    long for a hundred groups as for one.
    """
    groups, height, across = sizes.shape[0], tiling.heights[-1], math.ceil(width / tiling.width)
    share, band = math.ceil(groups / _LANES), pipeline._band(blocks)

    def tiles_down(size: Array) -> Array:
        return div(size + (height - 1), height)

    def own_sizes() -> list[Array]:
        mine = [(ptx.thread() & _LANES - 1) * share + index for index in range(share)]
        return [jnp.where(g < groups, sizes[jnp.minimum(g, groups - 1)], 0) for g in mine]

    def find(number: Array) -> Tile:
        mine, strip = own_sizes(), div(number, across)
        counts = [*map(tiles_down, mine)]
        end, before = _sum_of_earlier_lanes(sum(counts[1:], counts[0])), []
        for count in counts:
            end += count
            before.append((end <= strip).astype(jnp.int32))
        group = _warp_sum(before)
        start, strips = (_warp_sum([*map(lax.mul, before, values)]) for values in (mine, counts))
        size, number = (
            _warp_sum([jnp.where((ptx.thread() & 31) == 0, sizes[group], 0)]),
            number - strips * across,
        )
        top = div(number, band * across) * band
        rest, down = number - top * across, jnp.minimum(tiles_down(size) - top, band)
        first = (top + rem(rest, down)) * height
        column = div(rest, down) * tiling.width
        return Tile(group, start + first, column, jnp.minimum(size - first, height))

    block, tiles = lax.axis_index("block"), _warp_sum([*map(tiles_down, own_sizes())]) * across
    turns = div(tiles - block + (blocks - 1), blocks)
    repeat(turns, lambda turn: body(find(block + turn * blocks), turn))
    return turns
