"""Reads from the trace of `expert_fn` which collectives its rows go through.

A `psum` over a tensor axis is right only if the devices along that axis hold different parts of
the experts and the same tokens. JAX's types say that a value differs along an axis, but not whether
the experts or the tokens make it differ, and `check_vma=False` turns them off.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

# These primitives name a mesh axis, but send nothing along it.
_SILENT = ("axis_index", "pvary", "preduced", "reduced_vary_cast", "vary_unreduced_cast")


class Origin(NamedTuple):
    """Where a value comes from."""

    from_rows: bool = False  # The plan counts as rows.
    # Along these axes, each device has computed it from its own part of the experts or of a row.
    cut: frozenset[str] = frozenset()


@dataclasses.dataclass
class Usage:
    """The mesh axes along which `expert_fn` does each of these things with its rows."""

    joins: set[str] = dataclasses.field(default_factory=set)  # It puts the devices' parts together.
    scatters: set[str] = dataclasses.field(default_factory=set)  # So that each gets a slice.
    permutes: set[str] = dataclasses.field(default_factory=set)  # By passing them on, as in a ring.
    sums_wholes: set[str] = dataclasses.field(default_factory=set)
    # It sends the rows before it joins anything, and so takes care of different tokens itself.
    moves: set[str] = dataclasses.field(default_factory=set)
    # Its result may still differ for the same token.
    differs: set[str] = dataclasses.field(default_factory=set)


def axes_used(jaxpr: Any, silent: Sequence[str] = _SILENT) -> set[str]:
    """The axes that a jaxpr has a collective over. Its effects would miss `ppermute`."""
    own = (_axes(one) for one in jaxpr.eqns if one.primitive.name not in silent)
    ours = (getattr(one.params.get("group"), "axes", ()) for one in jaxpr.eqns)  # Our own calls.
    bodies = (body for one in jaxpr.eqns for body in jaxprs_in_params(one.params))
    return set().union(*own, *ours, *(axes_used(body, silent) for body in bodies))


def depends_on_rank(jaxpr: Any) -> set[str]:
    """The axes that a jaxpr has a collective over, or reads its index along."""
    return axes_used(jaxpr, _SILENT[1:])


def usage(jaxpr: Any, inputs: Sequence[Origin], token_axes: Sequence[str]) -> Usage:
    """What a jaxpr does with inputs of those origins, if `token_axes` split the tokens."""
    found = Usage()

    def follow(jaxpr: Any, inputs: Sequence[Origin]) -> list[Origin]:
        known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
        for equation in jaxpr.eqns:
            results = apply(equation, [known.get(id(x), Origin()) for x in equation.invars])
            known.update(zip(map(id, equation.outvars), results, strict=True))
        return [known.get(id(x), Origin()) for x in jaxpr.outvars]

    def apply(equation: Any, operands: list[Origin]) -> list[Origin]:
        name, axes, origin = equation.primitive.name, _axes(equation), _union(operands)
        if name == "axis_index":
            origin = Origin(cut=axes.difference(token_axes))
        elif axes and name not in _SILENT:
            origin = communicate(name, axes, origin, equation.invars[0].aval.ndim)
        results = call(equation, operands) or [origin] * len(equation.outvars)
        if name not in ("scan", "while"):
            return results
        # A loop's operand that has the type of a result may be its carry.
        outputs = list(zip(equation.outvars, results, strict=True))
        for i, x in enumerate(equation.invars):
            operands[i] = _union([operands[i], *(one for y, one in outputs if y.aval == x.aval)])
        return call(equation, operands)

    def call(equation: Any, operands: list[Origin]) -> list[Origin]:
        """A body takes an equation's last operands. A kernel, which takes more, may mix them."""
        alternatives = []
        for body in jaxprs_in_params(equation.params):
            skipped, mixed = len(operands) - len(body.invars), [_union(operands)] * len(body.invars)
            results = follow(body, operands[skipped:] if skipped >= 0 else mixed)
            alternatives += [results] * (len(results) == len(equation.outvars))
        return [_union(each) for each in zip(*alternatives, strict=True)]

    def communicate(name: str, axes: frozenset[str], origin: Origin, ndim: int) -> Origin:
        sums = "psum" in name or "reduce_scatter" in name
        scatters = "reduce_scatter" in name or "all_to_all" in name
        # A scalar, such as an amax, belongs to no token.
        if origin.from_rows and ndim:
            parts, wholes = axes & origin.cut, axes - origin.cut if ndim > 1 else set()
            found.joins |= parts
            found.scatters |= parts if scatters else set()
            found.permutes |= parts if name == "ppermute" else set()
            found.sums_wholes |= wholes if sums else set()
            found.moves |= set() if sums or name in ("pmax", "pmin") else wholes - found.joins
        if name == "ppermute":
            return origin
        return origin._replace(cut=origin.cut | axes if scatters else origin.cut - axes)

    found.differs = set(follow(jaxpr, inputs)[0].cut)
    return found


def _union(origins: Sequence[Origin]) -> Origin:
    return Origin(any(x.from_rows for x in origins), frozenset().union(*(x.cut for x in origins)))


def _axes(equation: Any) -> frozenset[str]:
    named = equation.params.get("axes", equation.params.get("axis_name"))
    return frozenset(a for a in (named if isinstance(named, tuple) else [named]) if type(a) is str)
