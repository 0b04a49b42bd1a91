"""Cuts the tokens into chunks, and runs one chunk's exchange beside another's experts."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ep._src.backends.base import Array, Tree
from jax_ep._src.common import checks
from jax_ep._src.common.group import Group
from jax_ep._src.layer.tokens import Tokens, padded
from jax_ep._src.ops import api
from jax_ep._src.ops.pending import unpack
from jax_ep._src.ops.plan import Plan
from jax_ep._src.runtime import card


@dataclasses.dataclass(frozen=True)
class Chunk:
    """The arguments of one chunk's dispatch and combine."""

    plan: Plan
    x: Tree
    dispatch_options: dict[str, Any]
    combine_options: dict[str, Any]


def split(tokens: Tokens, count: int) -> list[Tokens]:
    """Token t goes to chunk `t % count`.

    Neighbouring tokens tend to choose the same experts, so chunks of consecutive tokens would be
    less evenly loaded.
    """
    if count == 1:
        return [tokens]
    tokens = padded(tokens, len(tokens.ids) + -len(tokens.ids) % count)
    return [jax.tree.map(lambda a, i=i: a[i::count], tokens) for i in range(count)]


def join(results: Sequence[Array], length: int) -> Array:
    """Undoes `split`, for `length` tokens."""
    if len(results) == 1:
        return results[0]
    each, *row = results[0].shape
    return jnp.stack(results, 1).reshape(each * len(results), *row)[:length]


def pipeline(
    chunks: Sequence[Chunk],
    experts: Callable[[Tree, Tree, Plan], Array],
    params: Tree,
    group: Group,
) -> list[Array]:
    """Each chunk's result. While one's experts run, later ones arrive and earlier ones leave.

    The experts wait only for their own chunk's rows, so a slow exchange in one step can catch up in
    the next. Only the first dispatch and the last combine have no experts to run beside.
    """
    first, last, count = chunks[0], chunks[-1], len(chunks)
    if count == 1:
        rows = unpack(_dispatch(first, False))
        output = experts(params, rows, first.plan)
        return [unpack(_combine(output, first, False))]

    arriving = [_dispatch(c, True) for c in chunks]
    # Sharing costs nothing here. In the backward pass it is a sum, which runs beside the exchange.
    leaves, structure = jax.tree.flatten(params)
    shared = [_share(x, count) if x.dtype in checks.FLOATS else [x] * count for x in leaves]

    leaving = []
    for i, chunk in enumerate(chunks):
        rows = api.dispatch_finish(arriving[i])
        with card.beside_exchange(group):
            own = jax.tree.unflatten(structure, [each[i] for each in shared])
            output = experts(own, rows, chunk.plan)
        if chunk is not last:
            leaving.append(_combine(output, chunk, True))
    results = [api.combine_finish(pending) for pending in leaving]
    return [*results, unpack(_combine(output, last, False))]


def _dispatch(chunk: Chunk, overlap: bool) -> Any:
    options = {"zero_tail": True, "overlap": overlap, **chunk.dispatch_options}
    return api.begin_dispatch(chunk.x, chunk.plan, **options)


def _combine(rows: Array, chunk: Chunk, overlap: bool) -> Any:
    options = {"zero_tail": True, "overlap": overlap, **chunk.combine_options}
    return api.begin_combine(rows, chunk.plan, addend=None, as_planned=True, **options)


# Under `jit` the rule is the same object in each layer, so equal layers are still seen as equal.
@functools.partial(jax.jit, static_argnums=1, inline=True)
def _share(leaf: Array, count: int) -> list[Array]:
    """`leaf`, `count` times. Their gradients are added here, in one pass and in float32."""

    @jax.custom_jvp
    def share(leaf: Array) -> list[Array]:
        return [leaf] * count

    @share.defjvp
    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], Tree]:
        # The casts change no value. Transposed, they widen each gradient before the sum.
        [primal], wide = primals, tangents[0].astype(jnp.float32)
        return [primal] * count, [wide.astype(primal.dtype) for _ in range(count)]

    return share(leaf)
