"""The settings that this machine's NICs call for, and those that the user has given to NCCL."""

import ctypes
import os
import pathlib
from typing import NamedTuple

from jax_ep._src.common.errors import StateError
from jax_ep._src.transport.nvshmem import variables

WITHIN_A_RACK = "If NVLink joins all the job's GPUs, set NVSHMEM_REMOTE_TRANSPORT=none instead"

# These pairs have the same syntax and meaning.
_NCCL_NAMES = {
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "NCCL_SOCKET_IFNAME",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY": "NCCL_SOCKET_FAMILY",
    "NVSHMEM_IB_GID_INDEX": "NCCL_IB_GID_INDEX",
    "NVSHMEM_IB_ADDR_FAMILY": "NCCL_IB_ADDR_FAMILY",
    "NVSHMEM_IB_ADDR_RANGE": "NCCL_IB_ADDR_RANGE",
    "NVSHMEM_IB_ROCE_VERSION_NUM": "NCCL_IB_ROCE_VERSION_NUM",
    "NVSHMEM_IB_TRAFFIC_CLASS": "NCCL_IB_TC",
    "NVSHMEM_IB_SL": "NCCL_IB_SL",
    "NVSHMEM_IB_PKEY_INDEX": "NCCL_IB_PKEY",
}

_EFA = {
    "NVSHMEM_REMOTE_TRANSPORT": "libfabric",
    "NVSHMEM_LIBFABRIC_PROVIDER": "efa",
    # IBGDA needs NVIDIA's own NICs.
    "NVSHMEM_IB_ENABLE_IBGDA": "0",
    # NVSHMEM's release notes ask for this, because libfabric may be loaded before NVSHMEM is.
    "FI_EFA_ENABLE_SHM_TRANSFER": "0",
}


class _Port(NamedTuple):
    nic: str
    number: str


def defaults(host_library: pathlib.Path, version: str, spans_machines: bool) -> dict[str, str]:
    nccl = variables.of_nccl()
    # To NCCL, -1 means that a setting is not given.
    found = {ours: nccl.get(theirs, "") for ours, theirs in _NCCL_NAMES.items()}
    found = {name: value for name, value in found.items() if value not in ("", "-1")}
    chosen = os.environ.get("NVSHMEM_REMOTE_TRANSPORT", "").lower()
    if not spans_machines or chosen == "none":
        return found
    drivers = variables.ROOT.glob("sys/class/infiniband/*/device/driver")
    if chosen in ("", "libfabric") and any(path.resolve().name == "efa" for path in drivers):
        _require_efa_software(host_library)
        return found | _EFA

    paths = sorted(variables.ROOT.glob("sys/class/infiniband/*/ports/*"))
    ports = [_Port(path.parent.parent.name, path.name) for path in paths]
    has_chosen_nics = os.environ.keys() & {"NVSHMEM_HCA_LIST", "NVSHMEM_HCA_PE_MAPPING"}
    if ports and nccl.get("NCCL_IB_HCA") and not has_chosen_nics:
        ports = _select(ports, nccl["NCCL_IB_HCA"])
        found["NVSHMEM_HCA_LIST"] = ",".join(f"{port.nic}:{port.number}" for port in ports)
    # This version's IBGDA skips a NIC whose name lacks "mlx5". Later ones skip only smi devices.
    names = [port.nic for port in ports if not port.nic.startswith("smi")]
    if version.startswith("3.4.") and not all("mlx5" in name for name in names):
        found["NVSHMEM_HCA_PREFIX"] = os.path.commonprefix(names)  # noqa: RUF071
    return found


def _select(ports: list[_Port], pattern: str) -> list[_Port]:
    """Applies NCCL_IB_HCA. Its names are prefixes unless it starts with "=", unlike NVSHMEM's."""
    excludes, text = pattern.startswith("^"), pattern.removeprefix("^")
    is_exact, entries = text.startswith("="), text.removeprefix("=").split(",")

    def matches(port: _Port, entry: str) -> bool:
        name, number, *_ = *entry.split(":"), ""
        has_name = port.nic == name if is_exact else port.nic.startswith(name)
        return bool(name) and has_name and number in ("", port.number)

    if selected := [p for p in ports if any(matches(p, entry) for entry in entries) != excludes]:
        return selected
    names = ", ".join(dict.fromkeys(port.nic for port in ports))
    raise StateError(
        f"NCCL_IB_HCA is {pattern!r}, which leaves none of the NICs {names}; correct it, or set "
        f"NVSHMEM_HCA_LIST. {WITHIN_A_RACK}"
    )


def _require_efa_software(host_library: pathlib.Path) -> None:
    """Loads NVSHMEM's own plug-in, since the version of libfabric that it needs is its own."""
    plugin = min(host_library.parent.glob("nvshmem_transport_libfabric.so*"), default=None)
    if plugin is None:
        raise StateError(
            f"the NICs are EFA, and the NVSHMEM in {host_library.parent} has no plug-in for "
            f"libfabric; install NVIDIA's wheel of it. {WITHIN_A_RACK}"
        )
    if error := _error_of_loading(str(plugin)):
        raise StateError(
            f"the NICs are EFA, and NVSHMEM's plug-in for them does not load ({error}); put the "
            f"libfabric of a recent EFA installer first on LD_LIBRARY_PATH. {WITHIN_A_RACK}"
        )
    # A plug-in with this setting can map the GPU's memory through DMA-BUF instead.
    if b"GDRCOPY_USE_INTERNAL_DMABUF" in plugin.read_bytes():
        return
    missing = ["libgdrapi.so.2"] * bool(_error_of_loading("libgdrapi.so.2"))
    missing += ["/dev/gdrdrv"] * (not (variables.ROOT / "dev/gdrdrv").exists())
    if missing:
        raise StateError(
            f"the NICs are EFA, for which this NVSHMEM needs GDRCopy, and this process lacks "
            f"{' and '.join(missing)}; install GDRCopy, or NVSHMEM 3.9.1. {WITHIN_A_RACK}"
        )


def _error_of_loading(library: str) -> str:
    try:
        ctypes.CDLL(library)
    except OSError as error:
        return str(error)
    return ""
