"""Planning, alone and in one exchange with a dispatch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from jax_ep._src.backends import xla_plan
from jax_ep._src.backends.base import (
    Array,
    Backend,
    MoveSpec,
    PlanArrays,
    PlanSpec,
    Routing,
    split_plan,
    split_routing,
)
from jax_ep._src.common import compat, native
from jax_ep._src.common.group import Group
from jax_ep._src.primitives import derivatives, exchange
from jax_ep._src.primitives.define import (
    Batched,
    bind_batched,
    define,
    map_over_batch,
    register_batching,
    varying_over,
)

# This stands for the routing among dispatch's tangents and batch axes.
_NO_ROUTING = [None] * len(Routing._fields)


def named(tree: Any) -> Any:
    """Gives the arrays the public name by which a `jax.checkpoint` policy saves a plan."""
    return jax.tree.map(lambda array: checkpoint_name(array, "jax_ep_plan"), tree)


def _weights_to_attach(
    ids: Array, weights: Array | None, group: Group, spec: PlanSpec
) -> list[Array]:
    """The bits of a later combine's weights if they can travel with the ids, or else nothing.

    That saves the combine a crossing. In one node only a small plan takes weights: in a large
    call, one more crossing is lost in the time that the rows take.
    """
    if weights is None or group.backend == "xla" or group.ranks == 1:
        return []
    # The plan, and so the rows, would come to vary over any axis that only the weights vary over.
    varies_more = compat.varying_axes(weights) - compat.varying_axes(ids)
    has_room = group.spans_nodes or native.limits().is_small_plan(*ids.shape, spec.experts)
    if varies_more or not has_room:
        return []
    bits = lax.bitcast_convert_type(lax.stop_gradient(weights).astype(jnp.float32), jnp.int32)
    return [varying_over(bits, sorted(compat.varying_axes(ids)))]


def plan(
    ids: Array, group: Group, spec: PlanSpec, later_weights: Array | None = None
) -> PlanArrays:
    """`later_weights` are those that the plan's combines will take, if they are known."""
    if not ids.size:
        return split_plan(xla_plan.empty_plan(ids, group, spec))[0]
    bits = _weights_to_attach(ids, later_weights, group, spec)
    spec = dataclasses.replace(spec, has_weights=bool(bits))
    return named(split_plan(plan_p.bind(ids, *bits, group=group, spec=spec))[0])


def plan_and_dispatch(
    ids: Array,
    leaves: Sequence[Array],
    weights: Array | None,
    group: Group,
    spec: PlanSpec,
    move: MoveSpec,
    separable: bool,
    later_weights: Array | None,
) -> tuple[PlanArrays, Sequence[Array]]:
    """The plan, and the results of the dispatch.

    A `separable` call becomes two under differentiation. That costs one more exchange, and lets a
    checkpoint save the plan while it recomputes the rows.
    """
    if leaves[0].size and spec.capacity:
        bits, weighted = _weights_to_attach(ids, later_weights, group, spec), weights is not None
        spec = dataclasses.replace(spec, has_weights=bool(bits))
        operands = [ids, *bits, *leaves, *[weights] * weighted]
        return split_plan(
            plan_and_dispatch_p.bind(
                *operands, group=group, plan=spec, spec=move, weighted=weighted, separable=separable
            )
        )
    arrays = plan(ids, group, spec, later_weights)
    return arrays, exchange.dispatch(arrays.routing, leaves, weights, group=group, spec=move)


def _split_operands(values: Sequence[Any], spec: PlanSpec) -> tuple[Sequence[Any], Sequence[Any]]:
    """Takes the operands of `plan_p` off the front."""
    return values[: 1 + spec.has_weights], values[1 + spec.has_weights :]


def _joined(ids: Array, *bits: Array) -> Array:
    """The ids as a backend takes them; see `PlanSpec.has_weights`."""
    return jnp.stack([ids, *bits]) if bits else ids


def _plan_avals(ids: Any, *_: Any, group: Group, spec: PlanSpec) -> list[Any]:
    return [compat.aval_like(ids, t.shape, t.dtype) for t in spec.types(group, *ids.shape)]


def _plan_batched(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Batched:
    results, result_axes = map_over_batch(plan_p, operands, axes, **params)
    if axes[0] is not None:
        return results, result_axes
    # Only the weights differ, so the rest of the plan is the same for the whole batch.
    at = Routing._fields.index("weight_of")
    results = [array if i == at else array[0] for i, array in enumerate(results)]
    return results, [0 if i == at else None for i in range(len(results))]


# It takes the ids and any weights' bits, and gives the arrays of a Plan.
plan_p = define("plan", _plan_avals, lambda backend, *ids, spec: backend.plan(_joined(*ids), spec))
register_batching(plan_p, _plan_batched)


def _both_avals(
    *avals: Any, group: Group, plan: PlanSpec, spec: MoveSpec, weighted: bool, **_: Any
) -> list[Any]:
    ids, arrays = _split_operands(avals, plan)
    leaves = arrays[:-1] if weighted else arrays
    return _plan_avals(*ids, group=group, spec=plan) + exchange.row_avals(leaves, spec)


def _both_lowering(
    backend: Backend, *operands: Array, plan: PlanSpec, spec: MoveSpec, weighted: bool, **_: Any
) -> Sequence[Array]:
    ids, arrays = _split_operands(operands, plan)
    leaves, weights = (arrays[:-1], arrays[-1]) if weighted else (arrays, None)
    return backend.plan_and_dispatch(_joined(*ids), leaves, weights, plan, spec)


def _both_jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    plan: PlanSpec,
    separable: bool,
    **params: Any,
) -> tuple[Sequence[Array], list[Any]]:
    (ids, sent), (_, dsent) = _split_operands(primals, plan), _split_operands(tangents, plan)
    if separable:
        arrays = named(plan_p.bind(*ids, group=params["group"], spec=plan))
        routing = split_routing(arrays)[0].without_weights()
        rows = exchange.dispatch_p.bind(*routing, *sent, wants_weight_grads=False, **params)
        results = [*arrays, *rows]
    else:
        results = plan_and_dispatch_p.bind(*primals, plan=plan, separable=False, **params)
        routing = split_routing(results)[0].without_weights()
    drows = derivatives.dispatch_tangents(
        [*routing, *sent], [*_NO_ROUTING, *dsent], wants_weight_grads=False, **params
    )
    return results, derivatives.or_zeros([*[None] * (len(results) - len(drows)), *drows], results)


def _both_batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, plan: PlanSpec, **params: Any
) -> Batched:
    if axes[0] is not None:
        return map_over_batch(plan_and_dispatch_p, operands, axes, plan=plan, **params)
    del params["separable"]
    ids, sent = _split_operands(operands, plan)
    ids_axes, sent_axes = _split_operands(axes, plan)
    # The same ids make one plan for the whole batch, but for the weights that it has.
    arrays, plan_axes = bind_batched(
        plan_p, _plan_batched, ids, ids_axes, group=params["group"], spec=plan
    )
    routing = split_routing(arrays)[0].without_weights()
    rows, rows_axes = bind_batched(
        exchange.dispatch_p,
        exchange.dispatch_batched,
        [*routing, *sent],
        [*_NO_ROUTING, *sent_axes],
        wants_weight_grads=False,
        **params,
    )
    return [*arrays, *rows], [*plan_axes, *rows_axes]


# It takes the operands of `plan_p`, the leaves and any weights, and gives a Plan's arrays and then
# the rows.
plan_and_dispatch_p = define("plan_and_dispatch", _both_avals, _both_lowering)
ad.primitive_jvps[plan_and_dispatch_p] = _both_jvp
register_batching(plan_and_dispatch_p, _both_batched)
