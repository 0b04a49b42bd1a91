"""Lets the processes of a job meet, through the key-value store of `jax.distributed`."""

import itertools
import json
from collections.abc import Callable
from typing import Any

import jax

from jax_ep._src import compat
from jax_ep._src.errors import StateError

_rounds = itertools.count()


class StepError(StateError):
    """A step failed on one of the processes, and all of them know."""


def on_every_process(step: Callable[[], Any], timeout: float) -> list[Any]:
    """What `step()` returns on each process. If it raises on one, all raise the same StepError."""
    try:
        mine = {"result": step()}
    except Exception as error:  # Whatever it is, the others must not be left waiting.
        mine = {"error": str(error)}
    answers = all_gather(mine, timeout, "init()")
    for process, answer in enumerate(answers):
        if "error" in answer:
            raise StepError(f"on process {process}, {answer['error']}")
    return [answer["result"] for answer in answers]


def all_gather(value: Any, timeout: float, purpose: str) -> list[Any]:
    """Every process's `value`, by way of JSON. All processes must make the same calls in turn."""
    text, processes = json.dumps(value), jax.process_count()
    if processes == 1:
        return [json.loads(text)]
    client, me, number = compat.coordinator(), jax.process_index(), next(_rounds)
    if client is None:
        raise StateError(
            f"{purpose} needs jax.distributed; call jax.distributed.initialize() first"
        )

    folder, trouble = f"jax_ep/{number}", None
    try:
        client.key_value_set(f"{folder}/{me}", text)
        try:
            client.wait_at_barrier(folder, max(1, min(int(timeout * 1000), 2**31 - 1)))
        except jax.errors.JaxRuntimeError as error:
            trouble = error
        found = {int(key.rsplit("/", 1)[1]): text for key, text in client.key_value_dir_get(folder)}
        if number > 0 and trouble is None:
            # Every process read the last round before it came to this one.
            client.key_value_delete(f"jax_ep/{number - 1}/{me}")
    except jax.errors.JaxRuntimeError as error:
        raise StateError(f"{purpose} lost the coordinator of jax.distributed: {error}") from error
    if trouble is not None:
        missing = [process for process in range(processes) if process not in found]
        who = f"the processes {missing}" if missing else "a process that came too late"
        if isinstance(value, dict) and "error" in value:
            who += f", after it had failed here ({value['error']})"
        raise StateError(
            f"{purpose} waited {timeout:g} s for {who}; every process must call it"
        ) from trouble
    return [json.loads(found[process]) for process in range(processes)]
