"""Predicts how much of the GPU's memory NVSHMEM will take.

When the GPU cannot supply that memory, NVSHMEM drops its whole heap and ends the process. So we
check before each call that may need more.
"""

import dataclasses
from types import ModuleType

from jax_ep._src.common.errors import StateError
from jax_ep._src.transport.nvshmem import environment, variables

# NVSHMEM aligns and rounds up each block, which adds at most this many bytes to it.
_PADDING = 1024
# Its kernels and its small tables lie outside the heap. They take about 80 MiB on an H100.
_BESIDE_THE_HEAP = 128 << 20
# A team has this many bytes for barriers and broadcasts, and more that depend on settings.
_TEAM_BYTES = 20 * 27648 * 8
# IBGDA gives each queue pair 1,024 slots in its send queue, its completion queues and its buffer
# for fetched values. Those lie outside the heap.
_QUEUE_PAIR_BYTES = 1024 * (64 + 2 * 64 + 256)


@dataclasses.dataclass
class Heap:
    # With CUDA's virtual memory management (VMM) the heap grows on demand, and never shrinks.
    # Without it, NVSHMEM allocates NVSHMEM_SYMMETRIC_SIZE when it starts.
    can_grow: bool
    blocks: dict[int, int] = dataclasses.field(default_factory=dict)  # Their sizes, by address.
    # The heap is known to cover these addresses, because blocks have lain there.
    _covered: range = range(0)

    @classmethod
    def of(cls, module: ModuleType, device: int) -> "Heap":
        """The heap that NVSHMEM would make on this device."""
        return cls(module.heap_can_grow(device) and not variables.flag("NVSHMEM_DISABLE_CUDA_VMM"))

    def bytes_to_start(self, processes: int) -> int:
        own = _own_blocks(processes)
        if self.can_grow:
            heap = used = 0
            for size in own:
                heap += _in_steps(size) * (used + size > heap)
                used += size
        else:
            heap = _in_steps(sum(own) + variables.size("NVSHMEM_SYMMETRIC_SIZE", 1 << 30))
        queues = environment.queue_pairs_in_force(None) if environment.gpu_transport() else 0
        return heap + _BESIDE_THE_HEAP + processes * queues * _QUEUE_PAIR_BYTES

    def bytes_to_allocate(self, size: int) -> int:
        """Returns how much the heap would grow: by the whole request, unless a free range fits."""
        if not self.can_grow or size + _PADDING <= self._largest_free_range():
            return 0
        return _in_steps(size + _PADDING)

    def add(self, address: int, size: int) -> None:
        """Notes NVSHMEM's answer to a request. An address of 0 is a fixed heap's refusal."""
        if not address:
            needed = sum(self.blocks.values()) + size + _PADDING
            raise StateError(
                f"NVSHMEM's heap has no room for {size} more bytes, and without VMM it cannot "
                f"grow; start the job with NVSHMEM_SYMMETRIC_SIZE={needed} or more, or give the "
                "first init() the largest sizes"
            )
        self.blocks[address] = size = size + _PADDING
        known = self._covered or range(address, address)
        self._covered = range(min(known.start, address), max(known.stop, address + size))

    def _largest_free_range(self) -> int:
        starts = sorted(self.blocks)
        ends = [start + self.blocks[start] for start in starts]
        gaps = zip([self._covered.start, *ends], [*starts, self._covered.stop], strict=True)
        return max(stop - start for start, stop in gaps)


def _own_blocks(processes: int) -> list[int]:
    """What NVSHMEM 3.9.1 puts into its heap as it starts, in order. Earlier versions need less."""
    gather = 4 * variables.size("NVSHMEM_FCOLLECT_LL_THRESHOLD", 2048) + 8
    team = _TEAM_BYTES + variables.size("NVSHMEM_REDUCE_SCRATCH_SIZE", 512 << 10)
    teams = max(variables.size("NVSHMEM_MAX_TEAMS", 256), 9) * (team + processes * gather)
    proxy = variables.size("NVSHMEM_G_BUF_SIZE", 4 << 20)
    # The last stands for several small blocks.
    return [size + _PADDING for size in (proxy, 16 * proxy, teams, 1 << 20)]


def require_room(needed: int, free: int) -> None:
    if needed > free:
        raise StateError(
            f"NVSHMEM needs {needed} bytes more for its heap, and {free} are free beside XLA's "
            "pool; lower XLA_PYTHON_CLIENT_MEM_FRACTION (0.75 by default), or init's max_tokens or "
            "spare_buffers"
        )


def _in_steps(size: int) -> int:
    step = max(variables.size("NVSHMEM_CUMEM_GRANULARITY", 512 << 20), 2 << 20)
    return -(-size // step) * step
