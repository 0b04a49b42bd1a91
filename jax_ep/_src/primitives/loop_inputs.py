"""Mends the types of the arrays that a loop reads, under a `vmap` with a `spmd_axis_name`.

When JAX batches a loop's body, it forgets that the batched inputs vary along that axis. A product
that broadcasts one of them then fails.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_ep._src.backends.base import Array, Tree
from jax_ep._src.primitives.define import varying_over


def retyped(tree: Tree) -> Tree:
    """The same arrays. Call it inside the loop."""
    return jax.tree.map(_retyped_p.bind, tree)


def _batch(
    axis_data: Any, arrays: Sequence[Array], axes: Sequence[int | None]
) -> tuple[Array, Any]:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    names = [name for name in axis_data.spmd_name or () if name in manual and axes[0] is not None]
    return _retyped_p.bind(varying_over(arrays[0], names)), axes[0]


_retyped_p = Primitive("jax_ep_retyped")
_retyped_p.def_abstract_eval(lambda aval: aval)
_retyped_p.def_impl(lambda x: x)
mlir.register_lowering(_retyped_p, lambda _, x: [x])
batching.fancy_primitive_batchers[_retyped_p] = _batch
