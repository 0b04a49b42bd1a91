"""What our primitives have in common: types, effects, lowering and batching."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from jax_ep._src.backends.base import Array, Backend
from jax_ep._src.backends.ffi import FfiBackend
from jax_ep._src.backends.xla import XlaBackend
from jax_ep._src.common import compat
from jax_ep._src.common.errors import ArgumentError, warn
from jax_ep._src.common.group import Group

Batched = tuple[Sequence[Array], Sequence[int | None]]


def _effects(group: Group) -> frozenset[Any]:
    # A GPU runs a program's calls in the order of its one schedule, as it does NCCL's. So `cuda`
    # needs no effect, and `jit` keeps its fast path.
    return compat.ordering_effects(group.mesh_size) if group.backend == "host" else frozenset()


def define(
    name: str,
    result_avals: Callable[..., list[Any]],
    implement: Callable[..., Sequence[Array]],
) -> Primitive:
    """A collective primitive with a `group` parameter and a list of results.

    `result_avals(*avals, group, **params)` gives their types, and
    `implement(backend, *arrays, **params)` is the lowering.
    """
    primitive = Primitive(f"jax_ep_{name}")
    primitive.multiple_results = True

    def abstract_eval(*avals: Any, group: Group, **params: Any) -> tuple[list[Any], frozenset[Any]]:
        return result_avals(*avals, group=group, **params), _effects(group)

    def lower(ctx: Any, *operands: Any, group: Group, **params: Any) -> Sequence[Any]:
        # While tracing, an Explicit axis may still be one that a `vmap` maps over.
        if others := list(ctx.avals_in[0].sharding.mesh.explicit_axes):
            raise ArgumentError(
                f"jax-ep's calls need every mesh axis to be manual, but {others} are not; leave "
                "axis_names out of shard_map"
            )
        # Every call but the maximum begins with the ids [T, K] or with their ranks.
        ids_shape = params.pop("ids_shape", None) or ctx.avals_in[0].shape
        effects = _effects(group)
        group = group.for_call(ctx.module_context.platforms, *ids_shape)
        site = next(compat.module_state(ctx, itertools.count))

        def run(token: Any, *arrays: Array) -> tuple[Any, Sequence[Array]]:
            is_xla = group.backend == "xla"
            backend: Backend = XlaBackend(group) if is_xla else FfiBackend(group, token, site)
            results = implement(backend, *arrays, **params)
            return backend.token, results

        return compat.lower_with_token(run, ctx, operands, effects)

    primitive.def_effectful_abstract_eval(abstract_eval)
    primitive.def_impl(
        lambda *xs, **params: jax.jit(functools.partial(primitive.bind, **params))(*xs)
    )
    # Each call gets a site of its own, so JAX must not reuse one's lowering for another.
    compat.register_lowering_in_place(primitive, lower)
    register_batching(primitive)
    return primitive


def for_nested_shard_map(group: Group, *levels: Collection[str]) -> Group:
    """The group for calls in nested `shard_map`s, each of which maps over one level of axes.

    XLA aborts on the `host` backend's token there: always in jaxlib 0.10, and in later ones if a
    level has only one device.
    """
    sizes = dict(group.mesh_shape)
    is_trivial = any(level and all(sizes[axis] == 1 for axis in level) for level in levels)
    if group.backend != "host" or not (is_trivial or jaxlib.version.__version_info__ < (0, 11)):
        return group
    warn(
        "XLA cannot compile the host backend's calls in these nested shard_maps, so the xla "
        "backend takes their place. They need JAX 0.11 or later, and more than one device for "
        "each shard_map. Pass backend='xla' to init() to silence this"
    )
    sizes_of_calls = group.max_tokens, group.top_k
    return Group(
        "xla", group.mesh_shape, group.axes, *sizes_of_calls, spans_nodes=group.spans_nodes
    )


def register_batching(primitive: Primitive, rule: Callable[..., Batched] | None = None) -> None:
    """Registers `rule(operands, axes, **params)`, by default `map_over_batch`, for `vmap`.

    A `vmap` whose batch is spread over mesh axes, as a pipeline's stages are, always takes the
    default. Each device then maps over its own part of the batch.
    """
    default = functools.partial(map_over_batch, primitive)

    def batch(
        axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None], **params: Any
    ) -> Batched:
        manual = jax.sharding.get_abstract_mesh().manual_axes
        if manual and (explicit := axis_data.explicit_mesh_axis) and explicit[0] not in manual:
            return _map_over_explicit_axes(primitive, explicit, operands, axes, **params)
        spread = [name for name in axis_data.spmd_name or () if name in manual]
        if spread and any(axis is not None for axis in axes):
            return default([varying_over(x, spread) for x in operands], axes, **params)
        return bind_batched(primitive, rule or default, operands, axes, **params)

    batching.fancy_primitive_batchers[primitive] = batch


def bind_batched(
    primitive: Primitive,
    rule: Callable[..., Batched],
    operands: Sequence[Array],
    axes: Sequence[int | None],
    **params: Any,
) -> Batched:
    """Applies the primitive's batching rule, or binds it once if no operand has a batch axis."""
    if any(axis is not None for axis in axes):
        return rule(operands, axes, **params)
    results = primitive.bind(*operands, **params)
    return results, [None] * len(results)


def varying_over(x: Array, names: Sequence[str]) -> Array:
    """Casts `x` to vary over those mesh axes too. Its gradient is then summed over them."""
    return lax.pcast(x, tuple(a for a in names if a not in compat.varying_axes(x)), to="varying")


def _map_over_explicit_axes(
    primitive: Primitive,
    names: tuple[str, ...],
    operands: Sequence[Array],
    axes: Sequence[int | None],
    **params: Any,
) -> Batched:
    """Makes the axes manual that `shard_map` has left to the `vmap`, as a call needs them all."""
    if "group" in params:
        outer = jax.sharding.get_abstract_mesh().manual_axes
        params["group"] = for_nested_shard_map(params["group"], outer, names)
    is_batched = any(axis is not None for axis in axes)

    def on_device(*operands: Array) -> Sequence[Array]:
        if not is_batched:
            return primitive.bind(*operands, **params)
        operands = tuple(varying_over(x, names) for x in operands)
        return map_over_batch(primitive, operands, axes, **params)[0]

    specs = tuple(jax.P() if axis is None else jax.P(*[None] * axis, names) for axis in axes)
    compat.allow_nested_shard_maps()
    results = jax.shard_map(
        on_device,
        in_specs=specs,
        out_specs=jax.P(names) if is_batched else jax.P(),
        axis_names=frozenset(names),
        check_vma=any(map(compat.varying_axes, operands)),
    )(*jax.reshard(tuple(operands), specs))
    return results, [0 if is_batched else None] * len(results)


def map_over_batch(
    primitive: Primitive, operands: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> Batched:
    """The batching rule: one call for each element, so that the buffers suffice for any batch."""
    pairs = list(zip(operands, axes, strict=True))
    mapped = [None if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]

    def call(slices: list[Array | None]) -> Sequence[Array]:
        chosen = [x if one is None else one for x, one in zip(operands, slices, strict=True)]
        return primitive.bind(*chosen, **params)

    results = lax.map(call, mapped)
    return results, [0] * len(results)
