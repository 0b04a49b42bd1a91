"""Stores a range of a tile's rows, through shared memory and the copy engine."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.experts.hopper.base import (
    HALF,
    SWIZZLE_BYTES,
    SWIZZLED,
    Ref,
    div,
    repeat,
)


class Writer:
    """Stores one consumer's part of one tile, through staging buffers that take turns."""

    def __init__(self, *staging: Ref) -> None:
        """It takes a view of the same buffers for each dtype."""
        self._staging, self._stores = {view.dtype: view for view in staging}, 0

    def store(self, value: Array, target: Ref, origin: Array, column: Array, rows: Any) -> None:
        """Copies the range `rows` of `value`, whose corner lies at (`origin`, `column`)."""
        staging = self._staging[target.dtype]
        count, _, width = staging.shape
        for offset in range(0, value.shape[1], width):
            buffer = staging.at[self._stores % count]
            # The last tile may have ended on any buffer, so the first store waits for all.
            plgpu.wait_smem_to_gmem(min(self._stores, count - 1), wait_read_only=True)
            self._stores += 1
            buffer[...] = value[:, offset : offset + width].astype(buffer.dtype)
            plgpu.commit_smem()  # The copy engine must see the stores above.
            end = jnp.where(column + offset < target.shape[1], rows[1], rows[0])
            _copy_rows(buffer, target, origin, column + offset, rows[0], end)


def _copy_rows(
    buffer: Ref, target: Ref, origin: Array, column: Array, first: Array, end: Array
) -> None:
    """A copy's shape is static, so a part of the rows takes several, as one commit group.

    With no rows the group is empty, but it still counts in the `Writer`'s waits.
    """

    def copy(size: int, first: Array, index: Array) -> None:
        row = first + index * size
        part = target.at[pl.ds(origin + row, size), pl.ds(column, buffer.shape[1])]
        plgpu.copy_smem_to_gmem(buffer.at[pl.ds(row, size)], part, commit_group=False)

    for size in (HALF, 8, 1):
        count = div(end - first, size)
        repeat(count, functools.partial(copy, size, first))
        first += count * size
    plgpu.commit_smem_to_gmem_group()


def staging_scratch(rows: tuple[int, ...], dtype: Any) -> Any:
    """A `Writer`'s memory. It is not tiled, so that a copy can start at any of its rows."""
    return plgpu.SMEM((*rows, SWIZZLE_BYTES // dtype.itemsize), dtype, transforms=(SWIZZLED,))
