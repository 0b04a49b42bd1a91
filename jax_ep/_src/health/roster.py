"""Which ranks of a group take part, and how its processes agree to change that.

A change is a numbered round on the group's board. Each process posts a report; the first that has
waited long enough posts the verdict, which binds all; and those that go on trade the addresses of
fresh buffers. Nothing waits for an excluded process, which finds the verdicts when it next looks.
"""

import dataclasses
import itertools
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from jax_ep._src.board import Board
from jax_ep._src.errors import StateError
from jax_ep._src.health import verdicts
from jax_ep._src.health.circle import Circle
from jax_ep._src.health.verdicts import Report, Verdict

# How long a process may take to answer after a timeout. csrc/gate.h allows for the longer.
_LEAST_GRACE, _MOST_GRACE = 3.0, 10.0


class Roster:
    """For one thread at a time. `absentees` hears of the processes that have no rank left."""

    def __init__(
        self, circle: Circle, board: Board, absentees: Callable[[list[int]], None]
    ) -> None:
        self._circle, self._board, self._absentees = circle, board, absentees
        self._round = 0
        self._verdict = Verdict((), 0, [sorted(circle.processes())])
        # The round that began the current epoch.
        self.epoch = 0
        # Why the local ranks have been stopped, if a change has failed halfway.
        self.trouble = ""
        # Whether the group has ever left its first buffer, as it does after a fault.
        self.has_moved = False

    @property
    def excluded(self) -> frozenset[int]:
        return frozenset(self._verdict.excluded)

    def catch_up(self) -> None:
        while found := self._board.read(f"verdicts/{self._round + 1}"):
            self._adopt(Verdict(**found[0]))

    def rest(self) -> None:
        """Tells the others if this process is out, and so writes nothing. The calls have ended."""
        if not self._circle.local(self.excluded):
            self._board.post("quiet", jax.process_index(), True)

    def has_alarm(self) -> bool:
        """Whether a rank of another process has timed out."""
        return any(report.wish is None for report in self._reports().values())

    def request(self, caller: str, excluded: Collection[int], has_fault: bool) -> None:
        """Makes just those ranks excluded. No call may be running."""
        circle, wish = self._circle, sorted(excluded)
        if not circle.local(wish) and self.excluded == set(wish):
            return
        self._board.post("quiet", jax.process_index(), False)
        last = self._verdict
        verdict = self._vote(
            Report(wish, has_fault),
            circle.processes(wish),
            circle.timeout,
            lambda reports, quiet: verdicts.on_request(circle, self._verdict, wish, reports, quiet),
        )
        if verdict.error or verdict.resume_at or list(verdict.excluded) != wish:
            other = f"met another change, which left the ranks {list(verdict.excluded)} excluded"
            raise StateError(f"{caller}() {verdict.error or other}")
        # A put may still be on its way to the buffer that has just been left.
        spares = [i for i, writers in enumerate(verdict.writers[: circle.ready]) if not writers]
        self._begin(verdict, circle.timeout, set(spares) - {last.buffer})
        self.rest()

    def recover(self, timed_out: Collection[int]) -> Verdict | None:
        """Goes on without the ranks that hold the others up. None if it has to be tried again."""
        circle, grace = self._circle, min(max(self._circle.timeout, _LEAST_GRACE), _MOST_GRACE)
        standings = [
            [rank, standing.entered, standing.next, rank in timed_out]
            for rank, standing in self._halt(grace / 2).items()
            if standing is not None and standing.can_resume
        ]
        verdict = self._vote(
            Report(None, True, standings),
            circle.processes(self.excluded),
            grace,
            lambda reports, quiet: verdicts.on_timeout(circle, self._verdict, reports, quiet),
        )
        if verdict.error and not verdict.is_mixed:
            raise StateError(f"the recovery from a timeout {verdict.error}")
        if verdict.error:
            return None
        self._begin(verdict, _MOST_GRACE)
        return verdict

    def give_up(self, trouble: str) -> None:
        self.trouble = trouble
        for endpoint in self._circle.endpoints.values():
            endpoint.stop()

    def _halt(self, seconds: float) -> dict[int, Any]:
        deadline = time.monotonic() + seconds
        while True:
            found = {rank: e.halt() for rank, e in self._circle.local(self.excluded).items()}
            if None not in found.values() or time.monotonic() > deadline:
                return found
            time.sleep(0.002)

    def _reports(self, wanted: Collection[int] = (), seconds: float = 0) -> dict[int, Report]:
        found = self._board.gather(f"reports/{self._round + 1}", wanted, seconds)
        return {process: Report(**fields) for process, fields in found.items()}

    def _vote(
        self,
        report: Report,
        wanted: Collection[int],
        seconds: float,
        decide: Callable[[Mapping[int, Report], Collection[int]], Verdict],
    ) -> Verdict:
        board, number = self._board, self._round + 1
        board.post(f"reports/{number}", jax.process_index(), dataclasses.asdict(report))
        deadline = time.monotonic() + seconds
        while not (found := board.read(f"verdicts/{number}")):
            reports = self._reports(wanted, min(0.2, deadline - time.monotonic()))
            if reports.keys() >= set(wanted) or time.monotonic() > deadline:
                quiet = [process for process, is_quiet in board.read("quiet").items() if is_quiet]
                mine = dataclasses.asdict(decide(reports, quiet))
                board.post(f"verdicts/{number}", 0, mine, replace=False)
        self._adopt(Verdict(**found[0]))
        return self._verdict

    def _adopt(self, verdict: Verdict) -> None:
        circle = self._circle
        self._round, self._verdict = self._round + 1, verdict
        self.has_moved |= verdict.buffer != 0
        for rank in self.excluded & circle.endpoints.keys():
            circle.endpoints[rank].stop()
        if not verdict.error:
            self.epoch = self._round

    def _begin(self, verdict: Verdict, seconds: float, spares: Collection[int] = ()) -> None:
        circle, folder = self._circle, f"addresses/{self._round}"
        local = circle.local(self.excluded)
        if not local:
            return
        self.trouble = ""
        try:
            self._absentees(sorted(circle.processes() - circle.processes(self.excluded)))
            for rank, buffer in itertools.product(local, spares):
                circle.prepare(rank, buffer, is_spare=True)
            addresses = self._trade_addresses(folder, local, verdict.buffer, seconds)
            for rank, endpoint in local.items():
                membership = circle.membership(rank, verdict.buffer, addresses)
                if verdict.resume_at:
                    endpoint.resume(membership, verdict.resume_at)
                else:
                    endpoint.connect(membership)
        except RuntimeError as error:
            self.give_up(f"the ranks could not regroup: {error}")
            raise StateError(self.trouble) from None

    def _trade_addresses(
        self, folder: str, local: Collection[int], buffer: int, seconds: float
    ) -> dict[int, str]:
        try:
            mine: dict[str, Any] = {
                "addresses": [[r, self._circle.prepare(r, buffer)] for r in local]
            }
        except RuntimeError as error:
            mine = {"error": str(error)}
        self._board.post(folder, jax.process_index(), mine)
        wanted = self._circle.processes(self.excluded)
        found = self._board.gather(folder, wanted, seconds)
        for process in sorted(wanted):
            answer = found.get(process, {"error": f"no answer came in {seconds:g} s"})
            if "error" in answer:
                raise StateError(f"on process {process}, {answer['error']}")
        return {rank: address for answer in found.values() for rank, address in answer["addresses"]}
