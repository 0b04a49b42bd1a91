"""Reaches nearly the balance of a fresh packing from an earlier one, by changing few slots.

As in packing.py, a table holds each slot's expert and `sizes` its load, both as `[ranks, each]`.
"""

import numpy as np

from jax_ep._src.balancing import packing
from jax_ep._src.balancing.packing import Slot

# In an earlier table, this marks a slot whose contents are of no use.
FREE = -1
# The fullest rank may have so many hundredths more load than in a fresh packing.
_TOLERANCE = 1


def repack(earlier: np.ndarray, units: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray]:
    """Like `packing.pack`, for the slots of `earlier`."""
    fresh, fresh_sizes = packing.pack(units, len(earlier), earlier.shape[1], least)
    fullest = fresh_sizes.sum(axis=1).max()
    limit = fullest + fullest // 100 * _TOLERANCE
    # The first start changes least. If single steps from there get stuck, the second has the
    # numbers of copies right already.
    for wanted in (np.full_like(units, least), (packing.holdings(fresh) > 0).sum(axis=0)):
        table = _completed(earlier, units, wanted)
        sizes = (units // np.bincount(table.ravel()))[table]
        for _ in range(table.size):
            sizes = packing.level(table, sizes)
            excess = sizes.sum(axis=1) - limit
            if excess.max() <= 0:
                return table, sizes
            too_full = np.argsort(-excess, kind="stable")[: np.sum(excess > 0)]
            if not any(_relieve(table, sizes, rank, excess[rank], least) for rank in too_full):
                break
    return _aligned(fresh, fresh_sizes, earlier)


def _completed(earlier: np.ndarray, units: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Puts each expert on as many ranks as `wanted` says, and an expert into every free slot."""
    table = earlier.copy()
    # The last entry stands for a free slot, and has no load.
    units, copies = np.append(units, 0), np.bincount(table[table != FREE], minlength=len(units) + 1)

    def shares(more: int = 0) -> np.ndarray:
        return units // np.maximum(copies + more, 1)

    def put(expert: int, slot: int) -> None:
        copies[table.flat[slot]] -= 1
        copies[expert] += 1
        table.flat[slot] = expert

    for expert in np.argsort(-units[:-1], kind="stable"):
        while copies[expert] < wanted[expert]:
            # The slot is on a rank that lacks the expert, and is missed least. Ties go to the rank
            # that is emptiest.
            is_needed = (table != FREE) & (copies[table] <= wanted[table])
            has_it = (table == expert).any(axis=1, keepdims=True)
            totals = shares()[table].sum(axis=1, keepdims=True)
            keys = np.broadcast_arrays(totals, shares(-1)[table], has_it, is_needed)
            put(expert, np.lexsort([key.ravel() for key in keys])[0])
    for slot in np.flatnonzero(table == FREE):
        is_here = np.isin(np.arange(len(units) - 1), table[slot // table.shape[1]])
        put(int(np.argmax(np.where(is_here, -1, shares()[:-1]))), int(slot))
    packing.separate(table, wanted)
    return table


def _relieve(table: np.ndarray, sizes: np.ndarray, rank: int, excess: int, least: int) -> bool:
    """Makes the change that takes most of the rank's excess for each slot, if any takes some."""
    swap_gain, one, other = packing.best_swap(table, sizes, rank)
    copy_gain, source, target, heir, moved = _best_copy(table, sizes, rank, least)
    if max(swap_gain, copy_gain) <= 0:
        return False
    if 2 * min(copy_gain, excess) >= min(swap_gain, excess):
        sizes[heir] += sizes[target]
        sizes[source] -= moved
        table[target], sizes[target] = table[source], moved
    else:
        for array in (table, sizes):
            array[one], array[other] = array[other], array[one]
    return True


def _best_copy(
    table: np.ndarray, sizes: np.ndarray, rank: int, least: int
) -> tuple[int, Slot, Slot, Slot, int]:
    """The best way to copy one of the rank's experts over a copy that another can do without.

    Returns:
      What the fullest of the ranks involved falls by; the slot that is copied; the slot that is
      overwritten; its heir, which takes over its load; and the load that the new copy takes.
    """
    totals, each, held = sizes.sum(axis=1), table.shape[1], packing.holdings(table) > 0
    # A slot's heir is its expert's slot on the emptiest other rank.
    experts, ranks = table.ravel(), np.arange(table.size) // each
    order = np.lexsort((totals[ranks], experts))
    first = np.searchsorted(experts[order], experts)
    heirs = order[np.minimum(first + (ranks[order[first]] == ranks), table.size - 1)]
    is_spare = (held.sum(axis=0)[experts] > least) & (ranks[heirs] != ranks)

    at_heir, is_ours = totals[ranks[heirs]] + sizes.ravel(), ranks[heirs] == rank
    here, there = np.where(is_ours, at_heir, totals[rank]), totals[ranks] - sizes.ravel()
    moved = np.clip((here - there) // 2, 0, sizes[rank, :, None])  # [each, slots]
    fullest = np.maximum(np.maximum(here - moved, there + moved), np.where(is_ours, 0, at_heir))
    gains = np.where(is_spare & ~held[ranks][:, table[rank]].T, totals[rank] - fullest, 0)
    best = mine, target = divmod(int(np.argmax(gains)), table.size)
    heir = divmod(int(heirs[target]), each)
    return gains[best], (rank, mine), divmod(target, each), heir, moved[best]


def _aligned(
    table: np.ndarray, sizes: np.ndarray, earlier: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Renumbers the ranks, and each one's slots, so that many experts stay where they were."""
    held = packing.holdings(table) > 0
    ranks = _pair_off((held[:, earlier] & (earlier != FREE)).sum(axis=2).T)
    pairs = zip(earlier, table[ranks], strict=True)
    places = [_pair_off(old[:, None] == new) for old, new in pairs]
    return table[ranks[:, None], places], sizes[ranks[:, None], places]


def _pair_off(scores: np.ndarray) -> np.ndarray:
    """A different column for each row of a square matrix. The best pair that is left goes first."""
    scores, columns = scores.astype(np.int32), np.zeros(len(scores), int)
    for _ in columns:
        row, column = divmod(int(np.argmax(scores)), len(scores))
        columns[row] = column
        scores[row] = scores[:, column] = -1
    return columns
