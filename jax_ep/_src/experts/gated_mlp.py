"""The experts of most models in one call. docs/ragged_dot.md is the reference."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial
from jax.typing import DTypeLike

from jax_ep._src.common import checks
from jax_ep._src.common.errors import ArgumentError, ArgumentTypeError
from jax_ep._src.experts import activation as activations
from jax_ep._src.experts import arguments, mlp
from jax_ep._src.experts.forms import Call, Form, without_tail
from jax_ep._src.experts.mlp import Inputs
from jax_ep._src.experts.operand import Operand
from jax_ep._src.experts.packing import PackedWeights
from jax_ep._src.fp8 import Fp8, Quantized

_NAMES = ("rows", "gate", "up", "down", "biases[0]", "biases[1]", "biases[2]")


def _checked(matrices: Sequence[Any], biases: Any) -> tuple[Inputs, str]:
    """The inputs, and the name of the first matrices, whose shape the others must fit."""
    biases = (None,) * 3 if biases is None else biases
    if not isinstance(biases, tuple | list) or len(biases) != 3:
        raise ArgumentTypeError(
            "biases is not a tuple of three; pass (gate's, up's, down's), each an array or None"
        )

    def checked(name: str, array: Any) -> Any:
        if array is None and name not in ("rows", "up", "down"):
            return None
        is_bias = name.startswith("biases")
        return arguments.checked(name, checks.array(name, array) if is_bias else array, "gated_mlp")

    x = Inputs(*map(checked, _NAMES, (*matrices, *biases)))
    if x.gate is None and x.gate_bias is not None:
        raise ArgumentError("biases[0] is given but gate is None; pass (None, up's, down's)")
    first = "up" if x.gate is None else "gate"
    arguments.check_shapes(x.rows, getattr(x, first), first)
    groups, hidden, width = known = getattr(x, first).shape
    shapes = known, (groups, width, hidden), *[(groups, width)] * 2, (groups, hidden)
    for name, array, shape in zip(_NAMES[2:], x[2:7], shapes, strict=True):
        if array is not None and array.shape != shape:
            raise ArgumentError(
                f"{name} has shape {array.shape} but {first} has {known}; pass {name} as {shape}"
            )
    return x, first


def _unfused(
    call: Call, dtype: Any, activation: activations.Function, sizes: Array, x: Inputs
) -> Array:
    matmuls = mlp.Matmuls(call, sizes)
    ones = matmuls.ones(x.rows.shape[0])

    @jax.checkpoint
    def project_down(*products: Array) -> Array:
        # Zeros in the tails keep NaN from the gradients of whatever the function closes over.
        wide = (without_tail(product, sizes).astype(jnp.float32) for product in products)
        h = without_tail(activations.apply(activation, *wide).astype(jnp.float32), sizes)
        column = ones if x.row_weights is None else without_tail(x.row_weights, sizes)
        arrays = [((h * column).astype(call.dtype), x.down)], [(column, x.down_bias)], sizes
        terms, biases, groups = arguments.varying_alike(arrays)
        return mlp.Matmuls(call, groups).giving(dtype).affine(Form.Y, terms, biases)

    # This zeroes the tail of their gradient.
    rows = x.rows if isinstance(x.rows, Operand) else matmuls.finish(x.rows)
    products = (matmuls.affine(Form.Y, [(rows, w)], [(ones, b)]) for w, b in x.first_layer())
    return matmuls.finish(project_down(*(checkpoint_name(p, mlp.HIDDEN) for p in products)))


def _prepared(
    rows: Any,
    gate: Any,
    up: Any,
    down: Any,
    group_sizes: Any,
    row_weights: Array | None,
    *,
    activation: Callable[..., Array] | None,
    biases: Sequence[Array | None] | None,
    zero_tail: bool,
    num_sms: int | None = None,
    compute: Fp8 | DTypeLike | None = None,
    dtype: Any = None,
    parts: Sequence[Sequence[Array]] = (),
    invariant: bool = False,
    usual_rows: int | None = None,
) -> tuple[mlp.Spec | Callable[[Array, Inputs], Array], Array, Inputs]:
    """The spec of the fused passes, or else the function to take; and the sizes and inputs."""
    x, first = _checked((rows, gate, up, down), biases)
    sizes = arguments.sizes_within(group_sizes, x.rows, x.up, first)
    pairs = x.first_layer()
    activation = activations.checked(activation, len(pairs))
    weights = {name: w for name, w in zip(_NAMES[1:], x[1:4], strict=False) if w is not None}
    inner, casts = arguments.formats(x.rows, weights, compute)
    dtype = inner if dtype is None else jnp.dtype(dtype)
    if compute is None:
        x = arguments.cast(x, inner)
    elif not isinstance(compute, Fp8):
        inner = casts["operand_dtype"]
    elif not isinstance(x.up, Operand):
        inner = jnp.dtype(jnp.bfloat16)  # It has the range for any loss scale.
    options = casts | {"operand_dtype": inner} | arguments.options(zero_tail, num_sms)
    options |= {"invariant": invariant, "usual_rows": usual_rows}
    call = Call(Form.Y, inner, arguments.resolve_precision(None), **options)
    x = x._replace(row_weights=None if row_weights is None else row_weights[:, None])
    if not call.fp8 and all(part.dtype == inner for part in jax.tree.leaves(parts)):
        x = x._replace(parts=jax.lax.stop_gradient(parts))
    sizes, x = arguments.varying_alike((sizes, x))
    traced = activations.trace(activation, (x.rows.shape[0], x.up.shape[2]), len(pairs))
    formats = {w.format if isinstance(w, Operand) else None for w, _ in pairs}
    if traced is None or len(formats) > 1 or 0 in x.rows.shape + x.up.shape:
        return functools.partial(_unfused, call, dtype, activation), sizes, x
    return mlp.Spec(call, traced, dtype), sizes, x


def weighted_mlp(*arrays: Any, **options: Any) -> Array:
    """`gated_mlp`, with float32 `[C]` or None after the sizes, by which the result is multiplied.

    The option `dtype` is that of the result, `parts` are those of `Inputs`, and `invariant` and
    `usual_rows` those of `Call`.
    """
    way, sizes, x = _prepared(*arrays, **options)
    return mlp.forward(way, sizes, x) if isinstance(way, mlp.Spec) else way(sizes, x)


def fp8_passes(
    *arrays: Any, **options: Any
) -> tuple[Array, Callable[[Any], tuple[Any, ...]]] | None:
    """`jax.vjp` of `weighted_mlp` for `Quantized` rows and cotangents, which JAX cannot type.

    The gradients are (rows, gate, up, down, biases, row weights), the first in the result's dtype.
    It is None unless the matrices are trained in FP8 and the activation is fused.
    """
    spec, sizes, x = _prepared(*arrays, **options)
    if not isinstance(spec, mlp.Spec) or isinstance(x.up, Operand) or not spec.call.fp8:
        return None
    y, linear, saved = mlp.linearize(spec, sizes, x)
    wanted = spec.dtype, *(None if array is None else array.dtype for array in x[1:-1])
    return y, Partial(_PullBack(dataclasses.replace(linear, wanted=wanted)), sizes, saved)


@dataclasses.dataclass(frozen=True)
class _PullBack:
    """Unlike a closure, it equals another of the same spec, as a part of a pytree's type must."""

    spec: mlp.Spec

    def __call__(self, sizes: Array, saved: Any, cotangent: Any) -> tuple[Any, ...]:
        y_bar = arguments.checked("the cotangent", cotangent, "gated_mlp")
        found = mlp.pull_back(self.spec, sizes, saved, arguments.varying_alike((sizes, y_bar))[1])
        return *found[:4], found[4:7], jax.tree.map(jnp.ravel, found.row_weights)


def gated_mlp(
    rows: Array | Quantized,
    gate: Array | Quantized | PackedWeights | None,
    up: Array | Quantized | PackedWeights,
    down: Array | Quantized | PackedWeights,
    group_sizes: Array | arguments.PlannedSizes,
    *,
    activation: Callable[..., Array] | None = None,
    biases: Sequence[Array | None] | None = None,
    compute: Fp8 | DTypeLike | None = None,
    zero_tail: bool = True,
    num_sms: int | None = None,
) -> Array:
    """Computes `activation(rows @ gate + b0, rows @ up + b1) @ down + b2` for each group of rows.

    Args:
      rows: `[C, H]`, in groups from row 0. Rows past the last group may hold anything.
      gate: `[L, H, F]`, or None for `activation(rows @ up + b1) @ down + b2`.
      up: `[L, H, F]`.
      down: `[L, F, H]`. All three may come from `quantize_weights` or `pack_weights`, and `rows`
        may then be `Quantized`.
      group_sizes: `[L]` integers, such as `plan.group_sizes`. Any may be zero.
      activation: an elementwise function of two float32 arrays. By default it is `silu(g) * u`.
        With no gate it takes one array, and must be given.
      biases: `(b0, b1, b2)`, each `[L, width]` or None.
      compute: a dtype or an `Fp8`, to which float operands are cast for the products, forward and
        backward. Each gradient has its input's own dtype.
      zero_tail: whether rows past the last group are zero in the result and in the gradient of
        `rows`. Otherwise they may be left unwritten.
      num_sms: the most SMs that the Hopper kernels take. By default it is all of them, or in
        `moe(chunks=n)` those that the exchange leaves.

    Returns:
      `[C, H]`, in the dtype that `rows` and the matrices promote to, to which the biases are cast.
      With `compute` or quantised weights it is that of `rows`, or bfloat16 if they are `Quantized`.
    """
    options = {"biases": biases, "compute": compute, "zero_tail": zero_tail, "num_sms": num_sms}
    return weighted_mlp(rows, gate, up, down, group_sizes, None, activation=activation, **options)
