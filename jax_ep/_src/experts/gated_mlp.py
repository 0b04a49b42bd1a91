"""The experts of most models in one call. docs/ragged_dot.md is the reference."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ep._src.common import checks
from jax_ep._src.common.errors import ArgumentError, ArgumentTypeError
from jax_ep._src.experts import activation as activations
from jax_ep._src.experts import mlp, operands, quantized
from jax_ep._src.experts.forms import Call, Form, without_tail
from jax_ep._src.experts.mlp import Inputs
from jax_ep._src.experts.quantized import Layer
from jax_ep._src.fp8 import Quantized

_NAMES = ("rows", "gate", "up", "down", "biases[0]", "biases[1]", "biases[2]")


def _checked(arrays: Sequence[Any], biases: Any) -> Inputs:
    biases = (None,) * 3 if biases is None else biases
    if not isinstance(biases, tuple | list) or len(biases) != 3:
        raise ArgumentTypeError(
            "biases is not a tuple of three; pass (gate's, up's, down's), each an array or None"
        )
    matrices = [operands.checked(n, a, "gated_mlp") for n, a in zip(_NAMES, arrays, strict=False)]
    vectors = [
        bias if bias is None else operands.checked(name, checks.array(name, bias), "gated_mlp")
        for name, bias in zip(_NAMES[4:], biases, strict=True)
    ]
    x = Inputs(*map(operands.values, matrices), *vectors)
    operands.check_shapes(x.rows, x.gate, "gate")
    groups, hidden, width = x.gate.shape
    shapes = x.gate.shape, (groups, width, hidden), *[(groups, width)] * 2, (groups, hidden)
    for name, array, shape in zip(_NAMES[2:], x[2:], shapes, strict=True):
        if array is not None and array.shape != shape:
            raise ArgumentError(
                f"{name} has shape {array.shape} but gate has {x.gate.shape}; "
                f"pass {name} as {shape}"
            )
    return Inputs(*matrices, *vectors)


def _traced(activation: activations.Function, x: Inputs) -> activations.Activation | None:
    shape = len(operands.values(x.rows)), operands.values(x.gate).shape[2]
    return activations.trace(activation, shape)


def _activate(activation: activations.Function, sizes: Array, g: Array, u: Array) -> Array:
    """Zeros in the tails keep NaN from the gradients of whatever the function closes over."""
    arrays = (without_tail(array, sizes).astype(jnp.float32) for array in (g, u))
    return without_tail(activations.apply(activation, *arrays).astype(g.dtype), sizes)


def _unfused(call: Call, activation: activations.Function, sizes: Array, x: Inputs) -> Array:
    @jax.checkpoint
    def project_down(g: Array, u: Array) -> Array:
        arrays = _activate(activation, sizes, g, u), x.down, x.down_bias, sizes
        h, down, bias, groups = operands.varying_alike(arrays)
        return mlp.Matmuls(call, groups).affine(h, [(h, down)], bias)

    matmuls = mlp.Matmuls(call, sizes)
    rows = matmuls.finish(x.rows)  # This zeroes the tail of their gradient.
    g = matmuls.affine(rows, [(rows, x.gate)], x.gate_bias)
    return matmuls.finish(project_down(g, matmuls.affine(rows, [(rows, x.up)], x.up_bias)))


def _in_fp8(call: Call, activation: activations.Function, sizes: Array, x: Inputs) -> Array:
    both = Layer([x.gate, x.up], [x.gate_bias, x.up_bias])
    down = Layer([x.down], [x.down_bias])
    if traced := _traced(activation, x):
        return quantized.product(call, x.rows, [both, down], sizes, traced.value)
    inner, pairs = dataclasses.replace(call, zero_tail=False), zip(*both, strict=True)
    g, u = (quantized.product(inner, x.rows, [Layer([w], [bias])], sizes) for w, bias in pairs)
    return quantized.product(call, _activate(activation, sizes, g, u), [down], sizes)


def gated_mlp(
    rows: Array | Quantized,
    gate: Array | Quantized,
    up: Array | Quantized,
    down: Array | Quantized,
    group_sizes: Array | operands.PlannedSizes,
    *,
    activation: Callable[[Array, Array], Array] | None = None,
    biases: Sequence[Array | None] | None = None,
    zero_tail: bool = True,
    num_sms: int | None = None,
) -> Array:
    """Computes `activation(rows @ gate + b0, rows @ up + b1) @ down + b2` for each group of rows.

    Args:
      rows: `[C, H]`, in groups from row 0. Rows past the last group may hold anything.
      gate: `[L, H, F]`.
      up: `[L, H, F]`.
      down: `[L, F, H]`. All three may come from `quantize_weights`, and `rows` may then be
        `Quantized` too.
      group_sizes: `[L]` integers, such as `plan.group_sizes`. Any may be zero.
      activation: an elementwise function of two float32 arrays. By default it is `silu(g) * u`.
      biases: `(b0, b1, b2)`, each `[L, width]` or None.
      zero_tail: whether rows past the last group are zero in the result and in the gradient of
        `rows`. Otherwise they may be left unwritten.
      num_sms: the most SMs that the Hopper kernels take. By default it is all of them, or in
        `moe(chunks=n)` those that the exchange leaves.

    Returns:
      `[C, H]`, in the dtype that `rows` and the matrices promote to, to which the biases are cast.
      With `Quantized` weights it is that of `rows`, or bfloat16 if they are `Quantized` too.
    """
    x = _checked((rows, gate, up, down), biases)
    sizes = operands.sizes_within(
        group_sizes, operands.values(x.rows), operands.values(x.gate), "gate"
    )
    activation = activations.checked(activation)
    in_fp8 = quantized.check(x.rows, {"gate": x.gate, "up": x.up, "down": x.down})
    dtype = quantized.result_dtype(x.rows) if in_fp8 else jnp.result_type(*x[:4])
    options = operands.options(zero_tail, num_sms)
    call = Call(Form.Y, dtype, operands.resolve_precision(None), **options)
    if in_fp8:
        return _in_fp8(call, activation, sizes, x)
    sizes, x = operands.varying_alike((sizes, jax.tree.map(lambda a: a.astype(dtype), x)))
    traced = _traced(activation, x)
    if traced is None or x.rows.size == 0 or x.gate.size == 0:
        return _unfused(call, activation, sizes, x)
    return mlp.forward(call, traced, sizes, x)
