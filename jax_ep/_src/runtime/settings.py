"""The arguments of `init`, checked."""

import dataclasses
import math
import numbers
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from jax_ep._src.common import checks, native
from jax_ep._src.common.errors import ArgumentError, ArgumentTypeError
from jax_ep._src.common.group import Group, MeshShape, parse_axes

BACKENDS = ("auto", "cuda", "host", "xla")
ON_TIMEOUT = ("fail", "exclude")
XLA_CANNOT_RECOVER = "on_timeout='exclude' needs the cuda or host backend, and this is xla"
# Longer timeouts are cut to this, about 30 years, so that they fit in 64 bits as nanoseconds.
_LONGEST_TIMEOUT = 1e9


@dataclasses.dataclass(frozen=True)
class Settings:
    """The checked arguments of `init`. All but `timeout` must be equal on every process."""

    mesh_shape: MeshShape
    mesh_devices: tuple[int, ...]  # Their ids, or for an abstract mesh their positions.
    axis_name: tuple[str, ...]
    max_tokens: int
    hidden: int
    top_k: int
    dtype: str
    backend: str
    ranks_per_node: int | None
    num_sms: int | None
    queue_pairs: int | None
    on_timeout: str
    spare_buffers: int
    compile_only: bool
    timeout: float = dataclasses.field(compare=False)

    @property
    def row_bytes(self) -> int:
        return self.hidden * jax.numpy.dtype(self.dtype).itemsize

    @property
    def recovers(self) -> bool:
        """Whether the group goes on by itself after a timeout."""
        return self.on_timeout == "exclude"

    def buffers_at_init(self, in_heap: bool) -> int:
        """How many buffers a rank allocates in `init`: one, and the spares if it cannot later.

        It cannot allocate later in the symmetric heap, which grows only when all processes take
        part, or in an automatic recovery, which runs while a kernel is blocking the device.
        """
        return 1 + self.spare_buffers if in_heap or self.recovers else 1

    def group(self, backend: str) -> Group:
        return Group(backend, self.mesh_shape, self.axis_name, self.max_tokens, self.top_k)


def _optional(name: str, value: Any, most: int = checks.MAX_INDEX) -> int | None:
    return None if value is None else checks.integer(name, value, 1, most)


def _seconds(timeout: Any) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise ArgumentTypeError(f"timeout is {timeout!r}; pass a number of seconds")
    try:
        is_finite = math.isfinite(timeout)
    except OverflowError:  # It is an integer beyond the range of a float.
        is_finite = False
    if not (is_finite and float(timeout) > 0):
        raise ArgumentError(
            f"timeout is {checks.shown(timeout)}; pass a finite number of seconds above 0"
        )
    return min(float(timeout), _LONGEST_TIMEOUT)


def _device_ids(mesh: Any, compile_only: bool) -> tuple[int, ...]:
    if isinstance(mesh, Mesh):
        ids = tuple(device.id for device in mesh.devices.flat)
        if compile_only or mesh.devices.flat[0].client.runtime_type != "compile_only_runtime":
            return ids
        raise ArgumentError(
            "mesh has compile-only devices, which can hold no buffers; pass compile_only=True"
        )
    if compile_only:
        return tuple(range(mesh.size))
    raise ArgumentTypeError(
        "mesh is an AbstractMesh; pass a jax.sharding.Mesh with devices, or compile_only=True"
    )


def parse(mesh: Any, axis_name: Any, **given: Any) -> Settings:
    if not isinstance(mesh, Mesh | AbstractMesh) or mesh.empty:
        raise ArgumentTypeError(
            f"mesh is {checks.shown(mesh)}; pass a jax.sharding.Mesh with devices"
        )
    if not isinstance(given["backend"], str) or given["backend"] not in BACKENDS:
        raise ArgumentError(f"backend is {checks.shown(given['backend'])}; pass one of {BACKENDS}")
    compile_only = checks.flag("compile_only", given["compile_only"])
    if compile_only and given["backend"] == "auto":
        raise ArgumentError(
            "backend is 'auto', but with compile_only=True there are no machines to try; pass "
            "the backend of the real job: 'cuda', 'host' or 'xla'"
        )
    checks.one_of("on_timeout", given["on_timeout"], ON_TIMEOUT)
    limits = native.limits()
    settings = Settings(
        mesh_shape=tuple(mesh.shape_tuple),
        mesh_devices=_device_ids(mesh, compile_only),
        axis_name=parse_axes(axis_name, mesh.axis_names),
        max_tokens=checks.integer("max_tokens", given["max_tokens"], 0, limits.MAX_TOKENS),
        hidden=checks.integer("hidden", given["hidden"], 1),
        top_k=checks.integer("top_k", given["top_k"], 1, limits.MAX_TOP_K),
        dtype=checks.dtype("dtype", given["dtype"]).name,
        backend=given["backend"],
        ranks_per_node=_optional("ranks_per_node", given["ranks_per_node"]),
        num_sms=_optional("num_sms", given["num_sms"]),
        # Each channel uses one queue pair, so any beyond the most channels would only take memory.
        queue_pairs=_optional("queue_pairs", given["queue_pairs"], limits.MAX_CHANNELS),
        on_timeout=given["on_timeout"],
        spare_buffers=checks.integer("spare_buffers", given["spare_buffers"], 0, limits.MAX_RANKS),
        compile_only=compile_only,
        timeout=_seconds(given["timeout"]),
    )
    if not any(jax.dtypes.issubdtype(settings.dtype, kind) for kind in (jax.numpy.number, bool)):
        raise ArgumentTypeError(f"dtype is {settings.dtype}; pass the dtype of the tokens")
    if settings.recovers and settings.backend == "xla":
        raise ArgumentError(XLA_CANNOT_RECOVER)
    require_indexable(settings)
    return settings


def require_indexable(settings: Settings) -> None:
    """Checks the limits that depend on the number of ranks."""
    limits, ranks = native.limits(), settings.group("xla").ranks
    if ranks > limits.MAX_RANKS:
        raise ArgumentError(
            f"axis_name spans {ranks} ranks but the limit is {limits.MAX_RANKS}; use a smaller axis"
        )
    if (choices := ranks * settings.max_tokens * settings.top_k) > checks.MAX_INDEX:
        raise ArgumentError(
            f"ranks x max_tokens x top_k is {choices} but the limit is {checks.MAX_INDEX}; "
            "lower max_tokens"
        )
