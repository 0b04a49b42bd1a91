"""Inputs on which libraries of this kind have gone wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ep
from jax_ep._src.faults import endpoints
from tests.support import oracle
from tests.support.job import AXIS, Job, dense_round_trip, round_trip, round_trip_inputs
from tests.support.model import TOKENS, TOP_K, Model, value_and_gradients


@pytest.mark.parametrize("tokens", [256, 1024])
@pytest.mark.parametrize("senders", ["one", "all"])
def test_sums_stay_exact_while_the_buffers_are_refilled(backend, tokens, senders):
    """All rows go to rank 0. A race needs the GPU's many runs; the CPU has time for two."""
    top_k, runs = (2 if senders == "one" else 8), (1024 if backend == "cuda" else 2)
    hidden = 7168 if backend == "cuda" or tokens == 256 else 512
    job = Job(backend, min(4, jax.device_count()), max_tokens=tokens, hidden=hidden, top_k=top_k)
    ids = np.tile(np.arange(top_k, dtype=np.int32), (job.size, tokens, 1))
    ids[1 if senders == "one" else job.size :] = -1
    seeds = job.rng.integers(0, 2**32, (job.size, tokens, hidden), dtype=np.uint32)

    def count_exact_runs(seeds, ids):
        def one_run(_, run):
            x = ((seeds * (2 * run + 1)) >> 31).astype(jnp.bfloat16)
            plan = jax_ep.plan(ids, num_experts=256, axis_name=AXIS)
            rows = jax_ep.dispatch(x, plan, zero_tail=False)
            y = jax_ep.combine(rows, plan, jnp.ones(ids.shape))
            return None, (y == x * (ids >= 0).sum(1, keepdims=True)).all()

        return lax.scan(one_run, None, jnp.arange(runs, dtype=jnp.uint32))[1].sum()

    assert (job.run(count_exact_runs, seeds, ids) == runs).all()


def test_a_rank_with_no_choices_still_serves_its_experts(backend):
    job = Job(backend)
    ids = job.ids(20, 2, 8)
    ids[0] = -1
    plan = job.check_everything(ids, 16, num_experts=8)
    assert job.size == 1 or plan.in_use[0].any()


@pytest.mark.parametrize("capacity", [None, 5])
@pytest.mark.parametrize("fused", [False, True])
def test_no_tokens_at_all(backend, capacity, fused):
    job = Job(backend)
    job.check_everything(job.ids(0, 2, 8), 16, fused=fused, num_experts=8, capacity=capacity)
    job.check_everything(job.ids(3, 2, 8), 16, num_experts=8)


def test_a_repeated_id_is_two_choices_and_both_weights_get_gradients(backend):
    job = Job(backend)
    x = job.rng.integers(-8, 9, (job.size, 1, 16)).astype(np.float32)
    ids = np.full((job.size, 1, 2), 3, np.int32)
    weights = np.tile(np.float32([0.25, 0.75]), (job.size, 1, 1))

    def both_ways(x, ids, weights):
        y, pull = jax.vjp(lambda weights: round_trip(x, ids, weights), weights)
        return y, pull(x)[0]

    y, gradient = job.run(both_ways, x, ids, weights)
    job.assert_equal(y, 4 * x)
    job.assert_equal(gradient, np.repeat(4 * (x * x).sum(-1, keepdims=True), 2, -1))


def test_ids_out_of_range_go_nowhere_and_are_counted(backend):
    job = Job(backend, top_k=6)
    ids = np.tile(np.int32([7, -2, 2**31 - 1, -(2**31), -1, 6]), (job.size, 5, 1))
    plan = job.check_everything(ids, 8, num_experts=7)
    assert (plan.fields["num_invalid"] == 20).all()


@pytest.mark.parametrize(("top_k", "hidden"), [(1, 2880), (17, 3584), (33, 7), (33, 1)])
def test_unusual_choice_counts_and_widths(backend, top_k, hidden):
    job = Job(backend, min(8, jax.device_count()), max_tokens=6, hidden=hidden, top_k=top_k)
    job.check_everything(job.ids(6, top_k, 40), hidden, jnp.bfloat16, num_experts=40)


@pytest.mark.parametrize(("experts", "ranks"), [(5, 2), (128, 6), (1, None)])
def test_experts_that_do_not_divide_by_the_ranks(backend, experts, ranks):
    job = Job(backend, ranks)
    # Ids from E on fall in the last rank's unused places.
    job.check_everything(job.ids(40, 4, experts + 4), 8, num_experts=experts)


@pytest.mark.slow
def test_more_than_two_to_the_31_elements_of_rows(backend):
    ranks, hidden, top_k = min(2, jax.device_count()), 7168, 32
    tokens = 9400 // ranks
    assert ranks * tokens * top_k * hidden > 2**31
    job = Job(backend, ranks, max_tokens=tokens, hidden=hidden, top_k=top_k)

    def pattern(rank, token, column):
        return (rank * 101 + token * 7 + column) % 251

    def last_row_and_errors():
        token, column = jnp.arange(tokens)[:, None], jnp.arange(hidden)
        x = pattern(lax.axis_index(AXIS), token, column).astype(jnp.bfloat16)
        ids = jnp.broadcast_to(jnp.arange(top_k), (tokens, top_k))
        plan = jax_ep.plan(ids, num_experts=ranks * top_k, axis_name=AXIS)
        rows = jax_ep.dispatch(x, plan, zero_tail=False)
        return rows[-1], (jax_ep.combine(rows, plan) != top_k * x).sum()

    last_rows, errors = job.run(last_row_and_errors)
    assert not errors.any()
    if 0 in job.local:
        np.testing.assert_array_equal(
            last_rows[0], pattern(ranks - 1, tokens - 1, np.arange(hidden))
        )


@pytest.mark.parametrize("zero_tail", [True, False])
def test_stale_nans_an_empty_expert_and_wide_padding_change_nothing(backend, zero_tail):
    job = Job(backend)
    ids = job.ids(TOKENS, TOP_K, 2 * job.size)
    model = Model(job, np.where(ids == 1, -1, ids), align=128)

    def spoil(ids, x, weights, rows):
        """Leaves NaN in the rings, and in XLA's memory at the sizes that the model takes."""
        plan = jax_ep.plan(ids, axis_name=AXIS, **model.options)
        _, pull = jax.vjp(lambda rows, weights: jax_ep.combine(rows, plan, weights), rows, weights)
        return pull(x), rows * 2

    rows = job.normal(model.plan.capacity, model.shapes[0][1])
    nans = [np.full_like(array, np.nan) for array in (*model.inputs[:2], rows)]
    for _ in range(4):
        job.run(spoil, np.abs(ids), *nans)
    model.compare(value_and_gradients, zero_tail=zero_tail)


def test_a_capacity_one_row_short_drops_one_choice_which_adds_zero(backend):
    job = Job(backend)
    ids = np.zeros((job.size, TOKENS, TOP_K), np.int32)
    model = Model(job, ids, capacity=ids.size - 1)
    job.check_everything(ids, 8, **model.options)
    assert model.plan.fields["num_dropped"].sum() == 1
    assert not model.plan.kept[-1, -1, -1]
    _, (_, of_weights, _) = model.compare(value_and_gradients)
    if job.size - 1 in job.local:
        assert of_weights[-1, -1, -1] == 0


def test_dispatches_are_combined_in_another_order(backend):
    job = Job(backend)
    batches = [round_trip_inputs(job) for _ in range(3)]

    @job.jit
    def send(x, ids):
        return jax_ep.plan_and_dispatch(x, ids, num_experts=8, axis_name=AXIS)

    sent = [send(*job.put(batch[:2])) for batch in batches]
    receive = job.jit(jax_ep.combine)
    for i in (2, 0, 1):
        x, ids, weights = batches[i]
        plan = oracle.plan(ids, 8)
        y = job.get(receive(*sent[i], job.put(weights)))
        job.assert_combined(y, oracle.dispatch(x, plan), plan, weights)


def test_calls_with_no_dependence_are_never_crossed(backend):
    """Twelve round trips of one shape, so that only the results could show a crossing."""
    job = Job(backend)
    function = job.jit(lambda batches: [round_trip(*batch) for batch in batches])
    for _ in range(10):
        batches = [round_trip_inputs(job) for _ in range(12)]
        found = job.get(function(job.put(batches)))
        job.assert_close(found, [dense_round_trip(*batch) for batch in batches])


def test_a_replayed_program_with_an_odd_number_of_calls(backend):
    """Three calls. On the GPU they run both in a CUDA graph and without one."""
    job = Job(backend)
    variants = {
        "graph": {"xla_gpu_graph_min_graph_size": 1},
        "": {"xla_gpu_enable_command_buffer": ""},
    }
    batches = [round_trip_inputs(job) for _ in range(3)] * 9
    results = []
    for variant, options in variants.items() if backend == "cuda" else [("", None)]:
        function = job.jit(round_trip, compiler_options=options)
        before = handler_runs()
        results.append([job.get(function(*job.put(batch))) for batch in batches])
        if backend != "xla":
            skipped_handlers = handler_runs() - before < 3 * len(batches) * len(job.local)
            assert skipped_handlers == (variant == "graph")
    np.testing.assert_array_equal(results[0], results[-1])
    job.assert_close(results[0], [dense_round_trip(*batch) for batch in batches])


def handler_runs():
    return sum(endpoint.uses() for endpoint in endpoints.every())
