"""The sizes of a layer's calls, and those calls with the layer's options."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_ep._src.backends.base import Array, PlanSpec, Tree
from jax_ep._src.balancing import copies
from jax_ep._src.common.group import Group
from jax_ep._src.fp8 import Fp8
from jax_ep._src.layer.sharding import Partition, shards
from jax_ep._src.layer.tokens import Tokens
from jax_ep._src.ops import api, operands, round_plans, row_weights
from jax_ep._src.ops.pending import Pending
from jax_ep._src.ops.plan import Plan
from jax_ep._src.runtime import registry

# Above this, the experts' kernels would take long to pad a round's rows to a multiple of 8.
_MOST_UNPADDED_ROWS = 1024
# An `Mlp` spends no time on the tail. So up to this many rows, it gets room for any routing.
_MOST_DECODE_ROWS = 8192


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked arguments of `moe` that are neither arrays nor specs."""

    experts: int
    capacity_factor: float
    align: int
    dispatch_format: tuple[Any, Any]  # Its `wire` and `quantize`.
    combine_wire: Any
    weights_on_input: bool
    spare: int
    chunks: int
    drops: bool
    invariant: bool
    has_shared_expert: bool
    return_info: bool
    is_mlp: bool


@dataclasses.dataclass(frozen=True)
class Exchange:
    options: Options
    group: Group
    chunk_size: int
    spare: int  # The spare slots of a rank. It is 0 if there is nothing to level.
    spec: PlanSpec  # Of a chunk's plan for all rounds. Each slot counts as an expert.
    capacity: int  # The rows of a round.
    usual_rows: int  # Those that a rank gets of a chunk on average.
    zero_tail: bool
    hides_dispatch: bool  # Whether the shared expert runs beside it.
    fp8: Fp8 | None = None  # The format in which an `Mlp` takes its rows, if it trains in FP8.
    # Whether the experts apply the router weights, so that the backward pass needs no results.
    is_training: bool = False

    @classmethod
    def sized(
        cls, options: Options, group: Group, partition: Partition, tokens: int, top_k: int
    ) -> "Exchange":
        # `init` is sized for one shard of the tokens, so a device with several takes more chunks.
        gathered = shards(partition.mesh, set(partition.f_axes) & set(partition.token_axes))
        count = gathered * tokens
        chunks = options.chunks * min(partition.merged * gathered, -(-count // group.max_tokens))
        if options.invariant:  # Its combine takes each choice as a token.
            chunks = max(chunks, -(-count // max(group.max_tokens // top_k, 1)))
        size = -(-count // max(chunks, 1))

        spare = options.spare if group.ranks > 1 and size else 0
        local = -(-options.experts // group.ranks) + spare
        if spare:
            copies.require_room(group, local - spare, spare)
        slots = group.ranks * local if spare else options.experts
        ids = jnp.zeros((size, top_k), jnp.int32)
        _, spec = operands.ids_and_spec(ids, group, slots, None, options.align, None)

        rows = math.ceil(min(options.capacity_factor, group.ranks) * ids.size)
        rows += local * (spec.align - 1)
        rows += -rows % (math.lcm(spec.align, 8) if rows > _MOST_UNPADDED_ROWS else spec.align)
        rows = min(rows, spec.capacity)
        is_decode = options.is_mlp and chunks * spec.capacity <= _MOST_DECODE_ROWS
        if options.drops:
            spec = dataclasses.replace(spec, capacity=rows)
        elif is_decode:
            rows = spec.capacity
        # JAX's checks for NaN and infinity would report what an unwritten tail holds.
        zero_tail = not options.is_mlp or jax.debug_nans.value or jax.debug_infs.value
        # An overlap would keep a decode step out of its CUDA graph.
        hides_dispatch = options.has_shared_expert and group.ranks > 1 and not is_decode
        return cls(options, group, size, spare, spec, rows, ids.size, zero_tail, hides_dispatch)

    @property
    def has_one_round(self) -> bool:
        return self.capacity == self.spec.capacity

    @property
    def recovers(self) -> bool:
        """Whether `init` was given `on_timeout="exclude"`."""
        found = registry.find(self.group.mesh_shape, self.group.axes)
        return any(connection.settings.recovers for connection in found)

    def plan(self, chunk: Tokens) -> Plan:
        """The plan of all rounds."""
        later = self._weights(chunk)[1]
        return round_plans.of_all_rounds(chunk.ids, later, self.group, self.spec, self.capacity)

    def plan_and_dispatch(self, chunk: Tokens) -> tuple[Tree, Plan]:
        before, later = self._weights(chunk)
        arguments = chunk.x, chunk.ids, self.group, self.spec, before, *self._dispatch_format
        return api.send_with_ids(*arguments, self.zero_tail, separable=True, later_weights=later)

    def row_weights(self, chunk: Tokens, plan: Plan) -> Array | None:
        """Those that the experts apply."""
        if not self.is_training or chunk.weights is None:
            return None
        return row_weights.of_rows(chunk.weights, plan, self.zero_tail)

    def dispatch(self, chunk: Tokens, plan: Plan, overlap: bool = False) -> Tree:
        arguments = chunk.x, plan, self._weights(chunk)[0], self.zero_tail
        return api.begin_dispatch(*arguments, *self._dispatch_format, overlap)

    def combine(self, rows: Tree, chunk: Tokens, plan: Plan, overlap: bool = False) -> Pending:
        """It gives the tokens' sums; or with `invariant`, each choice's row, `[T, K, ...]`."""
        weights = None if self.is_training else self._weights(chunk)[1]
        return api.begin_combine(
            *(rows, plan, weights, self.zero_tail, self.options.combine_wire, None, overlap),
            as_planned=weights is not None,
            by_choice=self.options.invariant,
            nan_if_invalid=not self.options.invariant,
        )

    @property
    def _dispatch_format(self) -> tuple[Any, Any]:
        return (None, self.fp8) if self.fp8 else self.options.dispatch_format

    def _weights(self, chunk: Tokens) -> tuple[Array | None, Array | None]:
        """Those of dispatch, and those that are applied later where the rows are."""
        if self.options.weights_on_input:
            return chunk.weights, None
        return None, None if self.options.invariant else chunk.weights
