"""Makes a kernel's lowered form depend only on what it computes, for JAX's persistent cache.

A Mosaic GPU module travels as bytes in its custom call, where JAX does not strip them for the
cache's key. They hold the paths of the sources, and how many kernels the process had lowered.
"""

import hashlib
import io
from typing import Any

from jax.extend.mlir import ir, passmanager

_CONFIG, _DUMP_NAME = "mhlo.backend_config", "mosaic_gpu.dump_basename"


def strip_kernels(block: Any, symbols: Any) -> None:
    """Rewrites the kernels in a block of StableHLO, and in the functions that it calls."""
    for operation in block:
        attributes = operation.attributes
        if "callee" in attributes:
            strip_kernels(symbols[attributes["callee"].value].entry_block, symbols)
        elif _CONFIG in attributes and "mosaic_gpu" in attributes["call_target_name"].value:
            config = {named.name: named.attr for named in attributes[_CONFIG]}
            module = _stripped(config["module"].value_bytes)
            config["module"] = ir.StringAttr.get(module)
            config["kernel_hash"] = ir.StringAttr.get(hashlib.sha256(module).digest())
            attributes[_CONFIG] = ir.DictAttr.get(config)


def _stripped(serialized: bytes) -> bytes:
    context = ir.Context.current
    allowed, context.allow_unregistered_dialects = context.allow_unregistered_dialects, True
    try:
        module = ir.Module.parse(serialized).operation
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module)
    finally:
        context.allow_unregistered_dialects = allowed
    if _DUMP_NAME in module.attributes:
        module.attributes[_DUMP_NAME] = module.attributes["sym_name"]
    stream = io.BytesIO()
    module.write_bytecode(stream, desired_version=0)
    return stream.getvalue()
