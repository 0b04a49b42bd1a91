"""Which experts `moe(spare=)` copies, what it refuses, and what it moves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P, lax

import jax_ep
from jax_ep._src.balancing import levelling
from jax_ep._src.runtime import status
from tests.support.job import AXIS, GRANITE
from tests.support.layer import (
    AUTO,
    EXPLICIT,
    HIDDEN,
    TOKENS,
    TOP_K,
    assert_close,
    dense,
    dense_results,
    differentiated,
    inputs,
    layer,
    mlp,
    quick_jit,
    start,
)

choose = jax.jit(levelling.choose, static_argnums=3)


def copies_for(loads, spare=1, is_active=None, nodes=None):
    """The copies, and each rank's load with them."""
    loads = np.asarray(loads, np.int32)
    ranks, local = loads.shape
    is_active = np.ones(ranks, bool) if is_active is None else np.array(is_active)
    nodes = np.zeros(ranks, np.int32) if nodes is None else np.array(nodes)
    copies = jax.tree.map(np.asarray, choose(loads, is_active, nodes, spare))
    taken, totals = copies.end - copies.start, loads.sum(1)
    np.subtract.at(totals, copies.expert // local, taken)
    return copies, totals + taken.sum(1)


def test_one_slot_levels_each_layer_of_real_routing():
    with np.load(GRANITE) as recorded:
        layers = recorded["expert_ids"]
    for ids in layers:
        loads = np.bincount(ids.ravel(), minlength=32).reshape(8, 4)
        _, totals = copies_for(loads)
        assert totals.max() < 1.005 * totals.mean() < loads.sum(1).max()


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.sampled_from([0, 1, 5, 40, 300, 2**19]), min_size=15, max_size=15),
    st.lists(st.booleans(), min_size=5, max_size=5),
)
def test_copies_take_distinct_choices_and_never_make_things_worse(loads, is_active):
    loads = np.reshape(loads, (5, 3)) * np.array(is_active)[:, None]
    copies, totals = copies_for(loads, 2, is_active, [0, 0, 1, 1, 1])
    assert totals.max() <= loads.sum(1).max()
    for rank, experts in enumerate(copies.expert):
        held = [*range(3 * rank, 3 * rank + 3), *experts[experts >= 0]]
        assert len(set(held)) == len(held) <= 3 + 2 * is_active[rank]
    for expert, load in enumerate(loads.ravel()):
        own = copies.expert == expert
        edges = [0, *np.ravel(sorted(zip(copies.start[own], copies.end[own], strict=True))), load]
        assert edges == sorted(edges)


def test_a_copy_stays_in_its_node_unless_another_has_far_more_room():
    nodes = [0, 0, 1, 1]
    near, _ = copies_for([[0, 1000], [350, 350], [300, 300], [450, 450]], nodes=nodes)
    assert (near.expert[1], near.end[1]) == (1, 1000)
    far, _ = copies_for([[0, 1000], [390, 400], [300, 300], [405, 405]], nodes=nodes)
    assert (far.expert[2], far.end[2]) == (1, 1000)


def test_a_level_load_moves_no_expert_and_an_uneven_one_only_the_copies():
    start(max_tokens=64, hidden=1024)
    width = 4096
    params, x = np.ones((4, width), np.float32), np.zeros((TOKENS, 0), np.float32)

    @quick_jit
    def run(params, ids):
        """The tokens are empty and their results tiny, so the payload is mostly experts."""

        def one_column(params, rows, plan):
            return params[plan.row_expert].sum(1, keepdims=True)

        return layer(ids, params, x, None, one_column, spare=1, capacity_factor=1.0)

    def experts_moved(ids):
        before = status.bytes_between_ranks()
        np.testing.assert_array_equal(run(params, ids), TOP_K * width)
        return (status.bytes_between_ranks() - before) // (4 * width)

    level = np.arange(TOKENS * TOP_K, dtype=np.int32).reshape(TOKENS, TOP_K) % 4
    assert [experts_moved(ids) for ids in (level, level // 2, 0 * level)] == [0, 2, 3]


def test_on_experts_that_the_ranks_do_not_divide():
    start()
    ids, arrays = inputs(7)
    assert_close(differentiated(lambda *xs: layer(*xs, spare=2))(ids, *arrays), dense_results(7))


@pytest.mark.parametrize("x64", [False, True])
def test_under_strict_promotion(x64):
    start()
    ids, arrays = inputs()
    wanted = dense_results(4)

    def mapped(ids, *arrays):
        return jax.vmap(lambda ids: layer(ids, *arrays, spare=1, chunks=2))(ids[None])[0]

    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.enable_x64(x64),
    ):
        assert_close(differentiated(mapped)(ids, *arrays), wanted)


def test_invalid_ids_do_not_turn_into_spare_slots():
    start()
    ids, arrays = inputs()
    ids[-1], ids[-2] = (4, 7), (-5, 2**31 - 1)
    y, info = quick_jit(lambda *xs: layer(*xs, spare=1, return_info=True))(ids, *arrays)
    assert_close(y[:-2], dense(ids, *arrays)[:-2])
    assert np.isnan(y[-2:]).all() and info.num_invalid == 4


def test_parameters_of_any_dtype_are_copied_bit_for_bit():
    start()
    rng = np.random.default_rng(0)
    dtypes = (np.int32, np.uint8, jnp.float8_e4m3fn, np.complex64)
    params = [np.frombuffer(rng.bytes(96), t).reshape(4, -1) for t in dtypes]
    params += [rng.random((4, 3)) < 0.5, np.arange(-4, 4).reshape(4, 2).astype(jnp.int4)]
    params += [jax.random.split(jax.random.key(0), 4)]

    def as_floats(params):
        *whole, small, keys = params
        arrays = [jnp.asarray(a).view(jnp.uint8) for a in (*whole, jax.random.key_data(keys))]
        return jnp.concatenate([a.astype(jnp.float32) for a in (*arrays, small)], 1)

    def expert_fn(params, rows, plan):
        return as_floats(params)[plan.row_expert]

    ids, x = np.full((TOKENS, 1), 2), np.zeros((TOKENS, 1))
    options = {"spare": 1, "capacity_factor": 1.0, "return_info": True}
    y, info = quick_jit(lambda params: layer(ids, params, x, None, expert_fn, **options))(params)
    assert info.rounds == 1
    np.testing.assert_array_equal(y, np.tile(as_floats(params)[2], (TOKENS, 1)))


def test_the_gradients_of_the_copies_are_added_in_float32():
    """The shares are 256 and three times 1, and in bfloat16 256 + 1 is 256."""
    start()
    x = np.zeros((TOKENS, 1), jnp.bfloat16)
    x[::8] = np.array([256, 1, 1, 1]).reshape(4, 1)

    def loss(params):
        def scale(params, rows, plan):
            return rows * params[plan.row_expert]

        return layer(np.zeros((TOKENS, 1), int), params, x, None, scale, spare=1).sum()

    gradient = quick_jit(jax.grad(loss))(np.ones((4, 1), jnp.bfloat16))
    assert gradient.ravel().tolist() == [np.array(259, jnp.bfloat16), 0, 0, 0]


def test_a_gradient_of_the_gradient_of_params_is_refused_by_name():
    start()

    def loss(params):
        ids, x = np.zeros((TOKENS, 1), int), np.ones((TOKENS, 1), np.float32)
        return layer(ids, params, x, None, lambda p, rows, _: rows * p[0] ** 2, spare=1).sum()

    with pytest.raises(jax_ep.Error, match="no gradient of its own; pass spare=0"):
        jax.eval_shape(jax.grad(lambda p: jax.grad(loss)(p).sum()), np.ones((4, 1), np.float32))


def test_an_excluded_rank_neither_gives_nor_takes_a_copy():
    start()
    ids, (params, x, weights) = inputs()
    ids[:8] = 1
    jax_ep.exclude([3])
    y = quick_jit(lambda *xs: layer(*xs, spare=1))(ids, params, x, weights)
    assert_close(y[:24], dense(np.where(ids == 3, -1, ids), params, x, weights)[:24])


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize("hides_size_one", [False, True])
def test_one_rank_has_nothing_to_level(axis_type, hides_size_one):
    start((2, 1), ("data", AXIS), axis_type)
    ids, arrays = inputs()
    function = functools.partial(layer, spare=1, token_spec=P("data"))
    with jax.remove_size_one_mesh_axis_from_type(hides_size_one):
        assert_close(differentiated(function)(ids, *arrays), dense_results(4))


def test_experts_that_depend_on_their_rank_are_refused():
    mesh = start()
    ids, (params, x, weights) = inputs()

    def by_index(*arguments):
        return mlp(*arguments) * lax.axis_index(AXIS)

    def by_closure(ids, params, x, biases):
        def expert_fn(params, rows, plan):
            return mlp(params, rows, plan) + biases[plan.row_expert]

        return layer(ids, params, x, None, expert_fn, spare=1)

    with pytest.raises(jax_ep.Error, match="depends on its rank"):
        layer(ids, params, x, weights, by_index, spare=1)
    for check_vma, message in [(True, "depends on its rank"), (False, "may differ between ranks")]:
        options = {"in_specs": P(AXIS), "out_specs": P(AXIS), "check_vma": check_vma}
        with pytest.raises(jax_ep.Error, match=message):
            jax.jit(jax.shard_map(by_closure, mesh=mesh, **options))(
                ids, params, x, np.ones((4, HIDDEN), np.float32)
            )


def test_a_global_value_in_the_closure_serves_without_check_vma():
    start()
    ids, arrays = inputs()

    def scaled(factor):
        return layer(ids, *arrays, lambda *xs: factor * mlp(*xs), spare=1, check_vma=False)

    assert_close(quick_jit(scaled)(2.0), 2 * dense(ids, *arrays))


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ({}, {"spare": -1}, "spare is -1"),
        ({}, {"spare": 1.0}, "spare is 1.0"),
        ({}, {"spare": 2**20}, "slots on 4 ranks"),
        ({"max_tokens": 8}, {"spare": 9}, "max_tokens >= 9"),
        ({"on_timeout": "exclude"}, {"spare": 1}, "on_timeout='exclude'"),
        ({}, {"chunks": 0}, "chunks is 0"),
        ({}, {"quantize": True}, "quantize is True"),
        ({}, {"quantize": jax_ep.Fp8(), "weights_on": "input"}, "weights_on is 'input'"),
        ({}, {"quantize": jax_ep.Fp8(), "wire": (jax_ep.Fp8(), None)}, "both wire and quantize"),
    ],
)
def test_bad_options_are_named(sizes, options, message):
    start(**sizes)
    ids, arrays = inputs()
    with pytest.raises(jax_ep.Error, match=message):
        layer(ids, *arrays, **options)
