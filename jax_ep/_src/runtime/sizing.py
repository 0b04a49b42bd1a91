"""Sizes a native connection. Real and compile-only jobs share this, so their programs are equal."""

import dataclasses
import hashlib

from jax.sharding import AbstractMesh, Mesh

from jax_ep._src import transport
from jax_ep._src.common import native
from jax_ep._src.runtime import topology
from jax_ep._src.runtime.connection import Connection
from jax_ep._src.runtime.settings import Settings


def describe(
    mesh: Mesh | AbstractMesh,
    settings: Settings,
    module: str,
    places: list[topology.Place],
    nodes: list[list[int]],
    queue_pairs: int | None,
    has_local_peers: bool,
) -> Connection:
    """Returns the connection with no buffers yet. It needs no GPU, and only the `host` module."""
    backend = "host" if module == "host" else "cuda"
    most = topology.count_channels(backend, settings, places, queue_pairs)
    layout = topology.layout(native.limits(), settings, nodes, most)
    channels, size = layout.channels, layout.total_bytes
    group = dataclasses.replace(
        settings.group(backend),
        module=module,
        has_local_peers=has_local_peers,
        spans_nodes=layout.spans_nodes,
    )
    # The key is a hash of everything on which a compiled call and its buffer must agree.
    facts = [group, settings.recovers, settings.row_bytes, channels, nodes, size]
    text = repr([native.limits().CALL_FORMAT, *facts])
    key = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")
    return Connection(
        settings=settings,
        group=dataclasses.replace(group, key=key),
        mesh=mesh,
        channels=channels,
        initial_bytes=size * settings.buffers_at_init(in_heap=module == transport.MODULE),
        nodes=nodes,
        queue_pairs=queue_pairs and min(queue_pairs, channels),
    )
