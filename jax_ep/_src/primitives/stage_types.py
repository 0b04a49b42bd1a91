"""Mends the types of arrays under a `vmap` over a mesh axis, such as a pipeline's stages.

JAX forgets that an array varies along that axis in two places: for the batched inputs of a loop's
body, and for a backward rule's gradient that is all zeros, and so is not batched.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ep._src.backends.base import Array, Tree
from jax_ep._src.primitives.define import varying_over


def of_loop_inputs(tree: Tree) -> Tree:
    """The same arrays. Call it inside the loop."""
    return jax.tree.map(functools.partial(_retyped_p.bind, broadcast=False), tree)


def of_gradients(tree: Tree) -> Tree:
    """The same arrays, with a copy for each stage of those that are not batched."""
    return jax.tree.map(functools.partial(_retyped_p.bind, broadcast=True), tree)


def _batch(
    axis_data: Any, arrays: Sequence[Array], axes: Sequence[int | None], *, broadcast: bool
) -> tuple[Array, Any]:
    [array], [axis], manual = arrays, axes, jax.sharding.get_abstract_mesh().manual_axes
    names = [name for name in axis_data.spmd_name or () if name in manual]
    explicit = axis_data.explicit_mesh_axis
    if axis is None and broadcast and (names or explicit):
        array, axis = batching.broadcast(array, axis_data.size, 0, explicit), 0
    if axis is not None:
        array = varying_over(array, names)
    return _retyped_p.bind(array, broadcast=broadcast), axis


_retyped_p = Primitive("jax_ep_retyped")
_retyped_p.def_abstract_eval(lambda aval, **_: aval)
_retyped_p.def_impl(lambda x, **_: x)
mlir.register_lowering(_retyped_p, lambda _, x, **__: [x])
ad.deflinear2(_retyped_p, lambda cotangent, _, **__: [cotangent])
batching.fancy_primitive_batchers[_retyped_p] = _batch
