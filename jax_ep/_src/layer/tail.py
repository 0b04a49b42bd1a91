"""Leaves the tail of the rows unwritten if the jaxpr of `expert_fn` shows that nothing reads it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jax_ep._src.backends.base import Array, MoveSpec, Tree
from jax_ep._src.common import compat
from jax_ep._src.experts import operands
from jax_ep._src.experts.forms import Form
from jax_ep._src.layer import tracing
from jax_ep._src.layer.tokens import checks_vma
from jax_ep._src.ops.plan import Plan

Experts = Callable[[Tree, Tree, Plan], Array]

# A variable holds rows whose tail may be anything, the plan's group sizes, or neither (None).
_ROWS, _SIZES = "rows", "sizes"
Kinds = list[str | None]


def trace(
    layer: Callable[..., Array], experts: Experts, *arguments: Tree
) -> tuple[tracing.Program, list[Any]]:
    """Traces `layer(experts, *arguments)`, whose exchanges then zero the tail only if they must."""
    # JAX's checks for NaN and infinity would report what an unwritten tail holds.
    needs_zeros = jax.debug_nans.value or jax.debug_infs.value

    def inspected(params: Tree, rows: Tree, plan: Plan) -> Array:
        nonlocal needs_zeros
        # JAX caches traces by the function object, so each trace gets a new one.
        program, captured = tracing.trace(lambda *xs: experts(*xs), params, rows, plan)
        kinds: Kinds = [None] * len(jax.tree.leaves(params))
        kinds += [_ROWS] * len(jax.tree.leaves(rows))
        kinds += [_SIZES if x is plan.group_sizes else None for x in jax.tree.leaves(plan)]
        needs_zeros = needs_zeros or _follow(program.jaxpr, kinds, plan.group_sizes) != [_ROWS]
        return program(captured, params, rows, plan)

    program, captured = tracing.trace(lambda *xs: layer(inspected, *xs), *arguments)
    return program if needs_zeros else program.map_equations(_without_zeroing), captured


def _without_zeroing(equation: Any) -> Any:
    """A combine's `zero_tail` applies to the cotangent of the experts' result."""
    if not isinstance(spec := equation.params.get("spec"), MoveSpec):
        return equation
    changed = {"spec": dataclasses.replace(spec, zero_tail=False)}
    return equation.replace(params=equation.params | changed)


def _follow(jaxpr: Any, inputs: Kinds, sizes: Array) -> Kinds | None:
    """The kinds of the results, or None if an equation or its derivative may read a tail."""
    known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    for equation in jaxpr.eqns:
        if (kinds := _apply(equation, [known.get(id(x)) for x in equation.invars], sizes)) is None:
            return None
        known.update(zip(map(id, equation.outvars), kinds, strict=True))
    return [known.get(id(x)) for x in jaxpr.outvars]


def _apply(equation: Any, kinds: Kinds, sizes: Array) -> Kinds | None:
    name, params = equation.primitive.name, equation.params
    if isinstance(params.get("spec"), MoveSpec):
        return None  # `_without_zeroing` would take this exchange for one of the layer's own.
    if name in ("name", "pvary", "stop_gradient"):
        return kinds
    if kinds == [_SIZES] and name == "jit" and params["name"] == operands.CLIPPING:
        return kinds  # A plan's groups fit in its rows, so clipping changes nothing.
    if any(kinds) and name in ("jit", "remat2", "checkpoint"):
        return _follow(getattr(params["jaxpr"], "jaxpr", params["jaxpr"]), kinds, sizes)
    if _ROWS not in kinds:
        return [None] * len(equation.outvars)
    if name == "psum_invariant" and kinds == [_ROWS]:
        # The devices must have the same groups, or one's tail would be added to another's rows.
        same = {*jax.sharding.get_abstract_mesh().manual_axes} - compat.varying_axes(sizes)
        return kinds if all(a in same and checks_vma((a,)) for a in params["axes"]) else None
    is_safe = name == "convert_element_type" or _multiplies_groups(name, params, kinds)
    return [_ROWS] * len(equation.outvars) if is_safe else None


def _multiplies_groups(name: str, params: Any, kinds: Kinds) -> bool:
    """Whether it is a forward grouped matmul of the rows, by the plan's group sizes."""
    if name == "jax_ep_ragged_dot":
        return params["call"].form is Form.Y and kinds == [_ROWS, None, _SIZES]
    if name == "jax_ep_quantized_ragged_dot":
        rows = [_ROWS] * params["tree"].children()[0].num_leaves
        return kinds[: 1 + len(rows)] == [_SIZES, *rows] and not any(kinds[1 + len(rows) :])
    # Of the passes of `gated_mlp`, only the forward one has a single argument.
    is_forward = name == "jax_ep_gated_mlp" and len(params["tree"].children()) == 1
    return is_forward and kinds[:2] == [_SIZES, _ROWS] and not any(kinds[2:])
