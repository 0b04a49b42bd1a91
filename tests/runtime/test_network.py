"""The path between nodes: the test network's teeth, settings, and the finding of nodes."""

import itertools
import mmap
import os
import pathlib

import numpy as np
import pytest

import jax_ep
from jax_ep._src import transport
from jax_ep._src.common import native
from jax_ep._src.faults.local_group import LocalGroup
from jax_ep._src.runtime import links, topology
from tests.support.faults import Disagreement
from tests.support.job import (
    AXIS,
    Job,
    dense_round_trip,
    experts,
    make_mesh,
    round_trip,
    round_trip_inputs,
)


def is_exact_on_a_network(monkeypatch, setting):
    monkeypatch.setenv("_JAX_EP_TEST_NETWORK", setting)
    job = Job("host", 5, ranks_per_node=2, max_tokens=40, hidden=16)
    function = job.jit(round_trip)
    for _ in range(10):
        x, ids, weights = round_trip_inputs(job, tokens=40, hidden=200)
        inputs = np.round(4 * x), ids, np.round(4 * weights)
        if not np.array_equal(job.get(function(*job.put(inputs))), dense_round_trip(*inputs)):
            return False
    return True


@pytest.mark.parametrize("setting", ["0", "1", "2", "3 maps-peers"])
def test_results_are_exact_on_a_network_that_reorders(monkeypatch, setting):
    assert is_exact_on_a_network(monkeypatch, setting)


def test_they_are_not_if_a_signal_may_overtake_its_data(monkeypatch):
    assert not is_exact_on_a_network(monkeypatch, "0 bare-signals")
    jax_ep.check()  # Nothing but the values shows it.


def test_the_network_refuses_a_source_outside_the_symmetric_buffer(monkeypatch):
    assert not is_exact_on_a_network(monkeypatch, "0 stray-sources")
    with pytest.raises(jax_ep.Error, match="not in the symmetric buffer"):
        jax_ep.check()


@pytest.mark.slow
@pytest.mark.parametrize("ranks_per_node", [1, 2])
def test_one_call_of_more_steps_than_a_signal_can_count(ranks_per_node):
    """The count wraps at 8,192. A step holds less than 4 KiB of this token's 32 MiB."""
    job = Job("host", 2, ranks_per_node=ranks_per_node, max_tokens=1, hidden=1, top_k=1)
    x, ids = job.normal(1, 8 << 20), np.int32([[[1]], [[0]]])

    def there_and_back(x, ids):
        rows, plan = jax_ep.plan_and_dispatch(x, ids, num_experts=2, axis_name=AXIS, capacity=1)
        return rows, jax_ep.combine(rows, plan)

    job.assert_same(job.run(there_and_back, x, ids), (x[::-1], x))


@pytest.mark.parametrize(("chunks", "crossings"), [(None, 3), (1, 2), (2, 2 * 3)])
def test_the_combine_of_moe_sends_no_weights(monkeypatch, tmp_path, chunks, crossings):
    """The public combine does. Each chunk has a plan, a dispatch and a combine."""
    monkeypatch.setenv("_JAX_EP_TEST_NETWORK_LOG", str(tmp_path))
    job = Job("host", 4, ranks_per_node=2, num_sms=1)
    x, ids, weights = round_trip_inputs(job, tokens=40)

    def layer(x, ids, weights):
        if chunks is None:
            rows, plan = jax_ep.plan_and_dispatch(x, ids, num_experts=8, axis_name=AXIS)
            return jax_ep.combine(experts(rows, plan), plan, weights)
        options = {"axis_name": AXIS, "capacity_factor": job.size, "chunks": chunks}
        return jax_ep.moe(lambda _, *given: experts(*given), x[:2], x, ids, weights, **options)

    log = tmp_path / "0"
    log.write_text("")  # So far it lists init's checks of the links.
    job.assert_close(job.run(layer, x, ids, weights), dense_round_trip(x, ids, weights))
    assert len(log.read_text().splitlines()) == crossings


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "ranks_per_node"), [(4, 1), (4, 2), (4, 3), (5, 2), (6, 2)])
def test_every_way_to_split_the_ranks_between_two_calls_is_a_mismatch(ranks, ranks_per_node):
    calls = Disagreement(Job("host", ranks, ranks_per_node=ranks_per_node, num_sms=2, timeout=10))
    for pair in itertools.combinations(calls.LETTERS, 2):
        for letters in itertools.product(pair, repeat=ranks):
            if len(set(letters)) == 2:
                calls.assert_all_say_so(letters)


def test_info_shows_the_queue_pairs_and_the_transport_in_force(monkeypatch):
    monkeypatch.setenv("NVSHMEM_IBGDA_NUM_RC_PER_PE", "3")
    with pytest.warns(UserWarning, match="queue_pairs is 4, but .* have set 3") as warned:
        Job("host", ranks_per_node=4, queue_pairs=4)
    assert warned[0].filename.endswith("job.py")
    assert (jax_ep.info().num_nodes, jax_ep.info().queue_pairs) == (2, 3)
    assert jax_ep.info().transport == "simulated"
    jax_ep.finalize()
    Job("host", queue_pairs=4)
    assert (jax_ep.info().num_nodes, jax_ep.info().queue_pairs) == (1, None)
    assert jax_ep.info().transport is None


@pytest.mark.parametrize(
    ("maps", "ranks_per_node", "nodes"),
    [
        (lambda a, b: True, None, [[0, 0, 0, 0], [0, 0, 0, 0]]),
        (lambda a, b: True, 3, [[0, 0, 0, 1], [0, 0, 1, 1]]),
        (lambda a, b: a // 5 == b // 5, None, [[0, 0, 0, 0], [0, 1, 1, 1]]),
        (lambda a, b: a % 2 == b % 2, 6, [[0, 1, 0, 1], [0, 1, 2, 3]]),
        # Every rank of a node must map every other, both ways.
        (lambda a, b: abs(a - b) < 2, None, [[0, 0, 1, 1], [0, 0, 1, 1]]),
        (lambda a, b: a >= b, None, [[0, 1, 2, 3], [0, 1, 2, 3]]),
    ],
)
def test_nodes_follow_what_can_be_mapped(maps, ranks_per_node, nodes):
    mesh, groups = make_mesh((2, 4), ("data", AXIS)), np.arange(8).reshape(2, 4)
    assert topology.find_nodes(mesh, groups, ranks_per_node, maps) == nodes


def test_one_process_with_several_gpus_falls_back_across_hosts_with_one_warning(monkeypatch):
    """The CPU devices stand in for the GPUs of two hosts."""
    monkeypatch.setattr(topology, "native_backend", lambda _: "cuda")
    monkeypatch.setattr(topology, "locate", lambda _, d: topology.Place(str(d.id // 4), "", 132))
    options = {"max_tokens": 8, "hidden": 8, "top_k": 1}
    with pytest.raises(jax_ep.Error, match="one process for each GPU"):
        jax_ep.init(make_mesh((8,), (AXIS,)), AXIS, backend="cuda", **options)
    with pytest.warns(UserWarning, match="spans several nodes.*one process for each GPU") as warned:
        jax_ep.init(make_mesh((8,), (AXIS,)), AXIS, **options)
    assert (len(warned), jax_ep.info().backend) == (1, "xla")


def test_nvshmem_is_left_alone_within_one_node(monkeypatch):
    """The host's module stands in for the GPU's."""
    load = native.load
    monkeypatch.setattr(topology, "native_backend", lambda _: "cuda")
    monkeypatch.setattr(native, "load", lambda name: load("host" if name == "cuda" else name))
    monkeypatch.setattr(native, "register_handlers", lambda *_: None)
    monkeypatch.setattr(transport, "start", lambda *_: pytest.fail("NVSHMEM was started"))
    Job("cuda")
    assert jax_ep.info().num_nodes == 1
    jax_ep.finalize()


@pytest.mark.parametrize(
    ("flaw", "symptom"),
    [
        ("loses-puts 1 6", r"a signal from rank 1 .* did not reach rank 6 .* in 0\.2 s"),
        (
            "loses-data 1 6",
            "a signal from rank 1 .* reached rank 6 .* but the data before it did not",
        ),
    ],
)
def test_init_names_a_pair_of_ranks_that_the_network_does_not_join(monkeypatch, flaw, symptom):
    """Rank 6 is not rank 1's forwarder, but would be after an exclusion."""
    monkeypatch.setenv("_JAX_EP_TEST_NETWORK", f"0 {flaw}")
    monkeypatch.setattr(links, "_SECONDS", 0.2)
    with pytest.raises(jax_ep.Error, match=f"cannot be used: .*{symptom}.*Check the NICs"):
        Job("host", ranks_per_node=4)
    sizes = {"max_tokens": 8, "hidden": 8, "top_k": 1, "ranks_per_node": 4}
    with pytest.warns(UserWarning, match=f"falls back.*{symptom}") as warned:
        jax_ep.init(make_mesh((8,), (AXIS,)), AXIS, **sizes)
    assert (len(warned), jax_ep.info().backend) == (1, "xla")


def restore_old_bytes(address, source):
    """Zeroes the word that `source` has put on channel 0. A buffer's address holds its start."""
    word = (1 + source * native.limits().MAX_CHANNELS) * 0x9E3779B97F4A7C15 % 2**64
    for path in pathlib.Path("/proc/self/fd").iterdir():
        if "memfd:jax-ep" in os.path.realpath(path):
            with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
                if memory[:8].hex() in address:
                    at = memory.find(word.to_bytes(8, "little"))
                    memory[at : at + 8] = bytes(8)


def test_init_names_a_rank_that_reads_stale_bytes_from_its_forwarder(monkeypatch):
    """Rank 3 has seen the word of rank 1, but rank 2 finds the bytes that were there before."""
    prepare, verify, addresses, steps = LocalGroup.prepare, links._verify, {}, []

    def note_address(group, rank, buffer, **options):
        address = prepare(group, rank, buffer, **options)
        addresses.setdefault(rank, address)
        return address

    def verify_and_go_stale(group, rank, *arguments):
        verify(group, rank, *arguments)
        if rank == 3 and not steps:
            steps.append(restore_old_bytes(addresses[3], source=1))

    monkeypatch.setattr(LocalGroup, "prepare", note_address)
    monkeypatch.setattr(links, "_verify", verify_and_go_stale)
    message = "rank 2 .* read stale bytes from the inbox of rank 3 .* ranks_per_node=1"
    with pytest.raises(jax_ep.Error, match=message):
        Job("host", 4, ranks_per_node=2)


def test_init_forwards_several_words_on_each_link_and_on_no_other(monkeypatch, tmp_path):
    monkeypatch.setenv("_JAX_EP_TEST_NETWORK_LOG", str(tmp_path))
    Job("host", 6, ranks_per_node=3, num_sms=1)
    # One word for each remote rank, and then four rounds of a request and a word on the one link.
    assert (tmp_path / "0").read_text().splitlines() == ["0 8"] * 3 + ["0 0", "0 8"] * 4


@pytest.mark.parametrize(
    ("nodes", "pair"),
    [([[0, 0, 1, 1], [0, 0, 1, 2]], "2 and 3"), ([[0, 1, 2, 3], [0, 0, 1, 1]], "0 and 1")],
)
def test_ranks_of_one_machine_in_different_nodes_give_one_warning(nodes, pair):
    machines = [[0, 0, 1, 1]] * 2
    with pytest.warns(UserWarning, match=f"ranks {pair} are on one machine.*one pod") as warned:
        links.warn_of_split_machines(machines, nodes)
    assert len(warned) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("nodes", [[[0, 0, 1, 1]], [[0, 0, 0, 0]]])
def test_nodes_that_are_whole_machines_or_racks_give_no_warning(nodes):
    links.warn_of_split_machines([[0, 0, 1, 1]], nodes)
