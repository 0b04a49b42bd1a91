"""`balance` with copies, excluded ranks and a previous placement, and `Placement.without`."""

import dataclasses

import jax
import numpy as np
import pytest

import jax_ep
from jax_ep._src.balancing.placement import shares_of
from tests.released.test_surface import from_asdict, from_leaves_by_path, from_pickle


def rank_loads(placement, loads, ranks):
    shares = shares_of(placement) / 2**16
    return (shares * np.asarray(loads)[placement.experts]).reshape(ranks, -1).sum(axis=1)


def holders(placement, ranks):
    """`[ranks, E]`: whether the rank has a copy that gets choices."""
    held = np.zeros((ranks, placement.experts.max() + 1), bool)
    [slots] = np.nonzero(shares_of(placement))
    held[slots // (len(placement.experts) // ranks), placement.experts[slots]] = True
    return held


def test_random_requests_keep_their_copies_exclusions_shapes_and_balance():
    rng, served = np.random.default_rng(0), 0
    for _ in range(150):
        experts, ranks, spare = rng.integers(1, 20), rng.integers(1, 7), rng.integers(0, 9)
        previous = None
        for _ in range(3):
            loads = rng.lognormal(sigma=rng.choice([0.3, 3]), size=experts) * rng.integers(0, 3)
            excluded, copies = np.flatnonzero(rng.random(ranks) < 0.2), rng.integers(1, 4)
            request = {"ranks": ranks, "spare": spare, "copies": copies, "excluded": excluded}
            live = ranks - len(excluded)
            if copies > live or experts * copies > live * (-(-experts // ranks) + spare):
                with pytest.raises(jax_ep.Error, match="not excluded"):
                    jax_ep.balance(loads, **request, previous=previous)
                continue
            fresh = jax_ep.balance(loads, **request)
            placement = jax_ep.balance(loads, **request, previous=previous)
            for one in (fresh, placement):
                held = holders(one, ranks)
                assert held.shape[1] == experts and held.sum(axis=0).min() >= copies
                assert not held[excluded].any()
                assert jax.tree.structure(one) == jax.tree.structure(previous or fresh)
            fullest, best = (rank_loads(one, loads, ranks).max() for one in (placement, fresh))
            assert fullest <= 1.011 * best
            lost = rng.choice(ranks, copies - 1, replace=False)
            previous = placement.without(lost)
            assert not holders(previous, ranks)[lost].any()
            np.testing.assert_array_equal(previous.experts, placement.experts)
            np.testing.assert_array_equal(np.bincount(previous.experts, shares_of(previous)), 2**16)
            served += 1
    assert served > 150


@pytest.mark.parametrize("choices", [2048, 2**18])
def test_another_sample_of_the_same_load_changes_few_slots(choices):
    rng = np.random.default_rng(0)
    first, second = rng.multinomial(choices, rng.dirichlet(np.ones(256)), 2)
    old = jax_ep.balance(first, ranks=8)
    new = jax_ep.balance(second, ranks=8, previous=old)
    assert (jax_ep.balance(second, ranks=8).experts != old.experts).sum() > 200
    assert (new.experts != old.experts).sum() <= 26
    assert rank_loads(new, second, 8).max() < 1.011 * choices / 8


def test_a_newly_hot_expert_changes_little_but_the_spare_slots():
    old = jax_ep.balance(np.ones(32) + 32 * np.eye(32)[0], ranks=8)
    loads = np.ones(32) + 32 * np.eye(32)[9]
    new = jax_ep.balance(loads, ranks=8, previous=old)
    assert (new.experts != old.experts).sum() <= 9
    assert rank_loads(new, loads, 8).max() < 1.02 * 8


def test_where_no_single_step_helps_a_fresh_placement_is_renumbered_to_fit():
    old, loads = (
        jax_ep.balance([2, 9, 0, 12, 8, 4, 15, 6], ranks=3, spare=0),
        [12, 4, 6, 12, 14, 12, 9, 5],
    )
    fresh, new = (jax_ep.balance(loads, ranks=3, spare=0, previous=one) for one in (None, old))
    assert sorted(rank_loads(new, loads, 3)) == sorted(rank_loads(fresh, loads, 3))
    assert [(one.experts != old.experts).sum() for one in (fresh, new)] == [7, 2]


def test_after_a_loss_only_the_lost_copies_are_made_again():
    loads, options = np.ones(12), {"ranks": 4, "spare": 5, "copies": 2}
    old = jax_ep.balance(loads, **options)
    single = (holders(old.without(3), 4).sum(axis=0) == 1).sum()
    new = jax_ep.balance(loads, **options, excluded=3, previous=old)
    assert (new.experts != old.experts).sum() == single > 0


def test_a_copy_with_no_share_of_the_load_still_takes_over():
    placement = jax_ep.balance([100, 1, 0], ranks=3, spare=1, copies=2)
    ids = np.tile(np.arange(3), (50, 1))
    for rank in range(3):
        slots = np.asarray(placement.without(rank).map_ids(ids))
        np.testing.assert_array_equal(placement.experts[slots], ids)
        assert rank not in slots // 2


def test_an_expert_whose_other_copy_is_lost_already_is_named():
    placement = jax_ep.balance([1, 1], ranks=2, spare=1, copies=2).without(0)
    with pytest.raises(
        jax_ep.Error, match=r"experts \[0, 1\] have no copy outside the ranks \[1\]"
    ):
        placement.without(1)


@pytest.mark.parametrize("restore", [from_pickle, from_asdict, from_leaves_by_path])
def test_a_saved_placement_is_a_previous_one(restore):
    saved, w = restore(), np.arange(6)
    new = jax_ep.balance([1, 9, 1, 9, 1, 9], ranks=4, copies=2, previous=saved)
    np.testing.assert_array_equal(new.lay_out(saved.lay_out(w), previous=saved), new.experts)
    assert not holders(new.without(2), 4)[2].any()


PLACEMENT = jax_ep.balance([1, 2], ranks=2)
STACKED = jax.tree.map(lambda leaf: np.stack([leaf] * 2), PLACEMENT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"copies": 0}, "copies >= 1"),
        ({"copies": 3}, "copies is 3, but 2 ranks are not excluded"),
        ({"copies": 2, "spare": 0}, "need 4 slots, but the 2 ranks .* have 2; pass spare >= 1, or"),
        ({"excluded": [0], "spare": 0}, "pass spare >= 1$"),
        ({"excluded": [2]}, "excluded is 2 but the limit is 1"),
        ({"excluded": None}, "excluded is None; pass a Python integer"),
        ({"previous": PLACEMENT, "spare": 2}, "2 experts in 4 slots, but the new .* 2 in 6"),
        ({"previous": PLACEMENT.experts}, "previous is a ndarray; pass a Placement"),
        ({"previous": STACKED}, "take one layer's"),
    ],
)
def test_a_request_that_cannot_be_met_says_so(options, message):
    with pytest.raises(jax_ep.Error, match=message):
        jax_ep.balance([1, 2], ranks=2, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PLACEMENT.without(-1), "ranks >= 0"),
        (lambda: jax.jit(lambda one: one.without(0))(PLACEMENT), "make it outside jit"),
        (lambda: dataclasses.replace(PLACEMENT, _num_ranks=None).without(0), "previous=placement"),
        (lambda: PLACEMENT.lay_out(np.ones(4)), "give previous= for one that is laid out"),
        (lambda: PLACEMENT.lay_out(np.ones(2), previous=PLACEMENT), "but previous has 4 slots"),
    ],
)
def test_a_wrong_use_of_a_placement_says_what_to_do(call, message):
    with pytest.raises(jax_ep.Error, match=message):
        call()
