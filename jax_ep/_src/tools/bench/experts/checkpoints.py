"""Rounds matrices to a checkpoint's tensors, and decodes those. None of this calls the library."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array

from jax_ep._src.common.errors import StateError

_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
# The largest value of each format, and how many along K share a scale. With 0 it is all of them.
_FORMATS = {"mxfp4": (6, 32), "nvfp4": (6, 16), "int4": (7, 32), "fp8": (448, 0), "int8": (127, 0)}
# FP8 has a scale for each such tile instead, as in DeepSeek's checkpoints.
_TILE = 128, 128
_GLOBAL_SCALE = 2.0**-12


def _scales(least: Array, format: str) -> tuple[Array, Array]:
    """As they are stored, and in float32."""
    if format == "mxfp4":
        exponents = jnp.ceil(jnp.log2(least)).astype(jnp.int32) + 127
        return exponents.astype(jnp.uint8), (exponents << 23).view(jnp.float32)
    if format == "nvfp4":
        rounded = jax.lax.reduce_precision(least / _GLOBAL_SCALE, 8, 3)
        return rounded.astype(jnp.float8_e4m3fn), rounded * _GLOBAL_SCALE
    rounded = jax.lax.reduce_precision(least, 8, 7)
    return rounded.astype(jnp.bfloat16), rounded


def _values(wanted: Array, format: str) -> tuple[Array, Array]:
    """As they are stored, and in float32."""
    if format == "fp8":
        # Without the barrier, XLA drops the two casts on a GPU, and with them the rounding.
        stored = jax.lax.optimization_barrier(wanted.astype(jnp.float8_e4m3fn))
        return stored, stored.astype(jnp.float32)
    meant = jnp.round(wanted)
    if format == "int8":
        return meant.astype(jnp.int8), meant
    codes = meant + 8
    if format != "int4":
        codes = sum(abs(wanted) > (a + b) / 2 for a, b in itertools.pairwise(_E2M1)) + 8 * (
            wanted < 0
        )
        meant = jnp.float32([*_E2M1, *(-size for size in _E2M1)])[codes]
    pairs = (codes[..., ::2] + 16 * codes[..., 1::2]).astype(jnp.uint8)
    return pairs.view(jnp.int32) if format == "int4" else pairs, meant


@jax.jit(static_argnums=1)
def encode(w: Array, format: str) -> tuple[dict[str, Array], Array]:
    """The arrays for `pack_weights`, and the matrices `[E, K, N]` that they stand for."""
    (largest, block), (experts, k, n) = _FORMATS[format], w.shape
    if k % (block or k):
        raise StateError(f"{format} needs widths that divide by {block}, unlike {k}")
    span, wide = (1, *(_TILE if format == "fp8" else (1, block or k))), w.mT.astype(jnp.float32)
    padding = [(0, -size % part) for size, part in zip(wide.shape, span, strict=True)]
    most = jax.lax.reduce_window(abs(wide), 0.0, jax.lax.max, span, span, padding)
    stored, scales = _scales(most / largest, format)
    scales = scales.repeat(span[1], 1).repeat(span[2], 2)[:, :n, :k]
    wanted = wide / scales
    values, meant = _values(jnp.clip(wanted, -largest, largest), format)
    arrays = {"values": values, "scales": stored}
    if format == "nvfp4":
        arrays["global_scale"] = jnp.full(experts, _GLOBAL_SCALE)
    return arrays, (meant * scales).mT.astype(w.dtype)
