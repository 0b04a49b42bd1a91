"""Plans the tokens and adds up their rounds, forward and backward.

The first round is ordinary code, and keeps what its gradient needs. The others are in a loop that
updates the first round's results in place, so it costs no pass over them when it has nothing to do.
They keep nothing: the backward pass has a loop too, which runs each of them again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_ep._src.backends.base import Array, Tree
from jax_ep._src.common import checks, compat
from jax_ep._src.layer import chunks, collectives
from jax_ep._src.layer.chunks import RoundInputs
from jax_ep._src.layer.exchange import Exchange
from jax_ep._src.layer.experts import Traced
from jax_ep._src.layer.info import Counts
from jax_ep._src.ops import round_plans
from jax_ep._src.ops.pending import unpack
from jax_ep._src.ops.round_plans import Plans
from jax_ep._src.primitives import retraced, stage_types, trip_count

# The sums of the experts' results, and the shared expert's result.
Results = tuple[Array, Array | None]
OneRound = Callable[[RoundInputs, Plans], Results]


def run(
    inputs: RoundInputs, traced: Traced, training: Traced | None = None
) -> tuple[Results, Counts]:
    """`training` takes the place of `traced` if the layer is differentiated."""
    if training is None:
        return _run(traced, inputs)
    return retraced.call(
        lambda inputs, _: _run(traced, inputs),
        *(inputs, training.closure),
        if_differentiated=lambda inputs, closure: _run(training, inputs._replace(closure=closure)),
    )


def _run(traced: Traced, inputs: RoundInputs) -> tuple[Results, Counts]:
    exchange = traced.exchange
    each, count = inputs.tokens.in_chunks(exchange.chunk_size), jnp.int32(1)
    needs_plan_first = len(each) > 1 or exchange.hides_dispatch or exchange.is_training
    if exchange.has_one_round and not needs_plan_first:
        # The tokens travel with their ids, and do not wait for the plan.
        rows, plan = exchange.plan_and_dispatch(inputs.tokens)
        rows = traced.expert_fn(inputs.closure, inputs.params, rows, None, plan)
        y, whole = unpack(exchange.combine(rows, inputs.tokens, plan)), [plan]
        results = y, inputs.shared_expert() if inputs.shared_expert else None
    else:
        whole = [exchange.plan(chunk) for chunk in each]
        one_round = functools.partial(chunks.one_round, exchange, traced.expert_fn)
        if exchange.has_one_round:
            results = one_round(inputs, whole)
        else:
            used = collectives.axes_used(traced.expert_fn.jaxpr).difference(traced.partners)
            sizes = exchange.capacity, exchange.group, exchange.group.others(used)
            count, whole = round_plans.count_rounds(whole, *sizes)
            total = functools.partial(_total, exchange, one_round)
            results = retraced.call(total, inputs, whole, count)
    return results, Counts.of_plans(whole, count)


def _plans(exchange: Exchange, whole: Plans, number: Array | None = None) -> Plans:
    """A round's plans. The first always runs, so it is the one that carries a fault's NaN."""
    if number is not None:
        return [
            round_plans.of_round(plan, number, exchange.capacity, exchange.group) for plan in whole
        ]
    first = _plans(exchange, whole, jnp.int32(0))
    return [round_plans.with_rows_if_failed(plan, exchange.spec.align) for plan in first]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _total(
    exchange: Exchange, one_round: OneRound, inputs: RoundInputs, whole: Plans, count: Array
) -> Results:
    first = one_round(inputs, _plans(exchange, whole))
    return _with_later_rounds(exchange, one_round, inputs, whole, count, first)


def _with_later_rounds(
    exchange: Exchange,
    one_round: OneRound,
    inputs: RoundInputs,
    whole: Plans,
    count: Array,
    first: Results,
) -> Results:
    def of_round(plans: Plans) -> tuple[Array, Tree]:
        return one_round(inputs._replace(shared_expert=None), plans)[0], ()

    return _add_rounds(exchange, whole, count, of_round, first[0])[0], first[1]


def _forward(exchange: Exchange, one_round: OneRound, *primals: Any) -> tuple[Results, Any]:
    inputs, whole, count = jax.tree.map(lambda x: x.value, primals)
    varied = jax.tree.map(
        lambda x: x.value if x.perturbed and checks.is_float(x.value) else None, primals[0]
    )
    first, pull = _vjp(one_round, varied, inputs, _plans(exchange, whole))
    results = _with_later_rounds(exchange, one_round, inputs, whole, count, first)
    return results, (pull, varied, inputs._replace(shared_expert=None), whole, count)


def _backward(exchange: Exchange, one_round: OneRound, residuals: Any, cotangents: Results) -> Any:
    # The layer adds the two results, so either both have a cotangent or neither has.
    if isinstance(cotangents[0], SymbolicZero):
        return None, None, None

    # When JAX batches a backward rule, it minds a `spmd_axis_name` only inside a `jit`.
    @functools.partial(jax.jit, inline=True)
    def gradients(residuals: Any, cotangents: Results) -> RoundInputs:
        pull, varied, inputs, whole, count = residuals
        [first] = stage_types.of_gradients(pull(cotangents))

        def terms(found: RoundInputs) -> tuple[Tree, Tree]:
            return (found.tokens, found.closure), jax.tree.leaves(found.params)

        def of_round(plans: Plans) -> tuple[Tree, Tree]:
            _, pull = _vjp(one_round, varied._replace(shared_expert=None), inputs, plans)
            return terms(*stage_types.of_gradients(pull((cotangents[0], None))))

        (tokens, closure), params = _add_rounds(exchange, whole, count, of_round, *terms(first))
        params = jax.tree.unflatten(jax.tree.structure(varied.params), params)
        return RoundInputs(tokens, params, closure, first.shared_expert)

    return gradients(residuals, cotangents), None, None


_total.defvjp(_forward, _backward, symbolic_zeros=True)


def _vjp(one_round: OneRound, varied: RoundInputs, inputs: RoundInputs, plans: Plans) -> Any:
    """`jax.vjp` with respect to the inputs that are not None in `varied`."""

    def merged(some: RoundInputs) -> RoundInputs:
        return jax.tree.map(lambda a, b: a if b is None else b, inputs, some)

    return jax.vjp(lambda some: one_round(merged(some), plans), varied)


def _add_rounds(
    exchange: Exchange,
    whole: Plans,
    count: Array,
    of_round: Callable[[Plans], tuple[Tree, Tree]],
    sums: Tree,
    by_expert: Sequence[Array] = (),
) -> tuple[Tree, Tree]:
    """Adds the rounds from 1 on to the first one's two terms, in float32.

    The arrays `by_expert` are too large for a wider copy, and need none. An expert's rows are
    consecutive, so only the last expert of a round goes on in the next, and only its sum needs
    more bits. What rounding took from that sum is carried over, in bfloat16.
    """
    plans_of, one = functools.partial(_plans, exchange, whole), jnp.int32(1)
    body, closure = compat.closure_convert(lambda number: of_round(plans_of(number)), one)
    body = body.pruned()
    # Groups that meet in one of the loop's collectives must keep in step, and a spare round adds
    # zero. On the `xla` backend, our own calls are collectives too.
    group = exchange.group
    axes = dict(group.mesh_shape) if group.backend == "xla" else collectives.axes_used(body.jaxpr)
    count = trip_count.largest(count, group.others(axes))

    def last_experts(number: Array) -> Array:
        last = jnp.stack([plan.row_expert[-1] for plan in plans_of(number)])
        return jnp.minimum(last, whole[0].counts.size - 1)

    def add_one(number: Array, state: Tree) -> Tree:
        sums, by_expert, carries = state
        terms, expert_terms = body(stage_types.of_loop_inputs(closure), number)
        add = functools.partial(_add_with_carry, last_experts(number - 1), last_experts(number))
        pairs = list(map(add, by_expert, carries, expert_terms))
        by_expert, carries = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        return jax.tree.map(lambda a, b: a + b.astype(a.dtype), sums, terms), by_expert, carries

    def add_all(state: Tree) -> Tree:
        is_due, sums, by_expert = state
        first = last_experts(one - 1)
        carries = [
            jnp.zeros_like(total[first], jnp.bfloat16) if total.dtype.itemsize < 4 else None
            for total in by_expert
        ]
        state = jax.tree.map(_widened, sums), by_expert, carries
        wide, by_expert, _ = lax.fori_loop(one, count, add_one, state)
        sums = jax.tree.map(lambda x, like: x.astype(like.dtype), wide, sums)
        return jnp.zeros_like(is_due), sums, by_expert

    # The casts must not run when there is only one round. They are in a loop of one step at most,
    # and not in a conditional, since XLA may copy what passes through a conditional.
    return lax.while_loop(lambda state: state[0], add_all, (count > 1, sums, [*by_expert]))[1:]


def _add_with_carry(
    before: Array, after: Array, total: Array, carry: Array | None, term: Array
) -> tuple[Array, Array | None]:
    """`before` and `after` are each chunk's last expert in the round before, and in this one."""
    if carry is None:
        return total + term, None
    wide = _widened(total[before]) + _widened(carry) + _widened(term[before])
    # The first barrier lets XLA add in place. Without the second, it may skip the rounding.
    wide, total = lax.optimization_barrier((wide, total))
    total = lax.optimization_barrier((total + term).at[before].set(wide.astype(total.dtype)))
    lost = wide - _widened(total[before])
    goes_on = jnp.expand_dims(before == after, range(1, wide.ndim))
    return total, jnp.where(goes_on & jnp.isfinite(lost), lost, 0).astype(carry.dtype)


def _widened(x: Array) -> Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x
