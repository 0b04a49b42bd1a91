"""Tells from NVSHMEM's output why it failed, and what to do."""

import re
from collections.abc import Sequence

from jax_ep._src.transport.nvshmem import environment, nics

INTERFACE = (
    "Set NCCL_SOCKET_IFNAME or NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME to an interface by which all the "
    "machines reach each other, and for IPv6 NCCL_SOCKET_FAMILY=AF_INET6"
)
NO_NIC = (
    "Run jax-ep doctor there: the process needs an active RDMA port, libibverbs, and "
    f"nvidia_peermem or DMA-BUF. {nics.WITHIN_A_RACK}"
)
FABRIC = (
    "Check that NCCL_IB_HCA or NVSHMEM_HCA_LIST names only NICs of one fabric, and on RoCE check "
    f"NCCL_IB_GID_INDEX; {environment.VERBOSE} shows which NICs are taken"
)

# Later errors only follow from these.
_FIRST_ERRORS = 3
# When one process fails or falls out of step, the others' exchanges with it fail like this.
_FROM_A_PEER = r"socket|allgather|barrier failed|connection (closed|reset)|truncated|status: -[36] "

# The first pattern that those errors have gives the cure.
_CURES = {
    r"same number of PEs": "Start the same number of processes on every machine",
    r"GDRCopy support not|CPU mapping support is unavailable": (
        "Install GDRCopy, with /dev/gdrdrv. NVSHMEM 3.9.1 can do without it from driver R610 on"
    ),
    r"out of memory|cuMemCreate failed|not enough space": (
        "Lower XLA_PYTHON_CLIENT_MEM_FRACTION or init's max_tokens, and check "
        "NVSHMEM_MAX_MEMORY_PER_GPU if you have set it"
    ),
    r"regist\w* .*fail|mem_?handle": (
        "The NIC must be able to register the GPU's memory: load nvidia_peermem or use a driver "
        "with DMA-BUF, and lift the limit on locked memory (ulimit -l, or a container's IPC_LOCK). "
        "With libfabric, try NVSHMEM_DISABLE_CUDA_VMM=1"
    ),
    r"is not accessible|no active IB|any transports": NO_NIC,
    r"interface found|bootstrap\w* failed": INTERFACE,
}


def errors_in(output: str) -> list[str]:
    """NVSHMEM's errors in order, without their places in its source, and then its warnings."""
    lines = [re.sub(r"\S*\.(cpp|cu|h)\S*:\d+:?", "", line) for line in output.splitlines()]
    pattern = r"error|fail|unable|cannot|not |no |neither|status|requires|truncated"
    found = [" ".join(line.split()) for line in lines if re.search(pattern, line, re.I)]
    return sorted((line for line in found if " INFO " not in line), key=lambda line: "WARN" in line)


def cure(errors: Sequence[str]) -> str:
    first = "\n".join(errors[:_FIRST_ERRORS])
    found = (text for pattern, text in _CURES.items() if re.search(pattern, first, re.I))
    return next(found, FABRIC)


def quote(errors: Sequence[str]) -> str:
    return f', saying "{"; ".join(errors[:_FIRST_ERRORS])[:500]}"' if errors else ""


def is_from_a_peer(error: str) -> bool:
    return bool(re.search(_FROM_A_PEER, error, re.I))
