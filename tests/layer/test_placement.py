"""Load balancing."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_ep
from tests.support.job import AXIS, GRANITE, make_mesh
from tests.support.layer import (
    AUTO,
    EXPLICIT,
    assert_close,
    dense_results,
    differentiated,
    inputs,
    layer,
    put,
    quick_jit,
    start,
)

map_ids = quick_jit(jax_ep.Placement.map_ids)


def imbalance(placement, ids, ranks):
    """The fullest rank's rows over the mean."""
    slots = np.asarray(map_ids(placement, ids))
    np.testing.assert_array_equal(placement.experts[slots], ids)
    rows = np.bincount(slots.ravel() // (placement.experts.size // ranks), minlength=ranks)
    return rows.max() / rows.mean()


@pytest.mark.parametrize(
    ("depth", "wanted"),
    [(0, [2.53, 1.07, 1.03, 1.04]), (1, [1.42, 1.10, 1.06, 1.08]), (2, [1.12, 1.10, 1.10, 1.10])],
)
def test_a_placement_from_the_first_half_of_real_routing_balances_the_second(depth, wanted):
    """docs/moe.md quotes these figures: with no placement, and with 0, 1 and 2 spare slots."""
    with np.load(GRANITE) as recorded:
        first, second = np.split(recorded["expert_ids"][depth], 2, axis=1)
    loads, rows = np.bincount(first.ravel(), minlength=32), np.bincount(second.ravel() // 4)
    placements = [jax_ep.balance(loads, ranks=8, spare=spare) for spare in range(3)]
    assert placements[1].experts.shape == (40,)
    assert imbalance(placements[1], first, 8) < 1.01
    found = [rows.max() / rows.mean(), *(imbalance(one, second, 8) for one in placements)]
    assert found == pytest.approx(wanted, abs=0.005)


@pytest.mark.parametrize("hot", [1, 2, 4])
def test_a_few_experts_with_all_the_load_are_spread_over_all_ranks(hot):
    """Equal shares could not do it for 2 or 4, nor position modulo copies for this routing."""
    ids = (np.arange(4096, dtype=np.int32) % hot)[:, None]
    placement = jax_ep.balance(np.bincount(ids.ravel(), minlength=32), ranks=8)
    assert imbalance(placement, ids, 8) < 1.02


@pytest.mark.parametrize(
    ("experts", "ranks", "spare"), [(1, 1, 0), (4, 1, 2), (1, 8, 3), (7, 3, 0), (256, 64, 1)]
)
def test_every_expert_gets_a_slot_whatever_the_loads(experts, ranks, spare):
    rng = np.random.default_rng(0)
    ids = np.tile(np.arange(experts, dtype=np.int32), (64, 1))
    wild = rng.lognormal(sigma=30, size=experts)
    for loads in (np.zeros(experts), np.ones(experts, np.uint8), wild, np.eye(experts)[-1] * 1e308):
        placement = jax_ep.balance(loads, ranks=ranks, spare=spare)
        assert placement.experts.size == ranks * (-(-experts // ranks) + spare)
        np.testing.assert_array_equal(placement.experts[map_ids(placement, ids)], ids)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32])
def test_ids_that_are_no_expert_become_no_slot(dtype):
    placement = jax_ep.balance([1, 5, 1], ranks=2, spare=2)
    bounds = np.iinfo(dtype)
    invalid = [3, 4, bounds.max] + [-2, bounds.min] * (bounds.min < 0)
    assert (map_ids(placement, np.array([invalid], dtype)) == -2).all()
    assert map_ids(placement, np.array([[-1]])) == -1


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_a_balanced_layer_is_the_same_layer_and_a_new_placement_is_not_compiled(axis_type):
    mesh = start(axis_type=axis_type)
    ids, arrays = put(mesh, inputs(), P(AXIS))
    traces = []

    def balanced(routing, params, x, weights):
        placement, ids = routing
        traces.append(placement)
        return layer(placement.map_ids(ids), placement.lay_out(params), x, weights)

    function = differentiated(balanced)
    placements = [jax_ep.balance(loads, ranks=4) for loads in ([1, 1, 1, 9], [5, 5, 0, 1])]
    assert (placements[0].experts != placements[1].experts).any()
    for placement in placements:
        assert_close(function((placement, ids), *arrays), dense_results(4))
    assert len(traces) == 1


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize(
    ("sizes", "spec", "spare", "shape"),
    [
        ((8, 1), P(AXIS), 1, (64, 48)),
        ((8, 1), P(AXIS), 0, (63,)),
        ((4, 2), P((AXIS, "other")), 2, (7, 61, 3)),
        ((4, 2), P(AXIS, None, "other"), 1, (30, 64)),
    ],
    ids=["experts", "uneven", "two-axes", "tensor"],
)
def test_lay_out_holds_no_more_than_a_share_of_the_experts(axis_type, sizes, spec, spare, shape):
    mesh = make_mesh(sizes, (AXIS, "other"), axis_type)
    placement = jax_ep.balance(np.arange(64) ** 4, ranks=sizes[0], spare=spare)
    rng = np.random.default_rng(0)
    # Sums of these are exact in any order.
    w, dslots = (rng.integers(-9, 9, (n, *shape)).astype("f") for n in (64, placement.experts.size))
    dw = np.zeros_like(w)
    np.add.at(dw, placement.experts, dslots)
    sharded_w, sharded_dslots = put(mesh, (w, dslots), spec)

    def backward(placement, w, dslots):
        return jax.vjp(placement.lay_out, w)[1](dslots)[0]

    for function, arrays, wanted in [
        (jax_ep.Placement.lay_out, [sharded_w], w[placement.experts]),
        (backward, [sharded_w, sharded_dslots], dw),
    ]:
        program = quick_jit(function).lower(placement, *arrays).compile()
        found, memory = program(placement, *arrays), program.memory_analysis()
        np.testing.assert_array_equal(found, wanted)
        assert found.sharding.is_equivalent_to(sharded_w.sharding, w.ndim)
        assert set(re.findall(r" (all-[a-z-]+)\(", program.as_text())) == {"all-to-all"}
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 0.75 * w.nbytes


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_lay_out_takes_any_leaf_under_any_transformation(axis_type):
    mesh = make_mesh((4, 2), (AXIS, "other"), axis_type)
    placement = jax_ep.balance(np.arange(4), ranks=4)
    w = np.arange(4 * 6, dtype=np.float32).reshape(4, 6)
    others = [w[:, 0], w[:, :2], w[:, :4] > 5, w.astype(jnp.float8_e4m3fn)]

    def program(w, others, keys, whole):
        slots, tangent = jax.jvp(placement.lay_out, (w,), (-w,))
        both = jnp.stack([w, -w])
        in_shard_map = jax.shard_map(placement.lay_out, in_specs=P(), out_specs=P())
        return {
            "others": placement.lay_out(others),
            "keys": jax.random.key_data(placement.lay_out(jax.random.wrap_key_data(keys))),
            "mapped": jax.vmap(placement.lay_out)(both)[1],
            "scanned": jax.lax.map(placement.lay_out, both)[1],
            "tangent": tangent,
            "transposed": jax.linear_transpose(placement.lay_out, w)(slots)[0],
            "whole": [placement.lay_out(whole), in_shard_map(whole)],
        }

    keys, index = np.arange(4 * 6 * 2, dtype=np.uint32).reshape(4, 6, 2), placement.experts
    with jax.set_mesh(mesh):
        found = quick_jit(program)(*put(mesh, (w, others, keys), P(AXIS)), put(mesh, w, P()))
    wanted = dict.fromkeys(["mapped", "scanned", "tangent"], -w[index]) | {
        "others": [leaf[index] for leaf in others],
        "keys": keys[index],
        "transposed": w * np.bincount(index)[:, None],
        "whole": [w[index]] * 2,
    }
    jax.tree.map(np.testing.assert_array_equal, found, wanted)
    assert found["whole"][0].is_fully_replicated


def test_stacked_placements_go_through_scan():
    placements = [jax_ep.balance(loads, ranks=2) for loads in ([1, 9], [9, 1])]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *placements)
    found = jax.lax.map(lambda one: one.lay_out(jnp.arange(2)), stacked)
    np.testing.assert_array_equal(found, stacked.experts)
    with pytest.raises(ValueError, match="take one layer's"):
        stacked.lay_out(np.arange(2))


PLACEMENT = jax_ep.balance([1, 2], ranks=2)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: jax_ep.balance([1, -1], ranks=2), ValueError, r"loads\[1\] is -1"),
        (lambda: jax_ep.balance([np.nan], ranks=2), ValueError, r"loads\[0\] is nan"),
        (lambda: jax_ep.balance([[1]], ranks=2), ValueError, "one number for each expert"),
        (lambda: jax_ep.balance([], ranks=2), ValueError, "one number for each expert"),
        (lambda: jax_ep.balance(["a"], ranks=2), TypeError, "real numbers"),
        (lambda: jax_ep.balance([1], ranks=0), ValueError, "ranks >= 1"),
        (lambda: jax_ep.balance([1], ranks=2, spare=-1), ValueError, "spare >= 0"),
        (lambda: jax_ep.balance([1], ranks=2, spare=4096), ValueError, "the limit is 8192"),
        (lambda: jax.jit(lambda x: jax_ep.balance(x, ranks=2))(np.ones(2)), TypeError, "host"),
        (lambda: PLACEMENT.map_ids(np.ones((2, 2))), TypeError, "an integer type"),
        (lambda: PLACEMENT.map_ids(np.arange(2)), ValueError, "reshape it"),
        (lambda: PLACEMENT.lay_out({"w": np.ones(3)}), ValueError, r"params\['w'\] has shape"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(jax_ep.Error, match=message) as caught:
        call()
    assert isinstance(caught.value, kind)


def test_lay_out_names_a_leaf_whose_shards_do_not_divide_the_slots():
    mesh = make_mesh((4, 2), (AXIS, "other"), jax.sharding.AxisType.Explicit)
    w = jax.device_put(np.ones((8, 4)), jax.NamedSharding(mesh, jax.P((AXIS, "other"))))
    with pytest.raises(jax_ep.Error, match=r"params\['w'\] is split into 8 shards.* 12 slots"):
        jax_ep.balance(np.arange(8), ranks=4).lay_out({"w": w})
