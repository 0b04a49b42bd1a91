"""The contract in NumPy, written for plainness. Every array has a leading axis of ranks."""

import dataclasses

import jax.numpy as jnp
import numpy as np

FIELDS = ("group_sizes", "counts", "row_expert", "rows_needed", "num_dropped", "num_invalid")


@dataclasses.dataclass
class Plan:
    # [R, T, K]: the rank and the row of each choice, or -1.
    rank: np.ndarray
    row: np.ndarray
    capacity: int
    fields: dict

    @property
    def kept(self):
        return self.row >= 0

    @property
    def in_use(self):
        """[R, C]: the rows that are neither padding nor tail."""
        mask = np.zeros((len(self.row), self.capacity), bool)
        mask[self.rank[self.kept], self.row[self.kept]] = True
        return mask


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


def plan(ids, num_experts, capacity=None, align=1):
    ranks = len(ids)
    local = -(-num_experts // ranks)
    if capacity is None:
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
        counts = keep(wanted, capacity, align)
        row_expert = []
        for expert, (group, count) in enumerate(zip(groups, counts, strict=True)):
            for row, choice in enumerate(group[:count], len(row_expert)):
                rank_of[choice], row_of[choice] = rank, row
            row_expert += [expert] * padded(count, align)
        fields["group_sizes"].append([padded(count, align) for count in counts])
        fields["counts"].append(counts)
        fields["row_expert"].append(row_expert + [local] * (capacity - len(row_expert)))
        fields["rows_needed"].append([sum(padded(count, align) for count in wanted)])
        fields["num_dropped"].append([sum(wanted) - sum(counts)])
        fields["num_invalid"].append([invalid[rank]])
    return Plan(rank_of, row_of, capacity, {k: np.array(v, np.int32) for k, v in fields.items()})


def per_row(scalars, like):
    return scalars.reshape(-1, *[1] * (like.ndim - 1))


def dispatch(x, plan, weights=None):
    source, token, _ = np.nonzero(plan.kept)
    values = x[source, token]
    if weights is not None:
        scale = per_row(weights[plan.kept].astype(np.float32), values)
        values = (values.astype(np.float32) * scale).astype(x.dtype)
    rows = np.zeros((len(x), plan.capacity, *x.shape[2:]), x.dtype)
    rows[plan.rank[plan.kept], plan.row[plan.kept]] = values
    return rows


def combine(rows, plan, weights=None):
    """In float64."""
    values = rows[plan.rank[plan.kept], plan.row[plan.kept]].astype(np.float64)
    if weights is not None:
        values = values * per_row(weights[plan.kept].astype(np.float64), values)
    y = np.zeros((*plan.row.shape[:2], *rows.shape[2:]))
    np.add.at(y, np.nonzero(plan.kept)[:2], values)
    return y


def combine_bound(rows, plan, weights=None, wire=None, nodes=1):
    """The bound that docs/api.md states for the error of combine."""
    top_k = plan.row.shape[2]
    out, wire = jnp.finfo(rows.dtype), jnp.finfo(wire or rows.dtype)
    size = combine(np.abs(rows), plan, None if weights is None else np.abs(weights))
    roundoff = (float(out.eps) + min(nodes, 2) * float(wire.eps)) / 2 + (top_k + 1) * 2.0**-24
    return 1.01 * roundoff * size + (top_k + 1) * float(out.smallest_subnormal)


def dots(x, rows, plan):
    """[R, T, K]: each token's dot product with its rows, in float64."""
    source, token, _ = np.nonzero(plan.kept)
    mine = rows[plan.rank[plan.kept], plan.row[plan.kept]].astype(np.float64)
    result = np.zeros(plan.row.shape)
    result[plan.kept] = (x[source, token].astype(np.float64) * mine).sum(1)
    return result
