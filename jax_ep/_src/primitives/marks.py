"""The marks at the two ends of an overlap region, in which a call runs beside other work.

A start marks the call's operands and then binds the whole call; a finish marks its results. A mark
is the identity, and transposes to the other kind. So the backward pass has the mirrored region, and
the calls' own rules need to know nothing of it.
"""

from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_ep._src.backends import overlap
from jax_ep._src.backends.base import Array
from jax_ep._src.common import compat
from jax_ep._src.common.group import Group


def opening(group: Group, *operands: Array | None) -> list[Any]:
    """Marks the operands of a start. None stays None."""
    return [x if x is None else mark_p.bind(x, group=group, opens=True) for x in operands]


def closing(group: Group, *results: Array) -> list[Array]:
    """Marks the results for a finish. They must be the call's own, and still be unused."""
    return [mark_p.bind(x, group=group, opens=False) for x in results]


def _lower(_: Any, x: Any, *, group: Group, opens: bool) -> list[Any]:
    if group.backend != "cuda":
        return [x]
    if opens:
        return [overlap.open_at(x)]
    overlap.close_at(x)
    return [x]


def _transpose(cotangent: Array, _: Any, *, group: Group, opens: bool) -> list[Array]:
    return [mark_p.bind(cotangent, group=group, opens=not opens)]


# A mark takes one array, so that it keeps nothing alive that the call's derivative does not need.
mark_p = Primitive("jax_ep_mark")
mark_p.def_abstract_eval(lambda aval, **_: aval)
mark_p.def_impl(lambda x, **_: x)
ad.deflinear2(mark_p, _transpose)
batching.defvectorized(mark_p)
compat.register_lowering_in_place(mark_p, _lower)
