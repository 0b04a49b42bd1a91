"""`jax-ep selftest`: checks the results on the user's own fabric, and prints its bandwidth."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

import jax_ep
from jax_ep._src import runtime
from jax_ep._src.bench import cases, session, timing, traffic
from jax_ep._src.bench.options import Options
from jax_ep._src.bench.session import show
from jax_ep._src.bench.workload import AXIS, CHAIN, Data, Workload
from jax_ep._src.errors import StateError

# Rounds of the exact test. A race shows in few, so each has other data.
_ROUNDS = {"cpu": 1, "gpu": 25}


def _count_wrong_values(work: Workload, rounds: int, data: Data) -> Array:
    """Round trips of changing size whose sums are small integers, and so must be exact."""
    first_expert = lax.axis_index(AXIS) * work.local_experts

    def round_trip(x: Array, ids: Array) -> Array:
        rows, plan = jax_ep.plan_and_dispatch(
            x, ids, num_experts=work.experts, axis_name=AXIS, capacity=work.capacity
        )
        sign = 1 - 2 * ((first_expert + plan.row_expert) % 2)
        y = jax_ep.combine(rows * sign[:, None].astype(x.dtype), plan)
        return (y != x * (1 - 2 * (ids % 2)).sum(1, keepdims=True).astype(x.dtype)).sum()

    def one_round(number: Array) -> Array:
        bits = lax.bitcast_convert_type(data.x, jnp.uint16).astype(jnp.uint32)
        wrong = []
        for link, ids in enumerate(data.ids):
            x = (bits * (2 * (number * CHAIN + link) + 0x1E3779B1) >> 31).astype(jnp.bfloat16)
            tokens = [work.tokens, 1, work.tokens // 3 + 1, min(8, work.tokens)][link % 4]
            wrong.append(round_trip(x[:tokens], ids[:tokens]))
        return jnp.stack(wrong).max()

    return lax.map(one_round, jnp.arange(rounds, dtype=jnp.uint32)).max(keepdims=True)


def _check_exactly(mesh: Mesh, work: Workload, data: Data) -> None:
    rounds = _ROUNDS.get(mesh.devices.flat[0].platform, 1)
    counts = timing.on_ranks(mesh, functools.partial(_count_wrong_values, work, rounds))(data)
    mine = [shard.index[0].start or 0 for shard in counts.addressable_shards if shard.data.item()]
    jax_ep.check()
    if wrong := sorted(rank for ranks in timing.from_all(mine) for rank in ranks):
        raise StateError(f"the ranks {wrong} got wrong values")
    show(f"{rounds * CHAIN} round trips of changing size were exact on every rank.")


def _show_bandwidth(mesh: Mesh, work: Workload, data: Data) -> None:
    dispatch, combine, _, _, both_ways, *_ = cases.cases(work)
    node_bytes = None
    if session.spans_nodes():
        node_bytes = traffic.least_bytes(work, data, runtime.nodes_of_ranks())
    rank_bytes = traffic.least_bytes(work, data, range(work.ranks))
    show(f"\n{'GB/s a rank':<24}{'time, us':>12}{'between ranks':>16}{'between nodes':>16}")
    for case in (dispatch, combine, both_ways):
        seconds = timing.measure(mesh, case, data)
        rates = [
            "-" if size is None else f"{case.ways * size / work.ranks / seconds / 1e9:.2f}"
            for size in (rank_bytes, node_bytes)
        ]
        show(f"{case.name:<24}{seconds * 1e6:>12,.1f}{rates[0]:>16}{rates[1]:>16}")


def main(options: Options) -> None:
    mesh, work, data = session.set_up(options)
    if options.backend == "auto" and jax_ep.info().backend == "xla":
        raise StateError("jax-ep fell back to its xla backend; the warning above says why")
    _check_exactly(mesh, work, data)
    _show_bandwidth(mesh, work, data)
    jax_ep.finalize()
    show("\nPassed.")


if __name__ == "__main__":
    session.run_as_rank(main)
