"""What `moe` does for an `Mlp`: cuts it along F, and hands it rows in the form that suits it."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_ep._src.backends.base import Array, Tree
from jax_ep._src.common import checks
from jax_ep._src.common.errors import ArgumentError
from jax_ep._src.experts import activation
from jax_ep._src.experts.arguments import PlannedSizes
from jax_ep._src.experts.expert_fn import SHAPES, Mlp, apply, require_keys
from jax_ep._src.experts.gated_mlp import fp8_passes, weighted_mlp
from jax_ep._src.fp8 import Fp8
from jax_ep._src.layer import fp8_training, sharding
from jax_ep._src.layer.exchange import Exchange, Options
from jax_ep._src.layer.sharding import Axes, Partition, as_spec, axes_of, dims_of, shards
from jax_ep._src.ops.plan import Plan
from jax_ep._src.primitives import saved
from jax_ep._src.runtime import card

_MATRICES = ("gate", "up", "down")


def partitioned(specs: Tree, partition: Partition) -> tuple[Tree, Partition]:
    """Gives a device whole tokens, and cuts each parameter only as the spec of "up" cuts F."""
    require_keys(specs)
    manual = set(partition.mesh.manual_axes).difference(partition.expert_axes)
    [up, *_] = jax.tree.leaves(specs["up"]) or [jax.P()]
    axes = {"E": partition.expert_axes, "H": (), "F": axes_of(up.partitions[2:3])}

    def for_leaf(path: Any, spec: PartitionSpec) -> PartitionSpec:
        wanted = as_spec(map(axes.__getitem__, SHAPES[path[0].key]), spec.reduced)
        # Along manual axes the arrays are cut already, so they cannot be brought to another spec.
        found, needed = ([d for d in enumerate(dims_of(s, manual)) if d[1]] for s in (spec, wanted))
        if found != needed or manual.intersection(partition.row_axes or ()):
            raise ArgumentError(
                f"param_specs{jax.tree_util.keystr(path)} is {spec}, but inside shard_map Mlp "
                f"needs {wanted}, and whole tokens; gather what is cut otherwise before moe()"
            )
        return wanted

    changed = dataclasses.replace(partition, x_dims=(), f_axes=partition.larger(axes["F"]))
    return jax.tree.map_with_path(for_leaf, specs), changed


def gathered_as_computed(mlp: Mlp, params: Tree, specs: Tree, partition: Partition) -> Tree:
    """The parameters, of which wider matrices are cast to `compute` for their way to the specs.

    They are widened again, so that their gradients are not rounded. XLA removes that cast together
    with the experts' own, but a loop of rounds would read the wide copy.
    """
    if isinstance(mlp.compute, Fp8 | None) or not partition.may_gather:
        return params
    dtype, params = checks.dtype("compute", mlp.compute), dict(params)
    for name in filter(params.__contains__, _MATRICES):
        leaf, where = params[name], (specs[name], partition.mesh)
        if isinstance(leaf, jax.Array) and leaf.dtype == jnp.float32 and dtype.itemsize == 2:
            narrow = sharding.gathered_last(lax.stop_gradient(leaf).astype(dtype), partition)
            narrow = sharding.move(f"params[{name!r}]", narrow, *where)
            params[name] = saved.replaced(
                narrow.astype(leaf.dtype), sharding.place("", leaf, *where)
            )
    return params


def column_axes(options: Options, partition: Partition, x: Tree) -> Axes:
    """The axes that cut both F and the result's rows, if the terms can be summed along them."""
    row = jax.tree.leaves(x)[0].shape[1:]
    splitting = partition.larger(axes_of(partition.y_dims[:1]))
    if options.invariant or not row or row[0] % shards(partition.mesh, splitting):
        return ()
    return tuple(itertools.takewhile(partition.f_axes.__contains__, splitting))


def exchanges(
    mlp: Mlp, exchange: Exchange, partition: Partition, params: Tree, x: Tree
) -> list[Exchange]:
    """The layer's calls, and then those that take their place if it is differentiated."""
    if exchange.options.invariant or exchange.options.weights_on_input:
        return [exchange]
    fp8 = fp8_rows(mlp, exchange.options, partition, params, x)
    exchange = dataclasses.replace(exchange, fp8=fp8)
    training = dataclasses.replace(exchange, is_training=True)
    return [exchange, fp8_training.Fp8Exchange(**vars(training)) if fp8 else training]


def fp8_rows(mlp: Mlp, options: Options, partition: Partition, params: Tree, x: Tree) -> Fp8 | None:
    """The format in which experts that train in FP8 take rows from the wire, if they can."""
    wire, quantize = options.dispatch_format
    if not isinstance(mlp.compute, Fp8) or not isinstance(wire, Fp8 | None) or quantize:
        return None
    is_plain = isinstance(x, jax.Array) and x.dtype in checks.FLOATS and x.ndim == 2 and x.size
    if not is_plain or column_axes(options, partition, x):
        return None

    def passes(params: Tree, x: Array) -> Any:
        sizes = jnp.zeros(len(jax.tree.leaves(params)[0]), jnp.int32)
        return apply(fp8_passes, params, x, sizes, None, zero_tail=False, **vars(mlp))

    # The kernels read the scales of one block for many rows at once.
    fp8 = dataclasses.replace(mlp.compute, layout="column")
    return fp8 if jax.eval_shape(passes, params, x) else None


def with_parts(slots: Tree, own: Tree, copies: Tree) -> Tree:
    """Adds the two arrays that each of the matrices is joined from, for kernels that read them."""
    parts = [(own[name], copies[name]) for name in _MATRICES if own.get(name) is not None]
    is_plain = all(isinstance(matrices, jax.Array) for matrices, _ in parts)
    return {**slots, "parts": lax.stop_gradient(parts) if is_plain else []}


def term(
    mlp: Mlp,
    exchange: Exchange,
    partition: Partition,
    x: Tree,
    params: Tree,
    rows: Tree,
    row_weights: Array | None,
    plan: Plan,
) -> Tree:
    """The result of one device's part of F, with anything in its tail. `x` gives only types.

    The terms are summed here only along `column_axes`, which leaves each device fewer columns to
    combine. Along the other axes it is cheaper to sum the tokens' results.
    """
    params = dict(params)
    if f_axes := partition.f_axes:
        arity = 1 + (params.get("gate") is not None)
        function = activation.checked(mlp.activation, arity)
        activation.require_elementwise(function, arity, f"Mlp is cut along F over {list(f_axes)}")
        if (bias := params.get("down_bias")) is not None:
            params["down_bias"] = jnp.where(lax.axis_index(f_axes) == 0, bias, 0)
    arrays: Any = params, rows, PlannedSizes(plan.group_sizes), row_weights
    options: dict[str, Any] = vars(mlp) | {"zero_tail": False, "num_sms": card.free_sms()}
    options |= {"parts": params.pop("parts", ()), "invariant": exchange.options.invariant}
    options["usual_rows"] = exchange.usual_rows
    if exchange.fp8:
        options |= {"compute": exchange.fp8, "dtype": x.dtype}
        if exchange.is_training:
            return fp8_training.experts(options, *arrays)
    results = apply(weighted_mlp, *arrays, **options)
    if not (axes := column_axes(exchange.options, partition, x)):
        return results
    return lax.psum_scatter(results, axes, scatter_dimension=1, tiled=True)
