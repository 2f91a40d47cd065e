"""a b^T on the tensor cores, with no accumulator to clear first.

`plgpu.wgmma` always adds to an accumulator. Zeroing one costs an instruction for each score, just when the tensor cores
are waiting, and ptxas will not do it any earlier. The instruction itself can overwrite, so it is written out here.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from pallas_kernels import mosaic
from pallas_kernels.attention import registers
from pallas_kernels.mosaic import WGMMA_ROWS, Ref

_STEP_BYTES = 32  # of each row, summed by one instruction
# The instruction's depth and types, and its last operands: the signs of a and b, and for 16 bits no transposition.
_FORMS = {
    "float16": ("k16.f32.f16.f16", "1, 1, 0, 0"),
    "bfloat16": ("k16.f32.bf16.bf16", "1, 1, 0, 0"),
    "float8_e4m3fn": ("k32.f32.e4m3.e4m3", "1, 1"),
}


def start(a: Ref, b: Ref, interpret: bool) -> jax.Array:
    """`mosaic.swizzled` a [64, dim] and b [n, dim] -> float32 [64, n], which only `finish` may read."""
    shape = WGMMA_ROWS, b.shape[0]
    if interpret:  # which runs no PTX

        def multiply(acc: Ref) -> jax.Array:
            plgpu.wgmma(acc, a, b.transpose((1, 0)))
            return acc[...]

        return pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))

    transforms = mosaic.swizzled(a.shape, a.dtype).transforms
    row_bytes, swizzle = a.shape[1] * a.dtype.itemsize, transforms[1].swizzle
    depth_and_types, signs = _FORMS[a.dtype.name]
    count = shape[1] // 2  # registers
    outputs = ", ".join(f"${index}" for index in range(count))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{shape[1]}{depth_and_types} {{{outputs}}}"

    def step(left: int) -> str:
        offset = (left // swizzle * 8 * swizzle + left % swizzle) // 16  # a tile is 8 rows of `swizzle` bytes
        advance = f"add.s64 a, ${count}, {offset}; add.s64 b, ${count + 1}, {offset};"
        return f"{advance} {instruction}, a, b, {int(left > 0)}, {signs};"

    code = "{ .reg .b64 a, b;\n" + "\n".join(map(step, range(0, row_bytes, _STEP_BYTES))) + " }"

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms),) * 2, return_type=registers.tile_type(shape))
    def issue(_: Any, *operands: ir.Value) -> Any:
        descriptors = [_descriptor(smem, row_bytes, swizzle) for smem in operands]
        nvvm.wgmma_fence_aligned()
        sums = registers.tile_from_ptx(shape, code, descriptors, "=f," * count + "l,l")
        nvvm.wgmma_commit_group_sync_aligned()
        return sums

    return issue(a, b)


def finish(product: jax.Array, later: int, interpret: bool) -> jax.Array:
    """Waits for a product, and leaves running the `later` ones that were started after it."""
    if interpret:
        return product
    plgpu.wgmma_wait(later)
    return lax.optimization_barrier(product)  # or LLVM would move its readers above the wait


def _descriptor(smem: ir.Value, row_bytes: int, swizzle: int) -> ir.Value:
    """PTX's matrix descriptor: the address and the distance between groups of 8 rows, in 16 bytes, and the swizzle."""
    i64 = ir.IntegerType.get_signless(64)
    address = llvm.and_(llvm.ptrtoint(i64, mgpu.utils.memref_ptr(smem)), mgpu.c(2**18 - 1, i64))
    high = llvm.shl(
        mgpu.c({128: 1, 64: 2}[swizzle] << 30 | 8 * row_bytes // 16, i64),
        mgpu.c(32, i64),
        llvm.IntegerOverflowFlags.none,
    )
    return llvm.or_(llvm.lshr(address, mgpu.c(4, i64)), high)
