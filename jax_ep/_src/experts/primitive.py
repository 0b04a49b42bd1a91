"""One bilinear primitive for all three forms. The kernel is chosen when it is lowered."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, mlir

from jax_ep._src.common import compat
from jax_ep._src.experts import choice
from jax_ep._src.experts.forms import DEFAULT_PRECISION, Call, Form, without_tail
from jax_ep._src.experts.hopper import cache_key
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

        results = compat.lower_with_token(run, ctx, operands)
        if platform == "gpu":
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


def product(call: Call, left: Array, right: Array, sizes: Array) -> Array:
    """The operands have one dtype and vary over the same axes, and the groups fit in the rows."""
    return _product_p.bind(left, right, sizes, call=call)[0]


def _abstract_eval(left: Any, right: Any, sizes: Any, *, call: Call) -> list[Any]:
    shape = call.form.shape(left.shape, right.shape, sizes.shape[0])
    return [compat.aval_like(left, shape, call.dtype)]


def _multiply(platform: str, left: Array, right: Array, sizes: Array, *, call: Call) -> list[Array]:
    if left.size == 0 or right.size == 0:
        return [jnp.zeros(call.form.shape(left.shape, right.shape, len(sizes)), call.dtype)]
    result = choice.multiply(call, platform, left, right, sizes)
    return [without_tail(result, sizes) if call.form is not Form.W and call.zero_tail else result]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    (left, right, sizes), (left_dot, right_dot, _) = primals, tangents
    result = product(call, left, right, sizes)
    terms = [
        product(call, a, b, sizes)
        for a, b in ((left_dot, right), (left, right_dot))
        if not isinstance(a, ad.Zero) and not isinstance(b, ad.Zero)
    ]
    return [result], [sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Array | None]:
    """The cotangent takes the result's place among the three, and the unknown one is made."""
    known = dict(zip(call.form.operands, operands, strict=False)) | {call.form: cotangents[0]}

    def make(form: Form) -> Array | None:
        if isinstance(cotangents[0], ad.Zero) or not ad.is_undefined_primal(known[form]):
            return None
        left, right = (known[operand] for operand in form.operands)
        dtype = known[form].aval.dtype
        # The cotangent may have another dtype than the operands. Rounding it keeps the fast
        # kernels in use, so only a precision above the default promotes the operand instead.
        common = (
            dtype if call.precision == DEFAULT_PRECISION else jnp.promote_types(dtype, call.dtype)
        )
        transposed = dataclasses.replace(call, form=form, dtype=dtype)
        return product(transposed, left.astype(common), right.astype(common), operands[2])

    return [*map(make, call.form.operands), None]


_product_p = define("ragged_dot", _abstract_eval, _multiply, _jvp)
ad.primitive_transposes[_product_p] = _transpose
