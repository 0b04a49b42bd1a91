"""The real driver's locks. test_sanitizers.py runs the same logic against a model of them."""

import shutil

import pytest

from tests.support.commands import needs_gpu, run


def build(folder, architecture):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    sources = ["tests/native/driver_lock/main.cu", "csrc/runtime/rendezvous.cc"]
    run("nvcc", "-std=c++17", f"-arch={architecture}", "-I.", *sources, "-o", folder / "main")
    return folder / "main"


@pytest.mark.slow
def test_the_program_builds_without_a_gpu(tmp_path):
    assert build(tmp_path, "sm_80").is_file()


class TestOnTheGpu:
    pytestmark = needs_gpu

    def test_no_call_of_the_driver_deadlocks_ranks_that_launch_together(self, tmp_path):
        """What happens without the rendezvous depends on the driver, so that is only printed."""
        output = run(build(tmp_path, "native"))
        print(output)
        assert output.count("with the rendezvous: met") == 4
