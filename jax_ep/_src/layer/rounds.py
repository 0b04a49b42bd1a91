"""Adds up a layer's rounds, forward and backward.

The first round is ordinary code, and keeps what its gradient needs. The others are in a loop that
updates the first round's results in place, so it costs no pass over them when it has nothing to do.
They keep nothing: the backward pass has a loop too, which runs each of them again.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jax_ep._src.backends.base import Array
from jax_ep._src.group import Group
from jax_ep._src.layer import plans
from jax_ep._src.plan import Plan

Tree = Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """All that a round reads, but for its plan."""

    tokens: Tree  # With their weights.
    params: Tree
    captured: Sequence[Any] = ()  # The traced values that the experts' function closes over.


@dataclasses.dataclass(frozen=True)
class Round:
    """One round, traced."""

    run: Callable[[Inputs, Plan], Array]
    capacity: int
    group: Group

    def numbered(self, whole: Plan, number: Array | int) -> Callable[[Inputs], Array]:
        return lambda inputs: self.run(inputs, plans.of_round(whole, number, self.capacity))


def trace(
    function: Callable[[Inputs, Plan], Array], inputs: Inputs, plan: Plan
) -> tuple[Callable[[Inputs, Plan], Array], Inputs, set[Any]]:
    """The function with no traced value in its closure, its inputs, and the axes that it names."""
    traced = jax.make_jaxpr(function)(inputs, plan)
    jaxpr = traced.jaxpr
    captured = [x if isinstance(x, jax.core.Tracer) else None for x in traced.consts]
    constants = [None if isinstance(x, jax.core.Tracer) else x for x in traced.consts]

    def run(inputs: Inputs, plan: Plan) -> Array:
        arguments = jax.tree.leaves((inputs.tokens, inputs.params, plan))
        return jax.core.eval_jaxpr(jaxpr, _merge(inputs.captured, constants), *arguments)[0]

    named = {getattr(effect, "name", None) for effect in traced.effects}
    return run, dataclasses.replace(inputs, captured=captured), named


def agree(count: Array, axes: Sequence[str], group: Group) -> Array:
    """Makes the groups along `axes` take the same number of rounds. A spare round adds zero."""
    others = tuple(
        name
        for name, size in group.mesh_shape
        if name in axes and name not in group.axes and size > 1
    )
    return lax.pmax(count, others) if others else count


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def total(round_: Round, inputs: Inputs, whole: Plan, count: Array) -> Array:
    """The sum of `count` rounds, and of at least one."""
    return _add_results(round_.numbered(whole, 0)(inputs), round_, inputs, whole, count)


def _add_results(y: Array, round_: Round, inputs: Inputs, whole: Plan, count: Array) -> Array:
    return _add_rounds((y, None), lambda j: (round_.numbered(whole, j)(inputs), None), count)[0]


def _forward(round_: Round, *primals: Any) -> tuple[Array, Any]:
    def unwrap(tree: Tree, pick: Callable[[CustomVJPPrimal], Any]) -> Tree:
        return jax.tree.map(pick, tree)

    inputs, whole, count = unwrap(primals, lambda x: x.value)
    varied = unwrap(primals[0], lambda x: x.value if x.perturbed else None)
    y, pull = _vjp(round_.numbered(whole, 0), varied, inputs)
    return _add_results(y, round_, inputs, whole, count), (pull, varied, inputs, whole, count)


def _backward(round_: Round, residuals: Any, dy: Array) -> tuple[Any, None, None]:
    pull, varied, inputs, whole, count = residuals
    if isinstance(dy, SymbolicZero):
        return None, None, None
    if jax.tree.leaves(varied.captured):
        # Their gradients are summed over the whole mesh in each round.
        count = agree(count, [name for name, _ in round_.group.mesh_shape], round_.group)

    def gradients(pull: Callable[[Array], tuple[Inputs]]) -> tuple[Tree, Tree]:
        [found] = pull(dy)
        return found.tokens, (found.params, found.captured)

    def of_round(number: Array) -> tuple[Tree, Tree]:
        return gradients(_vjp(round_.numbered(whole, number), varied, inputs)[1])

    tokens, (params, captured) = _add_rounds(gradients(pull), of_round, count)
    return Inputs(tokens, params, captured), None, None


total.defvjp(_forward, _backward, symbolic_zeros=True)


def _vjp(function: Callable[[Inputs], Array], varied: Inputs, inputs: Inputs) -> tuple[Array, Any]:
    """For the inputs that are not None in `varied`."""
    return jax.vjp(lambda some: function(_merge(some, inputs)), varied)


def _merge(some: Tree, others: Tree) -> Tree:
    return jax.tree.map(
        lambda a, b: b if a is None else a, some, others, is_leaf=lambda x: x is None
    )


def _add_rounds(
    first: tuple[Tree, Tree], of_round: Callable[[Array], tuple[Tree, Tree]], count: Array
) -> tuple[Tree, Tree]:
    """Adds the rounds from 1 on to `first`. Each gives a pair: for tokens, and for parameters.

    What is for tokens is summed in float32. What is for parameters is too large for a second copy,
    and an expert's rows are consecutive, so that most rounds add exactly zero to it.
    """

    def add_one(number: Array, sums: Tree) -> Tree:
        return jax.tree.map(lambda a, b: a + b.astype(a.dtype), sums, of_round(number))

    def add_all(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
        is_due, (tokens, params) = state
        wide = jax.tree.map(lambda x: x.astype(jnp.float32), tokens)
        wide, params = lax.fori_loop(jnp.ones_like(count), count, add_one, (wide, params))
        tokens = jax.tree.map(lambda x, like: x.astype(like.dtype), wide, tokens)
        return jnp.zeros_like(is_due), (tokens, params)

    # A loop of one turn at most, since XLA copies what passes through a conditional.
    return lax.while_loop(lambda state: state[0], add_all, (count > 1, first))[1]
