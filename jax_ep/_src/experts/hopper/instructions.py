"""The few instructions that Pallas cannot express. Its interpreter cannot run them either."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector
from jaxlib.mlir.dialects import llvm

_OPERAND = plgpu.RefType((plgpu.SwizzleTransform(128),))
_SCALAR = plgpu.Layout.WG_SPLAT(())
_PRODUCT, _REGISTERS = (64, 128), 64
# The high word of an operand's descriptor: a swizzle of 128 bytes, and 1,024 bytes for 8 rows.
_DESCRIPTOR = 1 << 30 | 1024 >> 4


def _product_in_ptx() -> str:
    sums = ", ".join(f"${index}" for index in range(_REGISTERS))
    lines = [".reg .b32 low;", ".reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    for step in range(4):  # Each takes 32 bytes of a row, and descriptors count in 16.
        for index, name in enumerate("ab", _REGISTERS):
            lines += [
                f"add.s32 low, ${index}, {2 * step};",
                f"mov.b64 {name}, {{low, {_DESCRIPTOR}}};",
            ]
        shape = "m64n128k32.f32.e4m3.e4m3"
        lines.append(
            f"wgmma.mma_async.sync.aligned.{shape} {{{sums}}}, a, b, {int(step > 0)}, 1, 1;"
        )
    return "\n".join(["{", *lines, "wgmma.commit_group.sync.aligned;", "}"])


@plgpu.inline_mgpu(
    arg_types=(_OPERAND, _OPERAND),
    return_type=plgpu.ShapeDtypeStruct(_PRODUCT, jnp.float32, layout=plgpu.Layout.WGMMA),
)
def start_product(_: Any, left: Any, right: Any) -> Any:
    """Starts `left @ right.T` for E4M3 `[64, 128]` and `[128, 128]`. `wgmma_wait` completes it.

    `plgpu.wgmma` needs tiled operands, and a copy to those needs an array made of whole tiles.
    """
    i32, f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()
    addresses = (llvm.ptrtoint(i32, utils.memref_ptr(ref)) for ref in (left, right))
    lows = [arith.shrui(arith.andi(a, mgpu.c(0x3FFFF, i32)), mgpu.c(4, i32)) for a in addresses]
    found: Any = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * _REGISTERS),
        lows,
        _product_in_ptx(),
        "=f," * _REGISTERS + "r,r",
        has_side_effects=True,
    )
    registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(_PRODUCT), object)
    for index in range(registers.size):
        pair = [llvm.extractvalue(f32, found, [2 * index + half]) for half in range(2)]
        registers.flat[index] = vector.from_elements(ir.VectorType.get((2,), f32), pair)
    return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WGMMA.reduce(1), _SCALAR, _SCALAR))
def store_range(_: Any, target: Any, values: Any, begin: Any, end: Any) -> None:
    """`target[begin:end] = values[begin:end]`, for a value for each row of an accumulator."""
    low, high = (bound.registers.item() for bound in (begin, end))

    def store(value: Any, index: Any) -> None:
        row = arith.index_cast(low.type, index[0])
        is_below = (arith.cmpi(arith.CmpIPredicate.slt, row, bound) for bound in (low, high))
        with mgpu.when(arith.xori(*is_below)):
            memref.store(value, target, index)

    values.foreach(store)


@plgpu.inline_mgpu()
def warpgroup_barrier(_: Any) -> None:
    mgpu.warpgroup_barrier()
