"""A call that cannot succeed ends, gives NaN, and says why."""

import dataclasses
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh

import jax_ep
from jax_ep._src.faults import local_group
from tests.support.faults import Compiled, fault, run_unchecked, wait_until
from tests.support.job import (
    AXIS,
    Job,
    dense_round_trip,
    from_all,
    round_trip,
    round_trip_inputs,
    send,
)


def test_a_rank_that_skips_a_call_is_named_after_the_timeout(native_backend, several_ranks):
    job = Job(native_backend, timeout=2)
    last, inputs = job.size - 1, round_trip_inputs(job)

    def all_but_the_last(x, *routing):
        return lax.cond(lax.axis_index(AXIS) == last, lambda: x, lambda: round_trip(x, *routing))

    y = run_unchecked(job, all_but_the_last, *inputs)
    assert np.isnan(y[np.array(job.local) != last]).all()
    faults = "\n".join(from_all(fault()))
    assert faults.count(f"waited 2 s for rank {last} in plan of 12 tokens") == last

    jax_ep.finalize()
    Job(native_backend).check_round_trip()


def test_a_plan_that_fails_on_some_channels_only_is_marked(native_backend, several_ranks):
    """Rank 1 comes when rank 0 has given up, and finds its signal on the first channel alone."""
    if native_backend != "host":
        pytest.skip("a GPU signals on all channels at once")
    job = Job(native_backend, ranks=2, timeout=0.5, num_sms=4, ranks_per_node=None)

    def wait(rank, ids):
        time.sleep(1.5 * int(rank))
        return ids

    def late(ids):
        ids = jax.pure_callback(wait, jax.typeof(ids), lax.axis_index(AXIS), ids)
        return jax_ep.plan(ids, num_experts=4, axis_name=AXIS)

    plan = job.get(jax.jit(job.shard_map(late, check_vma=False))(job.put(job.ids(8, 1, 4))))
    assert (plan.num_dropped == -1).all()
    assert "waited 0.5 s" in fault()


def test_ranks_in_different_calls_all_say_so(native_backend, several_ranks):
    job = Job(native_backend)

    def disagree(x, ids, _):
        plan = jax_ep.plan(ids, num_experts=8, axis_name=AXIS)
        rows = jax_ep.dispatch(x, plan)
        again, back = lambda: jax_ep.dispatch(2 * x, plan)[:12], lambda: jax_ep.combine(rows, plan)
        return lax.cond(lax.axis_index(AXIS) == 0, again, back), rows

    y, _ = run_unchecked(job, disagree, *round_trip_inputs(job))
    assert np.isnan(y).all()
    with pytest.raises(jax_ep.Error, match=r"(dispatch|combine) of 12 tokens but rank \d+ is in"):
        jax_ep.check()


@pytest.mark.parametrize("call", ["dispatch", "combine"])
def test_ranks_with_different_plans_of_equal_shapes_all_say_so(native_backend, several_ranks, call):
    job = Job(native_backend)

    def disagree(x, ids, _):
        plans = [jax_ep.plan((ids + i) % 8, num_experts=8, axis_name=AXIS) for i in range(2)]
        plan = jax.tree.map(functools.partial(jnp.where, lax.axis_index(AXIS) == 0), *plans)
        return getattr(jax_ep, call)(
            x if call == "dispatch" else jax_ep.dispatch(x, plans[0]), plan
        )

    assert np.isnan(run_unchecked(job, disagree, *round_trip_inputs(job))).all()
    with pytest.raises(jax_ep.Error, match=f"is in {call} of 12 tokens with another plan"):
        jax_ep.check()


def test_ranks_that_make_alike_calls_in_another_order_all_say_so(native_backend, several_ranks):
    job = Job(native_backend)

    def disagree(x, ids, _):
        plan = jax_ep.plan(ids, num_experts=8, axis_name=AXIS)

        def both(*tokens):
            return [jax_ep.dispatch(each, plan) for each in tokens]

        return lax.cond(lax.axis_index(AXIS) == 0, lambda: both(x, -x), lambda: both(-x, x)[::-1])

    assert np.isnan(run_unchecked(job, disagree, *round_trip_inputs(job))).all()
    with pytest.raises(jax_ep.Error, match="dispatch of 12 tokens at another place in the program"):
        jax_ep.check()


def test_a_small_plan_and_a_large_one_are_told_apart(native_backend, several_ranks):
    job = Job(native_backend, num_sms=3)

    def disagree(x, ids, _):
        def rows(experts):
            made, plan = send(x, ids, {"num_experts": experts, "capacity": 200}, True)
            return made, plan.num_dropped

        return lax.cond(lax.axis_index(AXIS) == 0, lambda: rows(600), lambda: rows(8))

    rows, dropped = run_unchecked(job, disagree, *round_trip_inputs(job))
    assert np.isnan(rows).all() and (dropped == -1).all()
    with pytest.raises(jax_ep.Error, match=r"num_experts=(600 but .*=8;|8 but .*=600;)"):
        jax_ep.check()


@pytest.mark.parametrize(
    ("first", "experts"), [("plan", 8), ("plan", 600), ("pytree", 600), ("quantize", 8)]
)
def test_two_devices_in_each_others_places_fail_every_rank(
    native_backend, several_ranks, first, experts
):
    job = Job(native_backend)
    order = [1, 0, *range(2, job.size)]
    job.mesh = Mesh(job.mesh.devices[order], (AXIS,))
    job.local = [order[place] for place in job.local]

    def calls(x, ids, weights):
        plain = [x.astype(jnp.float8_e4m3fnuz), ids, x.astype(jnp.float8_e5m2)]
        leaves = [x, plain] if first == "quantize" else [plain, x]
        options = {"num_experts": experts}
        rows, plan = send(leaves, ids, options, first != "plan", quantize=jax_ep.Fp8())
        wired = jax_ep.dispatch(x, plan, wire=jax_ep.Fp8())
        y = jax_ep.combine(jnp.ones_like(wired), plan, weights, wire=jax_ep.Fp8(), addend=x)
        return (rows, wired, y), plan

    results, plan = run_unchecked(job, calls, *round_trip_inputs(job))
    for result in jax.tree.leaves(results):
        assert (result == -1 if result.dtype == np.int32 else np.isnan(np.float32(result))).all()
    assert (plan.num_dropped == -1).all()
    with pytest.raises(jax_ep.Error, match="give both the same mesh"):
        jax_ep.check()


def test_a_fault_is_logged_with_no_check_and_later_calls_do_not_wait(
    native_backend, several_ranks, caplog
):
    job = Job(native_backend, timeout=1)
    x, ids, weights = round_trip_inputs(job)
    layer = Compiled(job, round_trip, x, ids, weights)
    for _ in range(3):  # By now it is replayed from a graph.
        job.assert_close(layer(), dense_round_trip(x, ids, weights))
    is_waiting = np.array(job.local) != 0
    assert np.isnan(layer(skipping=[0])[is_waiting]).all()
    if is_waiting.any():
        wait_until(lambda: "waited 1 s for rank" in caplog.text)
    waited = jax_ep.stats().wait_seconds
    for _ in range(5):
        assert np.isnan(layer(skipping=[0])[is_waiting]).all()
    np.testing.assert_array_equal(jax_ep.stats().wait_seconds, waited)
    from_all()
    # The process of the rank that skipped the call hears of the fault from the others.
    assert ("reports: rank" in fault()) != is_waiting.any()
    assert "waited 1 s for rank" in fault()
    assert caplog.text.count("waited 1 s for rank") == is_waiting.sum()


def test_a_failed_plan_is_refused_after_the_fault_is_cleared(native_backend, several_ranks):
    job = Job(native_backend, timeout=1)
    x, ids, _ = round_trip_inputs(job)

    def disagree(ids):
        plans = [
            lambda n=n: jax_ep.plan(ids, num_experts=8, axis_name=AXIS, capacity=64, align=n)
            for n in (1, 2)
        ]
        return lax.cond(lax.axis_index(AXIS) == 0, *plans)

    plan = job.jit(disagree)(job.put(ids))
    assert "with align=" in fault()
    jax_ep.include()
    assert np.isnan(job.get(job.jit(jax_ep.dispatch)(job.put(x), plan))).all()
    assert "was given a plan that had failed, in dispatch of 12 tokens" in fault()


def test_ranks_with_other_widths_and_dtypes_are_shown_both(native_backend, several_ranks):
    job = Job(native_backend)
    x, ids, _ = round_trip_inputs(job)

    def disagree(x, ids):
        plan = jax_ep.plan(ids, num_experts=8, axis_name=AXIS)
        narrow = x[:, :4].astype(jnp.bfloat16)
        calls = [lambda y=y: jnp.float32(jax_ep.dispatch(y, plan)[:, :4]) for y in (narrow, x)]
        return lax.cond(lax.axis_index(AXIS) == 0, *calls)

    assert np.isnan(run_unchecked(job, disagree, x, ids)).all()
    for line in fault().split("\n"):
        assert "with width=4, dtype=BF16" in line and "with width=8, dtype=F32" in line


@pytest.mark.parametrize("ranks", [1, None])
def test_calls_from_two_threads_are_right_or_are_reported(native_backend, ranks):
    """Each thread's calls have a size of their own, so ranks that cross them can tell."""
    job = Job(native_backend, ranks=ranks, max_tokens=3000, timeout=3)
    cases = [round_trip_inputs(job, tokens=tokens) for tokens in (3000, 20)]
    placed = [job.put(case) for case in cases]
    functions = [job.jit(round_trip).lower(*inputs).compile() for inputs in placed]

    def repeat(function, inputs):
        return [job.get(function(*inputs)) for _ in range(100 if ranks else 5)]

    if not ranks:
        from_all()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(repeat, functions, placed))
    for case, runs in zip(cases, results, strict=True):
        wanted = dense_round_trip(*case)
        for y in runs:
            job.assert_close(np.where(np.isnan(y), wanted[job.local], y), wanted)
    has_nan = any(np.isnan(runs).any() for runs in results)
    mine = fault()
    assert (bool(mine) and "reports: rank" not in mine) == has_nan
    if not ranks:
        from_all()  # A rank that waited out its deadline would be too late for one that did not.
        jax_ep.include()
        job.check_round_trip()


def test_a_corrupted_plan_causes_no_stray_access(native_backend):
    job = Job(native_backend)
    x, ids, weights = round_trip_inputs(job)

    def corrupted(x, ids, weights):
        plan = jax_ep.plan(ids, num_experts=8, axis_name=AXIS)
        far = jnp.where(plan._routing.table % 2, 2**31 - 1, plan.row_expert.size)
        gaps = jnp.zeros_like(plan._routing.gaps) + jnp.int32([-(2**31), 5, 2**31 - 1])
        routing = plan._routing._replace(table=far, rank_of=2**31 - 1 - ids % 2, gaps=gaps)
        plan = dataclasses.replace(plan, _routing=routing)
        return jax_ep.combine(jax_ep.dispatch(x, plan), plan, weights)

    job.assert_equal(job.run(corrupted, x, ids, weights), np.zeros_like(x))
    job.check_round_trip()


def test_a_plan_of_random_numbers_leaves_the_runtime_sound(native_backend):
    """tests/native/test_sanitizers.py watches the accesses."""
    job = Job(native_backend)
    x, ids, weights = round_trip_inputs(job)
    plan = job.jit(lambda ids: jax_ep.plan(ids, num_experts=8, axis_name=AXIS))(job.put(ids))

    def both_ways(x, weights, plan):
        def layer(x, weights):
            return jax_ep.combine(jax_ep.dispatch(x, plan), plan, weights)

        return jax.vjp(layer, x, weights)[1](x)

    function = job.jit(both_ways)
    for most in (2, 100, 2**31):
        noise = jax.tree.map(lambda a, n=most: job.rng.integers(-n, n, a.shape, np.int32), plan)
        noise._routing.failed[:] = 0  # Or it may pass for a plan that has failed.
        noise._routing.serial[:] = 0  # Or the ranks would seem to have different plans.
        job.get(function(*job.put((x, weights, noise))))
    job.check_round_trip()


@pytest.mark.parametrize("first", [2**31 - 3, 2**32 - 3])
def test_counts_that_pass_two_to_the_31_and_32(native_backend, monkeypatch, first):
    monkeypatch.setattr(local_group, "_FIRST_STEP", first)
    job = Job(native_backend, hidden=1, num_sms=2)
    inputs = round_trip_inputs(job, tokens=64, hidden=64)
    function = job.jit(round_trip)
    for _ in range(3):
        job.assert_close(job.get(function(*job.put(inputs))), dense_round_trip(*inputs))


@pytest.mark.slow
def test_more_steps_than_a_signal_can_count(native_backend, several_ranks):
    """Its count wraps at 8,192, and a round trip is at least four steps on the only channel."""
    job, trips = Job(native_backend, min(4, jax.device_count()), num_sms=1), 2100
    x, ids, weights = round_trip_inputs(job, tokens=20)

    def count_exact(x, ids, weights):
        def is_exact(number):
            inputs = x + number, (ids + number) % 8, weights + number % 3
            return (round_trip(*inputs) == dense_round_trip(*inputs)).all()

        return lax.map(is_exact, jnp.arange(trips)).sum()

    assert (job.run(count_exact, np.round(x), ids, np.round(weights)) == trips).all()


def test_a_compiled_function_outlives_finalize_and_the_same_init(backend):
    options = {"xla_gpu_graph_min_graph_size": 1} if backend == "cuda" else None
    job = Job(backend)
    inputs = round_trip_inputs(job)
    placed = job.put(inputs)
    compiled = job.jit(round_trip, compiler_options=options).lower(*placed).compile()
    for _ in range(3):
        for _ in range(4):
            job.assert_close(job.get(compiled(*placed)), dense_round_trip(*inputs))
        jax_ep.finalize()
        Job(backend)


def test_after_an_init_with_other_sizes_jit_retraces_and_old_code_is_refused(native_backend):
    job = Job(native_backend)
    inputs = round_trip_inputs(job)
    function, placed = job.jit(round_trip), job.put(inputs)
    compiled = function.lower(*placed).compile()
    job.get(function(*placed))
    jax_ep.finalize()
    Job(native_backend, max_tokens=32)
    job.assert_close(job.get(function(*placed)), dense_round_trip(*inputs))
    with pytest.raises(Exception, match=r"buffers that finalize\(\) has freed"):
        job.get(compiled(*placed))
        jax_ep.check()  # A replayed CUDA graph cannot raise by itself.


def test_processes_that_give_init_different_sizes_all_raise(backend):
    if jax.process_count() < 2:
        pytest.skip("needs several processes")
    with pytest.raises(jax_ep.Error, match="max_tokens is 64 on process 0 but 65 on process 1"):
        Job(backend, max_tokens=64 + jax.process_index())
    Job(backend).check_round_trip()
