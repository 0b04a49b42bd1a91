"""What the machines allow: the backend that can serve a mesh, its nodes and its channels."""

import collections
import dataclasses
import os
import pathlib
import re
import socket
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jax_ep._src.common import native
from jax_ep._src.common.errors import StateError
from jax_ep._src.runtime.settings import Settings

# We leave these SMs to XLA's and NCCL's kernels, which may have to run while ours wait for a peer.
_SPARE_SMS = 4


@dataclasses.dataclass(frozen=True)
class Place:
    """Where one device of the mesh is."""

    machine: str
    gpu: str  # The GPU's UUID, which shows whether ranks share one.
    sms: int


def native_backend(device: Any) -> str | None:
    """The FFI backend for this kind of device, if there is one."""
    if device.platform == "cpu":
        return "host"
    # Only the client of a real device names CUDA; a compile-only one names the card.
    names = f"{device.client.platform_version} {device.device_kind}".lower()
    return "cuda" if device.platform == "gpu" and re.search("cuda|nvidia|tesla", names) else None


def ordinal(device: Any) -> int:
    """The number by which XLA tells a handler which device it runs on."""
    return device.id if device.platform == "cpu" else device.local_hardware_id


def machine() -> str:
    boot_id = pathlib.Path("/proc/sys/kernel/random/boot_id")
    # Containers on one machine have different host names, and can still share GPU memory.
    return boot_id.read_text().strip() if boot_id.exists() else socket.gethostname()


def locate(backend: str, device: Any) -> Place:
    """Finds where a local device is. Raises RuntimeError if `backend` cannot run on it."""
    flags = os.environ.get("XLA_FLAGS", "")
    if backend == "cuda" and re.search(r"command_buffer_scheduling_mode=CONCURRENT", flags, re.I):
        raise StateError(
            "XLA_FLAGS sets xla_gpu_command_buffer_scheduling_mode=CONCURRENT, under which ranks "
            "may run their calls in different orders; remove that flag"
        )
    identity, sms = native.load(backend).describe(ordinal(device))
    return Place(machine(), identity.hex(), sms)


def has_local_peers(devices: Iterable[Any]) -> bool:
    """Whether any one process holds more than one of the devices."""
    return max(collections.Counter(device.process_index for device in devices).values()) > 1


def device_order(mesh: Mesh | AbstractMesh) -> list[int]:
    """For each position in the mesh, its device's index when all are sorted by process and id."""
    if isinstance(mesh, AbstractMesh):
        return list(range(mesh.size))
    keys = [(device.process_index, device.id) for device in mesh.devices.flat]
    index = {key: i for i, key in enumerate(sorted(keys))}
    return [index[key] for key in keys]


def find_nodes(
    mesh: Mesh | AbstractMesh,
    groups: np.ndarray,
    ranks_per_node: int | None,
    maps: Callable[[int, int], bool],
) -> list[list[int]]:
    """For each group, each rank's node: a set of ranks that all map each other's memory.

    `maps(a, b)` says whether the device at position `a` of the mesh maps the memory of that at `b`.
    `ranks_per_node` also starts a new node after so many devices, ordered by process and id.
    """
    part = [index // (ranks_per_node or mesh.size) for index in device_order(mesh)]

    def number(group: list[int]) -> list[int]:
        nodes: list[list[int]] = []

        def place(a: int) -> int:
            for index, node in enumerate(nodes):
                if all(part[a] == part[b] and maps(a, b) and maps(b, a) for b in node):
                    node.append(a)
                    return index
            nodes.append([a])
            return len(nodes) - 1

        return [place(position) for position in group]

    return [number(group) for group in groups.tolist()]


def _share(sms: int, sharers: int, spare: int, spans_nodes: bool) -> int:
    """The SMs for each of the ranks that share a GPU. They wait for each other, so all must fit.

    XLA's collectives run beside our calls, and the launcher holds each rank's to one waiting block.
    Those blocks may take more than the `spare` SMs.
    """
    share = (sms - spare) // sharers
    if sharers == 1:
        return share
    if spans_nodes:  # No block ends until all of its kernel's blocks have run.
        return min(share, sms // sharers - 1)
    # Blocks end one by one, so the last rank needs only an SM for NCCL's and one for its own.
    return min(share, (sms - 2) // (sharers - 1) - 1)


def count_channels(
    backend: str, settings: Settings, places: list[Place], queues: int | None
) -> int:
    """Picks the most channels. Each takes an SM on `cuda`, and across nodes a thread on `host`.

    `queues` is the number of queue pairs to a peer, or None if no group spans nodes.
    """
    if backend == "host":
        most = settings.num_sms or queues or 1
    else:
        is_alone = settings.group(backend).ranks == 1
        spare = 0 if is_alone else _SPARE_SMS
        sharers = collections.Counter(place.gpu for place in places)
        fit = min(_share(p.sms, sharers[p.gpu], spare, queues is not None) for p in places)
        # A rank with peers is limited by its links, which half of the SMs can saturate. A network
        # is slower still.
        fraction = 1 if is_alone else 2 if queues is None else 4
        usable = min(place.sms for place in places) - spare
        most = min(fit, settings.num_sms or usable // fraction)
        # Across nodes a kernel's blocks wait for each other, so they must all fit beside NCCL's.
        if queues is not None:
            most = min(most, usable // 2)
    return max(1, min(most, native.limits().MAX_CHANNELS))


def layout(module: ModuleType, settings: Settings, nodes: list[list[int]], channels: int) -> Any:
    """The layout of one buffer. Every native module computes the same, in a class of its own."""
    sizes = (settings.max_tokens, settings.top_k, settings.row_bytes)
    return module.Layout(nodes, channels, *sizes, settings.recovers)


def is_local(device: Any) -> bool:
    return bool(device.process_index == jax.process_index())
