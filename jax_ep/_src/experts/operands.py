"""Checks and prepares the arguments that `ragged_dot` and `gated_mlp` have in common."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ep._src.backends.base import FP8
from jax_ep._src.common import checks, compat
from jax_ep._src.common.errors import ArgumentError, ArgumentTypeError
from jax_ep._src.experts.forms import DEFAULT_PRECISION
from jax_ep._src.fp8 import Quantized
from jax_ep._src.runtime import card


def values(operand: Any) -> Array:
    return operand.values if isinstance(operand, Quantized) else operand


def checked(name: str, operand: Any, purpose: str) -> Any:
    """An array of floats, or a `Quantized` of E4M3 values."""
    if not isinstance(operand, Quantized):
        operand = checks.array(name, operand)
        checks.summable(name, operand, purpose)
        return operand
    operand = dataclasses.replace(
        operand,
        values=checks.array(f"{name}.values", operand.values),
        scales=checks.array(f"{name}.scales", operand.scales),
    )
    if operand.values.dtype != FP8:
        raise ArgumentTypeError(f"{name}.values has dtype {operand.values.dtype}; pass {FP8}")
    return operand


def check_shapes(rows: Array, w: Array, name: str) -> None:
    if rows.ndim != 2 or w.ndim != 3 or rows.shape[1] != w.shape[1]:
        raise ArgumentError(
            f"rows has shape {rows.shape} and {name} {w.shape}; pass rows as [C, K] and {name} as "
            "[L, K, N]"
        )


class PlannedSizes(NamedTuple):
    """The `group_sizes` of the plan that made the rows. They fit, and need no clipping."""

    sizes: Array


def sizes_within(group_sizes: Any, rows: Array, w: Array, name: str) -> Array:
    """The kernels trust the sizes, so wrong ones must not lead them out of the arrays."""
    is_planned = isinstance(group_sizes, PlannedSizes)
    group_sizes = checks.array("group_sizes", group_sizes.sizes if is_planned else group_sizes)
    if group_sizes.shape != w.shape[:1]:
        raise ArgumentError(
            f"group_sizes has shape {group_sizes.shape} but {name} has {len(w)} matrices; pass one "
            "size for each, such as plan.group_sizes with this rank's part of the experts"
        )
    if not jnp.issubdtype(group_sizes.dtype, jnp.integer):
        raise ArgumentTypeError(f"group_sizes has dtype {group_sizes.dtype}; pass integers")
    return group_sizes if is_planned else _jax_ep_clip_sizes(group_sizes, len(rows))


@functools.partial(jax.jit, static_argnums=1)
def _jax_ep_clip_sizes(group_sizes: Array, rows: int) -> Array:
    most = min(rows, jnp.iinfo(group_sizes.dtype).max)
    sizes = jnp.clip(group_sizes, 0, most).astype(jnp.int32)
    # Unlike `cumsum`, this is a single small kernel on a GPU, and its sum cannot wrap around.
    earlier = jnp.where(jnp.tri(len(sizes), k=-1, dtype=bool), sizes, 0)
    starts = lax.reduce(earlier, np.int32(0), lambda a, b: a + jnp.minimum(b, rows - a), (1,))
    return jnp.minimum(sizes, rows - starts)


def varying_alike(arrays: Any) -> Any:
    """In `shard_map`, the gradient of this cast sums that of a replicated `w` over the ranks."""
    axes = frozenset().union(*map(compat.varying_axes, jax.tree.leaves(arrays)))

    def cast(array: Array) -> Array:
        missing = tuple(sorted(axes - compat.varying_axes(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, arrays)


def resolve_precision(precision: Any) -> Any:
    """What `lax.dot` would use here. The default must be read now, and not at lowering."""
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        traced = jax.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))(vector)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"precision is {checks.shown(precision)}; pass what lax.dot takes, such as 'highest'"
        ) from None
    return traced.eqns[0].params["precision"] or DEFAULT_PRECISION


def options(zero_tail: Any, num_sms: Any) -> dict[str, Any]:
    """The free SMs must be read now: the backward pass is traced later, and shares these."""
    num_sms = card.free_sms() if num_sms is None else checks.integer("num_sms", num_sms, 1)
    return {"zero_tail": checks.flag("zero_tail", zero_tail), "num_sms": num_sms}
