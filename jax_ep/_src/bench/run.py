"""What each rank of `jax-ep bench` runs. The table grows by a line as each is measured."""

import functools

import jax_ep
from jax_ep._src import runtime
from jax_ep._src.bench import cases, session, timing, traffic
from jax_ep._src.bench.options import Options
from jax_ep._src.bench.session import show


def main(options: Options) -> None:
    mesh, work, data = session.set_up(options)
    show(f"\n{'one call on all ranks':<40}{'time, us':>12}{'floor, us':>12}{'x floor':>10}")
    one_way = timing.measure(mesh, cases.copy_case(work), data)
    for case in cases.cases(work):
        seconds, floor = timing.measure(mesh, case, data), case.ways * one_way
        show(f"{case.name:<40}{seconds * 1e6:>12,.1f}{floor * 1e6:>12,.1f}{seconds / floor:>10.2f}")

    layer = timing.on_ranks(mesh, functools.partial(cases.our_layer, work))
    cost = timing.host_cost(lambda: layer(data.x, data.ids[0], data.weights[0]))
    rate = work.ranks * work.floor_bytes / one_way
    show(f"\nThe floor is a copy of the bytes in and out, at {rate / 1e9:,.0f} GB/s in all.")
    show(f"One jitted round trip costs the host {cost * 1e6:,.0f} us. All results were checked.")
    if session.spans_nodes():
        counted = traffic.counted_between_nodes(mesh, work, data)
        least = 2 * traffic.least_bytes(work, data, runtime.nodes_of_ranks())
        show(
            f"A round trip sends {counted:,} bytes between nodes: {least:,} for each token once a "
            f"node each way, and {counted - least:,} of metadata."
        )
    jax_ep.finalize()


if __name__ == "__main__":
    session.run_as_rank(main)
