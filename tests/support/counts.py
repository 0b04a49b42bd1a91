"""The calls that the projection counts, both as a job runs them and as they are counted."""

import jax.numpy as jnp

import jax_ep
from jax_ep._src.runtime import status
from jax_ep._src.tools.doctor import messages
from tests.support.job import AXIS

EXPERTS = 256


def run_calls(job, ids, hidden):
    options = {"num_experts": EXPERTS, "capacity": messages.capacity(*ids.shape[1:])}

    def calls(ids):
        x = jnp.zeros_like(ids, jnp.bfloat16, shape=(len(ids), hidden))
        rows, plan = jax_ep.plan_and_dispatch(x, ids, axis_name=AXIS, **options)
        fp8, _ = jax_ep.plan_and_dispatch(x, ids, axis_name=AXIS, quantize=jax_ep.Fp8(), **options)
        return fp8.scales[0], jax_ep.combine(rows, plan, ids.astype(jnp.float32))[0]

    job.run(calls, ids)


def counted_puts(ids, hidden, rank, channels):
    """The channel and the bytes of each put that one rank of the running job should make."""
    sizes = {"channels": channels, "experts": EXPERTS, "hidden": hidden}
    traces = messages.record(ids, status.nodes_of_ranks(), rank=rank, **sizes)
    launches = [launch for trace in traces.values() for launch in trace]
    blocks = [block for launch in launches for block in enumerate(launch)]
    return [(channel, event[0]) for channel, events in blocks for event in events if event]
