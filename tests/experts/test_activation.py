"""Which activations `gated_mlp` fuses, and that every one gives what plain JAX gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ep
from jax_ep._src.experts import activation
from tests.experts.problems import (
    assert_close,
    clamped,
    dense_mlp,
    every_operation,
    our_mlp,
    swiglu,
    with_truth_values,
)
from tests.experts.test_gated_mlp import ARRAYS, COTANGENT, SIZES, compare

ONE = np.ones((1, 1, 1), np.float32)


@jax.custom_vjp
def clip_cotangent(x):
    return x


clip_cotangent.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))


@jax.custom_jvp
def step(x):
    return (x > 0).astype(x.dtype)


step.defjvps(lambda dot, *_: dot)

# These have the name and the body of `jax.nn.relu`, and another rule.
leaky_gradient, shifted_value = (jax.custom_jvp(jax.nn.relu.fun) for _ in range(2))
leaky_gradient.defjvps(lambda dot, _, x: jnp.where(x > 0, dot, dot / 2))
shifted_value.defjvp(lambda x, dot: (jax.nn.relu(*x) + 1, jnp.where(x[0] > 0, dot[0], 0)))

CUSTOM = {
    "clipped": lambda g, u: clip_cotangent(g * u),
    "straight-through": lambda g, u: step(g) * u,
    "leaky-gradient": lambda g, u: leaky_gradient(g) * u,
    "shifted-value": lambda g, u: shifted_value(g) * u,
    "stopped": lambda g, u: jax.lax.stop_gradient(g) * g * u,
}


def one_value(function, x):
    return jax_ep.gated_mlp(x * ONE[0], ONE, ONE, ONE, np.array([1]), activation=function)[0, 0]


def test_a_backward_rule_gets_the_real_cotangent():
    assert jax.grad(lambda x: 100 * one_value(CUSTOM["clipped"], x))(1.0) == 2


@pytest.mark.parametrize("name", [*CUSTOM, "relu"])
def test_derivatives_of_two_orders_follow_a_custom_rule(name):
    function = CUSTOM.get(name, lambda g, u: jax.nn.relu(g) * (u + 1))

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(scalar, x):
        first = jax.grad(lambda x: (scalar(x) + 3) ** 2)
        return scalar(x), first(x), jax.grad(first)(x)

    ours, plain = functools.partial(one_value, function), lambda x: function(x, x)
    for x in (-1.0, 0.0, 1.0):
        np.testing.assert_array_equal(derivatives(ours, x), derivatives(plain, x))


def test_forward_mode_through_a_backward_rule_is_refused_as_in_jax():
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(functools.partial(one_value, CUSTOM["clipped"]), (1.0,), (1.0,))


@pytest.mark.parametrize(
    "function",
    [
        lambda g, u: g * u / g.shape[-1] ** g.ndim,
        lambda g, u: jax.nn.softmax(g) * jnp.flip(u, -1),
        with_truth_values,
    ],
    ids=["reads-the-shape", "mixes-columns", "casts-to-bool"],
)
def test_an_activation_sees_the_real_arrays(function):
    compare(lambda mlp: mlp(*ARRAYS, SIZES, activation=function))


@pytest.mark.parametrize("shape", [(), (6,)])
def test_an_activation_with_parameters_of_its_own_gets_their_gradient(shape):
    def gradients(mlp):
        def run(slope, *arrays):
            return mlp(*arrays, SIZES, activation=lambda g, u: jax.nn.silu(slope * g + 1) * u)

        y, pull_back = jax.vjp(run, jnp.full(shape, 1.5), *ARRAYS)
        return y, pull_back(COTANGENT)

    compare(gradients)


def test_an_activation_is_read_at_the_call():
    def twice(mlp):
        # By the time of lowering, the variable of the loop has its last value.
        return [mlp(*ARRAYS, SIZES, activation=lambda g, u: g * u + n) for n in (1, 2)]  # noqa: B023

    compare(twice)


@pytest.mark.parametrize("axis_type", [None, *jax.sharding.AxisType])
def test_which_activations_are_fused_under_any_mesh(axis_type):
    fused = [swiglu, clamped, lambda g, u: jax.nn.gelu(g) * u, lambda g, _: jax.nn.relu(g) ** 2]
    fused += [every_operation, lambda g, u: jnp.where(g > 0, g * u, jnp.zeros_like(g))]
    fused += [with_truth_values, lambda g, u: jax.nn.leaky_relu(g) * u]
    unfused = [jnp.arctan2, lambda g, u: g**-1 * u, lambda g, _: 2 * jnp.ones_like(g)]
    unfused += [lambda g, u: g / u.sum(), lambda g, u: g * u[::-1], *CUSTOM.values()]
    axes = ((2,), ("expert",), (axis_type,)) if axis_type else ((), ())
    trace = functools.partial(activation.trace, shape=(8, 4))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh(*axes)):
        found = list(map(trace, fused))
        assert not any(map(trace, unfused))
    assert all(found)
    assert found == list(map(trace, fused))
    assert len({trace(lambda g, u: jax.nn.relu(g) * u + 1) for _ in range(2)}) == 1


def test_any_function_of_two_arrays_is_taken():
    @functools.wraps(jax.nn.silu)
    def gated(g, u):
        return jax.nn.silu(g) * u

    wanted = jax.jit(dense_mlp)(*ARRAYS, SIZES)
    for function in (gated, jax.jit(swiglu), lambda *a: swiglu(*a), lambda g, u, n=1: swiglu(g, u)):
        run = functools.partial(our_mlp, activation=function)
        assert_close(run(*ARRAYS, SIZES), wanted, 1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("silu", "pass a function of two arrays"),
        (jax.nn.leaky_relu, r"takes the arguments \(x, negative_slope=...\), but it is given both"),
        (jax.nn.gelu, r"\(x, approximate=...\)"),
        (jax.nn.relu, r"takes the arguments \(x\)"),
        (lambda g, u: (g, u), "returned a tuple"),
        (lambda g, u: (g * u).sum(), "pass an elementwise function"),
    ],
)
def test_a_wrong_activation_says_what_to_do(function, message):
    with pytest.raises(jax_ep.Error, match=message):
        jax.eval_shape(lambda: our_mlp(*ARRAYS, SIZES, activation=function))
