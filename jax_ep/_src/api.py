"""The calls that go inside `shard_map`.

R ranks, T tokens a rank, K choices a token, E experts, L = ceil(E / R), C rows of capacity.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_ep._src import checks, operands, runtime
from jax_ep._src.backends.base import Array, MoveSpec, Routing, split_routing
from jax_ep._src.errors import ArgumentError
from jax_ep._src.group import AxisName, Group
from jax_ep._src.plan import Plan
from jax_ep._src.primitives import exchange, planning

Tree = TypeVar("Tree")


def plan(
    expert_ids: ArrayLike,
    *,
    num_experts: int,
    axis_name: AxisName,
    capacity: int | None = None,
    align: int = 1,
    expert_capacity: None = None,
) -> Plan:
    """Decides which row of which rank each choice goes to.

    Expert `e` lives on rank `e // L`. A rank's rows are grouped by expert, and within an expert
    ordered by source rank, token and choice.

    Args:
      expert_ids: `[T, K]` integers. -1 is no expert. Other ids outside `[0, E)` go nowhere too, and
        are counted in `num_invalid`.
      num_experts: E.
      axis_name: as given to `init`.
      capacity: C. Choices that don't fit are dropped from the largest groups, and counted in
        `num_dropped`. None can never overflow, and takes R times the mean need.
      align: each group is padded with zero rows to a multiple of this.
      expert_capacity: must be None in this version.
    """
    checks.absent("expert_capacity", expert_capacity, "batched layout")
    group = runtime.current_group("plan", axis_name)
    ids, spec = operands.ids_and_spec(expert_ids, group, num_experts, capacity, align)
    [ids] = operands.varying(group, ids)
    return _as_plan(planning.plan(ids, group, spec), group)


def dispatch(
    x: Tree,
    plan: Plan,
    weights: ArrayLike | None = None,
    *,
    zero_tail: bool = True,
    wire: None = None,
    quantize: None = None,
) -> Tree:
    """Sends each token to its experts.

    Args:
      x: an array `[T, ...]` or a pytree of them, of any dtype of a byte or more.
      plan: from `plan`.
      weights: `[T, K]`. Each row of a float leaf is multiplied by the weight of its choice.
      zero_tail: False leaves the rows past the last group unwritten, which saves the time to zero
        them. They may then hold NaN, and put it into the gradient of a parameter that is applied
        to every row.
      wire: must be None in this version.
      quantize: must be None in this version.

    Returns:
      `x` with each leaf as `[C, ...]`, grouped by local expert.
    """
    group = operands.group_of("dispatch", plan)
    spec = _dispatch_spec(plan.row_expert.shape[0], zero_tail, wire, quantize)
    leaves, scales, structure = _tokens(x, weights, plan._row_of.shape[1:])
    return jax.tree.unflatten(structure, _dispatch_each(leaves, scales, plan, group, spec))


def combine(
    rows: ArrayLike,
    plan: Plan,
    weights: ArrayLike | None = None,
    *,
    zero_tail: bool = True,
    wire: DTypeLike | None = None,
) -> Array:
    """Brings the rows back to their tokens: `y[t] = sum over k of weights[t, k] * row(t, k)`.

    The sum is taken in float32. Padding and tail are never read.

    Args:
      rows: `[C, ...]` of bfloat16, float16 or float32.
      plan: the one that the rows were dispatched by.
      weights: `[T, K]`; None for ones. A weight on a choice that went nowhere has no effect.
      zero_tail: as in `dispatch`, for the gradient of `rows`.
      wire: `jnp.float32` sends the partial sums unrounded. None sends them in the dtype of `rows`.

    Returns:
      `[T, ...]` in the dtype of `rows`.
    """
    group = operands.group_of("combine", plan)
    capacity = plan.row_expert.shape[0]
    rows = checks.array("rows", rows)
    checks.summable("rows", rows, "combine")
    [leaf], _ = operands.leaves_of("rows", rows, capacity, "the plan has a capacity of")
    wire = rows.dtype if wire is None else checks.dtype("wire", wire)
    if wire not in (rows.dtype, jnp.float32):
        raise ArgumentError(f"wire is {wire} but rows is {rows.dtype}; pass None or jnp.float32")
    spec = MoveSpec(capacity, checks.flag("zero_tail", zero_tail), float_wire=wire != rows.dtype)
    scale = operands.weights_for(weights, plan._row_of.shape[1:])
    routing, (flat, scale) = _with_routing(group, plan, leaf.flat(), scale)
    y = exchange.combine(routing, [(flat, scale)], group=group, spec=spec)
    return leaf.restore(y)


def plan_and_dispatch(
    x: Tree,
    expert_ids: ArrayLike,
    *,
    num_experts: int,
    axis_name: AxisName,
    capacity: int | None = None,
    align: int = 1,
    expert_capacity: None = None,
    weights: ArrayLike | None = None,
    zero_tail: bool = True,
    wire: None = None,
    quantize: None = None,
) -> tuple[Tree, Plan]:
    """`(rows, plan)` as `plan` and `dispatch` give them, whose arguments it takes.

    The tokens set out with the ids, and don't wait for the plan. Of a pytree, the first leaf does.
    """
    checks.absent("expert_capacity", expert_capacity, "batched layout")
    group = runtime.current_group("plan_and_dispatch", axis_name)
    ids, spec = operands.ids_and_spec(expert_ids, group, num_experts, capacity, align)
    move = _dispatch_spec(spec.capacity, zero_tail, wire, quantize)
    leaves, scales, structure = _tokens(x, weights, ids.shape)
    ids, flat, scale = operands.varying(group, ids, leaves[0].flat(), scales[0])
    *arrays, first = planning.plan_and_dispatch(ids, flat, scale, group, spec, move)
    made = _as_plan(arrays, group)
    rows = [leaves[0].restore(first), *_dispatch_each(leaves[1:], scales[1:], made, group, move)]
    return jax.tree.unflatten(structure, rows), made


def _as_plan(arrays: Sequence[Array], group: Group) -> Plan:
    fields: list[Any] = [*arrays, group.axes]
    return Plan(*fields)


def _with_routing(group: Group, plan: Plan, *arrays: Any) -> tuple[Routing, Sequence[Any]]:
    return split_routing(operands.varying(group, plan._row_of, plan._rank_of, plan._gaps, *arrays))


def _dispatch_spec(capacity: int, zero_tail: Any, wire: Any, quantize: Any) -> MoveSpec:
    checks.absent("wire", wire, "compression for dispatch")
    checks.absent("quantize", quantize, "quantisation")
    return MoveSpec(capacity, checks.flag("zero_tail", zero_tail))


def _tokens(
    x: Any, weights: Any, ids_shape: Sequence[int]
) -> tuple[list[operands.Leaf], list[Array | None], Any]:
    leaves, structure = operands.leaves_of("x", x, ids_shape[0], "the expert ids' token count is")
    scales = operands.weights_by_leaf(leaves, operands.weights_for(weights, ids_shape))
    return leaves, scales, structure


def _dispatch_each(
    leaves: Sequence[operands.Leaf],
    scales: Sequence[Array | None],
    plan: Plan,
    group: Group,
    spec: MoveSpec,
) -> list[Array]:
    results = []
    for leaf, scale in zip(leaves, scales, strict=True):
        routing, (x, weights) = _with_routing(group, plan, leaf.flat(), scale)
        rows, _ = exchange.dispatch(routing, x, weights, None, group=group, spec=spec)
        results.append(leaf.restore(rows))
    return results
