"""Moves what spare slots need: the loads, the copied experts, and their gradients.

All three are sums of rows that other ranks hold, so each is a `combine` with a routing that is
written out here. They have the deadlines of any other call, and wait for no excluded rank.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._src.backends.base import Array, MoveSpec, Routing
from jax_ep._src.common import checks
from jax_ep._src.common.group import Group
from jax_ep._src.layer.levelling import usual_promotion
from jax_ep._src.ops import operands
from jax_ep._src.primitives import exchange, retraced

# An expert is cut into up to this many tokens, so that all of a kernel's channels have work.
_MOST_PIECES = 256
# Narrower tokens would be mostly overhead.
_LEAST_WIDTH = 256


def count_over_group(counts: Array, rank: Array, group: Group) -> tuple[Array, Array, Array]:
    """The sums of `counts` over all ranks and over the lower ones, and which ranks are active.

    The sums must be below 2^24, so that float32 holds them exactly, in any order of addition. After
    a fault all is zero.
    """
    ranks = lax.iota(jnp.int32, group.ranks)
    # A row has a part for each of the three results. Only higher ranks count us as a lower one.
    for_lower = jnp.concatenate([counts, jnp.zeros_like(counts), ranks == rank])
    for_higher = jnp.concatenate([counts, counts, ranks == rank])
    rows = jnp.stack([for_lower, for_higher]).astype(jnp.float32)
    [sums] = _add_up(rows, (ranks > rank).astype(jnp.int32)[:, None], group)
    sums = jnp.where(jnp.isnan(sums), 0, sums).astype(jnp.int32)
    total, lower, present = jnp.split(sums, [len(counts), 2 * len(counts)])
    return total, lower, present > 0


# Under `jit` the trace is the same object in each layer, so equal layers are still seen as equal.
@functools.partial(jax.jit, static_argnames="group")
def with_copies(leaf: Array, experts: Array, rank: Array, group: Group) -> Array:
    """This rank's `[L, ...]` parameters, followed by those of its spare slots.

    `experts` is `Copies.expert`. A slot that is not used gets the rank's own first expert, since
    `expert_fn` may divide by a parameter.
    """
    return retraced.call(functools.partial(_with_copies, group), leaf, experts, rank)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_copies(group: Group, leaf: Array, experts: Array, rank: Array) -> Array:
    local, own = len(leaf), operands.Leaf("params", leaf, 1)
    first_experts = lax.iota(jnp.int32, group.ranks)[:, None] * local
    index = jnp.where(experts < 0, first_experts, experts) - rank * local
    index = jnp.where((index >= 0) & (index < local), index, -1)

    flat = own.flat()
    if flat.dtype in checks.FLOATS:
        copies = _add_up(flat, index, group)
    else:
        # Only floats can be combined, and bfloat16 holds the value of any byte exactly.
        as_bytes = flat if jax.dtypes.itemsize_bits(flat.dtype) < 8 else flat.view(jnp.uint8)
        copies = _add_up(as_bytes.astype(jnp.bfloat16), index, group)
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
@usual_promotion()
def _send_home(gradient: Array, experts: Array, rank: Array, group: Group) -> Array:
    """Adds the gradients of each expert's copies to its own, in float32."""
    slots, local = len(gradient), len(gradient) - experts.shape[1]
    held = jnp.concatenate([rank * local + lax.iota(jnp.int32, local), experts[rank]])
    # No rank holds an expert twice: a copy either fills its rank, or empties its expert.
    is_held = held == lax.iota(jnp.int32, group.ranks * local)[:, None]
    index = jnp.where(is_held, lax.iota(jnp.int32, slots), -1).max(1).reshape(-1, local)
    flat = operands.Leaf("params", gradient, 1).flat()
    return _add_up(flat, index, group).reshape(local, *gradient.shape[1:])


@usual_promotion()
def _add_up(rows: Array, index: Array, group: Group) -> Array:
    """Row i of rank r's result is the sum of all ranks' `rows[index[r, i]]`. -1 adds nothing."""
    (count, width), results = rows.shape, index.shape[1]
    most = min(group.max_tokens // results, width // _LEAST_WIDTH, _MOST_PIECES)
    pieces = math.gcd(width, 1 << (max(most, 1).bit_length() - 1))
    tokens, capacity = results * pieces, count * pieces
    index = index[:, :, None]
    row_of = jnp.where(index < 0, -1, index * pieces + lax.iota(jnp.int32, pieces))
    # With `shares_choices`, combine reads `rank_of` only to count choices for excluded ranks.
    # `gaps` says that the rows are one group, with no padding and no tail.
    routing = Routing(
        row_of=row_of.reshape(group.ranks, tokens, 1),
        rank_of=jnp.full((tokens, 1), -1, jnp.int32),
        gaps=jnp.full((1, 3), capacity, jnp.int32),
        failed=jnp.zeros(1, jnp.int32),
        weight_of=jnp.zeros(1, jnp.int32),
    )
    rows, *arrays = operands.varying(group, rows.reshape(capacity, width // pieces), *routing)
    spec = MoveSpec(capacity, batched=False, zero_tail=False, shares_choices=True)
    sums = exchange.combine(Routing(*arrays), [(rows, None)], group=group, spec=spec)
    return sums.reshape(results, width)
