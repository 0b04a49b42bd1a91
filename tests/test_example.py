"""examples/train_moe.py follows the dense model."""

import re
import sys

import pytest

from tests.commands import JAX_EP, needs_gpu, run


@pytest.mark.parametrize(
    ("name", "steps"), [("host", 40), pytest.param("cuda", 300, marks=needs_gpu)]
)
@pytest.mark.parametrize("across_nodes", [False, True])
def test_it_learns_as_the_dense_model_does(name, steps, across_nodes, tmp_path):
    on_gpu = name == "cuda"
    start = [*JAX_EP, "launch", "-n", 8] if on_gpu else [sys.executable]
    options = ["--steps", steps, "--backend", name, "--compare", "--plot", tmp_path / "loss.png"]
    options += ["--ranks-per-node", 2] * across_nodes
    output = run(*start, "examples/train_moe.py", *options, JAX_PLATFORMS="cpu")
    print(output[-400:])
    first, last = map(float, re.search(r"from ([\d.]+) to ([\d.]+)", output).groups())
    assert last < 0.6 * first
    assert f"8 ranks, {name} backend{', each group across 2 nodes' * across_nodes}: 100%" in output
    assert float(re.search(r"at most (\S+) in the first 10 steps", output)[1]) < 1e-4
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
