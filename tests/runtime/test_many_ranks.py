"""Groups of more ranks than the suite has devices. The network between nodes reorders messages."""

import sys

import pytest

from tests.support.commands import run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "per_node"),
    [
        (256, 8),
        (64, 8),
        # In a node of more ranks than K, a token has an inbox for each choice, not for each rank.
        (24, 24),
        (48, 24),
    ],
)
def test_round_trips_and_their_gradients_are_exact(ranks, per_node):
    """In one node, the first size takes a direct combine."""
    command = [sys.executable, "-m", "tests.runtime.many_ranks", per_node, 3, 40]
    output = run(*command, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(ranks))
    assert f"{ranks} ranks are right" in output
