"""The key-value store of `jax.distributed`, with JSON values and a deadline on each request."""

import json
import threading
import time
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, TypeVar

from jax_ep._src.common import compat
from jax_ep._src.common.errors import StateError

T = TypeVar("T")

# The coordinator answers at once, unless its process is frozen.
_COORDINATOR_SECONDS = 20
# A wait must leave time for its own request, and its milliseconds must fit in 32 bits.
_SHORTEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 2e6


def in_thread(call: Callable[[], T]) -> Future[T]:
    """Starts a call that may never return. The process can exit without it."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread in an exit handler.
        run()
    return outcome


def within(seconds: float, call: Callable[[], T], what: str) -> T:
    """Puts a deadline on a call that has none. A call that misses it goes on in its thread."""
    try:
        return in_thread(call).result(min(seconds, threading.TIMEOUT_MAX))
    except TimeoutError:
        raise StateError(f"{what} did not return in {seconds:g} s") from None


def ask_coordinator(call: Callable[[Any], Any], seconds: float = 0, harmless: str = "") -> Any:
    """Returns `call(client)`, or None if that fails with the status code `harmless`.

    `seconds` is how long the call itself means to wait.
    """
    client = compat.coordinator()
    if client is None:
        raise StateError("jax-ep needs jax.distributed; call jax.distributed.initialize() first")
    try:
        return within(seconds + _COORDINATOR_SECONDS, lambda: call(client), "a request")
    except RuntimeError as error:
        if harmless and harmless in str(error):
            return None
        raise StateError(f"jax-ep lost the coordinator of jax.distributed: {error}") from error


class KeyValueStore:
    """An entry's key is a prefix and a number, such as the index of the process that wrote it."""

    def __init__(self, name: str) -> None:
        self.name = f"jax_ep/{name}"

    def put(self, prefix: str, number: int, value: Any, *, replace: bool = True) -> None:
        """Without `replace`, an entry that already exists is kept."""
        key, text = f"{self.name}/{prefix}/{number}", json.dumps(value)
        ask_coordinator(lambda c: c.key_value_set(key, text, replace), 0, "ALREADY_EXISTS")

    def read(self, prefix: str) -> dict[int, Any]:
        found = ask_coordinator(lambda client: client.key_value_dir_get(f"{self.name}/{prefix}"))
        return {int(key.rsplit("/", 1)[1]): json.loads(text) for key, text in found}

    def delete(self, prefix: str) -> None:
        """Deletes all under a prefix, or one entry if it is given as "prefix/number"."""
        ask_coordinator(lambda client: client.key_value_delete(f"{self.name}/{prefix}"))

    def increment(self, counter: str) -> int:
        """Adds one, atomically, to a counter that starts at zero. Returns the new count."""
        return ask_coordinator(lambda c: c.key_value_increment(f"{self.name}/{counter}", 1))

    def wait(self, prefix: str, number: int, seconds: float) -> Any:
        """Returns an entry as soon as it exists, or None when the time is up. It does not poll."""
        seconds = min(max(seconds, _SHORTEST_WAIT_SECONDS), _LONGEST_WAIT_SECONDS)
        key, milliseconds = f"{self.name}/{prefix}/{number}", int(seconds * 1000)
        text = ask_coordinator(
            lambda c: c.blocking_key_value_get(key, milliseconds), seconds, "DEADLINE_EXCEEDED"
        )
        return text and json.loads(text)

    def gather(self, prefix: str, wanted: Collection[int], seconds: float) -> dict[int, Any]:
        """Reads the prefix as soon as it has the `wanted` entries, or when the time is up."""
        start = time.monotonic()
        while True:
            found, waited = self.read(prefix), time.monotonic() - start
            if found.keys() >= set(wanted) or waited > seconds:
                return found
            time.sleep(min(0.002 + waited / 4, 0.25))


class LocalStore(KeyValueStore):
    """Stands in for the coordinator within one process, where no one counts arrivals or waits."""

    def __init__(self) -> None:
        super().__init__(f"local/{uuid.uuid4().hex}")
        self._prefixes: dict[str, dict[int, Any]] = {}

    def put(self, prefix: str, number: int, value: Any, *, replace: bool = True) -> None:
        entries = self._prefixes.setdefault(prefix, {})
        if replace or number not in entries:
            entries[number] = json.loads(json.dumps(value))

    def read(self, prefix: str) -> dict[int, Any]:
        return dict(self._prefixes.get(prefix, {}))

    def delete(self, prefix: str) -> None:
        self._prefixes.pop(prefix, None)
        parent, _, number = prefix.rpartition("/")
        if parent in self._prefixes:
            self._prefixes[parent].pop(int(number), None)
