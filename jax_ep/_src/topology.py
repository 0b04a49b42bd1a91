"""What the machines allow: whether a native backend can serve a mesh, and on how many channels."""

import collections
import dataclasses
import os
import pathlib
import re
import socket
from typing import Any

import jax
import numpy as np

from jax_ep._src import native
from jax_ep._src.errors import StateError
from jax_ep._src.settings import Settings

# Left to XLA's kernels and NCCL's, which may have to run while ours wait for a peer.
_SPARE_SMS = 4


@dataclasses.dataclass(frozen=True)
class Place:
    """Where one device of the mesh is."""

    machine: str
    gpu: str
    sms: int


def native_backend(device: Any) -> str | None:
    """The FFI backend for this kind of device, if there is one."""
    if device.platform == "cpu":
        return "host"
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return "cuda" if is_cuda else None


def ordinal(device: Any) -> int:
    """The number by which XLA tells a handler which device it runs on."""
    return device.id if device.platform == "cpu" else device.local_hardware_id


def _machine() -> str:
    boot_id = pathlib.Path("/proc/sys/kernel/random/boot_id")
    # Containers on one machine have different host names, and can still share GPU memory.
    return boot_id.read_text().strip() if boot_id.exists() else socket.gethostname()


def locate(backend: str, device: Any) -> Place:
    """Raises RuntimeError if `backend` cannot run on this local device."""
    flags = os.environ.get("XLA_FLAGS", "")
    if backend == "cuda" and re.search(r"command_buffer_scheduling_mode=CONCURRENT", flags, re.I):
        raise StateError(
            "XLA_FLAGS sets xla_gpu_command_buffer_scheduling_mode=CONCURRENT, under which ranks "
            "may run their calls in different orders; remove that flag"
        )
    identity, sms = native.load(backend).describe(ordinal(device))
    return Place(_machine(), identity.hex(), sms)


def border(settings: Settings, groups: np.ndarray, places: list[Place]) -> str | None:
    """Says why a group does not lie in one node, if one does not."""
    lack = "and this version has no path between nodes"
    if settings.ranks_per_node is not None and settings.ranks_per_node < groups.shape[1]:
        return f"ranks_per_node={settings.ranks_per_node} splits a group into several nodes, {lack}"
    for positions in groups:
        if (machines := len({places[position].machine for position in positions})) > 1:
            return f"a group spans {machines} machines, {lack}"
    return None


def count_channels(backend: str, settings: Settings, ranks: int, places: list[Place]) -> int:
    """On `cuda` a channel is a block that takes an SM. The host serves its channels in turn."""
    if backend == "host":
        most = settings.num_sms or 1
    else:
        # Ranks that wait for each other on one GPU must all be resident.
        sharers = collections.Counter(place.gpu for place in places)
        spare = _SPARE_SMS if ranks > 1 else 0
        fit = min((place.sms - spare) // sharers[place.gpu] for place in places)
        # Links, not SMs, bound a rank with peers, and half of a GPU is plenty to fill them.
        half = (min(place.sms for place in places) - spare) // 2
        most = min(fit, settings.num_sms or (half if ranks > 1 else fit))
    return max(1, min(most, native.limits().MAX_CHANNELS))


def is_local(device: Any) -> bool:
    return bool(device.process_index == jax.process_index())
