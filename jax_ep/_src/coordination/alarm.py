"""Ends a wait on every process once one has failed.

It is for steps in which the processes wait for each other outside jax-ep. A process that fails in
such a step would otherwise leave the others waiting until their deadline.
"""

from collections.abc import Callable

import jax

from jax_ep._src.coordination.store import KeyValueStore, LocalStore

# Each waiting process asks the coordinator this often.
_POLL_SECONDS = 1.0


class Alarm:
    """All processes make it with the same name, which no earlier alarm has had."""

    def __init__(self, name: str) -> None:
        self._store = KeyValueStore(f"alarms/{name}") if jax.process_count() > 1 else LocalStore()

    def ring(self) -> None:
        self._store.put("rung", 0, True)

    def wait(self, is_over: Callable[[float], bool]) -> bool:
        """Calls `is_over(seconds to wait)` until it says so. Returns False if the alarm rang first.

        After the alarm it waits once more, because the failure that rang it may have followed from
        one in this process.
        """
        while not is_over(_POLL_SECONDS):
            if self._store.read("rung"):
                return is_over(_POLL_SECONDS)
        return True
