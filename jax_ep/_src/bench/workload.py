"""The benchmark's data. Any rank can make any other's, so checks need no communication."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

AXIS = "expert"
# Dependent calls in one jitted function, each with routing of its own.
CHAIN = 8


class Data(NamedTuple):
    x: Array
    ids: list[Array]
    weights: list[Array]


@dataclasses.dataclass(frozen=True)
class Workload:
    ranks: int
    tokens: int
    hidden: int
    experts: int
    top_k: int

    @property
    def local_experts(self) -> int:
        return -(-self.experts // self.ranks)

    @property
    def capacity(self) -> int:
        """1.25 times the mean, or more where so few rows would overflow that by chance."""
        mean = self.ranks * self.tokens * self.top_k * self.local_experts / self.experts
        return math.ceil(max(1.25 * mean, mean + 6 * math.sqrt(mean)))

    @property
    def floor_bytes(self) -> int:
        """For one way on one rank: each input read once and each output written once."""
        return (1 + self.top_k) * self.tokens * self.hidden * 2

    def _key(self, rank: Array, purpose: int) -> Array:
        return jax.random.fold_in(jax.random.key(purpose), rank)

    def x(self, rank: Array) -> Array:
        return jax.random.normal(self._key(rank, 0), (self.tokens, self.hidden), jnp.bfloat16)

    def ids(self, rank: Array) -> Array:
        """`[CHAIN, T, K]`: uniform, and distinct within a token."""
        scores = jax.random.uniform(self._key(rank, 1), (CHAIN, self.tokens, self.experts))
        return lax.top_k(scores, self.top_k)[1]

    def data(self) -> Data:
        """This rank's. A token's weights sum to about 1, so a chain keeps its scale."""
        rank = lax.axis_index(AXIS)
        shape = (CHAIN, self.tokens, self.top_k)
        weights = jax.random.uniform(self._key(rank, 2), shape, minval=0.5, maxval=1.5) / self.top_k
        return Data(self.x(rank), list(self.ids(rank)), list(weights))

    def expected_rows(self) -> tuple[Array, Array]:
        """This rank's rows for the chain's last routing, and which of them are in use."""
        ranks = jnp.arange(self.ranks)
        ids = lax.map(self.ids, ranks)[:, -1].ravel()
        is_mine = ids // self.local_experts == lax.axis_index(AXIS)
        order = jnp.argsort(jnp.where(is_mine, ids, self.experts), stable=True)[: self.capacity]
        tokens = lax.map(self.x, ranks).reshape(-1, self.hidden)
        return tokens[order // self.top_k], is_mine[order]
