"""One rank's messages between nodes, and their time. docs/projection.md has the model."""

import collections
import heapq
import importlib
import math
from typing import NamedTuple

import numpy as np

from jax_ep._src.common.errors import StateError
from jax_ep._src.fp8 import Fp8

# A put is its bytes and the number of rows among them. None is a wait for a message.
Event = tuple[int, int] | None
# For each kernel that a call launches, the events of each block in their order.
Trace = list[list[list[Event]]]


class Costs(NamedTuple):
    """Times are in microseconds."""

    post: float = 0  # A put holds its block for so long.
    message: float = 0  # A message holds the NIC for at least so long.
    latency: float = 0  # From leaving the NIC to being seen by the peer.
    bytes_per_us: float = math.inf


class Counts(NamedTuple):
    messages: int
    empty: int  # The messages that carry no token and no sum.
    bytes: int
    posts_in_a_row: int
    latencies_in_a_row: int


def record(
    ids: np.ndarray, nodes: list[int], *, rank: int, channels: int, experts: int, hidden: int
) -> dict[str, Trace]:
    """Runs the protocol for one rank, given the `[R, T, K]` choices of all."""
    try:
        module = importlib.import_module("_jax_ep_counting")
    except ImportError as error:
        raise StateError(
            f"jax-ep's counting module did not load ({error}); install jax-ep again"
        ) from error
    counted = module.Rank(ids, nodes, rank, channels, experts, hidden, capacity(*ids.shape[1:]))
    return {
        "dispatch": counted.plan_and_dispatch(fp8_block=0),
        "FP8 dispatch": counted.plan_and_dispatch(fp8_block=Fp8().block),
        "combine": counted.combine(),
    }


def capacity(tokens: int, top_k: int) -> int:
    """The rows of a counted call. It matters only to a call with fewer tokens than channels."""
    return math.ceil(1.25 * tokens * top_k)


def count(trace: Trace) -> Counts:
    puts = [event for launch in trace for block in launch for event in block if event]
    return Counts(
        messages=len(puts),
        empty=sum(rows == 0 for _, rows in puts),
        bytes=sum(size for size, _ in puts),
        posts_in_a_row=round(replay(trace, Costs(post=1))),
        latencies_in_a_row=round(replay(trace, Costs(latency=1))),
    )


def replay(trace: Trace, costs: Costs) -> float:
    """The microseconds that a call takes if all ranks start together and have this same trace.

    A block then receives its n-th message just when its own n-th message arrives at a peer.
    """
    end = nic_is_free = 0.0
    arrivals = collections.defaultdict[int, collections.deque[float]](collections.deque)
    for launch in trace:
        # The block that is earliest goes next, so that the NIC takes the puts in order of time.
        blocks = [(end, block, 0) for block in range(len(launch))]
        while blocks:
            end, block, index = heapq.heappop(blocks)
            if index == len(launch[block]):
                continue
            if put := launch[block][index]:
                now = end + costs.post
                busy = max(costs.message, put[0] / costs.bytes_per_us)
                nic_is_free = max(nic_is_free, now) + busy
                arrivals[block].append(nic_is_free + costs.latency)
            elif arrivals[block]:
                now = max(end, arrivals[block].popleft())
            else:
                raise StateError(f"block {block} waits for more messages than it has sent")
            heapq.heappush(blocks, (now, block, index + 1))
    if any(arrivals.values()):
        raise StateError("a block sends more messages than it waits for")
    return end
