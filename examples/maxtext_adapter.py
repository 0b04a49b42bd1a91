"""Runs MaxText's routed experts through `jax_ep.moe`, with MaxText unchanged. See docs/maxtext.md.

As a script it is MaxText's train.py, and takes the same arguments:

    python examples/maxtext_adapter.py model_name=mixtral-8x7b ici_expert_parallelism=8 ...

In a program of your own, call `install(config)` before the model is traced.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from maxtext.common.common_types import DecoderBlockType
from maxtext.layers import moe as maxtext_moe
from maxtext.utils import maxtext_utils, sharding

import jax_ep

AXIS = "expert"

# These options must be off, which in MaxText means false, empty or None.
_UNSERVED = {
    "the adapter has no quantised experts": (
        "quantization",
        "fp8_moe",
        "weight_sparsity_n",
    ),
    "it quantises MaxText's own exchange; pass wire=jax_ep.Fp8() to install()": (
        "moe_quantize_token_all_gather",
        "moe_quantize_dispatch_fwd_method",
        "moe_quantize_dispatch_bwd_method",
        "moe_quantize_combine_fwd_method",
        "moe_quantize_combine_bwd_method",
    ),
    "it selects another implementation of the layer": (
        "te_moe_block",
        "use_ring_of_experts",
        "use_batch_split_schedule",
        "use_lineage",
        "use_m3_model",
    ),
    "the adapter needs three kernels [experts, in, out], with the experts on the expert axis": (
        "custom_mesh_and_rule",
        "shard_exp_on_fsdp",
        "use_2d_fsdp_sharding",
        "prefetch_fsdp_weights",
        "moe_flat_fsdp_weights",
        "moe_unsliced_prefused_wi",
        "moe_use_fused_gmm3d",
    ),
    "it needs results that only MaxText's own exchange gives": (
        "defer_small_all_reduces",
        "moe_dropless_fallback",
        "moe_log_max_load_ratio",
        "log_required_ragged_buffer_factor",
    ),
    "jax_ep.moe always overlaps its chunks": ("moe_chunk_barrier",),
    "the adapter serves one fixed mesh of running processes": (
        "compile_topology",
        "elastic_enabled",
        "enable_diloco",
        "enable_single_controller",
    ),
}


def install(
    config: Any, mesh: Mesh | None = None, *, wire: Any = None, **init_options: Any
) -> None:
    """Calls `jax_ep.init`, and makes every `RoutedMoE` use `jax_ep.moe`. Every process calls it.

    Args:
      config: what MaxText's `pyconfig.initialize` returned.
      mesh: the model's mesh; by default the one that MaxText makes from `config`.
      wire: as in `jax_ep.moe`.
      **init_options: for `jax_ep.init`, such as `backend`. They win over the sizes of `config`.
    """
    if problems := _unserved_options(config):
        raise ValueError("jax-ep's MaxText adapter cannot serve " + "; ".join(problems))
    mesh = mesh or maxtext_utils.get_mesh_from_config(config)
    axes = _Axes.of(config, mesh)
    sizes = {
        "max_tokens": _most_tokens(config, mesh, axes),
        "hidden": config.moe_expert_input_dim
        if config.moe_expert_input_dim > 0
        else config.emb_dim,
        "top_k": config.num_experts_per_tok,
        "dtype": config.dtype,
    }
    jax_ep.init(mesh, AXIS, **sizes | init_options)
    maxtext_moe.RoutedMoE.sparse_matmul = functools.partialmethod(_routed_experts, wire=wire)


def _value(config: Any, name: str) -> Any:
    found = getattr(config, name)
    return getattr(found, "value", found)  # Some options are enums.


def _unserved_options(config: Any) -> list[str]:
    value = functools.partial(_value, config)
    reasons = {name: why for why, names in _UNSERVED.items() for name in names if value(name)}
    for name in ("capacity_factor", "ragged_buffer_factor"):
        if value(name) > 0:
            reasons[name] = "it drops tokens, which jax_ep.moe never does; set it to -1"
    if config.num_experts <= 1:
        reasons["num_experts"] = "the model has no routed experts"
    if not config.sparse_matmul:
        reasons["sparse_matmul"] = "the adapter takes the place of the sparse path"
    if config.attention.startswith("vllm"):
        reasons["attention"] = "it selects another implementation of the layer"
    return [f"{name}={value(name)!r} ({why})" for name, why in reasons.items()]


@dataclasses.dataclass(frozen=True)
class _Axes:
    """The mesh axes, of more than one device, over which MaxText's rules split each dimension."""

    batch: tuple[str, ...]
    sequence: tuple[str, ...]
    # The inner width of an expert. FSDP's axes are left out, so XLA gathers the kernels over them.
    inner: tuple[str, ...]
    # The width of a token, after the experts.
    width: tuple[str, ...]

    @classmethod
    def of(cls, config: Any, mesh: Mesh) -> "_Axes":
        def resolve(name: str) -> tuple[str, ...]:
            [entry] = sharding.logical_to_mesh_axes((name,), mesh, config.logical_axis_rules)
            return (entry,) if isinstance(entry, str) else tuple(entry or ())

        inner = resolve("mlp_no_fsdp")
        width = tuple(axis for axis in resolve("activation_embed_routed") if axis in inner)
        sequence = resolve("activation_norm_length_routed")
        return cls(resolve("activation_batch"), sequence, inner, width)


def _most_tokens(config: Any, mesh: Mesh, axes: _Axes) -> int:
    """The most tokens that one device brings to one layer, in training or evaluation."""
    batch = max(config.micro_batch_size_to_train_on, config.micro_batch_size_to_eval_on)
    sparse_layers = config.num_decoder_layers - config.first_num_dense_layers
    is_pipelined = config.using_pipeline_parallelism and not config.mtp_num_layers
    if is_pipelined and config.pipeline_parallel_layers >= sparse_layers:
        batch = math.ceil(batch / config.num_pipeline_microbatches)
    # Devices that each hold a part of an expert all work on the same tokens.
    splitting = {AXIS, *axes.batch, *axes.sequence}.difference(axes.inner)
    devices = math.prod(mesh.shape[axis] for axis in splitting)
    return math.ceil(batch * config.max_target_length / devices)


def _routed_experts(
    layer: Any,
    x: Array,
    logits: Array,
    unbiased_logits: Array | None,
    *kernels_and_biases: Array | None,
    wire: Any,
    moe_qwag_weight_amax: None = None,  # Only quantised experts have one.
    **routing: Any,
) -> tuple[Array, Array | None, Array | None]:
    """Takes the place of `RoutedMoE.sparse_matmul`. Routing stays MaxText's own."""
    config = layer.config
    weights, ids = layer.get_topk(logits, unbiased_logits, layer.rngs, **routing)
    # In a forced routing, MaxText takes every id that is no expert for an unused choice.
    ids = jnp.where(maxtext_moe.valid_expert_mask(ids, layer.num_experts), ids, -1)
    # Llama 4 scales a token before its expert, by the sigmoid of the router's score.
    is_llama4 = config.decoder_block == DecoderBlockType.LLAMA4
    if is_llama4:
        weights = jax.nn.sigmoid(weights.astype(jnp.float32)).astype(layer.dtype)

    axes = _Axes.of(config, layer.mesh)
    inner, width = axes.inner or None, axes.width or None
    specs = {"gate": P(AXIS, None, inner), "up": P(AXIS, None, inner), "down": P(AXIS, inner, None)}
    specs |= {"gate_bias": P(AXIS, inner), "up_bias": P(AXIS, inner), "down_bias": P(AXIS, width)}
    params = {k: v for k, v in zip(specs, kernels_and_biases, strict=True) if v is not None}
    # `Mlp` is faster, but has none of MaxText's names for its values.
    named = functools.partial(_experts_with_names, layer, axes)
    with jax.default_matmul_precision(_value(config, "matmul_precision")):
        y = jax_ep.moe(
            named if _saves_values_of_experts(config) else jax_ep.Mlp(layer.apply_ffn_activation),
            params,
            x,
            ids,
            weights,
            axis_name=AXIS,
            mesh=layer.mesh,
            token_spec=P(axes.batch or None, axes.sequence or None),
            param_specs={name: specs[name] for name in params},
            out_spec=P(axes.batch or None, axes.sequence or None, width),
            wire=wire,
            weights_on="input" if is_llama4 else "output",
            chunks=config.num_moe_token_chunks,
            spare=config.expert_replicas_per_device,
        )
    # The router's bias must not reach the gradient of the loss.
    scores = logits if unbiased_logits is None else unbiased_logits
    loss = _balance_loss(layer, axes, ids, scores, routing.get("token_mask"))
    return y.astype(layer.dtype), loss, _bias_update(layer, ids)


def _saves_values_of_experts(config: Any) -> bool:
    policy = _value(config, "remat_policy") or "none"
    if policy != "custom":
        return policy.startswith("minimal")
    saved, offloaded = maxtext_utils.get_save_and_offload_names(config)
    names = {name.removeprefix("moe_") for name in (*saved, *offloaded)}
    return not names.isdisjoint(("x_sorted", "mlpwi_0", "mlpwi_1", "mlpwo"))


def _experts_with_names(
    layer: Any, axes: _Axes, params: Mapping[str, Array], rows: Array, plan: jax_ep.Plan
) -> Array:
    """One device's part of its experts. The names are those of MaxText's remat policies."""

    def multiply(rows: Array, kernel: str) -> Array:
        return jax_ep.ragged_dot(rows, params[kernel], plan.group_sizes)

    def finish(product: Array, bias: str, name: str) -> Array:
        if bias in params:
            # Rows past the last group have no expert, and get no bias.
            product += params[bias].at[plan.row_expert].get(mode="fill", fill_value=0)
        if layer.config.activations_in_float32:
            product = product.astype(jnp.float32)
        return checkpoint_name(checkpoint_name(product, name), f"moe_{name}")

    rows = checkpoint_name(rows, "moe_x_sorted")
    gated = finish(multiply(rows, "gate"), "gate_bias", "mlpwi_0")
    linear = finish(multiply(rows, "up"), "up_bias", "mlpwi_1")
    result = multiply(layer.apply_ffn_activation(gated, linear), "down")
    # Each device keeps only its part of a row's sum, so that `combine` sends every value once.
    if axes.width:
        result = lax.psum_scatter(result, axes.width, scatter_dimension=1, tiled=True)
    if others := tuple(axis for axis in axes.inner if axis not in axes.width):
        result = lax.psum(result, others)
    return finish(result, "down_bias", "mlpwo")


def _balance_loss(
    layer: Any, axes: _Axes, ids: Array, scores: Array, mask: Array | None
) -> Array | None:
    config = layer.config
    is_training = config.model_call_mode != "inference"
    if config.load_balance_loss_weight <= 0 or layer.is_hash_routing or not is_training:
        return None
    if maxtext_moe.uses_megatron_seq_aux_loss(config):
        return layer.megatron_seq_aux_loss(scores, token_mask=mask)

    # `sparse_matmul` takes each chunk of each device's part of a sequence for a sequence.
    batch, length = ids.shape[:2]
    shards = math.gcd(length, math.prod(layer.mesh.shape[axis] for axis in axes.sequence))
    chunks = math.gcd(length // shards, config.num_moe_token_chunks)
    chances = jax.nn.softmax(scores.astype(jnp.float32)).astype(layer.dtype)
    ids, chances, mask = jax.tree.map(
        lambda array: array.reshape(batch, shards, chunks, -1, *array.shape[2:]),
        (ids, chances, mask),
    )

    def of_part(ids: Array, chances: Array, mask: Array | None) -> Array:
        return layer.load_balance_loss(ids, chances, token_mask=mask)

    losses = jax.vmap(jax.vmap(of_part, 1), 1)(ids, chances, mask)  # [shards, chunks]
    if mask is None:
        return losses.mean()
    # Within a chunk, the mean is over the parts that are not all padding.
    parts = mask.any(axis=3).sum(axis=0)
    return ((losses * parts).sum(axis=0) / jnp.maximum(parts.sum(axis=0), 1)).mean()


def _bias_update(layer: Any, ids: Array) -> Array | None:
    """The step for the router's bias, with which DeepSeek-V3 balances its experts."""
    config = layer.config
    if not layer.should_update_load_balance():
        return None
    # With several micro-batches, train.py expects counts, which it adds up before it takes a step.
    if config.gradient_accumulation_steps > 1 or config.using_pipeline_parallelism:
        return maxtext_moe.calculate_expert_counts(ids, config.num_experts)
    rate = config.routed_bias_update_rate
    return maxtext_moe.calculate_load_balance_updates(ids, config.num_experts, rate)


def main(argv: Sequence[str]) -> None:
    from maxtext.common import checkpointing
    from maxtext.trainers.pre_train import train

    run, save = train.run, checkpointing.save_checkpoint

    def run_with_jax_ep(config: Any, *arguments: Any, **options: Any) -> None:
        install(config)
        print(f"The routed experts use jax-ep: {jax_ep.info()}")
        run(config, *arguments, **options)
        jax_ep.check(everywhere=True)
        jax_ep.finalize()

    def save_unless_failed(*arguments: Any, **options: Any) -> Any:
        # A fault on any rank puts NaN into the parameters of all, which must not be saved.
        jax_ep.check(everywhere=True)
        return save(*arguments, **options)

    train.run, checkpointing.save_checkpoint = run_with_jax_ep, save_unless_failed
    train.main(argv)


if __name__ == "__main__":
    from absl import app

    app.run(main, sys.argv)
