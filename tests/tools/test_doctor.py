"""jax-ep doctor, on this machine and on made-up ones."""

import ctypes
import importlib
import os
import re
import shutil
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import jax_ep
from jax_ep._src.common import native
from jax_ep._src.common.errors import StateError
from jax_ep._src.runtime import topology
from jax_ep._src.tools import cli, driver
from jax_ep._src.tools.doctor import hardware
from jax_ep._src.tools.launch import gpus
from jax_ep._src.transport.nvshmem import library as nvshmem_library
from tests.support import commands
from tests.support.commands import JAX_EP, needs_gpu

# Three GPUs, of which the first two map each other.
DRIVER = """
#include <cstdio>
#include <cstdlib>
extern "C" {
int depth = 0;
int cuInit(unsigned) { return atoi(getenv("FAKE_STATUS")); }
int cuGetErrorName(int, const char** name) { *name = "CUDA_ERROR_MADE_UP"; return 0; }
int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
int cuDeviceGetCount(int* count) { *count = 3; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = 10 + ordinal; return 0; }
int cuDeviceGetName(char* name, int size, int d) { snprintf(name, size, "Card %d", d); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { *bytes = 80ul << 30; return 0; }
int cuDeviceGetAttribute(int* n, int key, int) { *n = key == 16 ? 132 : 9 * (key == 75); return 0; }
int cuDeviceCanAccessPeer(int* can, int a, int b) { *can = a + b == 21; return 0; }
int cuDevicePrimaryCtxRetain(int** context, int) { *context = &depth; return !++depth; }
int cuDevicePrimaryCtxRelease_v2(int) { --depth; return 0; }
int cuCtxPushCurrent_v2(int* context) { ++depth; return context != &depth; }
int cuCtxPopCurrent_v2(int**) { --depth; return 0; }
int cuMemGetInfo_v2(size_t* free, size_t* all) { *free = 5; *all = 80ul << 30; return depth != 2; }
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    path = tmp_path_factory.mktemp("driver") / "libcuda.so"
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(path)


@pytest.fixture
def doctor(monkeypatch, tmp_path, capsys):
    """Runs it here, on a machine with no driver and no NIC. Returns both streams' text."""

    def main(*words, status=0):
        native.load.cache_clear()
        found = cli.main(["doctor", *map(str, words)])
        printed = capsys.readouterr()
        assert found == status, printed
        assert ("Nothing is broken" in printed.out) == (status == 0)
        return re.sub(" +", " ", printed.out), printed.err

    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "libcuda.so.1"))
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    yield main
    native.load.cache_clear()


@pytest.fixture
def with_gpus(doctor, library, monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", library)
    monkeypatch.setenv("FAKE_STATUS", "0")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)


def import_as(monkeypatch, **modules):
    """Each of those is a module to give, or an error to raise."""

    def import_module(name, package=None, right=importlib.import_module):
        found = modules.get(name) or right(name, package)
        if isinstance(found, Exception):
            raise found
        return found

    monkeypatch.setattr(native, "_plugin", lambda: None)
    monkeypatch.setattr(importlib, "import_module", import_module)


def missing(name):
    return ModuleNotFoundError(f"No module named {name!r}", name=name)


def buffer_bytes(output):
    return int(re.search(r"buffer ([\d,]+) bytes", re.sub(" +", " ", output))[1].replace(",", ""))


def test_a_machine_with_no_gpu_is_healthy():
    output = commands.run(*JAX_EP, "doctor", CUDA_VISIBLE_DEVICES="")
    assert re.search(rf"jax +{re.escape(jax.__version__)}\n.*backend +host, because", output, re.S)
    assert "Nothing is broken" in output


def test_jax_starts_without_preallocating(doctor, monkeypatch):
    def local_devices(right=jax.local_devices):
        seen.append(os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
        return right()

    seen = []
    monkeypatch.setattr(jax, "local_devices", local_devices)
    doctor()
    assert seen[0] == "false"


@pytest.mark.parametrize("per_node", [6, 4, 1])
def test_the_buffer_is_the_one_that_init_takes(doctor, per_node):
    sizes = ["--max-tokens", 300, "--hidden", 520, "--top-k", 3]
    output, _ = doctor("-n", 6, "--ranks-per-node", per_node, *sizes)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:6]), ("x",))
    jax_ep.init(mesh, "x", max_tokens=300, hidden=520, top_k=3, ranks_per_node=per_node)
    assert buffer_bytes(output) == jax_ep.info().buffer_bytes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", 1025], "the limit is 1024"),
        (["--top-k", 257], "top_k is 257"),
        (["-n", 1024, "--max-tokens", 2**20], "lower max_tokens"),
        (["--experts", 7], "--experts is 7"),
        (["--experts", 8193], "--experts is 8193"),
    ],
)
def test_sizes_that_init_would_refuse_are_refused(doctor, words, message):
    assert message in doctor(*words, status=2)[1]


def test_a_job_across_nodes_is_counted_for_an_h100(doctor):
    output, _ = doctor("-n", 64, "--ranks-per-node", 8, "--max-tokens", 128)
    assert "H100 80GB HBM3 on 32 SMs, uniform routing over 256 experts" in output
    assert "dispatch combine FP8 dispatch FP8 combine\n messages a rank 28 28 28 28\n" in output
    # A token goes to 4.6 of the 7 other nodes, and has 14,336 bytes.
    assert "us at 45 GB/s 189 188 98 97\n" in output
    assert "messages a rank" not in doctor("-n", 64)[0]


def test_so_is_a_job_of_unequal_nodes_and_experts(doctor):
    words = ["-n", 12, "--ranks-per-node", 8, "--experts", 20, "--max-tokens", 1]
    assert re.search(r"over 20 experts.*messages a rank( 2){4}\n", doctor(*words)[0], re.S)


def test_it_lists_the_gpus_and_which_map_each_other(doctor, with_gpus, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    output, _ = doctor()
    assert "driver for CUDA 12.8" in output
    assert "GPU 0 Card 10, sm_90, 132 SMs, 80 GiB; maps GPU 1\n" in output
    assert "GPU 2 Card 12, sm_90, 132 SMs, 80 GiB; maps no other GPU\n" in output
    assert "JAX_PLATFORMS 'cpu', so the GPUs go unused" in output


def test_the_driver_gives_the_memory_in_use_and_keeps_no_context(with_gpus, library):
    assert driver.Driver().used_bytes(1) == (80 << 30) - 5
    assert ctypes.c_int.in_dll(ctypes.CDLL(library), "depth").value == 0


@pytest.mark.parametrize(("has_plugin", "cause"), [(False, "no CUDA plugin"), (True, "not start")])
def test_gpus_that_jax_does_not_see_are_a_fault(doctor, with_gpus, monkeypatch, has_plugin, cause):
    monkeypatch.setattr(gpus, "jax_has_cuda", lambda: has_plugin)
    assert cause in doctor(status=1)[1]


def test_a_driver_may_find_no_gpu_but_may_not_fail(doctor, with_gpus, monkeypatch):
    monkeypatch.setenv("FAKE_STATUS", "100")
    assert "driver finds no GPU" in doctor()[0]
    monkeypatch.setenv("FAKE_STATUS", "803")
    assert "cuInit gave CUDA_ERROR_MADE_UP" in doctor(status=1)[1]


def test_it_lists_the_nics(doctor, tmp_path, monkeypatch):
    assert "RDMA NICs none" in doctor()[0]
    files = {
        "sys/class/infiniband/mlx5_0/ports/1/link_layer": "InfiniBand",
        "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE",
        "sys/class/infiniband/mlx5_0/ports/1/rate": "400 Gb/sec (4X NDR)",
        "sys/class/infiniband/mlx5_1/ports/2/link_layer": "Ethernet",
        "sys/class/infiniband/mlx5_1/ports/2/state": "1: DOWN",
        "proc/driver/nvidia/params": 'RegistryDwords: "PeerMappingOverride=1;"',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setenv("NVSHMEM_IB_SL", "1")
    output, _ = doctor()
    assert "mlx5_0 port 1 InfiniBand, active, 400 Gb/sec (4X NDR)\n" in output
    assert "mlx5_1 port 2 RoCE, down, unknown\n" in output
    assert "nvidia_peermem not loaded\n PeerMappingOverride set\n" in output
    assert "NVSHMEM_IB_SL 1\n" in output


@pytest.mark.parametrize(
    ("name", "module", "cause"),
    [
        ("host", missing("_jax_ep_host"), "host module did not load"),
        ("cuda", ImportError("undefined symbol: cudaNew"), "undefined symbol: cudaNew"),
        ("cuda", types.SimpleNamespace(JAXLIB_HEADERS="99.0.0"), "built against jaxlib 99.0.0"),
    ],
)
def test_a_broken_module_is_a_fault_even_with_no_gpu(doctor, monkeypatch, name, module, cause):
    import_as(monkeypatch, **{f"_jax_ep_{name}": module})
    assert cause in doctor(status=1)[1]


def test_only_a_gpu_needs_the_cuda_module(doctor, monkeypatch):
    import_as(monkeypatch, _jax_ep_cuda=missing("_jax_ep_cuda"))
    assert "cuda module not installed" in doctor()[0]
    monkeypatch.setattr(topology, "native_backend", lambda device: "cuda")
    output, errors = doctor(status=1)
    assert re.search("falls back to its slower xla backend: .*cuda module did not load", errors)
    assert "buffer none" in output


def test_only_a_job_across_nodes_needs_nvshmem(doctor, monkeypatch):
    def load(gpus):
        raise StateError("its library is missing")

    # The host's module stands in for the GPU's.
    import_as(monkeypatch, _jax_ep_cuda=native.load("host"))
    monkeypatch.setattr(native, "register_handlers", lambda *_: None)
    monkeypatch.setattr(topology, "native_backend", lambda device: "cuda")
    monkeypatch.setattr(nvshmem_library, "load", load)
    output, _ = doctor("-n", 16)
    assert re.search("must keep to a node: its library.*backend cuda.*SMs a kernel", output, re.S)
    _, errors = doctor("-n", 16, "--ranks-per-node", 8, status=1)
    assert errors == "jax-ep: a job cannot cross nodes: its library is missing\n"


@pytest.mark.parametrize("platform", [pytest.param("gpu", marks=needs_gpu)])
def test_on_a_gpu_it_takes_cuda_and_little_memory(platform):
    script = """
import jax, numpy, jax_ep
from jax_ep._src.tools import cli
assert cli.main(["doctor", "-n", "1"]) == 0
print("pool", jax.devices()[0].memory_stats().get("pool_bytes", 0))
mesh = jax.sharding.Mesh(numpy.array(jax.devices()[:1]), ("x",))
jax_ep.init(mesh, "x", max_tokens=4096, hidden=7168, top_k=8)
print("init took", jax_ep.info().buffer_bytes)
"""
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "NCCL_SOCKET_IFNAME": "lo"}
    output = commands.run(sys.executable, "-c", script, **variables)
    assert re.search(r"meets its peers at +127\.0\.0\.1\n", output)
    assert re.search(r"GPU 0 .*sm_\d+.*backend +cuda, because", output, re.S)
    assert re.search(
        r"(?s)NVSHMEM +3\.\d+\.\d+;.* transport +(ibgda|ibrc|libfabric|none: )", output
    )
    assert int(re.search(r"pool (\d+)", output)[1]) < 1 << 28
    assert f"init took {buffer_bytes(output)}\n" in output
