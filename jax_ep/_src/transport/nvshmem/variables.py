"""Reads settings as NVSHMEM and NCCL do: from the environment, and from their config files."""

import os
import pathlib
import re

from jax_ep._src.common.errors import StateError

# Where /etc, /sys and /dev are. Tests move it.
ROOT = pathlib.Path("/")


def flag(name: str) -> bool:
    return os.environ.get(name, "0")[:1] not in ("0", "n", "N", "f", "F")


def size(name: str, default: int) -> int:
    """Reads a number, which may have a suffix as in 512M or 1.5g."""
    text = os.environ.get(name, str(default))
    shift = 10 * ("kmgt".find(text[-1:].lower()) + 1)
    try:
        return int(float(text[:-1] if shift else text) * 2**shift)
    except (ValueError, OverflowError):
        raise StateError(f"{name} is {text!r}; set it to a number, such as 16 or 2G") from None


def of_nvshmem_files() -> dict[str, str]:
    """In the versions that read these files, they override the environment."""
    own, named = os.path.expanduser("~/.nvshmem.conf"), os.environ.get("NVSHMEM_CONF_FILE", "")
    return _read("NVSHMEM_", ROOT / "etc/nvshmem.conf", own, named)


def of_nccl() -> dict[str, str]:
    """NCCL's environment overrides its files."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    return _read("NCCL_", ROOT / "etc/nccl.conf", own) | dict(os.environ)


def _read(prefix: str, *paths: str | pathlib.Path) -> dict[str, str]:
    """Reads lines of NAME=VALUE. Later files override earlier ones."""
    found: dict[str, str] = {}
    for path in (path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)):
        for line in pathlib.Path(path).read_text(errors="replace").splitlines():
            if setting := re.fullmatch(rf"\s*({prefix}\w+)\s*=\s*(.*?)(\s+#.*|\s*)", line):
                found[setting[1]] = setting[2]
    return found
