"""The native modules."""

import importlib.util
import os
import sys

import jaxlib.version
import pytest

import jax_ep
from jax_ep._src import native
from tests.commands import run


@pytest.fixture
def reloading():
    native.load.cache_clear()
    yield
    native.load.cache_clear()


@pytest.mark.skipif(
    importlib.util.find_spec("_jax_ep_cuda") is None and os.environ.get("JAX_EP_CUDA") != "ON",
    reason="built without nvcc",
)
def test_the_cuda_module_imports_with_no_gpu_and_says_so_when_used():
    code = "import _jax_ep_cuda as m; print(len(m.handlers()), 'handlers'); m.describe(0)"
    output = run(sys.executable, "-c", code, status=1, CUDA_VISIBLE_DEVICES="")
    assert "11 handlers" in output
    assert "RuntimeError: selecting the GPU" in output


@pytest.mark.skipif(
    importlib.util.find_spec("_jax_ep_nvshmem") is None
    and os.environ.get("JAX_EP_NVSHMEM") != "ON",
    reason="built without NVSHMEM",
)
def test_the_nvshmem_module_imports_with_no_gpu():
    pytest.importorskip("cuda.pathfinder", reason="nvshmem4py is not installed")
    code = "from jax_ep._src import nvshmem; print(len(nvshmem._load()[1].handlers()), 'handlers')"
    output = run(sys.executable, "-c", code, JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    assert "11 handlers" in output


def test_a_build_without_cuda_says_how_to_get_it(monkeypatch, reloading):
    monkeypatch.setitem(sys.modules, "_jax_ep_cuda", None)
    with pytest.raises(jax_ep.Error, match=r"cuda module did not load.*with nvcc"):
        native.load("cuda")


def test_a_build_against_newer_headers_is_refused(monkeypatch, reloading):
    monkeypatch.setattr(jaxlib.version, "__version__", "0.9.0")
    with pytest.raises(jax_ep.Error, match=r"newer than the installed 0\.9\.0"):
        native.load("host")
