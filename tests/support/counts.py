"""The calls that the projection counts, both as a job runs them and as they are counted."""

import jax.numpy as jnp

import jax_ep
from jax_ep._src.ops import api, operands
from jax_ep._src.ops.pending import unpack
from jax_ep._src.runtime import registry, status
from jax_ep._src.tools.doctor import messages
from tests.support.job import AXIS

EXPERTS = 256


def run_calls(job, ids, hidden):
    capacity = messages.capacity(*ids.shape[1:])
    options = {"num_experts": EXPERTS, "capacity": capacity}

    def as_in_moe(x, ids, weights):
        """`moe` itself would choose another capacity."""
        group = registry.current_group("the test", AXIS)
        ids, spec = operands.ids_and_spec(ids, group, EXPERTS, capacity, 1, None)
        rows, plan = api.send_with_ids(x, ids, group, spec, None, None, later_weights=weights)
        return unpack(api.begin_combine(rows, plan, weights, True, None, None, False, True))

    def calls(ids):
        x = jnp.zeros_like(ids, jnp.bfloat16, shape=(len(ids), hidden))
        weights = ids.astype(jnp.float32)
        rows, plan = jax_ep.plan_and_dispatch(x, ids, axis_name=AXIS, **options)
        fp8, _ = jax_ep.plan_and_dispatch(x, ids, axis_name=AXIS, quantize=jax_ep.Fp8(), **options)
        y = jax_ep.combine(rows, plan, weights)
        return fp8.scales[0], y[0], as_in_moe(y, ids, weights)[0]

    job.run(calls, ids)


def counted_puts(ids, hidden, rank, channels):
    """The channel and the bytes of each put that one rank of the running job should make."""
    sizes = {"channels": channels, "experts": EXPERTS, "hidden": hidden}
    traces = messages.record(ids, status.nodes_of_ranks(), rank=rank, **sizes).traces.values()
    return [(channel, size) for trace in traces for channel, (size, _) in messages.sent(trace)]
