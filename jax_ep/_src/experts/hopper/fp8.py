"""The kernel for `x @ w` in FP8, with a scale for each 128 values of a row and each tile of `w`.

The tensor cores multiply one block of 128 at a time. Each such product is scaled and added to a
float32 sum in registers, which also avoids the short accumulator of FP8 `wgmma`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.backends.base import FP8
from jax_ep._src.experts import activation
from jax_ep._src.experts.forms import cut, pad
from jax_ep._src.experts.hopper import pipeline, rows
from jax_ep._src.experts.hopper.pipeline import ALIGN, HALF, TILE_M, Ref, Ring, Tile
from jax_ep._src.experts.quantized import Layer
from jax_ep._src.fp8 import Quantized

BLOCK = 128
# Tiles of neighbouring groups overlap by fewer rows than this.
_GAP = TILE_M + ALIGN


class _Operand(NamedTuple):
    """Padded values and scales, in the order in which the kernel reads them."""

    values: Array
    scales: Array


def multiply(
    x: Quantized,
    layers: Sequence[Layer],
    sizes: Array,
    *,
    dtype: Any,
    blocks: int,
    epilogue: Callable[..., Array],
) -> Array:
    """Applies the layers in turn, each with `epilogue` of its products. The tail is unwritten.

    All but the last have two weights whose width divides by 128, and cast their results to FP8.
    """
    shape = len(x.values), layers[-1].weights[0].values.shape[2]
    # Plain loads read the scales, with no check of bounds, so they must cover any last tile.
    scales = jnp.pad(pad(x.scales.T, (1, ALIGN)), ((0, 0), (0, TILE_M)))
    arrays = [pad(x.values, (ALIGN, BLOCK), TILE_M), scales]
    for index, layer in enumerate(layers):
        result = FP8 if index < len(layers) - 1 else dtype
        gap = _GAP if index else 0
        arrays = _apply(layer, _Operand(*arrays), gap, sizes, result, blocks, epilogue)
    return cut(arrays[0], shape)


def _scaled(block: Array) -> tuple[Array, Array]:
    """One block of each row, divided by the scale that `Fp8()` gives it, and the scales."""
    [block] = activation.widened([block], in_kernel=True)
    scales = jnp.maximum(jnp.abs(block).max(axis=1), 1e-4) / float(jnp.finfo(FP8).max)
    return block * rows.spread(1 / scales, block.shape, 0), scales


def _apply(
    layer: Layer,
    x: _Operand,
    gap: int,
    sizes: Array,
    dtype: Any,
    blocks: int,
    epilogue: Callable[..., Array],
) -> list[Array]:
    """The scales of `x` are transposed, and each group's lie `gap` further on than the last's.

    An FP8 result comes with scales that have a gap, so that a tile can store those of all its rows
    without overwriting another group's.
    """
    # FP8 `wgmma` needs the summed dimension to be the minor one in both operands.
    weights = [
        _Operand(pad(w.values.mT, (1, rows.CHUNK, BLOCK), BLOCK), pad(w.scales, (1, 1, 2)))
        for w in layer.weights
    ]
    padded, steps = (len(x.values), weights[0].values.shape[1]), x.values.shape[1] // BLOCK
    # A tile takes two blocks of weights: one of each array, or two neighbours in the only one.
    across = 2 // len(weights)

    def parts(weights: Sequence[_Operand], tile: Tile) -> list[tuple[Any, Array]]:
        return [(w, tile.n * across + index) for index in range(across) for w in weights]

    def produce(refs: Any, ring: Ring, tile: Tile, first: Array) -> int:
        def fill(step: Array) -> None:
            summed = pl.ds(step * BLOCK, BLOCK)
            sources = [refs[0].values.at[pl.ds(rows.first_row(tile), TILE_M), summed]]
            for w, block in parts(refs[1], tile):
                sources.append(w.values.at[tile.group, pl.ds(block * BLOCK, BLOCK), summed])
            ring.fill(first + step, sources)

        pipeline.repeat(steps, fill)
        return steps

    def consume(
        refs: Any,
        outputs: Sequence[Ref],
        ring: Ring,
        tile: Tile,
        first: Array,
        half: Array,
        writer: pipeline.Writer,
    ) -> int:
        origin, begin, end = rows.own_rows(tile, half)

        def load_scales(step: Array) -> list[Array]:
            place = pl.ds(origin + tile.group * gap, HALF)
            of_rows = rows.load_vector(refs[0].scales.at[step, place], 0)
            return [of_rows, *(w.scales[tile.group, step, n] for w, n in parts(refs[1], tile))]

        def add_block(step: Array, carry: Any) -> Any:
            sums, (of_rows, *of_weights) = carry
            # The next step's scales are loaded now, so that the products hide their latency.
            upcoming = load_scales(jnp.minimum(step + 1, steps - 1))

            def product(part: int) -> Array:
                # A wait between the two products also keeps ptxas from giving each its own
                # accumulator, for which there are too few registers.
                left, *rights = ring.wait(first + step, part)

                def run(accumulator: Ref) -> Array:
                    mine = left.at[pl.ds(half * HALF, HALF)]
                    plgpu.wgmma(accumulator, mine, rights[part].transpose((1, 0)))
                    return accumulator[...]

                block = pl.run_scoped(run, plgpu.ACC((HALF, BLOCK), jnp.float32))
                return block * rows.spread(of_rows * of_weights[part], block.shape, 0)

            sums = [lax.optimization_barrier(sums[part] + product(part)) for part in range(2)]
            ring.release(first + step)
            # Without this further use of a zero, ptxas clears the second accumulator one register
            # at a time. Adding it changes no value, and makes the kernel about 5% faster.
            zero = plgpu.layout_cast(jnp.zeros(HALF, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
            upcoming[0] += lax.optimization_barrier(zero)
            return sums, upcoming

        busy = jnp.where(rows.is_busy(tile, begin, end), jnp.int32(steps), 0)
        ring.skip(first, steps - busy)
        zeros = plgpu.layout_cast(jnp.zeros((HALF, BLOCK), jnp.float32), plgpu.Layout.WGMMA)
        carry = [zeros, zeros], load_scales(jnp.int32(0))
        sums, _ = lax.fori_loop(jnp.int32(0), busy, add_block, carry)
        for index in range(across):
            column, mine = (tile.n * across + index) * BLOCK, sums[index : index + len(weights)]
            value = epilogue(*rows.with_biases(mine, refs[2], tile.group, column))
            if dtype == FP8:
                value, scales = _scaled(value)
                outputs[1][tile.n, pl.ds(origin + tile.group * _GAP, HALF)] = scales
            writer.store(value, outputs[0], origin, column, (begin, end))
        return steps

    buffers, n_tiles = [(BLOCK, BLOCK)] * 3, pl.cdiv(padded[1], across * BLOCK)
    kernel = pipeline.Kernel(
        "grouped_matmul_fp8", buffers, rows.m_tiles, n_tiles, produce, consume, waits_twice=True
    )
    outputs = [jax.ShapeDtypeStruct(padded, dtype)]
    if dtype == FP8:
        outputs.append(jax.ShapeDtypeStruct((n_tiles, padded[0] + len(sizes) * _GAP), jnp.float32))
    return kernel(sizes, (x, weights, rows.pad_biases(layer.biases)), outputs, blocks)
