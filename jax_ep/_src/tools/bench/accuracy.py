"""How far a rank's result is from the right one. None of this calls the library."""

import jax.numpy as jnp
from jax import Array

from jax_ep._src.tools.bench.workload import Data, values

# The unit roundoffs.
BFLOAT16 = 2.0**-8
FP8 = 2.0**-4
FP8_BLOCK = 128


def _relative(found: Array, wanted: Array) -> Array:
    """The relative error of the worst row, so that one wrong token shows."""
    scale = jnp.linalg.norm(wanted, axis=1)
    distance = jnp.linalg.norm(found.astype(jnp.float32) - wanted, axis=1)
    return (distance / jnp.maximum(scale, 0.01 * scale.mean())).max()


def _gains(data: Data) -> Array:
    """`[links, T, 1]`: the factor of a round trip through experts that do nothing."""
    return jnp.stack(data.weights).sum(2, keepdims=True)


def of_dispatch(data: Data, rows: Array) -> Array:
    """The error of the first link's rows."""
    distance = jnp.abs(rows.astype(jnp.float32) - values(data.token_of_row, rows.shape[1]))
    return jnp.where(data.token_of_row >= 0, distance.max(1), 0).max()


def of_combine(data: Data, y: Array) -> Array:
    """The error of the last link's sum, where each row holds the `values` of its number."""
    choices = zip(data.weights[-1].T, data.row_of_choice.T, strict=True)
    terms = [weights[:, None] * values(rows, y.shape[1]) for weights, rows in choices]
    return _relative(y, sum(terms[1:], terms[0]))


def of_fp8_dispatch(data: Data, result: tuple[Array, Array]) -> Array:
    """The error of the first link's FP8 rows and scales."""
    rows, scales = result
    scales = jnp.repeat(scales, FP8_BLOCK, axis=1)[:, : rows.shape[1]]
    return of_dispatch(data, rows.astype(jnp.float32) * scales)


def of_quantized(data: Data, result: tuple[Array, Array, Array]) -> Array:
    """The error of an FP8 dispatch, and of the last link's sum."""
    return jnp.maximum(of_fp8_dispatch(data, result[:2]), of_combine(data, result[2]))


def of_plain_combine(data: Data, result: tuple[Array, Array]) -> Array:
    return of_combine(data._replace(weights=[jnp.ones_like(data.weights[-1])]), result[0])


def of_round_trips(data: Data, y: Array) -> Array:
    return _relative(y, data.x.astype(jnp.float32) * _gains(data).prod(0))


def of_gradients(data: Data, result: tuple[Array, list[Array]]) -> Array:
    """A link takes the gradients of |y|² / 2: x·gain² for x, and |x|²·gain for each weight."""
    x, scale, errors = data.x.astype(jnp.float32), jnp.ones((len(data.x), 1)), []
    squares = (x * x).sum(1, keepdims=True)
    for gain, gradient in zip(_gains(data), result[1], strict=True):
        wanted = jnp.broadcast_to(squares * scale**2 * gain, gradient.shape)
        errors.append(jnp.abs(gradient / wanted - 1))
        scale *= gain**2
    return jnp.maximum(jnp.stack(errors).max(), _relative(result[0], x * scale))


def summary(results: list[Array]) -> list[Array]:
    """Keeps one mixture of the columns of a parameter's gradient, which is large."""
    return [
        array if array.ndim == 2 else (array * values(jnp.int32(1), array.shape[2])).sum(2)
        for array in results
    ]


def disagreement(found: list[Array], wanted: list[Array]) -> Array:
    """Like `_relative`, for the worst of a layer's results, whose rows differ more in scale."""
    errors = []
    for mine, theirs in zip(found, wanted, strict=True):
        theirs = theirs.astype(jnp.float32)
        scale = jnp.linalg.norm(theirs, axis=1)
        scale = jnp.maximum(scale, scale.mean() + jnp.finfo(jnp.float32).tiny)
        errors.append(jnp.linalg.norm(mine - theirs, axis=1) / scale)
    # XLA's maximum may lose a NaN.
    return jnp.nan_to_num(jnp.concatenate(errors), nan=jnp.inf, posinf=jnp.inf).max()[None]
