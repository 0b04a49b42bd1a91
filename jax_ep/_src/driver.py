"""Asks NVIDIA's driver about the GPUs, past JAX and its memory pool."""

import ctypes
from typing import Any

from jax_ep._src.errors import StateError

LIBRARY = "libcuda.so.1"


class Driver:
    """Raises OSError on a machine that has none."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(LIBRARY)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(text))
            raise StateError(f"the driver's {name} gave {(text.value or b'').decode() or status}")

    def _number(self, name: str, *arguments: Any) -> int:
        result = ctypes.c_int()
        self._call(name, ctypes.byref(result), *arguments)
        return result.value

    def used_bytes(self, ordinal: int) -> int:
        """By all processes. It makes a context on that GPU, unless JAX has one there."""
        device, context = self._number("cuDeviceGet", ordinal), ctypes.c_void_p()
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxPushCurrent_v2", context)
        try:
            self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(context))
            self._call("cuDevicePrimaryCtxRelease_v2", device)
        return total.value - free.value
