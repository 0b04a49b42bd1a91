"""The operations that a backend supplies, on two-dimensional arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax

Array = jax.Array


@dataclasses.dataclass(frozen=True)
class PlanSpec:
    experts: int
    capacity: int
    align: int

    def local_experts(self, ranks: int) -> int:
        return -(-self.experts // ranks)

    def shapes(self, ranks: int, tokens: int, top_k: int) -> list[tuple[int, ...]]:
        """Of the arrays of a `Plan`, in the order of its fields."""
        local = self.local_experts(ranks)
        routing: list[tuple[int, ...]] = [(ranks, tokens, top_k), (tokens, top_k), (local + 1, 2)]
        return [*routing, (local,), (local,), (self.capacity,), (1,), (1,), (1,)]


@dataclasses.dataclass(frozen=True)
class MoveSpec:
    """Dispatch and combine share it, since each is the other's gradient."""

    capacity: int
    zero_tail: bool
    float_wire: bool = False


class Routing(NamedTuple):
    """The first arrays of a `Plan`."""

    row_of: Array
    rank_of: Array
    gaps: Array


def split_routing(values: Sequence[Any]) -> tuple[Routing, Sequence[Any]]:
    """For a plan's arrays, and for the operands of a primitive that takes a plan."""
    count = len(Routing._fields)
    return Routing(*values[:count]), values[count:]


class Backend(Protocol):
    # Orders the calls where the platform does not. Each call replaces it.
    token: Any

    def plan(self, ids: Array, spec: PlanSpec) -> Sequence[Array]:
        """The arrays of a `Plan`."""

    def dispatch(
        self, routing: Routing, x: Array, weights: Array | None, probe: Array | None, spec: MoveSpec
    ) -> Sequence[Array]:
        """Rows `[C, H]`, unless there is a probe and no weights; then, with a probe, dots `[T, K]`.

        `dots[t, k]` is the dot product of `x[t]` and the row of `probe` that `(t, k)` goes to.
        """

    def combine(
        self, routing: Routing, rows: Array, weights: Array | None, spec: MoveSpec
    ) -> Array:
        """`[T, H]`."""

    def plan_and_dispatch(
        self, ids: Array, x: Array, weights: Array | None, plan: PlanSpec, move: MoveSpec
    ) -> Sequence[Array]:
        """The arrays of a `Plan`, and then the rows."""
