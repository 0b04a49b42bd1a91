"""NVSHMEM's start on three machines, of which the last has a flaw. test_nvshmem.py runs this job.

Every process makes the same assertions, so each test also shows that they agree. The deadlines are
the real ones unless a test says otherwise, so a failure that only a deadline ended would show.
"""

import os
import re
import socket
import time

import jax
import numpy as np
import pytest

import jax_ep
from jax_ep._src import transport
from jax_ep._src.runtime import topology
from jax_ep._src.transport.nvshmem import session, trial

pytestmark = pytest.mark.filterwarnings("error")

LAST = rf"on process 2 \({re.escape(socket.gethostname())}\), "
GIB = 1 << 30


@pytest.fixture(autouse=True)
def ends_long_before_any_deadline(nvshmem):
    nvshmem.is_mapped, began = False, time.monotonic()
    yield
    assert time.monotonic() - began < session.LEAST_PATIENCE / 5


def start(flaw="", timeout=300, heap_bytes=0, **variables):
    if jax.process_index() == 2:
        os.environ.update(variables, FAKE_FLAW=flaw)
    return transport.start(None, heap_bytes, True, timeout)


def test_a_start_that_takes_longer_than_the_timeout_succeeds():
    assert start("slow", timeout=0.1).name == "ibgda"


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("no-ibgda", "it did not start.*init failed for transport: IBGDA"),
        (
            "ibgda-exits",
            "a trial of NVSHMEM failed .it called exit.* connecting the NICs.*create ah",
        ),
        ("ibgda-cannot-connect", "a trial of NVSHMEM failed .* connecting the NICs.*connect EPS"),
    ],
)
def test_all_take_the_proxy_if_ibgda_fails_on_one_machine(flaw, reason):
    with pytest.warns(UserWarning, match=rf"proxy \(ibrc\) .* be used: {LAST}{reason}") as warned:
        assert start(flaw).name == "ibrc"
    assert len(warned) == 1


def test_all_take_the_proxy_if_one_has_switched_ibgda_off():
    with pytest.warns(UserWarning, match=f"{LAST}it is switched off"):
        assert start(NVSHMEM_IB_ENABLE_IBGDA="0").name == "ibrc"


def test_the_proxy_takes_over_although_a_config_file_asks_for_ibgda(tmp_path):
    (tmp_path / "conf").write_text("NVSHMEM_IB_ENABLE_IBGDA=1\n")
    os.environ["NVSHMEM_CONF_FILE"] = str(tmp_path / "conf")
    with pytest.warns(UserWarning, match=f"{LAST}it did not start"):
        assert start("no-ibgda").name == "ibrc"


@pytest.mark.parametrize("flaw", ["ibgda-cannot-connect", "ibgda-goes-on-unconnected"])
def test_the_processes_that_only_lost_a_peer_are_not_blamed(flaw):
    os.environ["FAKE_FLAW"] = "loses-its-peer"
    with pytest.warns(UserWarning, match=f"{LAST}.*connect EPS.*also failed on 2 of the other"):
        start(flaw)


def test_a_fabric_that_loses_messages_costs_ibgda_or_else_the_start(monkeypatch):
    monkeypatch.setattr(trial, "_LAST_STEP_SHARE", 0.007)
    with pytest.raises(jax_ep.Error, match=r"no progress .* first messages\. Check that NCCL_IB"):
        start("no-route")
    with pytest.warns(UserWarning, match="proxy .* no progress .* first messages"):
        assert start("ibgda-loses-messages").name == "ibrc"


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("cannot-register", "exit. while registering its heap.*mem registration.*ulimit -l"),
        ("cannot-register-much", "could not add 1073741824 bytes.*nvidia_peermem"),
        ("no-nic", "transport ibrc did not start. Run jax-ep doctor there"),
        ("no-interface", "while meeting its peers.*No socket interface.*NCCL_SOCKET_IFNAME"),
    ],
)
def test_a_flaw_that_no_transport_escapes_is_named_and_leaves_no_trace(nvshmem, flaw, message):
    with pytest.raises(jax_ep.Error, match=f"^{LAST}.*{message}"):
        start(flaw, heap_bytes=GIB)
    assert nvshmem.starts == 0
    assert not [name for name in os.environ if name.startswith("NVSHMEM_")]


def test_init_falls_back_to_xla_if_a_nic_refuses_the_heap(monkeypatch):
    """The CPU devices stand in for GPUs."""
    monkeypatch.setattr(topology, "native_backend", lambda _: "cuda")
    monkeypatch.setattr(topology, "locate", lambda _, d: topology.Place(str(d.id), "", 132))
    os.environ["FAKE_FLAW"] = "cannot-register" * (jax.process_index() == 2)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("e",))
    with pytest.warns(UserWarning, match=f"falls back to .* xla .*{LAST}.*registering its heap"):
        jax_ep.init(mesh, "e", max_tokens=1, hidden=1, top_k=1)
    assert jax_ep.info().backend == "xla"


def test_a_nic_that_refuses_a_larger_heap_leaves_the_present_one_working():
    started = start("cannot-register-much")
    with pytest.raises(jax_ep.Error, match=f"{LAST}.*could not add.*nvidia_peermem"):
        started.allocate(GIB, 300)
    assert started.allocate(1 << 20, 300)


def test_an_address_that_cannot_be_reached_is_named(monkeypatch):
    def time_out(*_):
        raise TimeoutError("timed out")

    if jax.process_index() == 1:
        monkeypatch.setattr(socket, "create_connection", time_out)
    message = r"process 2 \(.*\) cannot be reached at 127.0.0.1 \(timed out\).*NCCL_SOCKET_IFNAME"
    with pytest.raises(jax_ep.Error, match=message):
        start()


def test_settings_that_differ_are_refused():
    with pytest.raises(jax_ep.Error, match="MAX_TEAMS is 16 on process 0 but 32 on process 2"):
        start(NVSHMEM_MAX_TEAMS="32")


def test_with_no_trial_a_failure_still_reaches_the_processes_that_wait_for_it():
    message = f"{LAST}NVSHMEM failed while starting.*set NVSHMEM_IB_ENABLE_IBGDA=0"
    with (
        pytest.warns(UserWarning, match=f"cannot try NVSHMEM .* {LAST}.*devices are busy"),
        pytest.raises(jax_ep.Error, match=message),
    ):
        start("exclusive ibgda-cannot-connect")


def test_a_heap_that_is_gone_is_never_used_again():
    started = start("late-cannot-register-much")
    for call in (lambda: started.allocate(GIB, 300), start):
        with pytest.raises(jax_ep.Error, match=f"{LAST}.*adding .* has dropped its heap"):
            call()
