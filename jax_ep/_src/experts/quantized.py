"""The grouped matmul of `Quantized` weights, as a primitive that has no derivative."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from jax_ep._src import fp8
from jax_ep._src.common import compat
from jax_ep._src.common.errors import ArgumentError, ArgumentTypeError
from jax_ep._src.experts import choice, operands, portable, primitive
from jax_ep._src.experts.activation import Program
from jax_ep._src.experts.forms import Call, cut, without_tail
from jax_ep._src.experts.quantize import quantize_rows
from jax_ep._src.fp8 import Quantized

_SCALES = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float8_e8m0fnu, jnp.uint8)))


class Layer(NamedTuple):
    """`rows @ w + bias` for one array of weights, or the activation of that for two."""

    weights: Sequence[Quantized]
    biases: Sequence[Array | None]


def _check_scales(name: str, operand: Quantized) -> None:
    """The first dimension of the values has no blocks."""
    fp8.require_uncut(name, operand)
    (count, *widths), scales = operand.values.shape, operand.scales
    if len(widths) == 2:
        fp8.require_row_layout(name, operand)
    blocks = [-(-width // operand.block) for width in widths]
    shape, dtypes = {
        "row": ((count, *blocks), _SCALES),
        "column": ((blocks[0], count), _SCALES),
        "packed": ((-(-blocks[0] // 4), count), (jnp.dtype(jnp.int32),)),
    }[operand.layout]
    if scales.shape != shape or scales.dtype not in dtypes:
        raise ArgumentError(
            f"{name} has values {operand.values.shape} and {scales.dtype} scales {scales.shape}, "
            f"but block={operand.block} and layout={operand.layout!r} need scales such as "
            f"{dtypes[0]} {shape}; give Quantized the block and layout of its scales, and cut both "
            "arrays alike, between blocks"
        )


def check(rows: Any, weights: Mapping[str, Any]) -> bool:
    """Whether the call is in FP8. The operands' values already have the right shapes."""
    named = {"rows": rows, **weights}
    found = [name for name, operand in named.items() if isinstance(operand, Quantized)]
    for name in found:
        _check_scales(name, named[name])
    if found and (plain := [name for name in weights if name not in found]):
        raise ArgumentTypeError(
            f"{found[0]} is Quantized but {plain[0]} is not; pass quantize_weights({plain[0]})"
        )
    return bool(found)


def result_dtype(rows: Any) -> Any:
    return jnp.dtype(jnp.bfloat16) if isinstance(rows, Quantized) else rows.dtype


def product(
    call: Call,
    rows: Array | Quantized,
    layers: Sequence[Layer],
    sizes: Array,
    activation: Program | None = None,
) -> Array:
    """Applies the layers in turn. Each layer's rows are cast to FP8, unless they are in FP8."""
    sizes, arguments = operands.varying_alike((sizes, (rows, layers)))
    leaves, tree = jax.tree.flatten(arguments)
    return _product_p.bind(sizes, *leaves, call=call, activation=activation, tree=tree)[0]


def _dequantize(values: Array, scales: Array, block: int, axes: Sequence[int]) -> Array:
    for axis in axes:
        scales = jnp.repeat(scales, block, axis)
    return values.astype(jnp.float32) * cut(scales, values.shape)


def _hopper_blocks(call: Call, platform: str, operands: Sequence[Quantized]) -> int | None:
    """The number of blocks for the FP8 kernel, or None if the call takes the portable loop."""
    gpu = choice.local_gpu() if platform == "gpu" else None
    if call.implementation == "lax":
        return None
    if call.implementation == "tokamax":
        reason = "tokamax is not given Quantized operands"
    elif gpu is None or gpu.generation != choice.HOPPER:
        reason = (
            f"the FP8 kernel needs compute capability 9, unlike {gpu.name if gpu else platform}"
        )
    elif any(operand.block != 128 for operand in operands):
        reason = "the FP8 kernel needs Fp8(block=128)"
    else:
        return min(gpu.sms, call.num_sms or gpu.sms)
    if call.implementation != "auto":
        raise choice.refusal(call, reason)
    if gpu is not None:
        choice.warn_once(reason)
    return None


def _in_a_loop(
    call: Call, rows: Quantized, layer: Layer, sizes: Array, epilogue: Callable[..., Array]
) -> Array:
    def tile(group: Array, take: Any) -> Array:
        left = _dequantize(take(rows.values), take(rows.scales), rows.block, [1])
        products = []
        for w, bias in zip(*layer, strict=True):
            right = _dequantize(w.values[group], w.scales[group], w.block, [0, 1])
            total = jnp.dot(left, right, precision=call.precision)
            products.append(total if bias is None else total + bias[group])
        return epilogue(*products)

    shape = len(rows.values), layer.weights[0].values.shape[2]
    return portable.map_tiles(tile, jnp.zeros(shape, call.dtype), sizes)


def _multiply(
    call: Call,
    activation: Program | None,
    platform: str,
    sizes: Array,
    rows: Array | Quantized,
    layers: Sequence[Layer],
) -> Array:
    # Rows are cast here, and not before the primitive, where their gradient would be a silent zero.
    if not isinstance(rows, Quantized):
        rows = quantize_rows(rows, layers[0].weights[0].block)
    rows = fp8.with_plain_scales(rows)
    layers = [Layer([*map(fp8.with_plain_scales, one.weights)], one.biases) for one in layers]
    blocks = _hopper_blocks(call, platform, [rows, *(w for one in layers for w in one.weights)])

    def epilogue(*products: Array) -> Array:
        if activation is None or len(products) == 1:
            return products[0]
        g, u = (array.astype(call.dtype) for array in products)
        return activation(g, u, in_kernel=bool(blocks))[0].astype(call.dtype)

    # The kernel casts the hidden rows itself, if they are made of whole blocks.
    count = len(layers) if blocks and layers[0].weights[0].values.shape[2] % 128 == 0 else 1
    if blocks:
        from jax_ep._src.experts.hopper import fp8 as kernel

        options = {"dtype": call.dtype, "blocks": blocks, "epilogue": epilogue}
        result = kernel.multiply(rows, layers[:count], sizes, **options)
    else:
        result = _in_a_loop(call, rows, layers[0], sizes, epilogue)
    rest = layers[count:]
    return _multiply(call, activation, platform, sizes, result, rest) if rest else result


def _shape(leaves: Sequence[Any], tree: Any) -> tuple[int, int]:
    return leaves[0].shape[0], tree.unflatten(leaves)[1][-1].weights[0].values.shape[2]


def _abstract_eval(_: Any, *leaves: Any, call: Call, activation: Any, tree: Any) -> list[Any]:
    return [compat.aval_like(leaves[0], _shape(leaves, tree), call.dtype)]


def _implement(
    platform: str, sizes: Array, *leaves: Array, call: Call, activation: Any, tree: Any
) -> list[Array]:
    if not all(leaf.size for leaf in leaves):
        return [jnp.zeros(_shape(leaves, tree), call.dtype)]
    result = _multiply(call, activation, platform, sizes, *tree.unflatten(leaves))
    return [without_tail(result, sizes) if call.zero_tail else result]


def _jvp(*_: Any, **__: Any) -> NoReturn:
    raise ArgumentError(
        "a product with Quantized weights is not differentiable; train with float weights, or put "
        "jax.lax.stop_gradient on its operands"
    )


# (sizes, *leaves of (rows, layers)) -> [result]
_product_p = primitive.define("quantized_ragged_dot", _abstract_eval, _implement, _jvp)
