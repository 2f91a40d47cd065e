"""The three steps of attention that Pallas cannot express, in PTX or on bare registers.

The interpreter runs neither, so each step also says what it computes in plain Pallas.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm, vector

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import PER_ROW, TILE, WGMMA_ROWS, Ref, along_rows
from pallas_kernels.common.ptx import inline_ptx

FP8, _F32 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float32)
_STEP_BYTES = 32  # of each row, summed by one instruction
# The instruction's depth and types, and its last operands: the signs of a and b, and for 16 bits no transposition.
_FORMS = {
    "float16": ("k16.f32.f16.f16", "1, 1, 0, 0"),
    "bfloat16": ("k16.f32.bf16.bf16", "1, 1, 0, 0"),
    "float8_e4m3fn": ("k32.f32.e4m3.e4m3", "1, 1"),
}


def product(a: Ref, b: Ref) -> jax.Array:
    """`mosaic.swizzled` a [64, dim] and b [n, dim] -> a b^T, float32 [64, n]."""

    def multiply(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, a, b.transpose((1, 0)))
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((WGMMA_ROWS, b.shape[0]), _F32))


def start_product(a: Ref, b: Ref, interpret: bool) -> jax.Array:
    """`product` with no accumulator to clear first. Only `finish_product` may read the result.

    `plgpu.wgmma` always adds to an accumulator. Zeroing one costs an instruction for each score, just when the tensor
    cores are waiting, and ptxas will not do it any earlier. The instruction itself can overwrite.
    """
    if interpret:
        return product(a, b)
    shape, transforms = (WGMMA_ROWS, b.shape[0]), mosaic.swizzled(a.shape, a.dtype).transforms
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

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(transforms),) * 2, return_type=plgpu.ShapeDtypeStruct(shape, _F32, TILE)
    )
    def issue(_: Any, *operands: ir.Value) -> Any:
        descriptors = [_descriptor(smem, row_bytes, swizzle) for smem in operands]
        nvvm.wgmma_fence_aligned()
        sums = _tile_from_ptx(shape, code, descriptors, "=f," * count + "l,l")
        nvvm.wgmma_commit_group_sync_aligned()
        return sums

    return issue(a, b)


def finish_product(started: jax.Array, pending: int, interpret: bool) -> jax.Array:
    """Waits for a product, and leaves running the `pending` ones that were started after it."""
    if interpret:
        return started
    plgpu.wgmma_wait(pending)
    return lax.optimization_barrier(started)  # or LLVM would move its readers above the wait


def rescaled(acc: jax.Array, factors: jax.Array, interpret: bool) -> jax.Array:
    """acc [64, dim] times factors [64], in only the warps where one is not 1. Pallas branches by whole warpgroups."""
    if interpret:
        return acc * along_rows(factors, acc.shape)
    count = acc.shape[1] // 2  # registers: two of a thread's upper row, two of its lower, and so on
    upper, lower = f"${2 * count}", f"${2 * count + 1}"
    multiply = " ".join(f"mul.f32 ${i}, ${i}, {lower if i & 2 else upper};" for i in range(count))
    code = f"""{{
        .reg .pred same;
        setp.eq.f32 same, {upper}, 1.0; setp.eq.and.f32 same, {lower}, 1.0, same;
        vote.sync.all.pred same, same, -1;
        @same bra.uni done;
        {multiply}
        done:
    }}"""
    constraints = ",".join(["=&f"] * count + [str(i) for i in range(count)] + ["f", "f"])

    @plgpu.inline_mgpu(arg_types=(TILE, PER_ROW), return_type=plgpu.ShapeDtypeStruct(acc.shape, _F32, TILE))
    def rescale(_: Any, *arrays: Any) -> Any:
        registers = [register for array in arrays for register in array.registers.flat]
        operands = [vector.extract(register, [], [i]) for register in registers for i in range(register.type.shape[0])]
        return _tile_from_ptx(acc.shape, code, operands, constraints)

    return rescale(acc, factors)


def as_fp8_operand(weights: jax.Array, interpret: bool) -> jax.Array:
    """float32 [64, n] -> fp8, with column 8 * half + 2 * thread + i of every 16 at 4 * thread + 2 * half + i."""
    weights, layout = weights.astype(FP8), plgpu.Layout.WGMMA_8BIT
    if interpret:
        return weights.reshape(len(weights), -1, 2, 4, 2).swapaxes(2, 3).reshape(weights.shape)

    @plgpu.inline_mgpu(arg_types=(TILE,), return_type=plgpu.ShapeDtypeStruct(weights.shape, FP8, layout))
    def relabel(_: Any, tile: Any) -> Any:
        pairs = tile.registers.reshape(-1, 2, 2)  # [16 columns, their half, the thread's row]
        fours = np.empty(layout.to_mgpu().registers_shape(tile.shape), object)
        for index, (group, row) in enumerate(np.ndindex(len(pairs), 2)):
            fours.flat[index] = mgpu.utils.vector_concat(list(pairs[group, :, row]))
        return mgpu.FragmentedArray(_registers=fours, _layout=layout.to_mgpu(), _is_signed=None)

    return relabel(weights)


def _descriptor(smem: ir.Value, row_bytes: int, swizzle: int) -> ir.Value:
    """PTX's matrix descriptor: the address and the distance between groups of 8 rows, in 16 bytes, and the swizzle."""
    i64 = ir.IntegerType.get_signless(64)
    address = llvm.and_(llvm.ptrtoint(i64, mgpu.utils.memref_ptr(smem)), mgpu.c(2**18 - 1, i64))
    fields = mgpu.c({128: 1, 64: 2}[swizzle] << 30 | 8 * row_bytes // 16, i64)
    high = llvm.shl(fields, mgpu.c(32, i64), llvm.IntegerOverflowFlags.none)
    return llvm.or_(llvm.lshr(address, mgpu.c(4, i64)), high)


def _tile_from_ptx(shape: tuple[int, ...], code: str, operands: list[ir.Value], constraints: str) -> Any:
    """Runs `code`, whose outputs are a thread's part of a float32 tile [64, n], in the order that wgmma lists them."""
    f32, layout = ir.F32Type.get(), TILE.to_mgpu()
    registers = np.empty(layout.registers_shape(shape), object)
    results = inline_ptx(code, f32, operands, constraints, has_side_effects=True)
    for index in range(registers.size):
        registers.flat[index] = vector.from_elements(ir.VectorType.get((2,), f32), results[2 * index : 2 * index + 2])
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)
