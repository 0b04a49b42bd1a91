"""Describes a group of ranks for tracing, and splits a mesh into its groups."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jax_ep._src.common.errors import ArgumentError, ArgumentTypeError, StateError

AxisName = str | tuple[str, ...]
MeshShape = tuple[tuple[str, int], ...]


@dataclasses.dataclass(frozen=True)
class Group:
    """The ranks along `axes` of a mesh. It stands for all such groups of the mesh at once."""

    backend: str  # It is "none" while shapes are traced with no `init`.
    mesh_shape: MeshShape
    axes: tuple[str, ...]
    max_tokens: int
    top_k: int
    # The name of the native module that serves the group. It is empty on `xla`.
    module: str = ""
    # The key and a device together identify an endpoint. The key is the same in every process and
    # in every run with these sizes, so compiled programs can be cached. It is 0 on `xla`.
    key: int = 0
    # Whether any one process holds more than one device of the mesh. It is False on `xla`.
    has_local_peers: bool = False
    # Whether any group of the mesh has several nodes. Plans are then compact; see `Routing`.
    spans_nodes: bool = False
    # The group of an earlier, smaller `init`, whose buffers still serve the calls that fit in them.
    smaller: "Group | None" = None

    @property
    def ranks(self) -> int:
        return math.prod(size for name, size in self.mesh_shape if name in self.axes)

    @property
    def mesh_size(self) -> int:
        return math.prod(size for _, size in self.mesh_shape)

    def others(self, axes: Collection[str]) -> tuple[str, ...]:
        """Those of the mesh axes that lead to other groups."""
        return tuple(
            a for a, size in self.mesh_shape if a in axes and a not in self.axes and size > 1
        )

    def for_call(self, platforms: Sequence[str], tokens: int, top_k: int) -> "Group":
        """The group that serves a call of these sizes, which is being lowered for `platforms`.

        The oldest buffers that fit are taken. So a process that has a trace cached from before a
        larger `init`, and a process that traces anew, still meet in the same buffers.
        """
        if self.backend == "none":
            raise missing_init("moe")
        own = {"host": "cpu", "cuda": "cuda"}.get(self.backend)
        if own and (others := [platform for platform in platforms if platform != own]):
            backend = {"cpu": "host", "cuda": "cuda"}.get(others[0], "xla")
            raise StateError(
                f"a call was lowered for {others[0]!r} but init() set up the {self.backend} "
                f"backend, which runs on {own!r} only; to compile for other devices, call "
                f"finalize(), and then init(..., backend={backend!r}, compile_only=True)"
            )
        group = self
        while (
            (smaller := group.smaller) and tokens <= smaller.max_tokens and top_k <= smaller.top_k
        ):
            group = smaller
        return group


def missing_init(caller: str) -> StateError:
    return StateError(
        f"{caller}() needs the runtime; first call jax_ep.init(mesh, axis_name, "
        "max_tokens=..., hidden=..., top_k=...) on every process"
    )


def as_axes(axis_name: Any) -> tuple[Any, ...]:
    """`axis_name` as a tuple, with no check of its items."""
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def parse_axes(axis_name: Any, mesh_axes: tuple[str, ...]) -> tuple[str, ...]:
    """`axis_name` as a tuple of distinct axes of the mesh."""
    axes = as_axes(axis_name)
    if not all(isinstance(axis, str) for axis in axes):
        raise ArgumentTypeError(
            f"axis_name is {axis_name!r}; pass the name of a mesh axis, or a tuple of names"
        )
    if not axes or len(set(axes)) < len(axes) or not set(axes) <= set(mesh_axes):
        raise ArgumentError(
            f"axis_name is {axis_name!r} but the mesh has the axes {mesh_axes}; "
            "pass one or more of those, each once"
        )
    return axes


def positions_by_group(mesh: Mesh | AbstractMesh, axes: tuple[str, ...]) -> np.ndarray:
    """`[groups, ranks]`: indices into `mesh.devices.flat`. A rank is `lax.axis_index(axes)`."""
    inner = [mesh.axis_names.index(axis) for axis in axes]
    positions = np.arange(mesh.size).reshape(mesh.axis_sizes)
    ranks = math.prod(mesh.shape[axis] for axis in axes)
    return np.moveaxis(positions, inner, range(-len(inner), 0)).reshape(-1, ranks)
