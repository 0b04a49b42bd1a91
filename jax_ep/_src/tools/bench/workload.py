"""The benchmark's data. Any rank can make any other's, so checks need no communication.

What is timed is a chain: one jitted function of dependent calls. Each of those is a link.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ep._src.tools.bench import routing as routing_lib
from jax_ep._src.tools.bench.routing import Shape

AXIS = "expert"


class Data(NamedTuple):
    """A rank's arrays. The lists have one for each link of the chain."""

    x: Any
    ids: list[Any]
    weights: list[Any]
    # [C]: the token that each row holds in the first link, counted over all ranks; -1 in the tail.
    token_of_row: Any
    # [T, K]: the row of each choice in the last link, counted over all ranks.
    row_of_choice: Any


def scramble(numbers: Array) -> Array:
    """A hash of 32 bits, which compiles and runs far faster than JAX's random numbers."""
    for factor in (0x9E3779B1, 0x85EBCA6B):
        numbers = (numbers ^ numbers >> 15) * jnp.uint32(factor)
    return numbers


def values(numbers: Array, hidden: int) -> Array:
    """`[..., H]` in [-1, 1), exact in bfloat16: the tokens, or experts' rows, of those numbers."""
    cells = scramble(numbers.astype(jnp.uint32))[..., None] + lax.iota(jnp.uint32, hidden)
    return (scramble(cells) >> 24).astype(jnp.float32) / 128 - 1


def own_values(count: int, hidden: int) -> Array:
    """This rank's `values`, if every rank has `count` of them."""
    return values(lax.axis_index(AXIS) * count + jnp.arange(count), hidden).astype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class Workload:
    ranks: int
    tokens: int
    shape: Shape
    routing: str = "uniform"

    @property
    def links(self) -> int:
        """The dependent calls in one jitted function. Long calls need few to hide its launch."""
        # On a GPU, eight round trips of few tokens can take less time than the host needs to
        # launch them.
        if self.tokens <= 128 and jax.default_backend() == "gpu":
            return 32
        return min(8, max(2, 32768 // self.tokens))

    @property
    def rounded_links(self) -> int:
        """The links whose rounding errors a tolerance adds up, each at its worst.

        Independent errors grow with the root of their number, so this covers a longer chain too. A
        wider tolerance would let a lost row pass.
        """
        return min(self.links, 8)

    @property
    def local_experts(self) -> int:
        return -(-self.shape.experts // self.ranks)

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """`[links, R, T, K]`."""
        size = (self.links, self.ranks, self.tokens)
        return routing_lib.choose(self.routing, self.shape, size, self.local_experts)

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """Shaped like `ids`. A token's weights sum to about 1, so a chain keeps its scale."""
        draws = np.random.default_rng(1).random(self.ids.shape, np.float32)
        return (draws + 0.5) / self.shape.top_k

    @functools.cached_property
    def loads(self) -> np.ndarray:
        """`[links, R]`: the rows that each rank receives."""
        owners = self.ids.reshape(self.links, -1) // self.local_experts
        return np.stack([np.bincount(link, minlength=self.ranks) for link in owners])

    @property
    def capacity(self) -> int:
        """1.25 times the mean, or what the fullest rank needs: nothing is dropped."""
        return max(math.ceil(1.25 * self.tokens * self.shape.top_k), int(self.loads.max()))

    def _rows(self, link: int) -> np.ndarray:
        """`[R·T·K]`: where the API's contract puts each choice, with C rows counted a rank."""
        ids, loads = self.ids[link].ravel(), self.loads[link]
        order = np.argsort(ids.astype(np.min_scalar_type(self.shape.experts)), kind="stable")
        shifts = np.arange(self.ranks) * self.capacity - (loads.cumsum() - loads)
        rows = np.empty_like(ids)
        rows[order] = np.arange(ids.size) + shifts.repeat(loads)
        return rows

    def host_data(self) -> Data:
        """All ranks' data, concatenated. It lacks the tokens, which the devices make."""
        top_k = self.shape.top_k
        token_of_row = np.full(self.ranks * self.capacity, -1, np.int32)
        token_of_row[self._rows(0)] = np.arange(self.ids[0].size) // top_k
        ids, weights = (list(a.reshape(self.links, -1, top_k)) for a in (self.ids, self.weights))
        return Data(None, ids, weights, token_of_row, self._rows(-1).reshape(-1, top_k))

    def crossings(self, places: Sequence[int]) -> float:
        """The tokens that a call moves, if each goes once to every other place that wants it.

        `places` gives each rank's place. The result is summed over ranks and averaged over links.
        """
        place_of = np.array(places, np.int16)
        wanted = np.sort(place_of[self.ids // self.local_experts])
        is_away = wanted != place_of[:, None, None]
        is_away[..., 1:] &= wanted[..., 1:] != wanted[..., :-1]
        return int(is_away.sum()) / self.links
