"""The `cuda` and `host` backends: each operation is one FFI call. xla_ffi/decode.cc reads them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax

from jax_ep._src.backends import cuda_calls
from jax_ep._src.backends.base import Array, MoveSpec, PlanSpec, Routing, split_plan
from jax_ep._src.common import native
from jax_ep._src.common.group import Group


class FfiBackend:
    def __init__(self, group: Group, token: Any, site: int) -> None:
        """`site` tells the call from the others in its program. Ranks compare it."""
        self.group = group
        self.token = token
        self._site = site

    def max(self, value: Array) -> Array:
        return self._call("max", [value], [ShapeDtypeStruct((1,), jnp.int32)], {})[0]

    def plan(self, ids: Array, spec: PlanSpec) -> Sequence[Array]:
        return self._plan_with("plan", ids, spec, [], [], {})

    def dispatch(
        self,
        routing: Routing,
        leaves: Sequence[Array],
        weights: Array | None,
        expert_output: Array | None,
        spec: MoveSpec,
    ) -> Sequence[Array]:
        types = _row_types(leaves, spec) if weights is not None or expert_output is None else []
        if expert_output is not None:
            types.append(ShapeDtypeStruct(routing.rank_of.shape, jnp.float32))
        # Across nodes, the call keeps each row's dot product in this scratch memory.
        needs_scratch = expert_output is not None and self.group.spans_nodes
        scratch = [ShapeDtypeStruct(routing.table.shape, jnp.float32)] * needs_scratch
        attributes = _dispatch_attributes(leaves, weights, expert_output, spec)
        operands = [*leaves, weights, expert_output]
        results = self._move("dispatch", routing, spec, operands, types + scratch, attributes)
        return results[: len(types)]

    def combine(
        self,
        routing: Routing,
        rows: Array,
        weights: Array | None,
        addend: Array | None,
        spec: MoveSpec,
    ) -> Array:
        types = [ShapeDtypeStruct((len(routing.rank_of), rows.shape[1]), rows.dtype)]
        if weights is not None and self.group.ranks > 1 and not spec.has_planned_weights:
            # The call gathers the weights of the table's entries into this scratch memory.
            types.append(ShapeDtypeStruct(routing.table.shape, jnp.float32))
        flags = {"weighted": weights is not None, "has_addend": addend is not None}
        attributes = _attributes(spec) | flags
        return self._move("combine", routing, spec, [rows, weights, addend], types, attributes)[0]

    def plan_and_dispatch(
        self,
        ids: Array,
        leaves: Sequence[Array],
        weights: Array | None,
        plan: PlanSpec,
        move: MoveSpec,
    ) -> Sequence[Array]:
        attributes = _dispatch_attributes(leaves, weights, None, move)
        rows = _row_types(leaves, move)
        return self._plan_with("plan_and_dispatch", ids, plan, [*leaves, weights], rows, attributes)

    def _plan_with(
        self,
        name: str,
        ids: Array,
        spec: PlanSpec,
        operands: list[Array | None],
        types: list[Any],
        attributes: dict[str, int],
    ) -> list[Array]:
        """Makes a call that plans. Returns the flattened plan, and then results of those types."""
        group, shape = self.group, ids.shape[-2:]
        plan = split_plan(spec.types(group, *shape))[0]
        form = {"is_compact": group.spans_nodes, "has_weights": spec.has_weights}
        used = _used_fields(**form)
        words = native.limits().plan_scratch_words(
            group.spans_nodes, group.ranks, spec.experts, *shape
        )
        # Planning compares the device's place in the program's mesh with `init`'s.
        position = lax.axis_index(tuple(axis for axis, _ in group.mesh_shape))
        made = [*(getattr(plan.routing, field) for field in used), *plan[1:]]
        results = self._call(
            name,
            [ids, position, *operands],
            [*made, ShapeDtypeStruct((words,), jnp.int32), *types],
            {"shares_choices": False} | vars(spec) | form | attributes,
        )
        unused = dict.fromkeys(Routing._fields, jnp.zeros(1, jnp.int32))
        routing = Routing(**unused | dict(zip(used, results, strict=False)))
        return [*routing, *results[len(used) : len(made)], *results[len(made) + 1 :]]

    def _move(
        self,
        name: str,
        routing: Routing,
        spec: MoveSpec,
        operands: list[Array | None],
        types: list[Any],
        attributes: dict[str, int],
    ) -> Sequence[Array]:
        """Makes a call that takes a plan."""
        form = {"is_compact": spec.is_compact(self.group), "has_weights": routing.has_weights}
        used = [getattr(routing, field) for field in _used_fields(**form)]
        return self._call(name, [*used, *operands], types, attributes | form)

    def _call(
        self, name: str, operands: list[Array | None], types: list[Any], attributes: dict[str, int]
    ) -> Sequence[Array]:
        given = [operand for operand in operands if operand is not None]
        attributes = attributes | {"group": self.group.key, "site": self._site}
        numbers = {key: np.int64(value) for key, value in attributes.items()}
        if self.group.backend == "cuda":
            overlap = bool(numbers.pop("overlap", False))
            return cuda_calls.call(self.group, name, given, types, numbers, overlap)
        target = native.target(self.group.module, name)
        *results, self.token = cuda_calls.primitive(name, _lower_on_host).bind(
            *given, self.token, target=target, types=tuple(types), numbers=tuple(numbers.items())
        )
        return results


def _lower_on_host(ctx: Any, *operands: Any, target: str, numbers: Any, **_: Any) -> Any:
    return jax.ffi.ffi_lowering(target)(ctx, *operands, **dict(numbers))


def _used_fields(is_compact: bool, has_weights: bool) -> list[str]:
    """The fields of a `Routing` that the kernels read and write."""
    is_used = {"runs": is_compact, "weight_of": has_weights}
    return [field for field in Routing._fields if is_used.get(field, True)]


def _row_types(leaves: Sequence[Array], spec: MoveSpec) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct(*type_) for x in leaves for type_ in spec.row_types(x)]


def _attributes(spec: MoveSpec) -> dict[str, int]:
    return {k: v for k, v in vars(spec).items() if k != "gradient_fp8"}


def _dispatch_attributes(
    leaves: Sequence[Array], weights: Array | None, expert_output: Array | None, spec: MoveSpec
) -> dict[str, int]:
    flags = {"weighted": weights is not None, "wants_weight_grads": expert_output is not None}
    return _attributes(spec) | flags | {"leaves": len(leaves)}
