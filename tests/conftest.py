"""Run plainly, the tests use 8 CPU devices in one process. Under `jax-ep launch` they use the job's
devices, and every process runs the same tests in the same order; test_jobs.py does that."""

import fcntl
import gc
import os
import re

import jax
import pytest

import jax_ep
from tests.support.job import Backend, from_all

# Tracing makes millions of objects, and Python's usual thresholds collect far too often for that.
gc.set_threshold(50_000, 20, 20)

if not jax.distributed.is_initialized():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    # The tests spend most of their time compiling, and XLA's older code generator for the CPU takes
    # 40% off their time. Later versions lack it. It saves 8% more if it compiles a program in one
    # piece. The jobs that the tests start inherit the flags.
    if jax.__version_info__ < (0, 11):
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}"


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        help="what the conformance suite runs on: cuda, host or xla, and after a slash the ranks a "
        "node, as in host/2 (default: host and xla)",
    )
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption(
        "--allow-skip",
        action="append",
        metavar="PATTERN",
        help="if it is given, a skip fails unless its reason matches one of these",
    )


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backend") or ["host", "xla"]
        metafunc.parametrize("backend", [Backend(name) for name in names], ids=names)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow") and "slow" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    # The jobs take minutes each. At the end of a parallel run they would leave cores idle.
    items.sort(key=lambda item: item.path.name != "test_jobs.py")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    allowed = item.config.getoption("allow_skip")
    if allowed and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(re.search(pattern, reason) for pattern in allowed):
            report.outcome, report.longrepr = "failed", f"unexpected skip: {reason}"
    return report


@pytest.fixture(autouse=True)
def fresh_runtime():
    yield
    # A process with no device in a test's mesh gets here long before the others.
    from_all()
    jax_ep.finalize()


@pytest.fixture(autouse=True)
def gpu_to_itself(request):
    """Workers take turns at the GPU, since a job shares out its SMs and may measure its memory."""
    with open(__file__) as file:
        if request.node.get_closest_marker("gpu"):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@pytest.fixture
def quick_compiles():
    """`QUICK_OPTIONS` for every program on the CPU. XLA's passes still run, but not LLVM's."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def native_backend(backend):
    if backend == "xla":
        pytest.skip("XLA's collectives have their own deadlines, and this backend has no buffers")
    return backend


@pytest.fixture
def several_ranks():
    if jax.device_count() < 2:
        pytest.skip("needs a peer")
