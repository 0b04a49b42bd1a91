"""The emulator of benchmarks/ builds from today's sources, and its results are right."""

import shutil

import pytest

from tests.support.commands import ROOT, needs_gpu, run

pytestmark = pytest.mark.slow

EMULATOR = ROOT / "benchmarks/emulator/run"
# These take one real rank, a real node and a whole real job, a large plan, and a combine that goes
# row by row.
CASES = [
    "ranks=256,tokens=600,hidden=256,sms=3",
    "ranks=64,tokens=100,hidden=130,sms=2,real=8,routing=hot",
    "ranks=12,node=3,experts=48,tokens=70,hidden=256,sms=2,real=12,routing=four-nodes",
    "ranks=64,tokens=2",
]


def arguments(*extras):
    return [",".join([case, "repeats=1", *extras]) for case in CASES]


def test_on_the_cpu(tmp_path):
    output = run(EMULATOR, "cpu", *arguments(), EMULATOR_BUILD=str(tmp_path))
    assert output.count("all results are right") == len(CASES)
    refusal = run(tmp_path / "emulator", "ranks=8", "tokens=many", status=1)
    assert "two or more whole nodes" in refusal and "tokens must be positive" in refusal


class TestOnTheGpu:
    pytestmark = needs_gpu

    @pytest.fixture(scope="class")
    def program(self, tmp_path_factory):
        if not shutil.which("nvcc"):
            pytest.skip("needs nvcc")
        folder = tmp_path_factory.mktemp("emulator")
        output = run(EMULATOR, *arguments(), EMULATOR_BUILD=str(folder))
        assert output.count("all results are right") == len(CASES)
        return folder / "emulator"

    @pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
    def test_the_kernels_across_nodes_pass_the_sanitizer(self, program, tool):
        """One real rank with no NIC needs no two kernels to run at once."""
        if not shutil.which("compute-sanitizer"):
            pytest.skip("needs compute-sanitizer")
        cases = [case for case in arguments("costs=none") if "real=" not in case]
        output = run("compute-sanitizer", f"--tool={tool}", "--error-exitcode=9", program, *cases)
        assert output.count("all results are right") == len(cases)
