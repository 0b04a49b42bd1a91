"""The conformance suite again, as jobs of several processes, and on the GPU."""

import re

import pytest

from tests.commands import JAX_EP, needs_gpu, run


@pytest.mark.parametrize(
    ("name", "processes", "cpu_devices"),
    [
        ("host", 2, 2),
        ("xla", 2, 1),
        *(pytest.param("cuda", processes, 1, marks=needs_gpu) for processes in (1, 2, 3, 8)),
    ],
)
def test_conformance(name, processes, cpu_devices):
    platform = "gpu" if name == "cuda" else "cpu"
    output = run(
        *(*JAX_EP, "launch", "-n", processes, "--platform", platform, "-m", "pytest"),
        *("tests/conformance", "--backend", name, "-xq", "--tb=short", "-pno:cacheprovider"),
        JAX_NUM_CPU_DEVICES=str(cpu_devices),
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )
    print(output)
    passed = [int(count) for count in re.findall(r"(\d+) passed", output)]
    assert len(passed) == processes
    assert min(passed) > 75
