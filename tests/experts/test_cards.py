"""One suite for all kernels: lowered for each card, and run on the GPU that is here."""

import functools
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ep
from jax_ep._src.common import native
from jax_ep._src.common.errors import StateError
from jax_ep._src.experts import choice, mma
from jax_ep._src.experts.hopper import pipeline
from jax_ep._src.runtime import card
from jax_ep._src.tools.selftest import experts
from tests.experts import checkpoints, problems, test_hopper, test_transposed
from tests.experts.test_hopper import LARGE, MANY
from tests.support import commands
from tests.support.commands import needs_gpu

CARDS = {
    "sm_80": card.Gpu("A100", 8, 108),
    "sm_89": card.Gpu("L40S", 8, 142),
    "sm_90": problems.H100,
    "sm_100": card.Gpu("B200", 10, 148),
    "sm_120": card.Gpu("RTX 5090", 12, 170),
}


@functools.cache
def shapes_of(case):
    return jax.eval_shape(lambda: experts.arguments(case)[0])


@pytest.mark.parametrize("case", experts.CASES, ids=str)
@pytest.mark.parametrize("name", CARDS)
def test_every_card_has_kernels_for_every_format_and_gradient(name, case, lower_for, monkeypatch):
    monkeypatch.setattr(experts, "SHAPE", (1000, 256, 128))
    text, warned = lower_for(CARDS[name], functools.partial(experts.ours, case), *shapes_of(case))
    assert warned == [] and "dot_general" not in text
    if case.weights in ("bfloat16", "float16") and not case.compute:
        assert (mma.TARGET in text) == (name not in ("sm_90", "sm_100"))


@pytest.mark.parametrize("case", experts.OTHER_SIZES, ids=str)
def test_selftest_reaches_hoppers_kernels_for_other_sizes(case, lower_for, monkeypatch):
    kinds = []

    def launch(*arguments, **options):
        # The kernel for few rows never works in pairs, and so passes no such option.
        kinds.append({None: "few rows", True: "large", False: ""}[options.get("paired")])
        return [jnp.zeros(output.shape, output.dtype) for output in arguments[4]]

    monkeypatch.setattr(pipeline, "launch", launch)
    monkeypatch.setattr(experts, "_matrices", lambda kind, shape, _: [jnp.zeros(shape, kind)] * 2)
    lower_for(problems.H100, functools.partial(experts.ours, case), *shapes_of(case))
    # Pairs take both passes, and the kernel for few rows only the first. Biases take neither.
    assert kinds.count(case.size) == (6 if case.size == "large" else 2)


def test_without_the_cuda_module_a_card_gets_the_loop_and_is_told_what_to_install(monkeypatch):
    def load(name):
        raise StateError("install jax-ep[cuda13]")

    monkeypatch.setattr(native, "load", load)
    monkeypatch.setattr(choice, "local_gpu", lambda: CARDS["sm_80"])
    choice.warn_once.cache_clear()
    traced = jax.jit(lambda *a: jax_ep.ragged_dot(*a)).trace(
        np.ones((4, 8)), np.ones((1, 8, 8)), np.int32([3])
    )
    with pytest.warns(UserWarning, match=r"falls back.*install jax-ep\[cuda13\]"):
        assert mma.TARGET not in traced.lower(lowering_platforms=("cuda",)).as_text()


def check_that_no_call_copies_the_weights():
    """At gpt-oss's width, which is no multiple of 128."""
    w = jnp.ones((4, 2880, 2880), jnp.bfloat16)
    kinds = w, jax_ep.quantize_weights(w), checkpoints.packed("mxfp4", 4, 2880, 2880)[0]
    for weights in kinds:
        run = jax.jit(jax.value_and_grad(lambda x, *a: jax_ep.ragged_dot(x, *a).sum()))
        compiled = run.lower(w[0, :128], weights, np.int32([1, 2, 3, 4])).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < w.size // 8


def check_that_a_rows_bits_do_not_depend_on_its_tile():
    rng = np.random.default_rng(0)
    rows, w = rng.normal(size=(300, 512)), rng.normal(size=(1, 512, 256))
    for dtype in (jnp.bfloat16, jnp.float32):
        for weights in (w.astype(dtype), checkpoints.packed("int4", 1, 512, 256)[0]):
            run = jax.jit(functools.partial(jax_ep.ragged_dot, preferred_element_type=jnp.float32))
            many, few = (
                run(x.astype(dtype), weights, np.int32([len(x)])) for x in (rows, rows[77:80])
            )
            np.testing.assert_array_equal(many[77:80], few)


def check_each_weight():
    """Rows and cotangents that pick one weight each give it back, in tiles of every height."""
    sizes, shape = np.int32([320, 0, 20, 50]), (320, 300)
    group = np.arange(4).repeat(sizes)
    k, n = picked = [np.arange(len(group)) * 7 % size for size in shape]
    rows, cotangent = map(lambda size, i: np.eye(size, dtype=jnp.bfloat16)[i], shape, picked)

    @jax.jit
    def run(rows, weights, cotangent):
        y, pull_back = jax.vjp(lambda x: jax_ep.ragged_dot(x, weights, sizes), rows)
        return y, *pull_back(cotangent)

    for kind in checkpoints.KINDS:
        weights, meant = checkpoints.packed(kind, 4, *shape)
        wanted = meant[group, k], meant[group, :, n]
        for found, right in zip(run(rows, weights, cotangent), wanted, strict=True):
            np.testing.assert_allclose(np.float32(found), right, rtol=2**-8, err_msg=kind)


def check_that_a_nan_among_fp8_weights_reaches_its_column_alone():
    given, _ = checkpoints.tensors("fp8", 1, 256, 24)
    given["values"][0, 5, 131] = np.nan
    rows, weights = np.ones((3, 256), jnp.bfloat16), jax_ep.pack_weights(**given)
    y, pull_back = jax.vjp(lambda x: jax_ep.ragged_dot(x, weights, np.int32([3])), rows)
    for array, place in [(y, 5), (pull_back(np.ones(y.shape, y.dtype))[0], 131)]:
        assert np.isnan(np.float32(array)).nonzero()[1].tolist() == [place] * 3


def check_tf32():
    """It is rounded without a bias, and keeps infinities and NaN."""
    x = np.random.default_rng(0).uniform(1, 8, (256, 64)).astype(np.float32)
    x[:3, 0] = np.inf, np.nan, np.uint32(2**31 - 1).view(np.float32)
    y = np.asarray(jax_ep.ragged_dot(x, np.ones((1, 64, 8), np.float32), np.int32([256])))[:, 0]
    np.testing.assert_array_equal(y[:3], [np.inf, np.nan, np.nan])
    assert abs(np.mean(y[3:] / x[3:].sum(1)) - 1) < 2**-14


CHECKS = test_hopper.CHECKS | {
    **test_hopper.AS_IF_LARGE,
    **{f"packed-{name}": check for name, check in test_transposed.CHECKS.items()},
    **{str(c): functools.partial(experts.check, c) for c in experts.CASES + experts.OTHER_SIZES},
    **{
        f"{kind}-{dtype}": functools.partial(
            checkpoints.check_mlp, kind, (403, 320, 192), dtype=jnp.dtype(dtype)
        )
        for kind, dtype in zip(checkpoints.KINDS, ["bfloat16", "float16"] * 4, strict=True)
    },
    "float32-large": lambda: problems.check_values_and_gradients(jnp.float32, **LARGE),
    "float32-exact": lambda: problems.check_values_and_gradients(
        jnp.float32, (4000, 101, 203), MANY, precision="highest"
    ),
    "float32-packed": jax.default_matmul_precision("highest")(
        lambda: checkpoints.check_mlp("nvfp4", dtype=jnp.float32)
    ),
    "float32-nan": lambda: problems.check_that_nan_stays_in_its_group(jnp.float32),
    "tf32": check_tf32,
    "nan-weight": check_that_a_nan_among_fp8_weights_reaches_its_column_alone,
    "each-weight": check_each_weight,
    "fp8-block-32": lambda: problems.check_fp8_product(block=32),
    "no-copy": check_that_no_call_copies_the_weights,
    "invariant": check_that_a_rows_bits_do_not_depend_on_its_tile,
}
# These are about what only Hopper's kernels do.
OF_HOPPER = {"parts", *test_hopper.AS_IF_LARGE}


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["own", "sm_80"])
@pytest.mark.parametrize("check", [pytest.param(name, marks=needs_gpu) for name in CHECKS])
def test_the_results_are_right_on_a_gpu(check, kernels):
    output = commands.run(sys.executable, "-m", __name__, kernels, check)
    if "needs Hopper" in output:
        pytest.skip("it is for Hopper's kernels")
    assert "right on the gpu" in output


if __name__ == "__main__":
    # In a process of its own, since the tests' own process uses the CPU.
    if sys.argv[1] in CARDS:  # Any later card can run the kernels of sm_80.
        choice.local_gpu = lambda: CARDS[sys.argv[1]]
    warnings.filterwarnings("error", "jax_ep.ragged_dot falls back")
    for check in sys.argv[2:]:
        if check in OF_HOPPER and choice.local_gpu().generation != choice.HOPPER:
            print(f"{check} needs Hopper")
            continue
        CHECKS[check]()
        print(f"{check} is right on the {jax.default_backend()}", flush=True)
