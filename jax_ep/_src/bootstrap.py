"""Connects the ranks of a mesh. Every process takes each step, and all come to the same end."""

import contextlib
import dataclasses
import hashlib
import warnings
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jax_ep._src import native, nvshmem, rendezvous, topology
from jax_ep._src.errors import ArgumentError, StateError
from jax_ep._src.group import Group, positions_by_group
from jax_ep._src.rendezvous import StepError
from jax_ep._src.settings import Settings


@dataclasses.dataclass(frozen=True)
class Connection:
    """A mesh that `init` has set up."""

    settings: Settings
    group: Group
    mesh: Mesh
    channels: int = 0
    buffer_bytes: int = 0
    nodes: list[list[int]] | None = None  # For each group, the node of each rank.
    queue_pairs: int | None = None
    endpoints: tuple[Any, ...] = ()  # Of this process's devices.
    heap: tuple[nvshmem.Session, int] | None = None  # The buffer, if it is NVSHMEM's.


@dataclasses.dataclass(frozen=True)
class _Site:
    """A mesh, and where its devices are."""

    backend: str
    mesh: Mesh
    settings: Settings
    groups: np.ndarray
    places: list[topology.Place]


class _Unusable(StateError):
    """The native backend cannot serve this mesh, and `xla` could."""


def connect(mesh: Mesh, settings: Settings) -> Connection:
    _agree(settings)
    device = mesh.devices.flat[0]
    backend = topology.native_backend(device)
    if settings.backend not in ("auto", "xla", backend):
        usable = "'xla'" if backend is None else f"{backend!r} or 'xla'"
        raise ArgumentError(
            f"backend is {settings.backend!r} but the mesh has {device.platform} devices; "
            f"pass {usable}, or a mesh of other devices"
        )
    try:
        if settings.backend != "xla" and backend is not None:
            return _connect_natively(backend, mesh, settings)
        if settings.backend == "auto" and device.platform == "gpu":
            raise _Unusable("the GPUs are not NVIDIA's")
    except _Unusable as reason:
        if settings.backend != "auto":
            raise StateError(
                f"backend={backend!r} cannot be used: {reason}. backend='xla' works anywhere"
            ) from None
        warnings.warn(f"jax-ep falls back to its slower xla backend: {reason}", stacklevel=4)
    return Connection(settings, settings.group("xla"), mesh)


def disconnect(
    endpoints: Collection[Any], heaps: Collection[tuple[nvshmem.Session, int]], timeout: float
) -> None:
    """Frees the buffers, once no process has them mapped."""
    troubles, has_failed = [], False
    for endpoint in endpoints:
        try:
            has_failed |= bool(endpoint.fault())
            endpoint.disconnect()
        except RuntimeError as error:
            troubles.append(str(error))
    states = [(True, True)]
    try:
        states = rendezvous.all_gather((bool(troubles), has_failed), timeout, "finalize()")
    finally:
        # Freeing memory that a peer has mapped is undefined in CUDA, so then it stays until exit.
        for endpoint in endpoints:
            endpoint.release(not any(is_mapped for is_mapped, _ in states))
    if troubles:
        raise StateError(f"finalize() could not free the buffers: {troubles[0]}")
    # After a fault a put may still be on its way, so that memory is never used again.
    for session, address in [] if np.any(states) else heaps:
        session.free(address, timeout)


def _agree(settings: Settings) -> None:
    mine = {f.name: getattr(settings, f.name) for f in dataclasses.fields(settings) if f.compare}
    first, *others = rendezvous.all_gather(mine, settings.timeout, "init()")
    for process, other in enumerate(others, 1):
        differences = [
            f"{name} is {value} on process 0 but {other.get(name)} on process {process}"
            for name, value in first.items()
            if value != other.get(name)
        ]
        if differences:
            raise ArgumentError(f"{'; '.join(differences)}; give init() the same on every process")


def _on_every_device(mesh: Mesh, timeout: float, step: Callable[[int, Any], Any]) -> list[Any]:
    """`step(position, device)` for each device, run by its process."""

    def on_mine() -> dict[int, Any]:
        return {i: step(i, d) for i, d in enumerate(mesh.devices.flat) if topology.is_local(d)}

    found = {
        k: v for part in rendezvous.on_every_process(on_mine, timeout) for k, v in part.items()
    }
    return [found[str(position)] for position in range(mesh.size)]


def _connect_natively(backend: str, mesh: Mesh, settings: Settings) -> Connection:
    def locate(_: int, device: Any) -> tuple[Any, ...]:
        return dataclasses.astuple(topology.locate(backend, device))

    try:
        places = [topology.Place(*p) for p in _on_every_device(mesh, settings.timeout, locate)]
    except StepError as error:
        raise _Unusable(str(error)) from None
    site = _Site(backend, mesh, settings, positions_by_group(mesh, settings.axis_name), places)

    machines = _find_nodes(site, lambda a, b: places[a].machine == places[b].machine)
    if backend == "host":
        if any(len({places[p].machine for p in group}) > 1 for group in site.groups):
            raise _Unusable("a group spans several machines, and the host backend serves one")
        return _link(site, machines, None)

    reason = "a group spans several nodes"
    if not np.any(machines):
        try:
            return _link(site, machines, None)
        except _Unusable as error:
            reason = str(error)
    try:
        session = nvshmem.session(settings.queue_pairs, settings.timeout)
    except StepError as error:
        raise _Unusable(f"{reason}, and {error}") from None
    process = [device.process_index for device in mesh.devices.flat]
    return _link(
        site, _find_nodes(site, lambda a, b: process[b] in session.reach[process[a]]), session
    )


def _find_nodes(site: _Site, maps: Callable[[int, int], bool]) -> list[list[int]]:
    return topology.find_nodes(site.mesh, site.groups, site.settings.ranks_per_node, maps)


def _queue_pairs(settings: Settings, session: nvshmem.Session | None) -> int:
    wanted = settings.queue_pairs
    in_force = session.queue_pairs if session else nvshmem.queue_pairs_in_force(wanted)
    if wanted not in (None, in_force):
        warnings.warn(
            f"queue_pairs is {wanted}, but NVSHMEM's environment variables, or its start in an "
            f"earlier init(), have set {in_force}",
            stacklevel=7,
        )
    return in_force


def _link(site: _Site, nodes: list[list[int]], session: nvshmem.Session | None) -> Connection:
    """Allocates the buffers, and maps those of each node. `nodes[group][rank]` numbers them."""
    settings, timeout = site.settings, site.settings.timeout
    name = "nvshmem" if session else site.backend
    module = native.load(name)
    queues = _queue_pairs(settings, session) if np.any(nodes) else None
    channels = topology.count_channels(site.backend, settings, site.places, queues)
    layout = module.Layout(nodes, channels, settings.max_tokens, settings.top_k, settings.row_bytes)
    sizes = (settings.group(name), settings.row_bytes, channels, nodes, layout.total_bytes)
    key = int.from_bytes(hashlib.sha256(repr(sizes).encode()).digest()[:7], "little")
    heap, endpoints = 0, {}

    def allocate(position: int, device: Any) -> str:
        endpoints[position] = module.Endpoint.obtain(key, topology.ordinal(device), layout)
        return endpoints[position].allocate(heap).hex()

    def map_peers(position: int, _: Any) -> None:
        group, rank = np.argwhere(site.groups == position)[0].tolist()
        peers = [bytes.fromhex(addresses[peer]) for peer in site.groups[group]]
        processes = [device.process_index for device in site.mesh.devices.flat[site.groups[group]]]
        mapped = [module.heap_peer(heap, process) for process in processes] if session else []
        endpoints[position].connect(
            rank, position, peers, nodes[group], processes, mapped, queues or 1, timeout
        )

    addresses: list[str] = []
    try:
        if session:
            heap = session.allocate(layout.total_bytes, timeout)
        addresses = _on_every_device(site.mesh, timeout, allocate)
        _on_every_device(site.mesh, timeout, map_peers)
    except StateError as error:
        with contextlib.suppress(StateError):  # The first error says more.
            disconnect(endpoints.values(), [], timeout)
        if addresses and isinstance(error, StepError):
            raise _Unusable(str(error)) from None
        raise
    native.register_handlers(name)
    return Connection(
        settings,
        dataclasses.replace(settings.group(site.backend), module=name, key=key),
        site.mesh,
        channels,
        layout.total_bytes,
        nodes,
        queues and min(queues, channels),
        tuple(endpoints.values()),
        (session, heap) if session else None,
    )
