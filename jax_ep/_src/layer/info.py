"""What `moe` reports about a call's routing."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._src.backends.base import Array
from jax_ep._src.common.compat import varying_axes
from jax_ep._src.layer.sharding import Partition
from jax_ep._src.primitives.define import varying_over


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MoeInfo:
    """What `moe` returns beside its result with `return_info=True`: a pytree of int32 arrays.

    Attributes:
      loads: `[E]`, the choices of each expert over all N tokens, each counted once.
      rounds: `[]`, the most rounds that a group took.
      num_invalid: `[]`, the ids that were neither an expert nor -1.
      num_excluded: `[]`, the active ranks' choices whose experts are on excluded ranks.
    """

    loads: jax.Array
    rounds: jax.Array
    num_invalid: jax.Array
    num_excluded: jax.Array


def gather_info(
    ids: Array, rounds: Array, excluded: Array, experts: int, partition: Partition
) -> MoeInfo:
    """The totals over all tokens, from each device's own figures."""
    # Invalid ids are counted in bin E, and -1 in the bin after it.
    bins = jnp.where(ids == -1, experts + 1, jnp.where((ids >= 0) & (ids < experts), ids, experts))
    counts = jnp.zeros(experts + 2, jnp.int32).at[bins.ravel()].add(1)
    counts = _reduce(lax.psum, jnp.append(counts, excluded), partition.token_axes)
    rounds = _reduce(lax.pmax, rounds, tuple(sorted({*partition.token_axes, *partition.f_axes})))
    return MoeInfo(counts[:experts], rounds, counts[experts], counts[-1])


def _reduce(collective: Callable[..., Array], x: Array, axes: tuple[str, ...]) -> Array:
    """JAX wants `x` to vary over all the axes, and can be set to keep those of size 1 from it."""
    x = varying_over(x, axes)
    axes = tuple(axis for axis in axes if lax.axis_size(axis) > 1 or axis in varying_axes(x))
    return collective(x, axes) if axes else x
