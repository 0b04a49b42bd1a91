"""Checks the model of the protocol, tests/protocol/protocol.pml, exhaustively with Spin."""

import os
import pathlib
import re
import shutil
import subprocess
from typing import NamedTuple

import pytest

MODEL = pathlib.Path(__file__).parent / "protocol.pml"

# Short calls reuse each parity's areas soonest. A run of 7 steps wraps the longer ring by itself.
EVERY_KIND = (
    "PLAN",
    "PLAN",
    "DISPATCH + WEIGHTED + WITH_GRADS + 1",
    "DISPATCH + WITH_GRADS + 2",
    "DISPATCH + WITH_GRADS + 1",
    "COMBINE + WEIGHTED + 7",
    "DISPATCH + PLANNED + 7",
    "COMBINE + 1",
    "COMBINE + WEIGHTED + 1",
    # A small plan rides on its dispatch as weights do.
    "DISPATCH + WEIGHTED + 1",
    "DISPATCH + WEIGHTED + 1",
    "DISPATCH + WEIGHTED + 2",
    "PLAN",
)
ONE_LAYER = ("PLAN", "DISPATCH + WITH_GRADS + 3", "COMBINE + WEIGHTED + 4", "PLAN")


class Case(NamedTuple):
    nodes: tuple[int, ...]
    program: tuple[str, ...] = EVERY_KIND
    one_slow_link: bool = False

    def source(self):
        node_of = [node for node, size in enumerate(self.nodes) for _ in range(size)]
        defines = {
            "RANKS": len(node_of),
            "NODES": len(self.nodes),
            "NODE_OF": ", ".join(map(str, node_of)),
            "PROGRAM": "; ".join(f"add({call})" for call in self.program),
            "ONE_SLOW_LINK": int(self.one_slow_link),
        }
        lines = [f"#define {name} {value}" for name, value in defines.items()]
        return "\n".join([*lines, f'#include "{MODEL}"', ""])


CASES = {
    "3": Case((3,)),
    "2+1": Case((2, 1)),
    "1+1+1": Case((1, 1, 1), one_slow_link=True),
    "2+2": Case((2, 2), ONE_LAYER, one_slow_link=True),
    "3+1": Case((3, 1), ONE_LAYER, one_slow_link=True),
}


@pytest.fixture
def search(tmp_path):
    """Builds and runs a verifier, and returns its report."""
    if shutil.which("spin") is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs spin")

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def search(case, *mutants, optimise=False, depth=10_000, megabytes=2048):
        (tmp_path / "case.pml").write_text(case.source())
        run("spin", *(f"-D{mutant}" for mutant in mutants), "-a", "case.pml")
        flags = [f"-O{optimise:d}", "-w", "-DSAFETY", "-DNOFAIR", f"-DMEMLIM={megabytes}"]
        run("gcc", *flags, "-o", "pan", "pan.c")
        return run("./pan", "-n", f"-m{depth}", "-w21")

    return search


def is_proof(report):
    """Spin also reports no errors when it has given up, so that alone is not enough."""
    wanted = ("Full statespace search", r"assertion violations\s+\+", r"invalid end states\s+\+")
    gave_up = re.search("Search not completed|depth too small|MEMLIM|out of memory", report)
    return all(re.search(line, report) for line in (*wanted, "errors: 0")) and not gave_up


@pytest.mark.slow
@pytest.mark.parametrize("nodes", CASES)
def test_the_protocol_has_no_race_or_deadlock(search, nodes):
    report = search(CASES[nodes], optimise=len(CASES[nodes].nodes) > 1)
    print(report)
    assert is_proof(report)


# Each runs on a case that passes above, so that the mutation is all that differs.
@pytest.mark.parametrize(
    ("mutant", "nodes"),
    [
        ("BARE_SIGNAL", "2+1"),
        ("ONE_SLOT_FEWER", "3"),
        ("ONE_SLOT_FEWER", "2+1"),
        ("ONE_TILE_WORD", "1+1+1"),
        ("NO_SIDE_PARITY", "3"),
        ("NO_SIDE_PARITY", "1+1+1"),
    ],
)
def test_a_weakened_protocol_is_caught(search, mutant, nodes):
    report = search(CASES[nodes], mutant)
    print(report)
    assert re.search(
        r"assertion violated (sees_its_stamp|source_is_intact|word_moves_forward)", report
    )


@pytest.mark.parametrize("limit", [{"depth": 50}, {"megabytes": 32}], ids=["depth", "memory"])
def test_a_search_that_is_cut_off_is_no_proof(search, limit):
    report = search(CASES["2+1"], **limit)
    assert "errors: 0" in report
    assert not is_proof(report)
