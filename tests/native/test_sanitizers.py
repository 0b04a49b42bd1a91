"""csrc/ under sanitizers, through the driver in tests/native. Each must also find a planted flaw.

On the GPU the driver stays in one node, since it does not start NVSHMEM; test_emulator.py has the
kernels that cross nodes. The driver takes a minute to compile there, unless JAX_EP_TEST_DRIVER
names one that is built.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import ROOT, needs_gpu, run

pytestmark = pytest.mark.slow

PASSED = "All results are right."
# The deadline is for a busy machine: no call that should succeed comes near it.
PATIENT = ["timeout=30", "limit=200"]
HOST_JOBS = {
    "alone": ["ranks=1"],
    "one-node": ["ranks=3"],
    "three-nodes": ["ranks=5", "ranks-per-node=2"],
}
# Processes run side by side even if a tool takes one process's kernels in turn. initcheck does not
# follow memory from one process to another.
GPU_JOBS = {
    "memcheck": ["ranks=2", "forks=1"],
    "racecheck": ["ranks=2", "forks=1"],
    "synccheck": ["ranks=2", "forks=1"],
    "initcheck": ["ranks=2"],
}


def sources(backend):
    transport = "simulated" if backend == "host" else "none"
    folders = [f"csrc/{name}" for name in ("common", "runtime", backend, f"transport/{transport}")]
    folders += ["tests/native", f"tests/native/{backend}"]
    found = [path for folder in folders for path in sorted((ROOT / folder).glob("*.c[cu]"))]
    # It is for XLA's streams.
    return [path for path in found if path.name != "side_stream.cc"]


def side_by_side(function, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


@pytest.fixture(scope="module")
def host_drivers(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    folder = tmp_path_factory.mktemp("drivers")
    # As one unit they compile in a third of the time. Two of them define a RowOps.
    apart, whole = ROOT / "csrc/host/combine.cc", folder / "whole.cc"
    whole.write_text("".join(f'#include "{path}"\n' for path in sources("host") if path != apart))
    sanitizers = {"asan": "address,undefined", "tsan": "thread"}

    def build(name):
        flags = ["-std=c++17", "-g1", "-pthread", "-I.", "-fno-sanitize-recover=all"]
        run("g++", *flags, f"-fsanitize={sanitizers[name]}", whole, apart, "-o", folder / name)

    side_by_side(build, sanitizers)
    return folder


@pytest.mark.parametrize("job", HOST_JOBS)
def test_the_host_code_is_clean_under_asan_and_ubsan(host_drivers, job):
    assert PASSED in run(host_drivers / "asan", *HOST_JOBS[job], *PATIENT)


@pytest.mark.parametrize("job", ["one-node", "three-nodes"])
def test_the_host_code_is_clean_under_tsan(host_drivers, job):
    assert PASSED in run(host_drivers / "tsan", *HOST_JOBS[job], *PATIENT)


@pytest.mark.parametrize(
    ("flaw", "report"),
    [
        ("short-array", "AddressSanitizer: heap-buffer-overflow"),
        ("odd-address", "runtime error: load of misaligned address"),
        ("unset-array", "of a leaf's rows, and found"),
    ],
)
def test_asan_ubsan_and_the_driver_each_find_a_flaw(host_drivers, flaw, report):
    assert report in run(host_drivers / "asan", "ranks=1", f"flaw={flaw}", "plans", status=1)


def test_ranks_that_do_not_launch_together_deadlock_on_a_model_of_the_drivers_lock(host_drivers):
    command = [host_drivers / "asan", "ranks=3", *PATIENT, "driver-lock"]
    assert PASSED in run(*command)
    assert "found a deadlock" in run(*command, "flaw=no-rendezvous", status=1)


def test_tsan_finds_a_signal_that_does_not_wait_for_its_data(host_drivers):
    command = [host_drivers / "tsan", *HOST_JOBS["three-nodes"], *PATIENT]
    flawed = {"_JAX_EP_TEST_NETWORK": "7 bare-signals", "TSAN_OPTIONS": "halt_on_error=1"}
    output = run(*command, status=66, **flawed)
    assert "ThreadSanitizer: data race" in output
    assert "csrc/transport/simulated/network.cc" in output


@pytest.fixture(scope="module")
def gpu_driver(tmp_path_factory):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    if built := os.environ.get("JAX_EP_TEST_DRIVER"):
        return built
    folder = tmp_path_factory.mktemp("driver")
    nvcc = ["nvcc", "-std=c++17", "-lineinfo", "-arch=native", "-I."]
    objects = {path: folder / f"{i}.o" for i, path in enumerate(sources("cuda"))}
    side_by_side(lambda path: run(*nvcc, "-c", path, "-o", objects[path]), objects)
    run(*nvcc, *objects.values(), "-o", folder / "driver")
    return folder / "driver"


def sanitize(driver, tool, *words, status=0):
    options = ["--tool", tool, "--target-processes=all", f"--error-exitcode={status or 1}"]
    return run("compute-sanitizer", *options, driver, *words, status=status)


class TestOnTheGpu:
    pytestmark = needs_gpu

    def test_the_kernels_are_clean_under_compute_sanitizer(self, gpu_driver):
        def check(tool):
            for job in (["ranks=1"], GPU_JOBS[tool]):
                assert PASSED in sanitize(gpu_driver, tool, *job)

        side_by_side(check, GPU_JOBS)

    @pytest.mark.parametrize(
        ("tool", "flaw", "report"),
        [
            ("memcheck", "short-array", "Invalid __global__ write"),
            ("initcheck", "unset-array", "Uninitialized __global__ memory read"),
        ],
    )
    def test_it_finds_a_flaw_of_the_last_rank(self, gpu_driver, tool, flaw, report):
        words = [*GPU_JOBS[tool], f"flaw={flaw}", "timeout=2", "plans"]
        assert report in sanitize(gpu_driver, tool, *words, status=1)
