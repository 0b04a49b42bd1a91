"""Under `jax.checkpoint`, the backward pass has the routing of the forward pass."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives
from jax.interpreters import partial_eval

import jax_ep
from tests.support.job import AXIS, send
from tests.support.layer import (
    POLICIES,
    assert_close,
    dense,
    inputs,
    layer,
    quick_jit,
    start,
    unsteady,
)


def experts(params, rows, plan):
    inner = checkpoint_name(jax_ep.ragged_dot(rows, params["up"], plan.group_sizes), "inner")
    return jax_ep.ragged_dot(jnp.tanh(inner), params["down"], plan.group_sizes)


def by_hand(*arrays, fused, wrap=lambda function: function):
    @jax.shard_map(in_specs=P(AXIS), out_specs=P(AXIS))
    def on_rank(ids, params, x, weights):
        rows, plan = wrap(lambda x, ids: send(x, ids, {"num_experts": 4}, fused))(x, ids)
        return jax_ep.combine(experts(params, rows, plan), plan, weights)

    return on_rank(*arrays)


through_moe = functools.partial(layer, expert_fn=experts)
LAYERS = {
    "rounds": through_moe,
    "one round": functools.partial(through_moe, capacity_factor=4),
    "spare and chunks": functools.partial(through_moe, spare=1, chunks=2),
    "plan": functools.partial(by_hand, fused=False),
    "plan_and_dispatch": functools.partial(by_hand, fused=True),
}


def check(function, wrap, argnums, **settings):
    ids, arrays = inputs()

    def routed(params, x, weights):
        found, weights = unsteady(ids, weights)
        return function(found, params, x, weights)

    def gradient(function):
        return quick_jit(jax.value_and_grad(lambda *xs: jnp.sin(function(*xs)).sum(), argnums))

    wanted = gradient(functools.partial(dense, ids))(*arrays)
    with jax.set_mesh(start(**settings)):
        assert_close(gradient(wrap(routed))(*arrays), wanted)


@pytest.mark.parametrize(
    ("name", "policy", "argnums"),
    [
        *((name, "inner", (0, 1, 2)) for name in LAYERS),
        ("rounds", "nothing", (0, 1, 2)),
        ("one round", "inner and plan", 0),
        ("plan_and_dispatch", "inner and plan", 0),
    ],
    ids=str,
)
def test_a_router_that_chooses_otherwise_when_it_runs_again(name, policy, argnums):
    check(LAYERS[name], functools.partial(jax.checkpoint, policy=POLICIES[policy]), argnums)


def with_custom_vjp(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(functools.partial(jax.vjp, function), lambda pull, cotangent: pull(cotangent))
    return custom


def with_custom_jvp(function):
    custom = jax.custom_jvp(function)
    custom.defjvp(functools.partial(jax.jvp, function))
    return custom


@pytest.mark.parametrize("custom", [with_custom_vjp, with_custom_jvp])
def test_a_dispatch_in_a_custom_derivative_whose_inputs_need_no_gradient(custom):
    """JAX leaves such a function whole. On `host`, the call's effect would have it saved."""
    wrap = functools.partial(jax.checkpoint, policy=POLICIES["inner"])
    check(functools.partial(by_hand, fused=True, wrap=custom), wrap, 0, backend="xla")


@pytest.mark.parametrize("custom", [with_custom_vjp, with_custom_jvp])
@pytest.mark.parametrize("policy", ["nothing_saveable", "everything_saveable", "offload"])
@pytest.mark.parametrize("effect", ["none", "collective", "print"])
def test_other_custom_derivatives_are_saved_as_without_our_rule(
    monkeypatch, custom, policy, effect
):
    policies = jax.checkpoint_policies
    offload = policies.offload_dot_with_no_batch_dims("device", "pinned_host")

    def frozen(x):
        if effect == "print":
            jax.debug.print("")
        return jnp.sin(lax.all_gather(x, AXIS) if effect == "collective" else x)

    def program():
        @jax.shard_map(in_specs=P(AXIS), out_specs=P(AXIS), check_vma=False)
        @functools.partial(jax.checkpoint, policy=getattr(policies, policy, offload))
        def on_rank(x, w):
            return jnp.tanh(w * custom(frozen)(jnp.cos(x)))

        gradient = jax.grad(lambda x, w: on_rank(x, w).sum(), 1)
        return re.sub("0x[0-9a-f]+", "", str(jax.make_jaxpr(gradient)(jnp.ones(4), jnp.ones(4))))

    with jax.set_mesh(start()):
        ours = program()
        for primitive in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
            monkeypatch.delitem(partial_eval.partial_eval_jaxpr_custom_rules, primitive)
        assert ours == program()


def test_in_a_scan_between_two_checkpoints():
    def wrap(function):
        def scanned(*arrays):
            inner = jax.checkpoint(jax.jit(function))
            return lax.scan(lambda _, xs: (None, inner(*xs)), None, arrays)[1]

        outer = jax.checkpoint(scanned, policy=POLICIES["inner"])
        return lambda *arrays: outer(*jax.tree.map(lambda a: a[None], arrays))[0]

    check(LAYERS["one round"], wrap, (0, 1, 2))


def test_a_layer_in_a_while_loop_that_needs_no_gradient():
    ids, (params, x, weights) = inputs()

    def loss(function, gain):
        def turn(state):
            return state[0] + 1, function(ids, params, state[1], weights)

        return jnp.sin(gain * lax.while_loop(lambda state: state[0] < 1, turn, (0, x))[1]).sum()

    start()
    found, wanted = (
        quick_jit(jax.grad(jax.checkpoint(functools.partial(loss, function))))(0.5)
        for function in (layer, dense)
    )
    assert_close(found, wanted)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="jax_remat3 cannot take a shard_map yet")
@pytest.mark.parametrize("name", ["rounds", "plan"])
def test_with_the_new_implementation_of_checkpoint(name):
    jax.config.update("jax_remat3", True)
    try:
        check(LAYERS[name], functools.partial(jax.checkpoint, policy=POLICIES["inner"]), (0, 1, 2))
    finally:
        jax.config.update("jax_remat3", False)


@pytest.mark.parametrize("name", ["rounds", "plan"])
def test_only_the_ids_and_the_weights_are_saved_unasked(name):
    ids, arrays = inputs()

    def pull(ids, *arrays):
        return jax.vjp(jax.checkpoint(functools.partial(LAYERS[name], ids)), *arrays)[1]

    with jax.set_mesh(start()):
        kept = jax.tree.leaves(jax.eval_shape(pull, ids, *arrays))
    given = sum(map(np.size, jax.tree.leaves(arrays)))
    assert sum(leaf.size for leaf in kept) <= given + 4 * ids.size
