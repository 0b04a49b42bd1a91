"""Loads NVSHMEM's host library, and the kernels that hold the device code of the same version.

Any other pair would start with no error, and then send puts down the wrong connections: versions
differ in where their queue pairs lie.
"""

import ctypes
import os
import pathlib
from types import ModuleType

import jax

from jax_ep._src.common import native
from jax_ep._src.common.errors import StateError

# FFI targets carry this name. The native modules add a version to it, as in nvshmem_3_4_5.
MODULE = "nvshmem"


def load(gpus: int | None = None) -> ModuleType:
    """Returns our module for the installed NVSHMEM. `gpus` overrides this process's GPU count."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    if {"--xla_gpu_experimental_enable_nvshmem" + end for end in ("", "=true", "=1")} & set(flags):
        raise StateError(
            "XLA_FLAGS gives NVSHMEM to XLA; remove xla_gpu_experimental_enable_nvshmem"
        )
    if (count := gpus or jax.local_device_count()) != 1:
        raise StateError(f"NVSHMEM needs one process for each GPU, and this one has {count} GPUs")
    built = native.versions(MODULE)
    if not built:
        raise StateError(
            "jax-ep has no kernels for NVSHMEM; install jax-ep[cuda12] or jax-ep[cuda13], or build "
            "it from source with nvcc and without JAX_EP_NVSHMEM=OFF"
        )
    cure = f"pip install nvidia-nvshmem-cu{native.load('cuda').CUDA_MAJOR}=={built[-1]}"
    path, version = _load_host_library(cure)
    if version not in built:
        raise StateError(
            f"NVSHMEM is {version} ({path}), but jax-ep's kernels were built for "
            f"{' and '.join(built)}, and run with no other version; {cure}, or build jax-ep from "
            f"source with NVSHMEM_VERSION={version}"
        )
    return native.load(f"{MODULE}_{version.replace('.', '_')}")


def version_of(module: ModuleType) -> str:
    return module.__name__.partition(f"{MODULE}_")[2].replace("_", ".")


def host_library() -> pathlib.Path:
    """The file that `load` has loaded. NVSHMEM's plug-ins lie beside it."""
    return pathlib.Path(_load_host_library("")[0])


def _load_host_library(cure: str) -> tuple[str, str]:
    """Returns the library's path and version. A copy that is loaded already takes precedence."""
    try:
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
    except ImportError as error:
        raise StateError(
            f"cuda-pathfinder, which finds NVSHMEM, is missing; {cure} cuda-pathfinder"
        ) from error
    try:
        path = str(load_nvidia_dynamic_lib("nvshmem_host").abs_path)
    except DynamicLibNotFoundError as error:
        raise StateError(f"NVSHMEM's library was not found; {cure}") from error
    numbers = [ctypes.c_int() for _ in range(3)]
    ctypes.CDLL(path).nvshmemx_vendor_get_version_info(*map(ctypes.byref, numbers))
    return path, ".".join(str(number.value) for number in numbers)
