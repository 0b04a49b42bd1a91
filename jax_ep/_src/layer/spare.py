"""`moe(spare=)`: levels the ranks' loads with copies of the busiest experts, in each call."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._src.backends.base import Array, Tree
from jax_ep._src.common import checks, compat
from jax_ep._src.common.errors import ArgumentError
from jax_ep._src.common.group import Group
from jax_ep._src.layer import collectives, levelling
from jax_ep._src.layer.exchange import Exchange
from jax_ep._src.layer.experts import Traced
from jax_ep._src.layer.tokens import Tokens
from jax_ep._src.ops import operands, row_sums
from jax_ep._src.primitives import retraced, saved
from jax_ep._src.primitives.define import varying_over
from jax_ep._src.runtime import registry

# The loads are counted in units of several choices if their sum would be more than this. That
# keeps them exact in float32, and far from overflow in int32.
_MOST_LOAD = 2**23


def level(exchange: Exchange, traced: Traced, params: Tree, tokens: Tokens) -> tuple[Tree, Tokens]:
    """The parameters of this rank's slots, and the tokens with slots in place of experts."""
    group, rank = exchange.group, lax.axis_index(exchange.group.axes)
    _require_same_on_all_ranks(traced, group)
    # Where `expert_fn` has a collective, the devices may hold parts of the same experts. So their
    # groups must all put the same expert into a slot.
    others = group.others(collectives.axes_used(traced.expert_fn.jaxpr))
    ids, chosen = saved.always(_route(tokens.ids, rank, exchange, others))

    def with_copies(leaf: Array) -> Array:
        return retraced.call(functools.partial(_with_copies, group), leaf, chosen, rank)

    return jax.tree.map(with_copies, params), tokens._replace(ids=ids)


@compat.usual_promotion()
def _route(ids: Array, rank: Array, exchange: Exchange, others: tuple[str, ...]) -> Tree:
    """The slot of each choice, and the expert in each spare slot."""
    group, experts = exchange.group, exchange.options.experts
    local = -(-experts // group.ranks)
    is_valid = (ids >= 0) & (ids < experts)
    bins = jnp.where(is_valid, ids, group.ranks * local)
    counts = jnp.zeros(group.ranks * local + 1, jnp.int32).at[bins.ravel()].add(1)

    groups = math.prod(size for name, size in group.mesh_shape if name in others)
    unit = -(-groups * group.ranks * ids.size // _MOST_LOAD)
    own_loads, lower, is_active = row_sums.count_over_group(counts[:-1] // unit, rank, group)
    loads = own_loads
    if others:
        both = varying_over(jnp.concatenate([loads, is_active]), others)
        loads, present = jnp.split(lax.psum(both, others), [len(loads)])
        is_active = present == groups
    # All those groups must choose alike, so all go by the nodes of the first.
    found = registry.find(group.mesh_shape, group.axes)
    nodes = jnp.array(found[-1].nodes[0] if found and found[-1].nodes else [0] * group.ranks)
    chosen = levelling.choose(loads.reshape(-1, local), is_active, nodes, exchange.spare)

    numbers = levelling.number_choices(bins, counts) // unit + jnp.append(lower, 0)[bins]
    if others:
        # Each group gives a copy the same fraction of its own choices.
        stretch = jnp.append(loads / jnp.maximum(own_loads, 1), 0)
        numbers = (numbers * stretch[bins]).astype(jnp.int32)
    return jnp.where(is_valid, levelling.slots_of(bins, numbers, chosen, local), -1), chosen.expert


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@compat.usual_promotion()
def _with_copies(group: Group, leaf: Array, experts: Array, rank: Array) -> Array:
    """This rank's `[L, ...]` parameters, followed by those of its spare slots.

    `experts` is `Copies.expert`. A slot that is not used gets the rank's own first expert, since
    `expert_fn` may divide by a parameter.
    """
    local, own = len(leaf), operands.Leaf("params", leaf, 1)
    first_experts = lax.iota(jnp.int32, group.ranks)[:, None] * local
    index = jnp.where(experts < 0, first_experts, experts) - rank * local
    index = jnp.where((index >= 0) & (index < local), index, -1)

    flat = own.flat()
    if flat.dtype in checks.FLOATS:
        copies = row_sums.add_up(flat, index, group)
    else:
        # Only floats can be combined, and bfloat16 holds the value of any byte exactly.
        as_bytes = flat if jax.dtypes.itemsize_bits(flat.dtype) < 8 else flat.view(jnp.uint8)
        copies = row_sums.add_up(as_bytes.astype(jnp.bfloat16), index, group)
        copies = copies.astype(as_bytes.dtype).view(flat.dtype)
    # On a GPU, XLA joins flat arrays three times as fast as those of more dimensions.
    joined = jnp.concatenate([flat.ravel(), copies.ravel()])
    return own.form().restore(joined, (local + len(copies),))


def _forward(group: Group, leaf: Array, experts: Array, rank: Array) -> tuple[Array, object]:
    checks.summable(f"a leaf {leaf.shape} of params", leaf, "its gradient with spare=")
    return _with_copies(group, leaf, experts, rank), (experts, rank)


def _backward(group: Group, residuals: tuple[Array, Array], gradient: Array) -> tuple[object, ...]:
    return _send_home(gradient, *residuals, group), None, None


_with_copies.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnames="group", inline=True)
@compat.usual_promotion()
def _send_home(gradient: Array, experts: Array, rank: Array, group: Group) -> Array:
    """Adds the gradients of each expert's copies to its own, in float32."""
    slots, local = len(gradient), len(gradient) - experts.shape[1]
    held = jnp.concatenate([rank * local + lax.iota(jnp.int32, local), experts[rank]])
    # No rank holds an expert twice: a copy either fills its rank, or empties its expert.
    is_held = held == lax.iota(jnp.int32, group.ranks * local)[:, None]
    index = jnp.where(is_held, lax.iota(jnp.int32, slots), -1).max(1).reshape(-1, local)
    flat = operands.Leaf("params", gradient, 1).flat()
    return row_sums.add_up(flat, index, group).reshape(local, *gradient.shape[1:])


def _require_same_on_all_ranks(traced: Traced, group: Group) -> None:
    """A copy runs on another rank, so all that is particular to an expert has to be in `params`."""
    found = collectives.depends_on_rank(traced.expert_fn.jaxpr)
    found.update(*map(compat.varying_axes, traced.closure))
    if axes := [name for name in group.axes if name in found]:
        raise ArgumentError(
            f"expert_fn depends on its rank along {axes}, through axis_index, a collective or "
            "its closure, but with spare= an expert may run on any rank; pass what it needs "
            "as a leaf of params, such as jnp.arange(E) for the expert's number"
        )
    meshes = (jax.typeof(x).sharding.mesh for x in traced.closure if isinstance(x, jax.core.Tracer))
    if not compat.checks_vma(group.axes) and any(
        set(m.manual_axes) & set(group.axes) for m in meshes
    ):
        raise ArgumentError(
            "expert_fn closes over a value from inside a shard_map with check_vma=False, which may "
            "differ between ranks, but with spare= an expert may run on any rank; pass that value "
            "as a leaf of params, or set check_vma=True"
        )
