"""Makes ranks fail, and looks at what the others get."""

import re
import time

import jax
import numpy as np
from jax import lax

import jax_ep
from tests.support.job import AXIS, dense_round_trip, from_all, round_trip_inputs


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


class Disagreement:
    """One program in which each rank makes the call that a letter names.

    "d" is a dispatch, "c" a combine, "w" a weighted combine, and "p" a large plan.
    """

    LETTERS = "dcwp"

    def __init__(self, job):
        def one_call(index, x, ids, weights):
            plan = jax_ep.plan(ids, num_experts=8, axis_name=AXIS)
            rows = jax_ep.dispatch(x, plan)
            have_failed = [
                lambda: jax.numpy.isnan(jax_ep.dispatch(2 * x, plan)).all(),
                lambda: jax.numpy.isnan(jax_ep.combine(rows, plan)).all(),
                lambda: jax.numpy.isnan(jax_ep.combine(rows, plan, weights)).all(),
                lambda: jax_ep.plan(ids, num_experts=600, axis_name=AXIS).num_dropped[0] == -1,
            ]
            return lax.switch(index, have_failed), rows

        self.job, self.inputs = job, job.put(round_trip_inputs(job, tokens=40))
        indices = job.put(np.zeros(job.size, np.int32))
        self.compiled = job.jit(one_call).lower(indices, *self.inputs).compile()

    def assert_all_say_so(self, letters):
        """Then it clears the faults."""
        indices = self.job.put(np.int32([self.LETTERS.index(letter) for letter in letters]))
        from_all()
        have_failed, _ = self.job.get(self.compiled(indices, *self.inputs))
        faults = "\n".join(from_all(fault()))
        assert have_failed.all() and "waited" not in faults, (letters, faults)
        named = re.findall(r"^rank (\d+).* is in \w+ of 40 tokens.* but rank \d+", faults, re.M)
        assert set(map(int, named)) == set(range(self.job.size)), (letters, faults)
        jax_ep.include()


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
