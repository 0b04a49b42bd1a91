"""Prints what a rank of a job across nodes sends, and how long that keeps its NIC busy."""

from typing import Any

from jax.sharding import AbstractMesh

from jax_ep._src import transport
from jax_ep._src.common import checks, native
from jax_ep._src.runtime import card, topology
from jax_ep._src.tools.doctor import trial
from jax_ep._src.tools.doctor.report import Report
from jax_ep._src.tools.doctor.trial import Job

# This is 90% of 400 Gb/s.
_BYTES_PER_US = 45e3
_USUAL_EXPERTS = 256


def check_experts(job: Job) -> None:
    if job.experts is not None:
        checks.integer("--experts", job.experts, job.top_k, native.limits().MAX_EXPERTS)


def show(report: Report, backend: str, device: Any, job: Job) -> None:
    """For GPUs like this device, or for the default card if it is no such GPU."""
    gpu = card.of_mesh(AbstractMesh((), ()))
    if backend == "cuda":
        gpu = gpu._replace(name=device.device_kind, sms=topology.locate(backend, device).sms)
    experts = job.experts or _USUAL_EXPERTS + -_USUAL_EXPERTS % job.ranks
    settings = trial.settings_of(job, device)
    places = [topology.Place(str(node), str(rank), gpu.sms) for rank, node in enumerate(job.nodes)]
    most = topology.count_channels("cuda", settings, places, transport.queue_pairs_in_force(None))
    layout = topology.layout(native.limits(), settings, [job.nodes], most)
    calls = layout.count_traffic(experts, job.hidden)
    report.fact(
        "for", f"{gpu.name} on {layout.channels} SMs, uniform routing over {experts} experts"
    )
    rows = {
        "messages a rank": [call.messages for call in calls],
        "mean bytes": [call.bytes / call.messages for call in calls],
        f"us at {_BYTES_PER_US / 1e3:g} GB/s": [call.bytes / _BYTES_PER_US for call in calls],
    }
    report.fact("", "".join(f"{call.call:>14}" for call in calls))
    for name, values in rows.items():
        report.fact(name, "".join(f"{value:>14,.0f}" for value in values))
