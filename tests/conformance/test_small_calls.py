"""Small calls take kernels of their own. Nothing but their time may show it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ep
from jax_ep._src.runtime import status
from jax_ep._src.tools.bench import profile
from tests.support import oracle
from tests.support.job import AXIS, Job, round_trip, round_trip_inputs, send


@pytest.mark.parametrize(
    ("tokens", "experts", "fused"),
    [(512, 512, True), (512, 512, False), (513, 512, True), (40, 513, True), (1100, 1030, False)],
)
def test_plans_on_both_sides_of_the_border(backend, tokens, experts, fused):
    job = Job(backend, min(4, jax.device_count()), max_tokens=1100, hidden=8, top_k=8, num_sms=5)
    ids = job.rng.integers(-2, experts + 1, (job.size, tokens, 8), dtype=np.int32)
    ids[:, ::3, :4] = experts - 1
    options = {"num_experts": experts, "capacity": 7 * tokens, "align": 2}
    plan = job.check_everything(ids, 8, fused=fused, **options)
    assert plan.fields["num_dropped"].any()


def test_channels_with_no_token_help_to_zero_and_stay_in_step(backend):
    job = Job(backend, min(8, jax.device_count()), num_sms=7)
    options = {"num_experts": 16, "capacity": 700, "align": 16}
    batches = [round_trip_inputs(job, tokens) for tokens in (1, 30, 2)]

    def calls(batches):
        return [send(x, ids, options, True, weights=weights) for x, ids, weights in batches]

    for (rows, found), (x, ids, weights) in zip(job.run(calls, batches), batches, strict=True):
        plan = oracle.plan(ids, **options)
        job.assert_plan(found, plan)
        job.assert_equal(rows, oracle.dispatch(x, plan, weights))


@pytest.mark.parametrize("tokens", [3, 1100])
def test_a_token_crosses_to_a_rank_once_each_way(backend, tokens):
    if backend == "xla" or backend.ranks_per_node:
        pytest.skip("needs kernels that count, and one node")
    job = Job(backend, min(8, jax.device_count()), max_tokens=1100)
    x, ids, weights = round_trip_inputs(job, tokens, hidden=16, top_k=4)
    before = status.bytes_between_ranks()
    job.run(round_trip, x, ids, weights)
    moved = status.bytes_between_ranks() - before
    rank = oracle.plan(ids, 8).rank
    visits = [(rank == to).any(2) & (np.arange(job.size) != to)[:, None] for to in job.local]
    assert moved == 2 * np.sum(visits) * x[0, 0].nbytes


def test_a_small_round_trip_is_two_launches(backend):
    if backend != "cuda" or jax.device_count() > 1:
        pytest.skip("reads the profile of one rank's GPU")
    job = Job(backend, max_tokens=512, top_k=8)

    def there_and_back(x, ids, weights):
        rows, plan = jax_ep.plan_and_dispatch(x, ids, num_experts=256, axis_name=AXIS)
        return jax_ep.combine(rows, plan, weights)

    x, *routing = round_trip_inputs(job, tokens=512, top_k=8)
    function, inputs = job.jit(there_and_back), job.put((x.astype(jnp.bfloat16), *routing))
    function(*inputs).block_until_ready()
    gpus = profile.record(lambda: function(*inputs))
    names = [kernel.name for gpu in gpus for kernel in gpu if "jax_ep::" in kernel.name]
    assert len(names) == 2
    assert "jax_ep_dispatch" in names[0] and "jax_ep_combine" in names[1]
