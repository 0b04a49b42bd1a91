"""Cuts a plan that drops nothing into rounds: round j has its rows from j * C to (j + 1) * C.

The code uses `lax` where `jnp` would add a function call. XLA copies each call for each layer,
which makes a deep model slow to compile.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._src.backends.base import Array, PlanSpec
from jax_ep._src.common.group import Group
from jax_ep._src.ops import operands
from jax_ep._src.ops.plan import Plan, from_arrays
from jax_ep._src.primitives import maximum, planning, trip_count

# A plan for each chunk of the tokens.
Plans = list[Plan]


def of_all_rounds(
    ids: Array, weights: Array | None, group: Group, spec: PlanSpec, capacity: int
) -> Plan:
    """The plan for `spec`, whose rows are filled up to a whole number of rounds.

    `weights` are those that its combines will take.
    """
    spec = dataclasses.replace(spec, capacity=spec.capacity + -spec.capacity % max(capacity, 1))
    [ids] = operands.varying(group, ids)
    return from_arrays(planning.plan(ids, group, spec, weights), group.axes, batched=False)


@functools.partial(jax.jit, static_argnames=("capacity", "group"), inline=True)
def of_round(whole: Plan, number: Array, capacity: int, group: Group) -> Plan:
    """`capacity` divides that of `whole`. It is a multiple of `align`, so each group stays one."""
    first, routing = number * capacity, whole._routing

    def clip(rows: Array) -> Array:
        return jnp.minimum(jnp.maximum(rows - first, 0), capacity)

    def rows_of(array: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, first, capacity, allow_negative_indices=False)

    gaps, starts = clip(routing.gaps), clip(routing.gaps[:, 1] - whole.group_sizes)
    if group.spans_nodes:
        weights = rows_of(routing.weight_of) if routing.has_weights else routing.weight_of
        cut = {"table": rows_of(routing.table), "runs": clip(routing.runs), "weight_of": weights}
    else:
        row_of = routing.table - first
        is_in_round = (row_of >= 0) & (row_of < capacity)
        cut = {"table": lax.select(is_in_round, row_of, lax.full_like(row_of, -1))}
    return dataclasses.replace(
        whole,
        _routing=routing._replace(gaps=gaps, **cut),
        group_sizes=gaps[:, 1] - starts,
        counts=gaps[:, 0] - starts,
        row_expert=rows_of(whole.row_expert),
    )


@functools.partial(jax.jit, static_argnames=("capacity", "group", "others"), inline=True)
def count_rounds(
    whole: Plans, capacity: int, group: Group, others: tuple[str, ...]
) -> tuple[Array, Plans]:
    """Returns the rounds that the fullest chunk of the group's fullest rank needs, and `whole`.

    If the count fails, `whole` is marked as failed, so that a part of the result cannot pass for
    all of it. The groups along `others` are counted too. That comes first, because an excluded
    device could not pass its group's count on to them.
    """
    needed = functools.reduce(jnp.maximum, (plan.rows_needed for plan in whole), jnp.int32(0))
    if others:
        needed = jnp.maximum(needed, trip_count.largest(needed[0], others))
    most = planning.named(maximum.over_group(needed, group, whole[0]._routing.rank_of.shape))

    def marked(plan: Plan) -> Plan:
        failed = plan._routing.failed | (most < 0).astype(jnp.int32)
        return dataclasses.replace(plan, _routing=plan._routing._replace(failed=failed))

    count = lax.div(jnp.maximum(most[0], 1) - 1, jnp.int32(capacity)) + 1
    return count, [marked(plan) for plan in whole]


@functools.partial(jax.jit, static_argnames="align", inline=True)
def with_rows_if_failed(plan: Plan, align: int) -> Plan:
    """Gives each expert of a failed round an equal share of its rows, as the kernels do in a plan.

    Those rows are NaN. If they belonged to no expert, the experts' gradients would be finite zeros,
    and a check for NaN would let the step pass. `counts` stays zero, since no row holds a token.
    """
    capacity, local = plan.row_expert.size, plan.group_sizes.size
    share = max(capacity // local // align, 1) * align
    served = min(capacity // share, local)
    sizes = (lax.iota(jnp.int32, local) < served).astype(jnp.int32) * share
    experts = lax.div(lax.iota(jnp.int32, capacity), jnp.int32(share))
    experts = lax.select(experts < served, experts, lax.full_like(experts, local))
    failed = plan._routing.failed[0] != 0
    return dataclasses.replace(
        plan,
        group_sizes=lax.select(failed, sizes, plan.group_sizes),
        row_expert=lax.select(failed, experts, plan.row_expert),
    )
