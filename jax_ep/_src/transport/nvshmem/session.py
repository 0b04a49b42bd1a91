"""Starts NVSHMEM, once a process. It then stays up, also across `finalize`.

Its processing elements are the job's processes. So every process takes part in its start and in its
allocations, also one that has no device in the mesh.
"""

import concurrent.futures
import dataclasses
import os
import time
import uuid
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax

from jax_ep._src.common.errors import StateError, warn
from jax_ep._src.coordination import rendezvous, store
from jax_ep._src.coordination.alarm import Alarm
from jax_ep._src.coordination.rendezvous import StepError
from jax_ep._src.transport.nvshmem import environment, library, memory, trial

# `timeout` is chosen for the calls of a running job, and connecting a large one takes far longer.
LEAST_PATIENCE = 300.0

# NVSHMEM assumes that these are equal on all processes.
_SHARED_SETTINGS = (
    "NVSHMEM_CUMEM_GRANULARITY",
    "NVSHMEM_MAX_TEAMS",
    "NVSHMEM_SYMMETRIC_SIZE",
    environment.QUEUE_PAIRS,
)


@dataclasses.dataclass
class Session:
    """The `Transport` through NVSHMEM."""

    module: ModuleType
    device: int
    queue_pairs: int
    heap: memory.Heap
    name: str = ""
    # For each process, the processes whose heaps it has mapped.
    mapped: Sequence[set[int]] = ()
    # Whether a trial comes before the heap grows, and the bytes that the last one has covered.
    has_trials: bool = False
    tried_bytes: int = 0
    alarm_name: str = ""

    def maps(self, process: int, other: int) -> bool:
        return other in self.mapped[process]

    def allocate(self, size: int, timeout: float) -> int:
        patience, needed = _patience(timeout), self.heap.bytes_to_allocate(size)
        rendezvous.on_every_process(
            lambda: memory.require_room(needed, self.module.free_bytes(self.device)), patience
        )
        if needed and self.has_trials and size > self.tried_bytes:
            self.try_first(trial.Trial.alone, size, 1, patience)
        self.tried_bytes = 0
        return self.take(size, patience)

    def take(self, size: int, patience: float) -> int:
        """Allocates with no check of the free memory."""

        def allocate() -> int:
            address = int(self.module.heap_allocate(self.device, size))
            if not address and self.heap.can_grow:
                raise StateError("it got no memory, and has dropped its heap")
            return address

        address = self.collective(f"adding {size} bytes to its heap", allocate, patience)
        rendezvous.on_every_process(lambda: self.heap.add(address, size), patience)
        return int(address)

    def free(self, address: int, timeout: float) -> None:
        step = "freeing a buffer"
        self.collective(
            step, lambda: self.module.heap_free(self.device, address), _patience(timeout)
        )
        del self.heap.blocks[address]

    def try_first(
        self, what: Callable[[trial.Trial], Any], size: int, processes: int, patience: float
    ) -> Any:
        """Runs a trial with a heap of `size` bytes, or warns that none can run."""
        needed = self.heap.bytes_to_start(processes) + self.heap.bytes_to_allocate(size)
        path = library.host_library()
        try:
            return what(trial.Trial(self.module, path, self.device, size, needed, patience))
        except trial.Unable as error:
            warn(
                f"jax-ep cannot try NVSHMEM in a child process first, because {error}. So a NIC "
                "that fails now may end the process, or keep the others waiting"
            )
            return None

    def collective(self, step: str, call: Callable[[], Any], patience: float) -> Any:
        """Makes one of NVSHMEM's collective calls, which have no deadline of their own."""
        global _failure
        outcome, alarm = store.in_thread(call), Alarm(self.alarm_name)
        deadline = time.monotonic() + patience

        def is_over(seconds: float) -> bool:
            concurrent.futures.wait([outcome], min(seconds, deadline - time.monotonic()))
            return outcome.done() or time.monotonic() >= deadline

        def wait() -> None:
            if not alarm.wait(is_over) or (outcome.done() and not outcome.exception()):
                return
            alarm.ring()
            why = outcome.exception() if outcome.done() else f"it took more than {patience:g} s"
            raise StateError(
                f"NVSHMEM failed while {step}: {why}. It cannot start again in this process, so "
                f"restart the job. Its output there says more, above all with {environment.VERBOSE}"
                + ". To go without IBGDA, set NVSHMEM_IB_ENABLE_IBGDA=0"
                * (environment.gpu_transport() == "ibgda")
            )

        try:
            rendezvous.on_every_process(wait, patience)
        except StateError as error:
            _failure = error
            raise
        return outcome.result()


_session: Session | None = None
# NVSHMEM is of no more use once one of its collective calls has failed.
_failure: StateError | None = None


def _patience(timeout: float) -> float:
    return max(timeout, LEAST_PATIENCE)


def start(
    queue_pairs: int | None, heap_bytes: int, spans_machines: bool, timeout: float
) -> Session:
    """Starts NVSHMEM on every process together. If it is running, the arguments have no effect."""
    global _session
    if _failure is not None:
        raise _failure
    if _session is None:
        patience, lack, variables_before = _patience(timeout), None, dict(os.environ)
        try:
            session = _prepare(queue_pairs, heap_bytes, spans_machines, patience)
            if trial.is_needed(spans_machines, patience):
                session.has_trials, session.tried_bytes = True, heap_bytes
                choose, processes = trial.Trial.choose_transport, jax.process_count()
                lack = session.try_first(choose, heap_bytes, processes, patience)
        except StateError:
            # A later `init` would otherwise take our settings for the user's.
            environment.restore(variables_before)
            raise
        _join(session, patience)
        _session = session
        _warn_of_the_proxy(session, lack)
    return _session


def _prepare(
    queue_pairs: int | None, heap_bytes: int, spans_machines: bool, patience: float
) -> Session:
    """Makes the checks that need no call to NVSHMEM."""
    device, sessions = jax.local_devices()[0].local_hardware_id, []

    def load() -> dict[str, Any]:
        module = library.load()
        module.describe(device)
        version = library.version_of(module)
        environment.fill(library.host_library(), version, queue_pairs, heap_bytes, spans_machines)
        heap = memory.Heap.of(module, device)
        memory.require_room(heap.bytes_to_start(jax.process_count()), module.free_bytes(device))
        sessions.append(
            Session(module, device, environment.queue_pairs_in_force(queue_pairs), heap)
        )
        facts = {"NVSHMEM": version, "its transport": environment.proxy_transport()}
        return facts | {"VMM": heap.can_grow} | {v: os.environ.get(v) for v in _SHARED_SETTINGS}

    if found := rendezvous.differences(rendezvous.on_every_process(load, patience)):
        raise StepError(f"{found}; NVSHMEM needs the same on every process")
    return sessions[0]


def _join(session: Session, patience: float) -> None:
    global _failure
    module, me, processes = session.module, jax.process_index(), jax.process_count()
    unique_id, session.alarm_name = rendezvous.on_every_process(
        lambda: me or (module.heap_unique_id().hex(), uuid.uuid4().hex), patience
    )[0]
    arguments = (session.device, bytes.fromhex(unique_id), me, processes)
    session.collective("starting", lambda: module.heap_start(*arguments), patience)

    word = session.take(8, patience)
    mapped = [process for process in range(processes) if module.heap_peer(word, process)]
    session.free(word, patience)
    found = rendezvous.on_every_process(
        lambda: (mapped, module.is_gpu_initiated(session.device)), patience
    )
    session.mapped = [set(theirs) for theirs, _ in found]
    if all(len(theirs) == processes for theirs in session.mapped):
        session.name = "p2p"  # NVSHMEM turns every put into stores.
    elif differences := rendezvous.differences([{"IBGDA": is_direct} for _, is_direct in found]):
        _failure = StepError(f"{differences}; restart the job with NVSHMEM_IB_ENABLE_IBGDA=0")
        raise _failure
    else:
        direct = environment.gpu_transport() if found[0][1] else None
        session.name = direct or environment.proxy_transport()


def _warn_of_the_proxy(session: Session, lack: str | None) -> None:
    """`lack` says why the trial gave up the GPU's transport, if it did."""
    if session.name in ("p2p", environment.gpu_transport()):
        return
    if lack or environment.gpu_transport():
        warn(
            f"NVSHMEM's slower CPU proxy ({session.name}) carries the messages of all processes, "
            f"because IBGDA cannot be used: {lack or 'it did not start'}. IBGDA needs NVIDIA's "
            "NICs with their mlx5 libraries, and nvidia_peermem or DMA-BUF. To accept the proxy, "
            "set NVSHMEM_IB_ENABLE_IBGDA=0"
        )
    if len(os.sched_getaffinity(0)) < 2:
        warn(
            "this process has one CPU core, and NVSHMEM's proxy thread spins on it; give each "
            "process several, as with Slurm's --cpus-per-task=8"
        )
