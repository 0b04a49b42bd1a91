"""What only a job under the mock NIC can show. tests/test_jobs.py starts such jobs."""

import ctypes
import os

import jax
import numpy as np
import pytest

import jax_ep
from jax_ep._src.runtime import links, status
from tests.support import counts
from tests.support.job import Job, dense_round_trip, from_all, round_trip, round_trip_inputs


@pytest.fixture
def mock_break(backend):
    if "MOCK_NODE_SIZE" not in os.environ:
        pytest.skip("needs the mock NIC")
    function = ctypes.CDLL(None).mock_break
    yield function
    function(False, -1)


def test_ranks_that_nvshmem_cannot_map_go_through_its_proxy_with_a_warning(mock_break):
    before = mock_break(False, -1)
    with pytest.warns(UserWarning, match="ranks 0 and 2 are on one machine but cannot map"):
        job = Job("cuda", ranks_per_node=3)
    assert (jax_ep.info().transport, jax_ep.info().num_nodes) == ("ibrc", 3)
    job.check_round_trip()
    assert mock_break(False, -1) > before


@pytest.mark.parametrize(("tokens", "hidden"), [(128, 7168), (1024, 256)])
def test_the_nic_gets_the_counted_messages(mock_break, backend, tokens, hidden):
    """The first size takes the small plan, and the second the large one."""
    nic = ctypes.CDLL(None)
    nic.mock_adds.restype = nic.mock_put_bytes.restype = ctypes.c_uint64

    def posted():
        from_all()  # Every message is waited for, so by now the proxy has posted them all.
        return np.array([nic.mock_adds(), nic.mock_put_bytes()])

    job = Job(backend, max_tokens=tokens, hidden=hidden, top_k=8)
    ids = job.ids(tokens, 8, counts.EXPERTS)
    before, bytes_before = posted(), status.bytes_between_nodes()
    counts.run_calls(job, ids, hidden)
    found = posted() - before
    messages, _ = counts.counted(tokens, 8, hidden)
    assert found.tolist() == [messages, status.bytes_between_nodes() - bytes_before]


def test_init_names_a_link_that_loses_its_messages(mock_break, backend, monkeypatch):
    Job(backend)  # NVSHMEM's own start needs every link.
    jax_ep.finalize()
    right = links.prove

    def prove(*arguments):
        mock_break(False, 3 if jax.process_index() == 0 else -1)
        try:
            right(*arguments)
        finally:
            mock_break(False, -1)

    monkeypatch.setattr(links, "prove", prove)
    monkeypatch.setattr(links, "_SECONDS", 0.5)
    with pytest.raises(jax_ep.Error, match=r"signal from rank 0 .* did not reach rank 3 .* NICs"):
        Job(backend)


def test_results_are_wrong_if_the_nic_ignores_fences(mock_break, backend):
    """So the other tests would notice a signal that overtook its data."""
    job = Job(backend, max_tokens=256, hidden=1024, timeout=2)
    function = job.jit(round_trip)

    def is_exact():
        x, ids, weights = round_trip_inputs(job, tokens=256, hidden=1024)
        inputs = np.round(4 * x), ids, np.round(4 * weights)
        found = job.get(function(*job.put(inputs)))
        return all(from_all(np.array_equal(found, dense_round_trip(*inputs)[job.local])))

    assert is_exact()
    mock_break(True, -1)
    was_exact = all(is_exact() for _ in range(10))
    mock_break(False, -1)
    assert not was_exact
    jax_ep.check()  # Nothing but the values shows it.
