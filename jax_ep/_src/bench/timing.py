"""Times a case on all ranks at once."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

import jax_ep
from jax_ep._src import rendezvous, topology
from jax_ep._src.bench.cases import Case
from jax_ep._src.bench.workload import AXIS, CHAIN, Data
from jax_ep._src.errors import StateError

_LOOPS = 5
# Long enough that the ranks' uneven start does not show.
_LOOP_SECONDS = 0.2


def on_ranks(mesh: Mesh, function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=jax.P(AXIS), out_specs=jax.P(AXIS)))


def from_all(value: Any) -> list[Any]:
    return rendezvous.all_gather(value, 600, "the benchmark")


def _loop(call: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """Seconds a call, from the first rank's start to the last one's end, and the last result."""
    from_all(None)
    start = time.monotonic()
    for _ in range(repeats):
        result = call()
    jax.block_until_ready(result)
    machines, starts, ends = zip(
        *from_all((topology.machine(), start, time.monotonic())), strict=True
    )
    if len(set(machines)) == 1:
        return (max(ends) - min(starts)) / repeats, result
    # Machines have clocks of their own. Their ranks wait for each other, so one span covers all.
    return max(end - start for start, end in zip(starts, ends, strict=True)) / repeats, result


def measure(mesh: Mesh, case: Case, data: Data) -> float:
    """The median seconds for one link of the case's chain. Raises if the timed result is wrong."""
    prepared, run = on_ranks(mesh, case.prepare)(data), on_ranks(mesh, case.run)
    # The first call compiles, and the second may capture a CUDA graph.
    for _ in range(3):
        seconds, result = _loop(lambda: run(data, prepared), 1)
    repeats, times = math.ceil(_LOOP_SECONDS / seconds), []
    for _ in range(_LOOPS):
        seconds, result = _loop(lambda: run(data, prepared), repeats)
        times.append(seconds / CHAIN)

    jax_ep.check()
    errors = on_ranks(mesh, lambda data, result: case.error(data, result)[None])(data, result)
    for shard in errors.addressable_shards:
        if not (error := shard.data.item()) <= case.tolerance:
            raise StateError(
                f"{case.name!r} gave a wrong result on rank {shard.index[0].start or 0}: "
                f"an error of {error:.3g}, where {case.tolerance:.3g} is allowed"
            )
    return statistics.median(times)


def host_cost(call: Callable[[], Any]) -> float:
    """The median seconds that Python spends in one call, on the slowest rank."""
    times = []
    for _ in range(20):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
        jax.block_until_ready(result)
    return max(from_all(statistics.median(times)))
