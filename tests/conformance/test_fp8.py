"""`quantize=` and `wire=`. Compiling takes the time, so each program holds many cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ep
from jax_ep import Fp8
from tests.support import oracle
from tests.support.job import AXIS, Job, round_trip_inputs, send

# (dtype, width, format)
FORMATS = [
    (jnp.bfloat16, 256, Fp8()),
    (jnp.bfloat16, 33, Fp8(32, "ue8m0")),
    (jnp.bfloat16, 7, Fp8(64, "float32", "column")),
    (np.float16, 168, Fp8(32, "ue8m0", "packed")),
    (np.float16, 1, Fp8(256, "pow2")),
    (np.float32, 200, Fp8(64, "pow2", "column")),
    (np.float32, 301, Fp8(256, "ue8m0", "column")),
]


def uneven(job, *shape, dtype):
    """Sizes differ between tokens, and within one by enough to reach E4M3's subnormals."""
    powers = job.rng.integers(-18, 8, (job.size, *shape[:-1], 1))
    powers = powers + job.rng.integers(-14, 2, (job.size, *shape))
    return np.ldexp(job.normal(*shape), powers).astype(dtype)


def check_formats(job, ids, formats, **options):
    """Each format with `quantize=`, and as the wire of dispatch and of combine.

    The first is fused with planning both ways. Every other one has weights and an addend.
    """
    plan, (tokens, top_k) = oracle.plan(ids, **options), ids.shape[1:]
    cases = []
    for i, (dtype, width, _) in enumerate(formats):
        x, rows = (
            uneven(job, tokens, width, dtype=dtype),
            uneven(job, *plan.axes, width, dtype=dtype),
        )
        rows[~plan.in_use] = np.nan
        cases.append((x, rows, *((None, None) if i % 2 else (job.normal(tokens, top_k), x))))

    def calls(ids, cases):
        made, results = None, []
        for (x, rows, weights, addend), (_, _, fp8) in zip(cases, formats, strict=True):
            if made is None:
                quantized, _ = send(x, ids, options, True, quantize=fp8)
                wired, made = send(x, ids, options, True, weights=weights, wire=fp8)
            else:
                quantized = jax_ep.dispatch(x, made, quantize=fp8)
                wired = jax_ep.dispatch(x, made, weights, wire=fp8)
            y = jax_ep.combine(rows, made, weights, wire=fp8, addend=addend)
            results.append((quantized, wired, y))
        return made, results

    made, results = job.run(calls, ids, cases)
    job.assert_plan(made, plan)
    for (quantized, wired, y), case, (_, _, fp8) in zip(results, cases, formats, strict=True):
        x, rows, weights, addend = case
        assert isinstance(quantized, jax_ep.Quantized)
        job.assert_same(quantized, oracle.dispatch_quantized(x, plan, fp8))
        job.assert_same(wired, oracle.dispatch(x, plan, weights, fp8))
        job.assert_combined(y, rows, plan, weights, fp8, addend)
    return plan


def test_each_dtype_block_scale_and_layout(backend):
    job = Job(backend, hidden=512, max_tokens=20)
    check_formats(job, job.ids(20, 3, 16), FORMATS, num_experts=16, align=4)


def test_rows_far_wider_than_the_buffers_in_the_batched_layout(backend):
    job = Job(backend, min(16, jax.device_count()), max_tokens=9, hidden=8)
    formats = [(jnp.bfloat16, 20160, Fp8(128, "ue8m0", "packed")), (np.float32, 7001, Fp8(256))]
    check_formats(job, job.ids(9, 3, 16), formats, num_experts=16, expert_capacity=12, align=2)


def test_many_tokens_with_overflow(backend):
    job = Job(backend, max_tokens=1100, hidden=8, num_sms=3)
    formats = [(jnp.bfloat16, 40, Fp8(32)), (np.float16, 7, Fp8(32, "pow2"))]
    plan = check_formats(job, job.ids(1100, 4, 24), formats, num_experts=24, capacity=3000)
    assert plan.fields["num_dropped"].sum() > 0


def test_every_bfloat16_and_every_tie_is_rounded_correctly(backend):
    job = Job(backend, ranks=1)
    every = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    every = np.stack([every, job.rng.permutation(every)]).reshape(1, 2, -1)
    # Each block has its amax, and then the midpoints between E4M3 values or their neighbours.
    steps = np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
    ties = np.float32([448, 0, *(steps[1:] + steps[:-1]) / 2])
    gains = np.float32([1, -1, 2.0**-9, *job.rng.uniform(0.1, 100, 61)])
    ties = (gains[:, None] * ties).view(np.int32) + np.int32([0, 1, -1, 0])[:, None, None]
    ties[..., :2] = ties[0, :, :2]
    x, ids = [every, ties.view(np.float32).reshape(1, 2, -1)], np.zeros((1, 2, 1), np.int32)
    formats = [Fp8(), Fp8(32, "ue8m0")]

    def calls(x, ids):
        plan = jax_ep.plan(ids, num_experts=1, axis_name=AXIS)
        return [jax_ep.dispatch(x, plan, quantize=fp8) for fp8 in formats]

    plan = oracle.plan(ids, 1)
    wanted = [[oracle.dispatch_quantized(leaf, plan, fp8) for leaf in x] for fp8 in formats]
    job.assert_same(job.run(calls, x, ids), wanted)


def test_zeros_stay_zeros_and_inf_and_nan_spoil_only_their_own_block(backend):
    job = Job(backend)
    ids, weights = np.abs(job.ids(6, 3, 16)), job.normal(6, 3)
    plan, fp8 = oracle.plan(ids, 16, align=4), Fp8(32, "pow2")
    clean = job.normal(6, 100, dtype=jnp.bfloat16)
    clean[:, 0, 32:64] = clean[:, 1] = 0
    x = clean.copy()
    x[:, 2, 40], x[:, 3, 99], x[:, 4, 0] = np.inf, np.nan, -np.inf

    def calls(x, ids, weights):
        rows, plan = send(x, ids, {"num_experts": 16, "align": 4}, True)
        quantized = jax_ep.dispatch(x, plan, quantize=fp8)
        wired = jax_ep.dispatch(x, plan, wire=fp8)
        return quantized, wired, jax_ep.combine(rows, plan, weights, wire=fp8)

    quantized, wired, y = job.run(calls, x, ids, weights)
    job.assert_same(quantized, oracle.dispatch_quantized(x, plan, fp8))
    job.assert_same(wired, oracle.dispatch(x, plan, wire=fp8))
    spoilt = oracle.spread(oracle.block_max(~np.isfinite(x[0]), 32), 32, 100)
    assert not np.isfinite(y[:, ~np.isfinite(x[0])]).any()
    assert not y[:, 0, 32:64].any() and not y[:, 1].any()
    y[:, spoilt] = clean[:, spoilt] = 0
    job.assert_combined(y, oracle.dispatch(clean, plan), plan, weights, fp8)


@pytest.mark.parametrize("layout", [{}, {"expert_capacity": 24}], ids=["grouped", "batched"])
def test_other_leaves_are_left_alone_and_an_unwritten_tail_spares_the_padding(backend, layout):
    job = Job(backend)
    ids, x, options = (
        job.ids(9, 2, 16),
        job.normal(9, 40),
        {"num_experts": 16, "align": 8, **layout},
    )
    fp8, plan = Fp8(32), oracle.plan(ids, **options)
    others = [ids, jax_ep.Quantized(*oracle.quantize(x, fp8))]

    def calls(x, others, ids):
        quantized, plan = send((x, others), ids, options, True, quantize=fp8, zero_tail=False)
        return quantized, jax_ep.dispatch((x, others), plan, wire=fp8, zero_tail=False)

    found = job.run(calls, x, others, ids)
    sent = jax.tree.map(lambda leaf: oracle.dispatch(leaf, plan), others)
    wanted = [
        oracle.dispatch_quantized(x, plan, fp8),
        sent,
        oracle.dispatch(x, plan, wire=fp8),
        sent,
    ]
    is_tail = plan.is_tail[job.local]
    for got, leaf in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        got[is_tail] = leaf[job.local][is_tail]
    job.assert_same(found, wanted)


def test_with_nothing_to_send_the_rows_are_quantised_zeros(backend):
    job = Job(backend)
    ids, fp8 = job.ids(0, 2, 8), Fp8(32, "ue8m0", "packed")
    options = {"num_experts": 8, "expert_capacity": 2}

    def call():
        x = jnp.zeros((0, 40)), jnp.zeros((0, 0))
        (rows, narrow), plan = send(x, ids[0], options, True, quantize=fp8)
        assert narrow.scales.shape == (plan.counts.size, 0, 2)
        return rows

    wanted = oracle.dispatch_quantized(job.normal(0, 40), oracle.plan(ids, **options), fp8)
    job.assert_same(job.run(call), wanted)


def test_by_default_every_derivative_is_that_of_the_uncompressed_call(backend):
    job = Job(backend)
    x, ids, weights = round_trip_inputs(job)
    plan, fp8 = oracle.plan(ids, 8), Fp8()
    rows = job.normal(plan.capacity, 8)

    def derivatives(x, ids, weights, rows):
        made = jax_ep.plan(ids, num_experts=8, axis_name=AXIS)

        @jax.checkpoint
        def both(x, rows, weights):
            sent, _ = send(x, ids, {"num_experts": 8}, True, weights=weights, wire=fp8)
            return sent, jax_ep.combine(rows, made, weights, wire=fp8)

        def backward(*primals):
            return jax.vjp(both, *primals)[1]((rows, x))

        primals = (x, rows, weights)
        (sent, _), tangents = jax.jvp(both, primals, primals)
        [back] = jax.linear_transpose(lambda x: jax_ep.dispatch(x, made, weights, wire=fp8), x)(
            rows
        )
        return sent, tangents, jax.jvp(backward, primals, primals), back

    sent, *found = job.run(derivatives, x, ids, weights, rows)
    job.assert_same(sent, oracle.dispatch(x, plan, weights, fp8))
    there, back = oracle.dispatch(x, plan, weights), oracle.combine(rows, plan, weights)
    # The gradients are linear in the primals, so along those they are their own derivatives.
    gradients = (back, there, 2 * oracle.weight_grads(x, rows, plan))
    job.assert_close(found, [(2 * there, 2 * back), gradients, gradients, back])


def test_quantize_can_be_mapped_and_can_sit_beside_a_gradient(backend):
    job = Job(backend)
    ids, x, fp8 = job.ids(5, 2, 8), job.normal(2, 5, 40), Fp8(32, "pow2", "column")

    def loss(x, ids):
        def one(x):
            return send(jax.lax.stop_gradient(x), ids, {"num_experts": 8}, True, quantize=fp8)[0]

        return x.sum(), jax.vmap(one)(x)

    _, found = job.run(jax.grad(loss, has_aux=True), x, ids)
    wanted = [oracle.dispatch_quantized(x[:, i], oracle.plan(ids, 8), fp8) for i in range(2)]
    job.assert_same(found, jax.tree.map(lambda *xs: np.stack(xs, 1), *wanted))
