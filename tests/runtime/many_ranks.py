"""Round trips with gradients on the `host` backend, with a rank for each of JAX's CPU devices.

python -m tests.runtime.many_ranks RANKS_PER_NODE TOKENS...
"""

import functools
import sys

import jax
import numpy as np

import jax_ep
from jax_ep._src.runtime import status
from tests.support.job import AXIS, Job, experts, send

TOP_K, HIDDEN = 8, 16
# A call of at most so many tokens in one node may send more than the least bytes.
FEW_TOKENS = 16


def public(ids, x, weights, num_experts=None):
    num_experts = num_experts or jax.device_count()
    capacity = 2 * num_experts // jax.device_count() * ids.size + 32
    rows, plan = send(x, ids, {"num_experts": num_experts, "capacity": capacity}, fused=True)
    return jax_ep.combine(experts(rows, plan), plan, weights)


def with_a_large_plan(ids, x, weights):
    return public(ids, x, weights, num_experts=768)


def through_moe(ids, x, weights):
    def expert_fn(_, rows, plan):
        return experts(rows, plan)

    return jax_ep.moe(expert_fn, x[:1], x, ids, weights, axis_name=AXIS, capacity_factor=1)


def dense(ids, x, weights):
    return x * (weights * (ids + 1).astype(x.dtype)).sum(-1, keepdims=True)


def with_gradients(layer, ids, x, weights):
    y, pull = jax.vjp(functools.partial(layer, ids), x, weights)
    return y, pull(x)


def make_inputs(job, tokens):
    """The numbers are whole and small, so that every sum is exact."""
    x, weights = (np.round(job.normal(tokens, width)) for width in (HIDDEN, TOP_K))
    return job.ids(tokens, TOP_K, job.size), x, weights


def check_bytes_between_ranks(job, per_node, tokens):
    """A token goes to each of its ranks once and returns once, unless it is there already.

    It is at its owner, and in each other node at the rank with the same index. Each rank has one
    expert.
    """
    ids, *inputs = make_inputs(job, tokens)
    before = status.bytes_between_ranks()
    job.run(public, ids, *inputs)
    visits = sum(
        sum(rank >= 0 and rank % per_node != owner % per_node for rank in set(token))
        for owner in range(job.size)
        for token in ids[owner].tolist()
    )
    assert status.bytes_between_ranks() - before == 2 * visits * HIDDEN * 4


def main(per_node, *sizes):
    limits = {"max_tokens": max(sizes), "hidden": HIDDEN, "top_k": TOP_K, "dtype": np.float32}
    job = Job("host", ranks_per_node=per_node, num_sms=2, **limits)
    assert jax_ep.info().num_nodes == job.size // per_node
    for tokens in sizes:
        for layer in (public, with_a_large_plan, through_moe):
            inputs = make_inputs(job, tokens)
            found = job.run(functools.partial(with_gradients, layer), *inputs)
            wanted = with_gradients(dense, *inputs)
            jax.tree.map(np.testing.assert_array_equal, found, wanted)
        if tokens > FEW_TOKENS:
            check_bytes_between_ranks(job, per_node, tokens)
    print(f"{job.size} ranks are right")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
