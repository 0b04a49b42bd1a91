"""`balance`: checks its arguments, and has the slots of the ranks that are left packed."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_ep._src.balancing import packing, placement, repacking
from jax_ep._src.balancing.placement import Placement
from jax_ep._src.common import checks, native
from jax_ep._src.common.errors import ArgumentError, ArgumentTypeError


def balance(
    loads: ArrayLike,
    *,
    ranks: int,
    spare: int = 1,
    copies: int = 1,
    excluded: int | Iterable[int] = (),
    previous: Placement | None = None,
) -> Placement:
    """Places the experts, and copies of the busiest, so that all ranks get about the same load.

    It runs on the host, and gives the same on every process for the same arguments.

    Args:
      loads: `[E]`, how often each expert was chosen, in any unit.
      ranks: R, with the excluded ones.
      spare: each rank gets `ceil(E / R) + spare` slots. With 0 the experts only change places,
        if R divides E.
      copies: every expert is on at least so many different ranks, not counting excluded ones.
      excluded: ranks that keep their slots, so that no shape changes, but get no choices.
      previous: a placement with the same slots. Few of them change, and the fullest rank gets at
        most 1% more load than it would without this.
    """
    limits = native.limits()
    ranks = checks.integer("ranks", ranks, 1, limits.MAX_RANKS)
    units = packing.in_units(_loads(loads))
    each = -(-len(units) // ranks) + checks.integer("spare", spare, 0)
    if ranks * each > limits.MAX_EXPERTS:
        raise ArgumentError(
            f"{ranks} ranks with {each} slots each make {ranks * each}, but the limit is "
            f"{limits.MAX_EXPERTS}; pass a smaller spare, or fewer experts"
        )
    live = np.delete(np.arange(ranks), placement.checked_ranks("excluded", excluded, ranks))
    copies = checks.integer("copies", copies, 1)
    _require_room(len(units), copies, len(live), each, spare)

    table, shares = np.zeros((2, ranks, each), np.int64)
    if previous is None:
        table[live], sizes = packing.pack(units, len(live), each, copies)
    else:
        placement.require_alike(previous, len(units), table.size)
        previous = placement.require_on_host("previous", previous)
        table[:] = previous.experts.reshape(table.shape)
        is_used = placement.shares_of(previous).reshape(table.shape) > 0
        earlier = np.where(is_used, table, repacking.FREE)[live]
        table[live], sizes = repacking.repack(earlier, units, copies)
    shares[live] = sizes + 1
    return placement.from_shares(table, shares)


def _require_room(experts: int, copies: int, live: int, each: int, spare: int) -> None:
    if copies > live:
        raise ArgumentError(
            f"copies is {copies}, but {live} ranks are not excluded; pass fewer copies, or exclude "
            "fewer ranks"
        )
    if (missing := -(-experts * copies // live) - each) > 0:
        raise ArgumentError(
            f"{experts} experts with copies={copies} need {experts * copies} slots, but the {live} "
            f"ranks that are not excluded have {live * each}; pass spare >= {spare + missing}"
            + ", or fewer copies"
            * (copies > 1)
        )


def _loads(loads: Any) -> np.ndarray:
    if isinstance(loads, jax.core.Tracer):
        raise ArgumentTypeError(
            "loads is a traced value, but balance() runs on the host; call it outside jit, and "
            "pass the placement in as an argument"
        )
    try:
        values = np.asarray(loads).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"loads is {loads!r}; pass an array of real numbers") from None
    if values.ndim != 1 or values.size == 0:
        raise ArgumentError(f"loads has shape {values.shape}; pass one number for each expert")
    for expert in np.flatnonzero(~np.isfinite(values) | (values < 0)):
        raise ArgumentError(f"loads[{expert}] is {values[expert]}; pass finite loads of 0 or more")
    return values
