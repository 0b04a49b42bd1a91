"""Chooses a grouped matmul for a platform, a dtype and a form."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ep._src.common.errors import StateError
from jax_ep._src.experts import portable
from jax_ep._src.experts.forms import DEFAULT_PRECISION, Call, Form, without_tail
from jax_ep._src.runtime import card
from jax_ep._src.runtime.card import Gpu

IMPLEMENTATIONS = ("auto", "pallas", "tokamax", "lax")
HOPPER = 9
# The dtypes that the Pallas kernels take, and the dot algorithm that they amount to for each.
_ALGORITHMS = {
    jnp.dtype(jnp.bfloat16): lax.DotAlgorithmPreset.BF16_BF16_F32,
    jnp.dtype(jnp.float16): lax.DotAlgorithmPreset.F16_F16_F32,
}


class _Unfit(Exception):
    """An implementation cannot take a call. The text says why."""


def local_gpu() -> Gpu:
    """The GPU that the program being lowered will run on."""
    if planned := card.of_compile_only_job():
        return planned
    try:
        return Gpu.of_device(jax.local_devices(backend="gpu")[0])
    except RuntimeError:
        return Gpu("a GPU that this process cannot see", None, 0)


def _pallas_takes(call: Call, dtype: Any) -> bool:
    # Products of 16-bit values are exact in float32, so every `lax.Precision` is met.
    algorithms = lax.DotAlgorithmPreset.DEFAULT, _ALGORITHMS.get(dtype)
    return dtype in _ALGORITHMS and (type(call.precision) is tuple or call.precision in algorithms)


def hopper_blocks(call: Call, gpu: Gpu | None, dtype: Any) -> int | None:
    """The number of blocks for the Hopper kernels, or None if they cannot take the call."""
    if gpu is None or gpu.generation != HOPPER or not _pallas_takes(call, dtype):
        return None
    return min(gpu.sms, call.num_sms or gpu.sms)


def _with_pallas(call: Call, gpu: Gpu | None, left: Array, right: Array, sizes: Array) -> Array:
    # JAX's own kernel for Blackwell has a race: of the two blocks that share a tile, the first may
    # overwrite the accumulator while the second still reads it.
    if gpu is None or gpu.generation != HOPPER:
        where = gpu.name if gpu else "this platform"
        raise _Unfit(f"the Pallas kernels need compute capability 9, unlike {where}")
    if left.dtype not in _ALGORITHMS:
        raise _Unfit(f"the Pallas kernels take bfloat16 or float16, not {left.dtype}")
    if not (blocks := hopper_blocks(call, gpu, left.dtype)):
        raise _Unfit(f"the Pallas kernels do not compute {call.precision}")
    from jax_ep._src.experts.hopper import rows, weight_gradient

    if call.form is Form.W:
        return weight_gradient.multiply(left, right, sizes, dtype=call.dtype, blocks=blocks)
    operands = rows.Operands([(left, [right])])
    return rows.multiply(call.form, operands, sizes, dtype=call.dtype, blocks=blocks)[0]


def _masked(function: Callable[..., Array], call: Call, *operands: Array) -> Array:
    """Calls something like `lax.ragged_dot_general`, which may sum over the tail."""
    left, right, sizes = operands
    if call.form is Form.W:
        left, right = without_tail(left, sizes), without_tail(right, sizes)
    precision = None if call.precision == DEFAULT_PRECISION else call.precision
    options = {"precision": precision, "preferred_element_type": call.dtype}
    return function(left, right, sizes, call.form.dimensions, **options)


def _with_tokamax(call: Call, gpu: Gpu | None, *operands: Array) -> Array:
    try:
        function = importlib.import_module("tokamax").ragged_dot_general
    except (AttributeError, ImportError) as error:  # One for another JAX raises AttributeError.
        raise _Unfit(f"tokamax cannot be imported ({error})") from None
    if gpu is None:
        return _masked(function, call, *operands)
    # By default tokamax falls back to `lax.ragged_dot` with no warning, so we name its kernels.
    function = functools.partial(function, implementation=("mosaic", "triton"))
    try:
        return _masked(function, call, *operands)
    except ExceptionGroup as group:
        reasons = "; ".join(map(str, group.exceptions))
    except ValueError as error:  # Without jax-triton, it does not know the second name.
        reasons = f"{error}; its Triton kernels need jax-triton"
    raise _Unfit(f"tokamax has no kernel for it ({reasons})")


_BY_NAME: dict[str, Callable[..., Array]] = {"pallas": _with_pallas, "tokamax": _with_tokamax}


@functools.cache
def warn_once(reasons: str) -> None:
    warnings.warn(
        "jax_ep.ragged_dot falls back to a loop of dense matmuls, which is slower than a grouped "
        f"kernel: {reasons}. Pass implementation='lax' to accept that",
        stacklevel=1,
    )


def refusal(call: Call, reason: str) -> StateError:
    return StateError(
        f"ragged_dot cannot use implementation={call.implementation!r}: {reason}. "
        "implementation='lax' works anywhere"
    )


def multiply(call: Call, platform: str, *operands: Array) -> Array:
    """The form's product of (left, right, sizes). The rows past the last group are undefined."""
    gpu = local_gpu() if platform == "gpu" else None
    if call.implementation in _BY_NAME:
        try:
            return _BY_NAME[call.implementation](call, gpu, *operands)
        except _Unfit as reason:
            raise refusal(call, str(reason)) from None
    if gpu is not None and call.implementation == "auto":
        reasons = []
        for implementation in _BY_NAME.values():
            try:
                return implementation(call, gpu, *operands)
            except _Unfit as reason:
                reasons.append(str(reason))
        warn_once(", and ".join(reasons))
    if platform == "tpu":  # XLA has a grouped matmul there. Elsewhere it expands this one.
        return _masked(lax.ragged_dot_general, call, *operands)
    return portable.product(call, *operands)
