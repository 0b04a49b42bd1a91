"""On any mesh and with any specs, `moe` gives the dense model's results or refuses the call."""

import dataclasses
import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding

import jax_ep
from jax_ep._src.layer import exchange
from tests.support.job import AXIS
from tests.support.layer import (
    AUTO,
    EXPLICIT,
    HIDDEN,
    INNER,
    POLICIES,
    TOP_K,
    assert_close,
    dense,
    differentiated,
    meets_in_the_backward_pass,
    mlp,
    put,
    quick_jit,
    ring_sum,
    unsteady,
)

NAMES = ("stage", "data", "fsdp", AXIS, "tensor")
STAGES = 2
ENDINGS = {
    "psum": functools.partial(lax.psum, axis_name="tensor"),
    "ring": ring_sum,
    "psum_scatter": lambda y: lax.psum_scatter(y, "tensor", scatter_dimension=1, tiled=True),
    "all_to_all": lambda y: lax.all_to_all(y.reshape(len(y), 2, -1), "tensor", 1, 1).sum(1),
}
SCATTERS = ("psum_scatter", "all_to_all")


@dataclasses.dataclass(frozen=True)
class Case:
    sizes: tuple  # Of the axes in NAMES.
    axis_type: object = EXPLICIT
    shape: tuple = (4, 4)  # Batch and sequence.
    token_dims: tuple = ((AXIS,), ())
    has_token_spec: bool = True  # Otherwise only the sharding of x tells.
    cuts: frozenset = frozenset()  # The axes that cut the experts.
    ending: str | None = None  # How expert_fn sums over "tensor". "Mlp" leaves it to `moe`.
    splits_row: bool = False  # Whether out_spec splits the row over "tensor".
    pipeline: str | None = None
    check_vma: bool = True
    outer_check_vma: bool = True  # That of the pipeline's shard_map.
    experts: int = 4
    factor: float = 0.75
    backend: str = "host"
    hides_size_one: bool = False  # JAX's option, which MaxText sets.
    spare: int = 0
    chunks: int = 1
    has_idle_axis: bool = False  # Whether a second expert axis, of one device, follows the first.
    closure: bool = False  # Whether the experts close over a value that is differentiated.
    policy: str | None = None  # Of a checkpoint, whose router changes when it runs again.
    meets_backward: bool = False  # Whether a backward rule has a collective over "data".
    excluded: int | None = None  # A device, counted from the last. Such a case has no gradients.

    def size(self, axes):
        return math.prod(self.sizes[NAMES.index(axis)] for axis in axes)

    @property
    def expert_axes(self):
        return (AXIS, "idle") if self.has_idle_axis else (AXIS,)

    @property
    def checks_types(self):
        """In a shard_map, that one's check_vma applies wherever it makes a difference."""
        if self.pipeline == "shard_map" and self.size(["stage"]) > 1:
            return self.outer_check_vma
        is_outer_checked = self.outer_check_vma and not self.hides_size_one
        return self.check_vma or (self.pipeline == "shard_map" and is_outer_checked)

    @property
    def is_right(self):
        """Whether expert_fn and the specs fit each other, so that the call must not be refused."""
        sums = self.ending is not None
        fits = sums == ("tensor" in self.cuts) and (self.splits_row or self.ending not in SCATTERS)
        fits |= self.ending == "Mlp"
        return fits or self.size(["tensor"]) == 1


@st.composite
def cases(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    sizes = dict.fromkeys(NAMES, 1)
    for axis in draw(st.lists(st.sampled_from([*NAMES, AXIS, "tensor"]), min_size=2, max_size=3)):
        sizes[axis] = 2 * sizes[axis] if axis == AXIS else 2
    order = draw(st.permutations(NAMES[1:]))
    places = {axis: one_of(0, 1, None) for axis in order}
    cuts = frozenset(axis for axis in ("fsdp", "tensor") if draw(st.booleans()))
    # Most draws are right programs, since the wrong ones have fewer ways to go.
    ending = one_of("Mlp", "Mlp", *([*ENDINGS, None] if "tensor" in cuts else [None] * 3), "psum")
    assume(sizes["tensor"] == 2 or ending not in ("ring", "all_to_all"))
    splits_row = one_of(True, True, False) if ending in SCATTERS else one_of(False, False, True)
    case = Case(
        sizes=tuple(sizes.values()),
        axis_type=one_of(AUTO, EXPLICIT),
        shape=one_of((4, 4), (8, 2), (1, 6), (3, 1), (2, 5)),
        token_dims=tuple(tuple(a for a in order if places[a] == i) for i in range(2)),
        has_token_spec=one_of(True, True, False),
        cuts=cuts,
        ending=ending,
        splits_row=splits_row,
        pipeline=one_of(*["vmap", "shard_map"], *[None] * (sizes["stage"] == 1) * 4),
        check_vma=one_of(True, True, False),
        outer_check_vma=one_of(True, False),
        experts=one_of(4, 3),
        factor=one_of(0.75, 0.75, 8),
        backend=one_of("host", "host", "xla"),
        hides_size_one=one_of(False, False, True),
        spare=one_of(0, 0, 1),
        chunks=one_of(1, 1, 1, 2),
        has_idle_axis=one_of(False, False, True),
        closure=one_of(False, True),
        policy=one_of(None, None, *POLICIES),
        meets_backward=one_of(False, True),
    )
    if case.backend == "host" and sizes[AXIS] > 1 and not case.pipeline:
        case = dataclasses.replace(case, excluded=one_of(None, 0, 1))
    # JAX before 0.12 cannot lower a reduce-scatter under a vmap over an Explicit axis.
    scatters = "fsdp" in cuts or ending == "psum_scatter" or not case.check_vma
    scatters |= ending == "Mlp" and splits_row
    assume(not (scatters and case.pipeline == "vmap" and case.axis_type == EXPLICIT))
    # XLA cannot compile a psum in a shard_map over one device that is nested with a larger one.
    has_psum = ending or (case.pipeline == "vmap" and case.axis_type == EXPLICIT)
    assume(not (has_psum and case.pipeline and case.size(NAMES[1:]) == 1))
    # JAX mistypes a checkpoint under a spmd_axis_name, and an activation with a closure is in one.
    is_spmd = case.pipeline == "vmap" and case.axis_type == AUTO
    assume(not (is_spmd and case.closure and ending == "Mlp"))
    return case


def arrays_for(case):
    """`ids, (params, x, weights)`, each with a first axis for the stages."""
    rng = np.random.default_rng(0)
    ids = rng.integers(-1, case.experts, (STAGES, *case.shape, TOP_K), dtype=np.int32)
    ids[0, : len(ids[0]) // 2 + 1] = case.experts - 1  # The first stage needs more rounds.
    if case.spare:  # Groups with other tokens would choose other copies.
        ids[0, len(ids[0]) // 2 + 1 :] = 0
    shapes = [(case.experts, HIDDEN, INNER), (case.experts, INNER, HIDDEN), (*case.shape, HIDDEN)]
    up, down, x = (rng.normal(size=(STAGES, *shape)).astype(np.float32) for shape in shapes)
    params = {"up": up, "down": down, "gain": np.float32([0.5, 0.75])}
    return ids, (params, x, rng.normal(size=ids.shape).astype(np.float32))


def layer_for(case):
    fsdp, tensor = (axis if axis in case.cuts else None for axis in ("fsdp", "tensor"))
    axes = case.expert_axes
    specs = {"up": P(axes, fsdp, tensor), "down": P(axes, tensor)}
    specs |= {"gate": specs["up"]} if case.ending == "Mlp" else {}
    without_tensor = [tuple(a for a in dim if a != "tensor") for dim in case.token_dims]

    def is_typed(axis):
        """JAX refuses a collective over an axis that it keeps out of the types."""
        return case.size([axis]) > 1 or not case.hides_size_one

    def expert_fn(gain, params, rows, plan):
        if fsdp and is_typed("fsdp"):
            up = lax.all_gather(params["up"], fsdp, axis=1, tiled=True, to=gathered_type)
            params = params | {"up": up}
        rows = checkpoint_name(mlp(params, gain * rows, plan), "inner")
        if case.meets_backward and case.size(["data"]) > 1:
            rows = meets_in_the_backward_pass(rows, "data")
        return ENDINGS[case.ending](rows) if case.ending and is_typed("tensor") else rows

    is_split = case.has_token_spec and "fsdp" in sum(case.token_dims, ())
    is_checked = case.checks_types
    is_invariant = is_checked and not is_split and case.size(["fsdp"]) > 1
    gathered_type = "invarying" if is_invariant else "varying"

    def layer(ids, params, x, weights):
        params = dict(params)
        gain, x = (params.pop("gain"), x) if case.closure else (1, params.pop("gain") * x)
        experts = functools.partial(expert_fn, gain)
        if case.ending == "Mlp":
            experts = jax_ep.Mlp(lambda g, u: (jnp.tanh(gain * g) + jnp.tanh(gain * u)) / 2)
            params["gate"] = params["up"]
        return jax_ep.moe(
            *(experts, params, x, ids, weights),
            axis_name=axes,
            capacity_factor=case.factor,
            token_spec=P(*case.token_dims) if case.has_token_spec else None,
            param_specs=specs if case.cuts else None,
            out_spec=P(*without_tensor, "tensor") if case.splits_row else None,
            check_vma=case.check_vma,
            spare=case.spare,
            chunks=case.chunks,
            return_info=True,
        )

    return layer


def staged(case, layer):
    """The layer on arrays that have the stages' axis, with its loads."""
    if case.pipeline == "vmap":
        return jax.vmap(layer, spmd_axis_name="stage" if case.axis_type == AUTO else None)

    def on_first(*arrays):
        results = layer(*jax.tree.map(lambda a: a[0], arrays))
        return jax.tree.map(lambda a: a[None], results)

    if case.pipeline is None:
        return on_first
    specs = {"in_specs": P("stage"), "out_specs": P("stage")}
    return jax.shard_map(on_first, axis_names={"stage"}, check_vma=case.outer_check_vma, **specs)


def rematerialised(case, function):
    def routed(ids, params, x, weights):
        ids, weights = unsteady(ids, weights)
        return function(ids, params, x, weights)

    return jax.checkpoint(routed, policy=POLICIES[case.policy]) if case.policy else function


@jax.vmap
def dense_stages(ids, params, x, weights):
    ids, flat, weights = (a.reshape(-1, a.shape[-1]) for a in (ids, x, weights))
    return dense(ids, params, params["gain"] * flat, weights).reshape(x.shape)


@functools.cache
def dense_function():
    return differentiated(dense_stages)


def check_without_a_rank(case, rank, y, ids, arrays):
    """On each device, a value is the dense model's, with or without that rank's experts, or NaN."""
    jax_ep.check()
    is_lost = ids // -(-case.experts // case.size([AXIS])) == rank
    allowed = [dense_function()(one, *arrays)[0] for one in (ids, np.where(is_lost, -1, ids))]
    for shard in y.addressable_shards:
        is_dense = [np.isclose(shard.data, one[shard.index], atol=1e-4) for one in allowed]
        assert (np.isnan(shard.data) | is_dense[0] | is_dense[1]).all()
    assert rank == 0 or np.isfinite(y).any()


def check(case):
    stages = {"vmap": STAGES, "shard_map": case.size(["stage"]), None: 1}[case.pipeline]
    ids, arrays = jax.tree.map(lambda a: a[:stages], arrays_for(case))
    wanted = dense_function()(ids, *arrays)
    devices = np.array(jax.devices()[: case.size(NAMES)]).reshape(*case.sizes, 1)
    mesh = Mesh(devices, (*NAMES, "idle"), axis_types=(case.axis_type,) * devices.ndim)
    stored = [
        dim if n % case.size(dim) == 0 else ()
        for n, dim in zip(case.shape, case.token_dims, strict=True)
    ]
    first = "stage" if case.pipeline else None
    tokens = P(first, *stored)
    placed = put(mesh, (ids, *arrays), (tokens, P(first), tokens, tokens))
    # The buffers have room for a device's share of the tokens, and for no more.
    splitting = {AXIS, *(sum(case.token_dims, ()) if case.has_token_spec else ())}
    share = max(-(-math.prod(case.shape) // case.size(splitting)), 2 * case.spare)
    sizes = {"max_tokens": share, "hidden": 64, "top_k": TOP_K, "timeout": 30}
    jax_ep.init(mesh, case.expert_axes, backend=case.backend, **sizes)
    function = staged(case, layer_for(case))
    with jax.set_mesh(mesh):
        if case.excluded is not None:
            jax_ep.exclude(devices.flat[-1 - case.excluded])
            rank = np.unravel_index(devices.size - 1 - case.excluded, devices.shape)[3]
            return check_without_a_rank(case, rank, quick_jit(function)(*placed)[0], ids, arrays)
        y, gradients, info = differentiated(rematerialised(case, function), has_aux=True)(*placed)
    assert_close((y, gradients), wanted)
    loads = (ids[..., None] == np.arange(case.experts)).sum((1, 2, 3))
    np.testing.assert_array_equal(info.loads, loads)
    if case.has_token_spec and not case.splits_row and tuple(stored) == case.token_dims:
        assert y.sharding.is_equivalent_to(NamedSharding(mesh, tokens), y.ndim)


def check_or_refuse(case):
    # An `Mlp` would take so few rows in one round.
    in_rounds = mock.patch.object(exchange, "_MOST_DECODE_ROWS", 0)
    try:
        with in_rounds, jax.remove_size_one_mesh_axis_from_type(case.hides_size_one):
            check(case)
    except jax_ep.Error:
        if case.is_right:
            raise
    finally:
        jax_ep.finalize()


SEQUENCE_PARALLEL = Case(
    (1, 1, 1, 4, 2),
    token_dims=((AXIS,), ("tensor",)),
    has_token_spec=False,
    cuts=frozenset({"tensor"}),
    ending="psum",
)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def like_sequence_parallel(**changes):
    return dataclasses.replace(SEQUENCE_PARALLEL, **changes)


KNOWN = {
    "sequence parallel": SEQUENCE_PARALLEL,
    "no psum": like_sequence_parallel(ending=None),
    "no psum, unchecked": like_sequence_parallel(ending=None, check_vma=False),
    "whole experts": like_sequence_parallel(cuts=frozenset()),
    "scattered": like_sequence_parallel(ending="psum_scatter", splits_row=True),
    "in stages": like_sequence_parallel(
        sizes=(2, 1, 1, 2, 2), has_token_spec=True, axis_type=AUTO, pipeline="vmap"
    ),
    "hidden expert axis": Case((1, 2, 1, 1, 1), token_dims=(("data",), ()), hides_size_one=True),
    "shared, unchecked": Case((1, 1, 1, 2, 1), shape=(3, 1), check_vma=False),
    "unchecked in checked": Case((2, 1, 1, 2, 1), pipeline="shard_map", check_vma=False, factor=8),
    "only stages, mapped": Case((2, 1, 1, 1, 1), pipeline="shard_map"),
    "one stage": Case((1, 1, 1, 2, 1), pipeline="vmap"),
    "copies of gathered experts": Case(
        (1, 1, 2, 4, 1), token_dims=(("fsdp",), (AXIS,)), cuts=frozenset({"fsdp"}), spare=1
    ),
    "copies with an expert axis of size 1": Case((1, 1, 1, 2, 1), has_idle_axis=True, spare=1),
    "a closure in stages": Case((2, 1, 1, 2, 1), pipeline="shard_map", ending="Mlp", closure=True),
    "a closure in mapped stages": Case((2, 1, 1, 2, 1), AUTO, pipeline="vmap", closure=True),
    "an excluded part of an Mlp": like_sequence_parallel(ending="Mlp", excluded=1),
    "copies in Explicit stages": Case((2, 1, 1, 2, 1), pipeline="vmap", spare=1, factor=8),
    "copies in stages": like_sequence_parallel(
        sizes=(2, 1, 1, 2, 2), has_token_spec=True, axis_type=AUTO, pipeline="vmap", spare=1
    ),
}


@pytest.mark.parametrize("name", KNOWN)
def test_a_case_that_is_easy_to_get_wrong(name):
    check_or_refuse(KNOWN[name])


@seeded(5)
@given(cases())
def test_a_case_equals_the_dense_model_or_is_refused(case):
    check_or_refuse(case)


@pytest.mark.slow
@seeded(50)
@given(cases())
def test_many_more_cases(case):
    check_or_refuse(case)
