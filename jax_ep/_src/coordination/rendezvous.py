"""Lets all processes of a job exchange a value, with a deadline and an outcome that all agree on.

Each purpose has its own sequence of numbered rounds in the key-value store. A process writes its
value into the round and waits for the round's outcome. The last process to arrive writes that
outcome, or else the first whose deadline passes, and the first write stands. So a round costs each
process a few requests, however large the job is. A round that succeeds deletes the earlier ones.

The barriers of `jax.distributed` are not used, because they have no way to be deleted, and because
a process that has missed one cannot find out which one the others are in.
"""

import collections
import dataclasses
import json
import socket
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from jax_ep._src.common.errors import StateError
from jax_ep._src.coordination.store import KeyValueStore

Absent = Collection[int] | Callable[[], Collection[int]]

# For each purpose, the number of this process's next round.
_next_round: collections.Counter[str] = collections.Counter()


class StepError(StateError):
    """A step failed on one of the processes, and all of them know."""


@dataclasses.dataclass(frozen=True)
class _Outcome:
    # For each process, [may_skip, value], or None if it did not come.
    entries: list[Any]
    # The processes that were waited for in vain.
    missing: list[int]


def on_every_process(step: Callable[[], Any], timeout: float) -> list[Any]:
    """What `step()` returns on each process. If it raises on one, all raise the same StepError.

    It is for the steps of `init` that follow its first `all_gather`.
    """
    try:
        mine = {"result": step()}
    except Exception as error:  # Whatever it is, the others must not be left waiting.
        mine = {"error": str(error), "host": socket.gethostname()}
    try:
        answers = all_gather(mine, timeout, "init()", may_skip=False)
    except StateError as error:
        if "error" in mine:
            raise StateError(f"{error}. It had failed here too: {mine['error']}") from None
        raise
    for process, answer in enumerate(answers):
        if "error" in answer:
            raise StepError(f"on process {process} ({answer['host']}), {answer['error']}")
    return [answer["result"] for answer in answers]


def all_gather(
    value: Any, timeout: float, purpose: str, absent: Absent = (), *, may_skip: bool = True
) -> list[Any]:
    """Every process's `value`, by way of JSON. `purpose` names the call that they all make.

    Args:
      absent: processes that are not waited for. They have None, unless they came in time. If the
        set can change until the last process has come, pass a function that finds it.
      may_skip: what a process does when it finds that the others have given up on it. If true, it
        waits for their next attempt. If false, it fails as they did.
    """
    me = jax.process_index()
    if jax.process_count() == 1:
        return [json.loads(json.dumps(value))]
    deadline = time.monotonic() + timeout
    while True:
        outcome, is_absent = _join_round(purpose, [may_skip, value], absent, deadline)
        if outcome.entries[me] is not None or (not may_skip if outcome.missing else is_absent):
            break
    if me in outcome.missing:
        raise StateError(f"this process came to {purpose} after the others had given up on it")
    if outcome.missing:
        raise StateError(
            f"{purpose} waited {timeout:g} s for the processes {outcome.missing}; every process "
            "must call it"
        )
    if len({entry[0] for entry in outcome.entries if entry}) > 1:
        raise StateError(f"some processes began {purpose} again while others were in it; retry it")
    return [entry and entry[1] for entry in outcome.entries]


def differences(answers: Sequence[Mapping[str, Any]]) -> str:
    """Says how the first process that differs from process 0 does so. It is empty if none does."""
    first = answers[0]
    for process, other in enumerate(answers):
        if found := [
            f"{name} is {value} on process 0 but {other.get(name)} on process {process}"
            for name, value in first.items()
            if value != other.get(name)
        ]:
            return "; ".join(found)
    return ""


def catch_up(purpose: str) -> None:
    """Skips the rounds that have ended without this process, so that it joins the next one."""
    if jax.process_count() > 1:
        store = KeyValueStore(f"rounds/{purpose}")
        _next_round[purpose] = max(_next_round[purpose], _oldest_round(store))
        while store.read(f"{_next_round[purpose]}/outcome"):
            _next_round[purpose] += 1


def _oldest_round(store: KeyValueStore) -> int:
    """Returns the first round that is not deleted. Only an absent process can be behind it."""
    return store.read("oldest").get(0, 0)


def _join_round(purpose: str, entry: Any, absent: Absent, deadline: float) -> tuple[_Outcome, bool]:
    """Returns the outcome of this process's next round, and whether it counted as absent."""
    store, processes = KeyValueStore(f"rounds/{purpose}"), range(jax.process_count())
    oldest = _oldest_round(store)
    number = max(_next_round[purpose], oldest)
    find_absent = absent if callable(absent) else lambda: absent

    def outcome_so_far(excused: Collection[int]) -> _Outcome:
        found = store.read(f"{number}/entries")
        missing = [p for p in processes if p not in found and p not in excused]
        return _Outcome([found.get(process) for process in processes], missing)

    def propose(outcome: _Outcome) -> None:
        store.put(f"{number}/outcome", 0, vars(outcome), replace=False)

    store.put(f"{number}/entries", jax.process_index(), entry)
    arrivals = store.increment(f"{number}/arrivals")
    # We read this after counting our arrival, to see what every earlier arrival has changed.
    excused = find_absent()
    is_last, is_absent = arrivals >= len(processes) - len(excused), jax.process_index() in excused
    if is_last and not (proposal := outcome_so_far(excused)).missing:
        # Every process that is waited for has come to this round, so it has left the earlier ones.
        # They are deleted before the outcome is written, or this process would leave after the
        # others, and the benchmark would count that delay.
        if not is_absent:
            store.put("oldest", 0, number)
            for earlier in range(oldest, number):
                store.delete(str(earlier))
        propose(proposal)
    while not (fields := store.wait(f"{number}/outcome", 0, deadline - time.monotonic())):
        propose(outcome_so_far(find_absent()))
    _next_round[purpose] = number + 1
    return _Outcome(**fields), is_absent
