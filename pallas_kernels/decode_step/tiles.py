"""Packed matrices, rearranged into the order in which the persistent kernel's threads read them.

A tile is 64 rows by 64 columns. Thread 32w + 4g + t of the warpgroup holds rows 16w + 2g and 16w + 2g + 1 of it, from
column 16t to 16t + 15. In pieces of 128 bytes, a tile is:

    int8   16 pieces of each thread's first row, then 16 of its second. A byte is its code + 128.
    int4   16 pieces of each thread's four words: half a row each, with column 2p + e in bits 16e + 4p and up.
           Then 4 pieces of (scale, offset) for both rows, which two neighbouring threads share.

The pieces are typed as float16 [64], because they pass through the same ring as the cache's keys.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.packed import RUN, Int4Matrix, Int8Matrix, Packed

TILE = 64  # also the head dim, and the width of a slot of the ring
PIECES = {8: 32, 4: 20}  # in a tile, by the bits of a code
CODE_PIECES = 16  # 16 bytes for each thread

# From [band, w, g, row, tile, t, ...] to the order above.
_INT8_ORDER, _INT4_ORDER = (0, 4, 3, 1, 2, 5, 6), (0, 4, 1, 2, 5, 3, 6)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """A matrix [64m, 64n], a band of 64 rows at a time."""

    pieces: jax.Array  # [m, n * PIECES, 64]
    scales: jax.Array | None  # [64m]: those of int8 rows
    bits: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, matrices: Sequence[Packed]) -> Self:
        """Matrices of one kind and one width, one below another. Outliers are left out."""
        if int8 := [matrix for matrix in matrices if isinstance(matrix, Int8Matrix)]:
            codes = jnp.concatenate([matrix.codes for matrix in int8]).view(jnp.uint8) ^ 128
            pieces = _by_thread(codes, _INT8_ORDER, 4).reshape(len(codes) // TILE, -1, TILE, 2)
            return cls(lax.bitcast_convert_type(pieces, jnp.float16), jnp.concatenate([m.scales for m in int8]), 8)
        int4 = [matrix.in_runs() for matrix in matrices if isinstance(matrix, Int4Matrix)]
        whole = Int4Matrix(
            jnp.concatenate([matrix.pairs for matrix in int4]),
            jnp.concatenate([matrix.scales for matrix in int4], axis=1),
            jnp.concatenate([matrix.offsets for matrix in int4], axis=1),
            RUN,
            int4[0].columns,
        )
        codes = whole.codes.reshape(whole.shape[0], -1, 4, 2)
        words = (codes.astype(jnp.uint16) << _shifts()).sum(axis=2, dtype=jnp.uint16).view(jnp.float16)
        grids = jnp.stack([whole.scales.T, whole.offsets.T], axis=2)
        parts = [_by_thread(words, _INT4_ORDER, 4, 4), _by_thread(grids, _INT4_ORDER, 2, 2)]
        pieces = jnp.concatenate([part.reshape(*part.shape[:2], -1, TILE) for part in parts], axis=2)
        return cls(pieces.reshape(len(pieces), -1, TILE), None, 4)

    def dequantize(self) -> jax.Array:
        """float32 [64m, 64n]."""
        weight = unpack(self.pieces, self.bits).astype(jnp.float32)
        return weight if self.scales is None else weight * self.scales[:, None]


def unpack(pieces: jax.Array, bits: int) -> jax.Array:
    """Pieces [m, n * PIECES, 64] -> float16 [64m, 64n], as the kernel forms it: int8 rows are not yet scaled."""
    tiles = pieces.reshape(len(pieces), -1, PIECES[bits], TILE)
    if bits == 8:
        codes = _by_row(lax.bitcast_convert_type(tiles, jnp.uint8), _INT8_ORDER, 4)
        return codes.astype(jnp.float16) - 128
    words = _by_row(lax.bitcast_convert_type(tiles[:, :, :CODE_PIECES], jnp.uint16), _INT4_ORDER, 4)
    codes = (words.reshape(len(words), -1, 1, 2) >> _shifts() & 15).reshape(len(words), -1, RUN)
    grids = _by_row(tiles[:, :, CODE_PIECES:], _INT4_ORDER, 2).reshape(len(words), -1, 2).astype(jnp.float32)
    return (codes * grids[..., :1] + grids[..., 1:]).reshape(len(words), -1).astype(jnp.float16)


def _by_thread(matrix: jax.Array, order: tuple[int, ...], threads: int, each: int = 16) -> jax.Array:
    """[64m, ...] -> [m, n, ...], where `threads` share a tile's row and hold `each` elements of it."""
    return matrix.reshape(len(matrix) // TILE, 4, 8, 2, -1, threads, each).transpose(order)


def _by_row(tiles: jax.Array, order: tuple[int, ...], threads: int) -> jax.Array:
    """The inverse of `_by_thread`."""
    sizes = (len(tiles), 4, 8, 2, tiles.shape[1], threads, -1)
    return tiles.reshape([sizes[axis] for axis in order]).transpose(np.argsort(order)).reshape(len(tiles) * TILE, -1)


def _shifts() -> jax.Array:
    """Where the codes of four pairs of columns [4, 2] lie in two half words."""
    return 4 * lax.broadcasted_iota(jnp.uint16, (4, 1), 0)
