"""The cases by which a large job is compared with its peers and with our emulation of it."""

import dataclasses

from jax_ep._src.tools.bench import cases, routing
from jax_ep._src.tools.bench.options import Options
from jax_ep._src.tools.bench.report import Run

CASES = {"fp8-dispatch-alone": cases.fp8_dispatch_alone, "plain-combine": cases.plain_combine}

# The largest comes first, so that the others fit in the same symmetric heap.
_TOKENS = [4096, 128, 1]
# H, E and K.
_SHAPE = (7168, 256, 8)
# The uneven routings need more nodes than a token goes to.
_NODES_FOR_UNEVEN_ROUTING = 8


def that_fit(options: Options, tested: Run) -> list[Options]:
    """They fit a job of several GPUs that has just run the largest of them, as by default."""
    is_largest = (tested.hidden, tested.experts, tested.top_k, tested.tokens) == (
        *_SHAPE,
        _TOKENS[0],
    )
    if not is_largest or tested.ranks == 1 or tested.experts % tested.ranks:
        return []
    even = dataclasses.replace(
        options, shapes=options.shapes[-1:], tokens=_TOKENS, routing=["uniform"]
    )
    nodes = tested.num_nodes or 1
    if nodes < _NODES_FOR_UNEVEN_ROUTING or tested.ranks != nodes * routing.RANKS_A_NODE:
        return [even]
    return [even, dataclasses.replace(even, tokens=_TOKENS[:1], routing=[*routing.BY_NODE])]
