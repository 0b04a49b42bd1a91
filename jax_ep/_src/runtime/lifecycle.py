"""Starts and ends this process's runtime: `init`, `finalize`, and what happens at exit."""

import atexit

import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from jax_ep._src.common import compat
from jax_ep._src.common.errors import ArgumentError, StateError, log
from jax_ep._src.common.group import AxisName
from jax_ep._src.coordination import rendezvous
from jax_ep._src.faults import endpoints, shutdown
from jax_ep._src.runtime import check, growth, registry, traces
from jax_ep._src.runtime.connection import Connection, disconnect
from jax_ep._src.runtime.settings import Settings, parse

# Processes that may be dead, until an `init` meets them again.
_suspects: set[int] = set()
# True if `finalize` or the exit handler has found a fault that no `check` raised. `init` resets it.
_has_unraised_error = False


def init(
    mesh: Mesh | AbstractMesh,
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
    compile_only: bool = False,
) -> None:
    """Sets up the buffers of a mesh. Every process calls it, before tracing.

    A later call that fits in the earlier ones does nothing. One with larger sizes adds buffers, and
    what was compiled before goes on working. One for another axis or mesh adds a group.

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
      queue_pairs: how many the network uses to each peer, at most 256. It has no effect within
        a node.
      timeout: the seconds that a rank waits for a peer, here and in every call. The network's
        start gets at least 300.
      on_timeout: "fail" makes a call that times out give NaN, and all after it. With "exclude" the
        others go on without the late rank, at the price of one more launch a call.
      spare_buffers: how many more buffers to set aside for going on after a fault. They are
        taken across nodes, and with `on_timeout="exclude"`.
      compile_only: allocates nothing and needs no GPU, so that the job can be compiled but not run.
        `mesh` may then be abstract or have compile-only devices, and `backend` must be named.
    """
    settings = parse(**locals())  # So far the only locals are the arguments.
    with registry.lock:
        _add(mesh, settings)


def _add(mesh: Mesh | AbstractMesh, settings: Settings) -> None:
    global _has_unraised_error
    compat.drain_ordered_calls()
    if settings.compile_only and not all(c.settings.compile_only for c in registry.connections):
        raise ArgumentError(
            "compile_only is True, but an earlier init() has set up real devices, and info() "
            "could describe only one of the two jobs; call finalize() first"
        )
    alike = registry.find(settings.mesh_shape, settings.axis_name)

    def is_replaced(old: Connection) -> bool:
        """A real `init`, or another mesh of the same shape, replaces a compile-only connection."""
        is_other = not settings.compile_only or (old in alike and old.mesh != mesh)
        return old.settings.compile_only and is_other

    kept = [c for c in registry.connections if not is_replaced(c)]
    alike = [c for c in alike if c in kept]
    added = growth.connect_missing(mesh, settings, alike, [c for c in kept if c not in alike])
    if not added:
        return
    registry.connections[:] = [*kept, *added]
    traces.drop_stale(added[-1])
    endpoints.watch([monitor.local_group.module for c in added for monitor in c.monitors])
    for connection in alike + added:
        if connection.settings.recovers and registry.generations(connection)[-1] is not connection:
            for monitor in connection.monitors:
                monitor.stop_recovering()
    if not settings.compile_only:
        _has_unraised_error = False
        _suspects.clear()  # Every process has just answered.
        rendezvous.catch_up(check.PURPOSE)  # This process may have missed some checks.
        # Handlers run last in, first out, and this one must run before jax.distributed shuts down.
        atexit.unregister(_at_exit)
        atexit.register(_at_exit, added[-1].settings.timeout)


def finalize() -> None:
    """Frees all that `init` set up. Every process calls it; `init` may follow."""
    with registry.lock:
        _wind_down()
        # The `host` backend's ordering token lives on the mesh's devices, and JAX could not move it
        # to those of another mesh.
        compat.drain_ordered_calls(forget=True)
        connections = [c for c in registry.connections if c.has_buffers]
        registry.connections.clear()
        if connections:
            disconnect(connections, endpoints.every(), max(c.settings.timeout for c in connections))


def _wind_down() -> None:
    """Waits for the calls, and logs what has gone wrong and has not been logged."""
    global _has_unraised_error
    try:
        endpoints.wait()
    except StateError as error:
        log.error("jax-ep: %s", error)
    _has_unraised_error |= endpoints.has_unraised_error()
    for monitor in registry.monitors():
        monitor.close()
        _suspects.update(monitor.suspects())
        _has_unraised_error |= monitor.has_unraised_error()


def _at_exit(timeout: float) -> None:
    # We wait first, as this rank's calls may be reading the memory of a peer that wants to exit.
    _wind_down()
    endpoints.stop_watching()
    if _has_unraised_error:
        log.error("jax-ep: a call gave NaN and no check() raised it, so the exit status is 1")
        shutdown.fail_at_exit()
    shutdown.leave(_suspects, timeout)
