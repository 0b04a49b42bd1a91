"""`wire=Fp8(gradients=True)`. Compiling takes the time, so each program holds many cases."""

import functools
import math
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ep
from jax_ep import Fp8
from jax_ep._src.runtime import status
from tests.support import oracle
from tests.support.job import AXIS, Job, from_all, round_trip_inputs, send


def assert_sent_cotangents(job, found, dy, plan, weights, fp8):
    job.assert_same(found, oracle.dispatch(dy, plan, weights, fp8, oracle.COTANGENT_FLOOR))


def assert_summed_cotangents(job, found, drows, plan, weights, fp8):
    nodes, floor = jax_ep.info().num_nodes or 1, oracle.COTANGENT_FLOOR
    bound = oracle.combine_bound(drows, plan, weights, fp8, None, nodes, floor)
    assert found.dtype == drows.dtype
    job.assert_within(found, oracle.combine(drows, plan, weights), bound)


def assert_weight_grads(job, found, sent, rows, plan, fp8):
    """Nothing is rounded but what was sent."""
    arrived = oracle.rounded(sent, fp8, oracle.COTANGENT_FLOOR)
    bound = 1e-5 * oracle.weight_grads(np.abs(arrived), np.abs(rows), plan)
    job.assert_within(found, oracle.weight_grads(arrived, rows, plan), bound)


@pytest.mark.parametrize("halves", [False, True], ids=["whole", "halves"])
def test_cotangents_of_any_size(backend, halves):
    job = Job(backend, hidden=256, max_tokens=12)
    options = {"num_experts": 16, "align": 2, **({"expert_capacity": 12} if halves else {})}
    ids = job.ids(12, 3, 16)
    plan = oracle.plan(ids, **options)
    # (dtype, width, format, the size of the cotangents, whether there are weights)
    formats = [
        (jnp.bfloat16, 256, Fp8(gradients=True), 1e-8, True),
        (jnp.bfloat16, 40, Fp8(32, "ue8m0", gradients=True), 1e-14, False),
        (np.float16, 33, Fp8(32, "pow2", gradients=True), 1e-6, True),
        (np.float32, 72, Fp8(64, gradients=True), 1e30, True),
    ][not halves :: 2]
    cases = []
    for dtype, width, _, size, is_weighted in formats:
        weights = np.where(plan.kept, job.normal(12, 3), np.float32(np.nan))
        weights[:, 0] = 0
        primals = job.normal(12, width, dtype=dtype), job.rows(plan, width, dtype=dtype)
        cotangents = [
            (size * a).astype(dtype) for a in (job.rows(plan, width), job.normal(12, width))
        ]
        cases.append((*primals, weights if is_weighted else None, *cotangents))

    def gradients(made, fp8, x, rows, weights, drows, dy):
        def both(x, rows, before, after):
            if not halves:
                sent = jax_ep.dispatch(x, made, before, wire=fp8)
                return sent, jax_ep.combine(rows, made, after, wire=fp8)
            sent = jax_ep.dispatch_start(x, made, before, wire=fp8)
            y = jax_ep.combine_start(rows, made, after, wire=fp8)
            return jax_ep.dispatch_finish(sent), jax_ep.combine_finish(y)

        (sent, _), pull = jax.vjp(both, x, rows, weights, weights)
        return sent, *pull((drows, dy))

    def calls(ids, cases):
        made = jax_ep.plan(ids, axis_name=AXIS, **options)
        return [gradients(made, f[2], *case) for f, case in zip(formats, cases, strict=True)]

    for found, case, (_, _, fp8, *_) in zip(
        job.run(calls, ids, cases), cases, formats, strict=True
    ):
        (sent, dx, sent_dy, dbefore, dafter), (x, rows, weights, drows, dy) = found, case
        job.assert_same(sent, oracle.dispatch(x, plan, weights, fp8))
        assert_summed_cotangents(job, dx, drows, plan, weights, fp8)
        assert_sent_cotangents(job, sent_dy, dy, plan, weights, fp8)
        if weights is not None:
            assert_weight_grads(job, dbefore, x, drows, plan, fp8)
            assert_weight_grads(job, dafter, dy, rows, plan, fp8)


def test_under_other_transformations(backend):
    """Tangents travel uncompressed, also those of a gradient. Every transpose is in FP8."""
    job = Job(backend)
    dy, ids, weights = round_trip_inputs(job)
    plan, fp8 = oracle.plan(ids, 8), Fp8(gradients=True)
    rows = job.normal(plan.capacity, 8)

    def derivatives(dy, ids, weights, rows):
        def sent(x):
            return send(x, ids, {"num_experts": 8}, True, weights=weights, wire=fp8)

        made = sent(dy)[1]

        def combine(rows, weights):
            return jax_ep.combine(rows, made, weights, wire=fp8)

        def scanned(*stacks):
            return jax.lax.scan(lambda _, one: (None, combine(*one)), None, stacks)[1]

        def twice(a):
            return jnp.stack([a, -a])

        def pull(dy):
            return jax.vjp(jax.checkpoint(combine), rows, weights)[1](dy)

        return {
            "tangent": jax.jvp(combine, (rows, weights), (rows, weights))[1],
            "fused": jax.vjp(lambda x: sent(x)[0], dy)[1](rows)[0],
            "transposed": jax.linear_transpose(lambda rows: combine(rows, weights), rows)(dy)[0],
            "mapped": jax.vmap(pull)(twice(dy)),
            "scanned": jax.vjp(scanned, *jax.tree.map(twice, (rows, weights)))[1](twice(dy)),
            "forward over reverse": jax.jvp(pull, (dy,), (dy,)),
            "reverse over reverse": jax.vjp(pull, dy)[1]((rows, weights))[0],
        }

    found = job.run(derivatives, dy, ids, weights, rows)
    job.assert_close(found["tangent"], 2 * oracle.combine(rows, plan, weights))
    assert_summed_cotangents(job, found["fused"], rows, plan, weights, fp8)
    assert_sent_cotangents(job, found["transposed"], dy, plan, weights, fp8)
    gradients, tangents = found["forward over reverse"]
    mapped, scanned = [a[:, 1] for a in found["mapped"]], [a[:, 0] for a in found["scanned"]]
    for (drows, dweights), sent in [(gradients, dy), (mapped, -dy), (scanned, dy)]:
        assert_sent_cotangents(job, drows, sent, plan, weights, fp8)
        assert_weight_grads(job, dweights, sent, rows, plan, fp8)
    exact = oracle.dispatch(dy, plan, weights), oracle.weight_grads(dy, rows, plan)
    job.assert_close(tangents, exact)
    # Its two terms are equal.
    assert_summed_cotangents(job, found["reverse over reverse"] / 2, rows, plan, weights, fp8)


@pytest.mark.parametrize("extras", [{}, {"chunks": 2, "spare": 1}], ids=["plain", "chunks-spare"])
def test_through_the_rounds_of_moe(backend, extras):
    job = Job(backend)
    x, ids, weights = round_trip_inputs(job, hidden=64)
    ids[:, :, 0] = 0
    params, dy = 1 + job.normal(8, 1) ** 2, 1e-8 * job.normal(12, 64)

    def gradients(params, x, ids, weights, dy):
        def layer(wire, params, x, weights):
            def scale(params, rows, plan):
                return rows * params[plan.row_expert]

            options = {"axis_name": AXIS, "capacity_factor": 0.5, "wire": wire}
            return jax_ep.moe(scale, params, x, ids, weights, **options, **extras)

        return [
            jax.vjp(functools.partial(layer, wire), params, x, weights)[1](dy)[1:]
            for wire in (None, Fp8(gradients=True))
        ]

    for exact, found in zip(*job.run(gradients, params, x, ids, weights, dy), strict=True):
        assert 0.01 < np.linalg.norm(1e8 * (found - exact)) / np.linalg.norm(1e8 * exact) < 0.08


def test_the_backward_pass_sends_as_many_bytes_as_the_forward_pass(backend, several_ranks):
    # A direct combine of fewer tokens would blur the ratios, and so would the headers that many
    # channels send between nodes.
    tokens, hidden = 32, 2048
    job = Job(backend, hidden=hidden, num_sms=2)
    x, ids, weights = round_trip_inputs(job, tokens, hidden)
    x = x.astype(jnp.bfloat16)

    def count(wire, backward):
        def step(x, ids, weights):
            def layer(x, weights):
                rows, plan = send(x, ids, {"num_experts": 8}, False, wire=wire)
                return jax_ep.combine(rows, plan, weights, wire=wire)

            y, pull = jax.vjp(layer, x, weights)
            return (y, pull(y)) if backward else y

        if backend == "xla":
            text = job.jit(step).lower(*job.put((x, ids, weights))).as_text()
            results = re.findall(r'"stablehlo\.all_\w+".*-> tensor<([\dx]+)xu?i(\d+)>', text)
            return sum(math.prod(map(int, shape.split("x"))) * int(b) // 8 for shape, b in results)
        before = status.bytes_between_ranks() + status.bytes_between_nodes()
        job.run(step, x, ids, weights)
        return sum(from_all(status.bytes_between_ranks() + status.bytes_between_nodes() - before))

    forward = count(Fp8(), False)
    assert (count(Fp8(gradients=True), True) - forward) / forward == pytest.approx(1, abs=0.05)
    assert (count(Fp8(), True) - forward) / forward == pytest.approx(2 / (1 + 4 / 128), abs=0.1)


def test_quantize_has_no_derivative_even_with_gradients(backend):
    job = Job(backend)

    def total(x, ids):
        rows, _ = send(x, ids, {"num_experts": 8}, True, quantize=Fp8(gradients=True))
        return rows.scales.sum()

    with pytest.raises(jax_ep.Error, match="quantize= cannot be differentiated"):
        job.run(jax.grad(total), *round_trip_inputs(job)[:2])


def test_gradients_must_be_true_or_false():
    with pytest.raises(TypeError, match="gradients is 'yes'; pass True or False"):
        Fp8(gradients="yes")


def test_a_format_pickled_by_the_first_release_leaves_gradients_alone():
    saved = pickle.loads(
        b"ccopy_reg\n_reconstructor\np0\n(cjax_ep._src.fp8\nFp8\np1\nc__builtin__\nobject\np2\n"
        b"Ntp3\nRp4\n(dp5\nVblock\np6\nI32\nsVscale\np7\nVue8m0\np8\nsVlayout\np9\nVpacked\np10\nsb."
    )
    assert {saved} == {Fp8(32, "ue8m0", "packed", gradients=False)}
