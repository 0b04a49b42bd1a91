import importlib.util
import os
import pathlib

import jax
import pytest

from jax_ep._src.transport.nvshmem import library, session, variables
from tests.support.commands import run
from tests.support.job import from_all

# The text is what a version that reads config files has in its library.
HOST_LIBRARY = """
#include <cstdlib>
extern "C" {
int status = 0;
const char* file = "/etc/nvshmem.conf";
int nvshmemx_init_status() { return status; }
// As in 3.9.1, which registers such a handler once its processes have met.
void forget_at_exit() { atexit([] { status = 0; }); }
}
"""


@pytest.fixture(scope="session")
def fake_folder(tmp_path_factory):
    """All processes of a job share it."""
    folder = tmp_path_factory.mktemp("nvshmem")
    if jax.process_index() == 0:
        (folder / "host.cc").write_text(HOST_LIBRARY)
        run("g++", "-shared", "-fPIC", folder / "host.cc", "-o", folder / "libhost.so")
        for name in ("ibgda", "ibrc", "ibdevx", "libfabric"):
            (folder / f"nvshmem_transport_{name}.so.7").write_text("not a library")
    return pathlib.Path(from_all(str(folder))[0])


@pytest.fixture
def nvshmem(monkeypatch, tmp_path, fake_folder):
    """fake_nvshmem.py in place of the native module, on a machine whose files are in `tmp_path`."""
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("NVSHMEM_", "NCCL_"))}
    monkeypatch.setattr(os, "environ", clean | {"FAKE_FOLDER": str(fake_folder)})
    os.environ["HOME"] = str(tmp_path)
    path = pathlib.Path(__file__).with_name("fake_nvshmem.py")
    spec = importlib.util.spec_from_file_location("_jax_ep_nvshmem_3_9_1", path)
    fake = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fake)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(variables, "ROOT", tmp_path)
    monkeypatch.setattr(library, "load", lambda gpus=None: fake)
    monkeypatch.setattr(library, "host_library", lambda: fake_folder / "libhost.so")
    monkeypatch.setattr(session, "_session", None)
    monkeypatch.setattr(session, "_failure", None)
    yield fake
    for listener in fake.listeners:
        listener.close()
