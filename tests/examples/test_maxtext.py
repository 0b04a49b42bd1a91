"""examples/maxtext_adapter.py against MaxText's own dense and sparse layers.

These tests run where MaxText is installed, and docs/maxtext.md says how to install it.
"""

import importlib.util
import json
import os
import runpy
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ep
from jax_ep._src.experts import choice, mlp
from tests.support.commands import QUICK_VARIABLES, ROOT, run
from tests.support.job import QUICK_OPTIONS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("maxtext"), reason="needs MaxText"),
]

SCRIPT = "examples/maxtext_adapter.py"
# By default MaxText reports to Google Cloud, and looks for a cluster to join.
OFFLINE_VARIABLES = {"DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1"}
OFFLINE = """
    hardware=cpu skip_jax_distributed_system=true dataset_type=synthetic enable_checkpointing=false
    enable_goodput_recording=false monitor_goodput=false monitor_step_time_deviation=false
    enable_gcp_goodput_metrics=false enable_tensorboard=false jax_cache_dir= log_config=false
"""
TINY = """
    run_name=test override_model_config=true attention=dot_product dtype=float32 megablox=false
    base_emb_dim=32 base_mlp_dim=16 base_moe_mlp_dim=16 base_num_query_heads=4 base_num_kv_heads=4
    head_dim=8 vocab_size=64 base_num_decoder_layers=2 num_experts=8 max_target_length=16
    max_prefill_predict_length=8 per_device_batch_size=1 ici_fsdp_parallelism=1
    sharding_tolerance=1
"""
# The dense layer does not run with tensor parallelism on Explicit axes.
DENSE = "sparse_matmul=false shard_mode=auto expert_replicas_per_device=0"
BALANCED = "load_balance_loss_weight=1"
MODELS = {
    "mixtral": "model_name=mixtral-8x7b",
    "deepseek": """
        model_name=deepseek3-671b base_num_decoder_layers=3 first_num_dense_layers=1
        num_experts_per_tok=2 n_routing_groups=4 topk_routing_group=2 routed_bias_update_rate=0.01
        q_lora_rank=16 kv_lora_rank=16 qk_nope_head_dim=8 qk_rope_head_dim=8 v_head_dim=8
    """,
    "gpt-oss": "model_name=gpt-oss-20b sliding_window_size=8 mlp_activations_limit=1.0",
    "llama4": """
        model_name=llama4-17b-16e nope_layer_interval=2 inhomogeneous_layer_cycle_interval=2
        chunk_attn_window_size=8
    """,
}
MESHES = {
    "expert": "ici_expert_parallelism=8",
    "fsdp": "ici_expert_parallelism=4 ici_fsdp_parallelism=2",
    "tensor": "ici_expert_parallelism=4 ici_tensor_parallelism=2",
    "sequence": "ici_expert_parallelism=4 ici_tensor_sequence_parallelism=2",
    "context": """
        ici_expert_parallelism=4 ici_context_parallelism=2 context_parallel_load_balance=false
    """,
    "pipeline": "ici_expert_parallelism=4 ici_pipeline_parallelism=2",
    "fsdp+tensor": "ici_expert_parallelism=2 ici_fsdp_parallelism=2 ici_tensor_parallelism=2",
    "tensor+sequence": """
        ici_expert_parallelism=2 ici_tensor_parallelism=2 ici_tensor_sequence_parallelism=2
    """,
    "pipeline+tensor": """
        ici_expert_parallelism=2 ici_pipeline_parallelism=2 ici_tensor_parallelism=2
    """,
    "one-rank": "ici_fsdp_parallelism=8",
}


def arguments(folder, model, mesh, more=""):
    words = f"{OFFLINE} {TINY} base_output_directory={folder} {MODELS[model]} {MESHES[mesh]} {more}"
    return list({word.partition("=")[0]: word for word in words.split()}.values())


@pytest.fixture
def maxtext(monkeypatch, tmp_path):
    for name, value in OFFLINE_VARIABLES.items():
        monkeypatch.setenv(name, value)
    from maxtext.configs import pyconfig
    from maxtext.layers.moe import RoutedMoE

    # This undoes `install` after the test.
    monkeypatch.setattr(RoutedMoE, "sparse_matmul", RoutedMoE.sparse_matmul)
    base = os.path.join(os.path.dirname(pyconfig.__file__), "base.yml")
    # MaxText's train.py sets this.
    with jax.remove_size_one_mesh_axis_from_type(True):
        yield types.SimpleNamespace(
            install=runpy.run_path(str(ROOT / SCRIPT))["install"],
            config=lambda *case: pyconfig.initialize(["", base, *arguments(tmp_path, *case)]),
        )


def loss_and_gradients(config):
    """With random parameters, since MaxText starts the biases at zero."""
    from flax import nnx
    from flax.core.spmd import logical_axis_rules
    from maxtext.trainers.pre_train import train
    from maxtext.utils import maxtext_utils, model_creation_utils

    mesh, rng = maxtext_utils.get_mesh_from_config(config), np.random.default_rng(0)

    def random_like(leaf):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            value = jnp.broadcast_to(jax.random.key(0), leaf.shape)
        else:
            value = rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype)
        return jax.device_put(value, leaf.sharding)

    shape = (config.micro_batch_size_to_train_on, config.max_target_length)
    batch = {name: rng.integers(0, 64, shape, np.int32) for name in ("inputs", "targets")}
    is_padded = config.moe_exclude_padding_from_routing
    lengths = rng.integers(1 if is_padded else shape[1], shape[1] + 1, (shape[0], 1))
    for name in ("inputs", "targets"):
        batch[f"{name}_position"] = np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)
        batch[f"{name}_segmentation"] = np.int32(np.arange(shape[1]) < lengths)

    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        _, model = model_creation_utils.create_nnx_abstract_model(config, mesh)
        graph, *state = nnx.split(model, nnx.Param, ...)

        def loss(params, rest, batch):
            model = nnx.merge(graph, params, rest, copy=True)
            total, more = train.loss_fn(model, config, dict(batch), None, None)
            return total, (more["moe_lb_loss"], more["moe_bias_updates"])

        step = jax.jit(jax.value_and_grad(loss, has_aux=True), compiler_options=QUICK_OPTIONS)
        inputs = (*jax.tree.map(random_like, state), batch)
        lowered = step.lower(*inputs)
        return jax.device_get(lowered.compile()(*inputs)), lowered.as_text()


def assert_close(found, wanted):
    kernels = []
    for (path, right), mine in zip(
        jax.tree.leaves_with_path(wanted), jax.tree.leaves(found), strict=True
    ):
        name, largest = jax.tree_util.keystr(path), np.abs(right).max()
        np.testing.assert_allclose(mine, right, 0, 2e-4 * largest + 1e-8, False, err_msg=name)
        kernels += [largest] * ("['wo'].value" in name)
    assert kernels and min(kernels) > 1e-5


# Every model meets FSDP, tensor, sequence and pipeline parallelism.
CASES = [
    ("mixtral", "fsdp", BALANCED),
    ("mixtral", "tensor+sequence", ""),
    ("mixtral", "pipeline", BALANCED),
    ("mixtral", "context", "prefuse_moe_weights=true remat_policy=minimal"),
    ("mixtral", "fsdp+tensor", "shard_mode=explicit"),
    ("mixtral", "one-rank", "remat_policy=none"),
    ("mixtral", "expert", "expert_replicas_per_device=1 remat_policy=custom moe_x_sorted=device"),
    ("deepseek", "fsdp+tensor", f"{BALANCED} moe_use_megatron_seq_aux_loss=true"),
    ("deepseek", "sequence", ""),
    ("deepseek", "pipeline", ""),
    ("gpt-oss", "fsdp", ""),
    ("gpt-oss", "tensor+sequence", ""),
    ("gpt-oss", "tensor+sequence", "remat_policy=minimal"),
    ("gpt-oss", "pipeline+tensor", "base_num_decoder_layers=4"),
    ("llama4", "fsdp+tensor", ""),
    ("llama4", "sequence", ""),
    ("llama4", "pipeline", "base_num_decoder_layers=4"),
]


@pytest.mark.parametrize(("model", "mesh", "more"), CASES)
def test_the_loss_and_its_gradients_are_the_dense_layers(maxtext, model, mesh, more):
    config = maxtext.config(model, mesh, more)
    maxtext.install(config, backend="host")
    found, program = loss_and_gradients(config)
    jax_ep.check()
    wanted, dense = loss_and_gradients(maxtext.config(model, mesh, f"{more} {DENSE}"))
    assert "jax_ep_host_combine" in program and "jax_ep" not in dense
    assert_close(found, wanted)


@pytest.mark.parametrize(
    ("model", "mesh", "more"),
    [
        ("deepseek", "fsdp", ""),
        ("mixtral", "fsdp", "num_moe_token_chunks=2"),
        ("mixtral", "fsdp+tensor", "shard_mode=explicit num_moe_token_chunks=2"),
        ("deepseek", "context", "num_moe_token_chunks=2 moe_exclude_padding_from_routing=true"),
    ],
)
def test_the_balance_loss_has_the_gradient_of_the_sparse_layers(maxtext, model, mesh, more):
    """The dense layer's differs. The sparse one reports the loss of its first device alone."""
    more = f"{BALANCED} {more}"
    config = maxtext.config(model, mesh, more)
    # On the CPU, the sparse layer runs only with no expert parallelism.
    fsdp = config.ici_expert_parallelism * config.ici_fsdp_parallelism
    sparse = f"{more} ici_expert_parallelism=1 ici_fsdp_parallelism={fsdp}"
    ((_, (_, steps)), gradients), _ = loss_and_gradients(maxtext.config(model, mesh, sparse))
    maxtext.install(config, backend="host")
    ((_, (_, our_steps)), our_gradients), _ = loss_and_gradients(config)
    jax_ep.check()
    assert_close((our_steps, our_gradients), (steps, gradients))


def test_chunks_and_replicas_reach_the_layer(maxtext, monkeypatch):
    given, moe = [], jax_ep.moe
    monkeypatch.setattr(jax_ep, "moe", lambda *a, **k: given.append(k) or moe(*a, **k))
    options = "num_moe_token_chunks=2 expert_replicas_per_device=1"
    config = maxtext.config("mixtral", "expert", options)
    maxtext.install(config, backend="host")
    loss_and_gradients(config)
    assert {(options["chunks"], options["spare"]) for options in given} == {(2, 1)}


@pytest.mark.parametrize(
    ("policy", "is_fused"),
    [("full", True), ("minimal", False), ("custom", True), ("custom moe_mlpwi_0=device", False)],
)
def test_the_experts_honour_the_precision_and_are_fused_unless_their_parts_are_saved(
    maxtext, monkeypatch, policy, is_fused
):
    precisions, fused, multiply, forward = set(), [], choice.multiply, mlp.forward

    def recorded(call, *arguments):
        precisions.add(call.precision)
        return multiply(call, *arguments)

    monkeypatch.setattr(choice, "multiply", recorded)
    monkeypatch.setattr(mlp, "forward", lambda *a: fused.append(a) or forward(*a))
    options = f"dtype=bfloat16 matmul_precision=highest remat_policy={policy}"
    config = maxtext.config("gpt-oss", "expert", options)
    maxtext.install(config, backend="host")
    loss_and_gradients(config)
    assert (precisions, bool(fused)) == ({(jax.lax.Precision.HIGHEST,) * 2}, is_fused)


@pytest.mark.parametrize(
    ("mesh", "tokens"), [("expert", 16), ("fsdp+tensor", 32), ("sequence", 32), ("pipeline", 16)]
)
def test_init_gets_the_tokens_of_one_device(maxtext, monkeypatch, mesh, tokens):
    given = {}
    monkeypatch.setattr(jax_ep, "init", lambda *_, **options: given.update(options))
    maxtext.install(maxtext.config("mixtral", mesh), timeout=5)
    sizes = {"max_tokens": tokens, "hidden": 32, "top_k": 2, "dtype": jnp.float32}
    assert given == sizes | {"timeout": 5}


@pytest.mark.parametrize(
    "option",
    [
        "quantization=int8",
        "sparse_matmul=false",
        "use_ring_of_experts=true",
        "ragged_buffer_factor=2.0",
        "custom_mesh_and_rule=cp-as-ep",
        "use_2d_fsdp_sharding=true",
        "moe_chunk_barrier=true",
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(maxtext, option):
    config = maxtext.config("mixtral", "expert", option)
    with pytest.raises(ValueError, match=f"adapter cannot serve .*{option.partition('=')[0]}="):
        maxtext.install(config)
    assert not jax_ep.is_initialized()


@pytest.mark.parametrize(
    ("model", "mesh", "more", "tolerance"),
    [
        ("deepseek", "fsdp+tensor", "gradient_accumulation_steps=2", 1e-4),
        ("mixtral", "pipeline", "dtype=bfloat16 enable_checkpointing=true", 1e-2),
    ],
)
def test_train_py_takes_the_steps_of_the_dense_layer(tmp_path, model, mesh, more, tolerance):
    def losses(name, *program, dense=""):
        metrics = tmp_path / f"{name}.jsonl"
        options = f"{more} {dense} steps=4 learning_rate=0.01 metrics_file={metrics}"
        variables = OFFLINE_VARIABLES | QUICK_VARIABLES | {"JAX_NUM_CPU_DEVICES": "8"}
        command = [*program, *arguments(tmp_path / name, model, mesh, options)]
        output = run(sys.executable, *command, JAX_PLATFORMS="cpu", **variables)
        assert ("use jax-ep: Info(backend='host'" in output) == (not dense)
        return [json.loads(line)["learning/loss"] for line in metrics.read_text().splitlines()]

    found = losses("ours", SCRIPT)
    wanted = losses("dense", "-m", "maxtext.trainers.pre_train.train", dense=DENSE)
    np.testing.assert_allclose(found, wanted, rtol=tolerance)
    assert len(found) == 4 and found[-1] < found[0]
