"""`stats`: what the kernels have counted."""

import dataclasses
from typing import Any

import numpy as np

from jax_ep._src import checks, runtime
from jax_ep._src.group import AxisName


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts since `init` or the last reset, with a row for each of this process's N ranks.

    Attributes:
      devices: those of the rows, in the order of the mesh.
      ranks: `[N]`, their ranks.
      wait_seconds: `[N, R]`, how long each has waited for each rank of its group.
      expert_rows: `[N, L]`, the rows that plans have given each of its experts, after drops.
      num_excluded: `[N]`, its choices that a combine left out because their rank was excluded.
    """

    devices: tuple[Any, ...]
    ranks: np.ndarray
    wait_seconds: np.ndarray
    expert_rows: np.ndarray
    num_excluded: np.ndarray


def stats(*, axis_name: AxisName | None = None, reset: bool = False) -> Stats:
    """Waits for this process's calls, and says where their time and their rows went.

    Args:
      axis_name: which group, if `init` was called for several axes.
      reset: the counts then start again from zero.
    """
    reset = checks.flag("reset", reset)
    with runtime.settled("stats"):
        connection = runtime.connection_for("stats", axis_name)
        connection.require_native("stats")
        circles = [monitor.circle for monitor in connection.monitors]
        local = sorted(
            ((circle, rank) for circle in circles for rank in circle.endpoints),
            key=lambda pair: pair[0].positions[pair[1]],
        )
        tallies = [circle.endpoints[rank].tally(reset) for circle, rank in local]

    def table(rows: list[list[int]], width: int) -> np.ndarray:
        padded = [row + [0] * (width - len(row)) for row in rows]
        return np.array(padded, np.int64).reshape(len(rows), width)

    experts = max((len(rows) for _, rows, _ in tallies), default=0)
    return Stats(
        tuple(circle.devices[rank] for circle, rank in local),
        np.array([rank for _, rank in local], np.int64),
        table([waited for waited, _, _ in tallies], connection.group.ranks) / 1e9,
        table([rows for _, rows, _ in tallies], experts),
        np.array([excluded for _, _, excluded in tallies], np.int64),
    )
