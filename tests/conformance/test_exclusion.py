"""A group goes on without some of its ranks, and takes them back."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ep
from jax_ep._src.ops import round_plans
from jax_ep._src.primitives import maximum
from jax_ep._src.recovery.monitor import RecoveryMonitor
from tests.support.faults import Compiled, assert_close_but_for, fault, rank_of, wait_until, without
from tests.support.job import (
    AXIS,
    Job,
    experts,
    from_all,
    make_mesh,
    round_trip,
    round_trip_inputs,
    send,
)

pytestmark = pytest.mark.usefixtures("several_ranks")


def can_exclude(job, backend, ranks):
    """Not all, and of each node no more than half, or the whole."""
    node = np.arange(job.size) // (backend.ranks_per_node or job.size)
    had, has = np.bincount(node), np.bincount(np.delete(node, ranks))
    return len(ranks) < job.size and (
        np.count_nonzero(has) == 1 or not any(0 < 2 * n < m for n, m in zip(has, had, strict=False))
    )


def test_ranks_leave_and_come_back_with_no_recompilation(native_backend):
    """Small and large plans, fused or not, forward and backward, in one compiled function."""
    job = Job(native_backend, hidden=8)
    x, _, weights = round_trip_inputs(job, tokens=40, hidden=24, top_k=3)
    sizes = [(2 * job.size, True), (2 * job.size, False), (600, True), (600, False)]
    ids = [job.ids(40, 3, count) for count, _ in sizes]

    def layer(x, weights, ids, count, fused):
        rows, plan = send(x, ids, {"num_experts": count}, fused)
        return jax_ep.combine(experts(rows, plan), plan, weights), plan

    def layers(x, weights, ids):
        results = []
        for one, size in zip(ids, sizes, strict=True):
            y, pull, plan = jax.vjp(lambda *a: layer(*a, one, *size), x, weights, has_aux=True)  # noqa: B023
            results.append(((y, pull(x)), plan.num_excluded, plan.counts.sum()))
        return results

    compiled, last = Compiled(job, layers, x, weights, ids), job.size - 1
    node = list(range(min(native_backend.ranks_per_node or 1, last)))
    for excluded in ([], [0], [last], node, sorted({1, last}), []):
        if not can_exclude(job, native_backend, excluded):
            continue
        jax_ep.include()
        jax_ep.exclude(excluded)
        assert jax_ep.info().excluded == tuple(excluded)
        is_out = np.isin(np.arange(job.size), excluded)
        for (found, lost, rows), one, (count, _) in zip(compiled(), ids, sizes, strict=True):
            y, pull = jax.vjp(lambda x, w: without(job, excluded, x, one, w, count), x, weights)  # noqa: B023
            assert_close_but_for(job, excluded, found, (y, pull(x)))
            assert np.isnan(found[0][is_out[job.local]]).all()
            owner = rank_of(job, one, count)
            counts = np.isin(owner, excluded).sum((1, 2))
            job.assert_equal(lost[:, 0], np.int32(np.where(is_out, -1, counts)))
            taken = [(owner[~is_out] == rank).sum() for rank in range(job.size)]
            job.assert_equal(rows, np.int32(np.where(is_out, 0, taken)))
        jax_ep.check()


def test_a_plan_from_before_the_exclusion_has_zeros_for_that_rank(native_backend):
    job = Job(native_backend)
    x, ids, weights = round_trip_inputs(job)
    plan = job.jit(lambda ids: jax_ep.plan(ids, num_experts=8, axis_name=AXIS))(job.put(ids))

    def layer(x, weights, plan):
        rows = jax_ep.dispatch(x, plan)
        return rows, jax_ep.combine(experts(rows, plan), plan, weights)

    function = job.jit(layer)
    silenced = x * (np.arange(job.size) > 0)[:, None, None]
    wanted, _ = job.get(function(*job.put((np.float32(silenced), weights)), plan))
    jax_ep.exclude(0)
    jax_ep.stats(reset=True)
    rows, y = job.get(function(*job.put((x, weights)), plan))
    is_in = np.array(job.local) > 0
    np.testing.assert_array_equal(rows[is_in], wanted[is_in])
    assert_close_but_for(job, [0], y, without(job, [0], x, ids, weights))
    lost = (rank_of(job, ids) == 0).sum((1, 2))[job.local]
    np.testing.assert_array_equal(jax_ep.stats().num_excluded, lost * is_in)


def test_the_others_exclude_a_stalled_rank_and_its_waking_does_no_harm(native_backend):
    """Across nodes, rank 0 forwards for others. If it is alone in its process, that is not told."""
    job = Job(native_backend, timeout=1.5)
    inputs = round_trip_inputs(job)
    layer = Compiled(job, round_trip, *inputs)
    layer(skipping=[0])
    is_stalled = job.local == [0]
    assert fault().startswith("rank") != is_stalled
    from_all()
    if not is_stalled:
        jax_ep.exclude(0)
    from_all()
    for _ in range(20):
        y = layer()
        assert_close_but_for(job, [0], y, without(job, [0], *inputs))
        assert np.isnan(y[np.array(job.local) == 0]).all()
    assert ("ranks [0] of this process have been excluded" in fault()) == is_stalled
    from_all()
    jax_ep.include(0)
    job.assert_close(layer(), without(job, [], *inputs))
    jax_ep.check()


@pytest.mark.parametrize("where", ["plan", "combine"])
def test_a_rank_that_times_out_is_excluded_and_no_result_is_lost(native_backend, where, caplog):
    job = Job(native_backend, timeout=1, on_timeout="exclude")
    late, inputs = 0 if where == "plan" else job.size - 1, round_trip_inputs(job)

    def stop_before_combine(x, ids, weights, stops):
        rows, plan = send(x, ids, {"num_experts": 8}, True)
        rows = experts(rows, plan)
        return lax.cond(stops, lambda: x, lambda: jax_ep.combine(rows, plan, weights))

    layer = Compiled(job, round_trip, *inputs)
    if where == "plan":
        for _ in range(3):
            job.assert_close(layer(), without(job, [], *inputs))
        y = layer(skipping=[late])
    else:
        y = Compiled(job, stop_before_combine, *inputs, np.arange(job.size) == late)()
    assert_close_but_for(job, [late], y, without(job, [late], *inputs))
    wait_until(lambda: f"goes on without the ranks [{late}]" in caplog.text)
    assert jax_ep.info().excluded == (late,)
    assert ("have been excluded" in fault()) == (job.local == [late])
    assert_close_but_for(job, [late], layer(), without(job, [late], *inputs))
    from_all()
    jax_ep.include()
    job.assert_close(layer(), without(job, [], *inputs))
    jax_ep.check()


def test_a_recovery_goes_ahead_while_the_program_loads_new_code(native_backend):
    """On a GPU, loading waits for the paused call, and other CUDA calls may wait for the load."""
    job = Job(native_backend, timeout=1, on_timeout="exclude")
    inputs = round_trip_inputs(job)
    layer = Compiled(job, round_trip, *inputs)
    for turn in range(2):  # The second takes a spare buffer that has been used.
        job.assert_close(layer(), without(job, [], *inputs))
        pending = layer.start(skipping=[0])
        square = jnp.ones((40 + turn, 40 + turn))
        assert np.isfinite(jnp.cos(jnp.linalg.cholesky(square + jnp.eye(len(square))))).all()
        assert_close_but_for(job, [0], job.get(pending), without(job, [0], *inputs))
        wait_until(lambda: jax_ep.info().excluded == (0,))
        from_all()
        jax_ep.include()


def test_a_plan_that_only_an_excluded_rank_lacks_fails_on_all_and_is_reported(native_backend):
    job = Job(native_backend, on_timeout="exclude")
    x, ids, _ = round_trip_inputs(job)
    jax_ep.exclude(0)
    plan = job.jit(lambda ids: jax_ep.plan(ids, num_experts=8, axis_name=AXIS))(job.put(ids))
    jax_ep.include()
    assert np.isnan(job.get(job.jit(jax_ep.dispatch)(job.put(x), plan))).all()
    assert "a plan that had failed on some rank" in fault()
    job.check_round_trip()


def test_moe_goes_on_in_several_rounds(native_backend):
    job = Job(native_backend, timeout=15, on_timeout="exclude")
    x, _, weights = round_trip_inputs(job)
    ids = job.rng.choice(np.int32([0, job.size - 1]), (job.size, 12, 2))
    scales = np.arange(1, job.size + 1, dtype=np.float32)

    @jax.jit
    def layer(*arrays):
        def scale(params, rows, _):
            return rows * params

        return jax_ep.moe(scale, *arrays, axis_name=AXIS, capacity_factor=0.5)

    arrays = job.put((scales, x, ids, weights))
    compiled = layer.lower(*arrays).compile()
    jax_ep.exclude(0)
    y = job.get(compiled(*arrays))
    assert_close_but_for(job, [0], y, without(job, [0], x, ids, weights, job.size))
    assert np.isnan(y[np.array(job.local) == 0]).all()


def test_a_stall_while_moe_counts_its_rounds_costs_one_step(native_backend, monkeypatch, request):
    """The last rank comes to the count after the others have timed out, and passes it alone."""
    job = Job(native_backend, timeout=1, on_timeout="exclude", ranks_per_node=None)
    x, _, weights = round_trip_inputs(job)
    ids = np.zeros((job.size, 12, 2), np.int32)
    scales = np.arange(1, job.size + 1, dtype=np.float32)
    delays, over_group, recover = [1.7], maximum.over_group, RecoveryMonitor._recover_if_due

    def sleep(rank, value):
        time.sleep(delays.pop() if int(rank) == job.size - 1 and delays else 0)
        return value

    def late_maximum(value, *arguments):
        late = jax.pure_callback(sleep, jax.typeof(value), lax.axis_index(AXIS), value)
        return over_group(late + 0 * value, *arguments)

    def recover_once_all_local_ranks_wait(monitor, is_settled):
        if len(monitor._faults()) == len(job.local):
            recover(monitor, is_settled)

    # The count is traced once for each size, so another test's trace would have no stall.
    round_plans.count_rounds.clear_cache()
    request.addfinalizer(round_plans.count_rounds.clear_cache)
    monkeypatch.setattr(maximum, "over_group", late_maximum)
    monkeypatch.setattr(RecoveryMonitor, "_recover_if_due", recover_once_all_local_ranks_wait)

    def layer(*arrays):
        options = {"axis_name": AXIS, "capacity_factor": job.size / 3}
        return jax_ep.moe(lambda params, rows, _: rows * params, *arrays, **options)

    arrays = job.put((scales, x, ids, weights))
    compiled = jax.jit(layer, compiler_options=job.options).lower(*arrays).compile()
    from_all()
    job.get(compiled(*arrays))
    [line] = fault().split("\n")
    assert "with the same ranks" in line and "repeat that step" in line
    job.assert_close(job.get(compiled(*arrays)), without(job, [], x, ids, weights, job.size))
    jax_ep.check()


def test_a_device_leaves_its_own_group_only(native_backend):
    job = Job(native_backend, mesh=make_mesh((2, 2), ("data", AXIS)))
    ones = np.ones((4, 1, 1), np.float32)

    def count_ranks(x):
        plan = jax_ep.plan(jnp.int32([[0, 1]]), num_experts=2, axis_name=AXIS)
        return jax_ep.combine(jax_ep.dispatch(x, plan), plan)

    function = job.jit(count_ranks)
    for which, wanted in [(job.mesh.devices[1, 0], [2, 2, np.nan, 1]), (1, [1, np.nan] * 2)]:
        jax_ep.exclude(which)
        found = job.get(function(job.put(ones))).ravel()
        np.testing.assert_array_equal(found, np.float32(wanted)[job.local])
        jax_ep.include([which])


def test_processes_that_name_different_ranks_all_raise_and_nothing_changes(native_backend):
    if jax.process_count() < 3 or jax.local_device_count() > 1:
        pytest.skip("needs three processes of one rank each")
    job = Job(native_backend)
    if job.local != [job.size - 1]:
        with pytest.raises(jax_ep.Error, match="give it the same ranks on every process"):
            jax_ep.exclude(job.size - 1) if job.local == [0] else jax_ep.include()
    assert jax_ep.info().excluded == ()
    job.check_round_trip()
