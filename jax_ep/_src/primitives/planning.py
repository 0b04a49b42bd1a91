"""Planning, alone and in one exchange with a dispatch."""

from collections.abc import Sequence
from typing import Any

import jax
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
from jax_ep._src.common import compat
from jax_ep._src.common.group import Group
from jax_ep._src.primitives import derivatives, exchange
from jax_ep._src.primitives.define import Batched, define, map_over_batch, register_batching

# This stands for the routing among dispatch's tangents and batch axes.
_NO_ROUTING = [None] * len(Routing._fields)


def named(tree: Any) -> Any:
    """Gives the arrays the public name by which a `jax.checkpoint` policy saves a plan."""
    return jax.tree.map(lambda array: checkpoint_name(array, "jax_ep_plan"), tree)


def plan(ids: Array, group: Group, spec: PlanSpec) -> PlanArrays:
    if ids.size:
        return named(split_plan(plan_p.bind(ids, group=group, spec=spec))[0])
    return split_plan(xla_plan.empty_plan(ids, group.ranks, spec))[0]


def plan_and_dispatch(
    ids: Array,
    leaves: Sequence[Array],
    weights: Array | None,
    group: Group,
    spec: PlanSpec,
    move: MoveSpec,
    separable: bool,
) -> tuple[PlanArrays, Sequence[Array]]:
    """The plan, and the results of the dispatch.

    A `separable` call becomes two under differentiation. That costs one more exchange, and lets a
    checkpoint save the plan while it recomputes the rows.
    """
    if leaves[0].size and spec.capacity:
        weighted = weights is not None
        operands = [ids, *leaves, *[weights] * weighted]
        return split_plan(
            plan_and_dispatch_p.bind(
                *operands, group=group, plan=spec, spec=move, weighted=weighted, separable=separable
            )
        )
    arrays = plan(ids, group, spec)
    return arrays, exchange.dispatch(arrays.routing, leaves, weights, group=group, spec=move)


def _plan_avals(ids: Any, *, group: Group, spec: PlanSpec) -> list[Any]:
    return [compat.aval_like(ids, t.shape, t.dtype) for t in spec.types(group.ranks, *ids.shape)]


# It takes the ids, and gives the arrays of a Plan.
plan_p = define("plan", _plan_avals, lambda backend, ids, spec: backend.plan(ids, spec))


def _both_avals(
    ids: Any, *avals: Any, group: Group, plan: PlanSpec, spec: MoveSpec, weighted: bool, **_: Any
) -> list[Any]:
    leaves = avals[:-1] if weighted else avals
    return _plan_avals(ids, group=group, spec=plan) + exchange.row_avals(leaves, spec)


def _both_lowering(
    backend: Backend,
    ids: Array,
    *arrays: Array,
    plan: PlanSpec,
    spec: MoveSpec,
    weighted: bool,
    **_: Any,
) -> Sequence[Array]:
    leaves, weights = (arrays[:-1], arrays[-1]) if weighted else (arrays, None)
    return backend.plan_and_dispatch(ids, leaves, weights, plan, spec)


def _both_jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    plan: PlanSpec,
    separable: bool,
    **params: Any,
) -> tuple[Sequence[Array], list[Any]]:
    if separable:
        arrays = named(plan_p.bind(primals[0], group=params["group"], spec=plan))
        routing, _ = split_routing(arrays)
        rows = exchange.dispatch_p.bind(*routing, *primals[1:], wants_weight_grads=False, **params)
        results = [*arrays, *rows]
    else:
        results = plan_and_dispatch_p.bind(*primals, plan=plan, separable=False, **params)
        routing, _ = split_routing(results)
    drows = derivatives.dispatch_tangents(
        [*routing, *primals[1:]], [*_NO_ROUTING, *tangents[1:]], wants_weight_grads=False, **params
    )
    return results, derivatives.or_zeros([*[None] * (len(results) - len(drows)), *drows], results)


def _both_batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, plan: PlanSpec, **params: Any
) -> Batched:
    if axes[0] is not None:
        return map_over_batch(plan_and_dispatch_p, operands, axes, plan=plan, **params)
    del params["separable"]
    # The same ids make one plan for the whole batch.
    arrays = plan_p.bind(operands[0], group=params["group"], spec=plan)
    routing, _ = split_routing(arrays)
    rows, rows_axes = exchange.dispatch_batched(
        [*routing, *operands[1:]], [*_NO_ROUTING, *axes[1:]], wants_weight_grads=False, **params
    )
    return [*arrays, *rows], [*[None] * len(arrays), *rows_axes]


# It takes the ids, the leaves and any weights, and gives a Plan's arrays and then the rows.
plan_and_dispatch_p = define("plan_and_dispatch", _both_avals, _both_lowering)
ad.primitive_jvps[plan_and_dispatch_p] = _both_jvp
register_batching(plan_and_dispatch_p, _both_batched)
