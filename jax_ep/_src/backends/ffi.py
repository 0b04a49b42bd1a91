"""The `cuda` and `host` backends: each operation is one FFI call. xla_ffi/decode.cc reads them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax

from jax_ep._src.backends import cuda_calls
from jax_ep._src.backends.base import Array, MoveSpec, PlanArrays, PlanSpec, Routing, split_plan
from jax_ep._src.common import native
from jax_ep._src.common.group import Group


class FfiBackend:
    def __init__(self, group: Group, token: Any) -> None:
        self.group = group
        self.token = token

    def max(self, value: Array) -> Array:
        return self._call("max", [value], [ShapeDtypeStruct((1,), jnp.int32)], {})[0]

    def plan(self, ids: Array, spec: PlanSpec) -> Sequence[Array]:
        results = self._call(
            "plan", [ids, self._position()], self._plan_types(ids, spec), vars(spec)
        )
        return _finished(split_plan(results)[0], spec)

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
            types.append(ShapeDtypeStruct(routing.row_of.shape[1:], jnp.float32))
        attributes = _dispatch_attributes(leaves, weights, expert_output, spec)
        return self._call(
            "dispatch", [*routing, *leaves, weights, expert_output], types, attributes
        )

    def combine(
        self,
        routing: Routing,
        rows: Array,
        weights: Array | None,
        addend: Array | None,
        spec: MoveSpec,
    ) -> Array:
        types = [ShapeDtypeStruct((routing.row_of.shape[1], rows.shape[1]), rows.dtype)]
        if weights is not None and self.group.ranks > 1 and not spec.has_planned_weights:
            # The call gathers every rank's weights into this scratch memory.
            types.append(ShapeDtypeStruct(routing.row_of.shape, jnp.float32))
        flags = {"weighted": weights is not None, "has_addend": addend is not None}
        attributes = _attributes(spec) | flags
        return self._call("combine", [*routing, rows, weights, addend], types, attributes)[0]

    def plan_and_dispatch(
        self,
        ids: Array,
        leaves: Sequence[Array],
        weights: Array | None,
        plan: PlanSpec,
        move: MoveSpec,
    ) -> Sequence[Array]:
        results = self._call(
            "plan_and_dispatch",
            [ids, self._position(), *leaves, weights],
            [*self._plan_types(ids, plan), *_row_types(leaves, move)],
            vars(plan) | _dispatch_attributes(leaves, weights, None, move),
        )
        arrays, (_scratch, *rows) = split_plan(results)
        return [*_finished(arrays, plan), *rows]

    def _position(self) -> Array:
        """The device's place in the program's mesh, which planning compares with `init`'s."""
        return lax.axis_index(tuple(name for name, _ in self.group.mesh_shape))

    def _plan_types(self, ids: Array, spec: PlanSpec) -> list[ShapeDtypeStruct]:
        """A plan's arrays, and scratch memory."""
        ranks, shape = self.group.ranks, ids.shape[-2:]
        scratch = native.limits().plan_scratch_words(ranks, spec.local_experts(ranks), *shape)
        return [*spec.types(ranks, *shape), ShapeDtypeStruct((scratch,), jnp.int32)]

    def _call(
        self, name: str, operands: list[Array | None], types: list[Any], attributes: dict[str, int]
    ) -> Sequence[Array]:
        given = [operand for operand in operands if operand is not None]
        numbers = {k: np.int64(v) for k, v in (attributes | {"group": self.group.key}).items()}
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


def _finished(plan: PlanArrays, spec: PlanSpec) -> list[Array]:
    """The flattened plan. The kernels leave `weight_of` unwritten if there are no weights."""
    if spec.has_weights:
        return plan.flat()
    zero = jnp.zeros_like(plan.routing.weight_of)
    return plan._replace(routing=plan.routing._replace(weight_of=zero)).flat()


def _row_types(leaves: Sequence[Array], spec: MoveSpec) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct(*type_) for x in leaves for type_ in spec.row_types(x)]


def _attributes(spec: MoveSpec) -> dict[str, int]:
    return {k: v for k, v in vars(spec).items() if k not in ("gradient_fp8", "is_backward")}


def _dispatch_attributes(
    leaves: Sequence[Array], weights: Array | None, expert_output: Array | None, spec: MoveSpec
) -> dict[str, int]:
    flags = {"weighted": weights is not None, "wants_weight_grads": expert_output is not None}
    return _attributes(spec) | flags | {"leaves": len(leaves)}
