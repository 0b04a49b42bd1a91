"""How a grouped matmul runs on Hopper: the order of its tiles, its warpgroups, and its launch.

A block stays on its SM and takes every n-th tile of the result. It has three warpgroups. The
producer copies operands into a ring of stages in shared memory, and runs ahead into the next tile.
Each of the two consumers multiplies half of a tile's rows, and stores them.

The blocks must stay in step. Those that read the same operand then do so at the same time, and only
one of them gets it from memory. So a 16-bit tile takes as long if half of it is empty.

For large matrices the blocks work in pairs, each a cluster. A pair takes neighbouring tiles, and
each of its blocks copies half of the operand that those share, to both. That saves up to a third of
the reads from L2. A stage is then empty only once the consumers of both blocks have left it.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.experts.forms import Call, Form, Operands
from jax_ep._src.experts.hopper.base import (
    ALIGN,
    HALF,
    SWIZZLE_BYTES,
    SWIZZLED,
    Ref,
    aliased,
    div,
    rem,
    repeat,
)
from jax_ep._src.experts.hopper.ring import PAIR, Ring, empty_barriers
from jax_ep._src.experts.hopper.writer import Writer, staging_scratch
from jax_ep._src.runtime.card import Gpu

# Of the SM's 227 KiB, this leaves room for the results' staging buffers and the barriers.
_RING_BYTES = 192 * 1024
# Pairs gain nothing if a group's matrix has fewer values than this.
_LARGE_MATRIX = 6 * 2**20


class Tile(NamedTuple):
    group: Array
    # The group's first row, and the row after its last.
    start: Array
    end: Array
    # The tile's place in the group's part of the result, counted in tiles.
    m: Array
    n: Array
    # In a pair: whether the other block's tile is above or below this one, and not beside it.
    is_stacked: Any = None


def _band(blocks: int) -> int:
    """Tiles go down a band of so many before they go across.

    The tiles that are in work at one time then form about a square, and so share the most operands
    through L2. Few blocks must not count on more of L2, since other kernels have the other SMs.
    """
    return round(math.sqrt(2 * blocks))


def takes_pairs(call: Call, operands: Operands, gpu: Gpu) -> bool:
    """Pairs need the whole card, since the SMs that an exchange leaves may not form clusters."""
    left, (right, *_) = operands.terms[0]
    # The shape of one group's weights, or of their gradient.
    matrix = (left.shape[1], right.shape[1]) if call.form is Form.W else right.shape[1:]
    return call.blocks(gpu) == gpu.sms and gpu.sms % 2 == 0 and math.prod(matrix) >= _LARGE_MATRIX


def tile_width(width: int, choices: Sequence[int] = (256, 192, 128)) -> int:
    """The width that wastes least. A tile's fixed costs count as 48 more columns."""
    fitting = [tile for tile in choices if tile <= width]
    return min(fitting, key=lambda tile: pl.cdiv(width, tile) * (tile + 48))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One grouped matmul. `produce` and `consume` return the number of steps that a tile took."""

    name: str
    # The shapes of a stage's buffers.
    buffers: Sequence[tuple[int, int]]
    # The number of tiles down and across, for the group of rows `start:end`.
    m_tiles: Callable[[Array, Array], Array]
    n_tiles: int
    # (inputs, ring, tile, first step)
    produce: Callable[[Any, Ring, Tile, Array], int | Array]
    # (inputs, outputs, ring, tile, first step, which half, writer)
    consume: Callable[[Any, Sequence[Ref], Ring, Tile, Array, Array, Writer], int | Array]
    # Whether the blocks work in pairs. One tile may then lie beyond the last of `n_tiles`.
    paired: bool = False

    def fold_tiles(
        self, sizes: Ref, blocks: int, body: Callable[[Tile, Any], Any], state: Any
    ) -> Any:
        """Runs `state = body(tile, state)` on this block's tiles."""

        def group(index: Array, carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            start, first_tile, state = carry
            end = start + sizes[index]
            m_tiles = self.m_tiles(start, end)
            down = div(m_tiles, size)
            stacked = down * self.n_tiles

            def tile(turn: Array, state: Any) -> Any:
                number = first_tile + turn * clusters
                top = div(number, band * self.n_tiles) * band
                rest, height = number - top * self.n_tiles, jnp.clip(down - top, 1, band)
                m, n = top + rem(rest, height), div(rest, height)
                if not self.paired:
                    return body(Tile(index, start, end, m, n), state)
                # A pair's tiles lie above each other, except in an odd last row of tiles.
                member, is_stacked = lax.axis_index(PAIR), number < stacked
                m = jnp.where(is_stacked, 2 * m + member, m_tiles - 1)
                n = jnp.where(is_stacked, n, 2 * (number - stacked) + member)
                return body(Tile(index, start, end, m, n, is_stacked), state)

            tiles = stacked + rem(m_tiles, size) * pl.cdiv(self.n_tiles, size)
            turns = div(tiles - first_tile + clusters - 1, clusters)
            return (
                end,
                first_tile + turns * clusters - tiles,
                lax.fori_loop(zero, turns, tile, state),
            )

        # A cluster is one block or a pair. The tiles that it takes at once count as one.
        zero, size = jnp.int32(0), 1 + self.paired
        clusters, band = blocks // size, _band(blocks) // size
        carry = zero, lax.axis_index("block"), state
        return lax.fori_loop(zero, jnp.int32(sizes.shape[0]), group, carry)[2]

    def run_producer(self, sizes: Ref, blocks: int, inputs: Any, ring: Ring) -> None:
        def produce(tile: Tile, step: Array) -> Array:
            return step + self.produce(inputs, ring, tile, step)

        steps = self.fold_tiles(sizes, blocks, produce, jnp.int32(0))
        # Pallas requires that every arrival at a barrier is waited for. This also keeps a block
        # alive until the other of its pair has stopped writing to it.
        repeat(jnp.minimum(steps, ring.stages), lambda i: plgpu.barrier_wait(ring.empty.at[i]))

    def ring_scratch(self, dtype: Any, **empty: Any) -> Ring:
        """The memory of a ring. `empty` has the options of the barriers that release its stages."""
        stages = _RING_BYTES // (sum(map(math.prod, self.buffers)) * dtype.itemsize)
        tiled = plgpu.TilingTransform((ALIGN, SWIZZLE_BYTES // dtype.itemsize)), SWIZZLED
        return Ring(
            [plgpu.SMEM((stages, *shape), dtype, transforms=tiled) for shape in self.buffers],
            empty_barriers(self.paired, num_barriers=stages, **empty),
            [plgpu.Barrier(num_arrivals=len(self.buffers), num_barriers=stages)],
            self.paired,
        )

    def __call__(
        self,
        sizes: Array,
        inputs: Any,
        outputs: Sequence[jax.ShapeDtypeStruct],
        blocks: int,
        ring: Any = None,
        staged: int = 2,
    ) -> list[Array]:
        """`inputs` is a pytree whose first leaf has the operands' dtype.

        A kernel may bring the scratch of a `ring` of its own, with its `stages` and `empty`. If
        that leaves room, each consumer may have more staging buffers, `staged` in all.
        """

        def body(sizes: Ref, inputs: Any, outputs: Sequence[Ref], ring: Ring, staging: Ref) -> None:
            warpgroup = lax.axis_index("warpgroup")

            @pl.when(warpgroup == 2)
            def producer() -> None:
                plgpu.set_max_registers(40, action="decrease")
                self.run_producer(sizes, blocks, inputs, ring)

            @pl.when(warpgroup < 2)
            def consumer() -> None:
                plgpu.set_max_registers(232, action="increase")

                def consume(tile: Tile, step: Array) -> Array:
                    writer = Writer(*(view.at[warpgroup] for view in staging))
                    return step + self.consume(inputs, outputs, ring, tile, step, warpgroup, writer)

                self.fold_tiles(sizes, blocks, consume, jnp.int32(0))
                plgpu.wait_smem_to_gmem(0)

        ring = ring or self.ring_scratch(jax.tree.leaves(inputs)[0].dtype, num_arrivals=2)
        # Outputs of another shape than the first are not stored through the `Writer`.
        dtypes = dict.fromkeys(
            output.dtype for output in outputs if output.shape == outputs[0].shape
        )
        staging = aliased([staging_scratch((2, staged, HALF), dtype) for dtype in dtypes])
        arguments = self.name, body, sizes, inputs, outputs, blocks
        return launch(*arguments, paired=self.paired, ring=ring, staging=staging)


def launch(
    name: str,
    body: Callable[..., None],
    sizes: Array,
    inputs: Any,
    outputs: Sequence[jax.ShapeDtypeStruct],
    blocks: int,
    paired: bool = False,
    **scratch: Any,
) -> list[Array]:
    """Runs `body(sizes, inputs, outputs, **scratch)` on three warpgroups of each block.

    If the one output is the last input itself, that is written in place.
    """
    leaves, tree = jax.tree.flatten(inputs)
    count = len(leaves)
    in_place = [jax.new_ref(leaves.pop())] if outputs[0] is leaves[-1] else []

    def flat_body(sizes: Ref, *refs: Ref, **scratch: Any) -> None:
        refs += tuple(2 * in_place)
        body(sizes, jax.tree.unflatten(tree, refs[:count]), refs[count:], **scratch)

    kernel = plgpu.kernel(
        flat_body,
        out_type=() if in_place else tuple(outputs),
        scratch_types=scratch,
        grid=(blocks // (1 + paired),),
        grid_names=("block",),
        cluster=(2,) * paired,
        cluster_names=(PAIR,) * paired,
        num_threads=3,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )
    if in_place and jax.__version_info__ < (0, 11):
        kernel = kernel.fun  # There the `custom_vmap` around it cannot close over a reference.
    return [*kernel(sizes, *leaves), *map(jax.freeze, in_place)]
