"""The GPUs and the RDMA NICs, as their drivers give them."""

import os
import pathlib
from collections.abc import Iterator

from jax_ep._src.common.errors import StateError
from jax_ep._src.tools.doctor.report import Report
from jax_ep._src.tools.driver import Driver

ROOT = pathlib.Path("/")


def check_gpus(report: Report) -> int:
    """Returns how many there are."""
    try:
        driver = Driver()
        gpus = driver.gpus()
    except OSError:
        report.fact("NVIDIA's driver", "not installed")
        return 0
    except StateError as error:
        report.problem("NVIDIA's driver", f"{error}; see whether nvidia-smi works")
        return 0
    report.fact("NVIDIA's driver", f"for CUDA {driver.cuda_version()}" if gpus else "finds no GPU")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        report.fact("CUDA_VISIBLE_DEVICES", repr(visible))
    for ordinal, gpu in enumerate(gpus):
        peers = f"maps GPU {', '.join(map(str, gpu.maps))}" if gpu.maps else "maps no other GPU"
        sizes = f"sm_{gpu.architecture}, {gpu.sms} SMs, {gpu.memory_bytes / 2**30:.0f} GiB"
        report.fact(f"GPU {ordinal}", f"{gpu.name}, {sizes}; {peers}")
    return len(gpus)


def _read(path: pathlib.Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # A port that is down may refuse to give its rate.
        return "unknown"


def nics() -> Iterator[tuple[str, str]]:
    """Yields names and values."""
    ports = sorted(ROOT.glob("sys/class/infiniband/*/ports/*"))
    for port in ports:
        link, state, rate = (_read(port / name) for name in ("link_layer", "state", "rate"))
        is_efa = (port.parent.parent / "device/driver").resolve().name == "efa"
        link = "EFA" if is_efa else "RoCE" if link == "Ethernet" else link
        state = state.rpartition(" ")[2].lower()  # From "4: ACTIVE".
        yield f"{port.parent.parent.name} port {port.name}", f"{link}, {state}, {rate}"
    if ports:
        has_peermem = (ROOT / "sys/module/nvidia_peermem").exists()
        yield "nvidia_peermem", "loaded" if has_peermem else "not loaded"
        has_override = "PeerMappingOverride=1" in _read(ROOT / "proc/driver/nvidia/params")
        yield "PeerMappingOverride", "set" if has_override else "not set"
    else:
        yield "RDMA NICs", "none"
