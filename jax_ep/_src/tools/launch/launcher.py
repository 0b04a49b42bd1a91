"""Starts the ranks, watches them, and leaves nothing running."""

import contextlib
import dataclasses
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from jax_ep._src import transport
from jax_ep._src.common.errors import ArgumentError, StateError
from jax_ep._src.tools.launch import gpus
from jax_ep._src.tools.launch.process import Failure, RankProcess

_DEFAULT_RANKS = 8
_POLL_SECONDS = 0.005
_STOP_SECONDS = 10
# A script may end with `os._exit(0)` on all ranks. After the first, the others get this long.
_FOLLOW_SECONDS = 3


@dataclasses.dataclass(frozen=True)
class Program:
    script: str
    is_module: bool
    arguments: Sequence[str]

    def __post_init__(self) -> None:
        if not self.is_module and not os.path.isfile(self.script):
            raise ArgumentError(f"there is no script {self.script!r}")


@dataclasses.dataclass(frozen=True)
class Machines:
    """A job on several machines, each with a launcher that starts the same number of ranks."""

    count: int
    index: int  # This machine's.
    coordinator: str  # HOST:PORT, at which the others reach machine 0.


def _say(text: str) -> None:
    print(f"jax-ep: {text}", file=sys.stderr, flush=True)


def _usable_gpus(platform: str) -> int:
    found = 0 if platform == "cpu" else gpus.count()
    if platform == "gpu" and not found:
        raise StateError(
            "--platform gpu needs an NVIDIA GPU, and there is none; pass --platform cpu"
        )
    if found and not gpus.jax_has_cuda():
        lack = "JAX has no CUDA plugin; install jax[cuda12] or jax[cuda13] to use the GPU"
        if platform == "gpu":
            raise StateError(lack)
        _say(f"running on the CPU, because {lack}")
        return 0
    return found


def _environment(job: dict[str, Any], mps: gpus.Mps | None) -> dict[str, str]:
    rank, on_gpu = job["rank"], job["gpu"] is not None
    environment = dict(os.environ, JAX_PLATFORMS="cuda,cpu" if on_gpu else "cpu")
    if environment.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:
        # gRPC would send even the connection to the coordinator through the proxy.
        environment.setdefault("no_grpc_proxy", job["coordinator"].rpartition(":")[0])
    if on_gpu and not job["spans_machines"]:
        # The job is on one machine, so neither NCCL nor our transport needs its network.
        environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
        environment = transport.ON_ONE_MACHINE | environment
    if mps is not None:
        environment |= mps.variables
        # The daemon has applied the user's list of GPUs, so its clients must not apply it again.
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        environment.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        environment["NCCL_HOSTID"] = f"jax-ep-rank-{rank}"
        environment.setdefault("NCCL_IB_DISABLE", "1")
        # This holds NCCL to one block a rank, so its waiting kernels cannot take the SMs we need.
        environment.setdefault("NCCL_MAX_NCHANNELS", "1")
        environment = transport.ON_A_SHARED_GPU | environment
    return environment


def _free_address() -> str:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def _recording_signals() -> Iterator[list[int]]:
    """Yields a list that collects signals. An exception could cut the clean-up short."""
    recorded: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = [
        signal.signal(number, lambda number, _: recorded.append(number)) for number in numbers
    ]
    try:
        yield recorded
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


def _watch(processes: Sequence[RankProcess], signals: list[int]) -> Failure | None:
    """Returns at the first failure, at a signal, or when all have ended."""
    vanished, deadline = None, math.inf
    while not signals:
        running = any(process.is_running() for process in processes)
        failure = next(filter(None, (process.failure() for process in processes)), None)
        if vanished is None and (
            vanished := next((p for p in processes if p.has_vanished()), None)
        ):
            deadline = time.monotonic() + _FOLLOW_SECONDS
        # We blame the rank that vanished, as later failures follow from it: JAX aborts the others.
        if vanished and (failure or (running and time.monotonic() > deadline)):
            reason = "it exited with status 0 but did not leave the job, as os._exit(0) does"
            return Failure(vanished.rank, 1, reason)
        if failure or not running:
            return failure
        time.sleep(_POLL_SECONDS)
    return None


def _end(processes: Sequence[RankProcess], mps: gpus.Mps | None) -> None:
    for process in processes:
        process.ask_to_stop()
    deadline = time.monotonic() + _STOP_SECONDS
    while time.monotonic() < deadline and not all(p.has_stopped() for p in processes):
        time.sleep(_POLL_SECONDS)
    # Kernels that are not ours, such as NCCL's, may still be waiting.
    if mps is not None and (running := {p.process.pid for p in processes if p.is_running()}):
        mps.detach(running)
    # Process 0 goes last, or the others would report that they lost their coordinator.
    for process in reversed(processes):
        process.kill()
    for process in processes:
        process.reap()


def launch(
    program: Program, ranks: int | None, platform: str, machines: Machines | None = None
) -> int:
    """Runs this machine's `ranks`, and returns the exit status of the first that failed, or 0."""
    gpu_count = _usable_gpus(platform)
    spans_machines = machines is not None and machines.count > 1
    ranks = ranks or (max(gpu_count, 1) if gpu_count > 1 or spans_machines else _DEFAULT_RANKS)
    machines = machines or Machines(1, 0, _free_address())
    job = dataclasses.asdict(program) | {
        "coordinator": machines.coordinator,
        "ranks": ranks * machines.count,
        "spans_machines": spans_machines,
    }

    with _recording_signals() as signals, contextlib.ExitStack() as cleanup:
        mps = cleanup.enter_context(gpus.private_mps()) if 0 < gpu_count < ranks else None
        processes: list[RankProcess] = []
        cleanup.callback(_end, processes, mps)
        for local in range(ranks):
            gpu = local * min(gpu_count, ranks) // ranks if gpu_count else None
            own = job | {"rank": machines.index * ranks + local, "gpu": gpu}
            processes.append(RankProcess(own, _environment(own, mps)))
        failure = _watch(processes, signals)

    if failure is not None:
        _say(f"rank {failure.rank} failed first: {failure.reason}")
        return failure.status
    if signals:
        _say(f"stopped the ranks on {signal.Signals(signals[0]).name}")
        return 128 + signals[0]
    return 0
