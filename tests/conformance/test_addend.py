"""Combine's addend."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ep
from tests.support import oracle
from tests.support.job import AXIS, Job, round_trip_inputs


def test_each_float_type_and_rows_wider_than_the_buffers(backend):
    job = Job(backend, min(16, jax.device_count()), max_tokens=9, hidden=8)
    ids, weights = job.ids(9, 3, 16), job.normal(9, 3)
    ids[:, 4] = -1
    plan = oracle.plan(ids, 16, capacity=40)
    kinds = [(jnp.bfloat16, (12000,)), (np.float16, (33,)), (np.float32, (2, 4))]
    cases = [(job.rows(plan, *row, dtype=t), job.normal(9, *row, dtype=t)) for t, row in kinds]

    def sums(ids, weights, cases):
        plan = jax_ep.plan(ids, num_experts=16, axis_name=AXIS, capacity=40)
        return [jax_ep.combine(rows, plan, weights, addend=addend) for rows, addend in cases]

    for y, (rows, addend) in zip(job.run(sums, ids, weights, cases), cases, strict=True):
        job.assert_combined(y, rows, plan, weights, addend=addend)
        job.assert_equal(y[:, 4], addend[:, 4])


def test_it_is_added_before_the_one_rounding(backend):
    """The sum is 257, which bfloat16 cannot hold."""
    job = Job(backend)
    x = np.ones((job.size, 3, 24), jnp.bfloat16)

    def there_and_back(x):
        plan = jax_ep.plan(np.int32([[0, 15]] * 3), num_experts=16, axis_name=AXIS)
        rows, weights = jax_ep.dispatch(x, plan), np.float32([[256, 1]] * 3)
        return jax_ep.combine(rows, plan, weights, wire=jnp.float32, addend=-256 * x)

    job.assert_equal(job.run(there_and_back, x), x)


def test_its_derivatives_with_room_for_all_rows_and_for_none(backend):
    job = Job(backend)
    x, ids, weights = round_trip_inputs(job)
    plans = [oracle.plan(ids, 8), oracle.plan(ids, 8, capacity=0)]
    rows = job.normal(plans[0].capacity, 8)

    def derivatives(x, ids, weights, rows):
        def with_capacity(capacity):
            plan = jax_ep.plan(ids, num_experts=8, axis_name=AXIS, capacity=capacity)

            def total(rows, weights, addend):
                return jax_ep.combine(rows[:capacity], plan, weights, addend=addend)

            primals = (rows, weights, x)
            _, alone = jax.jvp(lambda x: total(rows, weights, x), (x,), (x,))
            return jax.jvp(total, primals, primals), alone, jax.vjp(total, *primals)[1](x)[1:]

        def empty(addend):
            plan = jax_ep.plan(ids[:0], num_experts=8, axis_name=AXIS, capacity=len(rows))
            return jax_ep.combine(rows, plan, addend=addend)

        assert jax.vjp(empty, x[:0])[1](x[:0])[0].shape == (0, 8)
        return [with_capacity(plan.capacity) for plan in plans]

    for found, plan in zip(job.run(derivatives, x, ids, weights, rows), plans, strict=True):
        y = oracle.combine(rows, plan, weights)
        job.assert_close(found, [x + y, x + 2 * y, x, oracle.weight_grads(x, rows, plan), x])


def test_its_gradients_with_no_tokens(backend):
    job = Job(backend)

    def gradients(ids, dy, *primals):
        def total(rows, weights, addend):
            plan = jax_ep.plan(ids, num_experts=8, axis_name=AXIS, capacity=5)
            return jax_ep.combine(rows, plan, weights, addend=addend)

        y, pull = jax.vjp(total, *primals)
        return y, *pull(dy)

    x, rows, weights = job.normal(0, 8), job.normal(5, 8), job.normal(0, 2)
    found = job.run(gradients, job.ids(0, 2, 8), x, rows, weights, x)
    job.assert_close(found, (x, 0 * rows, weights, x))
