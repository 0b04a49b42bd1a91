"""Chooses which experts to copy, and packs them all into ranks with equal numbers of slots.

Packing assumes that an expert's copies share its load equally. The shares are then adjusted to
level the ranks. Every step is exact or correctly rounded, and ties go to the lowest index, so that
all processes come to the same result.
"""

import heapq
import itertools

import numpy as np

_MOST_SWEEPS = 100

# A rank, and a place among its slots.
Slot = tuple[int, int]


def in_units(loads: np.ndarray) -> np.ndarray:
    """Integers add up the same in any order. Idle experts get a small load, so that they spread."""
    return np.floor(loads / (loads.max() or 1) * 2**40).astype(np.int64) + 2**16


def pack(units: np.ndarray, ranks: int, each: int, least: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each slot's expert and its load, both as `[ranks, each]`.

    Every expert is on `least` different ranks or more.
    """
    copies = _count_copies(units, ranks, each, least)
    shares = units // copies
    table = _assign(shares, copies, ranks, each)
    separate(table, least)
    # Each swap lowers the sum of the squared loads, so the loop would end without this limit too.
    for _ in range(table.size):
        sizes = shares[table]
        gain, one, other = best_swap(table, sizes, int(np.argmax(sizes.sum(axis=1))))
        if gain <= 0:
            break
        table[one], table[other] = table[other], table[one]
    table.sort(axis=1)
    return table, level(table, shares[table])


def _count_copies(units: np.ndarray, ranks: int, each: int, least: int) -> np.ndarray:
    """Gives each spare slot to the expert whose copies are busiest, until all ranks have it."""
    copies = np.full_like(units, least)
    for _ in range(ranks * each - copies.sum()):
        per_rank = copies // ranks
        copies[np.argmax(np.where(per_rank == per_rank.min(), units / copies, -1))] += 1
    return copies


def _assign(shares: np.ndarray, copies: np.ndarray, ranks: int, each: int) -> np.ndarray:
    """Gives each copy, the largest first, to the emptiest rank with room. Copies keep apart."""
    held: list[list[int]] = [[] for _ in range(ranks)]
    queue = [(0, rank) for rank in range(ranks)]
    for expert in np.argsort(-shares, kind="stable"):
        left = int(copies[expert])
        while left:
            for load, rank in [heapq.heappop(queue) for _ in range(min(left, len(queue)))]:
                held[rank].append(expert)
                left -= 1
                if len(held[rank]) < each:
                    heapq.heappush(queue, (load + int(shares[expert]), rank))
    return np.array(held)


def holdings(table: np.ndarray) -> np.ndarray:
    """`[ranks, E]`: how many copies of each expert a rank has. Every expert has a slot."""
    counts = np.zeros((len(table), table.max() + 1), np.int32)
    np.add.at(counts, (np.arange(len(table))[:, None], table), 1)
    return counts


def separate(table: np.ndarray, least: int | np.ndarray) -> None:
    """Swaps slots until every expert, which has `least` copies or more, is on that many ranks."""
    while (short := (held := holdings(table)).astype(bool).sum(axis=0) < least).any():
        expert = np.argmax(short)
        rank, other = np.argmax(held[:, expert]), np.argmin(held[:, expert])
        # The first rank has a copy twice. So the other has an expert that the first lacks, or has
        # one twice too, and neither of those is on fewer ranks after the swap.
        theirs = np.argmax((held[rank, table[other]] == 0) | (held[other, table[other]] > 1))
        mine = np.argmax(table[rank] == expert)
        table[rank, mine], table[other, theirs] = table[other, theirs], expert


def best_swap(table: np.ndarray, sizes: np.ndarray, rank: int) -> tuple[int, Slot, Slot]:
    """The swap with another rank that relieves this one most, and its gain.

    A swap gains what the larger of the two ranks' loads falls by.
    """
    totals = sizes.sum(axis=1)
    moved = sizes[rank, :, None, None] - sizes
    gains = np.minimum(moved, (totals[rank] - totals)[:, None] - moved)
    # A second copy on one rank would be a slot wasted.
    same = table[rank, :, None, None] == table
    gains[same.any(axis=2, keepdims=True) | same.any(axis=0)] = 0
    mine, other, theirs = map(int, np.unravel_index(np.argmax(gains), gains.shape))
    return gains[mine, other, theirs], (rank, mine), (other, theirs)


def level(table: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Divides each copied expert's load among its ranks by water-filling, until little changes."""
    # An expert has few copies, for which Python's lists are ten times as fast as arrays.
    totals, loads = sizes.sum(axis=1).tolist(), sizes.tolist()
    places: list[dict[int, int]] = [{} for _ in range(table.max() + 1)]
    for rank, experts in enumerate(table.tolist()):
        for place, expert in enumerate(experts):
            places[expert].setdefault(rank, place)
    copied = [list(own.items()) for own in places if len(own) > 1]
    for _ in range(_MOST_SWEEPS):
        before = np.array(totals)
        for slots in copied:
            load = sum(loads[rank][place] for rank, place in slots)
            rest = [totals[rank] - loads[rank][place] for rank, place in slots]
            sums = itertools.accumulate(sorted(rest))
            height = min((load + total) // count for count, total in enumerate(sums, start=1))
            new = [max(height - one, 0) for one in rest]
            new[rest.index(min(rest))] += load - sum(new)
            for (rank, place), others, own in zip(slots, rest, new, strict=True):
                loads[rank][place], totals[rank] = own, others + own
        if np.abs(totals - before).max() <= max(totals) >> 14:
            break
    return np.array(loads)
