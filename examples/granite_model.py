"""Granite's MoE transformer, with a cache of keys and values.

Arrays are global, on an Explicit mesh with the one axis "expert". Each rank has its own experts,
and a copy of all other weights. Tokens leave their rank only in `mix_experts`, which is all of
the model that uses jax-ep.
"""

import functools

import jax
import jax.numpy as jnp
from granite_checkpoint import Config, Params
from jax import Array, P, lax

import jax_ep

# It stands in place of a token before a shorter prompt of a batch, and after an answer's end.
NO_TOKEN = -1

# One layer's keys and values, each [sequences, slots, heads, head size].
Cache = tuple[Array, Array]


def batch_spec(sequences: int) -> P:
    """Each rank has its own sequences and their cache if they divide evenly, and otherwise all.

    `moe` takes either. It divides the tokens that the ranks share, so each is sent only once.
    """
    return P() if sequences % jax.sharding.get_abstract_mesh().size else P("expert")


def mix_experts(config: Config, layer: Params, x: Array, is_token: Array) -> Array:
    scores = jnp.dot(x, layer["router"], preferred_element_type=jnp.float32)
    scores, ids = lax.top_k(scores, config.num_experts_per_tok)
    ids = jnp.where(is_token[..., None], ids, -1)  # NO_TOKEN goes to no expert.
    # For FP8 experts, a token is cast once, before it is sent.
    in_fp8 = isinstance(layer["experts"]["gate"], jax_ep.Quantized)
    return jax_ep.moe(
        jax_ep.Mlp(),
        layer["experts"],
        x,
        ids,
        jax.nn.softmax(scores),
        axis_name="expert",
        quantize=jax_ep.Fp8() if in_fp8 else None,
    )


def normalise(config: Config, x: Array, gain: Array) -> Array:
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt((wide * wide).mean(-1, keepdims=True) + config.rms_norm_eps)
    return wide.astype(x.dtype) * gain


def rotate(config: Config, heads: Array, positions: Array) -> Array:
    """The rotary embedding, which pairs a head's first half with its second."""
    a, b = jnp.split(heads, 2, axis=-1)
    rates = config.rope_theta ** -(jnp.arange(a.shape[-1]) / a.shape[-1])
    angles = positions[:, :, None, None] * rates
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(heads.dtype)


def attend(
    config: Config, layer: Params, cache: Cache, x: Array, slot: int, first_slots: Array
) -> tuple[Array, Cache]:
    keys, values = cache
    slots = slot + jnp.arange(x.shape[1])
    positions = slots - first_slots[:, None]
    q, k, v = ((x @ layer[name]).reshape(*x.shape[:2], -1, keys.shape[-1]) for name in "qkv")
    keys = lax.dynamic_update_slice_in_dim(keys, rotate(config, k, positions), slot, 1)
    values = lax.dynamic_update_slice_in_dim(values, v, slot, 1)
    cached = jnp.arange(keys.shape[1])
    is_seen = (first_slots[:, None, None] <= cached) & (cached <= slots[:, None])
    mixed = jax.nn.dot_product_attention(
        rotate(config, q, positions),
        keys,
        values,
        mask=is_seen[:, None],
        scale=config.attention_multiplier,
    )
    return mixed.reshape(x.shape) @ layer["o"], (keys, values)


# This is compiled once for all layers. A `scan` would do that too, but copy each layer's weights
# out of their stack at every step.
@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def run_layer(
    config: Config,
    layer: Params,
    cache: Cache,
    x: Array,
    tokens: Array,
    slot: int,
    first_slots: Array,
) -> tuple[Array, Cache]:
    normal = normalise(config, x, layer["attention_norm"])
    attended, cache = attend(config, layer, cache, normal, slot, first_slots)
    x += config.residual_multiplier * attended
    normal = normalise(config, x, layer["experts_norm"])
    x += config.residual_multiplier * mix_experts(config, layer, normal, tokens != NO_TOKEN)
    return x, cache


@functools.partial(jax.jit, static_argnames="config")
def embed(config: Config, embedding: Array, tokens: Array) -> Array:
    x = embedding.at[tokens].get(out_sharding=batch_spec(len(tokens)))
    return x * config.embedding_multiplier


@functools.partial(jax.jit, static_argnames="config")
def last_logits(config: Config, gain: Array, head: Array, x: Array) -> Array:
    x = normalise(config, x[:, -1], gain)
    logits = jnp.einsum("sh,vh->sv", x, head, preferred_element_type=jnp.float32)
    return logits / config.logits_scaling


def empty_caches(config: Config, params: Params, sequences: int, slots: int) -> list[Cache]:
    head_size = config.hidden_size // config.num_attention_heads
    shape = (sequences, slots, config.num_key_value_heads, head_size)
    spec = batch_spec(sequences)
    zeros = functools.partial(jnp.zeros, shape, params["head"].dtype, out_sharding=spec)
    return [(zeros(), zeros()) for _ in params["layers"]]


def forward(
    config: Config,
    params: Params,
    caches: list[Cache],
    tokens: Array,
    slot: int,
    first_slots: Array,
) -> Array:
    """Adds `tokens [sequences, n]` to `caches` from `slot` on, and gives the next token's logits.

    All sequences end at the same slot, and each begins at its entry of `first_slots`.
    """
    x = embed(config, params["embedding"], tokens)
    for i, layer in enumerate(params["layers"]):
        x, caches[i] = run_layer(config, layer, caches[i], x, tokens, slot, first_slots)
    return last_logits(config, params["norm"], params["head"], x)
