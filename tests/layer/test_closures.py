"""What `expert_fn` closes over is seen as it is now, is not kept, and may be traced."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_ep
from tests.support.job import AXIS
from tests.support.layer import (
    AUTO,
    EXPLICIT,
    HIDDEN,
    assert_close,
    dense,
    dense_results,
    differentiated,
    inputs,
    layer,
    mlp,
    put,
    quick_jit,
    start,
)


def scaled_by(gain):
    return lambda *arguments: mlp(*arguments) * gain


def test_a_closure_that_has_changed_is_seen():
    start((2,))
    ids, arrays = inputs()
    state = {"gain": 1.0}

    def expert_fn(*arguments):
        return mlp(*arguments) * state["gain"]

    for gain in (1.0, -2.0):
        state["gain"] = gain
        y = layer(ids, *arrays, expert_fn, capacity_factor=2)
        assert_close(y, gain * dense_results(4)[0])


def test_a_new_function_does_not_get_an_array_that_an_earlier_one_closed_over():
    start((2,))
    ids, arrays = inputs()
    first, second = np.ones((2, HIDDEN), np.float32)
    layer(ids, *arrays, scaled_by(first), capacity_factor=2)
    first *= 0
    y = quick_jit(lambda *xs: layer(*xs, scaled_by(second), capacity_factor=2))(ids, *arrays)
    assert_close(y, dense_results(4)[0])


def test_no_array_or_tracer_is_kept():
    start((2,), backend="xla")
    ids, arrays = inputs()

    def loss(gain):
        return layer(ids, *arrays, lambda *xs: jax.nn.relu(mlp(*xs) * gain[:HIDDEN])).sum()

    with jax.checking_leaks():
        jax.jit(loss).trace(jnp.ones(HIDDEN))
    gain = jnp.ones(HIDDEN)
    jax.grad(loss)(gain)
    kept = weakref.ref(gain)
    del gain
    jax_ep.finalize()
    jax.clear_caches()
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize(
    "options", [{}, {"capacity_factor": 2}, {"chunks": 2, "spare": 1}], ids=str
)
def test_a_replicated_argument_on_an_explicit_mesh(options):
    mesh = start((2, 2), ("data", AXIS), EXPLICIT)
    ids, arrays = inputs()
    gain = np.arange(1, HIDDEN + 1, dtype=np.float32)
    wanted = differentiated(lambda ids, gain, *xs: dense(ids, *xs) * gain)(ids, gain, *arrays)

    def function(ids, gain, *arrays):
        return layer(ids, *arrays, scaled_by(gain), token_spec=P(("data", AXIS)), **options)

    with jax.set_mesh(mesh):
        assert_close(differentiated(function)(*put(mesh, (ids, gain, *arrays), P())), wanted)


def with_scaled_gradient(x, factor):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * factor,))
    return same(x)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize("factor", [0.75, 2])
def test_a_backward_rule_that_closes_over_a_traced_value(axis_type, factor):
    mesh = start((2,), axis_type=axis_type)
    ids, arrays = inputs()

    @quick_jit
    def gradients(scale, *arrays):
        def expert_fn(*arguments):
            return with_scaled_gradient(mlp(*arguments), scale)

        function = functools.partial(layer, ids, expert_fn=expert_fn, capacity_factor=factor)
        y, pull = jax.vjp(function, *arrays)
        return pull(jnp.cos(y))[:2]

    wanted = jax.tree.map(lambda a: 3 * a, dense_results(4)[1][:2])
    assert_close(gradients(*put(mesh, (np.float32(3), *arrays), P())), wanted)
