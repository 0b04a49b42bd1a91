"""An operand of a grouped matmul: its arrays, and the format that says how to read them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_ep._src.common.errors import ArgumentError

# The names of the formats. "e4m3" is that of a `Quantized`.
HALVES = ("bfloat16", "float16")
FLOATS = (*HALVES, "float32")
PACKED = ("mxfp4", "nvfp4", "int4", "fp8", "int8")

# Packed weights are stored in steps of so many values along K, and so many columns.
STEP, COLUMNS = 128, 8

# Word `4 * t + j` of a column's step holds the values `32 * j + 8 * p + 2 * t + h`, which are those
# that lane t of a quad gives to the tensor cores. Value h of pair p is at bit `16 * h + SHIFTS[p]`.
SHIFTS = 0, 8, 4, 12
FOUR_BITS = PACKED[:3]
# E2M1's bits at the low end of a bfloat16's exponent stand for the value times 2^-126. A kernel
# multiplies them by the stored scale times 2^GAIN, and `factor` makes up for the rest.
E2M1_EXPONENT = -126
GAINS = {"mxfp4": 0, "nvfp4": 118}
E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


@dataclasses.dataclass(frozen=True)
class Format:
    """How an operand's arrays are read.

    | name | values | scales |
    |---|---|---|
    | a float | `[C, K]` or `[L, K, N]` | None |
    | "e4m3" | the same; weights have K as their minor axis in memory | float32, one a block |
    | "fp8", "int8" | `[L, steps, N, 128]` | uint32 `[L, steps * scale_words, N]` |
    | 4 bits | uint32 `[L, steps, N, 16]` | the same |
    """

    name: str
    # The values along K that share a scale. "e4m3" weights share it along as many columns.
    block: int = 0
    # The dtype of the scales that fill a packed format's words, from the low bits up.
    scale_dtype: str = "float32"
    # A packed format's K and N if they were padded with zeros, or else 0.
    unpadded: tuple[int, int] = (0, 0)
    # For "fp8": its whole N if each 128 of its columns have the same scales, or else 0.
    tiled_columns: int = 0

    @property
    def scale_words(self) -> int:
        """The words of scales that a packed column has in each step."""
        return STEP // (self.block or STEP) * jnp.dtype(self.scale_dtype).itemsize // 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    values: Array
    scales: Any = None
    # float32 `[L, steps, N / 8]`, a further scale for each 8 columns. It is the same in all steps,
    # which it has so that a spec for `[L, K, N]` can cut it like the other arrays.
    factor: Any = None
    _: dataclasses.KW_ONLY
    format: Format = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(operand: "Array | Operand") -> "Operand":
        if isinstance(operand, Operand):
            return operand
        return Operand(operand, format=Format(operand.dtype.name))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the rows or the matrices that it stands for."""
        if self.format.name not in PACKED:
            return self.values.shape
        *outer, steps, columns, _ = self.values.shape
        stored = steps * STEP, columns
        for axis, size, unit, old in zip(
            "KN", stored, (STEP, COLUMNS), self.format.unpadded, strict=True
        ):
            if size % unit or (old and size != old + -old % unit):
                raise ArgumentError(
                    f"packed weights were cut along {axis} to a part of {size}, but the whole "
                    f"and each part must be multiples of {unit}; pad the checkpoint's "
                    "tensors with zeros, or cut them before pack_weights"
                )
        return *outer, *(
            old or size for old, size in zip(self.format.unpadded, stored, strict=True)
        )

    def dequantize(self, dtype: DTypeLike = jnp.bfloat16) -> Array:
        """What it stands for, as a plain array."""
        values, scales = self.values, self.scales
        if self.format.name in FLOATS:
            return values.astype(dtype)
        if self.format.name in PACKED:
            values, scales = _unpacked_values(self), _unpacked_scales(self)
        else:
            for axis in range(1, values.ndim):
                scales = jnp.repeat(scales, self.format.block, axis)
        part = tuple(map(slice, self.shape))
        return (values[part].astype(jnp.float32) * scales[part]).astype(dtype)

    def matrix(self, group: Array, dtype: DTypeLike) -> Array:
        """One group's weights, `[K, N]`."""
        return jax.tree.map(lambda array: array[group][None], self).dequantize(dtype)[0]


def _along_k(array: Array) -> Array:
    """From `[..., steps, N, values]` to `[..., K, N]`."""
    *outer, steps, columns, count = array.shape
    return array.mT.reshape(*outer, steps * count, columns)


def _unpacked_values(w: Operand) -> Array:
    if w.format.name not in FOUR_BITS:
        return _along_k(w.values)
    words = w.values.reshape(*w.values.shape[:-1], 4, 4).mT
    shifts = jnp.uint32([[shift, 16 + shift] for shift in SHIFTS])
    codes = (words[..., None, :, None] >> shifts[:, None] & 15).astype(jnp.int32)
    codes = _along_k(codes.reshape(*w.values.shape[:-1], STEP))
    if w.format.name == "int4":
        return codes - 8
    sizes = jnp.select([codes % 8 == code for code in range(8)], [*map(jnp.float32, E2M1)])
    return jnp.where(codes < 8, sizes, -sizes)


def _unpacked_scales(w: Operand) -> Array:
    scales = _along_k(w.scales[..., None].view(w.format.scale_dtype)).astype(jnp.float32)
    if w.format.name in GAINS:
        # Without the barrier, XLA multiplies the factor by the constant first, which underflows.
        scales = lax.optimization_barrier(scales * 2.0 ** (GAINS[w.format.name] + E2M1_EXPONENT))
        scales *= w.factor[..., :1, :].repeat(COLUMNS, -1)
    return jnp.repeat(scales, w.format.block, -2)
