"""Groups that span nodes. These tests draw the borders themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh

import jax_ep
from jax_ep._src.runtime import registry, status
from tests.support import oracle
from tests.support.faults import Disagreement
from tests.support.job import (
    AXIS,
    Job,
    dense_round_trip,
    from_all,
    make_mesh,
    round_trip,
    round_trip_inputs,
)


@pytest.fixture(autouse=True)
def needs_nodes(backend):
    if backend.ranks_per_node is None or backend == "xla" or jax.device_count() < 2:
        pytest.skip("runs where a native backend is given ranks a node, as in host/2")


def test_prefill_and_decode_mix_in_one_init(backend):
    """1,000 round trips of 4,096 or 8 tokens in random order, with another init halfway."""
    sizes = {"max_tokens": 4096, "hidden": 512 if backend == "cuda" else 4, "top_k": 2}
    job = Job(backend, min(8, jax.device_count()), **sizes)
    seeds = job.rng.integers(0, 2**32, (job.size, 4096, sizes["hidden"]), dtype=np.uint32)
    share_of_large = 0.5 if backend == "cuda" else 0.05

    def is_exact(seeds, number, tokens):
        bits = seeds[:tokens] * (2 * number + 1)
        x, ids = (bits >> 29).astype(jnp.bfloat16), (bits[:, :2] >> 20 & 7).astype(jnp.int32)
        ones = jnp.ones(ids.shape)
        return (round_trip(x, ids, ones) == dense_round_trip(x, ids, ones)).all()

    def count_exact(seeds, numbers, is_large):
        def one(choice):
            large, small = (lambda n=n: is_exact(seeds, choice[0], n) for n in (4096, 8))
            return lax.cond(choice[1], large, small)

        return lax.map(one, (numbers, is_large)).sum()

    for half in np.arange(1000, dtype=np.uint32).reshape(2, -1):
        order = [np.tile(a, (job.size, 1)) for a in (half, job.rng.random(500) < share_of_large)]
        assert (job.run(count_exact, seeds, *order) == 500).all()
        Job(backend, job.size, **sizes)


@pytest.mark.parametrize("ranks_per_node", [1, 2, 3])
def test_nodes_of_any_size_whose_ranks_interleave(backend, ranks_per_node):
    devices = np.random.default_rng(1).permutation(jax.devices()[:8])
    job = Job(backend, mesh=Mesh(devices, (AXIS,)), ranks_per_node=ranks_per_node, hidden=8)
    assert jax_ep.info().num_nodes == -(-job.size // ranks_per_node)
    job.check_everything(job.ids(60, 4, 19), 40, jnp.bfloat16, fused=True, num_experts=19)


@pytest.mark.parametrize("names", [("data", AXIS), (AXIS, "data")])
def test_groups_that_straddle_nodes_each_in_its_own_way(backend, names):
    shape = tuple(4 if name == AXIS else 2 for name in names)
    job = Job(backend, mesh=make_mesh(shape, names), ranks_per_node=3, hidden=8)
    x, ids, weights = round_trip_inputs(job, tokens=60, hidden=40, top_k=4)

    def both_ways(layer, x, ids, weights):
        y, pull = jax.vjp(lambda x, weights: layer(x, ids, weights), x, weights)
        return y, pull(x)

    found = job.run(lambda *inputs: both_ways(round_trip, *inputs), x, ids, weights)
    job.assert_close(found, both_ways(dense_round_trip, x, ids, weights))


def test_a_batch_that_overflows_is_split(backend):
    """All tokens of all ranks choose the first rank, whose strips so have too many rows for one."""
    job = Job(backend, min(8, jax.device_count()), max_tokens=100, hidden=8, top_k=8, num_sms=2)
    ids = job.rng.integers(0, 4, (job.size, 100, 8), dtype=np.int32)
    for fused in (False, True):
        job.check_everything(ids, 8, fused=fused, num_experts=4 * job.size)


def test_65536_tokens(backend):
    hidden = 512 if backend == "cuda" else 8
    job = Job(backend, min(8, jax.device_count()), max_tokens=65536, hidden=hidden, top_k=2)
    job.check_round_trip(tokens=65536, hidden=hidden)


def test_a_token_crosses_to_a_node_once_each_way(backend):
    """A token takes 64 more bytes for its four keys and weights. The rest is fixed, and small."""
    tokens, hidden, experts = 64, 1024, 4 * jax.device_count()
    job = Job(backend, hidden=hidden, dtype=np.float32, num_sms=2)
    x, _, weights = round_trip_inputs(job, tokens, hidden, top_k=4)

    def sent(ids):
        before = status.bytes_between_nodes()
        job.run(lambda *inputs: round_trip(*inputs, experts), x, ids, weights)
        return sum(from_all(status.bytes_between_nodes() - before))

    ids = job.ids(tokens, 4, experts)
    rank = oracle.plan(ids, experts).rank
    node = np.where(rank < 0, -1, rank // backend.ranks_per_node)
    crossings = sum(
        len(set(node[source, token]) - {-1, source // backend.ranks_per_node})
        for source, token in np.ndindex(job.size, tokens)
    )
    metadata = sent(np.full_like(ids, -1))
    assert sent(ids) == metadata + crossings * (2 * hidden * 4 + 64)
    pairs = job.size * (jax_ep.info().num_nodes - 1)
    assert 0 < metadata < 0.05 * pairs * 2 * tokens * hidden * 4


@pytest.mark.parametrize(("tokens", "returned"), [(1, 4), (9, 1)])
def test_few_rows_return_one_by_one_and_more_as_a_sum(backend, tokens, returned):
    """The rows of nine tokens have more than 512 KiB, which is the most that go row by row."""
    hidden, experts = 4096, jax.device_count()
    job = Job(backend, max_tokens=tokens, hidden=hidden, dtype=np.float32, num_sms=16)
    x, _, weights = round_trip_inputs(job, tokens, hidden, top_k=4)

    def sent(ids):
        before = status.bytes_between_nodes()
        found = job.run(lambda *inputs: round_trip(*inputs, experts), x, ids, weights)
        job.assert_close(found, dense_round_trip(x, ids, weights))
        return sum(from_all(status.bytes_between_nodes() - before))

    ids = np.zeros((job.size, tokens, 4), np.int32)  # Every choice is for the first rank.
    # A token also takes 32 bytes for its keys, and as many for weights that go before the sums.
    token_bytes = (1 + returned) * hidden * 4 + (32 if returned > 1 else 64)
    assert sent(ids) == sent(ids - 1) + (job.size - backend.ranks_per_node) * tokens * token_bytes


@pytest.mark.parametrize("tokens", [8, 2000])
def test_calls_of_every_size_use_every_queue_pair(backend, tokens):
    """On the GPU, NVSHMEM gives block b the queue pair b modulo their number."""
    job = Job(backend, max_tokens=2000, queue_pairs=4)
    assert jax_ep.info().queue_pairs == 4
    function, inputs = job.jit(round_trip), job.put(round_trip_inputs(job, tokens))
    for _ in range(8):  # A small call has one message on a link, and the next takes another queue.
        job.get(function(*inputs))
    for endpoint in registry.connections[0].endpoints:
        by_channel, by_queue = endpoint.traffic()
        shares = [sum(by_channel[queue::4]) for queue in range(4)]
        assert min(shares) > 0.05 * sum(shares)
        assert by_queue == (shares if backend == "host" else [])


@pytest.mark.parametrize("ranks_per_node", [2, 3])
def test_ranks_in_different_calls_all_say_so_and_none_waits_for_the_deadline(
    backend, ranks_per_node
):
    """The nodes have two ranks each, or three and one. A job of more processes has more nodes."""
    ranks = max(4, jax.process_count())
    job = Job(backend, ranks, ranks_per_node=ranks_per_node, num_sms=2, timeout=10)
    calls = Disagreement(job)
    # In the first two, each of two equal nodes has one rank in a dispatch and one in a combine.
    for pattern in ("dccd", "dcdc", "ddcc", "cccd", "dwww", "cpdw"):
        calls.assert_all_say_so((pattern * ranks)[:ranks])
    job.check_round_trip()
