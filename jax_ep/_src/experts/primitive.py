"""One bilinear primitive for all three forms. The kernel is chosen when it is lowered."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, mlir, partial_eval

from jax_ep._src.backends.base import FP8
from jax_ep._src.common import compat
from jax_ep._src.common.errors import ArgumentError
from jax_ep._src.experts import arguments, choice
from jax_ep._src.experts.forms import (
    DEFAULT_PRECISION,
    Call,
    Epilogue,
    Form,
    Operands,
    total,
    without_tail,
)
from jax_ep._src.experts.hopper import cache_key
from jax_ep._src.experts.operand import Format, Operand
from jax_ep._src.fp8 import Fp8
from jax_ep._src.primitives.define import register_batching


def define(
    name: str,
    abstract_eval: Callable[..., list[Any]],
    implement: Callable[..., Sequence[Array]],
    jvp: Callable[..., Any],
) -> Primitive:
    """A primitive with a list of results, lowered by `implement(platform, *arrays, **params)`."""
    primitive = Primitive(f"jax_ep_{name}")
    primitive.multiple_results = True

    def lower(platform: str, ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
        def run(token: None, *arrays: Array) -> tuple[None, Sequence[Array]]:
            return token, implement(platform, *arrays, **params)

        with choice.lowering_for(platform):
            results = compat.lower_with_token(run, ctx, operands)
        # An exported kernel is in an older syntax, which this JAX may not parse.
        if platform == "gpu" and not ctx.is_forward_compat():
            cache_key.strip_kernels(
                ir.InsertionPoint.current.block, ctx.module_context.symbol_table
            )
        return results

    @functools.partial(jax.jit, static_argnums=0)
    def jitted(params: tuple[tuple[str, Any], ...], *arrays: Array) -> list[Array]:
        return primitive.bind(*arrays, **dict(params))

    def eagerly(*arrays: Array, **params: Any) -> list[Array]:
        with jax.disable_jit(False):  # Otherwise the primitive would call itself without end.
            return jitted(tuple(params.items()), *arrays)

    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(eagerly)
    mlir.register_lowering(primitive, functools.partial(lower, "cpu"))
    for platform in ("gpu", "tpu"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)
    ad.primitive_jvps[primitive] = jvp
    register_batching(primitive)
    return primitive


def product(call: Call, left: Any, right: Any, sizes: Array) -> Array:
    """All arrays vary over the same axes, and the groups fit in the rows.

    Floats have one dtype, unless the call casts them.
    """
    leaves, tree = jax.tree.flatten((left, right))
    return _product_p.bind(sizes, *leaves, call=call, tree=tree)[0]


def for_derivatives(call: Call, weights: Any) -> Call:
    """A cast to FP8 counts as the identity. Derivatives are in FP8 unless weights are frozen."""
    if call.fp8 is None or isinstance(weights, Operand):
        return dataclasses.replace(call, fp8=None)
    return dataclasses.replace(call, fp8=dataclasses.replace(call.fp8, gradients=True))


def moving(tree: Any, tangents: Sequence[Any]) -> Any:
    """The tangents as that pytree, with None for zeros and for whatever is quantised."""

    def checked(node: Any) -> Any:
        if not isinstance(node, Operand):
            return node
        if jax.tree.leaves(node):
            raise ArgumentError(
                "quantised weights and Quantized rows are not differentiable; take the gradient by "
                "float rows or biases only, or put jax.lax.stop_gradient on the others"
            )
        return None

    dots = tree.unflatten([None if isinstance(dot, ad.Zero) else dot for dot in tangents])
    return jax.tree.map(checked, dots, is_leaf=lambda node: isinstance(node, Operand))


def _abstract_eval(sizes: Any, *leaves: Any, call: Call, tree: Any) -> list[Any]:
    left, right = tree.unflatten(leaves)
    shape = call.form.shape(left.shape, right.shape, sizes.shape[0])
    return [compat.aval_like(leaves[0], shape, call.dtype)]


def _multiply(platform: str, sizes: Array, *leaves: Array, call: Call, tree: Any) -> list[Array]:
    left, right = tree.unflatten(leaves)
    if not all(leaf.size for leaf in leaves):
        return [jnp.zeros(call.form.shape(left.shape, right.shape, len(sizes)), call.dtype)]
    [result] = choice.multiply(call, Operands([(left, [right])]), Epilogue(), sizes, platform)
    return [without_tail(result, sizes) if call.form is not Form.W and call.zero_tail else result]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call, tree: Any) -> Any:
    sizes, (left, right) = primals[0], tree.unflatten(primals[1:])
    left_dot, right_dot = moving(tree, tangents[1:])
    result = product(call, left, right, sizes)
    linear = for_derivatives(call, right)
    terms = [
        product(linear, a, b, sizes)
        for a, b in ((left_dot, right), (left, right_dot))
        if a is not None and b is not None
    ]
    return [result], [total(terms) if terms else jnp.zeros_like(result)]


def _transpose(
    cotangents: Sequence[Any], sizes: Array, *leaves: Any, call: Call, tree: Any
) -> list[Array | None]:
    """The cotangent takes the result's place among the three, and the unknown one is made."""
    known = dict(zip(call.form.operands, tree.unflatten(leaves), strict=True))
    known[call.form] = cotangents[0]

    def make(leaf: Any) -> Array | None:
        if isinstance(cotangents[0], ad.Zero) or not ad.is_undefined_primal(leaf):
            return None
        [form] = (form for form in call.form.operands if known[form] is leaf)
        dtype = leaf.aval.dtype
        # The cotangent may have another dtype than the operands. Rounding it keeps the fast
        # kernels in use, so only a precision above the default promotes the operand instead.
        common = (
            dtype if call.precision == DEFAULT_PRECISION else jnp.promote_types(dtype, call.dtype)
        )
        left, right = (known[operand] for operand in form.operands)
        if call.fp8 is None and call.operand_dtype is None:
            left, right = arguments.cast((left, right), common)
        return product(dataclasses.replace(call, form=form, dtype=dtype), left, right, sizes)

    return [None, *map(make, leaves)]


def in_fp8(fp8: Fp8, array: Array | Operand, sizes: Array) -> list[Operand]:
    """Rows in FP8; or matrices, as `Form.Y` and as `Form.X` read them. It has no derivative."""
    if isinstance(array, Operand):
        return [array]
    scales, *copies = _cast_p.bind(sizes, array, fp8=fp8, forms=(Form.Y, Form.X)[: array.ndim - 1])
    return [Operand(values, scales, format=Format("e4m3", fp8.block)) for values in copies]


def _cast_avals(_: Any, array: Any, *, fp8: Fp8, forms: Sequence[Form]) -> list[Any]:
    blocks = array.shape[0], *(-(-size // fp8.block) for size in array.shape[1:])
    copies = [compat.aval_like(array, array.shape, FP8)] * len(forms)
    return [compat.aval_like(array, blocks, jnp.dtype(jnp.float32)), *copies]


def _cast(platform: str, sizes: Array, array: Array, *, fp8: Fp8, forms: Any) -> list[Array]:
    gpu = choice.local_gpu() if platform == "gpu" else None
    copies = choice.cast(array, fp8, forms, sizes, gpu)
    return [copies[0].scales, *(copy.values for copy in copies)]


def refuse_second_derivative(*_: Any, **__: Any) -> NoReturn:
    raise ArgumentError(
        "an MLP with compute=Fp8() has only first derivatives; pass compute=jnp.bfloat16"
    )


def _cast_for_used_forms(is_used: list[bool], *others: Any) -> tuple[list[bool], Any]:
    """Under `checkpoint`, each pass casts the matrices itself, and may need one copy only."""
    equation = others[-1]  # JAX 0.12 passes one more argument before it.
    if not any(is_used):
        return [False, False], None
    kept = is_used[1:] if any(is_used[1:]) else [True] * len(is_used[1:])
    params = equation.params | {"forms": tuple(itertools.compress(equation.params["forms"], kept))}
    outvars = [*itertools.compress(equation.outvars, [True, *kept])]
    return [True, True], equation.replace(outvars=outvars, params=params)


# (sizes, array) -> [scales, *values for each form]
_cast_p = define("cast_to_fp8", _cast_avals, _cast, refuse_second_derivative)
partial_eval.dce_rules[_cast_p] = _cast_for_used_forms
# (sizes, *leaves of (left, right)) -> [result]
_product_p = define("ragged_dot", _abstract_eval, _multiply, _jvp)
ad.primitive_transposes[_product_p] = _transpose
