"""A matrix task's product: a few rows of a matrix, which arrive through the ring, times the task's input.

Several rows go through the tensor cores. A lone row would waste seven eighths of wgmma's narrowest product and wait out
its latency, so it goes through the CUDA cores. Quantised matrices go through `mma`, whatever the rows: they
are dequantised in registers, straight into its operands.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, along_columns
from pallas_kernels.common.ptx import inline_ptx
from pallas_kernels.common.ring import Ring
from pallas_kernels.ops.decode_step.schedule import ROW_MULTIPLE, Schedule
from pallas_kernels.ops.decode_step.weights import CODE_PIECES, PIECES, TILE, unpack

ROWS = mosaic.row_layout(8, 1, 16, 4)  # [8n, 64m]
_LONE_ROW = mosaic.row_layout(1, 1, 16, 2)  # [1, 32m]
_HELD_REGISTERS = 96  # of each thread, for weights
_MOST_TILES_PER_SLOT = 5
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


class Operands(NamedTuple):
    ring: Ring
    x_smem: Ref  # the input
    y_smem: Ref  # [rows, outputs], float32: the product, turned so that a row is a sequence again


@dataclasses.dataclass(frozen=True)
class TensorCores:
    """The weights are wgmma's left operand, whose 64 rows are fixed, and the batch its right, which may be 8 wide."""

    schedule: Schedule
    layout = ROWS  # of a product

    def scratch(self, dtype: DTypeLike) -> tuple[Any, Any]:
        """The types of one slot of the ring, and of the input."""
        slot = mosaic.swizzled((2 * TILE, TILE), dtype)
        return slot, mosaic.swizzled((self.schedule.rows, self.schedule.width), dtype)

    @property
    def slots(self) -> int:
        return pl.cdiv(self.schedule.heads, 2)

    def source(self, matrix: Ref, top: jax.Array, half: jax.Array) -> Ref:
        """What fills a task's `half`-th half slot. With an odd number of heads, the last is out of bounds."""
        return matrix.at[pl.ds(top, TILE), pl.ds(half * TILE, TILE)]

    def put(self, x_smem: Ref, rows: Any, x: jax.Array) -> None:
        """Stores some rows of the input. A lone row comes as [padded width]."""
        x_smem[rows] = x

    def prepare(self, operands: Operands, first: jax.Array) -> Callable[[], jax.Array]:
        """Call the result once the input is in `x_smem`: the slots from `first` on times it, float32 [rows, 64]."""
        return functools.partial(self._multiply, operands, first)

    def _multiply(self, operands: Operands, first: jax.Array) -> jax.Array:
        ring, x_smem, y_smem = operands
        plgpu.commit_smem()

        def accumulate(acc: Ref) -> jax.Array:
            for index in range(self.slots):
                slot, halves = ring.wait(first + index), min(2, self.schedule.heads - 2 * index)
                for half in range(halves):
                    x = x_smem.at[:, pl.ds((2 * index + half) * TILE, TILE)]
                    plgpu.wgmma(acc, slot.at[pl.ds(half * TILE, TILE)], x.transpose((1, 0)))
                if index:
                    plgpu.wgmma_wait(halves)  # this slot's products stay in flight, and the one before is free
                    ring.release(first + index - 1)
            return acc[...]

        with jax.named_scope("multiply"):
            product = pl.run_scoped(accumulate, plgpu.ACC((TILE, self.schedule.rows), jnp.float32))
        ring.release(first + self.slots - 1)
        mosaic.store(y_smem.transpose((1, 0)), plgpu.layout_cast(product, plgpu.Layout.WGMMA_TRANSPOSED))
        return mosaic.load(y_smem, self.layout)


@dataclasses.dataclass(frozen=True)
class CudaCores:
    """A slot is 8 whole rows of the matrix, and each row belongs to half a warp."""

    schedule: Schedule
    interpret: bool
    layout = _LONE_ROW

    def scratch(self, dtype: DTypeLike) -> tuple[Any, Any]:
        slot = plgpu.SMEM((max(8 * self.schedule.heads, 2 * self.schedule.keys_per_slot), TILE), dtype)
        return slot, plgpu.SMEM((pl.cdiv(self.schedule.width, ROW_MULTIPLE) * ROW_MULTIPLE,), jnp.float32)

    @property
    def slots(self) -> int:
        return self.schedule.outputs // 8

    def source(self, matrix: Ref, top: jax.Array, half: jax.Array) -> Ref:
        return matrix.at[pl.ds((top + 4 * half) * self.schedule.heads, 4 * self.schedule.heads)]

    def put(self, x_smem: Ref, rows: Any, x: jax.Array) -> None:
        mosaic.store(x_smem, x.astype(jnp.float32))

    def prepare(self, operands: Operands, first: jax.Array) -> Callable[[], jax.Array]:
        """While the input is on its way, as many weights as fit go on into registers."""
        indices = range(min(self.slots, _HELD_REGISTERS // (2 * self.schedule.heads)))
        held = [self._read(operands.ring.wait(first + index)) for index in indices]
        self._release(operands.ring, first, indices)
        return functools.partial(self._multiply, operands, first, held)

    def _multiply(self, operands: Operands, first: jax.Array, held: list[jax.Array]) -> jax.Array:
        (ring, x_smem, y_smem), width = operands, self.schedule.width
        with jax.named_scope("multiply"):
            x = along_columns(mosaic.load(x_smem.at[:width], ROWS.reduce(0)), (8, width), ROWS)
            sums = []
            for index in range(self.slots):
                rows = held[index] if index < len(held) else self._read(ring.wait(first + index))
                sums.append((rows.astype(jnp.float32) * x).sum(axis=1))
        mosaic.store(y_smem.at[0], jnp.concatenate(sums))
        self._release(ring, first, range(len(held), self.slots))
        return mosaic.load(y_smem, self.layout)

    def _read(self, slot: Ref) -> jax.Array:
        pieces = slot.at[pl.ds(0, 8 * self.schedule.heads)]
        if self.interpret:  # which cannot reshape a reference
            return pieces[...].reshape(8, -1)
        return plgpu.load(pieces.reshape(8, self.schedule.width), layout=ROWS, optimized=False)

    def _release(self, ring: Ring, first: jax.Array, indices: range) -> None:
        if indices:
            plgpu.commit_smem()  # the reads must be over before TMA overwrites the slots
        for index in indices:
            ring.release(first + index)


@dataclasses.dataclass(frozen=True)
class Dequantizer:
    """A slot is a few of the tiles in a band of 64 rows. The product of int8 rows still lacks their scales."""

    schedule: Schedule
    bits: int
    interpret: bool

    @property
    def layout(self) -> Any:
        return _mma_layout(self.schedule.rows)

    @property
    def _tiles_per_slot(self) -> int:
        return max(n for n in range(1, _MOST_TILES_PER_SLOT + 1) if self.schedule.heads % n == 0)

    def scratch(self, dtype: DTypeLike) -> tuple[Any, Any]:
        """Even beside int4 matrices, the head is int8. Rows of the input lie 16 bytes apart in the banks."""
        rows, width = self.schedule.rows, self.schedule.width
        slot = plgpu.SMEM((max(self._tiles_per_slot * PIECES[8], 2 * self.schedule.keys_per_slot), TILE), dtype)
        columns = width + 8 if rows > 1 else pl.cdiv(width, ROW_MULTIPLE) * ROW_MULTIPLE
        return slot, plgpu.SMEM((rows, columns), dtype)

    @property
    def slots(self) -> int:
        return self.schedule.heads // self._tiles_per_slot

    def source(self, matrix: Ref, top: jax.Array, half: jax.Array) -> Ref:
        pieces = self._tiles_per_slot * PIECES[self.bits] // 2
        return matrix.at[pl.ds((mosaic.div(top, TILE) * 2 * self.slots + half) * pieces, pieces)]

    def put(self, x_smem: Ref, rows: Any, x: jax.Array) -> None:
        mosaic.store(x_smem.at[rows, : x.shape[-1]], x.astype(x_smem.dtype))

    def prepare(self, operands: Operands, first: jax.Array) -> Callable[[], jax.Array]:
        return functools.partial(self._multiply, operands, first)

    def _multiply(self, operands: Operands, first: jax.Array) -> jax.Array:
        (ring, x_smem, _), columns = operands, self._tiles_per_slot * TILE

        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            x = x_smem.at[:, pl.ds(index * columns, columns)]
            total += _mma(ring.wait(first + index), x, self.bits, self.interpret)
            plgpu.commit_smem()  # the reads must be over before TMA overwrites the slot
            ring.release(first + index)
            return total

        # Unrolled, the widest model's layer would outgrow the instruction cache, and take up to twice as long.
        with jax.named_scope("multiply"):
            return lax.fori_loop(0, self.slots, add, mosaic.filled((self.schedule.rows, TILE), 0, self.layout))


type Multiplier = TensorCores | CudaCores | Dequantizer


@functools.cache
def _mma_layout(rows: int) -> Any:
    """Of a product [rows, 64]. Thread 32w + 4g + t has columns 16w + 2g and the next, of every fourth row from t."""
    held = min(rows, 4)
    lanes = (-2, -3 if held > 1 else plgpu.Replicated(4))
    tiling = plgpu.Tiling(((held, TILE), (held, 16), (2,)))
    layout = mgpu.TiledLayout(tiling, (-4,), lanes, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def _mma(slot: Ref, x_smem: Ref, bits: int, interpret: bool) -> jax.Array:
    """The first n tiles in a slot, times x [1 or 8m, 64n] -> float32 [rows, 64].

    One instruction multiplies [16, 16] by [16, 8]. Any order of its rows, its columns or its sum will do, so long as
    both sides agree. `Tiles` has the one in which every load is 16 bytes and no value changes threads.
    """
    rows, count = x_smem.shape[0], x_smem.shape[1] // TILE
    if interpret:  # which runs no PTX
        weight = unpack(slot[: count * PIECES[bits]][None], bits)
        return jnp.dot(x_smem[...], weight.T, preferred_element_type=jnp.float32)
    layout = _mma_layout(rows)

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
                    chain[turn] = inline_ptx(_MMA_PTX, f32, operands, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f")
        totals = [[functools.reduce(arith.addf, terms) for terms in zip(*chain, strict=True)] for chain in sums]
        pairs = [vector.from_elements(ir.VectorType.get((2,), f32), four[i::2]) for four in totals for i in (0, 1)]
        shape = layout.to_mgpu().registers_shape((rows, TILE))
        registers = np.fromiter(pairs, object, np.prod(shape)).reshape(shape)
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    return product(slot, x_smem)


def _weights(slot: ir.Value, tile: int, bits: int) -> list[list[ir.Value]]:
    """This thread's 16 weights in each of its two rows of a tile, as 8 pairs of float16."""
    i32, start, second = _i32(), tile * PIECES[bits] * _PIECE_BYTES, CODE_PIECES * _PIECE_BYTES
    codes = _load(slot, _thread_bits(0, 7, 16), start, 4)
    if bits == 8:
        rows = codes, _load(slot, _thread_bits(0, 7, 16), start + second, 4)
        return [[pair for word in row for pair in inline_ptx(_INT8_PTX, i32, [word], "=&r,=&r,r")] for row in rows]
    grids = _load(slot, _thread_bits(1, 6, 8), start + second, 2)
    return [
        [pair for word in row for pair in inline_ptx(_INT4_PTX, i32, [word, grid], "=&r,=&r,=&r,=&r,r,r")]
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
