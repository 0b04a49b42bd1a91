"""What plan, dispatch and combine return."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ep
from tests.support import oracle
from tests.support.job import AXIS, Job, dense_round_trip, round_trip, round_trip_inputs

FLOATS = [jnp.bfloat16, np.float16, np.float32]


def plan_of(ids, **options):
    return jax_ep.plan(ids, num_experts=16, axis_name=AXIS, **options)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("hidden", [40, 33])
def test_each_float_type_at_aligned_and_odd_widths(backend, dtype, hidden):
    job = Job(backend)
    job.check_everything(job.ids(50, 3, 16), hidden, dtype, num_experts=16, align=4)


def test_dispatch_keeps_every_bit_of_any_dtype_and_shape(backend):
    job = Job(backend)
    ids = job.ids(21, 4, 16)

    def random_bits(dtype, *shape):
        return job.random_bits(dtype, 21, *shape)

    x = {
        "bfloat16": random_bits(jnp.bfloat16, 8, 32),
        "float32": random_bits(np.float32, 3),
        "fp8": random_bits(jnp.float8_e4m3fn, 130),
        "nested": (random_bits(np.int8, 5), random_bits(np.uint32), random_bits(np.int16, 0)),
        "bool": job.normal(21, 2) > 0,
        "complex": job.normal(21, 3) + 1j * job.normal(21, 3),
    }
    rows = job.run(lambda x, ids: jax_ep.dispatch(x, plan_of(ids)), x, ids)
    plan = oracle.plan(ids, 16)
    jax.tree.map(lambda got, sent: job.assert_equal(got, oracle.dispatch(sent, plan)), rows, x)


def test_random_keys_travel_with_their_tokens(backend):
    job = Job(backend)
    ids, data = job.ids(5, 2, 16), job.rng.integers(0, 2**32, (job.size, 5, 2), dtype=np.uint32)

    def send(data, ids):
        return jax.random.key_data(jax_ep.dispatch(jax.random.wrap_key_data(data), plan_of(ids)))

    job.assert_equal(job.run(send, data, ids), oracle.dispatch(data, oracle.plan(ids, 16)))


@pytest.mark.parametrize("fused", [False, True])
def test_weights_multiply_the_float_leaves_only(backend, fused):
    job = Job(backend)
    ids, weights = job.ids(30, 3, 16), job.normal(30, 3, dtype=jnp.bfloat16)
    x = job.normal(30, 2, 12, dtype=jnp.bfloat16), job.ids(30, 1, 1000), job.normal(30, 7)

    def send(x, ids, weights):
        if fused:
            return jax_ep.plan_and_dispatch(
                x, ids, num_experts=16, axis_name=AXIS, weights=weights
            )[0]
        return jax_ep.dispatch(x, plan_of(ids), weights)

    plan = oracle.plan(ids, 16)
    rows = job.run(send, x, ids, weights)
    for got, sent, scale in zip(rows, x, [weights, None, weights], strict=True):
        job.assert_equal(got, oracle.dispatch(sent, plan, scale))


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_every_16_bit_float_is_widened_and_rounded_correctly(backend, dtype):
    job = Job(backend, ranks=1)
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(1, 1, -1)
    ids, weights = np.zeros((1, 1, 4), np.int32), np.float32([[[1, 1.5, 0.37, 3e-3]]])
    rows = job.run(lambda x, ids, w: jax_ep.dispatch(x, plan_of(ids), w), x, ids, weights)
    with np.errstate(all="ignore"):
        wanted = oracle.dispatch(x, oracle.plan(ids, 16), weights).astype(np.float32)
    # XLA flushes float32's subnormals to zero.
    np.testing.assert_allclose(rows.astype(np.float32), wanted, rtol=0, atol=2.0**-125)


def test_combine_without_weights_of_rows_with_several_axes(backend):
    job = Job(backend)
    ids = job.ids(20, 4, 16)
    plan = oracle.plan(ids, 16)
    rows = job.normal(plan.capacity, 3, 8)
    y = job.run(lambda rows, ids: jax_ep.combine(rows, plan_of(ids)), rows, ids)
    job.assert_combined(y, rows, plan)


def test_sums_are_taken_in_float32_and_a_float32_wire_leaves_them_unrounded(backend):
    """Each of two ranks holds a sum that bfloat16 cannot: 256 + 1 and -256 + 0.5."""
    job = Job(backend)
    ids = np.broadcast_to(np.int32([0, 0, 15, 15]), (job.size, 3, 4))
    weights = np.broadcast_to(np.float32([256, 1, -256, 0.5]), ids.shape)
    x = np.ones((job.size, 3, 24), jnp.bfloat16)

    def there_and_back(x, ids, weights):
        plan = plan_of(ids)
        return jax_ep.combine(jax_ep.dispatch(x, plan), plan, weights, wire=jnp.float32)

    job.assert_equal(job.run(there_and_back, x, ids, weights), np.full_like(x, 1.5))


@pytest.mark.parametrize(("hidden", "wire"), [(12000, None), (12000, np.float32), (10001, None)])
def test_rows_far_wider_than_the_buffers_take_several_passes(backend, hidden, wire):
    job = Job(backend, min(16, jax.device_count()), max_tokens=9, hidden=8)
    ids = job.ids(9, 3, 16)
    options = {"num_experts": 16, "capacity": 40}
    job.check_everything(ids, hidden, jnp.bfloat16, wire, fused=wire is None, **options)


@pytest.mark.parametrize("wire", [None, np.float32])
@pytest.mark.parametrize("hidden", [1036, 1040])
def test_a_call_that_prefetches_whole_rows_takes_rows_of_any_alignment(backend, hidden, wire):
    """Two channels have many tokens each. With 1036 values, every second row is misaligned."""
    job = Job(backend, min(4, jax.device_count()), hidden=hidden, num_sms=2)
    job.check_everything(job.ids(64, 4, 8), hidden, jnp.bfloat16, wire, num_experts=8)


@pytest.mark.parametrize("fused", [False, True])
def test_many_tokens_go_round_the_rings_many_times(backend, fused):
    """A step has at most 255 of a channel's tokens, and a ring at most four slots."""
    job = Job(backend, max_tokens=4200, hidden=1, num_sms=2)
    job.check_everything(job.ids(4200, 2, 24), 16, fused=fused, num_experts=24, capacity=8400)


@pytest.mark.parametrize(("capacity", "align"), [(0, 1), (37, 1), (37, 8), (3, 4)])
def test_overflow_keeps_the_first_rows_of_each_expert(backend, capacity, align):
    job = Job(backend)
    ids = (job.rng.random((job.size, 40, 3)) ** 2 * 40).astype(np.int32)
    plan = job.check_everything(ids, 8, num_experts=40, capacity=capacity, align=align)
    assert plan.fields["num_dropped"].sum() > 0


def test_strict_promotion_rules_are_kept(backend):
    job = Job(backend)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        job.check_everything(job.ids(9, 3, 16), 8, jnp.bfloat16, num_experts=16, capacity=20)


def test_the_most_experts_and_choices(backend):
    job = Job(backend, max_tokens=9, top_k=256)
    job.check_everything(job.ids(9, 256, 8192), 4, num_experts=8192, capacity=2000)


def test_an_unwritten_tail_leaves_the_groups_and_their_padding_right(backend):
    job = Job(backend)
    x, ids = job.normal(30, 24), job.ids(30, 2, 16)
    rows = job.run(lambda x, i: jax_ep.dispatch(x, plan_of(i, align=8), zero_tail=False), x, ids)
    plan = oracle.plan(ids, 16, align=8)
    rows[plan.is_tail[job.local]] = 0
    job.assert_equal(rows, oracle.dispatch(x, plan))


def test_ids_of_any_integer_type_never_wrap_round(backend):
    job = Job(backend)
    rows = {
        np.int8: [-128, -1, 3, 127],
        np.uint8: [255, 16, 3, 15],
        np.uint32: [2**32 - 1, 2**31, 3, 0],
        np.int64: [2**32 + 3, 2**32 - 1, -(2**32) + 1, -1],
        np.uint64: [2**64 - 1, 2**63, 2**32, 7],
    }
    ids = [np.tile(np.array(row, dtype), (job.size, 2, 1)) for dtype, row in rows.items()]
    with jax.enable_x64():
        plans = job.run(lambda ids: [plan_of(one) for one in ids], ids)
    for plan, one in zip(plans, ids, strict=True):
        job.assert_plan(plan, oracle.plan(one, 16))


def test_64_bit_leaves_and_weights(backend):
    job = Job(backend)
    x, ids, weights = round_trip_inputs(job)
    wide = job.normal(12, 3, dtype=np.float64)

    def both(x, ids, weights, wide):
        return round_trip(x, ids, weights), jax_ep.dispatch(wide, plan_of(ids))

    with jax.enable_x64():
        y, rows = job.run(both, x, ids, weights.astype(np.float64), wide)
    job.assert_close(y, dense_round_trip(x, ids, weights))
    job.assert_equal(rows, oracle.dispatch(wide, oracle.plan(ids, 16)))


def test_combine_and_its_gradients_give_the_same_bits_every_time(backend):
    job = Job(backend, max_tokens=300)
    x, ids, weights = round_trip_inputs(job, tokens=300, hidden=200, top_k=4)

    def both_ways(x, ids, weights):
        y, pull = jax.vjp(lambda x, weights: round_trip(x, ids, weights), x, weights)
        return y, pull(x)

    function, inputs = job.jit(both_ways), job.put((x.astype(jnp.bfloat16), ids, weights))
    runs = [[a.tobytes() for a in jax.tree.leaves(job.get(function(*inputs)))] for _ in range(5)]
    assert all(run == runs[0] for run in runs)


def test_small_and_large_calls_mix_in_any_order(backend):
    job = Job(backend, max_tokens=700, hidden=16, num_sms=5)
    function = job.jit(round_trip)
    sizes = [(700, 24, 4), (1, 8, 1), (3, 300, 2)]
    cases = [round_trip_inputs(job, *sizes[i]) for i in job.rng.integers(0, 3, 30)]
    results = [function(*job.put(case)) for case in cases]
    for case, result in zip(cases, results, strict=True):
        job.assert_close(job.get(result), dense_round_trip(*case))
