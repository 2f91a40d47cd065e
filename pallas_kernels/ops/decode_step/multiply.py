"""A matrix task's product: some rows of a matrix, which arrive through the ring, times some rows of the batch.

It runs on the tensor cores by `mma`, whose operands are in registers. So the weights can wait there for the input, and
quantised ones are turned into floats on their way. Each warp takes a quarter of the columns, and their sums meet in
shared memory.

One instruction multiplies [16, 16] by [16, 8]. Any order of its sum will do, so long as both sides agree. So both have
the layout `OPERAND`, in which a thread loads 16 bytes at a time and no value changes threads.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.common.ptx import (
    SCALAR,
    Integer,
    array_of,
    from_words,
    i32,
    inline_ptx,
    mma,
    thread_index,
    to_words,
)
from pallas_kernels.ops.decode_step.ring import Log, Ring
from pallas_kernels.ops.decode_step.schedule import Inputs, Schedule, Tile
from pallas_kernels.ops.decode_step.tuning import STEP, Tiling

# [8n, 128m]: of each 8 x 128, thread 32w + 4g + t has row g, and 8 columns from 32w + 8t on.
OPERAND = mosaic.row_layout(8, 4, 4, 8)

_MOST_BANDS = 4  # that are loaded before any is multiplied: enough independent sums to cover the instruction's latency

# A chunk's number within its cut -> its columns of the input: [group, chunk], or a lone row's [chunk].
type Input = Callable[[Any], jax.Array]
# -> a task's outputs [group, outputs] in float32, for each part of the matrix
type Multiply = Callable[[Input], list[jax.Array]]

# A code in the low bits of the float16 1024 (0x6400) is 1024 + code, with no conversion instruction. Four bits higher,
# in 64 (0x5400), it is 64 + code. Each code gets the high byte of `bias`, which is then taken away.
_TO_FLOATS = """
    prmt.b32 $0, low, bias, 0x5150; sub.f16x2 $0, $0, bias;
    prmt.b32 $1, low, bias, 0x5352; sub.f16x2 $1, $1, bias;
    prmt.b32 $2, high, bias, 0x5150; sub.f16x2 $2, $2, bias;
    prmt.b32 $3, high, bias, 0x5352; sub.f16x2 $3, $3, bias;
"""
# Operands: 8 codes in two words. Flipping a code's sign bit adds 128.
_INT8 = f"""{{
    .reg .b32 low, high, bias;
    xor.b32 low, $4, 0x80808080; xor.b32 high, $5, 0x80808080; mov.b32 bias, 0x64806480;
    {_TO_FLOATS}
}}"""
# Operands: 8 pairs of codes in two words, the scale and the offset, the mask that picks one of each pair, its bias.
_INT4 = f"""{{
    .reg .b16 s, o;
    .reg .b32 low, high, bias, scale, offset;
    and.b32 low, $4, $7; and.b32 high, $5, $7;
    mov.b32 bias, $8; mov.b32 {{s, o}}, $6; mov.b32 scale, {{s, s}}; mov.b32 offset, {{o, o}};
    {_TO_FLOATS}
    fma.rn.f16x2 $0, $0, scale, offset; fma.rn.f16x2 $1, $1, scale, offset;
    fma.rn.f16x2 $2, $2, scale, offset; fma.rn.f16x2 $3, $3, scale, offset;
}}"""
_NIBBLES, _NIBBLE_BIASES = (0x0F0F0F0F, ~0x0F0F0F0F), (0x64006400, 0x54005400)


def product_layout(group: int, outputs: int) -> Any:
    """Of a task's outputs [group, outputs]."""
    lanes = min(outputs // 2, 32 if group == 1 else 16)
    return mosaic.row_layout(min(group, 8), 1, lanes, outputs // lanes)


@dataclasses.dataclass(frozen=True)
class Multiplier:
    schedule: Schedule
    inputs: Inputs
    ring: Ring | Log
    sums_smem: Ref  # [4 * group, the outputs of all the parts]: each warp's

    @staticmethod
    def scratch_shape(schedule: Schedule) -> tuple[int, int]:
        """Eight more columns put the rows in other banks."""
        return 4 * schedule.tuning.group, max(t.parts * t.outputs for t in schedule.tilings.values()) + 8

    def prepare(self, tile: Tile, dtype: np.dtype, slots: jax.Array) -> tuple[Multiply, jax.Array]:
        """(What multiplies the tile by its input, the slots used after that). int8's scales are left to the caller."""
        tiling, (first, chunks) = self.schedule.tilings[tile.matrix], self.schedule.chunks(tile)
        at_once = min(tiling.held_bands, self.ring.stages, _MOST_BANDS)
        turns = [range(tiling.bands)[start : start + at_once] for start in range(0, tiling.bands, at_once)]

        def load(chunk: Any, bands: range) -> list[jax.Array]:
            steps = [slots + chunk * tiling.bands + band for band in bands]
            weights = [self._band(tile, step, (first + chunk) * tiling.chunk).astype(dtype) for step in steps]
            if isinstance(self.ring, Ring):
                self.ring.release(steps[0], len(steps))
            return weights

        def one_chunk(chunk: Any, x: jax.Array, held: list[jax.Array]) -> list[jax.Array]:
            with jax.named_scope("multiply"):
                each = (held if held and turn is turns[0] else load(chunk, turn) for turn in turns)
                return [_partial_sums(x, bands, self.schedule.interpret) for bands in each]

        def multiply(input_of: Input) -> list[jax.Array]:
            def add(chunk: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
                return list(map(operator.add, sums, one_chunk(chunk, input_of(chunk), [])))

            if held:
                sums = one_chunk(0, input_of(0), held)
            else:
                shapes = ((4 * tiling.group, len(turn) * tiling.band) for turn in turns)
                sums = [mosaic.filled(shape, 0, sums_layout(tiling.group)) for shape in shapes]
            if not held or tiling.chunks_per_cut > 1:
                sums = lax.fori_loop(1 if held else 0, chunks, add, sums)
            return self._total(tiling, sums)

        # Others wait for a short task, so it loads what it can while its input is on its way.
        is_short = tiling.chunks_per_cut <= (1 if tile.matrix == "head" else 2)
        held = load(0, turns[0]) if is_short else []
        return multiply, slots + chunks * tiling.bands

    def _band(self, tile: Tile, step: jax.Array, left: Any) -> jax.Array:
        """The next slot's weights [band, chunk], whose first column is `left`."""
        tiling, matrix = self.schedule.tilings[tile.matrix], self.inputs.matrices[tile.matrix][0]
        if isinstance(self.ring, Log):
            layer, top, left = self.ring.read(step)
            return matrix[layer, pl.ds(top, tiling.band), pl.ds(left, tiling.chunk)]
        dtype = matrix.dtype if tiling.bits == 16 else jnp.dtype(jnp.float16)
        return _read(self.ring.wait(step), tiling, jnp.int32(tiling.columns - left - 8), dtype)

    def _total(self, tiling: Tiling, sums: list[jax.Array]) -> list[jax.Array]:
        """Adds up the warps' sums, in a fixed order."""
        group, outputs = tiling.group, tiling.outputs
        mosaic.store(self.sums_smem.at[:, : tiling.parts * outputs], jnp.concatenate(sums, axis=1))

        def of_warp(warp: int, part: int) -> jax.Array:
            share = self.sums_smem.at[pl.ds(warp * group, group), pl.ds(part * outputs, outputs)]
            return mosaic.load(share, product_layout(group, outputs))

        return [(of_warp(0, i) + of_warp(1, i)) + (of_warp(2, i) + of_warp(3, i)) for i in range(tiling.parts)]


def _read(slot: Ref, tiling: Tiling, last: jax.Array, dtype: np.dtype) -> jax.Array:
    """A slot -> its weights [band, chunk] in `OPERAND`.

    In a short chunk, the columns past `last` + 8 repeat those from `last`. The input is 0 there, but what the slot
    held before might be NaN.
    """
    shape = (tiling.band, tiling.chunk)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR), return_type=plgpu.ShapeDtypeStruct(shape, dtype, OPERAND))
    def read(_: Any, slot: ir.Value, last: Any) -> Any:
        thread = thread_index()
        row, mine = thread % 32 // 4, thread // 32 * 32 + thread % 4 * 8

        def eight(octet: int, left: int) -> list[ir.Value]:
            """As four pairs. The part of an address that is a constant is kept apart, and so costs no instruction."""
            column, left = (mine, left) if left + STEP <= tiling.shortest_chunk else ((mine + left).at_most(last), 0)
            start = 8 * octet * tiling.pitch + left * tiling.bits // 8
            if tiling.bits == 16:
                return _load(slot, row * tiling.pitch + 2 * column, start, 4)
            if tiling.bits == 8:
                return inline_ptx(_INT8, i32(), _load(slot, row * tiling.pitch + column, start, 2), "=r,=r,=r,=r,r,r")
            pairs = _load(slot, row * tiling.pitch + column // 32 * 16 + column % 16, start, 2)
            start = tiling.band * tiling.pitch + octet * tiling.grid_bytes + left // tiling.group_size * 32
            grid = _load(slot, column // tiling.group_size * 32 + 4 * row, start, 1)
            is_low = column % 32 < 16
            picks = (arith.select(is_low, *(mgpu.c(n, i32()) for n in both)) for both in (_NIBBLES, _NIBBLE_BIASES))
            return inline_ptx(_INT4, i32(), [*pairs, *grid, *picks], "=r,=r,=r,=r,r,r,r,r,r")

        kind = ir.VectorType.get((8,), mgpu.utils.dtype_to_ir_type(dtype))
        places = [(octet, left) for octet in range(tiling.band // 8) for left in range(0, tiling.chunk, STEP)]
        return array_of([from_words(eight(*place), kind) for place in places], shape, OPERAND)

    return read(slot, last)


@functools.cache
def sums_layout(group: int) -> Any:
    """Of [4 * group, 8n], where each warp has `group` rows, as `mma` leaves them."""
    if group == 1:
        return mosaic.tiled_layout(((4, 8), (1,)), warps=(-3,), lanes=(-2, plgpu.Replicated(4)))
    return mosaic.tiled_layout(((4 * group, 8), (group, 8), (8, 8), (2,)), warps=(-7,), lanes=(-3, -2))


def _partial_sums(x: jax.Array, bands: list[jax.Array], interpret: bool) -> jax.Array:
    """x [group, chunk] or [chunk], and weights [n, chunk] in bands -> each warp's share of x w^T, [4 * group, n]."""
    group, steps = len(x) if x.ndim == 2 else 1, x.shape[-1] // STEP
    shape, layout = (4 * group, sum(map(len, bands))), sums_layout(group)
    if interpret:  # which runs no PTX
        weights = jnp.concatenate(bands).reshape(-1, steps, 4, 32)
        shares = jnp.einsum("gswc,nswc->wgn", x.reshape(-1, steps, 4, 32), weights, preferred_element_type=jnp.float32)
        return shares.reshape(shape)
    dtype = x.dtype

    @plgpu.inline_mgpu(
        arg_types=(OPERAND if group > 1 else OPERAND.reduce(0), [OPERAND] * len(bands)),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.float32), layout),
    )
    def multiply(_: Any, x: Any, bands: list[Any]) -> Any:
        def octets(array: Any) -> list[list[list[ir.Value]]]:
            return [list(map(to_words, row)) for row in array.registers.reshape(-1, steps)]

        weights, inputs = [octet for band in bands for octet in octets(band)], octets(x)
        sums = _by_one_row(dtype, weights, inputs[0]) if group == 1 else _by_rows(dtype, weights, inputs)
        return array_of([vector.from_elements(ir.VectorType.get((len(s),), s[0].type), s) for s in sums], shape, layout)

    return multiply(x, bands)


def _by_rows(dtype: np.dtype, weights: list[Any], inputs: list[Any]) -> list[list[ir.Value]]:
    """16 rows of the input are the left operand, and 8 of the weights the right. An odd 8 of the input go in twice."""
    pairs = [(inputs[top], inputs[min(top + 1, len(inputs) - 1)]) for top in range(0, len(inputs), 2)]
    sums: list[list[Any]] = [[None] * len(pairs) for _ in weights]
    for step, half, octet, pair in np.ndindex(len(inputs[0]), 2, len(weights), len(pairs)):
        words = 2 * half, 2 * half + 1
        left, right = [x[step][i] for i in words for x in pairs[pair]], [weights[octet][step][i] for i in words]
        sums[octet][pair] = mma(dtype, left, right, sums[octet][pair])
    return [octet[row // 2][2 * (row % 2) :][:2] for octet in sums for row in range(len(inputs))]


def _by_one_row(dtype: np.dtype, weights: list[Any], x: list[Any]) -> list[list[ir.Value]]:
    """Half as many instructions: the weights are the left operand, with each row's odd words as a row of their own.

    The right operand's even columns are then the input's even words, and its odd columns the odd ones.
    """
    is_even = thread_index() // 4 % 2 < 1
    sums: list[Any] = [None] * len(weights)
    for step, words in enumerate(x):
        right = [arith.select(is_even, words[i], words[i + 1]) for i in (0, 2)]
        sums = [mma(dtype, octet[step], right, four) for octet, four in zip(weights, sums, strict=True)]
    return [[arith.addf(four[0], four[3])] for four in sums]


def _load(memref: ir.Value, mine: Integer, start: int, words: int) -> list[ir.Value]:
    """32-bit words from shared memory, at `mine + start` bytes."""
    byte = ir.IntegerType.get_signless(8)
    pointer = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [mine.value], byte)
    pointer = mgpu.utils.getelementptr(pointer, [start], byte)
    return to_words(llvm.load(ir.VectorType.get((words,), i32()), pointer, alignment=4 * words))
