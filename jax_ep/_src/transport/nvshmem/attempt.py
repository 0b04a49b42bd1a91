"""One start of NVSHMEM in a child process, as its parent sees it. child.py is the other end."""

import contextlib
import json
import math
import pathlib
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from jax_ep._src.transport.nvshmem import causes, child

_STEPS = (
    "meeting its peers over TCP",
    "opening and connecting the NICs",
    "registering its heap and sending its first messages",
)
_EXIT_SECONDS = 10


class Attempt:
    """`facts` collects what the child says. `limits` gives the seconds that each step may take."""

    def __init__(
        self, job: Mapping[str, Any], environment: Mapping[str, str], limits: Sequence[float]
    ) -> None:
        self.facts: dict[str, Any] = {"step": 0}
        self.errors: list[str] = []  # From its output, once it has ended.
        self._limits, self._step_began = limits, time.monotonic()
        self._lines: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-S", pathlib.Path(child.__file__), json.dumps(job)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._lines.put(json.loads(line))
        self._lines.put({"exit": self._process.wait()})

    def send_id(self, unique_id: str) -> None:
        assert self._process.stdin
        self._step_began = time.monotonic()
        with contextlib.suppress(BrokenPipeError):  # `wait` finds that the child has ended.
            self._process.stdin.write(f"{unique_id}\n".encode())

    def wait(self, fact: str, seconds: float = math.inf) -> bool:
        """Returns whether the child has said `fact`, or never will."""
        end = time.monotonic() + seconds
        while not self.facts.keys() & {fact, "unable", "error", "exit", "late"}:
            limit = self._limits[self.facts["step"]]
            deadline = self._step_began + limit
            try:
                said = self._lines.get(timeout=max(min(end, deadline) - time.monotonic(), 0))
            except queue.Empty:
                if end < deadline:
                    return False
                said = {"late": limit}
            if said.get("step", 0) > self.facts["step"]:
                self._step_began = time.monotonic()
            self.facts |= said
        return True

    def has_ended_early(self) -> bool:
        return bool(self.facts.keys() & {"error", "exit"})

    def failure(self) -> str | None:
        """Says what went wrong, in which step, and what to do. Call it after `end`."""
        if "error" in self.facts:
            return self.describe(f"failed ({self.facts['error']})")
        if "exit" in self.facts:
            return self.describe(f"ended its process with status {self.facts['exit']}")
        if "late" in self.facts:
            return self.describe(f"made no progress for {self.facts['late']:g} s")
        return None

    def describe(self, what: str) -> str:
        step, said = _STEPS[self.facts["step"]], causes.quote(self.errors)
        cure = causes.cure(self.errors) if self.facts["step"] or said else causes.INTERFACE
        return f"a trial of NVSHMEM {what} while {step}{said}. {cure}"

    def end(self) -> None:
        """Returns once the child has given back its memory."""
        assert self._process.stdin
        self._process.stdin.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        with self._log:
            self._log.seek(0)
            self.errors = causes.errors_in(self._log.read().decode(errors="replace"))
