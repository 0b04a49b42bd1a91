"""A grouped matmul for the rows that `dispatch` returns."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._src import compat


def ragged_dot(rows: jax.Array, w: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """Multiplies each group of `rows [C, K]` by its matrix of `w [L, K, N]`."""
    axes = frozenset().union(*map(compat.varying_axes, (rows, w, group_sizes)))
    rows, w, group_sizes = (
        lax.pcast(a, tuple(axes - compat.varying_axes(a)), to="varying")
        for a in (rows, w, group_sizes)
    )
    used = (jnp.arange(len(rows)) < group_sizes.sum())[:, None]
    return jnp.where(used, lax.ragged_dot(jnp.where(used, rows, 0), w, group_sizes), 0)
