"""The table of kernels, and the choice among them for a card, a product and its formats."""

import contextlib
import contextvars
import functools
import importlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jax_ep._src.common import compat
from jax_ep._src.common.errors import StateError
from jax_ep._src.experts import portable, quantize, tpu
from jax_ep._src.experts.forms import Call, Epilogue, Form, Operands, Unfit, unfused
from jax_ep._src.experts.operand import FLOATS, HALVES, PACKED, Operand
from jax_ep._src.fp8 import Fp8
from jax_ep._src.runtime import card
from jax_ep._src.runtime.card import Gpu

# What "auto" tries on a GPU, in this order.
_OURS = ("pallas", "mma")
IMPLEMENTATIONS = ("auto", *_OURS, "lax")
HOPPER, BLACKWELL = 9, 10
# The dot algorithms that our kernels compute, for each format of the left operand.
_ALGORITHMS = {
    "bfloat16": [lax.DotAlgorithmPreset.BF16_BF16_F32],
    "float16": [lax.DotAlgorithmPreset.F16_F16_F32],
    "float32": [lax.DotAlgorithmPreset.TF32_TF32_F32, lax.DotAlgorithmPreset.F32_F32_F32],
}


class Kernel(NamedTuple):
    """A module with `multiply(call, operands, epilogue, sizes, gpu)`, and the calls that it takes.

    That returns the epilogue's results with their tails unwritten, or raises `Unfit`. It sums along
    K in rising order, so that a row's bits depend neither on its tile nor on the other rows.
    """

    implementation: str
    # It is imported on first use, as Pallas takes long to import.
    module: str
    # The generations of the cards that run it.
    cards: Sequence[int]
    forms: Sequence[Form]
    # The names of the operands' formats.
    left: Sequence[str]
    right: Sequence[str]
    # Whether it takes `Epilogue.sums_rows`. XLA runs such an epilogue for the others.
    sums_rows: bool = False
    # Whether it takes a saved array with `Form.W`. The same goes for that.
    adds: bool = False


Y, X, W = Form
_PLAIN = (*FLOATS, "e4m3")
# The first that fits is taken. JAX's own kernel for Blackwell is not among them, as it has a race:
# of the two blocks that share a tile, one may overwrite the accumulator while the other reads it.
KERNELS = (
    Kernel("pallas", "hopper.transposed.kernel", [HOPPER], [Y], HALVES, HALVES),
    Kernel("pallas", "hopper.fp8", [HOPPER], [Y], ["e4m3"], ["fp8"]),
    Kernel("pallas", "hopper.transposed.kernel", [HOPPER], [Y], [*HALVES, "e4m3"], PACKED),
    Kernel("pallas", "hopper.rows", [HOPPER], [Y, X], HALVES, HALVES, sums_rows=True),
    Kernel("pallas", "hopper.weight_gradient", [HOPPER], [W], HALVES, HALVES, adds=True),
    Kernel("pallas", "hopper.fp8", [HOPPER], [Y, X, W], ["e4m3"], ["e4m3"], sums_rows=True),
    Kernel("pallas", "blackwell", [BLACKWELL], [Y, X, W], HALVES, HALVES, sums_rows=True),
    Kernel("mma", "mma", range(8, 13), [Y, X, W], _PLAIN, [*_PLAIN, *PACKED], sums_rows=True),
)


_generation = contextvars.ContextVar[int | None]("generation", default=None)


@contextlib.contextmanager
def as_generation(generation: int | None) -> Iterator[None]:
    """What is lowered inside gets the kernels of an older card, so that they can be measured."""
    token = _generation.set(generation)
    try:
        yield
    finally:
        _generation.reset(token)


def local_gpu() -> Gpu:
    """The GPU that the program being lowered will run on."""
    if planned := card.of_compile_only_job():
        return planned
    try:
        gpu = Gpu.of_device(jax.local_devices(backend="gpu")[0])
        return gpu._replace(generation=_generation.get() or gpu.generation)
    except RuntimeError:
        return Gpu("a GPU that this process cannot see", None, 0)


def lowering_for(platform: str) -> contextlib.AbstractContextManager[None]:
    """Without the card, Mosaic assumes Hopper, and a compile-only job would get other kernels."""
    is_blackwell = platform == "gpu" and local_gpu().generation == BLACKWELL
    return compat.mosaic_for(BLACKWELL) if is_blackwell else contextlib.nullcontext()


def _candidates(implementation: str, call: Call, formats: Sequence[str], gpu: Gpu | None) -> Any:
    """The implementation's kernels for the call. It raises `Unfit` if there are none."""
    kernels = [kernel for kernel in KERNELS if kernel.implementation == implementation]
    generation = gpu and gpu.generation
    if not (here := [k for k in kernels if generation in k.cards]):
        known = ", ".join(map(str, sorted({c for k in kernels for c in k.cards})))
        where = gpu.name if gpu else "this platform"
        raise Unfit(f"{implementation} needs compute capability {known}, unlike {where}")
    left, right = formats
    fitting = [k for k in here if call.form in k.forms and left in k.left and right in k.right]
    if not fitting:
        raise Unfit(f"{implementation} lacks a kernel for {left} times {right}")
    # They meet every `lax.Precision`: products of 16-bit values are exact in float32.
    algorithms = lax.DotAlgorithmPreset.DEFAULT, *_ALGORITHMS.get(left, ())
    is_met = type(call.precision) is tuple or call.precision in algorithms
    if left in FLOATS and not is_met:
        raise Unfit(f"{implementation} does not compute {call.precision}")
    return fitting


def _with(
    implementation: str,
    call: Call,
    operands: Operands,
    epilogue: Epilogue,
    sizes: Array,
    gpu: Gpu | None,
) -> list[Any]:
    left, rights = operands.terms[0]
    reasons = []
    for kernel in _candidates(implementation, call, (left.format.name, rights[0].format.name), gpu):
        module = importlib.import_module(f"{__package__}.{kernel.module}")

        def product(left: Operand, right: Operand, module: Any = module) -> Array:
            return module.multiply(call, Operands([(left, [right])]), Epilogue(), sizes, gpu)[0]

        try:
            adds = call.form is Form.W and bool(operands.saved)
            if (epilogue.sums_rows and not kernel.sums_rows) or (adds and not kernel.adds):
                return unfused(product, call, operands, epilogue, sizes)
            return module.multiply(call, operands, epilogue, sizes, gpu)
        except Unfit as reason:
            reasons.append(str(reason))
    raise Unfit(", and ".join(reasons))


@functools.cache
def warn_once(reasons: str) -> None:
    warnings.warn(
        "jax_ep.ragged_dot falls back to a loop of dense matmuls, which is slower than a grouped "
        f"kernel: {reasons}. Pass implementation='lax' to accept that",
        stacklevel=1,
    )


def _has_fp8_kernels(gpu: Gpu | None, block: int) -> bool:
    return gpu is not None and gpu.generation == HOPPER and block == 128


def cast(
    array: Array, fp8: Fp8, forms: Sequence[Form], sizes: Array, gpu: Gpu | None
) -> list[Operand]:
    """Rows in FP8; or matrices, once for each of the forms, in the layout that it reads."""
    if not _has_fp8_kernels(gpu, fp8.block):
        plain = quantize.quantize_rows if array.ndim == 2 else quantize.quantize_tiles
        return [plain(array, fp8)] * len(forms)
    from jax_ep._src.experts.hopper import casts

    return [casts.rows(array, fp8, sizes)] if array.ndim == 2 else casts.matrices(array, fp8, forms)


def _with_formats(call: Call, operands: Operands, sizes: Array, gpu: Gpu | None) -> Operands:
    """Makes an `Operand` of each left and right, and casts floats as the call asks."""

    def operand(array: Any, fp8: Fp8 | None) -> Operand:
        if not isinstance(array, Operand):
            if not fp8:
                return Operand.of(array.astype(call.operand_dtype or array.dtype))
            [array] = cast(array, fp8, [call.form], sizes, gpu)
        # Hopper's kernel makes the slabs as it transposes the rows.
        needs_slabs = call.form is Form.W and not _has_fp8_kernels(gpu, array.format.block)
        return quantize.in_slabs(array, sizes) if needs_slabs else array

    terms = [
        (operand(left, quantize.cast_for(call, ws[0])), [operand(w, call.fp8) for w in ws])
        for left, ws in operands.terms
    ]
    return operands._replace(terms=terms)


def multiply(
    call: Call, operands: Operands, epilogue: Epilogue, sizes: Array, platform: str
) -> list[Any]:
    """The epilogue's results. Their rows past the last group are undefined."""
    gpu = local_gpu() if platform == "gpu" else None
    operands = _with_formats(call, operands, sizes, None if call.implementation == "lax" else gpu)
    task = call, operands, epilogue, sizes
    if call.implementation not in ("auto", "lax"):
        try:
            return _with(call.implementation, *task, gpu)
        except Unfit as reason:
            raise StateError(
                f"ragged_dot cannot use implementation={call.implementation!r}: {reason}. "
                "implementation='lax' works anywhere"
            ) from None
    if gpu is not None and call.implementation == "auto":
        reasons = []
        for implementation in _OURS:
            try:
                return _with(implementation, *task, gpu)
            except Unfit as reason:
                reasons.append(str(reason))
        warn_once(", and ".join(reasons))
    # XLA has a grouped matmul on a TPU. Elsewhere it multiplies every row by every matrix.
    if platform == "tpu" and not call.invariant and operands.terms[0][1][0].format.name in FLOATS:
        return tpu.multiply(*task)
    return portable.multiply(*task, gpu)
