"""One rank's messages between nodes, and their time. docs/projection.md has the model."""

import heapq
import importlib
import math
from typing import Any, NamedTuple

import numpy as np

from jax_ep._src.common.errors import StateError
from jax_ep._src.fp8 import Fp8

# A message is its bytes and the number of rows among them.
Message = tuple[int, int]
# An event is the messages that a block posts side by side, or None for a wait on all its links.
Event = list[Message] | None
# For each kernel that a call launches, the events of each block in their order.
Trace = list[list[list[Event]]]

# A block has so many warps, and each posts every so many-th message of an event.
WARPS = 16


class Costs(NamedTuple):
    """Times are in microseconds."""

    post: float = 0  # A message holds the warp that posts it for so long.
    message: float = 0  # A message holds the NIC for at least so long.
    latency: float = 0  # From leaving the NIC to being seen by the peer.
    bytes_per_us: float = math.inf


class Counts(NamedTuple):
    messages: int
    empty: int  # The messages that carry no token and no sum.
    bytes: int
    posts_in_a_row: int
    latencies_in_a_row: int


class Record(NamedTuple):
    channels: int  # Across many nodes, these are fewer than were asked for.
    traces: dict[str, Trace]


def record(
    ids: np.ndarray, nodes: list[int], *, rank: int, channels: int, experts: int, hidden: int
) -> Record:
    """Runs the protocol for one rank, given the `[R, T, K]` choices of all.

    Each dispatch is a `plan_and_dispatch`, and each combine has weights. The public combine sends
    them first. In `moe` they travel with the tokens if the plan is small.
    """
    try:
        module = importlib.import_module("_jax_ep_counting")
    except ImportError as error:
        raise StateError(
            f"jax-ep's counting module did not load ({error}); install jax-ep again"
        ) from error

    def fresh() -> Any:
        """No peer runs, so a call would take what another left in the buffer for a peer's data."""
        return module.Rank(ids, nodes, rank, channels, experts, hidden, capacity(*ids.shape[1:]))

    traces = {
        "dispatch": fresh().plan_and_dispatch(fp8_block=0, with_weights=False),
        "FP8 dispatch": fresh().plan_and_dispatch(fp8_block=Fp8().block, with_weights=False),
        "combine": fresh().combine(has_weights=False),
        "moe dispatch": fresh().plan_and_dispatch(fp8_block=0, with_weights=True),
        "moe combine": fresh().combine(has_weights=True),
    }
    return Record(fresh().channels, traces)


def capacity(tokens: int, top_k: int) -> int:
    """The rows of a counted call. It matters only to a call with fewer tokens than channels."""
    return math.ceil(1.25 * tokens * top_k)


def sent(trace: Trace) -> list[tuple[int, Message]]:
    """Each message of the call, after the index of the block that posts it."""
    blocks = [block for launch in trace for block in enumerate(launch)]
    return [(i, message) for i, events in blocks for event in events for message in event or ()]


def count(trace: Trace) -> Counts:
    messages = [message for _, message in sent(trace)]
    return Counts(
        messages=len(messages),
        empty=sum(rows == 0 for _, rows in messages),
        bytes=sum(size for size, _ in messages),
        posts_in_a_row=round(replay(trace, Costs(post=1))),
        latencies_in_a_row=round(replay(trace, Costs(latency=1))),
    )


def replay(trace: Trace, costs: Costs) -> float:
    """The microseconds that a call takes if all ranks start together and have this same trace.

    A block then has its peers' messages just when its own have arrived at the peers.
    """
    end = nic_is_free = 0.0
    arrivals: dict[int, float] = {}  # When each block's messages that are under way all arrive.
    for launch in trace:
        turns = [_turns(events) for events in launch]
        # The block that is earliest goes next, so that the NIC takes the messages in order of time.
        blocks = [(end, block, 0) for block in range(len(launch))]
        while blocks:
            end, block, index = heapq.heappop(blocks)
            if index == len(turns[block]):
                continue
            if messages := turns[block][index]:
                now = end + costs.post
                busy = sum(max(costs.message, size / costs.bytes_per_us) for size, _ in messages)
                nic_is_free = max(nic_is_free, now) + busy
                arrivals[block] = nic_is_free + costs.latency
            elif block in arrivals:
                now = max(end, arrivals.pop(block))
            else:
                raise StateError(f"block {block} waits for more messages than it has sent")
            heapq.heappush(blocks, (now, block, index + 1))
    if arrivals:
        raise StateError("a block sends more messages than it waits for")
    return end


def _turns(events: list[Event]) -> list[Event]:
    """Cuts each event into the turns in which every warp posts at most one message."""
    turns: list[Event] = []
    for event in events:
        if event is None:
            turns.append(None)
        else:
            turns += [event[first : first + WARPS] for first in range(0, len(event), WARPS)]
    return turns
