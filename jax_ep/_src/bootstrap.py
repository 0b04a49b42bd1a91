"""Connects the ranks of a mesh. Every process takes each step, and all come to the same end."""

import contextlib
import dataclasses
import hashlib
import warnings
from collections.abc import Callable, Collection
from typing import Any

from jax.sharding import Mesh

from jax_ep._src import native, rendezvous, topology
from jax_ep._src.errors import ArgumentError, StateError
from jax_ep._src.group import Group, positions_by_group
from jax_ep._src.settings import Settings


@dataclasses.dataclass(frozen=True)
class Connection:
    """A mesh that `init` has set up."""

    settings: Settings
    group: Group
    channels: int = 0
    buffer_bytes: int = 0
    endpoints: tuple[Any, ...] = ()  # Of this process's devices.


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
    return Connection(settings, settings.group("xla"))


def disconnect(endpoints: Collection[Any], timeout: float) -> None:
    """Frees the buffers, once no process has them mapped."""
    troubles = []
    for endpoint in endpoints:
        try:
            endpoint.disconnect()
        except RuntimeError as error:
            troubles.append(str(error))
    unmapped = False
    try:
        unmapped = all(rendezvous.all_gather(not troubles, timeout, "finalize()"))
    finally:
        # Freeing memory that a peer has mapped is undefined in CUDA, so then it stays until exit.
        for endpoint in endpoints:
            endpoint.release(unmapped)
    if troubles:
        raise StateError(f"finalize() could not free the buffers: {troubles[0]}")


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


def _on_every_device(
    mesh: Mesh, timeout: float, step: Callable[[int, Any], Any], failure: type[StateError]
) -> list[Any]:
    """`step(position, device)` for each device, run by its process. If one fails, all raise."""
    try:
        devices = enumerate(mesh.devices.flat)
        mine: dict[str, Any] = {"done": {i: step(i, d) for i, d in devices if topology.is_local(d)}}
    except RuntimeError as error:
        mine = {"error": str(error)}
    results = {}
    for process, theirs in enumerate(rendezvous.all_gather(mine, timeout, "init()")):
        if "error" in theirs:
            raise failure(f"on process {process}, {theirs['error']}")
        results.update(theirs["done"])
    return [results[str(position)] for position in range(mesh.size)]


def _key(settings: Settings, channels: int, buffer_bytes: int) -> int:
    sizes = (settings.group("any"), settings.row_bytes, channels, buffer_bytes)
    return int.from_bytes(hashlib.sha256(repr(sizes).encode()).digest()[:7], "little")


def _connect_natively(backend: str, mesh: Mesh, settings: Settings) -> Connection:
    groups = positions_by_group(mesh, settings.axis_name)
    ranks, timeout = groups.shape[1], settings.timeout

    def locate(_: int, device: Any) -> tuple[Any, ...]:
        return dataclasses.astuple(topology.locate(backend, device))

    places = [
        topology.Place(*place) for place in _on_every_device(mesh, timeout, locate, _Unusable)
    ]
    if reason := topology.border(settings, groups, places):
        raise _Unusable(reason)

    module = native.load(backend)
    channels = topology.count_channels(backend, settings, ranks, places)
    layout = module.Layout(ranks, channels, settings.max_tokens, settings.top_k, settings.row_bytes)
    key = _key(settings, channels, layout.total_bytes)
    endpoints = {}

    def allocate(position: int, device: Any) -> str:
        endpoints[position] = module.Endpoint.obtain(key, topology.ordinal(device), layout)
        return endpoints[position].allocate().hex()

    def map_peers(position: int, _: Any) -> None:
        (group,), (rank,) = (groups == position).nonzero()
        peers = [bytes.fromhex(addresses[peer]) for peer in groups[group]]
        endpoints[position].connect(peers, int(rank), position, timeout)

    try:
        addresses = _on_every_device(mesh, timeout, allocate, StateError)
        _on_every_device(mesh, timeout, map_peers, _Unusable)
    except StateError:
        with contextlib.suppress(StateError):  # The first error says more.
            disconnect(endpoints.values(), timeout)
        raise
    native.register_handlers(backend)
    group = settings.group(backend, key)
    return Connection(settings, group, channels, layout.total_bytes, tuple(endpoints.values()))
