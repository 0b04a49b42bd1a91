"""What is timed, and how its result is checked. Each function runs on one rank, in `shard_map`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_ep
from jax_ep._src.bench.workload import AXIS, CHAIN, Data, Workload

# (x, ids, weights) -> y, through experts that do nothing.
Layer = Callable[[Array, Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    # (data, what `prepare` made) -> the result of CHAIN dependent calls.
    run: Callable[[Data, Any], Any]
    # (data, result) -> the relative error.
    error: Callable[[Data, Any], Array]
    tolerance: float
    # How many times a call moves the floor's bytes.
    ways: int
    prepare: Callable[[Data], Any] = lambda data: None


def _relative_error(found: Any, wanted: Any) -> Array:
    """The largest among the rows of the leaves, so that one wrong token shows."""

    def worst(a: Array, b: Array) -> Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        scale = jnp.linalg.norm(b, axis=1)
        return (jnp.linalg.norm(a - b, axis=1) / jnp.maximum(scale, 0.01 * scale.mean())).max()

    return jnp.stack(jax.tree.leaves(jax.tree.map(worst, found, wanted))).max()


def _after(previous: Array, value: Array) -> Array:
    """`value`, made to depend on `previous` in a way that XLA cannot see through."""
    return jnp.where(previous[0, 0] == 2.0**100, -value, value)


def _plan(work: Workload, ids: Array) -> jax_ep.Plan:
    return jax_ep.plan(ids, num_experts=work.experts, axis_name=AXIS, capacity=work.capacity)


def our_layer(
    work: Workload, x: Array, ids: Array, weights: Array, zero_tail: bool = False
) -> Array:
    plan = _plan(work, ids)
    rows = jax_ep.dispatch(x, plan, zero_tail=zero_tail)
    return jax_ep.combine(rows, plan, weights, zero_tail=zero_tail)


def _xla_layer(x: Array, ids: Array, weights: Array) -> Array:
    """Sort, gather and sum of a rank's own tokens: as if the exchange cost nothing."""
    order = jnp.argsort(ids.ravel())
    # Experts would stand here, so the rows must exist in memory.
    rows = lax.optimization_barrier(x[order // ids.shape[1]])
    back = jnp.zeros_like(order).at[order].set(jnp.arange(order.size), unique_indices=True)
    chosen = rows.at[back].get(unique_indices=True).reshape(*ids.shape, -1)
    return (chosen.astype(jnp.float32) * weights[..., None]).sum(1).astype(x.dtype)


def _exact_layer(x: Array, ids: Array, weights: Array) -> Array:
    return x.astype(jnp.float32) * weights.sum(1, keepdims=True)


def _forward_chain(layer: Layer, data: Data) -> Array:
    x = data.x
    for ids, weights in zip(data.ids, data.weights, strict=True):
        x = lax.optimization_barrier(layer(x, ids, weights))
    return x


def _backward_chain(layer: Layer, data: Data) -> tuple[Array, list[Array]]:
    """Each link is a forward and a backward pass; the next starts from its gradient."""
    x, weight_gradients = data.x, []
    for ids, weights in zip(data.ids, data.weights, strict=True):
        y, pull_back = jax.vjp(lambda x, weights, ids=ids: layer(x, ids, weights), x, weights)
        x, gradient = lax.optimization_barrier(pull_back(lax.optimization_barrier(y)))
        weight_gradients.append(gradient)
    return x, weight_gradients


def _chain_case(name: str, chain: Callable[[Layer, Data], Any], layer: Layer, ways: int) -> Case:
    def error(data: Data, result: Any) -> Array:
        return _relative_error(result, chain(_exact_layer, data))

    # Each way rounds to bfloat16, whose unit roundoff is 2^-8.
    return Case(name, lambda data, _: chain(layer, data), error, CHAIN * ways * 2.0**-8, ways)


def _dispatch_case(work: Workload) -> Case:
    def run(data: Data, _: None) -> Array:
        rows = data.x
        for ids in data.ids:
            rows = jax_ep.dispatch(data.x, _plan(work, _after(rows, ids)), zero_tail=False)
        return rows

    def error(_: Data, rows: Array) -> Array:
        wanted, in_use = work.expected_rows()
        return ((rows[: len(wanted)] != wanted).any(1) & in_use).mean()

    return Case("plan + dispatch", run, error, 0, 1)


def _combine_case(work: Workload) -> Case:
    def gain(expert: Array) -> Array:
        return 2.0 ** (expert % 3)

    def prepare(data: Data) -> tuple[Array, jax_ep.Plan]:
        plan = _plan(work, data.ids[0])
        expert = plan.row_expert + lax.axis_index(AXIS) * work.local_experts
        return jax_ep.dispatch(data.x, plan) * gain(expert)[:, None].astype(jnp.bfloat16), plan

    def run(data: Data, prepared: tuple[Array, jax_ep.Plan]) -> Array:
        y = data.x
        for weights in data.weights:
            y = jax_ep.combine(*prepared, _after(y, weights))
        return y

    def error(data: Data, y: Array) -> Array:
        ids = data.ids[0]
        return _relative_error(y, _exact_layer(data.x, ids, data.weights[-1] * gain(ids)))

    return Case("combine", run, error, 2 * 2.0**-8, 1, prepare)


def copy_case(work: Workload) -> Case:
    """Reads and writes the floor's bytes in all."""

    def prepare(data: Data) -> Array:
        return jnp.resize(lax.bitcast_convert_type(data.x, jnp.uint16), (work.floor_bytes // 4,))

    def run(_: Data, words: Array) -> Array:
        for _link in range(CHAIN):
            words = lax.optimization_barrier(words + 1)
        return words

    return Case(
        "copy", run, lambda data, words: (words != prepare(data) + CHAIN).mean(), 0, 1, prepare
    )


def cases(work: Workload) -> list[Case]:
    ours = functools.partial(our_layer, work)
    zeroing = functools.partial(ours, zero_tail=True)
    return [
        _dispatch_case(work),
        _combine_case(work),
        _chain_case("round trip", _forward_chain, ours, 2),
        _chain_case("round trip, tail zeroed", _forward_chain, zeroing, 2),
        _chain_case("forward + backward", _backward_chain, ours, 4),
        _chain_case("XLA round trip, free exchange", _forward_chain, _xla_layer, 2),
        _chain_case("XLA forward + backward, free exchange", _backward_chain, _xla_layer, 4),
    ]
