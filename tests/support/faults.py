"""Makes ranks fail, and looks at what the others get."""

import time

import jax
import numpy as np
from jax import lax

import jax_ep
from tests.support.job import dense_round_trip, from_all


def fault(**options):
    try:
        jax_ep.check(**options)
    except jax_ep.Error as error:
        return str(error)
    return ""


def run_unchecked(job, function, *inputs):
    """Compiles everywhere first, so that a short deadline is not spent on waiting for that."""
    inputs = job.put(inputs)
    compiled = job.jit(function).lower(*inputs).compile()
    from_all()
    results = job.get(compiled(*inputs))
    from_all()
    return results


def skippable(function):
    """`function` with one more argument: the ranks where that is true make no call."""

    def unless(skips, *inputs):
        shapes = jax.eval_shape(function, *inputs)

        def nothing():
            return jax.tree.map(lambda x: jax.numpy.zeros_like(skips, x.dtype, x.shape), shapes)

        return lax.cond(skips, nothing, lambda: function(*inputs))

    return unless


class Compiled:
    """`function` on fixed inputs, compiled once, and on the GPU into a CUDA graph."""

    def __init__(self, job, function, *inputs):
        self.job, self.inputs = job, job.put(inputs)
        options = {"xla_gpu_graph_min_graph_size": 1} if jax_ep.info().backend == "cuda" else None
        jitted = job.jit(skippable(function), compiler_options=options)
        self.compiled = jitted.lower(job.put(np.zeros(job.size, bool)), *self.inputs).compile()
        from_all()

    def __call__(self, skipping=()):
        return self.job.get(self.start(skipping))

    def start(self, skipping=()):
        skips = self.job.put(np.isin(np.arange(self.job.size), list(skipping)))
        return self.compiled(skips, *self.inputs)


def rank_of(job, ids, num_experts=8):
    return np.where(ids < 0, -1, ids // -(-num_experts // job.size))


def without(job, excluded, x, ids, weights, num_experts=8):
    """The round trip in which the experts of the `excluded` ranks add nothing."""
    is_lost = np.isin(rank_of(job, ids, num_experts), list(excluded))
    return dense_round_trip(x, ids, weights * ~is_lost)


def assert_close_but_for(job, ranks, found, wanted):
    """Leaves out the results of those ranks."""
    is_kept = ~np.isin(job.local, list(ranks))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        b = np.asarray(b)
        np.testing.assert_allclose(
            a[is_kept], b[job.local][is_kept], rtol=0, atol=2e-5 * np.abs(b).max(), equal_nan=False
        )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
