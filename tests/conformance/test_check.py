"""`check` keeps a fault's NaN out of a checkpoint, whichever process or thread saves it."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jax_ep
from tests.support.faults import Compiled, fault, wait_until
from tests.support.job import AXIS, Job, from_all, make_mesh, round_trip, round_trip_inputs


def two_groups(backend, **options):
    """A job in which the last device misses a call. The first group's calls all succeed."""
    if jax.device_count() < 4 or jax.device_count() % 2:
        pytest.skip("needs two groups of two ranks or more")
    mesh = make_mesh((2, jax.device_count() // 2), ("data", AXIS))
    job = Job(backend, mesh=mesh, timeout=1, **options)
    return job, Compiled(job, round_trip, *round_trip_inputs(job))


def test_a_sound_job_passes_everywhere(backend):
    job = Job(backend)
    for _ in range(3):
        assert jax_ep.check(everywhere=True) is None
    job.check_round_trip()
    with pytest.raises(jax_ep.Error, match="everywhere is 'yes'"):
        jax_ep.check(everywhere="yes")


def test_a_fault_in_another_group_is_raised_on_every_process(native_backend):
    job, layer = two_groups(native_backend)
    layer(skipping=[job.size - 1])
    for _ in range(2):
        assert "waited 1 s for rank" in fault(everywhere=True)
        assert "waited 1 s for rank" in fault()
    from_all()  # `include` takes back a process's notice, which the others may not have read yet.
    jax_ep.include()
    assert np.isfinite(layer()).all()
    assert fault(everywhere=True) == fault() == ""


@pytest.mark.parametrize("acknowledge", ["exclude", "include"])
def test_an_exclusion_by_a_timeout_is_raised_until_it_is_acknowledged(native_backend, acknowledge):
    job, layer = two_groups(native_backend, on_timeout="exclude")
    last, rank = job.size - 1, job.size // 2 - 1
    layer(skipping=[last])
    if last in job.local:
        wait_until(lambda: jax_ep.info().excluded == (rank,))
    for _ in range(2):
        assert f"the ranks [{rank}]" in fault(everywhere=True)
    from_all()
    getattr(jax_ep, acknowledge)(job.mesh.devices.flat[last])
    from_all()
    is_out = (np.array(job.local) == last) & (acknowledge == "exclude")
    np.testing.assert_array_equal(np.isnan(layer()).any((1, 2)), is_out)
    assert fault(everywhere=True) == fault() == ""


def test_a_plain_check_raises_an_exclusion_once_where_it_may_have_spread(native_backend):
    job, layer = two_groups(native_backend, on_timeout="exclude")
    last, rank = job.size - 1, job.size // 2 - 1
    layer(skipping=[last])
    if max(job.local) > rank:
        wait_until(lambda: jax_ep.info().excluded == (rank,))
    mine = fault() if max(job.local) > rank else None
    from_all()
    # The late rank's peers have asked to go on without it, and their own results are right.
    is_told = last in job.local or max(job.local) <= rank
    assert (f"the ranks [{rank}]" in (fault() if mine is None else mine)) == is_told
    assert bool(fault()) == (job.local == [last])


def test_a_fault_under_any_init_is_raised(native_backend, several_ranks):
    job = Job(native_backend, timeout=1)
    layer = Compiled(job, round_trip, *round_trip_inputs(job))
    other = make_mesh((1,), ("other",))
    jax_ep.init(other, "other", max_tokens=1, hidden=1, top_k=1, backend="xla")
    jax_ep.check(everywhere=True)
    layer(skipping=[0])
    assert "waited 1 s for rank" in fault(everywhere=True)


def test_a_process_that_does_not_come_is_named(backend):
    if jax.process_count() < 2:
        pytest.skip("needs several processes")
    jax_ep.init(
        make_mesh((1,), (AXIS,)),
        AXIS,
        max_tokens=1,
        hidden=1,
        top_k=1,
        backend=str(backend),
        timeout=1,
    )
    late = jax.process_count() - 1
    if jax.process_index() != late:
        assert f"waited 4 s for the processes [{late}]" in fault(everywhere=True)
    from_all()
    if jax.process_index() == late:
        assert "after the others had given up on it" in fault(everywhere=True)
    jax_ep.check(everywhere=True)


@pytest.mark.filterwarnings("error")
def test_a_check_under_jit_warns(backend):
    Job(backend)
    jax_ep.check()
    with pytest.warns(UserWarning, match=r"check\(\) was called while JAX traces") as caught:
        jax.jit(lambda: jax_ep.check())()
    assert caught[-1].filename == __file__


def test_a_check_from_another_thread_waits_for_calls_that_have_not_begun(
    native_backend, several_ranks
):
    job = Job(native_backend, timeout=1)
    inputs = job.put(round_trip_inputs(job))

    def slowly(x, ids, weights):
        """A long loop comes first, and then rank 0 skips the call."""
        odd = lax.fori_loop(0, turns, lambda _, n: (n * n + 2) | 1, ids[0, 0] | 1)
        return lax.cond(
            lax.axis_index(AXIS) == 0, lambda: x, lambda: round_trip(x, ids + (odd == 0), weights)
        )

    turns = 2000 if native_backend == "cuda" else 10_000_000
    compiled = job.jit(slowly).lower(*inputs).compile()
    from_all()
    with ThreadPoolExecutor(1) as pool:
        y = compiled(*inputs)
        found = pool.submit(fault).result()
    assert y.is_ready()
    assert job.local == [0] or "waited 1 s for rank" in found


@pytest.mark.parametrize("kind", ["io", "debug"])
def test_a_check_in_a_callback_does_not_wait_for_its_own_program(native_backend, kind):
    if native_backend != "host":
        pytest.skip("a callback must not wait for its GPU")
    job, checked = Job(native_backend), []

    def check(_):
        time.sleep(0.1)  # By now the program's result is a live array.
        checked.append(fault())

    def program(x):
        io_callback(check, None, x) if kind == "io" else jax.debug.callback(check, x)
        return x + 1

    y = job.jit(program)(job.put(job.normal(1)))
    wait_until(y.is_ready, 20)
    assert checked == [""] * len(job.local)


def test_after_a_missed_init_a_retry_connects(backend):
    if jax.process_count() < 2:
        pytest.skip("needs several processes")
    for _ in range(2):
        if jax.process_index() != 1:
            with pytest.raises(jax_ep.Error, match=r"waited 0.5 s for the processes \[.*1"):
                Job(backend, timeout=0.5)
        from_all()
    Job(backend).check_round_trip()
