"""Puts into words what a kernel has recorded. docs/troubleshooting.md quotes some messages."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from jax_ep._src.faults.local_group import LocalGroup

# A rank sends this in place of its call's fingerprint if the program's mesh differs from `init`'s.
_WRONG_MESH = 0

_FLAGS = {"batched", "weights", "weight_gradients", "fp8_pow2", "quantize", "float32_wire"}
_FLAGS |= {"weights_with_ids", "shares_choices"}


@dataclasses.dataclass(frozen=True)
class Fault:
    """A kernel's fault record (csrc/common/control.h), in a form that can travel as JSON."""

    rank: int
    kind: str
    peer: int
    call: int
    theirs: int
    operation: str
    sizes: Sequence[Sequence[str]]  # Pairs of a name and a value.

    @classmethod
    def of(cls, module: ModuleType, endpoint: Any, rank: int) -> "Fault | None":
        if (found := endpoint.fault()) is None:
            return None
        call = module.describe_call(found.call)
        return cls(rank, found.kind.name, found.peer, found.call, found.theirs, *call)

    @property
    def call_text(self) -> str:
        return _call_text(self.operation, self.sizes)


def _call_text(operation: str, sizes: Sequence[Sequence[str]]) -> str:
    if operation == "all_reduce_max":
        return "moe's count of rounds"
    return f"{operation} of {sizes[0][1]} tokens" if operation else "another call"


# Gives the fault of a rank, if one is known.
Lookup = Callable[[int], Fault | None]


def closed_text(module: ModuleType, fault: Fault) -> str:
    return f"in {fault.call_text}: {module.CLOSED_TEXT}"


def summary(fault: Fault, local_group: LocalGroup) -> str:
    """A short message for other processes. Unlike `text`, it need not wait for a peer's record."""
    what = f"failed in {fault.call_text}"
    if fault.kind == "timeout":
        what = f"waited {local_group.timeout:g} s for rank {fault.peer}"
    return (
        f"rank {fault.rank} {what}, so its group gives NaN, which XLA's collectives may have "
        "spread; that process's log says more"
    )


def text(fault: Fault, local_group: LocalGroup, lookup: Lookup) -> str:
    me = f"rank {fault.rank}"
    match fault.kind:
        case "timeout":
            return _timeout(fault, local_group, lookup)
        case "mismatch" if fault.theirs == _WRONG_MESH:
            return (
                f"shard_map has rank {fault.peer} in another place than init() had; give both the "
                "same mesh"
            )
        case "mismatch":
            return _mismatch(fault, local_group, lookup)
        case "overlap":
            return (
                f"{me} began {fault.call_text} while another call of its group was running; make a "
                "group's calls from one thread"
            )
        case "wrong_mesh":
            return (
                f"init() had the device of {me} at position {local_group.positions[fault.rank]} of "
                f"the mesh but shard_map has it at {fault.theirs}; give both the same mesh"
            )
        case "failed_plan":
            return f"{me} was given a plan that had failed, in {fault.call_text}; plan again"
        case "abandoned":
            return (
                f"{me} paused in {fault.call_text} after a timeout, and its process did not "
                "regroup in time; call include() on every process"
            )
        case "stray_put":
            return (
                f"{me} tried to send rank {fault.peer} memory that is not in the symmetric buffer"
            )
    return closed_text(local_group.module, fault)


def _timeout(fault: Fault, local_group: LocalGroup, lookup: Lookup) -> str:
    """Names the rank at the end of a chain of waits, since a forwarder may itself be waiting."""
    if fault.peer == fault.rank:
        return (
            f"rank {fault.rank} waited {local_group.timeout:g} s for its own kernel's other blocks "
            f"in {fault.call_text}; lower num_sms if other work holds the GPU's SMs, or raise "
            "init's timeout if they were waiting for slow peers"
        )
    chain = [fault.rank, fault.peer]
    while (other := lookup(chain[-1])) and (other.kind, other.call) == (fault.kind, fault.call):
        if other.peer in chain:
            del chain[2:]
            break
        chain.append(other.peer)
    last, device = chain[-1], local_group.devices[chain[-1]]
    through = "".join(f", by way of rank {rank}" for rank in chain[1:-1])
    may_forward = len(chain) == 2 and max(local_group.nodes) > 0
    return (
        f"rank {fault.rank} waited {local_group.timeout:g} s for rank {last} in {fault.call_text}"
        f"{through}; see whether that rank (device {device.id}, of process {device.process_index})"
        f"{', or one that it forwards for,' * may_forward} has failed or skipped the call, or "
        "raise init's timeout"
    )


def _mismatch(fault: Fault, local_group: LocalGroup, lookup: Lookup) -> str:
    operation, sizes = local_group.module.describe_call(fault.theirs)
    if not operation and (other := lookup(fault.peer)) and other.call == fault.theirs:
        operation, sizes = other.operation, other.sizes
    mine = fault.call_text
    theirs = _call_text(operation, sizes)
    if fault.theirs == fault.call:
        theirs += " with another plan"
    elif operation == fault.operation:
        pairs = itertools.zip_longest(fault.sizes[1:], sizes[1:])
        differing = [(a, b) for a, b in pairs if list(a or ()) != list(b or ()) and not _is_site(a)]
        if differing:
            mine += _with([a for a, _ in differing])
            theirs += _with([b for _, b in differing])
        elif mine == theirs:
            theirs += " at another place in the program"
    return (
        f"rank {fault.rank} is in {mine} but rank {fault.peer} is in {theirs}; every rank must "
        "make the same calls in the same order, with the same plans"
    )


def _is_site(size: Sequence[str] | None) -> bool:
    return size is not None and size[0] == "site"


def _with(sizes: Sequence[Sequence[str] | None]) -> str:
    words = [
        f"{name}={value == '1' if name in _FLAGS else value}" for name, value in filter(None, sizes)
    ]
    return f" with {', '.join(dict.fromkeys(words)) or 'fewer leaves'}"
