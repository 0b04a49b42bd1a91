"""Prints the doctor's findings as they come, and remembers what is broken."""

import dataclasses
from collections.abc import Iterable


@dataclasses.dataclass
class Report:
    problems: list[str] = dataclasses.field(default_factory=list)

    def section(self, title: str) -> None:
        print(f"\n{title}", flush=True)

    def fact(self, name: str, text: str) -> None:
        print(f"  {name:<24} {text}", flush=True)

    def facts(self, pairs: Iterable[tuple[str, str]]) -> None:
        for name, text in pairs:
            self.fact(name, text)

    def problem(self, name: str, cause: str) -> None:
        self.fact(name, f"BROKEN: {cause}")
        self.problems.append(cause)
