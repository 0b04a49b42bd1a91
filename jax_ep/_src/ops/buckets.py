"""Sorts the leaves of a dispatch into exchanges, and puts the results together again."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jax_ep._src.backends.base import Array, MoveSpec
from jax_ep._src.common import checks, native
from jax_ep._src.common.errors import ArgumentError, ArgumentTypeError
from jax_ep._src.common.group import Group
from jax_ep._src.fp8 import Fp8, Quantized, in_format, require_row_layout
from jax_ep._src.ops import operands


@dataclasses.dataclass
class Bucket:
    """The leaves of one exchange: one that is weighted or quantised, or several that are copied."""

    places: list[int]  # Their indices among the pytree's leaves.
    arrays: list[Array]
    weights: Array | None
    spec: MoveSpec


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """Says how to rebuild a call's pytree from the results of its exchanges. It holds no array."""

    structure: Any
    leading: tuple[int, ...]
    forms: tuple[operands.Form, ...]
    # For each exchange, the places of its leaves, and their format if they arrive quantised.
    contents: tuple[tuple[tuple[int, ...], Fp8 | None], ...]

    @classmethod
    def of_array(cls, form: operands.Form, leading: tuple[int, ...]) -> "OutputSpec":
        return cls(jax.tree.structure(0), leading, (form,), (((0,), None),))

    def unpack(self, results: Sequence[Sequence[Array]]) -> Any:
        leaves: list[Any] = [None] * len(self.forms)
        for (places, fp8), arrays in zip(self.contents, results, strict=True):
            if fp8:
                values, scales = (array.reshape(*self.leading, array.shape[1]) for array in arrays)
                leaves[places[0]] = in_format(values, scales, fp8)
            else:
                for place, array in zip(places, arrays, strict=True):
                    leaves[place] = self.forms[place].restore(array, self.leading)
        return jax.tree.unflatten(self.structure, leaves)


class FlatArguments:
    """The checked arguments of a dispatch, sorted into `buckets`. Empty buckets come last.

    `ids` stands for the expert ids: it has their shape, and varies over their mesh axes.
    """

    def __init__(
        self,
        x: Any,
        weights: Any,
        wire: Any,
        quantize: Any,
        ids: Array,
        group: Group,
        spec: MoveSpec,
    ) -> None:
        self._fp8 = _format(wire, quantize, weights)
        require_row_layout("x", x)
        source = "the expert ids' token count is"
        self._leaves, self._structure = operands.leaves_of("x", x, ids.shape[:1], source)
        factors = operands.weights_by_leaf(self._leaves, operands.weights_for(weights, ids.shape))
        compressed = with_fp8(spec, self._fp8, quantize=quantize is not None)

        self.buckets: list[Bucket] = []
        shared = None
        for place, (leaf, is_raw) in enumerate(zip(self._leaves, _raw(x), strict=True)):
            move = compressed if is_raw and leaf.array.dtype in checks.FLOATS else spec
            if move.quantize and leaf.array.ndim != 2:
                raise ArgumentError(
                    f"{leaf.name} has shape {leaf.array.shape} but quantize= takes float leaves of "
                    "shape [tokens, hidden]; reshape it, or send it in a call of its own"
                )
            _, flat, factor = operands.varying(group, ids, leaf.flat(), factors[place])
            can_share = flat.size > 0 and factor is None and not move.fp8_block
            if can_share and shared and len(shared.places) < native.limits().MAX_LEAVES:
                shared.places.append(place)
                shared.arrays.append(flat)
            else:
                self.buckets.append(Bucket([place], [flat], factor, move))
                shared = self.buckets[-1] if can_share else shared
        self.buckets.sort(key=lambda bucket: bucket.arrays[0].size == 0)

    def output_spec(self, leading: tuple[int, ...]) -> OutputSpec:
        """The form of the result, whose rows have the axes `leading`."""
        forms = tuple(leaf.form() for leaf in self._leaves)
        contents = tuple(
            (tuple(bucket.places), self._fp8 if bucket.spec.quantize else None)
            for bucket in self.buckets
        )
        return OutputSpec(self._structure, leading, forms, contents)


def with_fp8(spec: MoveSpec, fp8: Fp8 | None, quantize: bool = False) -> MoveSpec:
    gradient_fp8 = fp8 if fp8 and fp8.gradients else None
    return dataclasses.replace(spec.with_fp8(fp8), quantize=quantize, gradient_fp8=gradient_fp8)


def _format(wire: Any, quantize: Any, weights: Any) -> Fp8 | None:
    for name, value in [("wire", wire), ("quantize", quantize)]:
        if not isinstance(value, Fp8 | None):
            raise ArgumentTypeError(f"{name} is {value!r}; pass jax_ep.Fp8() or None")
    if quantize and wire:
        raise ArgumentError(
            "both wire and quantize are given; pass wire= for rows in the dtype of x, or quantize= "
            "for rows in FP8, which travel in FP8 too"
        )
    if quantize and weights is not None:
        raise ArgumentError(
            "both weights and quantize are given, but quantised rows cannot be weighted; give the "
            "weights to combine, or pass wire= in place of quantize="
        )
    return quantize or wire


def _raw(x: Any) -> list[bool]:
    """Says which leaves may be quantised. Those of a `Quantized` may not, or its scales change."""
    nodes = jax.tree.leaves(x, is_leaf=lambda node: isinstance(node, Quantized))
    return [not isinstance(node, Quantized) for node in nodes for _ in jax.tree.leaves(node)]
