"""Dispatch and combine, which differentiate into each other.

Both are slices of one form, `sum over (t, k) of w[t, k] * x[t] . rows[row of (t, k)]`. Its gradient
for `rows` is dispatch, for `x` combine, and for `w` the dots of `x` with a "probe" of rows. The
form is linear in each of the three, so these close under differentiation to any order. Dispatch can
take the dots in the same exchange as it makes rows, which is the backward pass of combine.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_ep._src import checks
from jax_ep._src.backends.base import Array, Backend, MoveSpec, Routing, split_routing
from jax_ep._src.primitives.define import ArrayType, define

# The rows of a combine, and their weights or None.
Term = tuple[Any, Any]


def dispatch(
    routing: Routing, x: Array, weights: Array | None, probe: Array | None, **params: Any
) -> tuple[Any, Any]:
    """(rows, dots). There are dots if there is a probe, and then rows only if there are weights."""
    weighted, probed = weights is not None, probe is not None
    if x.size == 0 or params["spec"].capacity == 0:
        return jnp.zeros_like(x, shape=(params["spec"].capacity, x.shape[1])), None
    extras = [extra for extra in (weights, probe) if extra is not None]
    results = dispatch_p.bind(*routing, x, *extras, weighted=weighted, probed=probed, **params)
    return _unpack(results, weighted or not probed, probed)


def combine(routing: Routing, terms: Sequence[Term], **params: Any) -> Array:
    """The sum of the terms' combines. Either all terms have weights or none has.

    A tangent has a term for the rows and one for the weights. Kept in one equation, they transpose
    to one dispatch.
    """
    rows, tokens = terms[0][0], routing.row_of.shape[1]
    if rows.size == 0 or tokens == 0:
        return jnp.zeros_like(rows, shape=(tokens, rows.shape[1]))
    operands = [operand for term in terms for operand in term if operand is not None]
    return combine_p.bind(*routing, *operands, weighted=terms[0][1] is not None, **params)[0]


def nonzero(tangent: Any) -> Any:
    return None if isinstance(tangent, ad.Zero) else tangent


def or_zero(tangent: Array | None, primal: Array) -> Any:
    return ad.Zero(jax.typeof(primal).to_tangent_aval()) if tangent is None else tangent


def _unpack(values: Sequence[Any], has_first: bool, has_second: bool) -> tuple[Any, Any]:
    return values[0] if has_first else None, values[-1] if has_second else None


def _terms(operands: Sequence[Any], weighted: bool) -> list[Term]:
    if weighted:
        return list(zip(operands[::2], operands[1::2], strict=True))
    return [(rows, None) for rows in operands]


def _dispatch_types(
    *avals: Any, spec: MoveSpec, weighted: bool, probed: bool, **_: Any
) -> list[ArrayType]:
    routing, (x, *_extras) = split_routing(avals)
    rows: list[ArrayType] = [((spec.capacity, x.shape[1]), x.dtype)]
    dots: list[ArrayType] = [(routing.rank_of.shape, jnp.float32)]
    return rows * (weighted or not probed) + dots * probed


def _dispatch_lowering(
    backend: Backend, *operands: Array, spec: MoveSpec, weighted: bool, probed: bool
) -> Sequence[Array]:
    routing, (x, *extras) = split_routing(operands)
    return backend.dispatch(routing, x, *_unpack(extras, weighted, probed), spec)


def dispatch_tangents(
    routing: Routing,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    weighted: bool,
    probed: bool,
    **params: Any,
) -> list[Array | None]:
    """The tangents of (rows, dots); None for a zero one."""
    x, *extras = primals
    dx, *dextras = map(nonzero, tangents)
    parts = []
    if dx is not None:
        parts.append(dispatch(routing, dx, *_unpack(extras, weighted, probed), **params))
    if any(dextra is not None for dextra in dextras):
        parts.append(dispatch(routing, x, *_unpack(dextras, weighted, probed), **params))
    found = [[part[i] for part in parts if part[i] is not None] for i in range(2)]
    return [functools.reduce(ad.add_tangents, terms) if terms else None for terms in found]


def _dispatch_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, weighted: bool, probed: bool, **params: Any
) -> tuple[Sequence[Array], list[Any]]:
    params |= {"weighted": weighted, "probed": probed}
    results = dispatch_p.bind(*primals, **params)
    drows, ddots = dispatch_tangents(*split_routing(primals), split_routing(tangents)[1], **params)
    dresults = [drows] * (weighted or not probed) + [ddots] * probed
    return results, [or_zero(d, result) for d, result in zip(dresults, results, strict=True)]


def _dispatch_transpose(
    cotangents: Sequence[Any], *operands: Any, weighted: bool, probed: bool, **params: Any
) -> list[Any]:
    routing, (x, *extras) = split_routing(operands)
    weights, probe = _unpack(extras, weighted, probed)
    ct_rows, ct_dots = _unpack([nonzero(ct) for ct in cotangents], weighted or not probed, probed)
    ct_x = ct_weights = ct_probe = None
    if ad.is_undefined_primal(x):
        checks.summable("x", x.aval, "its gradient")
        terms = [(ct_rows, weights)] * (ct_rows is not None)
        terms += [(probe, ct_dots)] * (ct_dots is not None)
        ct_x = combine(routing, terms, **params) if terms else None
    else:
        ct_rows = ct_rows if ad.is_undefined_primal(weights) else None
        ct_dots = ct_dots if ad.is_undefined_primal(probe) else None
        if ct_rows is not None or ct_dots is not None:
            ct_probe, ct_weights = dispatch(routing, x, ct_dots, ct_rows, **params)
    return [None] * len(routing) + [ct_x] + [ct_weights] * weighted + [ct_probe] * probed


def _combine_types(*avals: Any, **_: Any) -> list[ArrayType]:
    routing, (rows, *_others) = split_routing(avals)
    return [((routing.rank_of.shape[0], rows.shape[1]), rows.dtype)]


def _combine_lowering(
    backend: Backend, *arrays: Array, spec: MoveSpec, weighted: bool
) -> list[Array]:
    routing, operands = split_routing(arrays)
    sums = [backend.combine(routing, *term, spec) for term in _terms(operands, weighted)]
    return [functools.reduce(jnp.add, sums)]


def _combine_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, weighted: bool, **params: Any
) -> tuple[Sequence[Array], list[Any]]:
    [y] = combine_p.bind(*primals, weighted=weighted, **params)
    routing, operands = split_routing(primals)
    dterms = _terms([nonzero(tangent) for tangent in split_routing(tangents)[1]], weighted)
    terms = []
    for (rows, weights), (drows, dweights) in zip(_terms(operands, weighted), dterms, strict=True):
        terms += [(drows, weights)] * (drows is not None)
        terms += [(rows, dweights)] * (dweights is not None)
    return [y], [or_zero(combine(routing, terms, **params) if terms else None, y)]


def _combine_transpose(
    cotangents: Sequence[Any], *arrays: Any, weighted: bool, **params: Any
) -> list[Any]:
    ct_y, (routing, operands) = nonzero(cotangents[0]), split_routing(arrays)
    results: list[Any] = [None] * len(operands)
    linear = [i for i, x in enumerate(operands) if ct_y is not None and ad.is_undefined_primal(x)]
    if not weighted:
        for i in linear:
            results[i], _ = dispatch(routing, ct_y, None, None, **params)
        return [None] * len(routing) + results
    # Rows are at even places and their weights follow. One exchange serves one of each.
    of_rows, of_weights = [i for i in linear if i % 2 == 0], [i for i in linear if i % 2 == 1]
    for i, j in itertools.zip_longest(of_rows, of_weights):
        weights = None if i is None else operands[i + 1]
        probe = None if j is None else operands[j - 1]
        for place, ct in zip(
            (i, j), dispatch(routing, ct_y, weights, probe, **params), strict=True
        ):
            if place is not None:
                results[place] = ct
    return [None] * len(routing) + results


dispatch_p = define("dispatch", _dispatch_types, _dispatch_lowering)
ad.primitive_jvps[dispatch_p] = _dispatch_jvp
ad.primitive_transposes[dispatch_p] = _dispatch_transpose

combine_p = define("combine", _combine_types, _combine_lowering)
ad.primitive_jvps[combine_p] = _combine_jvp
ad.primitive_transposes[combine_p] = _combine_transpose
