"""Run plainly, the tests use 8 CPU devices in one process. Under `jax-ep launch` they use the job's
devices, and every process runs the same tests in the same order; test_jobs.py does that."""

import jax
import pytest

import jax_ep
from jax_ep._src import rendezvous

if not jax.distributed.is_initialized():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=["cuda", "host", "xla"],
        help="what the conformance suite runs on (default: host and xla)",
    )


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.getoption("backend") or ["host", "xla"])


@pytest.fixture(autouse=True)
def fresh_runtime():
    yield
    # A process with no device in a test's mesh gets here long before the others.
    rendezvous.all_gather(None, 600, "the test")
    jax_ep.finalize()
