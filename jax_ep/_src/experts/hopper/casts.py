"""The kernels that cast to FP8 and transpose, since FP8 `wgmma` sums only over minor dimensions.

Memory bounds them. A block takes one tile of 128 x 128, and the several blocks of an SM hide each
other's copies.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.backends import xla_fp8
from jax_ep._src.backends.base import FP8
from jax_ep._src.experts.forms import Form, cut, pad
from jax_ep._src.experts.hopper import instructions
from jax_ep._src.experts.hopper.base import (
    ALIGN,
    STEP,
    SWIZZLED,
    Ref,
    div,
    load,
    load_vector,
    rem,
    spread,
)
from jax_ep._src.experts.operand import Format, Operand
from jax_ep._src.experts.quantize import LEAST_SLAB_SCALE
from jax_ep._src.fp8 import Fp8

BLOCK = 128
E4M3 = Format("e4m3", BLOCK)
# A copy starts at a multiple of 4 scales and moves a multiple of 32, so it takes this many to
# cover any `BLOCK` of them.
_WINDOW = BLOCK + 32
_TILE = plgpu.SMEM((BLOCK, BLOCK), FP8, transforms=(SWIZZLED,))


def scales_for(amax: Array, fp8: Fp8) -> Array:
    """The scales of blocks with these largest magnitudes."""
    least = xla_fp8.LEAST_OF_COTANGENTS if fp8.gradients else xla_fp8.LEAST_OF_VALUES
    scales = jnp.maximum(amax.astype(jnp.float32), least) / xla_fp8.LARGEST
    return scales if fp8.scale == "float32" else xla_fp8.up_to_a_power_of_two(scales)


def by_rows(block: Array, fp8: Fp8) -> tuple[Array, Array]:
    """One block of each row, divided by its scale, and the scales."""
    scales = scales_for(jnp.abs(block).max(axis=1), fp8)
    return block.astype(jnp.float32) * spread(1 / scales, block.shape, 0), scales


def padded(values: Array) -> Array:
    """A copy of E4M3 values needs rows of a multiple of 16 bytes, and fills the rest with zeros."""
    return pad(values, (1,) * (values.ndim - 1) + (16,), BLOCK)


def scales_length(rows: int) -> int:
    """Kernels keep the rows' scales as `[blocks, this many]`."""
    return max(rows + -rows % ALIGN, _WINDOW)


def scales_by_block(rows: Operand) -> Array:
    count = len(rows.values)
    return jnp.pad(rows.scales.T, ((0, 0), (0, scales_length(count) - count)))


def as_rows(values: Array, scales: Array, shape: Sequence[int]) -> Operand:
    """The inverse of `padded` and `scales_by_block`. XLA cancels the two."""
    return Operand(
        cut(values, shape), scales[: pl.cdiv(shape[1], BLOCK), : shape[0]].T, format=E4M3
    )


def block(index: Array) -> Any:
    return pl.ds(index * BLOCK, BLOCK)


def _launch(
    name: str,
    body: Callable[..., None],
    grid: Sequence[int],
    inputs: Sequence[Array],
    outputs: Any,
    **scratch: Any,
) -> list[Array]:
    """Runs `body(the block's indices, *inputs, *outputs, **scratch)`."""

    def with_indices(*refs: Ref, **scratch: Any) -> None:
        # The grid is flat, since CUDA's second dimension ends at 65,535.
        number = lax.axis_index("block")
        indices = [rem(div(number, math.prod(grid[i + 1 :])), size) for i, size in enumerate(grid)]
        body(indices, *refs, **scratch)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    kernel = plgpu.kernel(
        with_indices,
        out_type=tuple(jax.ShapeDtypeStruct(*output) for output in outputs),
        scratch_types=scratch,
        grid=(math.prod(grid),),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            reduction_scratch_bytes=128, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )
    return list(kernel(*inputs))


def _for_floats(dtype: Any) -> dict[str, Any]:
    tiled = plgpu.TilingTransform((ALIGN, 128 // dtype.itemsize)), SWIZZLED
    return {"tile": plgpu.SMEM((BLOCK, BLOCK), dtype, transforms=tiled), "full": plgpu.Barrier()}


def _store(value: Array, buffer: Ref, target: Ref, transpose: bool = False) -> None:
    if transpose:
        value = plgpu.layout_cast(value, plgpu.Layout.WGMMA_TRANSPOSED)
    (buffer.transpose((1, 0)) if transpose else buffer)[...] = value.astype(FP8)
    plgpu.commit_smem()  # The copy engine must see the stores above.
    plgpu.copy_smem_to_gmem(buffer, target)


def matrices(w: Array, fp8: Fp8, forms: Sequence[Form]) -> list[Operand]:
    """A copy for each of the forms, with the dimension that it sums over as the minor one."""
    shape, w = w.shape, pad(w, (1, 16, STEP), BLOCK)
    grid = len(w), pl.cdiv(shape[1], BLOCK), pl.cdiv(shape[2], BLOCK)

    def body(
        indices: Any, w: Ref, scales: Ref, *copies: Ref, tile: Ref, full: Ref, out: Any
    ) -> None:
        group, down, across = indices
        plgpu.copy_gmem_to_smem(w.at[group, block(down), block(across)], tile, full)
        plgpu.barrier_wait(full)
        scale = scales_for(jnp.abs(tile[...]).max(axis=1).astype(jnp.float32).max(), fp8)
        scales[group, down, across] = scale
        for form, copy, buffer in zip(forms, copies, out, strict=True):
            place = (across, down) if form is Form.Y else (down, across)
            # The tile is read anew each time, which leaves registers for more blocks.
            value = tile[...].astype(jnp.float32) * (1 / scale)
            _store(value, buffer, copy.at[group, *map(block, place)], form is Form.Y)

    outputs = [(grid, jnp.float32), *(((w.mT if f is Form.Y else w).shape, FP8) for f in forms)]
    scratch = _for_floats(w.dtype) | {"out": [_TILE] * len(forms)}
    scales, *copies = _launch("cast_matrices", body, grid, [w], outputs, **scratch)
    copies = [copy.mT if form is Form.Y else copy for form, copy in zip(forms, copies, strict=True)]
    return [Operand(cut(copy, shape), scales, format=E4M3) for copy in copies]


def rows(x: Array, fp8: Fp8, sizes: Array) -> Operand:
    """The tail is left unwritten."""
    shape, x = x.shape, pad(x, (ALIGN, STEP), BLOCK)
    grid = pl.cdiv(shape[0], BLOCK), pl.cdiv(shape[1], BLOCK)

    def body(
        indices: Any, used: Ref, x: Ref, values: Ref, scales: Ref, tile: Ref, full: Ref, out: Ref
    ) -> None:
        down, across = indices
        count = used[0] - down * BLOCK

        @pl.when(count > 0)
        def cast() -> None:
            plgpu.copy_gmem_to_smem(x.at[block(down), block(across)], tile, full)
            plgpu.barrier_wait(full)
            value, of_rows = by_rows(tile[...], fp8)
            instructions.store_range(scales.at[across, block(down)], of_rows, jnp.int32(0), count)
            _store(value, out, values.at[block(down), block(across)])

    inputs = [sizes.sum(keepdims=True, dtype=jnp.int32), x]
    outputs = [(x.shape, FP8), ((grid[1], scales_length(shape[0])), jnp.float32)]
    values, scales = _launch(
        "cast_rows", body, grid, inputs, outputs, out=_TILE, **_for_floats(x.dtype)
    )
    return as_rows(values, scales, shape)


def first_slab(group: Array, start: Array) -> Array:
    """Each group may end on a short slab, so each gets one more than its share of the rows."""
    return div(start, BLOCK) + group


def in_slabs(rows: Operand, sizes: Array) -> list[Array]:
    """What `quantize.in_slabs` means, as values `[slabs, K, 128]` and scales `[slabs, blocks]`.

    A group's last slab is filled with zeros.
    """
    values, scales = padded(rows.values), scales_by_block(rows)
    grid = len(values) // BLOCK + len(sizes), len(scales)
    ends, slabs = jnp.cumsum(sizes), lax.iota(jnp.int32, grid[0])[:, None]
    starts = ends - sizes
    firsts = (
        starts[None] + (slabs - first_slab(lax.iota(jnp.int32, len(sizes)), starts)[None]) * BLOCK
    )
    is_used = (starts[None] <= firsts) & (firsts < ends[None])
    spans = [jnp.where(is_used, a, 0).sum(1, jnp.int32) for a in (firsts, ends[None] - firsts)]

    def body(
        indices: Any,
        firsts: Ref,
        counts: Ref,
        values: Ref,
        scales: Ref,
        *results: Ref,
        tiles: Any,
        window: Ref,
        full: Ref,
    ) -> None:
        slab, across = indices
        first, count = firsts[slab], counts[slab]

        @pl.when(count > 0)
        def transpose() -> None:
            aligned, shape = div(first, 4) * 4, (BLOCK, BLOCK)
            plgpu.copy_gmem_to_smem(values.at[pl.ds(first, BLOCK), block(across)], tiles[0], full)
            plgpu.copy_gmem_to_smem(scales.at[across, pl.ds(aligned, _WINDOW)], window, full)
            plgpu.barrier_wait(full)
            row = plgpu.broadcasted_iota(
                jnp.int32, (BLOCK,), 0, layout=plgpu.Layout.WGMMA.reduce(1)
            )
            of_rows = load_vector(window.at[pl.ds(first - aligned, BLOCK)], 0)
            scale = jnp.maximum(jnp.where(row < count, of_rows, 0).max(), LEAST_SLAB_SCALE)
            results[1][slab, across] = scale
            value = load(tiles[0], plgpu.Layout.WGMMA).astype(jnp.float32)
            value = jnp.where(
                spread(row, shape, 0) < count, value * spread(of_rows / scale, shape, 0), 0
            )
            _store(value, tiles[1], results[0].at[slab, block(across)], transpose=True)

    outputs = [((grid[0], values.shape[1], BLOCK), FP8), (grid, jnp.float32)]
    window, full = plgpu.SMEM((_WINDOW,), jnp.float32), plgpu.Barrier(num_arrivals=2)
    scratch = {"tiles": [_TILE] * 2, "window": window, "full": full}
    return _launch("transpose_rows", body, grid, [*spans, values, scales], outputs, **scratch)
