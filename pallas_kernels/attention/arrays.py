"""How attention's operands lie in global memory, and how TMA finds a block of one head in them."""

import dataclasses

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.attention.call import Operands
from pallas_kernels.mosaic import Ref


def padded_dim(array: jax.Array) -> int:
    """The narrowest swizzle that the kernels use is 64 bytes."""
    return array.shape[-1] + -array.shape[-1] % (64 // array.dtype.itemsize)


def flattened(array: jax.Array, dim: int) -> jax.Array:
    """[B, T, heads, _] -> [B, T padded, heads x dim]. A swizzled TMA moves 8 rows at a time."""
    padded = mosaic.pad_to_multiples(array, 1, 8, 1, dim)
    return padded.reshape(*padded.shape[:2], -1)


def unflattened(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `flattened`, for an array that had `shape`."""
    return array.reshape(*array.shape[:2], shape[2], -1)[:, : shape[1], :, : shape[3]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Heads:
    """Some heads of an array [B, T, all heads x dim]. Inside a kernel the array is a reference."""

    array: Ref
    dim: int = dataclasses.field(metadata={"static": True})
    first: int = dataclasses.field(default=0, metadata={"static": True})
    group: int = dataclasses.field(default=1, metadata={"static": True})  # query heads that share one of these
    # Padding may hold NaN, which no zero weight cancels, so an operand that is summed over tokens has it zeroed.
    summed: bool = dataclasses.field(default=False, metadata={"static": True})

    def at(self, row: jax.Array, head: jax.Array, start: jax.Array, count: int, columns: range | None = None) -> Ref:
        """-> [count, dim], or those `columns` of it."""
        columns = columns or range(self.dim)
        left = (self.first + mosaic.div(head, self.group)) * self.dim + columns.start
        return self.array.at[row, pl.ds(pl.multiple_of(start, 8), count), pl.ds(left, len(columns))]

    def slots(self, slots: int, count: int) -> Ref:
        return mosaic.swizzled((slots, count, self.dim), self.array.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokensLast:
    """An array [B, heads, n, T padded], with no NaN in its padding."""

    array: Ref
    group: int = dataclasses.field(default=1, metadata={"static": True})
    summed = False

    def at(self, row: jax.Array, head: jax.Array, start: jax.Array, count: int) -> Ref:
        """-> [n, count]."""
        return self.array.at[row, mosaic.div(head, self.group), :, pl.ds(start, count)]

    def slots(self, slots: int, count: int) -> Ref:
        shape = slots, self.array.shape[2], count
        return (mosaic.swizzled if shape[1] % 8 == 0 else plgpu.SMEM)(shape, self.array.dtype)


def heads_of(operands: Operands) -> tuple[Heads, ...]:
    """(q, k, v), each indexed by query head."""
    dim, group = padded_dim(operands.arrays[0]), operands.heads // operands.kv_heads
    sources = Operands(tuple(flattened(array, dim) for array in operands.arrays)).sources
    return tuple(map(Heads, sources, (dim,) * 3, operands.first_heads, (1, group, group)))
