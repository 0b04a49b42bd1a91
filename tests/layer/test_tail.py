"""`moe` leaves the tail unwritten only if `expert_fn` cannot see it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name

import jax_ep
from jax_ep._src.backends.base import MoveSpec, split_routing
from jax_ep._src.backends.ffi import FfiBackend
from jax_ep._src.backends.xla import XlaBackend
from jax_ep._src.layer import collectives
from tests.support.job import AXIS
from tests.support.layer import assert_close, differentiated, inputs, layer, quick_jit, start

# With these, a layer takes several rounds, one call, and one round of two chunks.
PATHS = [{}, {"capacity_factor": 4}, {"capacity_factor": 4, "chunks": 2}]
CUT = {"gate": P(AXIS, None, "tensor"), "up": P(AXIS, None, "tensor"), "down": P(AXIS, "tensor")}


def gated_inputs():
    ids, (params, x, weights) = inputs()
    return ids, (params | {"gate": params["up"][::-1] / 2}, x, weights)


def gated(params, rows, plan, sizes=None, **options):
    matrices = (params[name] for name in ("gate", "up", "down"))
    sizes = plan.group_sizes if sizes is None else sizes
    return jax_ep.gated_mlp(rows, *matrices, sizes, **{"zero_tail": False} | options)


def biased(params, rows, plan):
    return gated(params, rows, plan, biases=[params[name][:, 0] for name in ("up", "gate", "down")])


def two_products(params, rows, plan):
    inner = jax_ep.ragged_dot(rows, params["up"], plan.group_sizes, zero_tail=False)
    return jax_ep.ragged_dot(checkpoint_name(inner, "inner"), params["down"], plan.group_sizes)


def in_fp8(params, rows, plan):
    return gated(jax.tree.map(jax_ep.quantize_weights, params), rows, plan)


def summed(params, rows, plan):
    return lax.psum(gated(params, rows, plan), "tensor")


def with_own_dispatch(params, rows, plan):
    own = jax_ep.plan(jnp.zeros((1, 1), int), num_experts=4, axis_name=AXIS)
    offset = jax_ep.dispatch(jnp.ones((1, 1)), own).sum()
    return gated(params | {"up": params["up"] + offset}, rows, plan)


def with_custom_derivative(params, rows, plan):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent - cotangent.mean(0),))
    return same(gated(params, rows, plan))


def as_cotangent(params, rows, plan):
    pull = jax.vjp(lambda x: gated(params, x, plan), jnp.ones_like(rows))[1]
    return pull(rows)[0]


IGNORE_THE_TAIL = {
    "gated_mlp": gated,
    "default zero_tail": functools.partial(gated, zero_tail=True),
    "biases": biased,
    "activation": functools.partial(gated, activation=lambda g, u: jax.nn.gelu(g) * u),
    "ragged_dot": two_products,
    "casts": lambda p, x, plan: gated(p, x.astype(jnp.bfloat16), plan).astype(jnp.float16),
    "jit and checkpoint": jax.jit(jax.checkpoint(gated)),
}
MAY_SEE_THE_TAIL = {
    "dense matmul": lambda p, x, plan: gated(p, x @ p["up"][0, :, :4], plan),
    "sum over rows": lambda p, x, plan: gated(p | {"up": p["up"] + x.sum()}, x, plan),
    "scaled result": lambda p, x, plan: gated(p, x, plan) * p["up"][0, 0, 0],
    "scaled under jit": jax.jit(lambda p, x, plan: gated(p, x, plan) * p["up"][0, 0, 0]),
    "other rows": lambda p, x, plan: gated(p, jnp.broadcast_to(p["down"][0, 0], x.shape), plan),
    "larger groups": lambda p, x, plan: gated(p, x, plan, plan.group_sizes + 1),
    "counts": lambda p, x, plan: gated(p, x, plan, plan.counts),
    "narrowed sizes": lambda p, x, plan: gated(p, x, plan, plan.group_sizes.astype(jnp.int8)),
    "other sizes in ragged_dot": lambda p, x, plan: jax_ep.ragged_dot(x, p["up"], plan.counts),
    "psum over ranks": lambda p, x, plan: lax.psum(gated(p, x, plan), AXIS),
    "loop": lambda p, x, plan: lax.fori_loop(0, 2, lambda _, x: gated(p, x, plan), x),
    "custom derivative": with_custom_derivative,
    "own dispatch": with_own_dispatch,
    "rows as a cotangent": as_cotangent,
}


def zero_tails(jaxpr):
    """The `zero_tail` of each exchange, but for those that copy experts."""
    for equation in jaxpr.eqns:
        spec = equation.params.get("spec")
        if isinstance(spec, MoveSpec) and not spec.shares_choices:
            yield spec.zero_tail
        for inner in collectives._inner_jaxprs(equation):
            yield from zero_tails(inner)


def zeroing(expert_fn, transform=differentiated, **options):
    ids, arrays = gated_inputs()
    function = transform(functools.partial(layer, expert_fn=expert_fn, **options))
    return set(zero_tails(function.trace(ids, *arrays).jaxpr))


@pytest.mark.parametrize("name", IGNORE_THE_TAIL)
def test_grouped_matmuls_get_no_zeros(name):
    start()
    assert zeroing(IGNORE_THE_TAIL[name]) == {False}


@pytest.mark.parametrize("name", MAY_SEE_THE_TAIL)
def test_other_experts_get_zeros(name):
    start()
    assert zeroing(MAY_SEE_THE_TAIL[name], jax.jit) == {True}


@pytest.mark.parametrize("options", [*PATHS, {"chunks": 2, "spare": 1}], ids=str)
def test_each_path_decides_for_both_passes(options):
    start()
    assert zeroing(gated, **options) == {False}
    assert zeroing(MAY_SEE_THE_TAIL["scaled result"], **options) == {True}


def test_one_chunk_that_sees_the_tail_is_enough_and_each_is_traced_once():
    start()
    functions = [gated, MAY_SEE_THE_TAIL["sum over rows"], gated]
    assert zeroing(lambda *xs: functions.pop()(*xs), chunks=3) == {True}
    assert not functions


def test_rows_that_serve_as_a_bias_get_zeros():
    """A round has as many rows here as a rank has experts, so the shapes allow it."""
    start()

    def expert_fn(params, rows, plan):
        return gated(params, rows, plan, biases=(None, None, rows))

    assert zeroing(expert_fn, jax.jit, capacity_factor=0.01) == {True}


@pytest.mark.parametrize("check", [jax.debug_nans, jax.debug_infs])
def test_jaxs_own_checks_get_zeros(check):
    start()
    with check(True):
        assert zeroing(gated, jax.jit) == {True}


def test_a_psum_gets_no_zeros_only_if_the_types_show_equal_groups():
    start((2, 2), (AXIS, "tensor"))
    assert zeroing(summed, param_specs=CUT) == {False}
    assert zeroing(summed, param_specs=CUT, check_vma=False) == {True}


@pytest.fixture
def nan_tails(monkeypatch):
    """Makes the backends put NaN into each tail that they need not write. It lists those calls."""
    calls = []

    def with_nan(rows, routing, spec):
        if spec.zero_tail or spec.shares_choices:
            return rows
        calls.append(spec)
        is_tail = jnp.arange(spec.capacity)[:, None] >= routing.gaps[-1, 1]
        return [jnp.where(is_tail, jnp.full_like(x, np.nan), x) for x in rows]

    def dispatch(backend, original, routing, leaves, weights, expert_output, spec):
        results = original(backend, routing, leaves, weights, expert_output, spec)
        count = len(results) - (expert_output is not None)
        return [*with_nan(results[:count], routing, spec), *results[count:]]

    def plan_and_dispatch(backend, ids, leaves, weights, plan, spec):
        arrays = backend.plan(ids, plan)
        return [*arrays, *backend.dispatch(split_routing(arrays)[0], leaves, weights, None, spec)]

    for kind in (FfiBackend, XlaBackend):
        monkeypatch.setattr(kind, "dispatch", functools.partialmethod(dispatch, kind.dispatch))
        monkeypatch.setattr(kind, "plan_and_dispatch", plan_and_dispatch)
    jax.clear_caches()
    yield calls
    jax.clear_caches()


def dense(ids, params, x, weights, bias=0):
    def product(rows, name):
        w = params[name][ids]
        return jnp.einsum("tki,tkio->tko", rows, w)

    up, gate, down = (bias * params[name][ids, 0] for name in ("up", "gate", "down"))
    rows = jnp.broadcast_to(x[:, None], (*ids.shape, x.shape[1]))
    inner = jax.nn.silu(product(rows, "gate") + up) * (product(rows, "up") + gate)
    return jnp.einsum("tkh,tk->th", product(inner, "down") + down, weights * (ids >= 0))


def assert_dense(function, wanted, transform=differentiated):
    ids, arrays = gated_inputs()
    assert_close(transform(function)(ids, *arrays), transform(wanted)(ids, *arrays))


@pytest.mark.parametrize("options", [*PATHS, {"chunks": 2, "spare": 1, "align": 4}], ids=str)
def test_nan_in_the_tail_reaches_no_result_or_gradient(nan_tails, options):
    start()
    function = functools.partial(layer, expert_fn=biased, **options)
    assert_dense(function, functools.partial(dense, bias=1))
    assert nan_tails


def test_nan_in_the_tail_passes_no_psum_scan_or_checkpoint(nan_tails):
    start((2, 2), (AXIS, "tensor"))

    def twice(function):
        def layers(ids, params, x, weights):
            step = jax.checkpoint(lambda x, _: (jnp.tanh(function(ids, params, x, weights)), None))
            return lax.scan(step, x / 4, length=2)[0]

        return differentiated(layers)

    assert_dense(functools.partial(layer, expert_fn=summed, param_specs=CUT), dense, twice)
    assert nan_tails


def test_nan_in_the_tail_reaches_no_tangent_or_second_derivative(nan_tails):
    start()

    def second(function):
        def first(ids, *arrays):
            y, pull = jax.vjp(functools.partial(function, ids), *arrays)
            return y, pull(y)

        return quick_jit(lambda ids, *xs: jax.jvp(functools.partial(first, ids), xs, xs))

    function = functools.partial(layer, expert_fn=biased, capacity_factor=4)
    assert_dense(function, functools.partial(dense, bias=1), second)
    assert nan_tails


@pytest.mark.parametrize("options", [{}, {"quantize": jax_ep.Fp8()}], ids=["floats", "Quantized"])
def test_nan_in_the_tail_changes_no_bit_in_fp8(nan_tails, options):
    start()
    ids, arrays = gated_inputs()

    def run(expert_fn):
        return quick_jit(functools.partial(layer, expert_fn=expert_fn, **options))(ids, *arrays)

    wanted = run(lambda *xs: in_fp8(*xs) * 1)
    assert not nan_tails and np.isfinite(wanted).all()
    np.testing.assert_array_equal(run(in_fp8), wanted)
    assert nan_tails


@pytest.mark.parametrize(
    "options",
    [{"wire": jax_ep.Fp8(gradients=True)}, {"weights_on": "input"}],
    ids=["wire", "input"],
)
def test_nan_in_the_tail_changes_no_gradient_of_other_exchanges(nan_tails, options):
    start()
    with_zeros = functools.partial(layer, expert_fn=lambda *xs: gated(*xs) * 1, **options)
    assert_dense(functools.partial(layer, expert_fn=gated, **options), with_zeros)
    assert nan_tails
