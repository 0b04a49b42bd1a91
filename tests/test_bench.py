"""jax-ep bench and jax-ep selftest. Nothing here depends on how fast anything is."""

import re

import jax
import pytest

import jax_ep
from jax_ep._src import cli
from jax_ep._src.bench import cases, timing
from jax_ep._src.bench.workload import Workload
from tests.commands import JAX_EP, needs_gpu, run
from tests.job import Job

SMALL = ["--tokens", 20, "--hidden", 256, "--experts", 7, "--top-k", 2]


def flags(platform):
    """On the CPU, optimising these small programs takes longer than running them."""
    return {"XLA_FLAGS": "--xla_backend_optimization_level=0"} if platform == "cpu" else {}


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=needs_gpu)])
def test_it_prints_a_time_and_a_floor_for_every_case(platform):
    output = run(
        *JAX_EP,
        "bench",
        "-n",
        2,
        "--platform",
        platform,
        "--ranks-per-node",
        1,
        *SMALL,
        **flags(platform),
    )
    assert re.search(r"sends [\d,]+ bytes between nodes.* and [\d,]+ of metadata", output)
    assert f"backend {'host' if platform == 'cpu' else 'cuda'}" in output
    for name in ["dispatch", "combine", "round trip", "forward + backward", "free exchange"]:
        assert re.search(re.escape(name) + r"( +[\d,.]+){3}\n", output), output


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=needs_gpu)])
def test_selftest_passes_across_nodes_and_prints_the_bandwidth(platform):
    options = ["-n", 3, "--platform", platform, "--ranks-per-node", 2]
    output = run(*JAX_EP, "selftest", *options, *SMALL, **flags(platform))
    assert re.search(
        r"3 ranks as 2 nodes.*were exact.*combine( +[\d,.]+){3}\n.*Passed", output, re.S
    )


def test_selftest_joins_a_job_that_a_scheduler_started(monkeypatch, capsys):
    joined = []
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "16")
    monkeypatch.setattr(jax.distributed, "initialize", lambda: joined.append(True))
    monkeypatch.setattr(timing, "_LOOP_SECONDS", 1e-9)
    assert cli.main(["selftest", *map(str, SMALL)]) == 0
    assert joined
    assert "8 ranks on cpu" in capsys.readouterr().out


def test_selftest_fails_on_one_wrong_value(monkeypatch, capsys):
    right = jax_ep.combine
    monkeypatch.setattr(cli, "_join_cluster", lambda _: True)
    monkeypatch.setattr(jax_ep, "combine", lambda *args: right(*args).at[0, 5].add(1))
    assert cli.main(["selftest", *map(str, SMALL)]) != 0
    assert "got wrong values" in capsys.readouterr().err


@pytest.mark.parametrize("index", range(5))
def test_one_wrong_token_fails_the_case(monkeypatch, index):
    job = Job("host", 2)
    work = Workload(2, tokens=40, hidden=16, experts=4, top_k=2)
    right = jax_ep.dispatch
    monkeypatch.setattr(jax_ep, "dispatch", lambda x, *a, **k: right(x.at[3].set(x[4]), *a, **k))
    monkeypatch.setattr(timing, "_LOOP_SECONDS", 1e-9)
    with pytest.raises(jax_ep.Error, match="gave a wrong result on rank"):
        timing.measure(job.mesh, cases.cases(work)[index], timing.on_ranks(job.mesh, work.data)())
