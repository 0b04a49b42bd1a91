"""The derivatives of dispatch and combine, which are each other.

Both come from one function, `sum over (t, k) of w[t, k] * x[t] . rows[row of (t, k)]`. Its gradient
for `rows` is dispatch, and for `x` it is combine. For `w` it is the dot products of the tokens with
the experts' output, which we call the weight gradients. The function is linear in each argument, so
these three give derivatives of any order. One dispatch can make rows and weight gradients together,
which is the backward pass of combine.

Tangents always travel uncompressed. So do cotangents, unless the call's spec has a `gradient_fp8`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jax_ep._src.backends.base import Array, MoveSpec, Routing
from jax_ep._src.common import checks
from jax_ep._src.common.errors import ArgumentError
from jax_ep._src.primitives import exchange


def or_zeros(tangents: Sequence[Array | None], primals: Sequence[Array]) -> list[Any]:
    return [
        ad.Zero(jax.typeof(primal).to_tangent_aval()) if tangent is None else tangent
        for tangent, primal in zip(tangents, primals, strict=True)
    ]


def dispatch_tangents(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    weighted: bool,
    wants_weight_grads: bool,
    **params: Any,
) -> list[Array | None]:
    """The tangents of the results of `dispatch_p`; None for a zero one."""
    routing, leaves, weights, expert_output = exchange.dispatch_operands(
        primals, weighted, wants_weight_grads
    )
    _, dleaves, dweights, dexpert_output = exchange.dispatch_operands(
        _nonzero(tangents), weighted, wants_weight_grads
    )
    given = [dx for dx in dleaves if dx is not None]
    if params["spec"].quantize and not given:
        return [None, None]
    params = _uncompressed(**params)
    if not (weighted or wants_weight_grads):
        sent = iter(exchange.dispatch(routing, given, **params) if given else [])
        return [None if dx is None else next(sent) for dx in dleaves]
    parts = [_rows_and_weight_grads(routing, dx, weights, expert_output, **params) for dx in given]
    parts.append(_rows_and_weight_grads(routing, leaves[0], dweights, dexpert_output, **params))
    found = [[part[i] for part in parts if part[i] is not None] for i in range(2)]
    drows, dweight_grads = (
        functools.reduce(ad.add_tangents, terms) if terms else None for terms in found
    )
    return [drows] * weighted + [dweight_grads] * wants_weight_grads


def _nonzero(tangents: Sequence[Any]) -> list[Any]:
    return [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]


def _uncompressed(spec: MoveSpec, **params: Any) -> dict[str, Any]:
    """The parameters of the calls that send tangents."""
    if spec.quantize:
        raise ArgumentError(
            "a dispatch with quantize= cannot be differentiated, since JAX would round its "
            "cotangents to FP8; pass wire= in its place, or put the call in a jax.custom_vjp"
        )
    # A tangent's weights may not be the ones that the plan has.
    spec = dataclasses.replace(
        spec.with_fp8(None), is_backward=False, has_planned_weights=False, nan_if_invalid=False
    )
    return {"spec": spec, **params}


def backward(**params: Any) -> dict[str, Any]:
    """The parameters of the calls that a transpose makes."""
    params = _uncompressed(**params)
    if fp8 := params["spec"].gradient_fp8:
        params["spec"] = dataclasses.replace(params["spec"].with_fp8(fp8), is_backward=True)
    return params


def _rows_and_weight_grads(
    routing: Routing, x: Array, weights: Array | None, expert_output: Array | None, **params: Any
) -> tuple[Any, Any]:
    """The weighted rows and the weight gradients. Each is None if its operand is."""
    if weights is None and expert_output is None:
        return None, None
    results = exchange.dispatch(routing, [x], weights, expert_output, **params)
    return None if weights is None else results[0], None if expert_output is None else results[-1]


def _dispatch_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[Sequence[Array], list[Any]]:
    results = exchange.dispatch_p.bind(*primals, **params)
    return results, or_zeros(dispatch_tangents(primals, tangents, **params), results)


def _dispatch_transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    weighted: bool,
    wants_weight_grads: bool,
    **params: Any,
) -> list[Any]:
    params = backward(**params)
    routing, leaves, weights, expert_output = exchange.dispatch_operands(
        operands, weighted, wants_weight_grads
    )
    cts = _nonzero(cotangents)
    ct_weight_grads = cts.pop() if wants_weight_grads else None
    ct_leaves: list[Array | None] = []
    for x, ct_rows in itertools.zip_longest(leaves, cts):
        terms = [(ct_rows, weights)] * (ct_rows is not None)
        terms += [(expert_output, ct_weight_grads)] * (ct_weight_grads is not None)
        if terms and ad.is_undefined_primal(x):
            checks.summable("x", x.aval, "its gradient")
            ct_leaves.append(exchange.combine(routing, terms, **params))
        else:
            ct_leaves.append(None)
    # The call is linear in the weights and the expert output only if the leaf is a known value.
    ct_rows = cts[0] if ad.is_undefined_primal(weights) else None
    ct_weight_grads = ct_weight_grads if ad.is_undefined_primal(expert_output) else None
    ct_expert_output, ct_weights = _rows_and_weight_grads(
        routing, leaves[0], ct_weight_grads, ct_rows, **params
    )
    return (
        [None] * len(routing)
        + ct_leaves
        + [ct_weights] * weighted
        + [ct_expert_output] * wants_weight_grads
    )


def _combine_jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    weighted: bool,
    has_addend: bool,
    **params: Any,
) -> tuple[Sequence[Array], list[Any]]:
    routing, terms, addend = exchange.combine_operands(primals, weighted, has_addend)
    y = exchange.combine(routing, terms, addend, **params)
    _, dterms, dy = exchange.combine_operands(_nonzero(tangents), weighted, has_addend)
    linear = []
    for (rows, weights), (drows, dweights) in zip(terms, dterms, strict=True):
        linear += [(drows, weights)] * (drows is not None)
        linear += [(rows, dweights)] * (dweights is not None)
    if linear:
        dy = exchange.combine(routing, linear, dy, **_uncompressed(**params))
    return [y], or_zeros([dy], [y])


def _combine_transpose(
    cotangents: Sequence[Any], *operands: Any, weighted: bool, has_addend: bool, **params: Any
) -> list[Any]:
    [ct_y] = _nonzero(cotangents)
    if ct_y is None:
        return [None] * len(operands)
    if params["spec"].shares_choices:  # No dispatch undoes such a combine.
        raise ArgumentError(
            "with spare=, the gradient of params has no gradient of its own; pass spare=0"
        )
    params = backward(**params)
    routing, terms, addend = exchange.combine_operands(operands, weighted, has_addend)
    of_rows, of_weights = (
        [i for i, term in enumerate(terms) if ad.is_undefined_primal(term[part])] for part in (0, 1)
    )
    ct_rows, ct_weights = {}, {}
    # One exchange serves one term's rows and another's weights.
    for i, j in itertools.zip_longest(of_rows, of_weights):
        if weighted:
            weights, expert_output = (
                None if i is None else terms[i][1],
                None if j is None else terms[j][0],
            )
            ct_rows[i], ct_weights[j] = _rows_and_weight_grads(
                routing, ct_y, weights, expert_output, **params
            )
        else:
            [ct_rows[i]] = exchange.dispatch(routing, [ct_y], **params)
    cts: list[Any] = [None] * len(routing)
    for i in range(len(terms)):
        cts += [ct_rows.get(i)] + [ct_weights.get(i)] * weighted
    return cts + [ct_y if ad.is_undefined_primal(addend) else None] * has_addend


ad.primitive_jvps[exchange.dispatch_p] = _dispatch_jvp
ad.primitive_transposes[exchange.dispatch_p] = _dispatch_transpose
ad.primitive_jvps[exchange.combine_p] = _combine_jvp
ad.primitive_transposes[exchange.combine_p] = _combine_transpose
