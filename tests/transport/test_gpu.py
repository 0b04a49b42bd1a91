"""The real NVSHMEM's heap and transport. It starts once a process, so each case is a job."""

import re

from tests.support.commands import JAX_EP, needs_gpu, run

pytestmark = needs_gpu

PROGRAM = """
import ctypes, sys, jax, numpy, jax_ep
from jax_ep._src.transport.nvshmem import session

mesh = jax.sharding.Mesh(numpy.array(jax.devices()), ("e",))

def leave_free(size):
    if jax.process_index() == 0:
        excess = ctypes.c_size_t(session._session.module.free_bytes(0) - size)
        driver = ctypes.CDLL("libcuda.so.1")
        assert not driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), excess)

def init(buffers):  # The tests below assume that one buffer takes 125 to 400 MB.
    try:
        jax_ep.init(mesh, "e", max_tokens=4096, hidden=7168, top_k=1, ranks_per_node=1,
                    backend="cuda", timeout=30, spare_buffers=buffers - 1)
        found = f"{jax_ep.info().buffer_bytes} bytes over {jax_ep.info().transport}"
    except jax_ep.Error as error:
        found = str(error)
    if jax.process_index() == 0:
        print(f"<{found}>", flush=True)

exec(sys.argv[1])
"""


def outcomes(folder, action, **variables):
    (folder / "job.py").write_text(PROGRAM)
    command = [*JAX_EP, "launch", "-n", 2, "--platform", "gpu", folder / "job.py", action]
    return re.findall(r"^<(.*)>$", run(*command, **variables), re.M)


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
