"""Moves the slots of FP8 weights, in a job of `jax-ep launch`. test_server.py runs it on a GPU."""

import jax
import numpy as np

import jax_ep
from tests.support.job import AXIS, make_mesh

mesh, rng = make_mesh((jax.device_count(),), (AXIS,)), np.random.default_rng(0)
jax_ep.init(mesh, AXIS, max_tokens=16, hidden=512, top_k=1, timeout=60)
whole = rng.normal(size=(8, 1024, 512)).astype(np.float32)
old, new = (jax_ep.balance(np.arange(8)[::step] ** 3, ranks=mesh.size) for step in (1, -1))


def laid_out(placement):
    array, sharding = whole[placement.experts], jax.NamedSharding(mesh, jax.P(AXIS))
    placed = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    return jax_ep.quantize_weights(placed)


slots, wanted = laid_out(old), laid_out(new)
options = {"donate_argnums": 2, "out_shardings": jax.tree.map(lambda leaf: leaf.format, slots)}
move = jax.jit(lambda new, old, slots: new.lay_out(slots, previous=old), **options)
program = move.lower(new, old, slots).compile()
for found, right in zip(program(new, old, slots), wanted, strict=True):
    assert found.format == right.format
    np.testing.assert_array_equal(found.addressable_data(0), right.addressable_data(0))
jax_ep.check(everywhere=True)
scratch, share = program.memory_analysis().temp_size_in_bytes, wanted.values.nbytes // mesh.size
assert scratch < share / 2, (scratch, share)
print(f"moved on {jax_ep.info().backend}", flush=True)
