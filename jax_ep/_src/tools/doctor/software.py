"""What is installed, and whether the native modules load."""

import importlib.metadata
import platform
import re

import jax
import jaxlib.version

from jax_ep._src import transport
from jax_ep._src.common import native
from jax_ep._src.common.errors import StateError
from jax_ep._src.tools.doctor.report import Report

_PACKAGES = re.compile(
    rf"jax-ep(-cuda\d+)?|jax-cuda\d+-plugin|nvidia-cuda-runtime(-cu\d+)?|{transport.PACKAGES}"
)


def versions() -> dict[str, str]:
    found: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        name = package.metadata.get_all("Name", [""])[0].lower().replace("_", "-")
        if _PACKAGES.fullmatch(name):
            found.setdefault(name, package.version)
    python = f"{platform.python_version()} on {platform.machine()}"
    first = {"Python": python, "jax": jax.__version__, "jaxlib": jaxlib.version.__version__}
    return first | dict(sorted(found.items()))


def check_module(report: Report, name: str, is_needed: bool) -> bool:
    """Whether it loads. One that is not needed may be missing, but not broken."""
    try:
        module = native.load(name)
    except StateError as error:
        cause = error.__cause__
        is_missing = isinstance(cause, ModuleNotFoundError) and cause.name == f"_jax_ep_{name}"
        if is_missing and not is_needed:
            report.fact(f"{name} module", "not installed; it is needed only on NVIDIA GPUs")
        else:
            report.problem(f"{name} module", str(error))
        return False
    report.fact(f"{name} module", f"{module.__file__}, built for jaxlib {module.JAXLIB_HEADERS}")
    return True


def check_transport(report: Report, ordinal: int | None, is_needed: bool) -> None:
    """`ordinal` names a GPU to start the transport on, if there is one."""
    try:
        report.facts(transport.diagnose(ordinal))
    except (OSError, RuntimeError) as error:
        if is_needed:
            report.problem("transport", f"a job cannot cross nodes: {error}")
        else:
            report.fact("transport", f"none, so a job on GPUs must keep to a node: {error}")
