"""The Hopper kernels: lowered, run in Pallas's interpreter, and run on a GPU."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import jax_ep
from jax_ep import Fp8
from jax_ep._src.experts import activation, choice, mlp
from jax_ep._src.experts.arguments import checked
from jax_ep._src.experts.forms import Call, Epilogue, Form, Operands
from jax_ep._src.experts.hopper import casts, instructions, pipeline
from jax_ep._src.runtime import card
from tests.experts import problems, training
from tests.experts.problems import H100, SIZES, every_operation
from tests.support import commands

BFLOAT16 = jnp.dtype(jnp.bfloat16)
as_operand = functools.partial(checked, "operand", purpose="a test")


def test_the_test_has_every_operation_that_may_be_fused():
    operations = activation.trace(every_operation, (8, 8)).derivatives.operations
    derived = {"add_any", "one_minus_square"}
    assert {o.primitive.name for o in operations} >= activation._FUSABLE - derived


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def with_and_without_x64(request):
    with jax.enable_x64(request.param):
        yield


def on_a_mesh(function):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("expert",))
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("expert"), out_specs=jax.P("expert"))


@pytest.mark.usefixtures("with_and_without_x64")
def test_the_mlp_and_its_gradients_lower_to_kernels_alone(lower_for):
    @on_a_mesh
    def run(arrays, cotangent):
        layer = functools.partial(
            problems.our_mlp, sizes=np.int32([3, 4]), activation=every_operation
        )
        y, pull_back = jax.vjp(lambda rows: layer(rows, *arrays[1:]), arrays[0])
        return y, pull_back(cotangent)

    arguments = jax.tree.map(BFLOAT16.type, problems.mlp_problem([3, 4], 19, biased=(0, 2)))
    text, warned = lower_for(H100, run, *arguments)
    assert (text.count("custom_call @mosaic_gpu"), warned) == (4, [])


def test_float32_biases_and_a_cast_to_bool_keep_the_fused_kernels(lower_for):
    (*arrays, biases), _ = problems.mlp_problem([3, 4], 19, biased=(0, 1, 2))
    run = functools.partial(problems.our_mlp, activation=problems.with_truth_values)
    text, warned = lower_for(H100, run, *map(BFLOAT16.type, arrays), biases, np.int32([3, 4]))
    assert (text.count("custom_call @mosaic_gpu"), warned) == (2, [])


@pytest.mark.usefixtures("with_and_without_x64")
def test_training_in_fp8_lowers_to_kernels_alone(lower_for):
    arguments = training.problem([3, 4], (19, 24, 130), biased=(0,))
    run = training.with_gradients(training.ours, compute=Fp8(scale="pow2"))
    text, warned = lower_for(H100, on_a_mesh(run), *arguments, np.int32([3, 4]))
    assert "stablehlo.while" not in text and "stablehlo.dot" not in text and not warned


def test_a_power_of_two_scale_keeps_the_nan_that_a_gpu_makes():
    amax = np.int32([2**31 - 1]).view(np.float32)
    assert np.isnan(casts.scales_for(jnp.asarray(amax), Fp8(scale="pow2")))


def test_a_kernel_lowers_to_the_same_bytes_whatever_came_before_and_wherever_its_source_is(
    lower_for,
):
    """The persistent cache's key is made of these bytes."""
    arrays = np.ones((8, 64), BFLOAT16), np.ones((2, 64, 64), BFLOAT16), np.int32([3, 4])
    first, second = (lower_for(H100, jax_ep.ragged_dot, *arrays)[0] for _ in range(2))
    assert "@mosaic_gpu" in first and first == second
    assert str(commands.ROOT) not in first


def test_a_kernel_can_be_exported(monkeypatch):
    monkeypatch.setattr(choice, "local_gpu", lambda: H100)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    export = jax.export.export(
        jax.jit(jax_ep.ragged_dot), platforms=["cuda"], disabled_checks=allowed
    )
    exported = export(np.ones((8, 64), BFLOAT16), np.ones((1, 64, 64), BFLOAT16), np.int32([3]))
    assert "@mosaic_gpu" in exported.mlir_module()


@pytest.mark.parametrize(("num_sms", "wanted"), [(None, 100), (7, 7)])
@pytest.mark.parametrize("name", ["ragged_dot", "gated_mlp"])
def test_both_passes_keep_to_the_sms_that_an_exchange_leaves(
    name, num_sms, wanted, lower_for, monkeypatch
):
    blocks = []

    def launch(name, body, sizes, inputs, outputs, count, **scratch):
        blocks.append(count)
        return [jnp.zeros(output.shape, output.dtype) for output in outputs]

    def total(rows, w):
        weights = [w] * (3 if name == "gated_mlp" else 1)
        with card._free_sms(100):
            return getattr(jax_ep, name)(rows, *weights, np.int32([3, 4]), num_sms=num_sms).sum()

    monkeypatch.setattr(pipeline, "launch", launch)
    arrays = np.ones((8, 64), BFLOAT16), np.ones((2, 64, 64), BFLOAT16)
    lower_for(H100, jax.value_and_grad(total, (0, 1)), *arrays)
    assert len(blocks) >= 3 and set(blocks) == {wanted}


@pytest.mark.parametrize("compute", [None, Fp8()])
def test_large_matrices_take_pairs_unless_an_exchange_has_some_sms(compute, lower_for, monkeypatch):
    paired, launch = [], pipeline.launch

    def recorded(*arguments, **options):
        paired.append(options["paired"])
        if options["paired"]:  # Other tests lower the other kernels.
            return launch(*arguments, **options)
        return [jnp.zeros(output.shape, output.dtype) for output in arguments[4]]

    def total(rows, w, num_sms):
        return jax_ep.ragged_dot(rows, w, np.int32([300]), compute=compute, num_sms=num_sms).sum()

    monkeypatch.setattr(pipeline, "launch", recorded)
    for width, num_sms, wanted in [(2560, None, True), (2560, 100, False), (2048, None, False)]:
        arrays = (jax.ShapeDtypeStruct(s, BFLOAT16) for s in [(512, 2560), (1, 2560, width)])
        paired.clear()
        run = jax.value_and_grad(functools.partial(total, num_sms=num_sms), (0, 1))
        lower_for(H100, run, *arrays)
        assert paired == [wanted] * 3


@pytest.mark.parametrize(("m_tiles", "n_tiles"), [([3, 0, 1, 20], 5), ([2, 7], 4), ([1], 1)])
def test_pairs_take_each_tile_once_and_agree_on_what_they_share(m_tiles, n_tiles):
    kernel = pipeline.Kernel("", (), lambda start, end: end - start, n_tiles, None, None, True)

    def tiles_of_a_block(_):
        def note(tile, state):
            entry = jnp.stack([tile.group, tile.m, tile.n, tile.is_stacked])
            return state[0] + 1, state[1].at[state[0]].set(entry)

        return kernel.fold_tiles(jnp.int32(m_tiles), 12, note, (0, jnp.full((12, 4), -1)))[1]

    pair = jax.vmap(tiles_of_a_block, axis_name="pair")
    first, second = np.array(jax.vmap(pair, axis_name="block")(np.ones((6, 2)))).swapaxes(0, 1)
    first, second = first[first[..., 0] >= 0], second[second[..., 0] >= 0]
    np.testing.assert_array_equal(second - first, np.where(first[:, 3:], *np.eye(4)[1:3]))
    found = sorted((g, m, n) for g, m, n, _ in [*first, *second] if n < n_tiles)
    assert found == [(g, *t) for g, m in enumerate(m_tiles) for t in np.ndindex(m, n_tiles)]


@pytest.fixture
def interpreted(monkeypatch):
    """Gives the CPU the kernels of an H100 with two SMs."""
    if jax.__version_info__ < (0, 11):
        pytest.skip("this JAX cannot interpret the kernels")
    monkeypatch.setattr(plgpu, "set_max_registers", lambda *_, **__: None)  # It is not interpreted.
    monkeypatch.setattr(choice, "local_gpu", lambda: H100._replace(sms=2))

    def start_product(left, right):
        return left[...].astype(jnp.float32) @ right[...].astype(jnp.float32).T

    def store_range(target, values, begin, end):
        def store(index, _):
            target[index] = values[index]

        jax.lax.fori_loop(begin, jnp.minimum(end, len(values)), store, None)

    monkeypatch.setattr(instructions, "start_product", start_product)
    monkeypatch.setattr(instructions, "store_range", store_range)
    kernels = [k for k in choice.KERNELS if "transposed" not in k.module]  # Its PTX is not, either.
    monkeypatch.setattr(choice, "KERNELS", kernels)
    # As on a GPU, a copy from beyond an array's end gives zeros.
    reads = {"out_of_bounds_reads": "uninitialized", "uninitialized_memory": "zero"}
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(**reads)):
        yield


def on_the_kernels(form, left, right, sizes):
    def multiply(left, right, sizes):
        operands = Operands([(left, [right])])
        return choice.multiply(Call(form, BFLOAT16), operands, Epilogue(), sizes, "gpu")[0]

    return jax.jit(multiply)(left, right, np.int32(sizes))


@pytest.mark.parametrize(
    "form", [Form.Y, *(pytest.param(form, marks=pytest.mark.slow) for form in (Form.X, Form.W))]
)
@pytest.mark.usefixtures("interpreted")
def test_the_products_are_right_in_the_interpreter_and_a_small_group_takes_half_a_tile(
    form, monkeypatch
):
    steps, wgmma, sizes = [], plgpu.wgmma, SIZES[4]

    def counted(*arguments):
        jax.debug.callback(lambda: steps.append(None))
        wgmma(*arguments)

    monkeypatch.setattr(plgpu, "wgmma", counted)
    (x, w, cotangent), (y, x_gradient, w_gradient) = problems.problem(sizes, capacity=403)
    given = {Form.X: x, Form.W: w, Form.Y: cotangent}
    found = on_the_kernels(form, *(given[one].astype(BFLOAT16) for one in form.operands), sizes)
    wanted = {Form.Y: y[:191], Form.X: x_gradient[:191], Form.W: w_gradient}[form]
    problems.assert_equal([found[: len(wanted)]], [wanted])
    jax.effects_barrier()
    # Four groups take one part of 64 rows. The fifth takes two whole tiles, or three parts for the
    # gradient of w. Each is two steps deep or two consumers wide, as there are 128 padded columns.
    assert len(steps) == 2 * (7 if form is Form.W else 8)


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted")
def test_the_fused_passes_match_the_plain_ones_in_the_interpreter():
    sizes = np.int32([3, 0, 70])
    (*arrays, biases), cotangent = jax.tree.map(
        BFLOAT16.type, problems.mlp_problem(sizes, 80, biased=(0, 2))
    )
    call, inputs = Call(Form.Y, BFLOAT16, operand_dtype=BFLOAT16), mlp.Inputs(*arrays, *biases)
    inputs = inputs._replace(parts=[np.split(matrices, [2]) for matrices in arrays[1:]])
    wanted, addends = (BFLOAT16,) * 3 + (None,) * 5, (None, jnp.asarray(4 * inputs.up), None)
    spec = mlp.Spec(
        call, activation.trace(problems.clamped, (80, 40)), BFLOAT16, keep=True, wanted=wanted
    )

    @functools.partial(jax.jit, static_argnums=0)
    def run(platform):
        matmuls = mlp.Matmuls(call, jnp.asarray(sizes), platform)
        y, *kept = mlp._forward(spec, matmuls, inputs)
        return y, mlp._backward(spec, matmuls, inputs, kept, jnp.asarray(cotangent), addends)

    problems.assert_close(run("gpu"), jax.tree.map(np.float32, run(None)), 0.02)


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted")
def test_the_fp8_product_is_exact_in_the_interpreter():
    sizes = np.int32([3, 0, 70])
    (x, w, _), _ = problems.problem(sizes, 80, 150, 140)
    rows, weights = problems.in_fp8(x)[0], problems.in_fp8(w, seed=1)[0]
    found = on_the_kernels(Form.Y, *map(as_operand, (rows, weights)), sizes)
    problems.assert_equal([found[:73]], [jax_ep.ragged_dot(rows, weights, sizes)[:73]])


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted")
def test_the_fp8_kernel_casts_the_hidden_rows_by_the_rule_in_the_interpreter(monkeypatch):
    sizes = np.int32([3, 0, 70])
    (*arrays, biases), _ = problems.mlp_problem(sizes, 80, 128, 256, biased=(0, 2))
    operands = (as_operand(problems.in_fp8(a, seed=i)[0]) for i, a in enumerate(arrays))
    call, inputs = Call(Form.Y, BFLOAT16, fp8=jax_ep.Fp8()), mlp.Inputs(*operands, *biases)
    spec = mlp.Spec(call, activation.trace(problems.swiglu, (80, 256)), BFLOAT16)

    def run(platform):
        forward = functools.partial(mlp._forward, spec, mlp.Matmuls(call, sizes, platform))
        return np.float32(jax.jit(forward)(inputs)[0][:73])

    wanted = run("cpu")
    monkeypatch.setattr(casts, "rows", None)  # No pass of their own may cast them.
    problems.assert_close(run("gpu"), wanted, 0.01)


def check_a_cast_of_more_tiles_than_a_grid_is_high():
    count = 2**23 + 128
    rows = jnp.broadcast_to(jnp.arange(count)[:, None] % 7 + 1, (count, 128)).astype(BFLOAT16)
    cast = jax.jit(
        lambda rows, sizes: choice.cast(rows, Fp8(), [Form.Y], sizes, choice.local_gpu())[0]
    )
    assert jax.jit(lambda a, b: (a.dequantize() == b).all())(cast(rows, np.int32([count])), rows)


# These give each block several tiles, each tile more steps than there are stages, and a last tile
# that is partly outside the array.
LARGE = {
    "shape": (3300, 320, 704),
    "every": [*SIZES, [1, 134, 700, 9, 0, 2400], [0, 3300] + [0] * 4],
}
TRAINED = {"sizes": [1, 134, 700, 9, 0, 2400], "shape": (3304, 704, 832)}
MANY = [np.random.default_rng(0).integers(0, 30, 128).tolist()]
# test_cards.py runs these on a GPU.
CHECKS = {
    "large": lambda: problems.check_values_and_gradients(BFLOAT16, **LARGE),
    "padded": lambda: problems.check_values_and_gradients(
        jnp.float16, (203, 100, 192), zero_tail=False, num_sms=3
    ),
    "many-groups": lambda: problems.check_values_and_gradients(
        BFLOAT16, (4000, 128, 512), MANY, preferred_element_type=jnp.float32
    ),
    "nan": lambda: problems.check_that_nan_stays_in_its_group(BFLOAT16),
    "scanned": problems.check_in_a_scanned_layer,
    "float32": lambda: problems.check_values_and_gradients(jnp.float32, implementation="lax"),
    "float32-highest": problems.check_the_highest_precision,
    "mlp": lambda: problems.check_mlp(BFLOAT16, **LARGE),
    "mlp-biased": lambda: problems.check_mlp(
        BFLOAT16, (203, 100, 200), (0, 1, 2), activation=problems.clamped, num_sms=3
    ),
    "mlp-no-gate": lambda: problems.check_mlp(
        BFLOAT16, biased=(1,), gated=False, activation=jax.nn.gelu, **LARGE
    ),
    "mlp-every-operation": lambda: problems.check_mlp(jnp.float16, activation=every_operation),
    "mlp-truth-values": lambda: problems.check_mlp(BFLOAT16, activation=problems.with_truth_values),
    "fp8": lambda: problems.check_fp8_product(**LARGE | {"shape": (3300, 640, 704)}),
    "fp8-mlp-fused": lambda: problems.check_fp8_mlp(
        (3300, 640, 384), (0, 1, 2), LARGE["every"], problems.clamped
    ),
    "fp8-recipe": lambda: training.check_the_recipe(Fp8(), 5e-3, **TRAINED),
    "fp8-recipe-pow2": lambda: training.check_the_recipe(Fp8(scale="pow2"), 1e-3, num_sms=3),
    "fp8-training": lambda: training.check_mlp(
        1e-3, 0.1, Fp8(), every=[TRAINED["sizes"]], shape=TRAINED["shape"], dtype=BFLOAT16
    ),
    "fp8-training-padded": lambda: training.check_mlp(
        1e-3, 0.1, Fp8(), biased=(0, 1, 2), num_sms=3
    ),
    "fp8-training-no-gate": lambda: training.check_mlp(
        1e-3, 0.1, Fp8(scale="pow2"), jax.nn.gelu, gated=False, shape=(304, 384, 384)
    ),
    "fp8-tall": check_a_cast_of_more_tiles_than_a_grid_is_high,
    "fp8-zero-scales": training.check_rows_whose_scale_is_zero,
    "fp8-loss-scales": lambda: training.check_loss_scales_and_nan(shape=(304, 256, 256)),
    "weighted": lambda: training.check_mlp(
        0, 0.01, every=[TRAINED["sizes"]], shape=TRAINED["shape"], dtype=BFLOAT16
    ),
    "weighted-float32": lambda: training.check_mlp(0, 0.01, BFLOAT16, biased=(0, 1, 2), num_sms=3),
    "parts": training.check_that_parts_are_read,
    "sums": training.check_that_calls_add_up_their_gradients,
    "fp8-layer": problems.check_an_fp8_layer,
    "fp8-mlp": lambda: problems.check_fp8_mlp(biased=(0, 1, 2), activation=problems.clamped),
}


def check_as_if_large(name, paired):
    """Only large matrices take pairs of blocks, and wide tiles for the backward epilogue."""
    least = 0 if paired else pipeline._LARGE_MATRIX
    with (
        mock.patch.object(pipeline, "_LARGE_MATRIX", least),
        mock.patch("jax_ep._src.experts.hopper.rows._SHORT_K", 0),
    ):
        CHECKS[name]()


PAIRED = ["large", "many-groups", "nan", "mlp-no-gate", "weighted", "parts", "sums"]
PAIRED += ["fp8-mlp-fused", "fp8-training"]
AS_IF_LARGE = {
    "weighted-wide": functools.partial(check_as_if_large, "weighted", False),
    **{f"{name}-paired": functools.partial(check_as_if_large, name, True) for name in PAIRED},
}
