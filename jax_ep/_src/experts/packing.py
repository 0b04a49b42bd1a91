"""Repacks a checkpoint's quantised weights for the kernels. See docs/checkpoints.md."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ep._src.backends.base import FP8
from jax_ep._src.common import checks
from jax_ep._src.common.errors import ArgumentError, ArgumentTypeError
from jax_ep._src.experts.forms import pad, total
from jax_ep._src.experts.operand import (
    COLUMNS,
    E2M1_EXPONENT,
    FLOATS,
    FOUR_BITS,
    GAINS,
    PACKED,
    SHIFTS,
    STEP,
    Format,
    Operand,
)

_E8M0, _E4M3 = "float8_e8m0fnu", jnp.dtype(FP8).name
# For each format: the dtype of its values, the weights in each, and the dtypes of its scales.
_STORED = {
    "mxfp4": ("uint8", 2, ("uint8", _E8M0)),
    "nvfp4": ("uint8", 2, (_E4M3,)),
    "int4": ("int32", 8, FLOATS),
    "fp8": (_E4M3, 1, (*FLOATS, _E8M0, "uint8")),
    "int8": ("int8", 1, FLOATS),
}
_BLOCKS = {"mxfp4": 32, "nvfp4": 16}
# The largest finite exponent of E8M0 and bfloat16, with its bias.
_TOP = 254


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedWeights(Operand):
    """The matrices `[E, K, N]` of `pack_weights`, as a pytree. It is not for storing.

    A spec for the matrices cuts its arrays alike. It has `shape` and `dequantize(dtype)`.
    """


def _tensor(name: str, tensor: Any, format: str, dtypes: tuple[str, ...]) -> Array:
    # JAX would narrow a 64-bit tensor, so its dtype is read first.
    dtype, tensor = getattr(tensor, "dtype", None), checks.array(name, tensor)
    if tensor.dtype.name not in dtypes or (dtype != tensor.dtype and dtypes[0] not in FLOATS):
        raise ArgumentTypeError(
            f"{name} has dtype {dtype}, but format={format!r} takes {' or '.join(dtypes)}; "
            "pass the checkpoint's own tensor, or view its bytes as that"
        )
    return tensor


def _sizes(values: Array, format: str) -> tuple[int, int, int]:
    """E, N and K."""
    count, shape = _STORED[format][1], values.shape
    if format == "mxfp4" and shape[3:] == (16,):
        shape = *shape[:2], shape[2] * 16
    if len(shape) != 3 or 0 in shape or shape[2] * count % _BLOCKS.get(format, 1):
        wanted = "[E, N, K]" if count == 1 else f"[E, N, K/{count}]"
        wanted += " or [E, N, K/32, 16]" * (format == "mxfp4")
        wanted += f", with K a multiple of {_BLOCKS[format]}" if format in _BLOCKS else ""
        raise ArgumentError(
            f"values has shape {values.shape}, but format={format!r} takes {wanted}; stack the "
            "experts' tensors, with the outputs first"
        )
    return shape[0], shape[1], shape[2] * count


def _span(scales: Array, format: str, experts: int, n: int, k: int) -> tuple[int, int]:
    """How many columns, and how many values along K, share a scale."""
    spans = [(n, k), (1, k), (STEP, STEP)]
    if format in _BLOCKS:
        spans = [(1, _BLOCKS[format])]
    elif format == "int4":
        groups = 32, 64, *range(STEP, k, STEP)
        spans = [(1, group) for group in groups if k % group == 0] + [(1, k)]
    shapes = {
        (experts, -(-n // columns), -(-k // group)): (columns, group) for columns, group in spans
    }
    if scales.shape not in shapes:
        raise ArgumentError(
            f"scales has shape {scales.shape}, but format={format!r} with E, N, K = {experts}, "
            f"{n}, {k} takes {' or '.join(map(str, shapes))}; pass the scales of these values, "
            "with the outputs first"
        )
    return shapes[scales.shape]


def _global_scale(global_scale: Any, format: str, experts: int) -> Array | None:
    if (global_scale is None) == (format == "nvfp4"):
        raise ArgumentError(
            f"global_scale is {'missing' if global_scale is None else 'given'} with "
            f"format={format!r}; pass it for 'nvfp4', and for no other format"
        )
    if global_scale is None:
        return None
    global_scale = _tensor("global_scale", global_scale, format, FLOATS)
    if global_scale.shape not in ((experts,), (experts, 1)):
        raise ArgumentError(
            f"global_scale has shape {global_scale.shape}; pass one an expert, as ({experts},)"
        )
    return global_scale


def _in_steps(array: Array, count: int) -> Array:
    """From `[E, N, anything]` to `[E, steps, N, count]`, padded with zeros."""
    array = pad(array, (1, COLUMNS, count))
    return array.reshape(*array.shape[:2], -1, count).swapaxes(1, 2)


def _packed_values(values: Array, format: str) -> Array:
    if format not in FOUR_BITS:
        return _in_steps(values, STEP)
    pairs = values.view(jnp.uint8).reshape(*values.shape[:2], -1)
    # The padding must stand for zeros, which in "int4" are eights.
    zeros = jnp.uint8(0x88 if format == "int4" else 0)
    pairs = _in_steps(pairs ^ zeros, STEP // 2) ^ zeros
    pairs = pairs.reshape(*pairs.shape[:3], 4, 4, 4).astype(jnp.uint32)
    halves = pairs & 15 | pairs >> 4 << 16
    words = total([halves[..., pair, :] << shift for pair, shift in enumerate(SHIFTS)])
    return words.mT.reshape(*pairs.shape[:3], 16)


def _with_factor(scales: Array, global_scale: Any, format: str) -> tuple[Array, Array]:
    """The scales that E2M1's bits are multiplied by, and the factor of each 8 columns."""
    scales = pad(scales.view(jnp.uint8), (1, COLUMNS, 1))
    groups = scales.reshape(len(scales), -1, COLUMNS * scales.shape[2])
    if format == "nvfp4":
        is_nan = jnp.isnan(groups.view(FP8))
        factor = global_scale.astype(jnp.float32).reshape(-1, 1)
        factor *= 2.0 ** -(GAINS[format] + E2M1_EXPONENT)
    else:
        is_nan = groups > _TOP
        # The largest scale becomes the largest power of two, and the factor is a normal number.
        largest = jnp.clip(groups.max(2), 2, _TOP)
        scales = (groups + (_TOP - largest)[..., None]).reshape(scales.shape)
        factor = ((largest.astype(jnp.int32) - 1) << 23).view(jnp.float32)
    # The kernels do not look for NaN among the scales.
    return scales, jnp.where(is_nan.any(2), jnp.nan, factor)


def _pack(
    values: Array, scales: Array, global_scale: Any, *, format: Format, span: tuple[int, int]
) -> PackedWeights:
    experts, n, k = _sizes(values, format.name)
    values, factor = _packed_values(values, format.name), None
    if format.name in GAINS:
        scales, factor = _with_factor(scales, global_scale, format.name)
        factor = factor[:, None].repeat(values.shape[1], 1)
    else:
        scales = scales.view(_E8M0) if scales.dtype == jnp.uint8 else scales
        scales = scales.astype(format.scale_dtype).repeat(span[0], 1)[:, :n]
        scales = scales.repeat(-(-span[1] // format.block), 2)[..., : -(-k // format.block)]
    words = _in_steps(scales, STEP // format.block).view(jnp.uint32)
    return PackedWeights(
        values, words.mT.reshape(experts, -1, words.shape[2]), factor, format=format
    )


@jax.jit(static_argnames=("format", "span"))
def _pack_sharded(values: Array, scales: Array, global_scale: Any, **static: Any) -> PackedWeights:
    """Explicit sharding cannot follow the reshapes. The result is split over experts only."""
    sharding = jax.typeof(values).sharding
    pack: Any = functools.partial(_pack, **static)
    if sharding.mesh.explicit_axes:
        pack = jax.sharding.auto_axes(
            pack, out_sharding=sharding.update(spec=jax.P(sharding.spec[0]))
        )
    return pack(values, scales, global_scale)


def pack_weights(
    values: Array, scales: Array, *, format: str, global_scale: Array | None = None
) -> PackedWeights:
    """Repacks the experts' quantised tensors once, for `gated_mlp`, `ragged_dot` and `Mlp`.

    Args:
      values: as the checkpoint stores them, stacked by expert: `[E, N, K]` with the outputs first,
        and with several 4-bit values in each element.
      scales: as the checkpoint stores them. docs/checkpoints.md has each format's shapes.
      format: "mxfp4", "nvfp4", "int4", "fp8" or "int8".
      global_scale: for "nvfp4", `[E]` floats that the weights are multiplied by.

    Returns:
      What stands for the matrices `[E, K, N]`.
    """
    checks.one_of("format", format, PACKED)
    values = _tensor("values", values, format, _STORED[format][:1])
    scales = _tensor("scales", scales, format, _STORED[format][2])
    experts, n, k = _sizes(values, format)
    span = _span(scales, format, experts, n, k)
    global_scale = _global_scale(global_scale, format, experts)
    if format in _BLOCKS:
        block, dtype = span[1], _E8M0 if format == "mxfp4" else _E4M3
    else:
        dtype = "bfloat16" if format == "int4" and scales.dtype == jnp.bfloat16 else "float32"
        # A column's scales fill whole words in each step.
        block = STEP * jnp.dtype(dtype).itemsize // 4
        block = block if span[1] == k else math.gcd(block, span[1])
    unpadded = k if k % STEP else 0, n if n % COLUMNS else 0
    is_tiled = format == "fp8" and span[0] > 1
    stored = Format(format, block, dtype, unpadded, n * is_tiled)
    return _pack_sharded(values, scales, global_scale, format=stored, span=span)
