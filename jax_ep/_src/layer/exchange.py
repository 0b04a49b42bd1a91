"""Sends one rank's tokens through the experts and back, in as many rounds as they need."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp

from jax_ep._src.backends.base import Array, PlanSpec, Tree
from jax_ep._src.common import checks
from jax_ep._src.common.errors import ArgumentError
from jax_ep._src.common.group import Group
from jax_ep._src.layer import chunks, collectives, plans, rounds, spare, tail, tracing
from jax_ep._src.layer.tokens import Tokens
from jax_ep._src.ops import api, operands
from jax_ep._src.ops.pending import unpack
from jax_ep._src.ops.plan import Plan
from jax_ep._src.primitives import planning

_FEW_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class Exchange:
    expert_fn: tail.Experts
    axes: tuple[str, ...]
    experts: int
    capacity_factor: float
    align: int
    dispatch_format: dict[str, Any]  # Its `wire` and `quantize`.
    combine_wire: Any
    weights_on_input: bool
    spare: int
    chunks: int

    def __call__(
        self, group: Group, cut_axes: set[str], params: Tree, tokens: Tokens
    ) -> tuple[Array, Array]:
        """The result, and the rounds that this group needs.

        `cut_axes` are the mesh axes that cut the parameters, or the inside of a token.
        """
        layer = functools.partial(self._in_rounds, group, cut_axes)
        if self.spare and group.ranks > 1 and tokens.ids.size:
            return spare.levelled(layer, group, self.experts, self.spare, params, tokens)
        return layer(self.experts, params, tokens)

    def _in_rounds(
        self, group: Group, cut_axes: set[str], experts: int, params: Tree, tokens: Tokens
    ) -> tuple[Array, Array]:
        ids = tokens.ids
        later_weights = self._options(tokens.weights)[1]["weights"]
        parts = chunks.split(Tokens(None, ids, later_weights), max(min(self.chunks, len(ids)), 1))
        _, spec = operands.ids_and_spec(parts[0].ids, group, experts, None, self.align, None)
        capacity = self._capacity(parts[0].ids.size, spec.local_experts(group.ranks), group.ranks)
        always_fits = capacity >= spec.capacity
        if always_fits and len(parts) == 1:
            one_call = functools.partial(self._in_one_call, group, spec)
            program, captured = tail.trace(one_call, self._experts, params, tokens)
            return program(captured, params, tokens), jnp.int32(1)

        one_round = functools.partial(self._one_round, group)
        capacity = min(capacity, spec.capacity)
        whole = [
            plans.of_all_rounds(part.ids, part.weights, group, spec, capacity) for part in parts
        ]
        first = whole if always_fits else rounds.first_plans(whole, capacity, self.align)
        program, captured = tail.trace(one_round, self._experts, tokens, params, first)
        if always_fits:
            return program(captured, tokens, params, first), jnp.int32(1)

        needed, whole = plans.count_rounds(whole, capacity, group)
        # Groups that meet in a collective must keep in step. Others need not wait for each other,
        # unless their own calls are XLA's collectives too.
        in_step = (
            None if group.backend == "xla" else collectives.axes_used(program.jaxpr) | cut_axes
        )
        count = planning.named(rounds.agree(needed, group, in_step))
        round_ = rounds.Round(program, capacity, self.align, group)
        inputs = rounds.Inputs(tokens, params, captured)
        return tracing.jitted(rounds.total, round_, inline=True)(inputs, whole, count), needed

    def _capacity(self, choices: int, local_experts: int, ranks: int) -> int:
        """The rows of a round."""
        rows = math.ceil(min(self.capacity_factor, ranks) * choices)
        rows += local_experts * (self.align - 1)
        # The experts' kernels would have to copy many rows to pad them to a multiple of 8.
        step = math.lcm(self.align, 8) if rows > _FEW_ROWS else self.align
        return rows + -rows % step

    def _in_one_call(
        self, group: Group, spec: PlanSpec, experts: tail.Experts, params: Tree, tokens: Tokens
    ) -> Array:
        """The tokens travel with their ids, and do not wait for the plan."""
        going, returning = self._options(tokens.weights)
        going |= {"separable": True, "later_weights": returning["weights"]}
        rows, plan = api.send_with_ids(tokens.x, tokens.ids, group, spec, **going)
        returning |= {"zero_tail": True, "addend": None, "overlap": False, "as_planned": True}
        return unpack(api.begin_combine(experts(params, rows, plan), plan, **returning))

    def _one_round(
        self, group: Group, experts: tail.Experts, tokens: Tokens, params: Tree, own: plans.Plans
    ) -> Array:
        each = [
            chunks.Chunk(plan, part.x, *self._options(part.weights))
            for plan, part in zip(own, chunks.split(tokens, len(own)), strict=True)
        ]
        results = chunks.pipeline(each, experts, params, group)
        return chunks.join(results, len(tokens.ids))

    def _options(self, weights: Array | None) -> tuple[dict[str, Any], dict[str, Any]]:
        """The keyword arguments of dispatch and of combine."""
        before, after = (weights, None) if self.weights_on_input else (None, weights)
        going = {"weights": before, **self.dispatch_format}
        return going, {"weights": after, "wire": self.combine_wire}

    def _experts(self, params: Tree, rows: Tree, plan: Plan) -> Array:
        name, capacity = "the result of expert_fn", plan.row_expert.size
        results = checks.array(name, self.expert_fn(params, rows, plan))
        checks.summable(name, results, "combine")
        if results.shape[:1] != (capacity,):
            raise ArgumentError(
                f"{name} has shape {results.shape} but it was given {capacity} rows; return an "
                f"array of shape [{capacity}, ...]"
            )
        return results
