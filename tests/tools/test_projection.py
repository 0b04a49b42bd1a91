"""The counts of messages between nodes, and the times that are projected from them."""

import functools
import math
import re

import pytest

import jax_ep
from jax_ep._src.common import native
from jax_ep._src.tools.bench import routing
from jax_ep._src.tools.doctor import messages
from jax_ep._src.tools.doctor.messages import Costs
from jax_ep._src.tools.doctor.projection import COSTS
from tests.support import counts
from tests.support.commands import ROOT
from tests.support.job import Job

SHAPE = routing.Shape("deepseek", 7168, 256, 8)
ROW_BYTES = 2 * SHAPE.hidden
# The default for an H100 in a job across nodes.
CHANNELS = 32
PER_NODE = 8
PUBLIC, MOE = ("dispatch", "combine"), ("moe dispatch", "moe combine")
ON_THE_PAGE = ("FP8 dispatch", "moe combine", "combine")

at_scale = pytest.mark.parametrize("ranks", [64, 256])


def nodes_of(ranks):
    return [rank // PER_NODE for rank in range(ranks)]


@functools.cache
def choices(ranks, tokens):
    return routing.choose("uniform", SHAPE, (ranks, tokens), SHAPE.experts // ranks)


@functools.cache
def record(ranks, tokens):
    sizes = {"channels": CHANNELS, "experts": SHAPE.experts, "hidden": SHAPE.hidden}
    return messages.record(choices(ranks, tokens), nodes_of(ranks), rank=0, **sizes)


@functools.cache
def counted(ranks, tokens, call):
    return messages.count(record(ranks, tokens).traces[call])


def buffer_bytes(ranks, tokens, channels=CHANNELS):
    sizes = (channels, tokens, SHAPE.top_k, ROW_BYTES, False)
    return native.load("host").Layout([nodes_of(ranks)], *sizes).total_bytes


@pytest.mark.parametrize(
    ("ranks", "per_node", "channels", "tokens", "hidden"),
    [
        (8, 1, 8, 3, 40),
        (8, 4, 3, 600, 520),
        # A small plan's headers fill every slot before the combine uses it.
        (8, 2, 2, 300, 2000),
        # The layout takes only 18 of these channels.
        (8, 1, 32, 70, 40),
        # The weighted combine is a direct one.
        (8, 2, 16, 3, 7168),
        (7, 3, 2, 5, 64),
        # These are the jobs of tests/conformance/test_mock_nic.py.
        (4, 2, 32, 128, 7168),
        (4, 2, 32, 1024, 256),
        (8, 2, 16, 128, 7168),
        (8, 2, 16, 1024, 256),
    ],
)
def test_a_running_job_makes_the_counted_puts(
    monkeypatch, tmp_path, ranks, per_node, channels, tokens, hidden
):
    monkeypatch.setenv("_JAX_EP_TEST_NETWORK_LOG", str(tmp_path))
    sizes = {"max_tokens": tokens, "hidden": hidden, "top_k": 8}
    job = Job("host", ranks, ranks_per_node=per_node, num_sms=channels, **sizes)
    ids = job.ids(tokens, 8, counts.EXPERTS)
    logs = [tmp_path / str(rank) for rank in range(job.size)]
    for log in logs:
        log.write_text("")  # So far it lists init's checks of the links.
    counts.run_calls(job, ids, hidden)
    for rank, log in enumerate(logs):
        found = [tuple(map(int, line.split())) for line in log.read_text().splitlines()]
        assert sorted(found) == sorted(counts.counted_puts(ids, hidden, rank, channels))


@at_scale
@pytest.mark.parametrize("call", ["dispatch", "FP8 dispatch", "combine"])
def test_the_mean_message_of_a_large_call_has_64_kib(ranks, call):
    found = counted(ranks, 4096, call)
    assert found.bytes / found.messages >= 64 << 10


@pytest.mark.parametrize(("ranks", "most", "in_a_row"), [(64, 448, 4), (256, 1984, 8)])
@pytest.mark.parametrize("calls", [PUBLIC, MOE], ids=["public", "moe"])
def test_a_small_round_trip_has_few_messages_and_few_posts_in_a_row(ranks, most, in_a_row, calls):
    both = [counted(ranks, 128, call) for call in calls]
    assert sum(each.messages for each in both) <= most
    assert sum(each.posts_in_a_row for each in both) <= in_a_row


@at_scale
def test_a_small_call_is_one_crossing_unless_its_weights_go_first(ranks):
    """In each, every channel sends one message to each other node."""
    channels, traces = record(ranks, 128)
    links = ranks // PER_NODE - 1
    for call in traces:
        found, crossings = counted(ranks, 128, call), 2 if call == "combine" else 1
        assert found.latencies_in_a_row == crossings
        assert found.messages == crossings * channels * links
        assert found.posts_in_a_row == crossings * math.ceil(links / messages.WARPS)


@pytest.mark.parametrize("ranks", [16, 64])
def test_the_combine_of_one_token_is_one_crossing_even_with_its_weights(ranks):
    found = counted(ranks, 1, "combine")
    assert found.latencies_in_a_row == 1
    assert found.messages <= 32


@at_scale
@pytest.mark.parametrize(("tokens", "metadata"), [(128, 0.03), (4096, 0.015)])
def test_the_bytes_between_nodes_are_the_least_and_some_metadata(ranks, tokens, metadata):
    """Rank 0 sends its own tokens, and returns those of the first rank of each other node."""
    nodes = choices(ranks, tokens) // (SHAPE.experts // ranks) // PER_NODE
    going = sum(len(set(token) - {0}) for token in nodes[0].tolist())
    returning = (nodes[PER_NODE::PER_NODE] == 0).any(-1).sum()
    for call, trace in record(ranks, tokens).traces.items():
        rows = sum(rows for _, (_, rows) in messages.sent(trace))
        assert rows == (returning if "combine" in call else going)

    def excess(calls, least):
        return sum(counted(ranks, tokens, call).bytes for call in calls) / least - 1

    for calls in (PUBLIC, MOE):
        assert 0 < excess(calls, (going + returning) * ROW_BYTES) < metadata
    # FP8 has the same headers, beside a byte for each value and a float32 scale for each block.
    saved = counted(ranks, tokens, "dispatch").bytes - counted(ranks, tokens, "FP8 dispatch").bytes
    fp8_bytes = SHAPE.hidden + 4 * SHAPE.hidden // jax_ep.Fp8().block
    assert saved >= going * (ROW_BYTES - fp8_bytes)


@pytest.mark.parametrize(("ranks", "most"), [(64, 1253e6), (256, 1793e6)])
def test_the_buffer_and_its_spare_stay_small_across_nodes(ranks, most):
    assert 2 * buffer_bytes(ranks, 4096) <= most


@pytest.mark.parametrize("channels", [64, 16])
@pytest.mark.parametrize("tokens", [40_960, 9_000_000 // SHAPE.top_k])
def test_the_buffer_stays_small_in_one_node_at_many_tokens(channels, tokens):
    assert buffer_bytes(PER_NODE, tokens, channels) <= 256e6


def test_the_model_has_the_warps_of_a_block():
    text = (ROOT / "csrc/cuda/warp.cuh").read_text()
    assert int(re.search(r"kThreads = (\d+)", text)[1]) == 32 * messages.WARPS


PUT, WAIT = [(1000, 1)], None


@pytest.mark.parametrize(
    ("trace", "costs", "wanted"),
    [
        ([[[PUT, WAIT]]], Costs(1, 2, 4, 125), 1 + 8 + 4),
        ([[[PUT, WAIT]]], Costs(1, 20, 4, 125), 1 + 20 + 4),
        # Sixteen warps post side by side, and the latencies of all messages overlap.
        ([[[16 * PUT, WAIT]]], Costs(post=1, latency=10), 11),
        ([[[17 * PUT, WAIT]]], Costs(post=1, latency=10), 12),
        ([[[PUT, WAIT, PUT, WAIT]]], Costs(post=1, latency=10), 22),
        # The NIC sends the first sixteen while the last is being posted.
        ([[[17 * PUT, WAIT]]], Costs(post=10, message=1), 10 + 17),
        ([[[17 * PUT, WAIT]]], Costs(post=20, message=1), 2 * 20 + 1),
        # Blocks post side by side, but share the NIC.
        ([[[PUT, WAIT]] * 3], Costs(post=1, message=10), 31),
        # A kernel starts when the one before has ended, even with messages still on their way.
        ([[[17 * PUT], []], [[WAIT], [PUT, WAIT]]], Costs(post=1, latency=10), 13),
    ],
)
def test_a_replay_gives_the_time_worked_out_by_hand(trace, costs, wanted):
    assert messages.replay(trace, costs) == wanted


@pytest.mark.parametrize("events", [[WAIT], [PUT, WAIT, PUT]])
def test_a_replay_refuses_a_rank_that_does_not_receive_what_it_sends(events):
    with pytest.raises(jax_ep.Error, match="more messages than"):
        messages.replay([[events]], COSTS)


def page_rows(section):
    """The numbers in each row of that section's table."""
    text = (ROOT / "docs/projection.md").read_text().split(f"## {section}\n")[1].split("\n## ")[0]
    lines = re.findall(r"^\| \d.*", text.replace(",", ""), re.M)
    assert lines
    return [[float(number) for number in re.findall(r"[\d.]+", line)] for line in lines]


def test_the_page_has_these_counts():
    for row in page_rows("Counts"):
        tokens, ranks = map(int, row[:2])
        calls = [counted(ranks, tokens, call) for call in ON_THE_PAGE]
        assert row[2:] == [
            record(ranks, tokens).channels,
            *(each.messages for each in calls),
            *(round(each.bytes / each.messages / 1e3) for each in calls),
            *(each.posts_in_a_row for each in calls),
            *(each.latencies_in_a_row for each in calls),
            round(2 * buffer_bytes(ranks, tokens) / 1e6),
        ]


def test_the_page_has_these_times():
    for row in page_rows("Times"):
        traces = [record(int(row[1]), int(row[0])).traces[call] for call in ON_THE_PAGE]
        costs = [COSTS, COSTS._replace(post=2 * COSTS.post)]
        assert row[2:8] == [round(messages.replay(trace, c)) for c in costs for trace in traces]
