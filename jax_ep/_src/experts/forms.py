"""What a kernel is asked for: one of three products, its operands, and an epilogue."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_ep._src.fp8 import Fp8
from jax_ep._src.runtime.card import Gpu


class Form(enum.Enum):
    """For x `[C, K]`, w `[L, K, N]` and y `[C, N]`: which of them is made from the other two."""

    Y = "x @ w"
    X = "y @ w.T"
    W = "x.T @ y"

    @property
    def operands(self) -> tuple["Form", "Form"]:
        return {Form.Y: (Form.X, Form.W), Form.X: (Form.Y, Form.W), Form.W: (Form.X, Form.Y)}[self]

    @property
    def dimensions(self) -> lax.RaggedDotDimensionNumbers:
        summed = {Form.Y: ([1], [1]), Form.X: ([1], [2]), Form.W: ([0], [0])}[self]
        return lax.RaggedDotDimensionNumbers((summed, ([], [])), [0], [] if self is Form.W else [0])

    def shape(self, left: tuple[int, ...], right: tuple[int, ...], groups: int) -> tuple[int, ...]:
        if self is Form.W:
            return groups, left[1], right[1]
        return left[0], right[2 if self is Form.Y else 1]


DEFAULT_PRECISION = (lax.Precision.DEFAULT, lax.Precision.DEFAULT)


@dataclasses.dataclass(frozen=True)
class Call:
    """The static arguments of one product."""

    form: Form
    # The dtype of the result.
    dtype: Any
    # A pair of `lax.Precision`, or a dot algorithm.
    precision: Any = DEFAULT_PRECISION
    implementation: str = "auto"
    zero_tail: bool = True
    num_sms: int | None = None
    # What float operands are cast to: block-scaled FP8, or else a dtype. With `gradients=True`,
    # scales go down as far as cotangents need.
    fp8: Fp8 | None = None
    operand_dtype: Any = None
    # A row's bits must not depend on the number of rows. With the GPUs' kernels they never do.
    invariant: bool = False
    # The rows that are in use on average, if the caller knows. It only chooses kernels and tiles.
    usual_rows: int | None = None

    def rows_in_use(self, capacity: int) -> int:
        return min(capacity, self.usual_rows or capacity)

    def blocks(self, gpu: Gpu) -> int:
        """How many blocks a kernel has that keeps one on each SM that it may take."""
        return min(gpu.sms, self.num_sms or gpu.sms)


class Operands(NamedTuple):
    """Product j is `sum(left @ rights[j] for left, rights in terms) + biases[j]`.

    A kernel gets each left and right as an `Operand`. `Form.W` has one of each, and no bias.
    """

    # One or two products share each left operand. All terms have the same shapes and formats.
    terms: Sequence[tuple[Any, Sequence[Any]]]
    biases: Sequence[Array | None] = (None,)
    # What the epilogue reads: arrays in the shape of the result, and then any float32 `[C, 1]`.
    # With `Form.W` there is at most one, and the epilogue adds it.
    saved: Sequence[Array] = ()
    # For each right in turn, or for none: the arrays that were joined to it, along the groups. If a
    # kernel reads those, XLA need not join them.
    parts: Sequence[Sequence[Array]] = ()

    def shape(self, form: Form, sizes: Array) -> tuple[int, ...]:
        left, rights = self.terms[0]
        return form.shape(left.shape, rights[0].shape, len(sizes))


class Epilogue(NamedTuple):
    """An elementwise function of the products and the saved arrays, which gives the results."""

    function: Callable[..., Sequence[Array]] = lambda product, *, in_kernel: [product]
    results: int = 1
    # What a profile calls the kernel.
    name: str = "grouped_matmul"
    # What the next products cast the first `casts` results to. A kernel may return them so, each
    # as an `Operand`.
    fp8: Fp8 | None = None
    casts: int = 1
    # Whether the function gives one more array, of which the result is the float32 sums `[C, 1]`.
    sums_rows: bool = False
    # Whether all that the function does is to multiply the product by a saved `[C, 1]`.
    weights_rows: bool = False

    def __call__(self, *arrays: Array, in_kernel: bool = True) -> Sequence[Array]:
        return self.function(*arrays, in_kernel=in_kernel)

    def in_xla(self, arrays: Sequence[Array], dtype: Any) -> list[Array]:
        """The results, from whole rows."""
        values = self(*arrays, in_kernel=False)
        sums = [value.sum(1, keepdims=True) for value in values[self.results :]]
        return [value.astype(dtype) for value in values[: self.results]] + sums


class Unfit(Exception):
    """A kernel cannot take a call. The text says why."""


def total(terms: Sequence[Array]) -> Any:
    """The sum, or None if there are no terms."""
    return sum(terms[1:], terms[0]) if terms else None


def unfused(
    product: Callable[[Any, Any], Array],
    call: Call,
    operands: Operands,
    epilogue: Epilogue,
    sizes: Array,
) -> list[Array]:
    """Makes a kernel of `product(left, right)`, and leaves the biases and the epilogue to XLA."""
    products = []
    for index, bias in enumerate(operands.biases):
        terms = [product(left, rights[index]) for left, rights in operands.terms]
        if bias is not None:
            terms.append(jnp.repeat(bias, sizes, 0, total_repeat_length=len(terms[0])))
        products.append(total(terms))
    return epilogue.in_xla([*products, *operands.saved], call.dtype)


def without_tail(rows: Array, sizes: Array) -> Array:
    """With zeros past the last group."""
    used = sizes.sum(dtype=jnp.int32)
    return jnp.where(lax.iota(jnp.int32, len(rows))[:, None] < used, rows, 0)


def pad(array: Array, multiples: Sequence[int], least: int = 0) -> Array:
    """Adds zeros up to a multiple in each dimension, and up to `least` in the last two."""
    sizes = [size + -size % multiple for size, multiple in zip(array.shape, multiples, strict=True)]
    sizes[-2:] = (max(size, least) for size in sizes[-2:])
    return jnp.pad(array, [(0, new - old) for new, old in zip(sizes, array.shape, strict=True)])


def cut(array: Array, shape: Sequence[int]) -> Array:
    return array[tuple(map(slice, shape))]
