"""The user's activation, traced once into a list of elementwise operations.

The list can be run on arrays of any shape, inside a kernel too. Equal functions give equal lists,
so a new closure compiles nothing anew.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jax_ep._src.common.errors import ArgumentError

# Pallas lowers each of these, on every supported version of JAX that has it.
_FUSABLE = (
    {"abs", "add", "add_any", "div", "max", "min", "mul", "neg", "sub"}
    | {"exp", "integer_pow", "log", "logistic", "one_minus_square", "rsqrt", "square", "tanh"}
    | {"and", "convert_element_type", "eq", "ge", "gt", "le", "lt", "ne", "not", "or", "select_n"}
)
# Under a mesh, JAX puts these into derivatives. They leave a scalar as it is.
_IDENTITIES = frozenset(("reduce_sum", "reshard"))
_CALLS = frozenset(("jit", "custom_jvp_call", "custom_vjp_call"))
_DTYPES = (jnp.dtype(jnp.float32), jnp.dtype(bool))
# A model's activation often ends with a cast to one of these.
_NARROW = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))


class _Unfusable(Exception):
    pass


class _Constant(NamedTuple):
    value: float
    dtype: Any


class _Operation(NamedTuple):
    primitive: core.Primitive
    params: tuple[tuple[str, Any], ...]
    # An integer stands for an earlier value. The first two values are the function's arguments.
    operands: tuple[int | _Constant, ...]


def _is_fusable(equation: Any) -> bool:
    name = equation.primitive.name
    if name == "integer_pow" and equation.params["y"] < 2:  # Not every Pallas has these powers.
        return False
    dtypes = _DTYPES + _NARROW if name == "convert_element_type" else _DTYPES
    return name in _FUSABLE and equation.outvars[0].aval.dtype in dtypes


def _inline(
    closed: Any, arguments: Sequence[Any], operations: list[_Operation], skipped: Collection[str]
) -> list[Any]:
    """Appends the equations of a closed jaxpr to `operations`, and returns its results."""
    if closed.consts:
        raise _Unfusable
    values = dict(zip(closed.jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> int | _Constant:
        aval = atom.aval
        if isinstance(atom, core.Literal):
            return _Constant(float(atom.val), jax.dtypes.canonicalize_dtype(aval.dtype))
        return values[atom]

    for equation in closed.jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        operands = tuple(map(read, equation.invars))
        results: list[Any]
        if name in _CALLS:
            called = params.get("jaxpr") or params["call_jaxpr"]
            results = _inline(called, operands, operations, skipped)
        elif name in skipped:
            results = list(operands)
        elif not _is_fusable(equation):
            raise _Unfusable
        elif name == "convert_element_type" and isinstance(operands[0], _Constant):
            dtype = params["new_dtype"]
            results = [_Constant(float(dtype.type(operands[0].value)), dtype)]
        else:
            # Pallas does not know the addition that derivatives use.
            primitive = lax.add_p if name == "add_any" else equation.primitive
            operations.append(_Operation(primitive, tuple(params.items()), operands))
            results = [len(operations) + 1]
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in closed.jaxpr.outvars]


def widened(arrays: list[Array], *, in_kernel: bool) -> list[Array]:
    """Casts to float32 some arrays that may just have been rounded to 16 bits."""
    # Without the barrier, a kernel rounds them one by one, which is slower than in pairs.
    arrays = lax.optimization_barrier(arrays) if in_kernel else arrays
    return [array.astype(jnp.float32) for array in arrays]


def _fast_logistic(x: Array) -> Array:
    """A reciprocal square root is one instruction on a GPU, where a division is about ten."""
    root = lax.rsqrt(1 + lax.exp(-x))
    return root * root


@dataclasses.dataclass(frozen=True)
class Program:
    operations: tuple[_Operation, ...]
    results: tuple[int | _Constant, ...]

    @classmethod
    def trace(cls, function: Callable[..., Any], skipped: Collection[str] = ()) -> "Program":
        scalar = jax.ShapeDtypeStruct((), jnp.float32)
        operations: list[_Operation] = []
        results = _inline(jax.make_jaxpr(function)(scalar, scalar), (0, 1), operations, skipped)
        return cls(tuple(operations), tuple(results))

    def is_constant(self) -> bool:
        varying: set[int | _Constant] = {0, 1}
        for index, operation in enumerate(self.operations, start=2):
            if varying.intersection(operation.operands):
                varying.add(index)
        return varying.isdisjoint(self.results)

    def __call__(self, g: Array, u: Array, *, in_kernel: bool = False) -> list[Array]:
        """Computes in float32."""
        values = widened([g, u], in_kernel=in_kernel)

        def read(operand: int | _Constant) -> Array:
            if isinstance(operand, int):
                return values[operand]
            return jnp.full_like(values[0], operand.value, operand.dtype)

        for primitive, params, operands in self.operations:
            if in_kernel and primitive is lax.logistic_p:
                values.append(_fast_logistic(read(operands[0])))
            else:
                values.append(primitive.bind(*map(read, operands), **dict(params)))
        return [read(result) for result in self.results]


class Activation(NamedTuple):
    value: Program
    # The value, and its derivatives by each of the two arguments.
    derivatives: Program


def trace(function: Callable[[Array, Array], Array]) -> Activation | None:
    """It is None if the function closes over arrays, or has an operation that no kernel can run."""

    def value(g: Array, u: Array) -> Array:
        result = function(g, u)
        if not isinstance(result, jax.Array):
            raise ArgumentError(
                f"activation returned a {type(result).__name__}; pass an elementwise function of "
                "two arrays that returns one array"
            )
        if result.shape:
            raise _Unfusable
        return result.astype(jnp.float32)

    try:
        # A sum in the function itself is no identity, since its real arguments are not scalars.
        programs = (
            Program.trace(value),
            Program.trace(jax.value_and_grad(value, (0, 1)), _IDENTITIES),
        )
    except _Unfusable:
        return None
    # In a kernel, a constant has no layout in the registers, and so cannot be stored.
    return None if programs[0].is_constant() else Activation(*programs)
