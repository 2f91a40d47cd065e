"""One row of logits, folded into a table that a warpgroup can read many times.

The table is in shared memory if it fits there. A longer row stays in global memory, and each pass reads it from L2.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.mosaic import SHARED_BYTES, WARPGROUP, Ref, along_columns, filled, load, row_layout

LINES = 64
LARGEST_IN_SHARED = SHARED_BYTES // (4 * LINES * WARPGROUP) * LINES * WARPGROUP
LARGEST_VOCABULARY = 32 * LINES * WARPGROUP  # a thread keeps a sum for each of its columns in registers
_COLUMNS = row_layout(rows=1, warps=4, lanes=32, vector=1)  # thread t holds columns t, t + 128, ...


def table_shape(vocab_size: int) -> tuple[int, int]:
    return LINES, pl.cdiv(vocab_size, LINES * WARPGROUP) * WARPGROUP


@dataclasses.dataclass(frozen=True)
class Table:
    """Logits as [LINES, width], in the order of their ids. Each CUDA thread owns a few whole columns.

    Rows of 50,257 floats are not aligned for TMA, and a plain load has no mask. So the last line is the row's last
    `width` logits, with -inf over those that the line before already holds. The lines after it are all -inf.
    """

    ref: Ref
    vocab_size: int
    lines_at_once: int

    @property
    def width(self) -> int:
        return self.ref.shape[1]

    def column_numbers(self) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.width,), 0, layout=_COLUMNS.reduce(0))

    def first_id(self, line: jax.Array) -> jax.Array:
        return jnp.minimum(line * self.width, self.vocab_size - self.width)

    def column(self, column: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One column's logits, and the line of each. A load takes 128 values, so a neighbour comes too, as -inf."""
        layout = plgpu.Layout.WG_STRIDED((LINES, 2), vec_size=1)
        lines, sides = (plgpu.broadcasted_iota(jnp.int32, (LINES, 2), axis, layout=layout) for axis in range(2))
        pair = plgpu.load(self.ref.at[:, pl.ds(column & -2, 2)], layout=layout)
        return jnp.where(sides == column & 1, pair, -jnp.inf), lines

    def fill(self, row_gmem: Ref, lines_in_flight: int) -> jax.Array:
        """Copies the row in, less any padding, and returns its largest logit. NaN, which passes no test, stays."""
        whole_lines = self.vocab_size // self.width
        batch = pl.cdiv(whole_lines, pl.cdiv(whole_lines, lines_in_flight))

        def fetch(start: jax.Array | int, lines: int) -> jax.Array:
            size = lines * self.width
            flat = plgpu.load(row_gmem.at[pl.ds(start, size)], layout=plgpu.Layout.WG_STRIDED((size,), vec_size=1))
            return flat.reshape(lines, self.width)

        def copy_batch(index: jax.Array, row_max: jax.Array) -> jax.Array:
            # So few threads can hide the latency of global memory only by each having many loads in flight.
            line = jnp.minimum(index * batch, whole_lines - batch)
            logits = fetch(line * self.width, batch)
            self.ref[pl.ds(line, batch)] = logits
            return jnp.maximum(row_max, _without_nan(logits).max())

        last = fetch(self.vocab_size - self.width, 1)
        row_max = lax.fori_loop(0, pl.cdiv(whole_lines, batch), copy_batch, jnp.float32(-jnp.inf))
        if (spare := LINES - whole_lines) > 0:
            rest = (spare, self.width)
            self.ref[pl.ds(whole_lines, spare)] = filled(rest, -jnp.inf, plgpu.Layout.WG_STRIDED(rest, 1))
            columns = plgpu.broadcasted_iota(jnp.int32, last.shape, 1, layout=plgpu.Layout.WG_STRIDED(last.shape, 1))
            is_new = columns >= self.width - self.vocab_size % self.width
            self.ref[pl.ds(whole_lines, 1)] = jnp.where(is_new, last, -jnp.inf)
        return jnp.maximum(row_max, _without_nan(last).max())

    def column_sums(self, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """One pass: the sum [width] down each column of `term(logits)`, which must be 0 for -inf."""
        start = filled((self.width,), 0, _COLUMNS.reduce(0))
        return self._fold(lambda sums, logits, _: sums + term(logits).sum(axis=0), start)

    def largest(self) -> jax.Array:
        """One pass: the largest logit that is not NaN."""

        def larger(so_far: jax.Array, logits: jax.Array, _: jax.Array) -> jax.Array:
            return jnp.maximum(so_far, _without_nan(logits).max(axis=0))

        return self._fold(larger, filled((self.width,), -jnp.inf, _COLUMNS.reduce(0))).max()

    def first_equal(self, logit: jax.Array) -> jax.Array:
        """One pass: the lowest id that has this logit."""

        def earliest(first: jax.Array, logits: jax.Array, line: jax.Array) -> jax.Array:
            lines = line + plgpu.broadcasted_iota(jnp.int32, logits.shape, 0, layout=_COLUMNS)
            return jnp.minimum(first, jnp.where(logits == logit, self.first_id(lines), self.vocab_size).min(axis=0))

        start = filled((self.width,), self.vocab_size, _COLUMNS.reduce(0), jnp.int32)
        return (self._fold(earliest, start) + self.column_numbers()).min()

    def first_largest(self, score: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        """One pass: the lowest id with the largest `score(logits, ids)` that is not NaN."""

        def better(best: tuple[jax.Array, ...], logits: jax.Array, line: jax.Array) -> tuple[jax.Array, ...]:
            lines, columns = (plgpu.broadcasted_iota(jnp.int32, logits.shape, i, layout=_COLUMNS) for i in range(2))
            ids = self.first_id(line + lines) + columns
            scores = _without_nan(score(logits, ids))
            largest = scores.max(axis=0)
            first = jnp.where(scores == along_columns(largest, scores.shape), ids, self.vocab_size).min(axis=0)
            return jnp.maximum(best[0], largest), jnp.where(largest > best[0], first, best[1])

        start = (
            filled((self.width,), x, _COLUMNS.reduce(0), kind) for x, kind in ((-jnp.inf, jnp.float32), (0, jnp.int32))
        )
        scores, ids = dataclasses.replace(self, lines_at_once=2)._fold(better, tuple(start))
        return jnp.where(scores == scores.max(), ids, self.vocab_size).min()

    def _fold[State](self, step: Callable[[State, jax.Array, jax.Array], State], start: State) -> State:
        """Folds `step(so_far, logits [some lines, width], the first of those lines)` down the table."""
        lines = pl.cdiv(self.vocab_size, self.width)
        batch = _even_batch(lines, self.lines_at_once)

        def fold_batch(index: jax.Array, so_far: State) -> State:
            return step(so_far, load(self.ref.at[pl.ds(index * batch, batch)], _COLUMNS), index * batch)

        return lax.fori_loop(0, pl.cdiv(lines, batch), fold_batch, start)


def _without_nan(logits: jax.Array) -> jax.Array:
    return jnp.where(logits > -jnp.inf, logits, -jnp.inf)


def _even_batch(lines: int, most: int) -> int:
    """The lines to unroll in a loop over `lines`: the least work that stays in the table, a trip costing one line."""
    # From 2, because Mosaic's layout inference fails on a sum over an axis of one.
    sizes = [size for size in range(2, most + 1) if pl.cdiv(lines, size) * size <= LINES]
    return min(sizes, key=lambda size: pl.cdiv(lines, size) * (size + 1))
