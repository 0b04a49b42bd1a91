"""What `jax-ep doctor` says of NVSHMEM."""

import os
from collections.abc import Iterator
from types import ModuleType

from jax_ep._src.transport.nvshmem import causes, environment, library, memory, trial

PACKAGES = r"nvidia-nvshmem-cu\d+|cuda-pathfinder"
_START_SECONDS = 60


def diagnose(device: int | None) -> Iterator[tuple[str, str]]:
    """Yields names and values. It raises what `init` would, if a job could not cross nodes.

    `device` is the ordinal of a GPU to start NVSHMEM on, if there is one.
    """
    given = environment.in_force()
    yield from given.items()
    module = library.load(gpus=1)
    version = library.version_of(module)
    yield "NVSHMEM", f"{version}; each GPU needs a process of its own"
    if device is not None:
        module.describe(device)
        before = dict(os.environ)
        try:
            environment.fill(library.host_library(), version, None, 0, spans_machines=True)
            for name, value in environment.in_force().items():
                if value != given.get(name):
                    yield name, f"{value} (from jax-ep, NCCL's settings or nvshmem.conf)"
            yield from _start_alone(module, device)
        finally:
            environment.restore(before)


def _start_alone(module: ModuleType, device: int) -> Iterator[tuple[str, str]]:
    needed = memory.Heap.of(module, device).bytes_to_start(processes=1)
    attempt = trial.Trial(module, library.host_library(), device, 0, needed, _START_SECONDS).alone()
    yield "meets its peers at", str(attempt.facts["address"])
    (direct, proxy), said = trial.transports(attempt), causes.quote(attempt.errors)
    if direct:
        yield "transport", direct
    elif proxy:
        yield (
            "transport",
            f"{proxy}, through a CPU proxy thread; IBGDA is off or did not start{said}",
        )
    else:
        yield "transport", f"none: only NVLink or PCIe can join GPUs, as no NIC started{said}"
