"""Traces a function to a program that compares equal to any other trace of the same operations.

A model's layers are usually alike, but each has an `expert_fn` of its own, so JAX's caches, which
go by the function object, would miss. Nor can they be trusted when the object is the same, since
its closure may have changed. So `moe` traces `expert_fn` in every call, which is cheap, and looks
the trace up. Equal layers then share one differentiation and one lowering.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

Tree = Any


class Program:
    """A traced function. It takes the traced values of its closure, and then its own arguments."""

    def __init__(self, jaxpr: Any, constants: Sequence[Any], results: Any) -> None:
        self.jaxpr = jaxpr
        self._constants = constants
        self._results = results

    # Many programs are only read and called, and never need a key.
    @functools.cached_property
    def _key(self) -> Hashable:
        return _describe_jaxpr(self.jaxpr), tuple(map(_describe, self._constants)), self._results

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __call__(self, captured: Sequence[Any], *arguments: Tree) -> Tree:
        closure = merge(list(captured), self._constants)
        results = jax.core.eval_jaxpr(self.jaxpr, closure, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self._results, results)

    def map_equations(self, change: Callable[[Any], Any]) -> "Program":
        """Replaces each equation of the top level by `change(equation)`, of the same types."""
        jaxpr = self.jaxpr.replace(eqns=[change(equation) for equation in self.jaxpr.eqns])
        return Program(jaxpr, self._constants, self._results)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash


def trace(function: Callable[..., Tree], *arguments: Tree) -> tuple[Program, list[Any]]:
    """The program, and the traced values in the function's closure, with None for each constant.

    `jax.closure_convert` would leave the values that have no gradient in the closure, where a
    backward pass cannot use them.
    """
    traced, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    captured = [x if isinstance(x, jax.core.Tracer) else None for x in traced.consts]
    constants = [None if isinstance(x, jax.core.Tracer) else x for x in traced.consts]
    return Program(traced.jaxpr, constants, jax.tree.structure(results)), captured


# The cache is small because a program keeps the arrays in its closure alive.
@functools.lru_cache(maxsize=32)
def jitted(
    function: Callable[..., Tree], *static: Hashable, inline: bool = False
) -> Callable[..., Tree]:
    """`function` under `jit`, with its first arguments fixed. Equal arguments give one object."""

    def moe(*arguments: Tree) -> Tree:
        return function(*static, *arguments)

    return jax.jit(moe, inline=inline)


def merge(some: Tree, others: Tree) -> Tree:
    """`some`, with each None replaced by its counterpart in `others`."""
    return jax.tree.map(
        lambda a, b: b if a is None else a, some, others, is_leaf=lambda x: x is None
    )


def _describe_jaxpr(jaxpr: Any) -> Hashable:
    """All that a jaxpr computes, with its variables numbered in the order of their first use."""
    numbers: dict[Any, int] = {}

    def variables(some: Sequence[Any]) -> Hashable:
        return tuple(
            (
                x.aval,
                _describe(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers)),
            )
            for x in some
        )

    inputs = variables([*jaxpr.constvars, *jaxpr.invars])
    equations = tuple(
        (
            equation.primitive,
            variables([*equation.invars, *equation.outvars]),
            tuple((name, _describe(value)) for name, value in equation.params.items()),
            equation.ctx,
            str(equation.source_info.name_stack),
        )
        for equation in jaxpr.eqns
    )
    return inputs, equations, variables(jaxpr.outvars)


def _describe(value: Any) -> Any:
    """A key for a constant or a parameter, which is equal only if one can replace the other.

    Functions, such as a custom derivative's rules, compare by identity. So do device arrays. The
    program keeps them alive, so their ids are not used again while its key exists.
    """
    if hasattr(value, "eqns"):
        consts = getattr(value, "consts", ())
        return _describe_jaxpr(getattr(value, "jaxpr", value)), tuple(map(_describe, consts))
    if isinstance(value, tuple | list):
        return type(value), tuple(map(_describe, value))
    if isinstance(value, jax.Array):
        return "object", id(value)
    if isinstance(value, float | complex | np.ndarray | np.generic):
        # Their bytes tell 0.0 from -0.0, and make a NaN equal to itself.
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return "object", id(value)
    return type(value), value
