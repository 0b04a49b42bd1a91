"""Loads the native modules: `host`, `cuda`, and `nvshmem`, which is `cuda` with a network."""

import functools
import importlib
import re
from types import ModuleType

import jax
import jaxlib.version

from jax_ep._src.errors import StateError

TARGET_PREFIX = "jax_ep_"

_CURES = {
    "host": "run `pip install .`",
    "cuda": "run `pip install .` with nvcc on the PATH",
    "nvshmem": "run `pip install .` with nvcc on the PATH, and without JAX_EP_NVSHMEM=OFF",
}


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


@functools.cache
def load(name: str) -> ModuleType:
    try:
        module = importlib.import_module(f"_jax_ep_{name}")
    except ImportError as error:
        raise StateError(
            f"jax-ep's {name} module did not load ({error}); {_CURES[name]}"
        ) from error
    if _release(module.JAXLIB_HEADERS) > _release(jaxlib.version.__version__):
        raise StateError(
            f"jax-ep was built against jaxlib {module.JAXLIB_HEADERS}, which is newer than the "
            f"installed {jaxlib.version.__version__}; install jax-ep again"
        )
    return module


def limits() -> ModuleType:
    """Holds the MAX_* constants, which every backend keeps to. `host` is always built."""
    return load("host")


@functools.cache
def register_handlers(name: str) -> None:
    for operation, handler in load(name).handlers().items():
        platform = "cpu" if name == "host" else "CUDA"
        jax.ffi.register_ffi_target(target(name, operation), handler, platform=platform)


def target(name: str, operation: str) -> str:
    return f"{TARGET_PREFIX}{name}_{operation}"
