"""Dispatch and combine. derivatives.py turns each into the other."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jax_ep._src.backends import xla_fp8
from jax_ep._src.backends.base import Array, Backend, MoveSpec, Routing, split_routing
from jax_ep._src.common import compat
from jax_ep._src.primitives.define import Batched, define, map_over_batch, register_batching

# A term is the rows of a combine, and their weights or None.
Term = tuple[Any, Any]


def dispatch(
    routing: Routing,
    leaves: Sequence[Array],
    weights: Array | None = None,
    expert_output: Array | None = None,
    **params: Any,
) -> Sequence[Array]:
    """What `Backend.dispatch` gives. Either all leaves are empty or none is."""
    spec = params["spec"]
    if leaves[0].size == 0 or spec.capacity == 0:
        rows = [jnp.zeros_like(x, t, shape) for x in leaves for shape, t in spec.row_types(x)]
        return [rows[0], rows[1] + xla_fp8.scale_of_zeros(spec)] if spec.quantize else rows
    extras = [extra for extra in (weights, expert_output) if extra is not None]
    flags = {"weighted": weights is not None, "wants_weight_grads": expert_output is not None}
    return dispatch_p.bind(*routing, *leaves, *extras, **flags, **params)


def combine(
    routing: Routing, terms: Sequence[Term], addend: Array | None = None, **params: Any
) -> Array:
    """The sum of the terms' combines and the addend. Either all terms have weights or none has.

    A tangent has a term for the rows and one for the weights. Kept in one equation, they transpose
    to one dispatch.
    """
    rows, tokens = terms[0][0], len(routing.rank_of)
    if rows.size == 0 or tokens == 0:
        # An empty addend is not read: XLA cannot compile a `shard_map` of empty inputs alone.
        zeros = jnp.zeros_like(rows, shape=(tokens, rows.shape[1]))
        return zeros if addend is None or addend.size == 0 else addend
    operands = [operand for term in [*terms, (addend,)] for operand in term if operand is not None]
    flags = {"weighted": terms[0][1] is not None, "has_addend": addend is not None}
    return combine_p.bind(*routing, *operands, **flags, **params)[0]


def dispatch_operands(
    values: Sequence[Any], weighted: bool, wants_weight_grads: bool
) -> tuple[Routing, list[Any], Any, Any]:
    """Splits the operands of `dispatch_p` into routing, leaves, weights and expert output."""
    routing, (*leaves,) = split_routing(values)
    expert_output = leaves.pop() if wants_weight_grads else None
    weights = leaves.pop() if weighted else None
    return routing, leaves, weights, expert_output


def combine_operands(
    values: Sequence[Any], weighted: bool, has_addend: bool
) -> tuple[Routing, list[Term], Any]:
    """Splits the operands of `combine_p` into routing, terms and addend."""
    routing, (*rest,) = split_routing(values)
    addend = rest.pop() if has_addend else None
    if weighted:
        return routing, list(zip(rest[::2], rest[1::2], strict=True)), addend
    return routing, [(rows, None) for rows in rest], addend


def row_avals(leaves: Sequence[Any], spec: MoveSpec) -> list[Any]:
    """Each leaf's rows vary over the mesh axes that it does, whatever travels with it."""
    return [compat.aval_like(x, *type_) for x in leaves for type_ in spec.row_types(x)]


def _dispatch_avals(
    *avals: Any, spec: MoveSpec, weighted: bool, wants_weight_grads: bool, **_: Any
) -> list[Any]:
    routing, leaves, _weights, _expert_output = dispatch_operands(
        avals, weighted, wants_weight_grads
    )
    weight_grads = [compat.aval_like(leaves[0], routing.rank_of.shape, jnp.dtype(jnp.float32))]
    return (
        row_avals(leaves, spec) * (weighted or not wants_weight_grads)
        + weight_grads * wants_weight_grads
    )


def _dispatch_lowering(
    backend: Backend, *operands: Array, spec: MoveSpec, weighted: bool, wants_weight_grads: bool
) -> Sequence[Array]:
    return backend.dispatch(*dispatch_operands(operands, weighted, wants_weight_grads), spec)


def dispatch_batched(
    operands: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> Batched:
    """The batching rule. Leaves that are the same for the whole batch travel once."""
    routing, leaves, _, _ = dispatch_operands(
        operands, params["weighted"], params["wants_weight_grads"]
    )
    routing_axes, leaf_axes = split_routing(axes)
    if len(leaves) == 1 or any(axis is not None for axis in routing_axes) or None not in leaf_axes:
        return map_over_batch(dispatch_p, operands, axes, **params)
    fixed = [x for x, axis in zip(leaves, leaf_axes, strict=True) if axis is None]
    mapped = [x for x, axis in zip(leaves, leaf_axes, strict=True) if axis is not None]
    mapped_axes: list[Any] = [*routing_axes, *(axis for axis in leaf_axes if axis is not None)]
    once = iter(dispatch_p.bind(*routing, *fixed, **params))
    each = iter(map_over_batch(dispatch_p, [*routing, *mapped], mapped_axes, **params)[0])
    rows = [next(once if axis is None else each) for axis in leaf_axes]
    return rows, [None if axis is None else 0 for axis in leaf_axes]


def _combine_avals(*avals: Any, **_: Any) -> list[Any]:
    routing, (rows, *_others) = split_routing(avals)
    return [compat.aval_like(rows, (routing.rank_of.shape[0], rows.shape[1]), rows.dtype)]


def _combine_lowering(
    backend: Backend, *operands: Array, spec: MoveSpec, weighted: bool, has_addend: bool
) -> list[Array]:
    routing, terms, y = combine_operands(operands, weighted, has_addend)
    for rows, weights in terms:
        y = backend.combine(routing, rows, weights, y, spec)
    return [y]


# It has the operands and results of `Backend.dispatch`, but for those that are None.
dispatch_p = define("dispatch", _dispatch_avals, _dispatch_lowering)
register_batching(dispatch_p, dispatch_batched)

# It takes the routing, each term's rows and weights, and the addend, and gives y.
combine_p = define("combine", _combine_avals, _combine_lowering)
