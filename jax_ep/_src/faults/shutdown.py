"""Lets a process exit when a peer is dead, and makes its exit status show a fault.

JAX's own exit waits for every process until its heartbeat has been missing for 100 s, and then
aborts. So where jax-ep knows of a process that may never come, it leaves without that wait.
"""

import contextlib
import ctypes
import time
from collections.abc import Collection

import jax

from jax_ep._src.common import compat
from jax_ep._src.common.errors import StateError
from jax_ep._src.coordination.store import KeyValueStore

_GRACE_SECONDS = 2.0
# JAX aborts a process that outlives process 0, so process 0 gives the others time to end.
_LINGER_SECONDS = 3.0

# True under `jax-ep launch` on one machine, which ends the job itself when a rank dies.
is_supervised = False


def fail_at_exit() -> None:
    """Makes the exit status 1. It is for an exit handler, where `sys.exit` has no effect.

    The C library calls `_exit(1)` only after Python has run its other exit handlers and has closed
    its files, so a checkpoint that is still being written is not cut short.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def leave(suspects: Collection[int], timeout: float) -> None:
    """Skips JAX's exit barrier if a process that has timed out or been excluded does not come."""
    if is_supervised or compat.coordinator() is None:
        return
    store = KeyValueStore("exit")
    me, everyone = jax.process_index(), set(range(jax.process_count()))
    with contextlib.suppress(StateError):  # With no coordinator, JAX does not wait either.
        store.put("leaving", me, sorted(suspects))
        if not (doubted := set().union(*store.read("leaving").values())):
            return
        store.gather("leaving", everyone - doubted, timeout)
        if store.gather("leaving", everyone, _GRACE_SECONDS).keys() < everyone:
            compat.abandon_coordinator()
            time.sleep(_LINGER_SECONDS if me == 0 else 0)
