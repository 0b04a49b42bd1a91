"""Checks the experts' kernels that this card gets, against dense matmuls in float32."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ep
from jax_ep._src.common.errors import StateError
from jax_ep._src.experts.gated_mlp import weighted_mlp
from jax_ep._src.experts.operand import PACKED
from jax_ep._src.tools.bench import accuracy
from jax_ep._src.tools.bench.experts import checkpoints
from jax_ep._src.tools.bench.harness import CUBLAS

# Groups that are empty, small, and several tiles long. Rows of NaN follow them.
SIZES = [1, 134, 0, 9, 700, 30]
# C, H and F. They give a tile more steps than there are stages, and leave the last tiles partial.
SHAPE = 1000, 640, 384
# With so few, each block makes many tiles in a row.
_SMS = 3
# On all of Hopper's SMs, matrices this large take the kernels whose blocks work in pairs.
_LARGE_SHAPE = 1000, 2688, 2432
# A race shows only now and then.
_RUNS = 20
# The unit roundoff of each kind of rows. float32 is multiplied as TF32.
_ROUNDOFFS = {"bfloat16": accuracy.BFLOAT16, "float16": 2.0**-11, "float32": 2.0**-11}


@dataclasses.dataclass(frozen=True)
class Case:
    rows: str
    # The rows' dtype, "quantize_weights", or a format of `pack_weights`.
    weights: str
    compute: jax_ep.Fp8 | None = None
    # Hopper has other kernels for "large" matrices, and for "few rows" an expert.
    size: str = ""

    def __str__(self) -> str:
        rows = "FP8" if self.compute else self.rows
        return ", ".join(filter(None, [f"{rows} rows", self.weights, self.size]))

    @property
    def sizes(self) -> list[int]:
        """What counts as few is the mean number of rows, which empty groups bring down."""
        return SIZES + [0] * 10 if self.size == "few rows" else SIZES

    @property
    def tolerance(self) -> float:
        is_cast = self.compute or self.weights == "quantize_weights"
        return 3 * accuracy.FP8 if is_cast else 6 * _ROUNDOFFS[self.rows]


CASES = [
    *(Case(dtype, dtype) for dtype in _ROUNDOFFS),
    *(Case("bfloat16", name) for name in ("quantize_weights", *PACKED)),
    *(Case("bfloat16", name, jax_ep.Fp8()) for name in ("mxfp4", "fp8", "bfloat16")),
]
OTHER_SIZES = [
    Case("bfloat16", "bfloat16", size="few rows"),
    *(Case("bfloat16", "bfloat16", compute, "large") for compute in (None, jax_ep.Fp8())),
]


def _matrices(kind: str, shape: tuple[int, ...], rng: np.random.Generator) -> tuple[Any, Array]:
    """Random weights that keep the scale of the rows, and the floats that they stand for."""
    w = rng.standard_normal(shape, np.float32) / shape[1] ** 0.5
    if kind in PACKED:
        tensors, meant = checkpoints.encode(w, kind)
        return jax_ep.pack_weights(**tensors, format=kind), meant
    w = jnp.asarray(w.astype(kind if kind in _ROUNDOFFS else jnp.bfloat16))
    return w if kind in _ROUNDOFFS else jax_ep.quantize_weights(w), w


def arguments(case: Case) -> tuple[Any, Any]:
    """Those of `ours` and of the reference: (rows, router weights, biases), matrices, cotangent."""
    capacity, hidden, width = _LARGE_SHAPE if case.size == "large" else SHAPE
    groups, rng = len(case.sizes), np.random.default_rng(0)
    rows, cotangent = rng.normal(size=(2, capacity, hidden)).astype(case.rows)
    weights = rng.uniform(0.5, 1, capacity).astype(np.float32)
    rows[sum(SIZES) :] = cotangent[sum(SIZES) :] = weights[sum(SIZES) :] = np.nan
    shapes = (groups, hidden, width), (groups, hidden, width), (groups, width, hidden)
    given, meant = zip(*(_matrices(case.weights, shape, rng) for shape in shapes), strict=True)
    inputs = rows, weights, [rng.normal(size=(groups, n)).astype(case.rows) for *_, n in shapes]
    floats = jax.tree.map(lambda a: a.astype(np.float32), (inputs, meant, cotangent))
    return (inputs, given, cotangent), floats


def ours(case: Case, inputs: Any, matrices: Any, cotangent: Array) -> list[Array]:
    """The result, and the gradients of the inputs and of any float matrices."""
    num_sms = None if case.size == "large" else _SMS
    options = {"activation": None, "zero_tail": True, "compute": case.compute, "num_sms": num_sms}

    def mlp(rows: Array, weights: Array, biases: Any, trained: Any) -> Array:
        arrays = rows, *(trained or matrices), jnp.array(case.sizes), weights
        return weighted_mlp(*arrays, biases=biases, **options)

    y, pull_back = jax.vjp(mlp, *inputs, matrices if case.weights == case.rows else ())
    return jax.tree.leaves((y, pull_back(cotangent)))


@jax.jit(compiler_options=CUBLAS)
def _reference(inputs: Any, matrices: Any, cotangent: Array) -> list[Array]:
    """Multiplies every row by every matrix, and then picks each row's own."""
    member = np.repeat(np.eye(len(SIZES), len(matrices[0])), SIZES, 0)
    member = np.pad(member, [(0, len(cotangent) - len(member)), (0, 0)])

    def affine(x: Array, w: Array, bias: Array) -> Array:
        products = jnp.einsum("ck,lkn->cln", x, w, precision="highest") + bias
        return (products * member[..., None]).sum(1)

    def mlp(rows: Array, weights: Array, biases: Any, matrices: Any) -> Array:
        g, u = (affine(rows, matrices[i], biases[i]) for i in range(2))
        return affine(jax.nn.silu(g) * u, matrices[2], biases[2]) * weights[:, None]

    y, pull_back = jax.vjp(mlp, *jax.tree.map(jnp.nan_to_num, inputs), matrices)
    return jax.tree.leaves((y, pull_back(jnp.nan_to_num(cotangent))))


def _as_rows(arrays: list[Array]) -> list[Array]:
    return [array.reshape(-1, array.shape[-1]) for array in arrays]


_disagreement = jax.jit(lambda *results: accuracy.disagreement(*map(_as_rows, results)))
_are_equal = jax.jit(lambda *results: jnp.array([*map(jnp.array_equal, *results)]).all())


def check(case: Case) -> float:
    """Returns the relative error of the worst row, or raises."""
    given, meant = arguments(case)
    run = functools.partial(jax.jit(functools.partial(ours, case)), *jax.device_put(given))
    found = run()
    error = _disagreement(found, _reference(*meant)[: len(found)]).item()
    where = f"gated_mlp with {case} on {jax.local_devices()[0].device_kind}"
    cure = "do not use it there, and report this as a bug in jax-ep"
    if error > case.tolerance:
        raise StateError(
            f"{where} is off by {error:.2g}, where {case.tolerance:.2g} is allowed; {cure}"
        )
    if not all(_are_equal(found, run()) for _ in range(_RUNS - 1)):
        raise StateError(f"{where} gives other bits from run to run; {cure}")
    return error


def cases_here() -> list[Case]:
    """Only GPUs have kernels to check."""
    return CASES + OTHER_SIZES if jax.default_backend() == "gpu" else []
