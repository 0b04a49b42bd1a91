"""The `overlap` case: dispatch and combine, each beside a matmul that takes about as long."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

import jax_ep
from jax_ep._src.tools.bench import accuracy, profile, table, timing
from jax_ep._src.tools.bench.cases import Case, plans_of
from jax_ep._src.tools.bench.harness import CUBLAS, Harness
from jax_ep._src.tools.bench.peers import show
from jax_ep._src.tools.bench.report import Result
from jax_ep._src.tools.bench.workload import Data, Workload, own_values

# The options that make XLA use each kind of matmul. Its Triton kernels have a block for each tile,
# and need tuning. On Hopper, cuBLAS's kernels need all SMs for their full speed.
_MATMULS: dict[str, dict[str, Any]] = {
    "Triton": {"xla_gpu_cublas_fallback": False},
    "cuBLAS": CUBLAS,
}

# The matmul's left side, and a right side that moves each of its columns on by one.
Factors = tuple[Array, Array]
# The tokens and the product at the end of a chain; None for the one that it leaves out.
Ends = tuple[Array | None, Array | None]


def _factors(rows: int, width: int) -> Factors:
    return own_values(rows, width), jnp.roll(jnp.eye(width, dtype=jnp.bfloat16), 1, axis=1)


def _chain(
    calls: Literal["whole", "halves"] | None,
    data: Data,
    plans: list[jax_ep.Plan],
    factors: Factors | None,
) -> Ends:
    x, product = data.x, factors and factors[0]

    def multiply(left: Any) -> Any:
        return factors and left @ factors[1]

    for plan, weights in zip(plans, data.weights, strict=True):
        if calls == "halves":
            sent = jax_ep.dispatch_start(x, plan, zero_tail=False)
            product = multiply(product)
            summed = jax_ep.combine_start(jax_ep.dispatch_finish(sent), plan, weights)
            product = multiply(product)
            x = jax_ep.combine_finish(summed)
        else:
            if calls:
                x = jax_ep.combine(jax_ep.dispatch(x, plan, zero_tail=False), plan, weights)
            product = multiply(multiply(product))
    return x if calls else None, product


def _error(work: Workload, data: Data, ends: Ends) -> Array:
    x, product = ends
    error = jnp.float32(0) if x is None else accuracy.of_round_trips(data, x)
    if product is None:
        return error
    wanted = jnp.roll(own_values(*product.shape), 2 * work.links, axis=1)
    return jnp.maximum(error, (product != wanted).any())


def measure(harness: Harness, record: Callable[[Result], None]) -> None:
    work, data = harness.work, harness.data
    # Short exchanges need small matrices.
    width = 64 * min(64, -(-work.tokens // 4))
    plans = harness.compile(functools.partial(plans_of, work), data)(data)

    def make_factors(rows: int) -> Factors:
        return harness.compile(functools.partial(_factors, rows, width))()

    def compiled(calls: Any, factors: Factors | None, kind: str = "cuBLAS") -> Callable[[], Ends]:
        arguments = (data, plans, factors)
        run = harness.compile(functools.partial(_chain, calls), *arguments, options=_MATMULS[kind])
        return functools.partial(run, *arguments)

    def time(title: str, chain: Callable[[], Ends]) -> Result:
        table.show_title(title)
        # A check is compiled for the shapes of its first use, so each chain has its own.
        error = functools.partial(_error, work)
        case = Case(title, lambda *_: chain(), error, 2 * work.rounded_links * accuracy.BFLOAT16)
        return Result("overlap", title, harness.seconds(case, chain))

    record(alone := time("overlap: dispatch + combine alone", compiled("whole", None)))
    square, _ = timing.median_seconds(compiled(None, make_factors(width)), loops=1)
    rows = width // 32 * max(1, round(32 * alone.seconds * work.links / square))
    factors = make_factors(rows)
    show(f"  each matmul is [{rows}, {width}] x [{width}, {width}] a rank")
    is_gpu = jax.default_backend() == "gpu"
    for kind in _MATMULS if is_gpu else ["cuBLAS"]:
        name = f"overlap, {kind}" if is_gpu else "overlap"
        record(time(f"{name}: two matmuls alone", compiled(None, factors, kind)))
        record(time(f"{name}: both, with whole calls", compiled("whole", factors, kind)))
        chain = compiled("halves", factors, kind)
        both = time(f"{name}: both, with halves", chain)
        share = profile.share_beside_matmul(chain)
        record(dataclasses.replace(both, beside_matmul=share))
        _show_share(share)


def _show_share(share: float | None) -> None:
    if share is None:
        show("  the profiler gave no GPU events of our kernels, so only the times show any overlap")
    else:
        show(f"  in a profile, the same rank ran a matmul during {share:.0%} of our kernels' time")
