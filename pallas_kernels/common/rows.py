"""How a block holds whole rows in registers and walks along them, in the kernels that memory bounds."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, along_columns, along_rows

_WARP = 32
# Up to this width, one warp's registers hold a row, and its sums need no shared memory and no barrier.
_WIDEST_FOR_A_WARP = 2048
_WIDEST_CHUNK = 4096  # of a row that the registers cannot hold
NARROWEST = 2 * _WARP


def width_multiple(width: int) -> int:
    """What a layout's width comes in. A thread takes at least two columns, and a wide row divides among four warps."""
    return NARROWEST if width <= _WIDEST_FOR_A_WARP else 2 * mosaic.WARPGROUP


def block_layout(rows: int, width: int, *dtypes: DTypeLike, aligned: int = 8) -> tuple[int, Any]:
    """(rows a block, their register layout) for arrays [rows, width] of `dtypes`, where width is a multiple of 64.

    Each row starts at a multiple of `aligned` elements.
    """
    block_rows = math.gcd(rows, 4) if width <= _WIDEST_FOR_A_WARP else 1
    warps = math.gcd(4 // block_rows, width // NARROWEST)
    vector = math.gcd(16 // max(jnp.dtype(dtype).itemsize for dtype in dtypes), width // (warps * _WARP), aligned)
    return block_rows, mosaic.row_layout(block_rows, warps, _WARP, vector)


@dataclasses.dataclass(frozen=True)
class RowTiling:
    """Cuts [rows, width] into blocks of rows, and a block into equal chunks.

    Where the chunks do not divide the width, the last starts early and overlaps the one before, so nothing is padded.
    """

    width: int
    shape: tuple[int, int]  # of a chunk
    layout: Any
    held: bool  # all of a block's chunks fit the registers

    @classmethod
    def of(cls, rows: int, width: int, dtypes: Sequence[DTypeLike], *, widest_held: int) -> "RowTiling":
        step, held = width_multiple(width), width <= widest_held
        chunks = (2 if width % step else 1) if held else pl.cdiv(width, _WIDEST_CHUNK)
        columns = pl.cdiv(width, chunks * step) * step
        warp_rows = rows if width <= _WIDEST_FOR_A_WARP else 1
        block_rows, layout = block_layout(warp_rows, columns, *dtypes, aligned=max(width, NARROWEST))
        if width <= 256:  # too few bytes would be on their way
            block_rows = math.gcd(rows, 16)
        return cls(width, (block_rows, columns), layout, held)

    @property
    def chunks(self) -> int:
        return pl.cdiv(self.width, self.shape[1])

    @property
    def overlap(self) -> int:
        return -self.width % self.shape[1] if self.chunks > 1 else 0

    def as_rows(self, array: jax.Array) -> jax.Array:
        """[..., width] -> [rows, width], or 64 wide if that is more."""
        return mosaic.pad_to_multiples(array.reshape(-1, self.width), 1, NARROWEST if self.width < NARROWEST else 1)


class Chunk(NamedTuple):
    tiling: RowTiling
    rows: Any
    index: Any  # an int if the chunks are held

    @property
    def _columns(self) -> Any:
        size = self.tiling.shape[1]
        least = min if self.tiling.held else jnp.minimum
        return pl.ds(least(self.index * size, max(self.tiling.width - size, 0)), size)

    def load(self, ref: Ref) -> jax.Array:
        return mosaic.load(ref.at[self.rows, self._columns], self.tiling.layout)

    def load_parameter(self, ref: Ref) -> jax.Array:
        """From one row [1, width], for every row."""
        return along_columns(mosaic.load(ref.at[0, self._columns], self.tiling.layout.reduce(0)), self.tiling.shape)

    def store(self, ref: Ref, value: jax.Array) -> None:
        mosaic.store(ref.at[self.rows, self._columns], value.astype(ref.dtype))

    def counted(self, value: jax.Array) -> jax.Array:
        """Zeroes the columns that are padding, or that the chunk before has too."""
        tiling, is_last = self.tiling, self.index == self.tiling.chunks - 1
        if tiling.width % tiling.shape[1] == 0 or is_last is False:
            return value
        column = plgpu.broadcasted_iota(jnp.int32, tiling.shape, 1, layout=tiling.layout)
        return jnp.where(column >= is_last * tiling.overlap if tiling.overlap else column < tiling.width, value, 0.0)


class RowLoop[Values]:
    """Passes along a block's rows. Chunks that fit the registers are read once, and others at each pass, from L2."""

    def __init__(self, tiling: RowTiling, block: jax.Array, read: Callable[[Chunk], Values]) -> None:
        self._tiling, self._read = tiling, read
        self._chunk = functools.partial(Chunk, tiling, pl.ds(block * tiling.shape[0], tiling.shape[0]))
        self._held = [self._visit(index) for index in range(tiling.chunks)] if tiling.held else None

    def _visit(self, index: Any) -> tuple[Chunk, Values]:
        return self._chunk(index), self._read(self._chunk(index))

    def sums(self, count: int, terms: Callable[[Chunk, Values], list[jax.Array]]) -> list[jax.Array]:
        """Each row's sum of each of `count` terms, [rows]."""

        def add(sums: list[Any], chunk: Chunk, values: Values) -> list[jax.Array]:
            parts = [chunk.counted(term).sum(axis=1) for term in terms(chunk, values)]
            return [total + part for total, part in zip(sums, parts, strict=True)] if sums else parts

        if self._held is None:
            zeros = [mosaic.filled(self._tiling.shape[:1], 0, self._tiling.layout.reduce(1))] * count
            return lax.fori_loop(0, self._tiling.chunks, lambda index, sums: add(sums, *self._visit(index)), zeros)
        return functools.reduce(lambda sums, held: add(sums, *held), self._held, list[jax.Array]())

    def means(self, count: int, terms: Callable[[Chunk, Values], list[jax.Array]]) -> list[jax.Array]:
        return [total * (1 / self._tiling.width) for total in self.sums(count, terms)]

    def centring(self, x: Callable[[Values], jax.Array], centre: bool) -> Callable[[Values], jax.Array]:
        """What takes a chunk's `x` to x less its row's mean, or with no `centre` leaves it as it is."""
        if not centre:
            return x
        (mean,) = self.means(1, lambda _, values: [x(values)])
        return lambda values: x(values) - along_rows(mean, self._tiling.shape)

    def each(self, action: Callable[[Chunk, Values], None]) -> None:
        if self._held is None:
            pl.loop(0, self._tiling.chunks)(lambda index: action(*self._visit(index)))
        for held in self._held or ():
            action(*held)
