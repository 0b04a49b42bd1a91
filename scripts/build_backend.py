"""scikit-build-core, with one more build requirement where there is an nvcc: NVIDIA's NVSHMEM wheel
for that nvcc's CUDA version."""

import os
import re
import shutil
import subprocess
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

# The oldest that we support: NVSHMEM's host library may be newer than the device code, never older.
_NVSHMEM = "3.4.5"


def _nvshmem() -> list[str]:
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    switches = {os.environ.get(name) for name in ("JAX_EP_CUDA", "JAX_EP_NVSHMEM")}
    if nvcc is None or "OFF" in switches or "NVSHMEM_HOME" in os.environ:
        return []
    version = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (12|13)\.", version)
    return [f"nvidia-nvshmem-cu{release[1]}=={_NVSHMEM}"] if release else []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _nvshmem()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _nvshmem()
