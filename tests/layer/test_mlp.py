"""`Mlp` gives the dense model's results, with no zeros in the tail and on any cut of F."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jax_ep
from jax_ep._src.backends.base import split_routing
from jax_ep._src.backends.ffi import FfiBackend
from jax_ep._src.layer import exchange
from tests.experts import checkpoints
from tests.support.commands import JAX_EP, needs_gpu, run
from tests.support.job import AXIS
from tests.support.layer import (
    EXPLICIT,
    assert_close,
    dense,
    dense_mlp,
    differentiated,
    inputs,
    layer,
    mlp_inputs,
    mlp_specs,
    put,
    quick_jit,
    start,
)

CUT = mlp_specs("tensor")
with_mlp = functools.partial(layer, expert_fn=jax_ep.Mlp())


@pytest.fixture
def in_rounds(monkeypatch):
    """Makes `capacity_factor` count even for the few rows of a test."""
    monkeypatch.setattr(exchange, "_MOST_DECODE_ROWS", 0)


@pytest.fixture
def nan_tails(monkeypatch, in_rounds):
    """Makes the backend put NaN into each tail that it need not write. It lists those calls."""
    calls, original = [], FfiBackend.dispatch

    def dispatch(backend, routing, leaves, weights, expert_output, spec):
        results = original(backend, routing, leaves, weights, expert_output, spec)
        if spec.zero_tail or spec.shares_choices:
            return results
        calls.append(spec)
        plain = dataclasses.replace(spec.with_fp8(None), zero_tail=True, quantize=False)
        ones = jnp.ones((len(leaves[0]), 1), jnp.float32)
        [is_row] = original(backend, routing, [ones], None, None, plain)
        count = len(results) - (expert_output is not None)
        rows = [jnp.where(is_row == 1, x, jnp.full_like(x, np.nan)) for x in results[:count]]
        return [*rows, *results[count:]]

    def plan_and_dispatch(backend, ids, leaves, weights, plan, spec):
        arrays = backend.plan(ids, plan)
        return [*arrays, *backend.dispatch(split_routing(arrays)[0], leaves, weights, None, spec)]

    monkeypatch.setattr(FfiBackend, "dispatch", dispatch)
    monkeypatch.setattr(FfiBackend, "plan_and_dispatch", plan_and_dispatch)
    return calls


@functools.cache
def dense_results():
    ids, arrays = mlp_inputs()
    return differentiated(dense_mlp)(ids, *arrays)


def assert_dense(**options):
    ids, arrays = mlp_inputs()
    found = differentiated(functools.partial(with_mlp, **options))(ids, *arrays)
    assert_close(found, dense_results())


@pytest.mark.parametrize(
    "options", [{}, {"capacity_factor": 4}, {"chunks": 2, "spare": 1}], ids=str
)
def test_nan_in_the_tail_reaches_no_result_or_gradient(nan_tails, options):
    start()
    assert_dense(**options)
    assert nan_tails


def test_with_no_gate():
    start()
    ids, arrays = inputs()
    found = differentiated(functools.partial(layer, expert_fn=jax_ep.Mlp(jnp.tanh)))(ids, *arrays)
    assert_close(found, differentiated(dense)(ids, *arrays))


@pytest.mark.parametrize(
    "activation",
    [
        lambda g, u: jax.nn.softmax(g) * u,
        lambda g, u: g * u * lax.rsqrt(jnp.mean((g * u) ** 2, axis=-1, keepdims=True)),
    ],
    ids=["softmax", "norm"],
)
def test_an_activation_that_needs_whole_rows_is_refused_if_f_is_cut(activation):
    start((2, 2), (AXIS, "tensor"))
    ids, arrays = mlp_inputs()
    run = functools.partial(layer, ids, *arrays, expert_fn=jax_ep.Mlp(activation))
    assert jax.eval_shape(run).shape == arrays[1].shape
    with pytest.raises(jax_ep.Error, match=r"cut along F.*must be elementwise"):
        jax.eval_shape(functools.partial(run, param_specs=CUT))


def test_an_elementwise_activation_that_is_not_fused_can_be_cut_along_f():
    start((2, 2), (AXIS, "tensor"))
    ids, arrays = mlp_inputs()
    experts = jax_ep.Mlp(lambda g, u: jnp.sin(g * jnp.ones(1)) * u)
    run = functools.partial(layer, expert_fn=experts)
    cut = quick_jit(functools.partial(run, param_specs=CUT))(ids, *arrays)
    assert_close(cut, quick_jit(run)(ids, *arrays))


def test_packed_weights_are_cut_along_f_and_copied_to_spare_slots():
    start((2, 2), (AXIS, "tensor"))
    ids, (_, x, weights) = mlp_inputs()
    shapes = {"gate": (64, 256), "up": (64, 256), "down": (256, 64)}
    pairs = {name: checkpoints.packed("mxfp4", 4, *shape) for name, shape in shapes.items()}
    options = {"param_specs": {name: CUT[name] for name in shapes}, "spare": 1}

    def results(which):
        params = {name: pair[which] for name, pair in pairs.items()}
        function = differentiated(lambda ids, *xs: with_mlp(ids, params, *xs, **options))
        return function(ids, np.resize(x, (len(x), 64)), weights)

    assert_close(results(0), results(1))


def test_other_experts_get_zeros_and_may_call_an_mlp(nan_tails):
    class Scaled(jax_ep.Mlp):
        def __call__(self, params, rows, plan):
            return super().__call__(params, rows + 0 * rows.sum(0), plan)

    start()
    assert_dense(expert_fn=Scaled(), capacity_factor=4)
    assert not nan_tails


@pytest.mark.parametrize("check", [jax.debug_nans, jax.debug_infs])
def test_jaxs_own_checks_get_zeros(nan_tails, check):
    start()
    ids, arrays = mlp_inputs()
    with check(True):
        quick_jit(with_mlp).lower(ids, *arrays)
    assert not nan_tails


def test_an_activation_may_close_over_a_parameter(nan_tails):
    start()
    ids, arrays = mlp_inputs()

    def activation(slope):
        return lambda g, u: jnp.tanh(slope * g) * u

    found = differentiated(lambda ids, s: layer(ids, *arrays, jax_ep.Mlp(activation(s))))(ids, 0.5)
    wanted = differentiated(lambda ids, s: dense_mlp(ids, *arrays, activation(s)))(ids, 0.5)
    assert_close(found, wanted)


@pytest.mark.parametrize("capacity_factor", [4, 0.75], ids=["one round", "several"])
def test_nan_in_the_tail_reaches_no_tangent_or_second_derivative(nan_tails, capacity_factor):
    start()
    ids, arrays = mlp_inputs()

    def second(function):
        def first(*arrays):
            y, pull = jax.vjp(functools.partial(function, ids), *arrays)
            return y, pull(y)

        return quick_jit(lambda *xs: jax.jvp(first, xs, xs))(*arrays)

    ours = functools.partial(with_mlp, capacity_factor=capacity_factor)
    assert_close(second(ours), second(dense_mlp))
    assert nan_tails


@pytest.mark.parametrize("options", [{}, {"quantize": jax_ep.Fp8()}], ids=["floats", "Quantized"])
def test_nan_in_the_tail_changes_no_bit_in_fp8(nan_tails, options):
    start()
    ids, (params, *arrays) = mlp_inputs()
    params = {name: jax_ep.quantize_weights(params[name]) for name in ("gate", "up", "down")}

    def run(expert_fn):
        function = functools.partial(layer, expert_fn=expert_fn, **options)
        return quick_jit(function)(ids, params, *arrays)

    wanted = run(lambda *xs: jax_ep.Mlp()(*xs))
    assert not nan_tails and np.isfinite(wanted).all()
    np.testing.assert_array_equal(run(jax_ep.Mlp()), wanted)
    assert nan_tails


@pytest.mark.parametrize(
    "options",
    [{"wire": jax_ep.Fp8(gradients=True)}, {"weights_on": "input"}],
    ids=["wire", "input"],
)
def test_nan_in_the_tail_changes_no_gradient_of_other_exchanges(nan_tails, options):
    start()
    ids, arrays = mlp_inputs()
    found, wanted = (
        differentiated(functools.partial(layer, expert_fn=one, capacity_factor=4, **options))
        for one in (jax_ep.Mlp(), lambda *xs: jax_ep.Mlp()(*xs))
    )
    assert_close(found(ids, *arrays), wanted(ids, *arrays))
    assert nan_tails


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"token_spec": P((AXIS, "tensor")), "check_vma": False},
        {"out_spec": P(AXIS, "tensor"), "param_specs": CUT | {"down_bias": P(AXIS, "tensor")}},
        {"token_spec": P(AXIS, "tensor"), "param_specs": P(AXIS, "tensor"), "capacity_factor": 2},
    ],
    ids=["tensor", "sequence", "scattered", "other cuts are gathered"],
)
def test_the_parts_of_f_are_summed_and_the_bias_is_added_once(nan_tails, options):
    start((2, 2), (AXIS, "tensor"), EXPLICIT, max_tokens=16)
    assert_dense(**{"param_specs": CUT} | options)
    assert nan_tails


def test_the_sum_is_of_tokens_and_not_of_rows(in_rounds):
    start((2, 2), (AXIS, "tensor"))
    ids, (params, *arrays) = mlp_inputs()

    def function(ids, *arrays):
        return with_mlp(ids, params, *arrays, param_specs=CUT)

    text = differentiated(function).lower(ids, *arrays).compile().as_text()
    sums = [line.split(" all-reduce(")[0] for line in text.split("\n") if " all-reduce(" in line]
    assert sum("f32[16,4]" in line for line in sums) == 2
    assert not any("f32[24," in line for line in sums)


def test_in_a_scan_of_checkpoints_with_a_tensor_axis():
    start((2, 2), (AXIS, "tensor"))
    ids, arrays = mlp_inputs()

    def twice(function, ids, params, x, weights):
        def step(x, ids):
            return jnp.tanh(function(ids, params, x, weights) / 8), None

        return lax.scan(jax.checkpoint(step), x, jnp.stack([ids, ids[::-1]]))[0]

    found, wanted = (
        differentiated(functools.partial(twice, function))(ids, *arrays)
        for function in (functools.partial(with_mlp, param_specs=CUT), dense_mlp)
    )
    assert_close(found, wanted)


def test_inside_shard_map_the_specs_say_what_is_cut():
    mesh = start((2, 2), (AXIS, "tensor"))
    ids, arrays = mlp_inputs()

    def inside(cut, tokens, **options):
        function = functools.partial(with_mlp, param_specs=cut, **options)
        specs = {"in_specs": (tokens, cut, tokens, tokens), "out_specs": tokens}
        return jax.shard_map(function, mesh=mesh, **specs)

    assert_close(differentiated(inside(CUT, P(AXIS)))(ids, *arrays), dense_results())
    with pytest.raises(jax_ep.Error, match="tokens may differ"):
        jax.eval_shape(inside(CUT, P((AXIS, "tensor"))), ids, *arrays)
    with pytest.raises(jax_ep.Error, match=r"param_specs\['down'\] .* Mlp needs"):
        jax.eval_shape(inside(CUT | {"down": P(AXIS, None, "tensor")}, P(AXIS)), ids, *arrays)


def test_fp8_weights_that_are_cut_inside_a_block_are_refused():
    """Each half of 704 has three scales, as a width of 352 would."""
    start((1, 2), (AXIS, "tensor"))
    shapes = {"gate": (1, 4, 704), "up": (1, 4, 704), "down": (1, 704, 4)}
    params = {name: jax_ep.quantize_weights(jnp.ones(shape)) for name, shape in shapes.items()}
    ids, (_, x, weights) = mlp_inputs(1)
    with pytest.raises(jax_ep.Error, match="wrong scales"):
        with_mlp(ids, params, x, weights, param_specs={name: CUT[name] for name in shapes})


@pytest.mark.parametrize(("tokens", "loops"), [(1024, False), (1025, True)])
def test_few_rows_take_one_round_with_no_loop(tokens, loops):
    mesh = start(max_tokens=tokens)
    _, (params, x, _) = mlp_inputs()
    ids, x = np.zeros((4 * tokens, 2), np.int32), np.resize(x, (4 * tokens, 4))
    function = functools.partial(jax_ep.moe, jax_ep.Mlp(), axis_name=AXIS)
    text = jax.jit(function).lower(*put(mesh, (params, x, ids), P(AXIS)), None).as_text()
    assert ("jax_ep_host_max" in text, "plan_and_dispatch" in text) == (loops, not loops)


@pytest.mark.parametrize(
    "params", [[np.ones(4)], {"up": np.ones(4)}, dict.fromkeys("ab", np.ones(4))]
)
def test_other_parameters_are_refused(params):
    start()
    ids, (_, x, weights) = mlp_inputs()
    with pytest.raises(jax_ep.Error, match="Mlp takes a dict of"):
        with_mlp(ids, params, x, weights)
    with pytest.raises(jax_ep.Error, match="Mlp takes a dict of"):
        jax_ep.Mlp()(params, x, None)


@pytest.mark.parametrize("ranks", [pytest.param(ranks, marks=needs_gpu) for ranks in (1, 2)])
def test_a_decode_step_is_one_cuda_graph_and_the_host_reads_nothing(ranks):
    command = ["launch", "-n", ranks, "--platform", "gpu", "-m", "tests.layer.decode_graph"]
    output = run(*JAX_EP, *command, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    # JAX itself launches a host function, which marks the step's results as ready.
    assert output.count("{'cuGraphLaunch': 1.0, 'cuLaunchHostFunc': 1.0}") == ranks, output
