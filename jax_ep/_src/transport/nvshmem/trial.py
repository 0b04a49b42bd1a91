"""Tries NVSHMEM's start in child processes, so that the job's own start can be relied on.

NVSHMEM starts only once in a process. Many of its errors end that process, and leave the others
waiting for it. It also assumes that all processes have the same transports, and does not check.

So each process first has a child start it alone, which shows the transports that work on its
machine. The processes agree on those that all have, and a second set of children connects with
them. If that fails with IBGDA, a third set tries the proxy.
"""

import contextlib
import dataclasses
import hashlib
import os
import pathlib
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import jax

from jax_ep._src.common.errors import StateError
from jax_ep._src.coordination import reach, rendezvous
from jax_ep._src.coordination.alarm import Alarm
from jax_ep._src.coordination.rendezvous import StepError
from jax_ep._src.transport.nvshmem import causes, environment
from jax_ep._src.transport.nvshmem.attempt import Attempt

# The last step of a joint start gets this share of the patience, and this much more a process. A
# fabric that loses messages shows only as a wait there, whereas connecting can simply be slow.
_LAST_STEP_SHARE, _LAST_STEP_SECONDS_A_PROCESS = 0.1, 0.03
# With this, NVSHMEM meets at a fixed address, which only process 0 has.
_FIXED_ADDRESS = "NVSHMEM_BOOTSTRAP_UID_SESSION_ID"


class Unable(StepError):
    """No trial can run on one of the processes, and all of them know."""


@contextlib.contextmanager
def _meaning_unable() -> Iterator[None]:
    try:
        yield
    except StepError as error:
        raise Unable(str(error)) from None


def is_needed(spans_machines: bool, timeout: float) -> bool:
    """Only a job on one machine that is to use no NIC goes without."""
    uses_nic = environment.proxy_transport() != "none" or bool(environment.gpu_transport())
    return spans_machines or any(rendezvous.on_every_process(lambda: uses_nic, timeout))


def transports(attempt: Attempt) -> tuple[str | None, str | None]:
    """The GPU's transport and the proxy's, of those that a successful attempt has started."""
    started, proxy = attempt.facts["started"], environment.proxy_transport()
    direct = environment.gpu_transport() if started["is_direct"] else None
    plugins = started["plugins"]
    return direct if direct in plugins else None, proxy if proxy in plugins else None


@dataclasses.dataclass(frozen=True)
class Trial:
    """Every process makes the same calls. A failure is the same `StepError` on all."""

    module: ModuleType
    host_library: pathlib.Path
    device: int
    heap_bytes: int  # What a child allocates when it is alone.
    needed_bytes: int  # The free memory that it needs for that and for the start.
    patience: float

    def choose_transport(self) -> str | None:
        """Sets the environment for a start that works. If IBGDA is given up, it returns why."""
        reason = None
        try:
            alone = self.alone()
            if reason := self._lack_of_gpu_transport(alone):
                self._take_the_proxy()
        except StepError as error:
            reason = self._give_up_gpu_transport(error)
            alone = self.alone()
        self._require_same_proxy(alone)
        self._require_reachable(alone)
        try:
            self._together(alone)
        except StepError as error:
            reason = self._give_up_gpu_transport(error)
            self._together(alone)
        return reason

    def alone(self) -> Attempt:
        """Starts NVSHMEM for this process alone, and has it register `heap_bytes`."""
        variables = dict(os.environ)
        if variables.pop(_FIXED_ADDRESS, None):
            variables["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = "lo"
        job = {"process": 0, "processes": 1, "heap_bytes": self.heap_bytes}
        with self._attempt(job, variables, self.patience) as attempt:
            attempt.send_id(attempt.facts["id"])
            attempt.wait("started")
        self._blame(attempt.failure())
        return attempt

    def _together(self, alone: Attempt) -> None:
        """Errors that this process also had `alone`, where it started, are harmless."""
        me, processes = jax.process_index(), jax.process_count()
        job = {"process": me, "processes": processes, "heap_bytes": 0}
        last_limit = self.patience * _LAST_STEP_SHARE + processes * _LAST_STEP_SECONDS_A_PROCESS
        with self._attempt(job, os.environ, last_limit) as attempt:
            unique_id = self._gather(attempt.facts["id"])[0]
            alarm = Alarm(hashlib.sha256(unique_id.encode()).hexdigest())
            attempt.send_id(unique_id)
            alarm.wait(lambda seconds: attempt.wait("started", seconds))
            if "started" not in attempt.facts:
                alarm.ring()
            # Gathering here also keeps each child until all are done with it.
            has_failed = not all(self._gather("started" in attempt.facts))
        attempt.errors = [error for error in attempt.errors if error not in alone.errors]
        if has_failed:
            # After an error of its own, NVSHMEM may go on out of step, and fail first elsewhere.
            first = [error for error in attempt.errors if "WARN" not in error][:1]
            is_cause = not causes.is_from_a_peer(*first) if first else attempt.has_ended_early()
            failure = attempt.failure() or (attempt.describe("went wrong") if is_cause else None)
            self._blame(failure, 1 + is_cause)
        if reason := self._lack_of_gpu_transport(attempt):
            raise StepError(reason)

    @contextlib.contextmanager
    def _attempt(
        self, job: dict[str, Any], variables: Mapping[str, str], last_limit: float
    ) -> Iterator[Attempt]:
        """Yields once the children of all processes are ready to start."""
        job |= {"module_name": self.module.__name__, "module_file": self.module.__file__}
        job |= {"host_library": str(self.host_library), "device": self.device}
        job |= {"needed_bytes": self.needed_bytes}
        limits, attempts = (self.patience, self.patience, last_limit), []
        try:
            with _meaning_unable():
                rendezvous.on_every_process(
                    lambda: attempts.append(Attempt(job, variables, limits)), self.patience
                )
            [attempt] = attempts
            attempt.wait("id")
            with _meaning_unable():
                self._blame(attempt.facts.get("unable"))
            if are_ready := all(self._gather("id" in attempt.facts)):
                yield attempt
        finally:
            for attempt in attempts:
                attempt.end()
        if not are_ready:
            self._blame(attempt.failure())

    def _gather(self, value: Any) -> list[Any]:
        # A child may use up its patience in each of its steps.
        return rendezvous.on_every_process(lambda: value, 4 * self.patience)

    def _blame(self, failure: str | None, weight: int = 1) -> None:
        """Raises the first of the weightiest failures. Only that one's text travels."""
        weights = self._gather(weight if failure else 0)
        if not any(weights):
            return
        others = sum(map(bool, weights)) - 1
        more = f". It also failed on {others} of the other processes" if others else ""

        def tell() -> None:
            if jax.process_index() == weights.index(max(weights)):
                raise StateError(f"{failure}{more}")

        rendezvous.on_every_process(tell, self.patience)

    def _lack_of_gpu_transport(self, attempt: Attempt) -> str | None:
        """Says where it has not started, if any process is meant to have it."""
        wanted = environment.gpu_transport()
        if not any(self._gather(wanted)):
            return None
        lack = f"it did not start{causes.quote(attempt.errors)}" if wanted else "it is switched off"
        try:
            self._blame(None if transports(attempt)[0] else lack)
        except StepError as error:
            return str(error)
        return None

    def _give_up_gpu_transport(self, error: StepError) -> str:
        """Takes the proxy after `error`, or raises that if there is nothing left to try."""
        if isinstance(error, Unable) or not any(self._gather(environment.gpu_transport())):
            raise error
        self._take_the_proxy()
        return str(error)

    def _take_the_proxy(self) -> None:
        rendezvous.on_every_process(
            lambda: environment.take_the_proxy(self.host_library), self.patience
        )

    def _require_same_proxy(self, alone: Attempt) -> None:
        """If no process has the proxy's transport, NVLink or IBGDA may still join them."""
        has_proxy = bool(transports(alone)[1])
        if any(self._gather(has_proxy)):
            name, said = environment.proxy_transport(), causes.quote(alone.errors)
            lack = f"NVSHMEM's transport {name} did not start{said}. {causes.NO_NIC}"
            self._blame(None if has_proxy else lack)

    def _require_reachable(self, alone: Attempt) -> None:
        """NVSHMEM's bootstrap would wait minutes for an address, and then not name it."""
        address = "" if _FIXED_ADDRESS in os.environ else alone.facts["address"] or ""
        # A link-local address means nothing without the interface that it is used from.
        if all(self._gather(bool(address) and not address.startswith("fe80:"))):
            try:
                reach.require_ring(address, self.patience)
            except StepError as error:
                raise StepError(
                    f"{error}, where NVSHMEM's processes would meet. {causes.INTERFACE}"
                ) from None
