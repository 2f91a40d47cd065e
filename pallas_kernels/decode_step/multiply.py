"""A matrix task's product: a few rows of a matrix, which arrive through the ring, times the task's input.

Several rows go through the tensor cores. A lone row would waste seven eighths of wgmma's narrowest product and wait out
its latency, so it goes through the CUDA cores. Packed matrices go through `mma`, whatever the rows.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.decode_step import mma
from pallas_kernels.decode_step.schedule import ROW_MULTIPLE, Schedule
from pallas_kernels.decode_step.tiles import PIECES, TILE
from pallas_kernels.mosaic import Ref, along_columns
from pallas_kernels.ring import Ring

ROWS = mosaic.row_layout(8, 1, 16, 4)  # [8n, 64m]
_LONE_ROW = mosaic.row_layout(1, 1, 16, 2)  # [1, 32m]
_HELD_REGISTERS = 96  # of each thread, for weights
_MOST_TILES_PER_SLOT = 5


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

    def as_streamed(self, matrix: jax.Array) -> jax.Array:
        return matrix.reshape(-1, self.schedule.width)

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

    def as_streamed(self, matrix: jax.Array) -> jax.Array:
        """A slot has the cache's shape, so a row of the matrix is cut into pieces as long as a key."""
        return matrix.reshape(-1, TILE)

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
        return mma.product_layout(self.schedule.rows)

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
            total += mma.multiply(ring.wait(first + index), x, self.bits, self.interpret)
            plgpu.commit_smem()  # the reads must be over before TMA overwrites the slot
            ring.release(first + index)
            return total

        # Unrolled, the widest model's layer would outgrow the instruction cache, and take up to twice as long.
        with jax.named_scope("multiply"):
            return lax.fori_loop(0, self.slots, add, mosaic.filled((self.schedule.rows, TILE), 0, self.layout))


type Multiplier = TensorCores | CudaCores | Dequantizer
