"""Runs every kernel in few compilations, so that a short job covers them all."""

import itertools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np

import jax_ep
from jax_ep._src.primitives import maximum
from jax_ep._src.runtime import registry
from jax_ep._src.tools.bench import profile
from tests.support import oracle
from tests.support.job import AXIS, Job, from_all

DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)
# With two channels, these are the tokens of a flagged call, of another direct one, and of neither.
FEW, MANY = (3, 20), 70
# Small integers survive a cast with a power of two for a scale.
FP8 = jax_ep.Fp8(block=32, scale="pow2", gradients=True)


def every_dispatch(x, weights, plan):
    """Those that give the tokens back as they are, and the weighted one."""
    quantized = jax_ep.dispatch(x, plan, quantize=FP8)
    restored = quantized.values.astype(jnp.float32) * jnp.repeat(quantized.scales, 32, axis=1)
    leaves = jnp.concatenate(jax_ep.dispatch((x[:, :5], x[:, 5:]), plan), axis=1)
    sent = [jax_ep.dispatch(x, plan, wire=wire) for wire in (None, FP8)]
    return [*sent, leaves, restored.astype(x.dtype)], jax_ep.dispatch(x, plan, weights)


def every_way_to_move_rows(x, rows, weights, plan):
    sums = [jax_ep.combine(rows, plan, weights, wire=wire) for wire in (None, jnp.float32, FP8)]
    gradients = [
        jax.vjp(lambda r, w, wire=wire: jax_ep.combine(r, plan, w, wire=wire), rows, weights)[1](x)
        for wire in (None, FP8)
    ]
    return *every_dispatch(x, weights, plan), sums, gradients


def every_direct_call(x, rows, weights, plan):
    return *every_dispatch(x, weights, plan), jax_ep.combine(rows, plan, weights)


def kernels_in(module):
    """The mangled names under which the module registers its kernels with CUDA."""
    found = re.findall(rb"_ZN6jax_ep3gpu\w*jax_ep_\w+", pathlib.Path(module.__file__).read_bytes())
    return set(found)


def test_every_kernel_is_exact(native_backend):
    names = set()
    for on_timeout in ("fail", "exclude"):
        dtypes = DTYPES if on_timeout == "fail" else DTYPES[:1]
        job = Job(native_backend, max_tokens=MANY, top_k=2, num_sms=2, on_timeout=on_timeout)
        ids = job.ids(MANY, 2, 8)
        wanted = oracle.plan(ids, 8)
        x, rows = (job.rng.integers(-1, 2, (job.size, n, 64)) for n in (MANY, *wanted.axes))
        weights = job.rng.integers(1, 3, ids.shape).astype(np.float32)

        def everything(x, rows, weights, ids, dtypes=dtypes):
            plan = jax_ep.plan(ids, num_experts=8, axis_name=AXIS)
            large = jax_ep.plan(ids, num_experts=600, axis_name=AXIS)
            group = registry.current_group("the test", AXIS)
            most = maximum.over_group(plan.rows_needed, group, ids.shape)
            moved = [
                every_way_to_move_rows(x.astype(t), rows.astype(t), weights, plan) for t in dtypes
            ]
            direct = []
            for n in FEW:
                few = jax_ep.plan(ids[:n], num_experts=8, axis_name=AXIS, capacity=len(rows))
                direct += [
                    every_direct_call(x[:n].astype(t), rows.astype(t), weights[:n], few)
                    for t in dtypes
                ]
            return large.counts, most, moved, direct

        inputs = job.put((x.astype(np.float32), rows.astype(np.float32), weights, ids))
        function = job.jit(everything).lower(*inputs).compile()
        from_all()
        counts, most, moved, direct = job.get(function(*inputs))
        jax_ep.check()
        job.assert_equal(counts, oracle.plan(ids, 600).fields["counts"])
        assert (most == wanted.fields["rows_needed"].max()).all()
        for dtype, (sent, weighted, sums, gradients) in zip(dtypes, moved, strict=True):
            cast = [array.astype(dtype) for array in (x, rows)]
            for found in sent:
                job.assert_equal(found, oracle.dispatch(cast[0], wanted))
            for found in sums:
                job.assert_within(found, oracle.combine(cast[1], wanted, weights), 0)
            for found in (weighted, *(of_rows for of_rows, _ in gradients)):
                job.assert_within(found, oracle.dispatch(cast[0], wanted, weights).astype(float), 0)
            for _, found in gradients:
                job.assert_within(found, oracle.weight_grads(*cast, wanted), 0)
        cases = itertools.product(FEW, dtypes)
        for (n, dtype), (sent, weighted, summed) in zip(cases, direct, strict=True):
            few, cast = oracle.plan(ids[:, :n], 8, wanted.capacity), x[:, :n].astype(dtype)
            for found in sent:
                job.assert_equal(found, oracle.dispatch(cast, few))
            job.assert_equal(weighted, oracle.dispatch(cast, few, weights[:, :n]))
            job.assert_within(summed, oracle.combine(rows, few, weights[:, :n]), 0)

        is_one_node = jax_ep.info().num_nodes == 1
        module = registry.connections[0].monitors[0].local_group.module
        if native_backend == "cuda":
            gpus = profile.record(lambda f=function, i=inputs: f(*i))
            # With NVSHMEM linked in, the profiler cannot demangle the kernels' names.
            names |= {k.name for gpu in gpus for k in gpu if re.search("jax_ep(::|3)gpu", k.name)}
        from_all()
        jax_ep.finalize()

    if native_backend == "cuda":
        # `init` has run the proof of the links.
        wanted = {name for name in kernels_in(module) if b"check_links" not in name}
        if not is_one_node:
            used = b"_(network|max|entry_barrier|plan_count|plan_add_counts)"
            wanted = {name for name in wanted if re.search(used, name)}
        else:
            # A rank that is alone needs no entry barrier, and no flags, which are a direct
            # kernel's last template argument.
            unused = b"_network" + b"|entry_barrier|direct.*Lb1EEEv" * (job.size == 1)
            wanted = {name for name in wanted if not re.search(unused, name)}
        assert len(names) == len(wanted), sorted(names)
