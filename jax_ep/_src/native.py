"""Loads the native modules, one for each FFI backend."""

import functools
import importlib
import re
from types import ModuleType

import jax
import jaxlib.version

from jax_ep._src.errors import StateError

_XLA_PLATFORMS = {"cuda": "CUDA", "host": "cpu"}


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


@functools.cache
def load(backend: str) -> ModuleType:
    """The native module of `backend`."""
    try:
        module = importlib.import_module(f"_jax_ep_{backend}")
    except ImportError as error:
        where = " with nvcc on the PATH" if backend == "cuda" else ""
        raise StateError(
            f"this installation has no {backend} backend ({error}); run `pip install .`{where}"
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
def register_handlers(backend: str) -> None:
    for name, handler in load(backend).handlers().items():
        jax.ffi.register_ffi_target(name, handler, platform=_XLA_PLATFORMS[backend])
