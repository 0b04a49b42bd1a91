"""The process's one runtime: `init`, `finalize`, `info` and `check`."""

import atexit
import collections
import dataclasses
import logging
import threading
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_ep._src import bootstrap, compat, native
from jax_ep._src import settings as settings_lib
from jax_ep._src.bootstrap import Connection
from jax_ep._src.errors import ArgumentError, StateError
from jax_ep._src.group import AxisName, Group, MeshShape, parse_axes
from jax_ep._src.settings import Settings

_log = logging.getLogger("jax_ep")
_lock = threading.RLock()
_connections: list[Connection] = []
# The groups that JAX's caches may hold traces of. They outlive `finalize`.
_traced: dict[tuple[MeshShape, tuple[str, ...]], Group] = {}
# Faults that `check` has raised. Others are logged, so that none goes unseen.
_reported: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Info:
    """What `init` has set up.

    Attributes:
      backend: "cuda", "host" or "xla". With several groups, that of the first.
      buffer_bytes: the memory that a rank holds outside XLA's pool, for all its groups.
      num_sms: the most SMs that a kernel of the first group takes; None off the `cuda` backend.
      num_nodes: the most nodes that the first group spans; None on `xla`, which does not know.
      queue_pairs: the queue pairs to each peer that are in force; None within one node.
    """

    backend: str
    buffer_bytes: int
    num_sms: int | None
    num_nodes: int | None
    queue_pairs: int | None


def init(
    mesh: Mesh,
    axis_name: AxisName,
    *,
    max_tokens: int,
    hidden: int,
    top_k: int,
    dtype: DTypeLike = jnp.bfloat16,
    backend: str = "auto",
    ranks_per_node: int | None = None,
    num_sms: int | None = None,
    queue_pairs: int | None = None,
    timeout: float = 300.0,
) -> None:
    """Sets up the buffers of a mesh. Every process calls it, before tracing.

    A second call that fits in the first does nothing; one for another axis or mesh adds a group.

    Args:
      mesh: the mesh that `shard_map` will be given.
      axis_name: the axis, or axes, that the experts are spread over. The others make independent
        groups.
      max_tokens: the most tokens that a rank brings to one call.
      hidden: the usual width of a token. It only sizes the buffers: any width works.
      top_k: the most choices a token.
      dtype: the usual dtype of a token. It only sizes the buffers, too.
      backend: "cuda", "host", "xla", or "auto" for the fastest that works.
      ranks_per_node: also counts each run of so many devices as a node of its own. Ranks of
        different nodes talk by the network alone.
      num_sms: the most SMs that a kernel may take.
      queue_pairs: how many the network uses to each peer. It has no effect within a node.
      timeout: the seconds that a rank waits for a peer, here and in every call.
    """
    settings = settings_lib.parse(
        mesh,
        axis_name,
        max_tokens=max_tokens,
        hidden=hidden,
        top_k=top_k,
        dtype=dtype,
        backend=backend,
        ranks_per_node=ranks_per_node,
        num_sms=num_sms,
        queue_pairs=queue_pairs,
        timeout=timeout,
    )
    with _lock:
        _add(mesh, settings)


def _add(mesh: Mesh, settings: Settings) -> None:
    compat.drain_ordered_calls()
    twins = _find(settings.mesh_shape, settings.axis_name)
    if twins:
        _require_fit(settings, twins[0])
        if any(twin.settings.mesh_devices == settings.mesh_devices for twin in twins):
            return
        if any(set(twin.settings.mesh_devices) & set(settings.mesh_devices) for twin in twins):
            raise ArgumentError(
                "mesh has the shape and axis names of an earlier one, with devices of it in other "
                "places, and a trace cannot tell the two apart; rename an axis or call finalize()"
            )
        # One trace serves both meshes, so their buffers must be alike.
        settings = dataclasses.replace(twins[0].settings, mesh_devices=settings.mesh_devices)

    connection = bootstrap.connect(mesh, settings)
    group = connection.group
    if twins and group != twins[0].group:
        bootstrap.disconnect(connection.endpoints, _heaps([connection]), settings.timeout)
        raise ArgumentError(
            "mesh has the shape and axis names of an earlier one, but its devices need another "
            "backend or layout, and a trace cannot tell the two apart; rename an axis"
        )
    if _traced.get((group.mesh_shape, group.axes), group) != group:
        jax.clear_caches()
        _traced.clear()
    _connections.append(connection)
    _traced.update({(c.group.mesh_shape, c.group.axes): c.group for c in _connections})
    # Handlers run last in, first out, and this one must run before jax.distributed shuts down.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def _require_fit(settings: Settings, first: Connection) -> None:
    had, group = first.settings, first.group
    misfits = {
        "max_tokens": settings.max_tokens > had.max_tokens,
        "top_k": settings.top_k > had.top_k,
        "hidden": settings.row_bytes > had.row_bytes and settings.hidden > had.hidden,
        "dtype": settings.row_bytes > had.row_bytes,
        "backend": settings.backend not in ("auto", group.backend),
        "num_sms": settings.num_sms is not None and settings.num_sms < first.channels,
        "ranks_per_node": settings.ranks_per_node not in (None, had.ranks_per_node),
    }
    for name in (name for name, misfit in misfits.items() if misfit):
        raise ArgumentError(
            f"{name} is {getattr(settings, name)!r} but this mesh and axis were set up with "
            f"{name}={getattr(had, name)!r}; call finalize() first"
        )


def _find(mesh_shape: MeshShape, axes: tuple[str, ...]) -> list[Connection]:
    return [c for c in _connections if (c.group.mesh_shape, c.group.axes) == (mesh_shape, axes)]


def _require_init(caller: str) -> None:
    if not _connections:
        raise StateError(
            f"{caller}() needs the runtime; first call jax_ep.init(mesh, axis_name, "
            "max_tokens=..., hidden=..., top_k=...) on every process"
        )


def current_group(caller: str, axis_name: Any) -> Group:
    """The group that a call being traced belongs to."""
    _require_init(caller)
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        raise StateError(f"{caller}() was called outside shard_map; call it inside jax.shard_map")
    if others := [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]:
        raise ArgumentError(
            f"{caller}() needs every mesh axis to be manual, but {others} are not; "
            "leave axis_names out of shard_map"
        )
    axes = parse_axes(axis_name, mesh.axis_names)
    if found := _find(tuple(mesh.shape_tuple), axes):
        return found[0].group
    known = "; ".join(f"{c.group.axes} of {dict(c.group.mesh_shape)}" for c in _connections)
    raise ArgumentError(
        f"axis_name is {axes} of the mesh {dict(mesh.shape)}, but init() was given {known}; "
        "call init() for this mesh and axis too"
    )


def meshes(caller: str) -> list[tuple[Mesh, tuple[str, ...]]]:
    """Each mesh that `init` was given, with its expert axes."""
    _require_init(caller)
    return [(c.mesh, c.group.axes) for c in _connections]


def _endpoints() -> list[Any]:
    """Freed ones too, since a stale CUDA graph may call them."""
    modules = {c.group.module for c in _connections} - {""}
    return [e for module in modules for e in native.load(module).Endpoint.all()]


def _heaps(connections: list[Connection]) -> list[Any]:
    return [c.heap for c in connections if c.heap]


def nodes_of_ranks() -> list[int]:
    """For the first group, which must not be on `xla`."""
    assert _connections[0].nodes is not None
    return _connections[0].nodes[0]


def bytes_between_nodes() -> int:
    """What this process's ranks have sent to other nodes since `init`, as the kernels count it."""
    compat.drain_ordered_calls()
    return sum(sum(e.traffic()[0]) for c in _connections for e in c.endpoints)


def bytes_between_ranks() -> int:
    """The same for the tokens and sums that they have exchanged with the ranks of their nodes."""
    compat.drain_ordered_calls()
    return sum(e.bytes_shared() for c in _connections for e in c.endpoints)


def _faults() -> list[str]:
    """Waits for the calls under way."""
    compat.drain_ordered_calls()
    try:
        return [fault for endpoint in _endpoints() if (fault := endpoint.fault())]
    except RuntimeError as error:
        return [f"the device has failed: {error}"]


def _log_unreported_faults() -> None:
    for fault in _faults():
        if fault not in _reported:
            _log.error("jax-ep: %s", fault)


def check() -> None:
    """Waits for this process's calls, and raises what went wrong in them since `init`, if anything.

    A call that fails gives NaN, as do all later ones, until `finalize` and `init`.
    """
    with _lock:
        _require_init("check")
        if faults := _faults():
            _reported.update(faults)
            raise StateError("\n".join(faults))


def info() -> Info:
    """What `init` has set up."""
    with _lock:
        _require_init("info")
        held: collections.Counter[int] = collections.Counter()
        for connection in _connections:
            held.update(dict.fromkeys(connection.settings.mesh_devices, connection.buffer_bytes))
        first = _connections[0]
        num_sms = first.channels if first.group.backend == "cuda" else None
        nodes = None if first.nodes is None else max(map(max, first.nodes)) + 1
        return Info(first.group.backend, max(held.values()), num_sms, nodes, first.queue_pairs)


def finalize() -> None:
    """Frees all that `init` set up. Every process calls it; `init` may follow."""
    with _lock:
        _log_unreported_faults()
        # The next mesh may have other devices, to which JAX could not move the token.
        compat.drain_ordered_calls(forget=True)
        endpoints, heaps = _endpoints(), _heaps(_connections)
        timeouts = [c.settings.timeout for c in _connections if c.group.backend != "xla"]
        _connections.clear()
        _reported.clear()
        if timeouts:
            bootstrap.disconnect(endpoints, heaps, max(timeouts))


def stop_waiting() -> None:
    """Fails this process's calls and returns once none is running, so that it is safe to kill."""
    endpoints = _endpoints()
    for endpoint in endpoints:
        endpoint.stop()
    for endpoint in endpoints:
        endpoint.fault()


def _at_exit() -> None:
    # Waits for this rank's calls, which may be reading the memory of a peer that wants to exit.
    _log_unreported_faults()
