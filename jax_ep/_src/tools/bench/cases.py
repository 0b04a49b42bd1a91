"""What is timed. Each function runs on one rank, in `shard_map`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_ep
from jax_ep._src.tools.bench import accuracy
from jax_ep._src.tools.bench.workload import AXIS, Data, Workload, own_values

# (x, ids, weights) -> y, through experts that do nothing.
Layer = Callable[[Array, Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    # (data, what `prepare` made) -> the result of a chain of dependent calls.
    run: Callable[[Data, Any], Any]
    # (data, result) -> a number that must not exceed the tolerance.
    error: Callable[[Data, Any], Array]
    tolerance: float
    # For each exchange of a call, the bytes of a row in memory, and of a token on its way.
    stored: tuple[int, ...] = ()
    sent: tuple[int, ...] = ()
    prepare: Callable[[Data], Any] | None = None


def bfloat16_bytes(work: Workload) -> int:
    return 2 * work.shape.hidden


def fp8_bytes(work: Workload) -> int:
    return work.shape.hidden + 4 * math.ceil(work.shape.hidden / accuracy.FP8_BLOCK)


def plan_options(work: Workload) -> dict[str, Any]:
    return {"num_experts": work.shape.experts, "axis_name": AXIS, "capacity": work.capacity}


def plans_of(work: Workload, data: Data) -> list[jax_ep.Plan]:
    """A plan for each link of the chain."""
    return [jax_ep.plan(ids, **plan_options(work)) for ids in data.ids]


def our_layer(
    work: Workload, x: Array, ids: Array, weights: Array, zero_tail: bool = False, wire: Any = None
) -> Array:
    options: dict[str, Any] = {"zero_tail": zero_tail, "wire": wire}
    rows, plan = jax_ep.plan_and_dispatch(x, ids, **plan_options(work), **options)
    return jax_ep.combine(rows, plan, weights, **options)


def _separate_layer(work: Workload, x: Array, ids: Array, weights: Array) -> Array:
    plan = jax_ep.plan(ids, **plan_options(work))
    return jax_ep.combine(jax_ep.dispatch(x, plan, zero_tail=False), plan, weights)


def _xla_layer(x: Array, ids: Array, weights: Array) -> Array:
    """Sort, gather and sum of a rank's own tokens: as if the exchange cost nothing."""
    order = jnp.argsort(ids.ravel())
    # A real layer runs its experts here, so XLA must write the rows to memory.
    rows = lax.optimization_barrier(x[order // ids.shape[1]])
    back = jnp.zeros_like(order).at[order].set(jnp.arange(order.size), unique_indices=True)
    chosen = rows.at[back].get(unique_indices=True).reshape(*ids.shape, -1)
    return (chosen.astype(jnp.float32) * weights[..., None]).sum(1).astype(x.dtype)


def _after(previous: Array, value: Array) -> Array:
    """`value`, made to depend on all of `previous`. It costs a small kernel."""
    first = lax.optimization_barrier(previous)[0, 0].astype(jnp.float32)
    return jnp.where(first == 2.0**100, -value, value)


def _round_trips(work: Workload, title: str, layer: Layer) -> Case:
    def run(data: Data, _: None) -> Array:
        x = data.x
        for ids, weights in zip(data.ids, data.weights, strict=True):
            x = lax.optimization_barrier(layer(x, ids, weights))
        return x

    ways = (bfloat16_bytes(work),) * 2
    return Case(
        title, run, accuracy.of_round_trips, 2 * work.rounded_links * accuracy.BFLOAT16, ways, ways
    )


def _gradients(work: Workload, title: str, layer: Layer) -> Case:
    def run(data: Data, _: None) -> tuple[Array, list[Array]]:
        """Each link is a forward and a backward pass; the next starts from its gradient."""
        x, weight_gradients = data.x, []
        for ids, weights in zip(data.ids, data.weights, strict=True):
            y, pull_back = jax.vjp(lambda x, weights, ids=ids: layer(x, ids, weights), x, weights)
            x, gradient = lax.optimization_barrier(pull_back(lax.optimization_barrier(y)))
            weight_gradients.append(gradient)
        return x, weight_gradients

    ways = (bfloat16_bytes(work),) * 4
    return Case(
        title, run, accuracy.of_gradients, 4 * work.rounded_links * accuracy.BFLOAT16, ways, ways
    )


def _dispatch(work: Workload) -> Case:
    def run(data: Data, _: None) -> Array:
        rows = None
        for ids in reversed(data.ids):
            ids = ids if rows is None else _after(rows, ids)
            rows = jax_ep.plan_and_dispatch(data.x, ids, **plan_options(work), zero_tail=False)[0]
        assert rows is not None
        return rows

    way = (bfloat16_bytes(work),)
    return Case("plan + dispatch", run, accuracy.of_dispatch, 0, way, way)


def fp8_dispatch_alone(work: Workload) -> Case:
    def run(data: Data, _: None) -> tuple[Array, Array]:
        rows = None
        for ids in reversed(data.ids):
            ids = ids if rows is None else _after(rows.scales, ids)
            rows, _plan = jax_ep.plan_and_dispatch(
                data.x, ids, **plan_options(work), zero_tail=False, quantize=jax_ep.Fp8()
            )
        assert rows is not None
        return rows.values, rows.scales

    way = (fp8_bytes(work),)
    return Case("plan + FP8 dispatch", run, accuracy.of_fp8_dispatch, accuracy.FP8, way, way)


def _expert_output(work: Workload) -> Array:
    return own_values(work.capacity, work.shape.hidden)


def _combine(work: Workload) -> Case:
    def prepare(data: Data) -> tuple[Array, list[jax_ep.Plan]]:
        return _expert_output(work), plans_of(work, data)

    def run(data: Data, prepared: tuple[Array, list[jax_ep.Plan]]) -> Array:
        (rows, plans), y = prepared, None
        for plan, weights in zip(plans, data.weights, strict=True):
            y = jax_ep.combine(rows, plan, weights if y is None else _after(y, weights))
        assert y is not None
        return y

    way = (bfloat16_bytes(work),)
    return Case("combine", run, accuracy.of_combine, 2 * accuracy.BFLOAT16, way, way, prepare)


def plain_combine(work: Workload) -> Case:
    """It sends what the combine of `moe` does, which is no weights."""

    def run(_: Data, prepared: tuple[Array, list[jax_ep.Plan]]) -> tuple[Array, Array]:
        rows, plans = prepared
        sums = [jax_ep.combine(rows, plan) for plan in plans]
        # A corner of each sum is used, so that XLA drops none of the calls.
        return sums[-1], jnp.stack([y[0, 0] for y in sums])

    error = accuracy.of_plain_combine
    return dataclasses.replace(_combine(work), title="combine, no weights", run=run, error=error)


def _fp8_dispatch(work: Workload) -> Case:
    def run(data: Data, rows: Array) -> tuple[Array, Array, Array]:
        x, received = data.x, []
        for ids, weights in zip(data.ids, data.weights, strict=True):
            quantized, plan = jax_ep.plan_and_dispatch(
                x, ids, **plan_options(work), zero_tail=False, quantize=jax_ep.Fp8()
            )
            received.append(quantized)
            # Our kernels make the rows along with the plan, but XLA would drop unused rows.
            if jax_ep.info().backend == "xla":
                weights = _after(quantized.values, _after(quantized.scales, weights))
            x = jax_ep.combine(rows, plan, weights)
        return received[0].values, received[0].scales, x

    ways = (fp8_bytes(work), bfloat16_bytes(work))
    case = Case("round trip, FP8 dispatch", run, accuracy.of_quantized, accuracy.FP8, ways, ways)
    return dataclasses.replace(case, prepare=lambda _: _expert_output(work))


def _fp8_wire(work: Workload) -> Case:
    layer = functools.partial(our_layer, work, wire=jax_ep.Fp8())
    # A worst-case bound would let any result pass, so rounding errors count as independent.
    return dataclasses.replace(
        _round_trips(work, "round trip, FP8 both ways", layer),
        tolerance=math.sqrt(2 * work.links) * accuracy.FP8,
        sent=(fp8_bytes(work),) * 2,
    )


def _baseline(case: Case) -> Case:
    return dataclasses.replace(case, title=f"XLA {case.title}, free exchange", sent=())


# The keys are the names that `--cases` takes.
CASES: dict[str, Callable[[Workload], Case]] = {
    "round-trip": lambda work: _round_trips(work, "round trip", functools.partial(our_layer, work)),
    "dispatch": _dispatch,
    "combine": _combine,
    "separate-plan": lambda work: _round_trips(
        work, "round trip, separate plan", functools.partial(_separate_layer, work)
    ),
    "zero-tail": lambda work: _round_trips(
        work, "round trip, tail zeroed", functools.partial(our_layer, work, zero_tail=True)
    ),
    "fp8-dispatch": _fp8_dispatch,
    "fp8-wire": _fp8_wire,
    "backward": lambda work: _gradients(
        work, "forward + backward", functools.partial(our_layer, work)
    ),
    "xla": lambda work: _baseline(_round_trips(work, "round trip", _xla_layer)),
    "xla-backward": lambda work: _baseline(_gradients(work, "forward + backward", _xla_layer)),
}
