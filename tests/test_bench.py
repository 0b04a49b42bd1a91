"""jax-ep bench. Nothing here depends on how fast anything is."""

import re

import pytest

import jax_ep
from jax_ep._src.bench import cases, timing
from jax_ep._src.bench.workload import Workload
from tests.commands import JAX_EP, needs_gpu, run
from tests.job import Job


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=needs_gpu)])
def test_it_prints_a_time_and_a_floor_for_every_case(platform):
    sizes = ["--tokens", 5, "--hidden", 64, "--experts", 7, "--top-k", 2]
    output = run(*JAX_EP, "bench", "-n", 2, "--platform", platform, *sizes)
    assert f"backend {'host' if platform == 'cpu' else 'cuda'}" in output
    for name in ["dispatch", "combine", "round trip", "forward + backward", "free exchange"]:
        assert re.search(re.escape(name) + r"( +[\d,.]+){3}\n", output), output


@pytest.mark.parametrize("index", range(5))
def test_one_wrong_token_fails_the_case(monkeypatch, index):
    job = Job("host", 2)
    work = Workload(2, tokens=40, hidden=16, experts=4, top_k=2)
    right = jax_ep.dispatch
    monkeypatch.setattr(jax_ep, "dispatch", lambda x, *a, **k: right(x.at[3].set(x[4]), *a, **k))
    monkeypatch.setattr(timing, "_LOOP_SECONDS", 1e-9)
    with pytest.raises(jax_ep.Error, match="gave a wrong result on rank"):
        timing.measure(job.mesh, cases.cases(work)[index], timing.on_ranks(job.mesh, work.data)())
