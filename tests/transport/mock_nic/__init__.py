"""A mock NIC, which makes NVSHMEM's remote path run on one GPU.

There every rank can map every other, so NVSHMEM would turn each put into plain stores. With this
plug-in it uses its proxy thread, sources are read late, and messages are delayed and reordered.
"""

import os
import pathlib
import re
import shlex
import shutil
import sys

import pytest

from tests.support.commands import run

FOLDER = pathlib.Path(__file__).parent
# scripts/test puts conda-forge's libnvshmem-dev here. NVIDIA's wheels lack these headers.
_PACKAGE = os.environ.get("JAX_EP_TEST_NVSHMEM_DEV", f"{sys.prefix}/libnvshmem-dev")
_SOURCES = pathlib.Path(_PACKAGE, "share/src/transport-plugins")
HEADERS = _SOURCES / "include"
_NVCC = ["nvcc", "-std=c++17", "-O2", "-I."]


def _defined(name):
    text = (HEADERS / "non_abi/nvshmem_version.h").read_text()
    return re.search(rf"define NVSHMEM_{name}_VERSION (\d+)", text)[1]


def require_headers():
    """Returns their version of NVSHMEM, or skips."""
    if not (HEADERS.exists() and shutil.which("nvcc")):
        pytest.skip(f"the mock NIC needs nvcc, and conda-forge's libnvshmem-dev in {_PACKAGE}")
    return ".".join(_defined(f"VENDOR_{part}") for part in ("MAJOR", "MINOR", "PATCH"))


def build_plugin(folder, transport, source, architecture="native"):
    plugin = folder / f"nvshmem_transport_{transport}.so.{_defined('TRANSPORT_PLUGIN_MAJOR')}"
    library = ["-shared", "-cudart=none", "-Xcompiler=-fPIC", f"-Xlinker=-soname={plugin.name}"]
    includes = [f"-I{HEADERS}", f"-I{_SOURCES}/common"]
    run(*_NVCC, f"-arch={architecture}", *library, *includes, FOLDER / source, "-o", plugin)
    return plugin


def build(folder, architecture="native"):
    """Returns the variables under which a job of `jax-ep launch` uses it, in nodes of two ranks."""
    plugin = build_plugin(folder, "ibrc", "plugin.cc", architecture)
    run(*_NVCC, f"-arch={architecture}", FOLDER / "nic.cu", "-o", folder / "mock_nic")

    # Each made-up node asks the one MPS daemon a question at the same moment, and the daemon then
    # drops some of them. This wrapper makes them take turns.
    control = "nvidia-cuda-mps-control"
    real, lock = (shlex.quote(str(path)) for path in (shutil.which(control), folder / "lock"))
    (folder / control).write_text(f'#!/bin/sh\nexec flock --close {lock} {real} "$@"\n')
    (folder / control).chmod(0o755)
    return {
        "LD_PRELOAD": str(plugin),
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "NVSHMEM_REMOTE_TRANSPORT": "ibrc",
        "NVSHMEM_IB_ENABLE_IBGDA": "0",
        "MOCK_NODE_SIZE": "2",
        "MOCK_DELAY_US": "30",
    }
