"""What `jax-ep bench` and `jax-ep selftest` do first on each rank. Rank 0 does the printing."""

import json
import sys
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

import jax_ep
from jax_ep._src.bench import timing
from jax_ep._src.bench.options import Options
from jax_ep._src.bench.workload import AXIS, Data, Workload


def show(line: str) -> None:
    if jax.process_index() == 0:
        print(line, flush=True)


def spans_nodes() -> bool:
    return (jax_ep.info().num_nodes or 1) > 1


def set_up(options: Options) -> tuple[Mesh, Workload, Data]:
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
        ranks_per_node=options.ranks_per_node,
        num_sms=options.num_sms,
        queue_pairs=options.queue_pairs,
    )

    info = jax_ep.info()
    nodes = f" as {info.num_nodes} nodes" if spans_nodes() else ""
    device = devices[0].device_kind
    ranks = "1 rank" if work.ranks == 1 else f"{work.ranks} ranks"
    show(f"{ranks}{nodes} on {device}, JAX {jax.__version__}, backend {info.backend}")
    show(
        f"T = {work.tokens}, H = {work.hidden}, E = {work.experts}, K = {work.top_k}, bfloat16, "
        f"uniform routing, capacity {work.capacity}"
    )
    sms = f", {info.num_sms} SMs" if info.num_sms else ""
    queues = f", {info.queue_pairs} queue pairs a peer" if info.queue_pairs else ""
    show(f"a rank takes {info.buffer_bytes / 1e6:.1f} MB of buffer{sms}{queues}")
    return mesh, work, timing.on_ranks(mesh, work.data)()


def run_as_rank(main: Callable[[Options], None]) -> None:
    """For a module that the launcher has started."""
    try:
        main(Options(**json.loads(sys.argv[1])))
    except jax_ep.Error as error:
        sys.exit(str(error))
