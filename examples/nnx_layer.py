"""A mixture-of-experts layer for Flax NNX, and a short training run with it.

    python examples/nnx_layer.py                   # one process: all its GPUs, or 8 CPU devices
    jax-ep launch -n 8 examples/nnx_layer.py       # one process a rank

`MixtureOfExperts` is the part to copy. It works on Auto and Explicit meshes.
"""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, P, lax
from jax.sharding import Mesh, NamedSharding

import jax_ep


class MixtureOfExperts(nnx.Module):
    """A router, and SwiGLU experts spread over the mesh axis `axis_name`. It drops no token.

    Make and call it under `jax.set_mesh`, and call `jax_ep.init` before it is traced. Parameters
    and the router are float32; tokens travel, and experts compute, in `dtype`. `options` go to
    `jax_ep.moe`: `token_spec` if other mesh axes split the batch too, `capacity_factor`, `wire`.
    """

    def __init__(
        self,
        hidden: int,
        expert_hidden: int,
        num_experts: int,
        top_k: int,
        *,
        axis_name: str = "expert",
        dtype: Any = jnp.bfloat16,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        draw = nnx.with_partitioning(nnx.initializers.lecun_normal(batch_axis=0), (axis_name,))
        self.router = nnx.Linear(hidden, num_experts, use_bias=False, rngs=rngs)
        self.gate = nnx.Param(draw(rngs.params(), (num_experts, hidden, expert_hidden)))
        self.up = nnx.Param(draw(rngs.params(), (num_experts, hidden, expert_hidden)))
        self.down = nnx.Param(draw(rngs.params(), (num_experts, expert_hidden, hidden)))
        self.top_k, self.axis_name, self.dtype = top_k, axis_name, dtype
        self.options = tuple(options.items())  # Static attributes must be hashable.

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """For `x [batch, sequence, hidden]`: the output, and a penalty for the loss.

        The penalty is 1 if each sequence uses all experts evenly, and grows as it favours a few.
        """
        chances = jax.nn.softmax(self.router(x))
        weights, ids = lax.top_k(chances, self.top_k)
        y = jax_ep.moe(
            jax_ep.Mlp(),
            {name: getattr(self, name)[...].astype(self.dtype) for name in ("gate", "up", "down")},
            x.astype(self.dtype),
            ids,
            weights / weights.sum(-1, keepdims=True),
            axis_name=self.axis_name,
            **dict(self.options),
        )
        experts = chances.shape[-1]
        shares = (ids[..., None] == jnp.arange(experts)).mean((1, 2))
        return y.astype(x.dtype), experts * (shares * chances.mean(1)).sum(-1).mean()


@nnx.jit
def train_step(layer: MixtureOfExperts, optimizer: nnx.Optimizer, x: Array) -> Array:
    """Teaches the layer to square each value, and returns the mean squared error."""

    def loss(layer: MixtureOfExperts) -> tuple[Array, Array]:
        y, penalty = layer(x)
        error = jnp.square(y - x * x).mean()
        return error + 0.01 * penalty, error

    gradients, error = nnx.grad(loss, has_aux=True)(layer)
    optimizer.update(layer, gradients)
    return error


def main() -> None:
    if not jax.distributed.is_initialized() and "JAX_NUM_CPU_DEVICES" not in os.environ:
        jax.config.update("jax_num_cpu_devices", 8)
    mesh = Mesh(np.array(jax.devices()), ("expert",))
    length, hidden, top_k = 64, 16, 2
    jax_ep.init(mesh, "expert", max_tokens=length, hidden=hidden, top_k=top_k)

    @nnx.jit  # So that each rank makes only its own experts.
    def create() -> tuple[MixtureOfExperts, nnx.Optimizer]:
        layer = MixtureOfExperts(hidden, 32, 2 * mesh.size, top_k, rngs=nnx.Rngs(0))
        return layer, nnx.Optimizer(layer, optax.adam(2e-2), wrt=nnx.Param)

    errors, rng = [], np.random.default_rng(0)
    with jax.set_mesh(mesh):
        layer, optimizer = create()
        for _ in range(60):
            x = rng.standard_normal((mesh.size, length, hidden), np.float32)
            sharding = NamedSharding(mesh, P("expert"))
            batch = jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
            errors.append(float(train_step(layer, optimizer, batch)))
    jax_ep.check()
    if jax.process_index() == 0:
        label = f"{mesh.size} ranks, {jax_ep.info().backend} backend"
        print(f"{label}: the error went from {errors[0]:.3f} to {errors[-1]:.3f}")
    jax_ep.finalize()


if __name__ == "__main__":
    main()
