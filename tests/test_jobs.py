"""The conformance suite again, as jobs of several processes, and on the GPU."""

import re

import pytest

from tests.commands import JAX_EP, needs_gpu, run

# CI has twenty minutes. These jobs leave out what the other runs cover.
ONLY_PROCESSES = "test_failures.py or test_meshes.py or test_values.py"
SELECTIONS = {
    "host": f"{ONLY_PROCESSES} or test_diagnosis.py or test_exclusion.py",
    "xla": ONLY_PROCESSES,
    "host/8": "not (test_derivatives.py or test_overlap.py or test_transforms.py)",
}


@pytest.mark.parametrize(
    ("name", "processes", "cpu_devices"),
    [
        ("host", 2, 1),
        # Nodes of three ranks and of one, in processes that do not match them.
        ("host/3", 2, 2),
        ("host/8", 1, 32),
        ("xla", 2, 1),
        *(pytest.param("cuda", processes, 1, marks=needs_gpu) for processes in (1, 2, 3, 8)),
        *(pytest.param(f"cuda/{size}", 8, 1, marks=needs_gpu) for size in (4, 2, 1)),
    ],
)
def test_conformance(name, processes, cpu_devices):
    platform = "gpu" if name.startswith("cuda") else "cpu"
    output = run(
        *(*JAX_EP, "launch", "-n", processes, "--platform", platform, "-m", "pytest"),
        *("-k", SELECTIONS.get(name, "")),
        *("tests/conformance", "--backend", name, "-xq", "--tb=short", "-pno:cacheprovider"),
        JAX_NUM_CPU_DEVICES=str(cpu_devices),
        # NVSHMEM reads this once, and the suite asks for four.
        NVSHMEM_IBGDA_NUM_RC_PER_PE="4",
        XLA_FLAGS="--xla_gpu_autotune_level=0",  # Tuning hundreds of small programs takes long.
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )
    print(output)
    passed = [int(count) for count in re.findall(r"(\d+) passed", output)]
    assert len(passed) == processes
    assert min(passed) > (30 if name in ("host", "xla") else 100)
