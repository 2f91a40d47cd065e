"""How a block holds its rows, and walks along them."""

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

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref, along_columns, along_rows

_WARP = 32
# Up to this width, one warp's registers hold a row, and its sums need no shared memory and no barrier.
_WIDEST_FOR_A_WARP = 2048
_WIDEST_PIECE = 4096  # of a row that the registers cannot hold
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
class Cut:
    """Cuts [rows, width] into blocks of rows, and a block into equal pieces.

    Where the pieces do not divide the width, the last starts early and overlaps the one before, so nothing is padded.
    """

    width: int
    shape: tuple[int, int]  # of a piece
    layout: Any
    held: bool  # all of a block's pieces fit the registers

    @classmethod
    def of(cls, rows: int, width: int, dtypes: Sequence[DTypeLike], *, widest_held: int) -> "Cut":
        step, held = width_multiple(width), width <= widest_held
        pieces = (2 if width % step else 1) if held else pl.cdiv(width, _WIDEST_PIECE)
        columns = pl.cdiv(width, pieces * step) * step
        warp_rows = rows if width <= _WIDEST_FOR_A_WARP else 1
        block_rows, layout = block_layout(warp_rows, columns, *dtypes, aligned=max(width, NARROWEST))
        if width <= 256:  # too few bytes would be on their way
            block_rows = math.gcd(rows, 16)
        return cls(width, (block_rows, columns), layout, held)

    @property
    def pieces(self) -> int:
        return pl.cdiv(self.width, self.shape[1])

    @property
    def overlap(self) -> int:
        return -self.width % self.shape[1] if self.pieces > 1 else 0

    def as_rows(self, array: jax.Array) -> jax.Array:
        """[..., width] -> [rows, width], or 64 wide if that is more."""
        return mosaic.pad_to_multiples(array.reshape(-1, self.width), 1, NARROWEST if self.width < NARROWEST else 1)


class Piece(NamedTuple):
    cut: Cut
    rows: Any
    index: Any  # an int if the pieces are held

    @property
    def _columns(self) -> Any:
        size = self.cut.shape[1]
        least = min if self.cut.held else jnp.minimum
        return pl.ds(least(self.index * size, max(self.cut.width - size, 0)), size)

    def load(self, ref: Ref) -> jax.Array:
        return mosaic.load(ref.at[self.rows, self._columns], self.cut.layout)

    def load_parameter(self, ref: Ref) -> jax.Array:
        """From one row [1, width], for every row."""
        return along_columns(mosaic.load(ref.at[0, self._columns], self.cut.layout.reduce(0)), self.cut.shape)

    def store(self, ref: Ref, value: jax.Array) -> None:
        mosaic.store(ref.at[self.rows, self._columns], value.astype(ref.dtype))

    def counted(self, value: jax.Array) -> jax.Array:
        """Zeroes the columns that are padding, or that the piece before has too."""
        cut, is_last = self.cut, self.index == self.cut.pieces - 1
        if cut.width % cut.shape[1] == 0 or is_last is False:
            return value
        column = plgpu.broadcasted_iota(jnp.int32, cut.shape, 1, layout=cut.layout)
        return jnp.where(column >= is_last * cut.overlap if cut.overlap else column < cut.width, value, 0.0)


class Sweep[Values]:
    """Passes along a block's rows. Pieces that fit the registers are read once, and others at each pass, from L2."""

    def __init__(self, cut: Cut, block: jax.Array, read: Callable[[Piece], Values]) -> None:
        self._cut, self._read = cut, read
        self._piece = functools.partial(Piece, cut, pl.ds(block * cut.shape[0], cut.shape[0]))
        self._held = [self._visit(index) for index in range(cut.pieces)] if cut.held else None

    def _visit(self, index: Any) -> tuple[Piece, Values]:
        return self._piece(index), self._read(self._piece(index))

    def means(self, count: int, terms: Callable[[Piece, Values], list[jax.Array]]) -> list[jax.Array]:
        """Each row's mean of each of `count` terms, [rows]."""

        def add(sums: list[Any], piece: Piece, values: Values) -> list[jax.Array]:
            parts = [piece.counted(term).sum(axis=1) for term in terms(piece, values)]
            return [total + part for total, part in zip(sums, parts, strict=True)] if sums else parts

        if self._held is None:
            zeros = [mosaic.filled(self._cut.shape[:1], 0, self._cut.layout.reduce(1))] * count
            sums = lax.fori_loop(0, self._cut.pieces, lambda index, sums: add(sums, *self._visit(index)), zeros)
        else:
            sums = functools.reduce(lambda sums, held: add(sums, *held), self._held, list[jax.Array]())
        return [total * (1 / self._cut.width) for total in sums]

    def centring(self, x: Callable[[Values], jax.Array], centre: bool) -> Callable[[Values], jax.Array]:
        """What takes a piece's `x` to x less its row's mean, or with no `centre` leaves it as it is."""
        if not centre:
            return x
        (mean,) = self.means(1, lambda _, values: [x(values)])
        return lambda values: x(values) - along_rows(mean, self._cut.shape)

    def each(self, action: Callable[[Piece, Values], None]) -> None:
        if self._held is None:
            pl.loop(0, self._cut.pieces)(lambda index: action(*self._visit(index)))
        for held in self._held or ():
            action(*held)
