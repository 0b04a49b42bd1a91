"""The contract in NumPy, written for plainness. Every array has a leading axis of ranks."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jax_ep import Fp8

FIELDS = (
    "group_sizes",
    "counts",
    "row_expert",
    "rows_needed",
    "num_dropped",
    "num_invalid",
    "num_excluded",
)
# A block's largest value counts as at least this.
FLOOR = 1e-4
COTANGENT_FLOOR = FLOOR * 2.0**-48


@dataclasses.dataclass
class Plan:
    # [R, T, K]: the rank and the row of each choice, or -1.
    rank: np.ndarray
    row: np.ndarray
    # The leading axes of a rank's rows: (C,), or (L, n) in the batched layout.
    axes: tuple
    align: int
    fields: dict

    @property
    def capacity(self):
        return math.prod(self.axes)

    @property
    def kept(self):
        return self.row >= 0

    @property
    def places(self):
        """Indexes the rows of all ranks by the choices that were kept."""
        row = self.row[self.kept]
        return self.rank[self.kept], *(divmod(row, self.axes[1]) if self.axes[1:] else [row])

    @property
    def in_use(self):
        """[R, *axes]: the rows that are neither padding nor tail."""
        mask = np.zeros((len(self.row), *self.axes), bool)
        mask[self.places] = True
        return mask

    @property
    def is_tail(self):
        """[R, *axes]."""
        written = padded(self.fields["counts"], self.align)
        written = written[..., None] if self.axes[1:] else written.sum(1, keepdims=True)
        return np.arange(self.axes[-1]) >= written


def padded(count, align):
    return -(-count // align) * align


def keep(wanted, capacity, align):
    def total(level):
        return sum(padded(min(count, level), align) for count in wanted)

    level = max(wanted)
    while total(level) > capacity:
        level -= 1
    kept, room = [min(count, level) for count in wanted], capacity - total(level)
    for expert, count in enumerate(wanted):
        if count > level and room >= align:
            kept[expert] = min(count, level + align)
            room -= align
    return kept


def plan(ids, num_experts, capacity=None, align=1, expert_capacity=None):
    ranks = len(ids)
    local = -(-num_experts // ranks)
    batched = expert_capacity is not None
    if batched:
        capacity = local * expert_capacity
    elif capacity is None:
        capacity = padded(ids.size + local * (align - 1), align)
    choices = [[] for _ in range(ranks * local)]
    invalid = [0] * ranks
    for choice, expert in zip(np.ndindex(ids.shape), ids.ravel().tolist(), strict=True):
        if 0 <= expert < num_experts:
            choices[expert].append(choice)
        elif expert != -1:
            invalid[choice[0]] += 1

    rank_of, row_of = np.full(ids.shape, -1), np.full(ids.shape, -1)
    fields = {name: [] for name in FIELDS}
    for rank in range(ranks):
        groups = choices[rank * local : (rank + 1) * local]
        wanted = [len(group) for group in groups]
        if batched:
            counts = [min(count, expert_capacity) for count in wanted]
            sizes = [expert_capacity] * local
            needed = min(local * padded(max(wanted), align), 2**31 - 1)
        else:
            counts = keep(wanted, capacity, align)
            sizes = [padded(count, align) for count in counts]
            needed = sum(padded(count, align) for count in wanted)
        row_expert = []
        for expert, (group, count) in enumerate(zip(groups, counts, strict=True)):
            for row, choice in enumerate(group[:count], len(row_expert)):
                rank_of[choice], row_of[choice] = rank, row
            row_expert += [expert] * sizes[expert]
        fields["group_sizes"].append(sizes)
        fields["counts"].append(counts)
        fields["row_expert"].append(row_expert + [local] * (capacity - len(row_expert)))
        fields["rows_needed"].append([needed])
        fields["num_dropped"].append([sum(wanted) - sum(counts)])
        fields["num_invalid"].append([invalid[rank]])
        fields["num_excluded"].append([0])
    axes = (local, expert_capacity) if batched else (capacity,)
    return Plan(rank_of, row_of, axes, align, {k: np.array(v, np.int32) for k, v in fields.items()})


def per_row(scalars, like):
    return scalars.reshape(-1, *[1] * (like.ndim - 1))


def block_max(x, block):
    """The largest of each block of the last axis."""
    return np.maximum.reduceat(x, np.arange(0, x.shape[-1], block), axis=-1)


def spread(per_block, block, width):
    return np.repeat(per_block, block, -1)[..., :width]


@np.errstate(all="ignore")
def quantize(x, fp8, floor=FLOOR):
    """The values, and float32 scales in the row layout."""
    x = x.astype(np.float32)
    scales = np.maximum(block_max(np.abs(x), fp8.block), np.float32(floor)) / np.float32(448)
    if fp8.scale != "float32":
        scales = np.exp2(np.ceil(np.log2(scales.astype(np.float64)))).astype(np.float32)
    return (x / spread(scales, fp8.block, x.shape[-1])).astype(jnp.float8_e4m3fn), scales


@np.errstate(all="ignore")
def lay_out(scales, fp8):
    if fp8.scale == "ue8m0":
        exponents = np.where(np.isfinite(scales), np.log2(scales) + 127, 255).astype(np.uint8)
        scales = exponents.view(jnp.float8_e8m0fnu)
    if fp8.layout == "packed":
        filler = np.full((*scales.shape[:-1], -scales.shape[-1] % 4), 127, np.uint8)
        scales = np.ascontiguousarray(np.concatenate([exponents, filler], -1)).view("<i4")
    return scales if fp8.layout == "row" else scales.swapaxes(-1, -2)


@np.errstate(all="ignore")
def rounded(x, fp8, floor=FLOOR):
    """What arrives of `x`, in float32."""
    values, scales = quantize(x, fp8, floor)
    return values.astype(np.float32) * spread(scales, fp8.block, x.shape[-1])


def dispatch(x, plan, weights=None, wire=None, floor=FLOOR):
    source, token, _ = np.nonzero(plan.kept)
    values = x[source, token]
    if wire is not None:
        values = rounded(values, wire, floor)
    if weights is not None:
        values = values.astype(np.float32) * per_row(weights[plan.kept].astype(np.float32), values)
    rows = np.zeros((len(x), *plan.axes, *x.shape[2:]), x.dtype)
    rows[plan.places] = values.astype(x.dtype)
    return rows


def dispatch_quantized(x, plan, fp8):
    values, scales = quantize(dispatch(x, plan), fp8)
    return values, lay_out(scales, fp8)


def combine(rows, plan, weights=None, addend=None):
    """In float64."""
    values = rows[plan.places].astype(np.float64)
    if weights is not None:
        values = values * per_row(weights[plan.kept].astype(np.float64), values)
    y = np.zeros((*plan.row.shape[:2], *values.shape[1:]))
    np.add.at(y, np.nonzero(plan.kept)[:2], values)
    return y if addend is None else y + addend.astype(np.float64)


def combine_bound(rows, plan, weights=None, wire=None, addend=None, nodes=1, floor=FLOOR):
    """The bound that docs/api.md states for the error of combine."""
    top_k, hops, out = plan.row.shape[2], min(nodes, 2), jnp.finfo(rows.dtype)
    rows, weights = np.abs(rows), None if weights is None else np.abs(weights)
    size = combine(rows, plan, weights)
    if isinstance(wire, Fp8):
        largest = combine(block_max(rows.astype(np.float32), wire.block), plan, weights)
        hop = size / 16 + 2.0**-17 * (spread(largest, wire.block, size.shape[-1]) + top_k * floor)
    else:
        hop = size * float(jnp.finfo(wire or rows.dtype).eps) / 2
    size += 0 if addend is None else np.abs(addend).astype(np.float64)
    error = (float(out.eps) / 2 + (top_k + 2) * 2.0**-24) * size + hops * hop
    return 1.01 * error + (top_k + 1) * float(out.smallest_subnormal)


def weight_grads(x, rows, plan):
    """[R, T, K]: each token's dot product with its rows, in float64."""
    source, token, _ = np.nonzero(plan.kept)
    mine = rows[plan.places].astype(np.float64)
    result = np.zeros(plan.row.shape)
    result[plan.kept] = (x[source, token].astype(np.float64) * mine).sum(1)
    return result
