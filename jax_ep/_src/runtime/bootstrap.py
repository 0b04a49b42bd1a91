"""Connects the ranks of a mesh. Every process takes each step, so all succeed or all raise."""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jax_ep._src import transport
from jax_ep._src.common import native
from jax_ep._src.common.errors import ArgumentError, StateError, warn
from jax_ep._src.common.group import positions_by_group
from jax_ep._src.coordination import rendezvous
from jax_ep._src.coordination.rendezvous import StepError
from jax_ep._src.coordination.store import KeyValueStore, LocalStore
from jax_ep._src.faults.local_group import LocalGroup
from jax_ep._src.faults.notices import Notice
from jax_ep._src.recovery.membership import Membership
from jax_ep._src.recovery.monitor import RecoveryMonitor
from jax_ep._src.runtime import links, sizing, topology
from jax_ep._src.runtime.connection import Connection, disconnect
from jax_ep._src.runtime.settings import XLA_CANNOT_RECOVER, Settings
from jax_ep._src.transport import Transport


@dataclasses.dataclass(frozen=True)
class _Site:
    """A mesh, and where its devices are."""

    backend: str
    mesh: Mesh
    settings: Settings
    groups: np.ndarray  # [groups, ranks]: the position of each rank in the flattened mesh.
    places: list[topology.Place]  # By position.

    def group_and_rank(self, position: int) -> tuple[int, int]:
        group, rank = np.argwhere(self.groups == position)[0].tolist()
        return group, rank


class _Unusable(StateError):
    """The native backend cannot serve this mesh, and `xla` could."""


class _Unmapped(_Unusable):
    """Two ranks of a machine cannot map each other's memory, so they need a transport."""


def connect(mesh: Mesh, settings: Settings) -> Connection:
    """Connects with the devices' native backend, or falls back to `xla` if the settings allow."""
    _require_same_settings(settings)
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
        warn(f"jax-ep falls back to its slower xla backend: {reason}")
    if settings.recovers:
        raise ArgumentError(XLA_CANNOT_RECOVER)
    return Connection(settings, settings.group("xla"), mesh)


def _require_same_settings(settings: Settings) -> None:
    mine = {f.name: getattr(settings, f.name) for f in dataclasses.fields(settings) if f.compare}
    mine["jax-ep's call format"] = native.limits().CALL_FORMAT
    if found := rendezvous.differences(rendezvous.all_gather(mine, settings.timeout, "init()")):
        raise ArgumentError(f"{found}; give init() the same on every process")


def _on_every_device(mesh: Mesh, timeout: float, step: Callable[[int, Any], Any]) -> list[Any]:
    """Runs `step(position, device)` in each device's process, and gives all the results to all."""

    def on_mine() -> dict[int, Any]:
        return {i: step(i, d) for i, d in enumerate(mesh.devices.flat) if topology.is_local(d)}

    parts = rendezvous.on_every_process(on_mine, timeout)
    found = {position: result for part in parts for position, result in part.items()}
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
    if np.any(machines):
        return _link_across_nodes(site, machines, machines, "a group spans several nodes")
    try:
        return _link(site, machines, None)
    except _Unmapped as error:
        alone = _find_nodes(site, lambda a, b: a == b)
        return _link_across_nodes(site, machines, alone, str(error))


def _link_across_nodes(
    site: _Site, machines: list[list[int]], expected: list[list[int]], reason: str
) -> Connection:
    """Starts the transport, with a heap for the `expected` nodes, and asks it for the real ones."""
    settings = site.settings
    queues = transport.queue_pairs_in_force(settings.queue_pairs)
    heap_bytes = _describe(site, transport.MODULE, expected, queues).initial_bytes
    spans_machines = len({place.machine for place in site.places}) > 1
    try:
        network = transport.start(
            settings.queue_pairs, heap_bytes, spans_machines, settings.timeout
        )
    except StepError as error:
        raise _Unusable(f"{reason}, and {error}") from None
    process = [device.process_index for device in site.mesh.devices.flat]
    nodes = _find_nodes(site, lambda a, b: network.maps(process[a], process[b]))
    links.warn_of_split_machines(machines, nodes)
    return _link(site, nodes, network)


def _find_nodes(site: _Site, maps: Callable[[int, int], bool]) -> list[list[int]]:
    return topology.find_nodes(site.mesh, site.groups, site.settings.ranks_per_node, maps)


def _queue_pairs(settings: Settings, network: Transport | None) -> int:
    wanted = settings.queue_pairs
    in_force = network.queue_pairs if network else transport.queue_pairs_in_force(wanted)
    if wanted not in (None, in_force):
        warn(
            f"queue_pairs is {wanted}, but the transport's environment variables, or its start "
            f"in an earlier init(), have set {in_force}"
        )
    # The environment may ask for more queue pairs than there can be channels to use them.
    return min(in_force, native.limits().MAX_CHANNELS)


def _describe(site: _Site, module: str, nodes: list[list[int]], queues: int | None) -> Connection:
    is_shared = topology.has_local_peers(site.mesh.devices.flat)
    return sizing.describe(site.mesh, site.settings, module, site.places, nodes, queues, is_shared)


def _link(site: _Site, nodes: list[list[int]], network: Transport | None) -> Connection:
    """Sizes, allocates, maps and proves the buffers. `nodes[group][rank]` is each rank's node."""
    settings, timeout = site.settings, site.settings.timeout
    name = transport.MODULE if network else site.backend
    module = network.module if network else native.load(name)
    queues = _queue_pairs(settings, network) if np.any(nodes) else None
    connection = _describe(site, name, nodes, queues)
    layout = topology.layout(module, settings, nodes, connection.channels)

    symmetric = []  # The address of each of this process's buffers in the symmetric heap.
    if network:
        count, size = settings.buffers_at_init(in_heap=True), layout.total_bytes
        start = network.allocate(count * size, timeout)
        symmetric = [start + index * size for index in range(count)]
    local_groups = _local_groups(site, module, nodes, queues, symmetric)
    try:
        _allocate_and_map(site, local_groups, connection.group.key, layout)
        try:
            links.prove(list(local_groups.values()), queues is not None, timeout)
        except StepError as error:
            raise _Unusable(str(error)) from None
        label = rendezvous.on_every_process(lambda: uuid.uuid4().hex, timeout)[0]
    except StateError:
        endpoints = [e for one in local_groups.values() for e in one.endpoints.values()]
        with contextlib.suppress(StateError):  # The first error is the one that names the cause.
            disconnect([], endpoints, timeout)
        raise

    native.register_handlers(name, module)
    monitors, store = _start_monitors(label, local_groups, settings.recovers)
    return dataclasses.replace(
        connection,
        monitors=monitors,
        heap=(network, symmetric[0]) if network else None,
        store=store,
        transport=None if queues is None else network.name if network else "simulated",
    )


def _local_groups(
    site: _Site, module: Any, nodes: list[list[int]], queues: int | None, symmetric: list[int]
) -> dict[int, LocalGroup]:
    """Returns the groups in which this process has a rank, by number, with no endpoints yet."""
    settings, devices = site.settings, site.mesh.devices.flat
    return {
        group: LocalGroup(
            module=module,
            endpoints={},
            devices=list(devices[positions]),
            positions=positions,
            nodes=nodes[group],
            queues=queues or 1,
            timeout=settings.timeout,
            # The simulated network could allocate later, but keeps to the limit of a real one.
            buffers=settings.buffers_at_init(in_heap=True) if symmetric or queues else None,
            ready=settings.buffers_at_init(in_heap=False),
            symmetric=symmetric,
        )
        for group, positions in enumerate(site.groups.tolist())
        if any(map(topology.is_local, devices[positions]))
    }


def _allocate_and_map(
    site: _Site, local_groups: dict[int, LocalGroup], key: int, layout: Any
) -> None:
    """Each rank allocates its buffers, maps those of its node, and begins an epoch in buffer 0."""

    def allocate(position: int, device: Any) -> list[str]:
        group, rank = site.group_and_rank(position)
        mine = local_groups[group]
        mine.endpoints[rank] = mine.module.Endpoint.obtain(key, topology.ordinal(device), layout)
        return [mine.prepare(rank, buffer, is_spare=buffer > 0) for buffer in range(mine.ready)]

    addresses = _on_every_device(site.mesh, site.settings.timeout, allocate)

    def map_peers(position: int, _: Any) -> None:
        group, rank = site.group_and_rank(position)
        mine, endpoint = local_groups[group], local_groups[group].endpoints[rank]
        for buffer in range(mine.ready):
            peers = dict(enumerate(addresses[peer][buffer] for peer in mine.positions))
            config = mine.epoch_config(rank, buffer, peers)
            (endpoint.map_node if buffer else endpoint.connect)(config)

    try:
        _on_every_device(site.mesh, site.settings.timeout, map_peers)
    except StepError as error:
        raise _Unmapped(str(error)) from None


def _start_monitors(
    label: str, local_groups: dict[int, LocalGroup], recovers: bool
) -> tuple[tuple[RecoveryMonitor, ...], KeyValueStore]:
    """Returns a monitor for each group, and the store that the whole connection shares."""
    store = KeyValueStore(label) if jax.process_count() > 1 else LocalStore()
    monitors = []
    for group, local_group in local_groups.items():
        is_shared = len(local_group.processes()) > 1
        own = KeyValueStore(f"{label}/{group}") if is_shared else LocalStore()
        membership = Membership(local_group, own, functools.partial(store.put, "absent", group))
        monitors.append(RecoveryMonitor(membership, Notice(store, group), recovers))
    return tuple(monitors), store
