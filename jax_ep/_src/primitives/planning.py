"""Planning, alone and in one exchange with a dispatch."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.interpreters import ad, batching

from jax_ep._src.backends.base import Array, Backend, MoveSpec, PlanSpec, split_routing
from jax_ep._src.group import Group
from jax_ep._src.primitives import exchange
from jax_ep._src.primitives.define import ArrayType, Batched, define, map_over_batch


def plan(ids: Array, group: Group, spec: PlanSpec) -> Sequence[Array]:
    """The arrays of a Plan."""
    if ids.size:
        return plan_p.bind(ids, group=group, spec=spec)
    shapes = spec.shapes(group.ranks, *ids.shape)
    zeros = [jnp.zeros_like(ids, shape=shape) for shape in shapes]
    routing, (sizes, counts, row_expert, *totals) = split_routing(zeros)
    routing = routing._replace(gaps=routing.gaps.at[-1, 1].set(spec.capacity))
    return [*routing, sizes, counts, row_expert + sizes.size, *totals]


def plan_and_dispatch(
    ids: Array, x: Array, weights: Array | None, group: Group, spec: PlanSpec, move: MoveSpec
) -> Sequence[Any]:
    """The arrays of a Plan, and then the rows."""
    if x.size and spec.capacity:
        operands = [ids, x] if weights is None else [ids, x, weights]
        return plan_and_dispatch_p.bind(*operands, group=group, plan=spec, move=move)
    arrays = plan(ids, group, spec)
    rows, _ = exchange.dispatch(split_routing(arrays)[0], x, weights, None, group=group, spec=move)
    return [*arrays, rows]


def _plan_types(ids: Any, *, group: Group, spec: PlanSpec) -> list[ArrayType]:
    return [(shape, jnp.int32) for shape in spec.shapes(group.ranks, *ids.shape)]


def _plan_lowering(backend: Backend, ids: Array, *, spec: PlanSpec) -> Sequence[Array]:
    return backend.plan(ids, spec)


# ids -> the arrays of a Plan
plan_p = define("plan", _plan_types, _plan_lowering)


def _both_types(
    ids: Any, x: Any, *_: Any, group: Group, plan: PlanSpec, **__: Any
) -> list[ArrayType]:
    return [*_plan_types(ids, group=group, spec=plan), ((plan.capacity, x.shape[1]), x.dtype)]


def _both_lowering(
    backend: Backend, ids: Array, x: Array, weights: Array | None = None, **specs: Any
) -> Sequence[Array]:
    return backend.plan_and_dispatch(ids, x, weights, **specs)


def _dispatch_params(operands: Sequence[Any], group: Group, move: MoveSpec) -> dict[str, Any]:
    return {"group": group, "spec": move, "weighted": len(operands) == 3, "probed": False}


def _both_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, group: Group, plan: PlanSpec, move: MoveSpec
) -> tuple[Sequence[Array], list[Any]]:
    results = plan_and_dispatch_p.bind(*primals, group=group, plan=plan, move=move)
    *arrays, rows = results
    drows, _ = exchange.dispatch_tangents(
        split_routing(arrays)[0],
        primals[1:],
        tangents[1:],
        **_dispatch_params(primals, group, move),
    )
    return results, [*(exchange.or_zero(None, x) for x in arrays), exchange.or_zero(drows, rows)]


def _both_batched(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    group: Group,
    plan: PlanSpec,
    move: MoveSpec,
) -> Batched:
    if axes[0] is not None:
        return map_over_batch(
            plan_and_dispatch_p, operands, axes, group=group, plan=plan, move=move
        )
    # The same ids make one plan for the whole batch.
    arrays = plan_p.bind(operands[0], group=group, spec=plan)
    routing, _ = split_routing(arrays)
    rows, rows_axes = map_over_batch(
        exchange.dispatch_p,
        [*routing, *operands[1:]],
        [*[None] * len(routing), *axes[1:]],
        **_dispatch_params(operands, group, move),
    )
    return [*arrays, *rows], [*[None] * len(arrays), *rows_axes]


# (ids, x, weights if any) -> the arrays of a Plan, and rows
plan_and_dispatch_p = define("plan_and_dispatch", _both_types, _both_lowering)
ad.primitive_jvps[plan_and_dispatch_p] = _both_jvp
batching.primitive_batchers[plan_and_dispatch_p] = _both_batched
