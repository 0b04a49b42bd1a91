"""The calls whose messages `jax-ep doctor` counts, as a job runs them and as they are counted."""

import jax.numpy as jnp

import jax_ep
from jax_ep._src.common import native
from jax_ep._src.runtime import registry, status
from tests.support.job import AXIS

EXPERTS = 256


def run_calls(job, ids, hidden):
    """`moe` makes a dispatch and a combine, first in bfloat16 and then in FP8."""

    def calls(ids):
        x = jnp.zeros_like(ids, jnp.bfloat16, shape=(len(ids), hidden))
        params = jnp.zeros_like(x, shape=(EXPERTS // job.size, 1))
        for wire in (None, jax_ep.Fp8()):
            options = {"axis_name": AXIS, "capacity_factor": job.size, "wire": wire}
            x = jax_ep.moe(lambda _, rows, plan: rows, params, x, ids, 1.0 * ids, **options)
        return x[0]

    job.run(calls, ids)


def counted(tokens, top_k, hidden):
    """The messages and the mean bytes that a rank of the running job should send in those calls."""
    sizes = (registry.connections[0].channels, tokens, top_k, 2 * hidden, False)
    layout = native.limits().Layout([status.nodes_of_ranks()], *sizes)
    calls = layout.count_traffic(EXPERTS, hidden)
    return sum(call.messages for call in calls), sum(call.bytes for call in calls)
