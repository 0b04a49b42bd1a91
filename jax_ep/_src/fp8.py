"""The FP8 formats, and the layouts of their scales."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jax_ep._src.common import checks
from jax_ep._src.common.errors import ArgumentError

# The biased exponent of 1.0, which fills the last word of packed scales.
_ONE = 127
_BLOCKS = (32, 64, 128, 256)
_LAYOUTS = ("row", "column", "packed")
_STATIC = {"static": True}

Layout = Literal["row", "column", "packed"]


@dataclasses.dataclass(frozen=True)
class Fp8:
    """E4M3, with one scale for each block of a row: `max(amax, 1e-4) / 448`.

    Attributes:
      block: the values that share a scale: 32, 64, 128 or 256. A row's last block may be short.
      scale: "float32"; "pow2", rounded up to a power of two; or "ue8m0", that power in one byte.
      layout: of the scales that `quantize=` returns. "row" is `[C, blocks]`, and "column" is
        `[blocks, C]`. "packed" is int32 `[ceil(blocks / 4), C]`, and needs `scale="ue8m0"`.
      gradients: as a `wire=`, it compresses the call's cotangents too.
    """

    block: int = 128
    scale: Literal["float32", "pow2", "ue8m0"] = "float32"
    layout: Layout = "row"
    gradients: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", checks.integer("block", self.block, -checks.MAX_INDEX))
        object.__setattr__(self, "gradients", checks.flag("gradients", self.gradients))
        checks.one_of("block", self.block, _BLOCKS)
        checks.one_of("scale", self.scale, ("float32", "pow2", "ue8m0"))
        checks.one_of("layout", self.layout, _LAYOUTS)
        if self.layout == "packed" and self.scale != "ue8m0":
            raise ArgumentError(
                f"scale is {self.scale!r} but layout='packed' holds one byte a scale; "
                "pass scale='ue8m0', or another layout"
            )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Rows or matrices in FP8. An element stands for its value times the scale of its block.

    It is a pytree of its two arrays, and unpacks into them.

    Attributes:
      values: float8_e4m3fn, in the shape of the rows or the matrices.
      scales: one for each block of a row, or for each `block x block` tile of a matrix.
      block: as in `Fp8`.
      layout: of the scales, as in `Fp8`. Matrices have "row".
    """

    values: jax.Array
    scales: jax.Array
    _: dataclasses.KW_ONLY
    block: int = dataclasses.field(default=128, metadata=_STATIC)
    layout: Layout = dataclasses.field(default="row", metadata=_STATIC)
    # What `_uneven_widths` gave when this was made. It outlives a cut of the arrays by `shard_map`.
    _uneven: tuple[int, ...] | None = dataclasses.field(default=None, metadata=_STATIC)

    def __post_init__(self) -> None:
        if self._uneven is None:
            object.__setattr__(self, "block", checks.integer("block", self.block, 1))
            checks.one_of("block", self.block, _BLOCKS)
            checks.one_of("layout", self.layout, _LAYOUTS)
            object.__setattr__(self, "_uneven", _uneven_widths(self))

    def __iter__(self) -> Iterator[jax.Array]:
        return iter((self.values, self.scales))


def _uneven_widths(quantized: Quantized) -> tuple[int, ...]:
    """The sizes of the axes that have several blocks, of which the last is short."""
    values, scales = (getattr(array, "shape", ()) for array in quantized)  # They may be specs.
    widths = list(values[-1:])
    # The axis before the last has blocks unless each of its rows has its own scales.
    if quantized.layout == "row" and values[-2:-1] != scales[-2:-1]:
        widths += values[-2:-1]
    block = quantized.block
    return tuple(sorted(width for width in widths if width > block and width % block))


def require_uncut(name: str, quantized: Quantized) -> None:
    """Equal parts of an uneven width begin inside a block, although their shapes may all fit."""
    before, now = quantized._uneven, _uneven_widths(quantized)
    if before and before != now:
        width = max(before, key=lambda width: before.count(width) - now.count(width))
        raise ArgumentError(
            f"{name} was quantised at a width of {width} in blocks of {quantized.block}, and then "
            f"cut to {quantized.values.shape}, so its values would meet the wrong scales; pad the "
            "width with zeros until each part is whole blocks, or quantise with a smaller block"
        )


def require_row_layout(name: str, tree: Any) -> None:
    """In the other layouts the scales' first axis does not count rows, whatever its size is."""
    for path, node in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, Quantized)):
        if isinstance(node, Quantized) and node.layout != "row":
            raise ArgumentError(
                f"{name}{jax.tree_util.keystr(path)} has scales in layout={node.layout!r}; pass a "
                "Quantized with layout='row'"
            )


def in_format(values: jax.Array, scales: jax.Array, fp8: Fp8) -> Quantized:
    """From values and the backends' float32 scales `[..., rows, blocks]`."""
    return Quantized(values, lay_out(scales, fp8), block=fp8.block, layout=fp8.layout)


def lay_out(scales: jax.Array, fp8: Fp8) -> jax.Array:
    """Converts the backends' float32 scales `[..., rows, blocks]` to what `fp8` asks for."""
    if fp8.scale == "ue8m0":
        # The exponent of inf and NaN has every bit set, which is this type's NaN.
        scales = (scales.view(jnp.uint32) >> 23).astype(jnp.uint8)
    if fp8.layout == "packed":
        filler = [(0, 0)] * (scales.ndim - 1) + [(0, -scales.shape[-1] % 4)]
        scales = jnp.pad(scales, filler, constant_values=_ONE).view(jnp.int32)
    if fp8.layout != "row":
        scales = scales.mT
    return scales.view(jnp.float8_e8m0fnu) if scales.dtype == jnp.uint8 else scales


def with_plain_scales(quantized: Quantized) -> Quantized:
    """Undoes `lay_out`. Scales in uint8 are the bytes of "ue8m0", as checkpoints store them."""
    scales = quantized.scales if quantized.layout == "row" else quantized.scales.mT
    if quantized.layout == "packed":
        scales = scales.view(jnp.uint8)[..., : -(-quantized.values.shape[-1] // quantized.block)]
    if scales.dtype == jnp.uint8:
        scales = scales.view(jnp.float8_e8m0fnu)
    return dataclasses.replace(quantized, scales=scales.astype(jnp.float32), layout="row")
