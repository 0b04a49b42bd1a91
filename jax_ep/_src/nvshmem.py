"""NVSHMEM, which carries tokens between nodes. It starts once a process and then stays up.

Its processing elements are the job's processes, so every process takes part in its start and in its
allocations, also one with no device in the mesh.
"""

import ctypes
import dataclasses
import os
from types import ModuleType
from typing import Any

import jax

from jax_ep._src import native, rendezvous
from jax_ep._src.errors import StateError

_QUEUE_PAIRS = "NVSHMEM_IBGDA_NUM_RC_PER_PE"
_DEFAULT_QUEUE_PAIRS = 2
_UNIQUE_ID_BYTES = 128

# The user's own values win over these.
_DEFAULTS = {
    # The GPU drives the NIC itself, where the driver allows it.
    "NVSHMEM_IB_ENABLE_IBGDA": "1",
    # A block is a channel, so the channels take the queue pairs in turn.
    "NVSHMEM_IBGDA_RC_MAP_BY": "cta",
    # These serve collectives that we never call, and take memory.
    "NVSHMEM_DISABLE_NCCL": "1",
    "NVSHMEM_DISABLE_NVLS": "1",
}


@dataclasses.dataclass(frozen=True)
class Session:
    """A running NVSHMEM."""

    module: ModuleType
    device: int
    queue_pairs: int
    # For each process, those whose memory it has mapped.
    reach: list[set[int]]

    def allocate(self, size: int) -> int:
        return int(self.module.heap_allocate(self.device, size))

    def free(self, address: int) -> None:
        self.module.heap_free(self.device, address)


_session: Session | None = None
# NVSHMEM cannot try again after a start that failed.
_failure: StateError | None = None


def queue_pairs_in_force(wanted: int | None) -> int:
    """What NVSHMEM would take if it started now. The user's 0 means one shared queue."""
    given = os.environ.get(_QUEUE_PAIRS, "")
    return max(1, int(given)) if given.isdecimal() else wanted or _DEFAULT_QUEUE_PAIRS


def fill_environment(queue_pairs: int | None) -> None:
    for name, value in (_DEFAULTS | {_QUEUE_PAIRS: str(queue_pairs_in_force(queue_pairs))}).items():
        os.environ.setdefault(name, value)


def _load() -> tuple[Any, ModuleType]:
    """nvshmem4py's bindings, and our kernels. Its `core` package would import PyTorch."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    if {"--xla_gpu_experimental_enable_nvshmem" + end for end in ("", "=true", "=1")} & set(flags):
        raise StateError(
            "XLA_FLAGS gives NVSHMEM to XLA; remove xla_gpu_experimental_enable_nvshmem"
        )
    if (count := jax.local_device_count()) != 1:
        raise StateError(f"NVSHMEM needs one process for each GPU, and this one has {count} GPUs")
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib
        from nvshmem import bindings
    except ImportError as error:
        raise StateError(
            f"nvshmem4py is missing ({error}); pip install nvshmem4py-cu12 or nvshmem4py-cu13"
        ) from error
    load_nvidia_dynamic_lib("nvshmem_host")
    return bindings, native.load("nvshmem")


def _start(queue_pairs: int | None, timeout: float) -> Session:
    global _failure
    device = jax.local_devices()[0].local_hardware_id

    def check_ready() -> None:
        _load()[1].describe(device)

    def make_id() -> str:
        unique = bindings.uniqueid()
        if jax.process_index() == 0:
            bindings.get_uniqueid(unique.ptr)
        return ctypes.string_at(unique.ptr, _UNIQUE_ID_BYTES).hex()

    def join(unique_id: bytes) -> None:
        unique, attributes = bindings.uniqueid(), bindings.InitAttr()
        ctypes.memmove(unique.ptr, unique_id, _UNIQUE_ID_BYTES)
        me, processes = jax.process_index(), jax.process_count()
        bindings.set_attr_uniqueid_args(me, processes, unique.ptr, attributes.ptr)
        bindings.hostlib_init_attr(bindings.Flags.INIT_WITH_UNIQUEID, attributes.ptr)
        module.attach(device)

    def find_reach() -> list[int]:
        word = module.heap_allocate(device, 8)
        mapped = [p for p in range(jax.process_count()) if module.heap_peer(word, p)]
        module.heap_free(device, word)
        return mapped

    # NVSHMEM's collective calls have no deadline, so each follows a round that has one.
    rendezvous.on_every_process(check_ready, timeout)
    bindings, module = _load()
    fill_environment(queue_pairs)
    try:
        unique_id = bytes.fromhex(rendezvous.on_every_process(make_id, timeout)[0])
        rendezvous.on_every_process(lambda: join(unique_id), timeout)
        reach = rendezvous.on_every_process(find_reach, timeout)
    except StateError as error:
        _failure = error
        raise
    return Session(module, device, queue_pairs_in_force(queue_pairs), [set(r) for r in reach])


def session(queue_pairs: int | None, timeout: float) -> Session:
    """Starts NVSHMEM unless it runs. Every process calls it."""
    global _session
    if _failure is not None:
        raise _failure
    if _session is None:
        _session = _start(queue_pairs, timeout)
    return _session
