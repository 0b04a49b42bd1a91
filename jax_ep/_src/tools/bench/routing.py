"""Which experts the tokens choose: by a rule, or as a real model did."""

import functools
import zipfile
from typing import NamedTuple

import numpy as np

from jax_ep._src.common.errors import ArgumentError

RULES = ("uniform", "one-rank")
# These two take the job for several nodes of this size.
BY_NODE, RANKS_A_NODE = ("four-nodes", "busy-rank"), 8


class Shape(NamedTuple):
    name: str
    hidden: int
    experts: int
    top_k: int
    # The width inside an expert. Only the `layer` and `experts` cases have experts.
    expert_width: int = 0


@functools.cache
def _load(path: str) -> np.ndarray:
    try:
        with np.load(path) as arrays:
            return np.asarray(arrays["expert_ids"])
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ArgumentError(
            f"--routing is {path!r}; pass one of {RULES}, or an .npz file with an array "
            f"expert_ids ({error})"
        ) from None


def recorded(path: str, shape: Shape) -> np.ndarray:
    """The file's `[layers, ranks, T, K]` ids, which must suit the shape."""
    ids = _load(path)
    if ids.ndim != 4 or ids.dtype.kind not in "iu" or ids.size == 0:
        raise ArgumentError(
            f"expert_ids in {path} is {ids.dtype}{list(ids.shape)}; it must hold integers, as "
            "[layers, ranks, tokens, choices]"
        )
    if ids.shape[3] != shape.top_k or ids.min() < 0 or ids.max() >= shape.experts:
        raise ArgumentError(
            f"{path} has {ids.shape[3]} choices a token, from {ids.min()} to {ids.max()}, but "
            f"{shape.name} has {shape.top_k} of {shape.experts} experts; pass its model's --shape"
        )
    return ids


def _distinct(size: tuple[int, ...], top_k: int, among: int, seed: int = 0) -> np.ndarray:
    """Uniform sets of `top_k` by Floyd's method, which needs no score for each expert."""
    generator, choices = np.random.default_rng(seed), list[np.ndarray]()
    for last in range(among - top_k, among):
        draw = generator.integers(0, last, size, np.int32, endpoint=True)
        for earlier in choices:
            draw[draw == earlier] = last
        choices.append(draw)
    return np.stack(choices, -1)


def _within_four_nodes(size: tuple[int, ...], shape: Shape, in_node: int) -> np.ndarray:
    nodes = _distinct(size, 4, shape.experts // in_node)
    node, expert = np.divmod(_distinct(size, shape.top_k, 4 * in_node, seed=1), in_node)
    return np.take_along_axis(nodes, node, -1) * in_node + expert


def _with_busy_ranks(size: tuple[int, ...], shape: Shape, local_experts: int) -> np.ndarray:
    """The experts of each node's first rank are three times as likely, for 2.4 times the rows."""
    experts = np.arange(shape.experts, dtype=np.int32)
    pool = experts.repeat(np.where(experts // local_experts % RANKS_A_NODE, 1, 3))
    generator, choices = np.random.default_rng(0), list[np.ndarray]()
    for _ in range(shape.top_k):
        draw = generator.choice(pool, size)
        while np.any(is_taken := sum(draw == earlier for earlier in choices) > 0):
            draw[is_taken] = generator.choice(pool, np.count_nonzero(is_taken))
        choices.append(draw)
    return np.stack(choices, -1)


def choose(routing: str, shape: Shape, size: tuple[int, ...], local_experts: int) -> np.ndarray:
    """`[*size, K]` ids for a size of (links, ranks, T), the same on every process."""
    if routing == "uniform":
        return _distinct(size, shape.top_k, shape.experts)
    if routing == "one-rank":
        return _distinct(size, shape.top_k, max(shape.top_k, local_experts)) % local_experts
    if routing == "four-nodes":
        return _within_four_nodes(size, shape, RANKS_A_NODE * local_experts)
    if routing == "busy-rank":
        return _with_busy_ranks(size, shape, local_experts)
    ids = recorded(routing, shape)
    for axis, length in enumerate(size):
        ids = ids.take(np.arange(length), axis, mode="wrap")
    return ids.astype(np.int32)
