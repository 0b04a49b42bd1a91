"""Finds in a profile how much of our kernels' time a matmul ran beside them."""

import pathlib
import re
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jax_ep._src.bench.peers import from_all

_OURS = re.compile("jax_ep_(dispatch|combine)")
# What cuBLAS and XLA call theirs.
_MATMUL = re.compile("gemm|nvjet|xmma|cutlass", re.IGNORECASE)

# A kernel's start and end.
Span = tuple[float, float]


def nanoseconds(planes: Iterable[Any]) -> tuple[float, float]:
    """Of our kernels: those during which their own device ran a matmul, and all."""
    shared = total = 0.0
    for plane in (plane for plane in planes if plane.name.startswith("/device:GPU")):
        # The other lines repeat the kernels under the names of their operations.
        streams = (line for line in plane.lines if line.name.startswith("Stream"))
        ours: list[Span] = []
        matmuls: list[Span] = []
        for event in (event for line in streams for event in line.events):
            if _OURS.search(event.name) or _MATMUL.search(event.name):
                spans = ours if _OURS.search(event.name) else matmuls
                spans.append((event.start_ns, event.start_ns + event.duration_ns))
        for start, end in ours:
            total += end - start
            for begin, finish in sorted(matmuls):
                shared += max(0, min(end, finish) - max(start, begin))
                start = max(start, finish)
    return shared, total


def share_beside_matmul(call: Callable[[], Any]) -> float | None:
    """Over all ranks. None if the profiler saw none of our kernels on a GPU."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            from_all()
            jax.block_until_ready([call() for _ in range(10)])
        files = pathlib.Path(folder).rglob("*.xplane.pb")
        profiles = [jax.profiler.ProfileData.from_file(str(file)) for file in files]
        mine = nanoseconds(plane for data in profiles for plane in data.planes)
    shared, total = map(sum, zip(*from_all(mine), strict=True))
    return shared / total if total else None
