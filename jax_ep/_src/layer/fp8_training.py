"""`Mlp(compute=Fp8())`: tokens and cotangents are cast once, as they leave their owner.

JAX gives a cotangent the type of its value. Here the FP8 rows have a float cotangent, and the float
results an FP8 one. So each has a *carrier* beside it: an array of the cotangent's type, which no
kernel reads, and whose own cotangent is the real one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ep._src.backends.base import Array, MoveSpec, Routing, Tree
from jax_ep._src.experts import expert_fn
from jax_ep._src.experts.arguments import varying_alike
from jax_ep._src.experts.gated_mlp import fp8_passes, weighted_mlp
from jax_ep._src.experts.primitive import refuse_second_derivative
from jax_ep._src.fp8 import Fp8, Quantized, in_format
from jax_ep._src.layer.exchange import Exchange
from jax_ep._src.layer.tokens import Tokens
from jax_ep._src.ops import pending
from jax_ep._src.ops.buckets import OutputSpec, with_fp8
from jax_ep._src.ops.operands import Form
from jax_ep._src.ops.pending import Pending
from jax_ep._src.ops.plan import Plan
from jax_ep._src.primitives import derivatives, exchange, marks


@dataclasses.dataclass(frozen=True)
class Fp8Exchange(Exchange):
    """The calls of a differentiated layer, which give and take rows with their carriers."""

    def dispatch(self, chunk: Tokens, plan: Plan, overlap: bool = False) -> Tree:
        """The carrier stands for a dispatch of `x`, for which only the backward pass calls."""
        rows = super().dispatch(chunk._replace(x=lax.stop_gradient(chunk.x)), plan, overlap)
        spec = with_fp8(self._spec(overlap), self.options.dispatch_format[0])
        params = derivatives.backward(group=self.group, spec=spec)

        def combine(routing: Routing, cotangent: Array) -> list[Array]:
            return [exchange.combine(routing, [(cotangent, None)], **params)]

        carrier = _carrier(chunk.x, (self.capacity, chunk.x.shape[1]), chunk.x.dtype)
        carrier = self._with_gradient(combine, carrier, [chunk.x], plan, overlap)
        form = OutputSpec.of_array(Form(carrier.shape[1:], None), (self.capacity,))
        return rows, pending.begin("dispatch", self.group, form, [[carrier]])

    def combine(self, rows: Tree, chunk: Tokens, plan: Plan, overlap: bool = False) -> Pending:
        """The carrier gets the dispatch of the sums' cotangent."""
        rows, carrier = rows
        sums = super().combine(rows, chunk, plan, overlap)
        spec = with_fp8(self._spec(overlap), self.fp8, quantize=True)
        spec = dataclasses.replace(spec, is_backward=True)

        def dispatch(routing: Routing, cotangent: Pending) -> list[Array]:
            leaves = jax.tree.leaves(cotangent)
            return [*exchange.dispatch(routing, leaves, group=self.group, spec=spec)]

        return self._with_gradient(dispatch, sums, carrier, plan, overlap)

    def _spec(self, overlap: bool) -> MoveSpec:
        return MoveSpec(self.capacity, False, self.zero_tail, overlap=overlap)

    def _with_gradient(
        self, call: Callable[..., Tree], value: Tree, operands: Any, plan: Plan, overlap: bool
    ) -> Any:
        # Transposed, the mark ends the overlap region of the backward pass's call.
        operands = marks.opening(self.group, *operands) if overlap else operands
        return _with_gradient(call, value, operands, plan._routing.without_weights())


def _carrier(like: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """It is made of `like`, so that a `vmap` batches and types it as it does that array."""
    return jnp.broadcast_to(lax.stop_gradient(like[:1, :1]).astype(dtype), shape)


@jax.custom_jvp
def _never_differentiated(value: Tree, _: Tree) -> Tree:
    """`value`, for a forward rule. It raises if either argument has a tangent there.

    That would be a second derivative, which no carrier takes, and which would come out as zero.
    """
    return value


_never_differentiated.defjvp(refuse_second_derivative)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(call: Callable[..., Tree], value: Tree, operands: Tree, routing: Routing) -> Any:
    """`value`. The operands' cotangents are `call(routing, its cotangent)`."""
    return value


def _send_back(call: Callable[..., Tree], routing: Routing, cotangent: Tree) -> tuple[Tree, ...]:
    # When JAX batches a backward rule, it minds a `spmd_axis_name` only inside a `jit`.
    return None, jax.jit(call, inline=True)(routing, cotangent), None


_with_gradient.defvjp(
    lambda _, value, operands, routing: (_never_differentiated(value, operands), routing),
    _send_back,
)


def experts(
    options: dict[str, Any], params: Tree, rows: tuple[Quantized, Array], *others: Any
) -> tuple[Array, list[Array]]:
    """`weighted_mlp` of rows and their carrier. It gives the results and theirs.

    `others` are the sizes and the row weights.
    """
    fp8: Fp8 = options["compute"]

    def with_carrier(results: Array) -> tuple[Array, list[Array]]:
        types = with_fp8(MoveSpec(len(results), False, False), fp8, True).row_types(results)
        return results, [_carrier(results, *one) for one in types]

    @jax.custom_vjp
    def run(params: Tree, rows: Quantized, _: Array, *others: Any) -> Any:
        return with_carrier(expert_fn.apply(weighted_mlp, params, rows, *others, **options))

    def forward(params: Tree, rows: Quantized, carrier: Array, *others: Any) -> Any:
        rows = _never_differentiated(rows, (carrier, others))
        results, pull = expert_fn.apply(fp8_passes, params, rows, *others, **options)
        return with_carrier(results), pull

    @functools.partial(jax.jit, inline=True)
    def backward(pull: Any, cotangents: Any) -> tuple[Tree, ...]:
        _, (values, scales) = cotangents
        rows, *matrices, biases, row_weights = pull(in_format(values, scales, fp8))
        found = dict(zip(expert_fn.SHAPES, (*matrices, *biases), strict=True))
        return {name: found[name] for name in names}, None, rows, None, row_weights

    names = list(params)
    run.defvjp(forward, backward)
    results, carrier = run(*varying_alike((dict(params), *rows, *others)))
    return lax.stop_gradient(results), carrier
