"""Prints the counts and the projected times of a job across nodes."""

from typing import Any

from jax.sharding import AbstractMesh

from jax_ep._src import transport
from jax_ep._src.common import checks, native
from jax_ep._src.common.errors import StateError
from jax_ep._src.runtime import card, topology
from jax_ep._src.tools.bench import routing
from jax_ep._src.tools.doctor import messages, trial
from jax_ep._src.tools.doctor.report import Report
from jax_ep._src.tools.doctor.trial import Job

# docs/projection.md#the-model says where these come from.
COSTS = messages.Costs(post=8, message=0.2, latency=7, bytes_per_us=45e3)
_USUAL_EXPERTS = 256
# The choices of all ranks are held in memory, three times over.
_MAX_CHOICES = 2**25


def check_experts(job: Job) -> None:
    if job.experts is not None:
        checks.integer("--experts", job.experts, job.top_k, native.limits().MAX_EXPERTS)


def _channels(job: Job, device: Any, sms: int) -> int:
    places = [topology.Place(str(node), str(rank), sms) for rank, node in enumerate(job.nodes)]
    queues = transport.queue_pairs_in_force(None)
    return topology.count_channels("cuda", trial.settings_of(job, device), places, queues)


def _record(job: Job, experts: int, channels: int) -> messages.Record:
    """Raises ValueError for a job that cannot be projected."""
    if job.ranks % (job.ranks_per_node or 1):
        raise ValueError("the model needs nodes of one size")
    if experts % job.ranks:
        raise ValueError("the model needs --experts to be a multiple of the ranks")
    if (choices := job.ranks * job.max_tokens * job.top_k) > _MAX_CHOICES:
        raise ValueError(f"ranks x max_tokens x top_k is {choices:,}, over {_MAX_CHOICES:,}")
    shape = routing.Shape("the job", job.hidden, experts, job.top_k)
    ids = routing.choose("uniform", shape, (job.ranks, job.max_tokens), experts // job.ranks)
    return messages.record(
        ids, job.nodes, rank=0, channels=channels, experts=experts, hidden=job.hidden
    )


def _column(trace: messages.Trace) -> dict[str, float]:
    counts = messages.count(trace)
    return {
        "messages a rank": counts.messages,
        "of them with no token": counts.empty,
        "mean bytes": counts.bytes / counts.messages,
        "posts in a row": counts.posts_in_a_row,
        "latencies in a row": counts.latencies_in_a_row,
        "projected us": messages.replay(trace, COSTS),
        "if a post costs double": messages.replay(trace, COSTS._replace(post=2 * COSTS.post)),
    }


def show(report: Report, backend: str, device: Any, job: Job) -> None:
    """For GPUs like this device, or for the default card if it is no such GPU."""
    gpu = card.of_mesh(AbstractMesh((), ()))
    if backend == "cuda":
        gpu = gpu._replace(name=device.device_kind, sms=topology.locate(backend, device).sms)
    experts = job.experts or _USUAL_EXPERTS + -_USUAL_EXPERTS % job.ranks
    try:
        channels, traces = _record(job, experts, _channels(job, device, gpu.sms))
    except StateError as error:
        return report.problem("projection", str(error))
    except ValueError as error:
        return report.fact("projection", f"none: {error}")
    report.fact("for", f"{gpu.name} on {channels} SMs, uniform routing over {experts} experts")
    report.fact(
        "costs",
        f"{COSTS.post} us a post, {COSTS.message} us a message, {COSTS.latency} us of latency, "
        f"{COSTS.bytes_per_us / 1e3:g} GB/s; none for the work inside a node",
    )
    columns = [_column(trace) for trace in traces.values()]
    report.fact("", "".join(f"{name:>14}" for name in traces))
    for name in columns[0]:
        report.fact(name, "".join(f"{column[name]:>14,.0f}" for column in columns))
