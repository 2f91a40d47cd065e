"""Packed tiles times a task's input: dequantised in registers, straight into the operands of `mma`.

The product of one instruction is [16, 16] x [16, 8]. Any order of its rows, its columns or its sum will do, so long as
both sides agree. tiles.py picks the one in which every load is 16 bytes and no value changes threads.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.decode_step import tiles
from pallas_kernels.decode_step.tiles import CODE_PIECES, PIECES, TILE
from pallas_kernels.mosaic import Ref

_PIECE_BYTES = 2 * TILE
_CHAINS = 4  # independent sums, to cover the instruction's latency

# A code in the low bits of the float16 1024 (0x6400) is 1024 + code, with no conversion instruction.
_INT8_PTX = """{
    .reg .b32 bias;
    mov.b32 bias, 0x64806480;
    prmt.b32 $0, $2, 0x64646464, 0x4140; sub.f16x2 $0, $0, bias;
    prmt.b32 $1, $2, 0x64646464, 0x4342; sub.f16x2 $1, $1, bias;
}"""
# A code four bits higher makes 1024 + 16 code, which one more fma undoes. That saves two of the three shifts.
_INT4_PTX = """{
    .reg .b16 s, o;
    .reg .b32 scale, offset, high, bias, sixteenth, minus64;
    mov.b32 {s, o}, $5; mov.b32 scale, {s, s}; mov.b32 offset, {o, o};
    mov.b32 bias, 0x64006400; mov.b32 sixteenth, 0x2c002c00; mov.b32 minus64, 0xd400d400;
    shr.u32 high, $4, 8;
    lop3.b32 $0, $4, 0x000f000f, bias, 0xea; sub.f16x2 $0, $0, bias;
    lop3.b32 $1, $4, 0x00f000f0, bias, 0xea; fma.rn.f16x2 $1, $1, sixteenth, minus64;
    lop3.b32 $2, high, 0x000f000f, bias, 0xea; sub.f16x2 $2, $2, bias;
    lop3.b32 $3, high, 0x00f000f0, bias, 0xea; fma.rn.f16x2 $3, $3, sixteenth, minus64;
    fma.rn.f16x2 $0, $0, scale, offset; fma.rn.f16x2 $1, $1, scale, offset;
    fma.rn.f16x2 $2, $2, scale, offset; fma.rn.f16x2 $3, $3, scale, offset;
}"""
_MMA_PTX = (
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9},"
    " {$10, $11, $12, $13};"
)


@functools.cache
def product_layout(rows: int) -> Any:
    """Of a product [rows, 64]. Thread 32w + 4g + t has columns 16w + 2g and the next, of every fourth row from t."""
    held = min(rows, 4)
    lanes = (-2, -3 if held > 1 else plgpu.Replicated(4))
    tiling = plgpu.Tiling(((held, TILE), (held, 16), (2,)))
    layout = mgpu.TiledLayout(tiling, (-4,), lanes, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def multiply(slot: Ref, x_smem: Ref, bits: int, interpret: bool) -> jax.Array:
    """The first n tiles in a slot, times x [1 or 8m, 64n] -> float32 [rows, 64]."""
    rows, count = x_smem.shape[0], x_smem.shape[1] // TILE
    if interpret:  # which runs no PTX
        weight = tiles.unpack(slot[: count * PIECES[bits]][None], bits)
        return jnp.dot(x_smem[...], weight.T, preferred_element_type=jnp.float32)
    layout = product_layout(rows)

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), plgpu.RefType()),
        return_type=plgpu.ShapeDtypeStruct((rows, TILE), jnp.dtype(jnp.float32), layout),
    )
    def product(_: Any, slot: ir.Value, x: ir.Value) -> Any:
        f32, octets = ir.F32Type.get(), range(max(rows // 8, 1))
        chains = max(_CHAINS // len(octets), 1)
        sums = [[[mgpu.c(0, f32)] * 4 for _ in range(chains)] for _ in octets]
        for tile in range(count):
            upper, lower = _weights(slot, tile, bits)
            for octet, chain in zip(octets, sums, strict=True):
                inputs = _inputs(x, tile, octet)
                for step in range(4):
                    pair, turn = slice(2 * step, 2 * step + 2), step % chains
                    weights = [word for both in zip(upper[pair], lower[pair], strict=True) for word in both]
                    operands = [*weights, *inputs[pair], *chain[turn]]
                    chain[turn] = _ptx(_MMA_PTX, f32, operands, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f")
        totals = [[functools.reduce(arith.addf, terms) for terms in zip(*chain, strict=True)] for chain in sums]
        pairs = [vector.from_elements(ir.VectorType.get((2,), f32), four[i::2]) for four in totals for i in (0, 1)]
        registers = np.empty(layout.to_mgpu().registers_shape((rows, TILE)), object)
        for index, place in enumerate(np.ndindex(registers.shape)):
            registers[place] = pairs[index]
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    return product(slot, x_smem)


def _weights(slot: ir.Value, tile: int, bits: int) -> list[list[ir.Value]]:
    """This thread's 16 weights in each of its two rows of a tile, as 8 pairs of float16."""
    i32, start, second = _i32(), tile * PIECES[bits] * _PIECE_BYTES, CODE_PIECES * _PIECE_BYTES
    codes = _load(slot, _thread_bits(0, 7, 16), start, 4)
    if bits == 8:
        rows = codes, _load(slot, _thread_bits(0, 7, 16), start + second, 4)
        return [[pair for word in row for pair in _ptx(_INT8_PTX, i32, [word], "=&r,=&r,r")] for row in rows]
    grids = _load(slot, _thread_bits(1, 6, 8), start + second, 2)
    return [
        [pair for word in row for pair in _ptx(_INT4_PTX, i32, [word, grid], "=&r,=&r,=&r,=&r,r,r")]
        for row, grid in zip((codes[:2], codes[2:]), grids, strict=True)
    ]


def _inputs(x: ir.Value, tile: int, octet: int) -> list[ir.Value]:
    """The 16 inputs that go with those weights, as 8 pairs: from row g / 2 + 4 (g % 2) of 8, or from the only row."""
    x_type = ir.MemRefType(x.type)
    row_bytes = 2 * x_type.get_strides_and_offset()[0][0] if x_type.shape[0] > 1 else 0
    row = arith.addi(_thread_bits(3, 2, row_bytes), _thread_bits(2, 1, 4 * row_bytes))
    mine, start = arith.addi(row, _thread_bits(0, 2, 32)), 8 * octet * row_bytes + 2 * TILE * tile
    return _load(x, mine, start, 4) + _load(x, mine, start + 16, 4)


def _i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def _thread_bits(first: int, count: int, times: int) -> ir.Value:
    """`count` bits of the thread's index, from bit `first` up, times a stride."""
    field = arith.andi(arith.shrui(mgpu.thread_idx(), mgpu.c(first, _i32())), mgpu.c(2**count - 1, _i32()))
    return arith.muli(field, mgpu.c(times, _i32()))


def _load(memref: ir.Value, mine: ir.Value, start: int, words: int) -> list[ir.Value]:
    """32-bit words from shared memory, at `mine + start` bytes."""
    byte = ir.IntegerType.get_signless(8)
    pointer = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [mine], byte)
    pointer = mgpu.utils.getelementptr(pointer, [start], byte)
    loaded = llvm.load(ir.VectorType.get((words,), _i32()), pointer, alignment=4 * words)
    return [vector.extract(loaded, [], [i]) for i in range(words)]


def _ptx(code: str, result: ir.Type, operands: list[ir.Value], constraints: str) -> list[ir.Value]:
    count = constraints.count("=")
    results = llvm.inline_asm(llvm.StructType.get_literal([result] * count), operands, code, constraints)
    return [llvm.extractvalue(result, results, [i]) for i in range(count)]
