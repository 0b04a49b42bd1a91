"""The bytes that cross between ranks and between nodes."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from jax_ep._src import runtime
from jax_ep._src.bench import cases, timing
from jax_ep._src.bench.workload import Data, Workload


def least_bytes(work: Workload, data: Data, places: Sequence[int]) -> int:
    """One way for all ranks, if a token goes once to each other place that wants it.

    `places` has each rank's. The routing is the chain's first.
    """
    place_of, crossings = np.array(places), 0
    for shard in data.ids[0].addressable_shards:
        home = place_of[(shard.index[0].start or 0) // work.tokens]
        wanted = place_of[np.asarray(shard.data) // work.local_experts]
        crossings += sum(int((wanted == place).any(1).sum()) for place in set(places) - {home})
    return sum(timing.from_all(crossings)) * work.hidden * 2


def counted_between_nodes(mesh: Mesh, work: Workload, data: Data) -> int:
    """For a round trip with that routing on all ranks, as the kernels count it."""
    layer = timing.on_ranks(mesh, functools.partial(cases.our_layer, work))
    before = runtime.bytes_between_nodes()
    jax.block_until_ready(layer(data.x, data.ids[0], data.weights[0]))
    return sum(timing.from_all(runtime.bytes_between_nodes() - before))
