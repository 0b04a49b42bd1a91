"""The counts of messages between nodes, and the times that are projected from them."""

import functools
import re

import numpy as np
import pytest

import jax_ep
from jax_ep._src.common import native
from jax_ep._src.tools.bench import routing
from jax_ep._src.tools.bench.workload import Workload
from jax_ep._src.tools.doctor import messages
from jax_ep._src.tools.doctor.messages import Costs
from jax_ep._src.tools.doctor.projection import COSTS
from tests.support import counts
from tests.support.commands import ROOT
from tests.support.job import Job

SHAPE = routing.Shape("deepseek", 7168, 256, 8)
CHANNELS = 32


def record(ids, per_node, rank=0, channels=CHANNELS):
    nodes = [index // per_node for index in range(len(ids))]
    sizes = {"experts": SHAPE.experts, "hidden": SHAPE.hidden}
    return messages.record(ids, nodes, rank=rank, channels=channels, **sizes)


@functools.cache
def traces(ranks, tokens):
    return record(routing.choose("uniform", SHAPE, (ranks, tokens), SHAPE.experts // ranks), 8)


@functools.cache
def counted(ranks, tokens, call):
    return messages.count(traces(ranks, tokens)[call])


@pytest.mark.parametrize(
    ("tokens", "hidden", "per_node", "channels"),
    [(3, 40, 1, 8), (128, 7168, 2, 16), (1024, 256, 2, 16), (600, 520, 4, 3)],
)
def test_a_running_job_makes_the_counted_puts(
    monkeypatch, tmp_path, tokens, hidden, per_node, channels
):
    monkeypatch.setenv("_JAX_EP_TEST_NETWORK_LOG", str(tmp_path))
    sizes = {"max_tokens": tokens, "hidden": hidden, "top_k": 8}
    job = Job("host", ranks_per_node=per_node, num_sms=channels, **sizes)
    ids = job.ids(tokens, 8, counts.EXPERTS)
    logs = [tmp_path / str(rank) for rank in range(job.size)]
    for log in logs:
        log.write_text("")  # So far it lists init's checks of the links.
    counts.run_calls(job, ids, hidden)
    for rank, log in enumerate(logs):
        found = [tuple(map(int, line.split())) for line in log.read_text().splitlines()]
        assert sorted(found) == sorted(counts.counted_puts(ids, hidden, rank, channels))


@pytest.mark.parametrize(("tokens", "measured"), [(128, 80_303_872), (4096, 2_558_625_664)])
def test_the_bytes_are_those_that_an_h100_sent(tokens, measured):
    """`jax-ep bench -n 8 --ranks-per-node 2` measured them, on 16 SMs a rank."""
    work = Workload(8, tokens, SHAPE)
    ranks = [record(ids, 2, rank, channels=16) for ids in work.ids for rank in range(8)]
    sent = [messages.count(rank[call]).bytes for rank in ranks for call in ("dispatch", "combine")]
    assert sum(sent) == measured * work.links


@pytest.mark.parametrize(
    ("ranks", "tokens", "tiles", "latencies"),
    [
        # These are a channel's tiles in a dispatch, in an FP8 dispatch and in a combine.
        (16, 128, (1, 1, 2), (1, 1, 2)),
        (64, 128, (2, 1, 4), (1, 1, 3)),
        (256, 128, (2, 1, 4), (1, 1, 3)),
        (16, 4096, (15, 8, 13), (8, 5, 8)),
        (64, 4096, (15, 8, 43), (8, 5, 23)),
        (256, 4096, (43, 22, 128), (22, 12, 65)),
    ],
)
def test_the_counts_are_what_the_tiles_imply(ranks, tokens, tiles, latencies):
    """To each other node, a channel sends its tiles, a handshake, and the weights or the plan."""
    others = ranks // 8 - 1
    for call, steps, crossings in zip(traces(ranks, tokens), tiles, latencies, strict=True):
        found = counted(ranks, tokens, call)
        has_large_plan = tokens == 4096 and call != "combine"  # Only channel 0 sends that.
        each = CHANNELS * (steps + 1) + (1 if has_large_plan else CHANNELS)
        assert found.messages == others * each
        assert found.posts_in_a_row == others * (steps + 2)
        assert found.latencies_in_a_row == crossings


def test_as_many_tiles_are_empty_as_chance_predicts():
    """A tile of this combine is one token, which may have chosen none of a node's 8 experts."""
    found, openings = counted(256, 4096, "combine"), 2 * 31 * CHANNELS
    chance = np.prod([(248 - k) / (256 - k) for k in range(8)])
    assert (found.empty - openings) / (found.messages - openings) == pytest.approx(chance, 0.01)


PUT, WAIT = (1000, 1), None


@pytest.mark.parametrize(
    ("trace", "costs", "wanted"),
    [
        ([[[PUT, WAIT]]], Costs(1, 2, 4, 125), 1 + 8 + 4),
        ([[[PUT, WAIT]]], Costs(1, 20, 4, 125), 1 + 20 + 4),
        # A block's posts take turns, and the latencies of its messages overlap.
        ([[[PUT, PUT, WAIT, WAIT]]], Costs(post=1, latency=10), 12),
        ([[[PUT, WAIT, PUT, WAIT]]], Costs(post=1, latency=10), 22),
        # Blocks post side by side, but share the NIC.
        ([[[PUT, WAIT]] * 3], Costs(post=1, message=10), 31),
        # A kernel starts when the one before has ended, even with messages still on their way.
        ([[[PUT, PUT], [PUT]], [[WAIT, WAIT], [PUT, WAIT, WAIT]]], Costs(post=1, latency=10), 13),
    ],
)
def test_a_replay_gives_the_time_worked_out_by_hand(trace, costs, wanted):
    assert messages.replay(trace, costs) == wanted


@pytest.mark.parametrize("events", [[WAIT], [PUT, PUT, WAIT]])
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
        both = [counted(ranks, tokens, call) for call in ("FP8 dispatch", "combine")]
        nodes = [[rank // 8 for rank in range(ranks)]]
        layout = native.load("host").Layout(nodes, CHANNELS, tokens, 8, 2 * SHAPE.hidden, False)
        assert row[2:] == [
            *(each.messages for each in both),
            *(round(each.bytes / each.messages / 1e3, 1) for each in both),
            *(each.posts_in_a_row for each in both),
            *(each.latencies_in_a_row for each in both),
            round(2 * layout.total_bytes / 1e6),
        ]


def test_the_page_has_these_times():
    for row in page_rows("Times"):
        both = [traces(int(row[1]), int(row[0]))[call] for call in ("FP8 dispatch", "combine")]
        costs = [COSTS, COSTS._replace(post=2 * COSTS.post)]
        assert row[2:6] == [round(messages.replay(trace, c)) for c in costs for trace in both]
