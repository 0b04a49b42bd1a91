"""The process's one runtime: `init`, `finalize`, `info` and `check`."""

import atexit
import collections
import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_ep._src import compat
from jax_ep._src.connect import bootstrap
from jax_ep._src.connect import settings as settings_lib
from jax_ep._src.connect.connection import Connection, disconnect
from jax_ep._src.connect.settings import Settings
from jax_ep._src.errors import ArgumentError, StateError
from jax_ep._src.group import AxisName, Group, MeshShape, parse_axes
from jax_ep._src.health import endpoints, leaving
from jax_ep._src.health.monitor import Monitor

_log = logging.getLogger("jax_ep")
_lock = threading.RLock()
_connections: list[Connection] = []
# The groups that JAX's caches may hold traces of, with their devices. They outlive `finalize`.
_traced: dict[tuple[MeshShape, tuple[str, ...]], tuple[Group, tuple[int, ...]]] = {}
# Processes that may be dead, until an `init` meets them again.
_suspects: set[int] = set()


@dataclasses.dataclass(frozen=True)
class Info:
    """What `init` has set up.

    Attributes:
      backend: "cuda", "host" or "xla". With several groups, that of the first.
      buffer_bytes: the memory that a rank holds outside XLA's pool, for all its groups.
      num_sms: the most SMs that a kernel of the first group takes; None off the `cuda` backend.
      num_nodes: the most nodes that the first group spans; None on `xla`, which does not know.
      queue_pairs: the queue pairs to each peer that are in force; None within one node.
      excluded: the ranks that are excluded from this process's groups of the first `init`.
    """

    backend: str
    buffer_bytes: int
    num_sms: int | None
    num_nodes: int | None
    queue_pairs: int | None
    excluded: tuple[int, ...]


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
    on_timeout: str = "fail",
    spare_buffers: int = 1,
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
      on_timeout: "fail" makes a call that times out give NaN, and all after it. With "exclude" the
        others go on without the late rank, at the price of one more launch a call.
      spare_buffers: how many more buffers to set aside for going on after a fault. They are
        taken across nodes, and with `on_timeout="exclude"`.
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
        on_timeout=on_timeout,
        spare_buffers=spare_buffers,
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

    _require_one_recovering_group(settings)
    connection = bootstrap.connect(mesh, settings)
    group = connection.group
    if twins and group != twins[0].group:
        for monitor in connection.monitors:
            monitor.close()
        disconnect([connection], connection.endpoints, settings.timeout)
        raise ArgumentError(
            "mesh has the shape and axis names of an earlier one, but its devices need another "
            "backend or layout, and a trace cannot tell the two apart; rename an axis"
        )
    # `moe` takes its mesh from `init`, so a trace may hold the devices too.
    traced = (group, settings.mesh_devices)
    if not twins and _traced.get((group.mesh_shape, group.axes), traced) != traced:
        jax.clear_caches()
        _traced.clear()
    _connections.append(connection)
    for each in reversed(_connections):
        _traced[each.group.mesh_shape, each.group.axes] = (each.group, each.settings.mesh_devices)
    _suspects.clear()
    endpoints.watch([monitor.circle.module for monitor in connection.monitors])
    # Handlers run last in, first out, and this one must run before jax.distributed shuts down.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit, settings.timeout)


def _require_one_recovering_group(settings: Settings) -> None:
    """While a rank pauses in one group, it is late for the other, which would exclude it."""
    for other in (connection.settings for connection in _connections):
        is_shared = set(other.mesh_devices) & set(settings.mesh_devices)
        if is_shared and other.on_timeout == settings.on_timeout == "exclude":
            raise ArgumentError(
                f"on_timeout is 'exclude', as it was for the axes {other.axis_name} on the same "
                "devices, and a device can recover in one group only; pass 'fail'"
            )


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
        "on_timeout": settings.on_timeout not in ("fail", had.on_timeout),
        "spare_buffers": settings.spare_buffers > max(1, had.spare_buffers),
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


def connection_for(caller: str, axis_name: Any) -> Connection:
    """The one that ranks along `axis_name` mean. None will do if there is only one."""
    _require_init(caller)
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    found = [c for c in _connections if axis_name is None or c.group.axes == axes]
    # Meshes of one shape share no device, and those of other processes are no rivals.
    found = [c for c in found if c.monitors] or found
    if len(found) != 1:
        known = "; ".join(f"{c.group.axes} of {dict(c.group.mesh_shape)}" for c in _connections)
        raise ArgumentError(
            f"axis_name is {axis_name!r}, which fits {len(found)} of the groups that init() has "
            f"set up ({known}); give {caller}() one that fits one"
        )
    return found[0]


@contextlib.contextmanager
def settled(caller: str) -> Iterator[list[Connection]]:
    """Waits for this process's calls, and keeps other threads from `init` and `finalize`."""
    with _lock:
        _require_init(caller)
        endpoints.wait()
        yield _connections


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


def check() -> None:
    """Waits for this process's calls, and raises what went wrong in them, if anything.

    A call that fails gives NaN, as do all later ones, until `exclude`, `include` or `finalize`.
    """
    with settled("check"):
        if texts := [*endpoints.stale_calls(), *(t for m in _monitors() for t in m.complaints())]:
            raise StateError("\n".join(texts))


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
        excluded = tuple(sorted(set().union(*(monitor.excluded for monitor in first.monitors))))
        return Info(
            first.group.backend, max(held.values()), num_sms, nodes, first.queue_pairs, excluded
        )


def finalize() -> None:
    """Frees all that `init` set up. Every process calls it; `init` may follow."""
    with _lock:
        _wind_down()
        # The next mesh may have other devices, to which JAX could not move the token.
        compat.drain_ordered_calls(forget=True)
        connections = [c for c in _connections if c.group.backend != "xla"]
        _connections.clear()
        if connections:
            disconnect(connections, endpoints.every(), max(c.settings.timeout for c in connections))


def _monitors() -> list[Monitor]:
    return [monitor for connection in _connections for monitor in connection.monitors]


def _wind_down() -> None:
    """Waits for the calls, and logs what has gone wrong and has not been logged."""
    try:
        endpoints.wait()
    except StateError as error:
        _log.error("jax-ep: %s", error)
    endpoints.stale_calls()
    for monitor in _monitors():
        monitor.close()
        _suspects.update(monitor.suspects())


def _at_exit(timeout: float) -> None:
    # This rank's calls may be reading the memory of a peer that wants to exit.
    _wind_down()
    endpoints.stop_watching()
    leaving.leave(_suspects, timeout)
