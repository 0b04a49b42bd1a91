"""The environment variables that NVSHMEM reads when it starts. The user's values win."""

import os
import pathlib
from collections.abc import Mapping

from jax_ep._src.transport.nvshmem import nics, variables

QUEUE_PAIRS = "NVSHMEM_IBGDA_NUM_RC_PER_PE"
_DEFAULT_QUEUE_PAIRS = 2
_DEFAULT_HEAP_BYTES = 1 << 30

# The transports by which kernels drive the NIC, with their switches. NVSHMEM prefers the first.
GPU_TRANSPORTS = {"ibgda": "NVSHMEM_IB_ENABLE_IBGDA", "gpunetio": "NVSHMEM_GPUNETIO_ENABLE_GDAKI"}

_DEFAULTS = {
    # A block is a channel, so this spreads the channels over the queue pairs.
    "NVSHMEM_IBGDA_RC_MAP_BY": "cta",
    # These two serve collectives that we never call, and would take memory.
    "NVSHMEM_DISABLE_NCCL": "1",
    "NVSHMEM_DISABLE_NVLS": "1",
}

# The launcher sets these: for a job on one machine, which needs no NIC, and for ranks under MPS.
ON_ONE_MACHINE = {
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    "NVSHMEM_IB_ENABLE_IBGDA": "0",
}
ON_A_SHARED_GPU = {"NVSHMEM_IGNORE_CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "1"}

# Our error messages suggest these settings to the user.
NO_PEER_ACCESS = "NVSHMEM_DISABLE_P2P=1"
VERBOSE = "NVSHMEM_DEBUG=INFO"


def fill(
    host_library: pathlib.Path,
    version: str,
    queue_pairs: int | None,
    heap_bytes: int,
    spans_machines: bool,
) -> None:
    """Makes the environment show what NVSHMEM will use. `heap_bytes` is the first allocation."""
    os.environ.update(_from_files(host_library))
    defaults = _DEFAULTS | {
        QUEUE_PAIRS: str(queue_pairs_in_force(queue_pairs)),
        # This matters only without CUDA's virtual memory management, when the heap cannot grow.
        "NVSHMEM_SYMMETRIC_SIZE": str(max(heap_bytes, _DEFAULT_HEAP_BYTES)),
        GPU_TRANSPORTS["ibgda"]: "0" if variables.flag(GPU_TRANSPORTS["gpunetio"]) else "1",
    }
    for name, value in (defaults | nics.defaults(host_library, version, spans_machines)).items():
        os.environ.setdefault(name, value)
    # NVSHMEM allocates for all teams when it starts. It has nine of its own, or many more for NVLS.
    if variables.flag("NVSHMEM_DISABLE_NVLS"):
        os.environ.setdefault("NVSHMEM_MAX_TEAMS", "16")
    # With no NIC, the proxy thread would spin on a core for calls that we never make. The launcher
    # cannot set this, since `jax.distributed` takes its name for a web proxy's, and warns.
    if proxy_transport() == "none" and not gpu_transport():
        os.environ.setdefault("NVSHMEM_DISABLE_LOCAL_ONLY_PROXY", "1")


def _from_files(host_library: pathlib.Path) -> dict[str, str]:
    """Only later versions read nvshmem.conf, and those have its name in their library."""
    found = variables.of_nvshmem_files()
    return found if found and b"nvshmem.conf" in host_library.read_bytes() else {}


def queue_pairs_in_force(wanted: int | None) -> int:
    """Returns the queue pairs that NVSHMEM would start with. To it, 0 means one shared queue."""
    given = os.environ.get(QUEUE_PAIRS, "")
    return max(1, int(given)) if given.isdecimal() else wanted or _DEFAULT_QUEUE_PAIRS


def proxy_transport() -> str:
    return os.environ.get("NVSHMEM_REMOTE_TRANSPORT", "ibrc").lower()


def gpu_transport() -> str | None:
    """The transport by which kernels are meant to drive the NIC, if there is one."""
    return next((name for name, on in GPU_TRANSPORTS.items() if variables.flag(on)), None)


def take_the_proxy(host_library: pathlib.Path) -> None:
    """Switches off the GPU's transports. It is the one case in which the user's value gives way."""
    off = dict.fromkeys(filter(variables.flag, GPU_TRANSPORTS.values()), "0")
    os.environ.update(off)
    if (from_files := _from_files(host_library)).keys() & off:
        # Only a later file overrides a file. This one stays open, so that children can read it.
        file = os.memfd_create("nvshmem.conf")
        os.write(file, "".join(f"{k}={v}\n" for k, v in (from_files | off).items()).encode())
        os.environ["NVSHMEM_CONF_FILE"] = f"/proc/{os.getpid()}/fd/{file}"


def restore(variables_before: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables_before.keys():
        del os.environ[name]
    os.environ.update(variables_before)


def in_force() -> dict[str, str]:
    """The settings of NVSHMEM and of its network."""
    prefixes = ("NVSHMEM_", "NCCL_", "FI_")
    return {k: v for k, v in sorted(variables.of_nccl().items()) if k.startswith(prefixes)}
