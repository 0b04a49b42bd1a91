"""The ring of stages in shared memory, which a producer fills and the consumers empty."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep._src.experts.hopper import instructions
from jax_ep._src.experts.hopper.base import HALF, Ref, rem, repeat

# The axis of a cluster.
PAIR = "pair"


def empty_barriers(paired: bool, **options: Any) -> Any:
    if paired:
        return plgpu.ClusterBarrier(collective_axes=(PAIR,), **options)
    return plgpu.Barrier(**options)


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

        The first source is the left operand, which a pair shares if its tiles lie side by side. If
        they are stacked, it shares the right operands. Scales, which are vectors, are never shared.
        """
        stage = rem(step, self.stages)
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.empty.at[stage]))

        def copy(shared: Sequence[int]) -> None:
            for index, (source, buffer) in enumerate(zip(sources, self.buffers, strict=True)):
                target = buffer.at[stage, pl.ds(0, source.shape[0])]
                full = self.full[-1 if buffer is self.buffers[-1] else 0]
                axes = PAIR if index in shared and len(source.shape) == 2 else None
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
