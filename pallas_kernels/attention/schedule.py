"""Which tiles a block of an attention kernel works on, and which tokens each of them can see.

A tile is usually queries, which look at keys. The kernel for the keys' gradient swaps the two sides, by swapping the
lengths and the two sides of the window.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.call import Window
from pallas_kernels.backend import sm_count
from pallas_kernels.mosaic import PER_COLUMN, PER_ROW, TILE, Ref, along_columns, along_rows, div, rem


class Sight(NamedTuple):
    """What limits the tiles' view, in global memory."""

    lengths: Ref  # [B]: of the tiles' side
    other_lengths: Ref  # [B]
    segment_ids: Ref | None  # [B, T padded to whole tiles and blocks]
    reach: Ref | None  # [B, tiles, 4], from `segments.reach`


@dataclasses.dataclass(frozen=True)
class Tile:
    """`count` consecutive tokens of one head, from index `start` of their row. The arrays are scalars."""

    row: jax.Array
    head: jax.Array
    start: jax.Array
    count: int
    length: jax.Array  # of the row, on the tile's side
    other_length: jax.Array
    window: Window
    block_size: int  # tokens of the other side that go by at a time
    segment_ids: Ref | None
    reach: tuple[jax.Array, ...]

    def part(self, index: jax.Array, count: int) -> "Tile":
        return dataclasses.replace(self, start=self.start + index * count, count=count)

    def blocks(self) -> tuple[jax.Array, jax.Array]:
        """The blocks [first, end) that any live token can see. The rest are never loaded."""
        live, size = jnp.minimum(self.length - self.start, self.count), self.block_size
        first = div(jnp.maximum(self._visible(0)[0], 0), size)
        end = div(jnp.maximum(self._visible(live - 1)[1], 0) + (size - 1), size)
        if self.reach:
            first, end = jnp.maximum(first, self.reach[0]), jnp.minimum(end, self.reach[1])
        return first, jnp.where(live > 0, jnp.maximum(end, first), first)

    def is_live(self, shape: tuple[int, ...]) -> jax.Array:
        """For an array [count] or [count, n]: whether the token is inside its row's length."""
        layout = PER_ROW if len(shape) == 1 else TILE
        return plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout) < self.length - self.start

    def masked(self, scores: jax.Array, block: jax.Array, then: Callable[[jax.Array], Any]) -> Any:
        """`then(scores)`, with -inf in [count, block_size] for pairs that cannot see each other. Only edge blocks pay.

        `then` runs inside each branch, because ptxas moves a wait for the tensor cores up past any arithmetic, but
        not into a branch.
        """
        start = block * self.block_size
        clear = (start >= self._visible(self.count - 1)[0]) & (start + self.block_size <= self._visible(0)[1])
        if self.reach:
            clear &= (block >= self.reach[2]) & (block < self.reach[3])
        return lax.cond(clear, lambda: then(scores), lambda: then(jnp.where(self._sees(start), scores, -jnp.inf)))

    def _visible(self, offset: Any) -> tuple[Any, Any]:
        """The other side's tokens [first, end) in the window of the tile's token `offset`, a scalar or an array."""
        left, right = self.window
        position = self.other_length - self.length + self.start + offset
        end = self.other_length if right is None else jnp.minimum(position + (right + 1), self.other_length)
        return 0 if left is None else position - left, end

    def _sees(self, start: jax.Array) -> jax.Array:
        shape = self.count, self.block_size
        rows, columns = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=TILE) for axis in (0, 1))
        first, end = self._visible(rows)
        # A column is a constant plus its place among eight. Moving the place to the other side saves 32 registers.
        eights, start_here = columns & -8, start + (columns & 7)
        sees = eights < end - start_here
        if self.window[0] is not None:
            sees &= eights >= first - start_here
        if self.segment_ids is not None:
            own, other = (
                plgpu.load(self.segment_ids.at[self.row, pl.ds(at, size)], layout=layout, optimized=False)
                for at, size, layout in zip((self.start, start), shape, (PER_ROW, PER_COLUMN), strict=True)
            )
            sees &= along_rows(own, shape) == along_columns(other, shape)
        return sees


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Deals tiles to a persistent grid.

    A head's tiles run at the same time, so that what they stream stays in L2. Under a causal mask a tile's cost
    depends on its place, so they are ordered last, first, last but one, second, ... and dealt in pairs of equal cost.
    """

    batch: int
    heads: int
    tiles_per_head: int
    tile: int
    block_size: int
    window: Window

    @property
    def total(self) -> int:
        return self.batch * self.heads * self.tiles_per_head

    @property
    def hand(self) -> int:
        """Tiles dealt at a time."""
        return 2 if self.total > sm_count() and self.total % 2 == 0 else 1

    @property
    def blocks(self) -> int:
        return min(sm_count(), self.total // self.hand)

    def run(
        self, sight: Sight, visit: Callable[[jax.Array, Tile, jax.Array], jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """Calls `steps = visit(turn, tile, steps)` on this block's tiles, and returns (turns, steps).

        `steps` counts the blocks of tokens that have been streamed so far.
        """
        block = lax.axis_index("block")

        def turn(index: jax.Array, steps: jax.Array) -> jax.Array:
            item = (block + div(index, self.hand) * self.blocks) * self.hand + rem(index, self.hand)
            head, order = div(item, self.tiles_per_head), rem(item, self.tiles_per_head)
            place = jnp.where(rem(order, 2) == 0, self.tiles_per_head - 1 - div(order, 2), div(order, 2))
            row = div(head, self.heads)
            lengths = sight.lengths[row], sight.other_lengths[row]
            reach = () if sight.reach is None else tuple(sight.reach[row, place, i] for i in range(4))
            where = row, rem(head, self.heads), place * self.tile, self.tile
            tile = Tile(*where, *lengths, self.window, self.block_size, sight.segment_ids, reach)
            return visit(index, tile, steps)

        turns = div(self.total // self.hand - block + self.blocks - 1, self.blocks) * self.hand
        return turns, lax.fori_loop(0, turns, turn, jnp.int32(0))
