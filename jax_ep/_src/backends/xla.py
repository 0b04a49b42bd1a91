"""The `xla` backend, in plain JAX: gather from all ranks, select, and sum on the way back."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from jax_ep._src.backends.base import Array, MoveSpec, PlanSpec, Routing, split_routing
from jax_ep._src.backends.xla_plan import make_plan
from jax_ep._src.group import Group


def _to_bits(x: Array) -> Array:
    """XLA may move a float by way of another type, which changes the bits of a NaN."""
    if x.dtype == jnp.bool_:
        return x.astype(jnp.uint8)
    part = x.real.dtype if jnp.iscomplexobj(x) else x.dtype
    return x.view(part).view(f"uint{8 * part.itemsize}")


def _from_bits(bits: Array, dtype: jnp.dtype) -> Array:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        parts = bits.view(jnp.finfo(dtype).dtype)
        return lax.complex(parts[:, 0::2], parts[:, 1::2])
    return bits.astype(dtype) if dtype == jnp.bool_ else bits.view(dtype)


def _take(table: Array, index: Array) -> Array:
    """`table[index]` bit for bit, and zeros where there is no such row."""
    bits = _to_bits(table).at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return _from_bits(bits, table.dtype)


class XlaBackend:
    token = None

    def __init__(self, group: Group) -> None:
        self._axes = group.axes
        self._ranks = group.ranks

    def plan(self, ids: Array, spec: PlanSpec) -> Sequence[Array]:
        rank = lax.axis_index(self._axes)
        return make_plan(self._gather(ids).reshape(self._ranks, *ids.shape), rank, spec)

    def dispatch(
        self, routing: Routing, x: Array, weights: Array | None, probe: Array | None, spec: MoveSpec
    ) -> Sequence[Array]:
        row_of = routing.row_of.ravel()
        choices = jnp.arange(row_of.size, dtype=jnp.int32)
        choice_of = jnp.full(spec.capacity, -1, jnp.int32)
        choice_of = choice_of.at[row_of].set(choices, mode="drop", wrap_negative_indices=False)
        rows = _take(self._gather(x), choice_of // routing.row_of.shape[2])

        results = []
        if weights is not None:
            scale = _take(self._gather(weights).reshape(-1, 1), choice_of)
            results.append((rows.astype(jnp.float32) * scale).astype(x.dtype))
        if probe is not None:
            dots = (rows.astype(jnp.float32) * probe.astype(jnp.float32)).sum(1, keepdims=True)
            results.append(self._return(_take(dots, row_of).reshape(routing.row_of.shape)))
        return results or [rows]

    def combine(
        self, routing: Routing, rows: Array, weights: Array | None, spec: MoveSpec
    ) -> Array:
        ranks, tokens, top_k = routing.row_of.shape
        row_of = routing.row_of.reshape(ranks * tokens, top_k)
        scale = jnp.ones(row_of.shape, jnp.float32) if weights is None else self._gather(weights)
        scale = jnp.where(row_of >= 0, scale, 0)

        def add_choice(total: Array, choice: tuple[Array, Array]) -> tuple[Array, None]:
            row, weight = choice
            return total + weight[:, None] * _take(rows, row).astype(jnp.float32), None

        # A loop over the choices, since all at once would be an array of [R * T, K, H].
        zeros = jnp.zeros((ranks * tokens, rows.shape[1]), jnp.float32)
        partials, _ = lax.scan(add_choice, zeros, (row_of.T, scale.T), unroll=2)
        partials = partials.astype(jnp.float32 if spec.float_wire else rows.dtype)
        return self._return(partials.reshape(ranks, tokens, rows.shape[1])).astype(rows.dtype)

    def plan_and_dispatch(
        self, ids: Array, x: Array, weights: Array | None, plan: PlanSpec, move: MoveSpec
    ) -> Sequence[Array]:
        arrays = self.plan(ids, plan)
        return [*arrays, *self.dispatch(split_routing(arrays)[0], x, weights, None, move)]

    def _gather(self, x: Array) -> Array:
        """`[R * T, H]` from every rank's `[T, H]`."""
        return _from_bits(lax.all_gather(_to_bits(x), self._axes, tiled=True), x.dtype)

    def _return(self, parts: Array) -> Array:
        """Sends `parts[r]` to rank r, and sums what arrives.

        A reduce-scatter would add in the dtype of the wire, and in an order of its own.
        """
        return lax.all_to_all(parts, self._axes, 0, 0, tiled=True).astype(jnp.float32).sum(0)
