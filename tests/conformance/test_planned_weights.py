"""`moe` sends its weights with the ids of a small plan, so that its combine need not send them.

tests/runtime/test_network.py counts the messages that this saves.
"""

import re

import jax
import numpy as np
import pytest

import jax_ep
from tests.support.job import AXIS, Job

# These are too many for a direct combine, which would not read the planned weights.
TOKENS = 40
LOCAL_EXPERTS = 2


def start(backend):
    """Most choices are for the last rank, so that a small capacity takes several rounds."""
    job = Job(backend, min(8, jax.device_count()), top_k=3, num_sms=3)
    experts = LOCAL_EXPERTS * job.size
    ids = job.ids(TOKENS, 3, experts)
    ids[:, ::2, :2] = experts - 1
    return job, ids, (job.normal(LOCAL_EXPERTS), job.normal(TOKENS, 8), job.normal(TOKENS, 3))


def scale(params, rows, plan):
    return rows * params[plan.row_expert, None]


def dense(ids, params, x, weights):
    return x * (params.ravel()[ids] * weights * (ids >= 0)).sum(-1, keepdims=True)


def run(job, function, *inputs):
    """Returns the results, and for each weighted combine whether it has the plan's weights."""
    inputs = job.put(inputs)
    lowered = job.jit(function).lower(*inputs)
    results = job.get(lowered.compile()(*inputs))
    jax_ep.check()
    calls = re.findall(r"custom_call @\w*combine.*weighted = (?:true|1).*", lowered.as_text())
    return results, [bool(re.search("has_planned_weights = (true|1)", call)) for call in calls]


@pytest.mark.parametrize("chunks", [1, 2])
def test_values_and_gradients_in_several_rounds(native_backend, several_ranks, chunks):
    job, ids, inputs = start(native_backend)

    def layer(ids, params, x, weights):
        options = {"capacity_factor": 0.5, "chunks": chunks, "axis_name": AXIS}
        return jax_ep.moe(scale, params, x, ids, weights, **options)

    def both_ways(layer, ids, *inputs):
        y, pull = jax.vjp(lambda *inputs: layer(ids, *inputs), *inputs)
        return y, pull(y)

    found, are_planned = run(job, lambda *inputs: both_ways(layer, *inputs), ids, *inputs)
    job.assert_close(found, both_ways(dense, ids, *inputs))
    assert len(are_planned) >= chunks and all(are_planned)


def test_a_tangent_of_the_weights_is_not_taken_from_the_plan(native_backend, several_ranks):
    job, ids, inputs = start(native_backend)
    tangents = tuple(job.normal(*array.shape[1:]) for array in inputs)

    def layer(ids, params, x, weights):
        return jax_ep.moe(scale, params, x, ids, weights, capacity_factor=job.size, axis_name=AXIS)

    def derivatives(layer, ids, inputs, tangents):
        y, dy = jax.jvp(lambda *inputs: layer(ids, *inputs), inputs, tangents)
        return y, dy, jax.vjp(lambda *inputs: layer(ids, *inputs), *inputs)[1](y)

    found, are_planned = run(job, lambda *all: derivatives(layer, *all), ids, inputs, tangents)
    job.assert_close(found, derivatives(dense, ids, inputs, tangents))
    assert are_planned[0] and not all(are_planned)


def test_a_combine_inside_expert_fn_takes_its_own_weights(native_backend, several_ranks):
    job, ids, (params, x, weights) = start(native_backend)
    others = job.normal(TOKENS, 3)

    def layer(ids, params, x, weights, others):
        def expert_fn(params, rows, plan):
            sums = jax_ep.combine(rows, plan, others) + jax_ep.combine(rows, plan)
            return scale(params, jax_ep.dispatch(sums, plan), plan)

        options = {"capacity_factor": job.size, "axis_name": AXIS}
        return jax_ep.moe(expert_fn, params, x, ids, weights, **options)

    found, are_planned = run(job, layer, ids, params, x, weights, others)
    sums = dense(ids, np.ones_like(params), x, others + 1)
    job.assert_close(found, dense(ids, params, sums, weights))
    assert are_planned == [False, True]


def test_a_vmap_over_the_weights_alone_runs_the_experts_once(native_backend, several_ranks):
    job, ids, (params, x, _) = start(native_backend)
    batch = job.normal(2, TOKENS, 3)

    def unbatched(params, rows, plan):
        @jax.custom_batching.custom_vmap
        def same(rows, sizes):
            return rows

        same.def_vmap(lambda *_: pytest.fail("the experts' arguments were batched"))
        return scale(params, same(rows, plan.group_sizes), plan)

    def layers(ids, params, x, batch):
        options = {"capacity_factor": job.size, "axis_name": AXIS}
        return jax.vmap(lambda w: jax_ep.moe(unbatched, params, x, ids, w, **options))(batch)

    wanted = np.stack([dense(ids, params, x, batch[:, i]) for i in range(2)], 1)
    job.assert_close(job.run(layers, ids, params, x, batch), wanted)
