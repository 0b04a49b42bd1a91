"""What a differentiated `Mlp` keeps, repeats and sends."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, NamedSharding

import jax_ep
from jax_ep._src.backends.ffi import FfiBackend
from jax_ep._src.layer import exchange, mlp
from tests.experts.training import distances
from tests.support.job import AXIS
from tests.support.layer import (
    AUTO,
    dense_mlp,
    differentiated,
    layer,
    mlp_inputs,
    mlp_specs,
    put,
    quick_jit,
    start,
)

T, H, F, K = 2048, 512, 128, 2
FP8 = jax_ep.Fp8()
HIDDEN = jax.checkpoint_policies.save_only_these_names("jax_ep_hidden")


def on_gpus(compute=None, **options):
    """A layer on two ranks that are not there, and the types of its arrays."""
    mesh = AbstractMesh((2,), (AXIS,), (AUTO,))
    jax_ep.init(mesh, AXIS, backend="cuda", compile_only=True, max_tokens=T, hidden=H, top_k=K)

    def like(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(AXIS)))

    def function(params, x, weights):
        arrays = params, x, weights.astype(int), weights
        return jax_ep.moe(jax_ep.Mlp(compute=compute), *arrays, axis_name=AXIS, **options)

    params = {"gate": like(4, H, F), "up": like(4, H, F), "down": like(4, F, H)}
    return function, (params, like(2 * T, H), like(2 * T, K, dtype=jnp.float32))


@pytest.mark.parametrize("policy", [None, HIDDEN], ids=["all", "hidden"])
def test_the_experts_results_are_not_kept(monkeypatch, policy):
    monkeypatch.setattr(exchange, "_MOST_DECODE_ROWS", 0)
    function, types = on_gpus(capacity_factor=1.5)
    function = jax.checkpoint(function, policy=policy) if policy else function
    kept = jax.tree.leaves(jax.eval_shape(lambda *xs: jax.vjp(function, *xs)[1], *types))
    rows = 2 * 1.5 * T * K
    widths = sorted(one.size / rows for one in kept if rows in (len(one), np.prod(one.shape[:2])))
    assert [width for width in widths if width > 1] == [F, F] + [H] * (policy is None)


@pytest.mark.parametrize("options", [{}, {"capacity_factor": 1.5}], ids=["one round", "rounds"])
def test_a_checkpoint_repeats_no_combine(monkeypatch, options):
    monkeypatch.setattr(exchange, "_MOST_DECODE_ROWS", 0)
    function, types = on_gpus(**options)
    gradient = jax.value_and_grad(lambda *xs: jax.checkpoint(function)(*xs).sum(), (0, 1, 2))
    text = str(jax.make_jaxpr(gradient)(*types))
    # Those of y and of the gradient of x; and the same in the loops of later rounds.
    assert len(re.findall(r"\bjax_ep_combine\[", text)) == (4 if options else 2)


@pytest.fixture
def formats(monkeypatch):
    """Counts the exchanges of whole rows by their kind, their format and whether they overlap."""
    found = collections.Counter()

    def counted(name, original, backend, routing, rows, *others):
        if jax.tree.leaves(rows)[0].shape[1] > 2:
            spec = others[-1]
            found[name, "quantize" if spec.quantize else spec.fp8_block > 0, spec.overlap] += 1
        return original(backend, routing, rows, *others)

    for name in ("dispatch", "combine"):
        method = functools.partial(counted, name, getattr(FfiBackend, name))
        monkeypatch.setattr(FfiBackend, name, lambda *xs, method=method: method(*xs))
    return found


@pytest.mark.parametrize("wire", [None, jax_ep.Fp8(gradients=True)], ids=["no wire", "wire"])
def test_in_fp8_tokens_and_cotangents_arrive_as_they_travel(formats, wire):
    function, types = on_gpus(FP8, wire=wire, chunks=2, on_overflow="drop")
    gradient = jax.jit(jax.value_and_grad(lambda *xs: function(*xs).sum(), (0, 1, 2)))
    text = gradient.trace(*types).lower(lowering_platforms=("cuda",)).as_text()
    in_fp8 = wire is not None
    assert formats == {
        **{("dispatch", "quantize", True): 3, ("dispatch", "quantize", False): 1},
        **{("combine", in_fp8, True): 3, ("combine", in_fp8, False): 1},
    }
    assert text.count("_start(") == 6


@pytest.mark.parametrize(
    ("shape", "options"),
    [((4, 1), {"chunks": 2, "spare": 1}), ((2, 2), {"param_specs": mlp_specs("tensor")})],
    ids=["chunks and spare", "tensor"],
)
def test_in_fp8_the_values_are_those_of_experts_that_cast_for_themselves(
    monkeypatch, shape, options
):
    monkeypatch.setattr(exchange, "_MOST_DECODE_ROWS", 0)
    start(shape, (AXIS, "tensor"))
    ids, (params, x, weights) = mlp_inputs()
    function = functools.partial(layer, expert_fn=jax_ep.Mlp(compute=FP8), **options)
    found = differentiated(function)(ids, params, x, weights)
    monkeypatch.setattr(mlp, "fp8_rows", lambda *_: None)
    wanted = differentiated(function)(ids, params, x, weights)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=0.01 * np.abs(b).max())


@pytest.mark.parametrize(("inner", "outer"), [(1, 1), (0, 1), (2, 1), (1, 2), (2, 2), (1, 0)])
def test_in_fp8_a_second_derivative_is_refused_and_not_zero(inner, outer):
    """The arguments are the parameters, the tokens and the router weights."""
    function, types = on_gpus(FP8, on_overflow="drop")
    first = jax.grad(lambda *xs: (function(*xs) ** 2).sum(), inner)
    second = jax.grad(lambda *xs: jax.tree.leaves(first(*xs))[0].sum(), outer)
    with pytest.raises(jax_ep.Error, match="only first derivatives"):
        jax.eval_shape(second, *types)


@pytest.mark.parametrize(
    ("policy", "megabytes"), [(None, 739), (HIDDEN, 327)], ids=["all", "hidden"]
)
def test_what_deepseek_s_layer_keeps_on_one_rank(policy, megabytes):
    """docs/recipes.md quotes these figures. They leave out the parameters."""
    mesh = AbstractMesh((1,), (AXIS,), (AUTO,))
    jax_ep.init(
        mesh, AXIS, backend="cuda", compile_only=True, max_tokens=4096, hidden=7168, top_k=8
    )

    def kept(params, x, ids, weights):
        function = functools.partial(jax_ep.moe, jax_ep.Mlp(), axis_name=AXIS, mesh=mesh)
        function = jax.checkpoint(function, policy=policy) if policy else function
        return jax.vjp(lambda p, x, w: function(p, x, ids, w), params, x, weights)[1]

    like = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    params = dict.fromkeys(("gate", "up"), like((32, 7168, 2048))) | {
        "down": like((32, 2048, 7168))
    }
    choices = (like((4096, 8), dtype=dtype) for dtype in (jnp.int32, jnp.float32))
    found = jax.eval_shape(kept, params, like((4096, 7168)), *choices)
    total, given = (
        sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(t)) for t in (found, params)
    )
    assert round((total - given) / 1e6) == megabytes


@pytest.mark.parametrize(
    ("ranks", "compute", "bound"), [(2, None, 1e-5), (2, FP8, 0.2), (1, None, 1e-5)], ids=str
)
def test_chunks_and_spare_slots_in_the_stages_of_a_pipeline(ranks, compute, bound):
    mesh = start((2, ranks), ("stage", AXIS))
    ids, arrays = mlp_inputs()
    both = jax.tree.map(lambda array: np.stack([array, array[::-1]]), (ids, *arrays))
    function = functools.partial(layer, expert_fn=jax_ep.Mlp(compute=compute), chunks=2, spare=1)

    def gradients(function, *arrays):
        return quick_jit(jax.grad(lambda *xs: (function(*xs) ** 2).sum(), (1, 2, 3)))(*arrays)

    staged = jax.vmap(function, spmd_axis_name="stage")
    found = gradients(staged, *put(mesh, both, P("stage", AXIS)))
    assert distances(found, gradients(jax.vmap(dense_mlp), *both)).max() < bound


def test_with_chunks_a_value_that_the_activation_closes_over_has_its_gradient():
    start()
    ids, arrays = mlp_inputs()

    def gradient(function):
        def loss(gain):
            return function(lambda g, u: jnp.tanh(gain * g) * u).sum()

        return quick_jit(jax.grad(loss))(0.5)

    found = gradient(lambda f: layer(ids, *arrays, expert_fn=jax_ep.Mlp(f), chunks=2))
    np.testing.assert_allclose(found, gradient(lambda f: dense_mlp(ids, *arrays, f)), rtol=1e-4)


def test_the_kernels_add_each_chunk_s_gradients_in_place():
    function, types = on_gpus(chunks=2, on_overflow="drop")
    gradient = jax.jit(jax.grad(lambda *xs: function(*xs).sum()))
    text = gradient.trace(*types).lower(lowering_platforms=("cuda",)).as_text()
    kernels = [line for line in text.split("\n") if "@mosaic_gpu" in line]
    assert sum("output_operand_alias<" in line for line in kernels) == 3
