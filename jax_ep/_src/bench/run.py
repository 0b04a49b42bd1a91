"""What each rank of `jax-ep bench` runs. Rank 0 prints the table, a line as each is measured."""

import functools
import json
import sys

import jax
import numpy as np
from jax.sharding import Mesh

import jax_ep
from jax_ep._src.bench import cases, timing
from jax_ep._src.bench.options import Options
from jax_ep._src.bench.workload import AXIS, Workload


def _show(line: str = "") -> None:
    if jax.process_index() == 0:
        print(line, flush=True)


def _show_row(name: str, seconds: float, floor: float) -> None:
    _show(f"{name:<40}{seconds * 1e6:>12,.1f}{floor * 1e6:>12,.1f}{seconds / floor:>10.2f}")


def _show_setup(work: Workload, device: str) -> None:
    info = jax_ep.info()
    sms = f", {info.num_sms} SMs" if info.num_sms else ""
    _show(f"{work.ranks} ranks on {device}, JAX {jax.__version__}, backend {info.backend}")
    _show(
        f"T = {work.tokens}, H = {work.hidden}, E = {work.experts}, K = {work.top_k}, bfloat16, "
        f"uniform routing, capacity {work.capacity}"
    )
    _show(f"a rank takes {info.buffer_bytes / 1e6:.1f} MB of buffer{sms}")
    _show(f"\n{'one call on all ranks':<40}{'time, us':>12}{'floor, us':>12}{'x floor':>10}")


def main(options: Options) -> None:
    devices = jax.devices()
    mesh = Mesh(np.array(devices), (AXIS,))
    tokens = options.tokens or (16 if devices[0].platform == "cpu" else 4096)
    work = Workload(len(devices), tokens, options.hidden, options.experts, options.top_k)
    jax_ep.init(
        mesh,
        AXIS,
        max_tokens=tokens,
        hidden=work.hidden,
        top_k=work.top_k,
        backend=options.backend,
        num_sms=options.num_sms,
    )
    data = timing.on_ranks(mesh, work.data)()
    _show_setup(work, devices[0].device_kind)

    floor = timing.measure(mesh, cases.copy_case(work), data)
    for case in cases.cases(work):
        _show_row(case.name, timing.measure(mesh, case, data), case.ways * floor)

    layer = timing.on_ranks(mesh, functools.partial(cases.our_layer, work))
    cost = timing.host_cost(lambda: layer(data.x, data.ids[0], data.weights[0]))
    rate = work.ranks * work.floor_bytes / floor
    _show(f"\nThe floor is a copy of the bytes in and out, at {rate / 1e9:,.0f} GB/s in all.")
    _show(f"One jitted round trip costs the host {cost * 1e6:,.0f} us. All results were checked.")
    jax_ep.finalize()


if __name__ == "__main__":
    try:
        main(Options(**json.loads(sys.argv[1])))
    except jax_ep.Error as error:
        sys.exit(str(error))
