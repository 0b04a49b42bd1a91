"""The Hopper kernel for packed weights and for few rows. Pallas's interpreter cannot run it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ep
from jax_ep._src.experts import choice
from jax_ep._src.experts.forms import Call, Epilogue, Form, Operands
from tests.experts import checkpoints, problems, training
from tests.experts.checkpoints import FORMATS, KINDS, check_mlp, check_product
from tests.experts.problems import H100
from tests.support.job import AXIS, make_mesh

FP8 = jax_ep.Fp8()


@pytest.mark.parametrize(
    ("kind", "compute"), [*((kind, None) for kind in FORMATS), ("mxfp4", FP8), ("fp8", FP8)]
)
def test_an_mlp_of_any_width_lowers_to_two_kernels_that_read_the_weights_as_they_are(
    kind, compute, lower_for
):
    weights = [checkpoints.packed(kind, 3, *shape)[0] for shape in [(160, 96), (96, 160)]]
    rows = np.ones((5, 160), jnp.bfloat16)
    rows = problems.in_fp8(rows)[0] if compute else rows
    options = {"activation": jax.nn.relu, "compute": compute, "zero_tail": False}
    run = functools.partial(jax_ep.gated_mlp, **options)
    with jax.enable_x64(kind in ("int4", "fp8")):
        text, warned = lower_for(H100, run, rows, None, *weights, np.int32([3, 0, 1]))
    assert (text.count("custom_call @mosaic_gpu"), warned) == (2, [])
    assert not re.search(r"stablehlo\.(pad|transpose) .*tensor<3x", text)


@pytest.mark.parametrize(
    ("given", "columns", "usual_rows", "is_in_fp8_kernel"),
    [
        ("tiles", (320, 320), None, True),
        ("tiles", (512, 256), None, False),
        ("tiles", (320, 160), None, False),
        ("tiles", (192, 384), None, False),
        ("tiles", (320, 320), 128, False),
        ("columns", (320, 320), None, False),
    ],
)
def test_many_rows_take_the_fp8_kernel_if_their_weights_are_scaled_in_whole_tiles(
    given, columns, usual_rows, is_in_fp8_kernel, lower_for
):
    """The columns are those that were packed, and those after a cut or a join."""
    tensors, _ = checkpoints.tensors("fp8", 2, 128, columns[0])
    if given == "columns":
        tensors["scales"] = np.ones((2, 320, 1), np.float32)
    taken = np.arange(columns[1]) % columns[0]
    w = jax.tree.map(lambda leaf: leaf[:, :, taken], jax_ep.pack_weights(**tensors))
    call = Call(Form.Y, jnp.dtype(jnp.bfloat16), fp8=FP8, usual_rows=usual_rows)

    def multiply(rows, w, sizes):
        return choice.multiply(call, Operands([(rows, [w])]), Epilogue(), sizes, "gpu")

    text, _ = lower_for(H100, multiply, np.ones((512, 128), jnp.bfloat16), w, np.int32([3, 4]))
    assert ("grouped_matmul_fp8" in text) == is_in_fp8_kernel


@pytest.mark.parametrize(("tokens", "is_in_fp8_kernel"), [(32, False), (128, True)])
def test_moe_chooses_kernels_for_the_usual_rows_and_not_for_the_capacity(
    tokens, is_in_fp8_kernel, lower_for
):
    mesh = make_mesh((8,), (AXIS,))
    jax_ep.init(mesh, AXIS, max_tokens=tokens, hidden=128, top_k=2, backend="xla")
    params = dict.fromkeys(["gate", "up", "down"], checkpoints.packed("fp8", 16, 128, 128)[0])
    run = functools.partial(jax_ep.moe, jax_ep.Mlp(compute=FP8), axis_name=AXIS, mesh=mesh)
    x, ids = np.ones((8 * tokens, 128), jnp.bfloat16), np.zeros((8 * tokens, 2), np.int32)
    text, _ = lower_for(H100, run, params, x, ids, np.float32(ids))
    assert "gated_mlp_up" in text and ("gated_mlp_up_fp8" in text) == is_in_fp8_kernel


@pytest.mark.parametrize("rows", [16, 32, 40, 64])
def test_router_weights_fit_every_set_of_heights(rows, lower_for):
    arrays, _ = training.problem([3, 4], (rows, 128, 128), dtype=jnp.bfloat16)
    text, warned = lower_for(H100, training.ours, *arrays, np.int32([3, 4]))
    assert (text.count("custom_call @mosaic_gpu"), warned) == (2, [])


def check_that_no_call_copies_the_weights(generation):
    """On the kernels of those cards, and at gpt-oss's width, which is no multiple of 128."""
    plain = jax.device_put(jnp.ones((4, 2880, 2880), jnp.bfloat16), jax.devices()[0])
    placement = jax_ep.balance(np.ones(4), ranks=1, spare=1)
    packed = [checkpoints.packed(kind, 4, 2880, 2880)[0] for kind in ("mxfp4", "int8")]
    for w in map(placement.lay_out, [plain, jax_ep.quantize_weights(plain), *packed]):
        arguments = plain[0, :16], w, w, w, np.int32([3] * 5)
        with choice.as_generation(generation):
            memory = jax.jit(jax_ep.gated_mlp).lower(*arguments).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 2**21, memory


# These take every height, and give each block several tiles and each tile more steps than stages.
FEW = {"shape": (380, 1600, 8200), "every": [[1, 17, 40, 0, 60, 150], [0] * 6]}
MANY = {"shape": (3300, 1600, 2824), "every": [[1, 134, 700, 50, 90, 2300]]}
same_bits = checkpoints.check_that_bits_do_not_depend_on_the_batch
# test_cards.py runs these on a GPU.
CHECKS = {
    **{kind: functools.partial(check_product, kind) for kind in KINDS},
    "few": lambda: check_product("mxfp4", **FEW),
    "many": lambda: check_product("int4", **MANY),
    "float16": lambda: check_product("nvfp4", dtype=jnp.float16),
    "fp8-rows-few": lambda: check_product("fp8", fp8=True, **FEW),
    "fp8-rows-many": lambda: check_product("mxfp4", fp8=True, **MANY),
    "fp8-rows-many-tiles": lambda: check_product("fp8", fp8=True, **MANY),
    "plain-two-slabs": lambda: problems.check_values_and_gradients(
        jnp.dtype(jnp.bfloat16), (380, 1600, 2760), FEW["every"]
    ),
    "fp8-rows-two-slabs": lambda: check_product(
        "mxfp4", fp8=True, **FEW | {"shape": (380, 640, 5632)}
    ),
    "fp8-rows-widened": lambda: check_product("int4", fp8=True),
    "mlp": lambda: check_mlp("mxfp4"),
    "mlp-fp8": lambda: check_mlp("mxfp4", compute=FP8),
    "weighted": lambda: training.check_mlp(
        0, 0.01, every=[[37, 2]], shape=(40, 128, 128), dtype=jnp.bfloat16
    ),
    "same-bits": lambda: same_bits(None),
    "same-bits-packed": lambda: same_bits("nvfp4"),
    "same-bits-fp8": lambda: same_bits("mxfp4", compute=FP8),
    "same-bits-fp8-tiles": lambda: same_bits("fp8", compute=FP8),
    "no-copies": lambda: check_that_no_call_copies_the_weights(None),
    "no-copies-sm_80": lambda: check_that_no_call_copies_the_weights(8),
}
