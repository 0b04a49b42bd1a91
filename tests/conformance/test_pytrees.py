"""Leaves that share an exchange."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ep
from tests.support import oracle
from tests.support.job import AXIS, Job, make_mesh, round_trip_inputs, send

EIGHT = {"num_experts": 8}
# Rows of these sizes start at every alignment, and the widest take several passes.
LEAVES = [
    (np.int16, 0),
    (np.int8, 3),
    (jnp.bfloat16, 8192),
    (np.float32, 1),
    (jnp.float8_e4m3fn, 1501),
    (np.float16, 7),
    (np.uint32, 4),
    (np.uint8, 1),
    (np.float32, 300),
    (np.int32, 2),
    (np.uint8, 33),
]


@pytest.mark.parametrize(("tokens", "leaves"), [(9, LEAVES), (1100, LEAVES[5:8] + LEAVES[9:])])
def test_many_leaves_of_mixed_sizes_keep_every_bit(backend, tokens, leaves):
    job = Job(backend, min(16, jax.device_count()), max_tokens=tokens, hidden=8, num_sms=3)
    ids, options = job.ids(tokens, 4, 16), {"num_experts": 16, "align": 2, "capacity": 4 * tokens}
    x = [job.random_bits(dtype, tokens, width) for dtype, width in leaves]

    def twice(x, ids):
        rows, plan = send(x, ids, options, fused=True)
        return rows + jax_ep.dispatch(x[::-1], plan)

    plan = oracle.plan(ids, **options)
    for rows, leaf in zip(job.run(twice, x, ids), x + x[::-1], strict=True):
        job.assert_equal(rows, oracle.dispatch(leaf, plan))


def test_leaves_that_need_no_arithmetic_take_one_call_for_every_eight(backend):
    if backend == "xla":
        pytest.skip("this backend makes no FFI calls")
    job = Job(backend)
    inputs = job.put(round_trip_inputs(job))

    def calls(function):
        text = job.jit(function).lower(*inputs).as_text()
        return re.findall(r"custom_call @jax_ep_[a-z]+_(\w+)", text)

    def quantized(x):
        return jax_ep.Quantized(x.astype(jnp.float8_e4m3fn), x[:, :1])

    one, two = ["plan_and_dispatch"], ["plan_and_dispatch", "dispatch"]
    assert calls(lambda x, i, w: send((quantized(x), i), i, EIGHT, False)) == ["plan", "dispatch"]
    assert calls(lambda x, i, w: send([x[:, :0], *[x] * 8], i, EIGHT, True)) == one
    assert calls(lambda x, i, w: send([x] * 9, i, EIGHT, True)) == two
    assert calls(lambda x, i, w: send((i, x, i), i, EIGHT, True, weights=w)) == two


def test_derivatives_and_vmap_treat_each_leaf_by_itself(backend):
    job = Job(backend)
    x, ids, other = round_trip_inputs(job)
    plan = oracle.plan(ids, 8)
    cts = job.normal(plan.capacity, 8), job.normal(plan.capacity, 2)

    def transforms(x, ids, other, cts):
        def fused(x, other):
            return send((x, ids, other), ids, EIGHT, True)[0]

        made = jax_ep.plan(ids, axis_name=AXIS, **EIGHT)
        _, pull = jax.vjp(lambda *leaves: fused(*leaves)[::2], x, other)
        back = jax.linear_transpose(lambda tree: jax_ep.dispatch(tree, made), (x, other))
        _, tangents = jax.jvp(lambda other: fused(x, other)[::2], (other,), (other,))
        mapped = jax.vmap(fused, (None, 1), (None, None, 1))(x, other)
        return (pull(cts), back(cts)), tangents, mapped

    gradients, tangents, mapped = job.run(transforms, x, ids, other, cts)
    job.assert_close(gradients, [oracle.combine(ct, plan) for ct in cts] * 2)
    rows = [oracle.dispatch(leaf, plan) for leaf in (x, ids, other)]
    job.assert_same(tangents, (np.zeros_like(rows[0]), rows[2]))
    job.assert_same(mapped, rows)


def test_a_leaf_does_not_come_to_vary_over_the_axes_of_another(backend):
    job = Job(backend, mesh=make_mesh((1, jax.device_count()), ("tensor", AXIS)))

    def on_rank(x, ids):
        def total(x):
            rows, plan = send((lax.pcast(x, "tensor", to="varying"), x), ids, EIGHT, True)
            return lax.psum(rows[0].sum(), "tensor") + rows[1].sum(), (rows[1], plan)

        return jax.grad(total, has_aux=True)(x)

    # This raises unless every result is the same along "tensor".
    mapped = jax.shard_map(on_rank, mesh=job.mesh, in_specs=jax.P(AXIS), out_specs=jax.P(AXIS))
    jax.eval_shape(mapped, np.zeros((job.size, 4), np.float32), np.zeros((job.size, 2), np.int32))
