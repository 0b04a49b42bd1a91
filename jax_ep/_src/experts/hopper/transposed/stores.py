"""Stores the results, which the consumers hold with a column in each of their rows.

They are transposed on the way to shared memory, so that a thread can write 16 bytes of a row.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.experts.hopper.base import HALF, Ref, div, rem
from jax_ep._src.experts.hopper.casts import scales_for
from jax_ep._src.experts.hopper.transposed import ptx
from jax_ep._src.experts.hopper.transposed.ptx import Registers, each
from jax_ep._src.experts.hopper.transposed.tiles import Tile, Tiling
from jax_ep._src.experts.operand import STEP
from jax_ep._src.fp8 import Fp8

_WARPGROUP = 128
# Pallas uses the named barriers below this one.
_FIRST_BARRIER = 8


class Stores(NamedTuple):
    tiling: Tiling
    dtype: Any
    # Whether the first result is cast to FP8. The consumers then store together, as a block of 128
    # columns may lie in both.
    casts: bool

    @property
    def rows(self) -> int:
        """The rows that are stored at a time."""
        return min(32, self.tiling.heights[-1])

    @property
    def _teams(self) -> int:
        return 1 if self.casts else self.tiling.consumers

    @property
    def _pitch(self) -> int:
        """The bytes of a staged row. The last 16 keep neighbouring rows in different banks."""
        return self.tiling.width // self._teams * self.dtype.itemsize + 16

    def scratch(self) -> Any:
        return plgpu.SMEM((self._teams * self.rows * self._pitch,), jnp.int8)

    def store(
        self, staging: Ref, slabs: list[Registers], targets: list[Ref], tile: Tile, offset: int
    ) -> None:
        """Stores a consumer's float32 values of the tile's rows from `offset` on.

        The targets are an array, and its scales if it is cast.
        """
        threads = self.tiling.consumers // self._teams * _WARPGROUP
        team, thread = div(ptx.thread(), threads), rem(ptx.thread(), threads)
        base, width = (
            ptx.address(staging) + team * (self.rows * self._pitch),
            self.tiling.width // self._teams,
        )

        def meet() -> None:
            ptx.run(f"bar.sync $0, {threads};", "", team + _FIRST_BARRIER)

        meet()  # The last rows have been read.
        for index, values in enumerate(slabs):
            slab = div(thread, _WARPGROUP) * len(slabs) + index
            self._stage(base, slab * HALF + (thread >> 5 & 3) * 16, thread & 31, values)
        meet()
        count = 16 // self.dtype.itemsize
        across = width // count
        first, part = div(thread, across), rem(thread, across)
        source, column = (
            base + first * self._pitch + part * 16,
            tile.column + team * width + part * count,
        )
        is_inside = column < targets[0].shape[1]
        for down in range(0, self.rows, threads // across):
            words, row = ptx.load(source, down * self._pitch, "rrrr"), first + (offset + down)
            is_mine, row = is_inside & (row < tile.rows), tile.row + row
            if targets[1:]:
                words, scale = _in_fp8([jnp.where(is_inside, w, 0) for w in words], self.dtype)
                target = targets[1].at[row, pl.ds(div(column, STEP), 1)]
                ptx.store_global(is_mine & (rem(column, STEP) == 0), target, [scale])
            ptx.store_global(is_mine, targets[0].at[row, pl.ds(column, count)], words)

    def _stage(self, base: Array, column: Array, lane: Array, values: Registers) -> None:
        """Writes a warp's 16 columns."""
        if self.dtype == jnp.float32:
            first = base + (lane & 3) * (2 * self._pitch) + (column + (lane >> 2)) * 4
            for i, value in enumerate(values):
                ptx.store(first, (i // 4 * 8 + i % 2) * self._pitch + i // 2 % 2 * 32, [value])
            return
        pairs = ptx.pack(values[::2], values[1::2], self.dtype)
        first = base + ((lane >> 4) * 8 + (lane & 7)) * self._pitch + (column + (lane & 8)) * 2
        for i in range(0, len(pairs), 4):
            target = f"[$0 + {4 * i * self._pitch}]"
            text = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {target}, {{$1, $2, $3, $4}};"
            ptx.run(text, "", first, *pairs[i : i + 4])


def _in_fp8(pairs: Registers, dtype: Any) -> tuple[Registers, Array]:
    """A thread's 8 values of a block that 16 lanes share, and its scale, by the rule of `Fp8()`."""

    def larger(first: Any, second: Any) -> Array:
        return each("max.NaN.f32", first, second)[0]

    low, high = ptx.unpack(pairs, dtype)
    largest = functools.reduce(larger, each("abs.f32", low + high))
    for distance in (1, 2, 4, 8):
        text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
        largest = larger(largest, *ptx.run(text, "f", largest))
    # A GPU's divisions are approximate, so these must be the same as those of `casts.by_rows`.
    scale = scales_for(largest, Fp8())
    inverse = 1 / scale
    low, high = (each("mul.rn.f32", half, inverse) for half in (low, high))
    return ptx.pack_fp8(low[::2], high[::2], low[1::2], high[1::2]), scale
