"""The conformance suite again, as jobs of several processes, and on the GPU.

`scripts/test -m gpu` runs the few short jobs that together launch every kernel in one node, across
nodes and through the mock NIC. The whole matrix is marked slow.
"""

import os
import re
import sys

import pytest

from tests.support.commands import JAX_EP, needs_gpu, run
from tests.transport import mock_nic
from tests.transport.test_gpu import outcomes

slow = pytest.mark.slow


def expected_skips(backends, processes, devices, has_mock_nic=False):
    """Patterns for the reasons of the skips that such a job must have. Any other skip fails it."""
    names = {name.partition("/")[0] for name in backends}
    has_nodes = ["/" in name for name in backends]
    conditions = {
        rf"needs \d+ devices, and this job has {devices}$": devices < 8,
        "this process has no device in the test's mesh": processes > 1,
        "needs a peer": devices == 1 or "xla" in names,
        "needs an even number of devices": devices % 2,
        "needs several processes": processes == 1,
        "needs three processes of one rank each": processes < 3 or devices > processes,
        "needs two groups of two ranks or more": devices < 4 or devices % 2,
        "runs where a native backend is given ranks a node": not all(has_nodes) or devices == 1,
        "break links between nodes|needs kernels that count": any(has_nodes) or "xla" in names,
        "reads the profile of one rank's GPU": devices > 1,
        "a GPU signals on all channels|a callback must not wait for its GPU": "cuda" in names,
        "this backend has no buffers|this backend makes no FFI calls": "xla" in names,
        "needs the mock NIC": not has_mock_nic,
    }
    return [pattern for pattern, is_expected in conditions.items() if is_expected]


def run_job(backends, processes, files="", cpu_devices=1, options=(), **variables):
    """`files` names some of the suite's, or is empty for all."""
    backends = backends.split()
    platform = "gpu" if backends[0].startswith("cuda") else "cpu"
    devices, has_mock_nic = processes * cpu_devices, "MOCK_NODE_SIZE" in variables
    skips = expected_skips(backends, processes, devices, has_mock_nic)
    paths = [f"tests/conformance/test_{file}.py" for file in files.split()]
    output = run(
        *(*JAX_EP, "launch", "-n", processes, "--platform", platform, "-m", "pytest"),
        *(paths or ["tests/conformance"]),
        *(f"--backend={name}" for name in backends),
        *(f"--allow-skip={pattern}" for pattern in skips),
        *("--slow", "-xq", "--tb=short", "-pno:cacheprovider", *options),
        JAX_NUM_CPU_DEVICES=str(cpu_devices),
        # NVSHMEM reads this once, and the suite asks for four.
        NVSHMEM_IBGDA_NUM_RC_PER_PE="4",
        # Tuning hundreds of small programs takes long.
        XLA_FLAGS=os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        **variables,
    )
    print(output)
    passed = [int(count) for count in re.findall(r"(\d+) passed", output)]
    assert len(passed) == processes
    return min(passed)


@slow
@pytest.mark.parametrize(
    ("name", "processes", "cpu_devices", "files", "least"),
    [
        pytest.param(*job, id=f"{job[0]}-{job[1]}x{job[2]}")
        for job in [
            ("host", 2, 1, "check diagnosis exclusion failures growth links meshes moe", 25),
            # These are nodes of three ranks and of one, in processes that do not match them.
            (
                "host/3",
                2,
                2,
                "addend batched check derivatives diagnosis every_kernel exclusion failures fp8 "
                "fp8_gradients growth memory meshes nodes pytrees small_calls values",
                90,
            ),
            ("host/8", 1, 32, "diagnosis exclusion moe nodes small_calls", 25),
            ("xla", 2, 1, "check failures meshes moe", 8),
        ]
    ],
)
def test_on_cpus(name, processes, cpu_devices, files, least):
    """These jobs leave out what the plain run of the suite covers."""
    assert run_job(name, processes, files, cpu_devices) >= least


def test_an_unexpected_skip_fails_a_job():
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "--backend=host"]
    command += ["tests/conformance/test_mock_nic.py", "--allow-skip=needs a peer"]
    assert "unexpected skip: Skipped: needs the mock NIC" in run(*command, status=1)


@pytest.fixture(scope="module")
def through_mock_nic(tmp_path_factory):
    version = mock_nic.require_headers()
    program = "from jax_ep._src import transport; print(transport.load(gpus=1).__name__)"
    if not run(sys.executable, "-c", program).strip().endswith(version.replace(".", "_")):
        pytest.skip(f"the mock NIC needs a build with NVSHMEM_VERSION={version}")
    return mock_nic.build(tmp_path_factory.mktemp("mock-nic"))


class TestOnTheGpu:
    pytestmark = needs_gpu

    def test_a_rank_that_is_alone(self):
        assert run_job("cuda", 1, "every_kernel small_calls") >= 3

    def test_in_one_node(self):
        assert run_job("cuda", 4) >= 100

    def test_across_nodes(self):
        assert run_job("cuda/2", 4, "check every_kernel exclusion fp8_gradients growth nodes") >= 20

    def test_through_the_mock_nic(self, through_mock_nic):
        assert run_job("cuda/2", 4, "every_kernel mock_nic", **through_mock_nic) == 6

    def test_a_nic_that_refuses_the_heap_is_named(self, through_mock_nic, tmp_path):
        variables = through_mock_nic | {"MOCK_NODE_SIZE": "1", "MOCK_REFUSES_MEMORY": "1"}
        [error] = outcomes(tmp_path, "small()", **variables)
        assert re.search(r"on process 1 .*while registering its heap.*nvidia_peermem", error)

    @pytest.mark.parametrize("flaw", ["MOCK_IBGDA_ABSENT", "MOCK_IBGDA_UNCONNECTED"])
    def test_all_take_the_proxy_if_ibgda_fails_on_one(self, through_mock_nic, tmp_path, flaw):
        plugin = mock_nic.build_plugin(tmp_path, "ibgda", "ibgda.cc")
        variables = through_mock_nic | {"MOCK_NODE_SIZE": "1", "NVSHMEM_IB_ENABLE_IBGDA": "1"}
        variables["LD_PRELOAD"] += f":{plugin}"
        warning, outcome = outcomes(tmp_path, "small()", **variables, **{flaw: "1"})
        assert "IBGDA cannot be used: on process 1 " in warning and outcome.endswith("over ibrc")

    @slow
    def test_the_counts_at_8_ranks_through_the_mock_nic(self, through_mock_nic):
        assert run_job("cuda/2", 8, "mock_nic", options=["-k", "counted"], **through_mock_nic) == 2

    @slow
    @pytest.mark.parametrize(
        ("name", "processes"),
        [*(("cuda", n) for n in (1, 2, 3, 8)), *((f"cuda/{size}", 8) for size in (4, 2, 1))],
    )
    def test_the_whole_suite(self, name, processes):
        assert run_job(name, processes) >= 100

    @slow
    def test_the_whole_suite_through_the_mock_nic(self, through_mock_nic):
        # The tests that are left out draw other borders than the mock's.
        options = ["-k", "not (interleave or straddle or cannot_map)"]
        assert run_job("cuda/2", 8, options=options, **through_mock_nic) >= 100
