"""The sizes, and the small operations, that all of Hopper's kernels are written with."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any

# The rows of one `wgmma`, and so of one consumer.
HALF = 64
TILE_M = 2 * HALF
# The 16-bit values in one swizzled row of 128 bytes. Each step sums over so many.
STEP = 64
# Operands are tiled in this many rows, so a copy of one starts at a multiple of it.
ALIGN = 8
# With at most so many rows for each group, a product takes as long as reading its weights.
FEW_ROWS = 64

SWIZZLE_BYTES = 128
SWIZZLED = plgpu.SwizzleTransform(SWIZZLE_BYTES)


def div(x: Array, y: int | Array) -> Array:
    """`x // y` without the corrections for negative numbers."""
    return lax.div(x, jnp.int32(y))


def rem(x: Array, y: int | Array) -> Array:
    return lax.rem(x, jnp.int32(y))


def repeat(count: int | Array, body: Callable[[Array], None]) -> None:
    lax.fori_loop(jnp.int32(0), jnp.int32(count), lambda index, _: body(index), None)


def load(ref: Ref, layout: Any) -> Array:
    # JAX 0.10 requires an index here, and later versions deprecate it.
    index = [()] if jax.__version_info__ < (0, 11) else []
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def load_vector(ref: Ref, axis: int, layout: Any = plgpu.Layout.WGMMA) -> Array:
    """Reads memory straight into the registers that hold that axis of an accumulator."""
    return load(ref, layout.reduce(1 - axis))


def spread(
    vector: Array, shape: tuple[int, ...], axis: int, layout: Any = plgpu.Layout.WGMMA
) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def aliased(views: Sequence[Any]) -> Any:
    """Scratch of which a kernel gets a list of these views."""
    union = (pl if hasattr(pl, "RefUnion") else plgpu).RefUnion  # JAX 0.12 has moved it.
    return union(*views) if len(views) > 1 else list(views)
