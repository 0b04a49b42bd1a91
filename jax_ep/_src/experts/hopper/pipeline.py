"""What the Hopper kernels share: the order of tiles, the ring of stages, and the stores.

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
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.experts.forms import Call
from jax_ep._src.experts.hopper import instructions
from jax_ep._src.runtime.card import Gpu

Ref = Any

# The rows of one `wgmma`, and so of one consumer.
HALF = 64
TILE_M = 2 * HALF
# The 16-bit values in one swizzled row of 128 bytes. Each step sums over so many.
STEP = 64
# Operands are tiled in this many rows, so a copy of one starts at a multiple of it.
ALIGN = 8
# With at most so many rows for each group, a product takes as long as reading its weights.
FEW_ROWS = 64

_SWIZZLE = 128
SWIZZLED = plgpu.SwizzleTransform(_SWIZZLE)
# Of the SM's 227 KiB, this leaves room for the results' staging buffers and the barriers.
_RING_BYTES = 192 * 1024
# The axis of a cluster.
_PAIR = "pair"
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


def div(x: Array, y: int | Array) -> Array:
    """`x // y` without the corrections for negative numbers."""
    return lax.div(x, jnp.int32(y))


def rem(x: Array, y: int | Array) -> Array:
    return lax.rem(x, jnp.int32(y))


def repeat(count: int | Array, body: Callable[[Array], None]) -> None:
    lax.fori_loop(jnp.int32(0), jnp.int32(count), lambda index, _: body(index), None)


def load(ref: Ref, layout: Any) -> Array:
    # JAX 0.10 requires an index here, and later versions deprecate it.
    index = [()] if jax.__version_info__ < (0, 11) else []
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def load_vector(ref: Ref, axis: int, layout: Any = plgpu.Layout.WGMMA) -> Array:
    """Reads memory straight into the registers that hold that axis of an accumulator."""
    return load(ref, layout.reduce(1 - axis))


def spread(
    vector: Array, shape: tuple[int, ...], axis: int, layout: Any = plgpu.Layout.WGMMA
) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def aliased(views: Sequence[Any]) -> Any:
    """Scratch of which a kernel gets a list of these views."""
    union = (pl if hasattr(pl, "RefUnion") else plgpu).RefUnion  # JAX 0.12 has moved it.
    return union(*views) if len(views) > 1 else list(views)


def _band(blocks: int) -> int:
    """Tiles go down a band of so many before they go across.

    The tiles that are in work at one time then form about a square, and so share the most operands
    through L2. Few blocks must not count on more of L2, since other kernels have the other SMs.
    """
    return round(math.sqrt(2 * blocks))


def takes_pairs(call: Call, gpu: Gpu, matrix: Sequence[int]) -> bool:
    """The SMs that an exchange leaves may not lie in pairs, so this needs them all."""
    return call.blocks(gpu) == gpu.sms and gpu.sms % 2 == 0 and math.prod(matrix) >= _LARGE_MATRIX


def empty_barriers(paired: bool, **options: Any) -> Any:
    if paired:
        return plgpu.ClusterBarrier(collective_axes=(_PAIR,), **options)
    return plgpu.Barrier(**options)


def tile_width(width: int, choices: Sequence[int] = (256, 192, 128)) -> int:
    """The width that wastes least. A tile's fixed costs count as 48 more columns."""
    fitting = [tile for tile in choices if tile <= width]
    return min(fitting, key=lambda tile: pl.cdiv(width, tile) * (tile + 48))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """Each warpgroup counts its steps. Step i uses stage i modulo the number of stages."""

    buffers: Sequence[Ref]
    empty: Ref
    # With two arrays of barriers, the second is for the last buffer and the first for the others.
    full: Sequence[Ref]
    paired: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def fill(self, step: Array, sources: Sequence[Ref], is_stacked: Any = None) -> None:
        """Copies one source to the start of each buffer, once the consumers have left the stage.

        With a tile's `is_stacked`, a pair shares the first source or else the later matrices.
        """
        stage = rem(step, self.stages)
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.empty.at[stage]))

        def copy(shared: Sequence[int]) -> None:
            for index, (source, buffer) in enumerate(zip(sources, self.buffers, strict=True)):
                target = buffer.at[stage, pl.ds(0, source.shape[0])]
                full = self.full[-1 if buffer is self.buffers[-1] else 0]
                axes = _PAIR if index in shared and len(source.shape) == 2 else None
                plgpu.copy_gmem_to_smem(source, target, full.at[stage], collective_axes=axes)

        if is_stacked is None:
            return copy([])
        lax.cond(is_stacked, lambda: copy(range(1, len(sources))), lambda: copy([0]))

    def wait(self, step: Array, part: int = 0) -> list[Ref]:
        stage = rem(step, self.stages)
        plgpu.barrier_wait(self.full[part].at[stage])
        return [buffer.at[stage] for buffer in self.buffers]

    def release(self, step: Array) -> None:
        if self.paired:  # One thread arrives at a cluster's barrier for its whole warpgroup.
            instructions.warpgroup_barrier()
        plgpu.barrier_arrive(self.empty.at[rem(step, self.stages)])

    def take(self, step: Array, rows: Any, count: int) -> list[Array]:
        """Reads those rows of a stage's first buffers, and releases it."""
        values = [buffer[rows] for buffer in self.wait(step)[:count]]
        plgpu.commit_smem()  # The reads must end before the copy engine refills the stage.
        self.release(step)
        return values

    def skip(self, first: Array, steps: Array) -> None:
        """An idle consumer releases the stages, and leaves the tensor cores to the other."""

        def step(index: Array) -> None:
            for part in range(len(self.full)):
                self.wait(first + index, part)
            self.release(first + index)

        repeat(steps, step)

    def accumulate(
        self,
        first: Array,
        steps: int | Array,
        is_busy: bool | Array,
        widths: Sequence[int],
        multiply: Callable[[Sequence[Ref], Sequence[Ref]], None],
    ) -> list[Array]:
        """Sums `multiply(accumulators, buffers)`, one `wgmma` an accumulator, over the steps."""
        busy = jnp.where(is_busy, jnp.int32(steps), 0)

        def run(*accumulators: Ref) -> list[Array]:
            def step(index: Array) -> None:
                multiply(accumulators, self.wait(first + index))
                # This step's products stay in flight, and the last step's have read their stage.
                plgpu.wgmma_wait(len(accumulators))
                pl.when(index > 0)(lambda: self.release(first + index - 1))

            repeat(busy, step)
            return [accumulator[...] for accumulator in accumulators]

        self.skip(first, steps - busy)
        sums = pl.run_scoped(run, *(plgpu.ACC((HALF, width), jnp.float32) for width in widths))
        pl.when(busy > 0)(lambda: self.release(first + busy - 1))
        return sums


class Writer:
    """Stores one consumer's part of one tile, through staging buffers that take turns."""

    def __init__(self, *staging: Ref) -> None:
        """It takes a view of the same buffers for each dtype."""
        self._staging, self._stores = {view.dtype: view for view in staging}, 0

    def store(self, value: Array, target: Ref, origin: Array, column: Array, rows: Any) -> None:
        """Copies the range `rows` of `value`, whose corner lies at (`origin`, `column`)."""
        staging = self._staging[target.dtype]
        count, _, width = staging.shape
        for offset in range(0, value.shape[1], width):
            buffer = staging.at[self._stores % count]
            # The last tile may have ended on any buffer, so the first store waits for all.
            plgpu.wait_smem_to_gmem(min(self._stores, count - 1), wait_read_only=True)
            self._stores += 1
            buffer[...] = value[:, offset : offset + width].astype(buffer.dtype)
            plgpu.commit_smem()  # The copy engine must see the stores above.
            end = jnp.where(column + offset < target.shape[1], rows[1], rows[0])
            _copy_rows(buffer, target, origin, column + offset, rows[0], end)


def _copy_rows(
    buffer: Ref, target: Ref, origin: Array, column: Array, first: Array, end: Array
) -> None:
    """A copy's shape is static, so a part of the rows takes several, as one commit group.

    With no rows the group is empty, but it still counts in the `Writer`'s waits.
    """

    def copy(size: int, first: Array, index: Array) -> None:
        row = first + index * size
        part = target.at[pl.ds(origin + row, size), pl.ds(column, buffer.shape[1])]
        plgpu.copy_smem_to_gmem(buffer.at[pl.ds(row, size)], part, commit_group=False)

    for size in (HALF, 8, 1):
        count = div(end - first, size)
        repeat(count, functools.partial(copy, size, first))
        first += count * size
    plgpu.commit_smem_to_gmem_group()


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
                number = first_tile + turn * teams
                top = div(number, band * self.n_tiles) * band
                rest, height = number - top * self.n_tiles, jnp.clip(down - top, 1, band)
                m, n = top + rem(rest, height), div(rest, height)
                if not self.paired:
                    return body(Tile(index, start, end, m, n), state)
                # A pair's tiles lie above each other, except in an odd last row of tiles.
                member, is_stacked = lax.axis_index(_PAIR), number < stacked
                m = jnp.where(is_stacked, 2 * m + member, m_tiles - 1)
                n = jnp.where(is_stacked, n, 2 * (number - stacked) + member)
                return body(Tile(index, start, end, m, n, is_stacked), state)

            tiles = stacked + rem(m_tiles, size) * pl.cdiv(self.n_tiles, size)
            turns = div(tiles - first_tile + teams - 1, teams)
            return end, first_tile + turns * teams - tiles, lax.fori_loop(zero, turns, tile, state)

        # A team is a block or a pair, and its tiles count as one.
        zero, size = jnp.int32(0), 1 + self.paired
        teams, band = blocks // size, _band(blocks) // size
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
        tiled = plgpu.TilingTransform((ALIGN, _SWIZZLE // dtype.itemsize)), SWIZZLED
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


def staging_scratch(rows: tuple[int, ...], dtype: Any) -> Any:
    """A `Writer`'s memory. It is not tiled, so that a copy can start at any of its rows."""
    return plgpu.SMEM((*rows, _SWIZZLE // dtype.itemsize), dtype, transforms=(SWIZZLED,))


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
        cluster_names=(_PAIR,) * paired,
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
