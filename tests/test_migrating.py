"""Our snippets in docs/migrating.md run, and each is the dense layer.

They are those marked `python`; the other libraries' are marked `py`.
"""

import re

import jax
import numpy as np

from tests.commands import ROOT


def test_each_snippet_is_the_dense_layer():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.S)
    names = {}
    exec("\n".join(snippets), names)
    ranks, tokens, hidden, experts, top_k = (names[letter] for letter in "RTHEK")
    rng = np.random.default_rng(0)
    w = rng.normal(0, hidden**-0.5, (experts, hidden, hidden)).astype(np.float32)
    x = rng.standard_normal((ranks * tokens, hidden), np.float32)
    ids = rng.random((len(x), experts)).argsort()[:, :top_k].astype(np.int32)
    weights = rng.random(ids.shape, np.float32)
    chosen = (x @ w)[ids, np.arange(len(x))[:, None]]
    wanted = np.einsum("tk,tkh->th", weights, chosen / (1 + np.exp(-chosen)))

    arguments = jax.device_put(
        (w, x, ids, weights), jax.NamedSharding(names["mesh"], jax.P("expert"))
    )
    tolerances = {
        "train_layer": 1e-5,
        "decode_layer": 0.05,  # FP8
        "global_layer": 1e-5,
        "sorted_layer": 1e-5,
    }
    assert len(tolerances) == len(snippets) - 1
    for name, tolerance in tolerances.items():
        compiled = names[name].lower(*arguments).compile({"xla_backend_optimization_level": 0})
        y, *_ = jax.tree.leaves(compiled(*arguments))
        assert np.linalg.norm(np.asarray(y) - wanted) < tolerance * np.linalg.norm(wanted), name
