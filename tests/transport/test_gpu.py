"""The real NVSHMEM's heap and transport. It starts once a process, so each case is a job."""

import re

import pytest

from jax_ep._src.transport.nvshmem import library
from tests.support.commands import JAX_EP, needs_gpu, run

pytestmark = needs_gpu

PROGRAM = """
import ctypes, sys, warnings, jax, numpy, jax_ep
from jax_ep._src import transport
from jax_ep._src.tools.bench.peers import from_all
from jax_ep._src.tools.driver import Driver
from jax_ep._src.transport.nvshmem import session

mesh = jax.sharding.Mesh(numpy.array(jax.devices()), ("e",))

def tell(text):
    if jax.process_index() == 0:
        print(f"\\n<{text}>", flush=True)

warnings.showwarning = lambda message, kind, *_: kind is UserWarning and tell(message)

def leave_free(size):
    if jax.process_index() == 0:
        excess = ctypes.c_size_t(session._session.module.free_bytes(0) - size)
        driver = ctypes.CDLL("libcuda.so.1")
        assert not driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), excess)

def tell_used():
    from_all()
    tell(Driver().used_bytes(0))
    from_all()

# The tests below assume that one buffer of the default size takes 125 to 400 MB.
def init(buffers, max_tokens=4096, timeout=30):
    try:
        jax_ep.init(mesh, "e", max_tokens=max_tokens, hidden=7168, top_k=1, ranks_per_node=1,
                    backend="cuda", timeout=timeout, spare_buffers=buffers - 1)
        tell(f"{jax_ep.info().buffer_bytes} bytes over {jax_ep.info().transport}")
    except jax_ep.Error as error:
        tell(error)

def small(**options):
    from_all()
    init(1, max_tokens=1, **options)

exec(sys.argv[1])
"""

# A transport's plug-in that does one thing on rank 1, and then does not start.
PLUGIN = """
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
int nvshmemt_init() {
  if (strchr(getenv("NCCL_HOSTID"), '1')) %s;
  return 1;
}
"""


def outcomes(folder, action, ranks=2, **variables):
    (folder / "job.py").write_text(PROGRAM)
    command = [*JAX_EP, "launch", "-n", ranks, "--platform", "gpu", folder / "job.py", action]
    output = run(*command, **variables)
    print(output)
    return re.findall(r"^<(.*)>$", output, re.M)


def with_plugin(folder, transport, statement):
    """Returns the variables under which NVSHMEM loads PLUGIN for that transport."""
    name = min(library.host_library().parent.glob(f"nvshmem_transport_{transport}.so.*")).name
    (folder / "plugin.c").write_text(PLUGIN % statement)
    run("gcc", "-shared", "-fPIC", f"-Wl,-soname={name}", folder / "plugin.c", "-o", folder / name)
    on = {"NVSHMEM_IB_ENABLE_IBGDA": "1", "NVSHMEM_REMOTE_TRANSPORT": "ibrc"}
    return on | {"LD_PRELOAD": str(folder / name)}


def test_a_small_buffer_costs_a_rank_less_than_900_mib(tmp_path):
    before, outcome, after = outcomes(tmp_path, "tell_used(); small(); tell_used()", ranks=4)
    assert outcome.endswith("over p2p") and int(outcome.split()[0]) < 32e6
    assert 0 < (int(after) - int(before)) / 4 <= 900 << 20


@pytest.mark.parametrize(
    ("transport", "outcome"),
    [
        ("ibgda", r"\d+ bytes over p2p$"),
        ("ibrc", r".*on process 1 .* called exit. while opening .* the NICs"),
    ],
    ids=["ibgda", "ibrc"],
)
def test_a_transport_that_ends_its_process_ends_only_a_trial(tmp_path, transport, outcome):
    [found] = outcomes(tmp_path, "small()", **with_plugin(tmp_path, transport, "exit(-1)"))
    assert re.match(outcome, found)


def test_a_start_that_takes_longer_than_the_timeout_succeeds(tmp_path):
    [found] = outcomes(tmp_path, "small(timeout=3)", **with_plugin(tmp_path, "ibrc", "sleep(4)"))
    assert found.endswith("over p2p")


def test_a_start_whose_teams_get_no_memory_is_an_error(tmp_path):
    action = "try: transport.start(None, 0, False, 30)\nexcept jax_ep.Error as error: tell(error)"
    [found] = outcomes(tmp_path, action, ranks=1, NVSHMEM_MAX_MEMORY_PER_GPU="1M")
    assert "NVSHMEM failed while starting" in found


def test_without_vmm_the_heap_fits_the_first_init_and_a_larger_one_is_told_the_cure(tmp_path):
    action = "init(9); jax_ep.finalize(); init(20); init(9)"
    first, larger, again = outcomes(tmp_path, action, NVSHMEM_DISABLE_CUDA_VMM="1")
    assert first == again and first.endswith("over p2p") and int(first.split()[0]) > 1 << 30
    assert "without VMM it cannot grow; start the job with NVSHMEM_SYMMETRIC_SIZE=" in larger


def test_a_larger_init_that_the_gpu_has_no_room_for_is_refused(tmp_path):
    """There is room for the difference between the two, but the heap grows by the whole request."""
    action = "init(14); jax_ep.finalize(); leave_free(2500 << 20); init(20); init(14)"
    first, larger, again = outcomes(tmp_path, action)
    assert first == again and first.endswith("over p2p")
    assert re.search(r"NVSHMEM needs \d+ bytes more.*XLA_PYTHON_CLIENT_MEM_FRACTION", larger)
