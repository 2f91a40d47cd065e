"""The tile sizes of the attention kernels, which tiles a block works on, and which keys each tile can see.

A tile is usually queries, which look at keys. The kernel for the keys' gradient swaps the two sides, by passing
`Mask.transposed()`.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import sm_count
from pallas_kernels.common.mosaic import PER_COLUMN, PER_ROW, TILE, WGMMA_ROWS, Ref, along_columns, along_rows, div, rem
from pallas_kernels.ops.attention.reference import Mask, Window

# {"kernel dim": a tuning for each of SPANS}, as `python -m scripts.benchmarks.tune_attention` measures it.
TABLE = Path(__file__).with_name("tuning.json")
DIMS = 64, 128, 192, 256  # a row serves the dims up to its own
SPANS = 512, 2048, 4096  # the tokens that one token sees, on average. The nearest column serves.


class Tuning(NamedTuple):
    consumers: int  # warpgroups, each with 64 tokens of the tile
    block_kv: int  # tokens that stream past a tile at a time
    stages: int  # blocks that shared memory holds

    @property
    def tile(self) -> int:
        return self.consumers * WGMMA_ROWS


@functools.cache
def tuning_for(kernel: str, dim: int, length: int, window: Window) -> Tuning:
    """For "forward", "fp8", "dq" or "dkv", when `length` tokens stream past the tiles."""
    row = json.loads(TABLE.read_bytes())[f"{kernel} {next(widest for widest in DIMS if dim <= widest)}"]
    span = sum(length // 2 if side is None else min(side, length // 2) for side in window)
    return Tuning(*row[min(range(len(SPANS)), key=lambda column: abs(SPANS[column] - span))])


def segment_blocks(segment_ids: jax.Array, tile: int, block: int) -> jax.Array:
    """segment_ids [B, T] -> int32 [B, tiles, 4]: (first, end, full_first, full_end), for each tile.

    Only the blocks [first, end) can share a segment with the tile. That is exact when the ids rise or fall along the
    row; for other ids it is safe, but may be wider. The blocks [full_first, full_end) need no mask: they and the tile
    are all of one segment.
    """

    def bounds(size: int) -> tuple[jax.Array, jax.Array]:
        padded = jnp.pad(segment_ids, ((0, 0), (0, -segment_ids.shape[1] % size)), mode="edge")
        parts = padded.reshape(len(padded), -1, size)
        return parts.min(2), parts.max(2)

    def span(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first true index along the last axis, and one past the last."""
        index = jnp.arange(flags.shape[-1], dtype=jnp.int32)
        return jnp.where(flags, index, len(index)).min(-1), jnp.where(flags, index + 1, 0).max(-1)

    low, high = (bound[:, :, None] for bound in bounds(tile))
    block_low, block_high = (bound[:, None] for bound in bounds(block))
    full = (block_low == high) & (block_high == low)
    full_first, full_end = span(full)
    unbroken = full.sum(2) == full_end - full_first
    overlaps = (low <= block_high) & (block_low <= high)
    return jnp.stack([*span(overlaps), full_first, jnp.where(unbroken, full_end, 0)], axis=2)


@dataclasses.dataclass(frozen=True)
class Tile:
    """`count` consecutive queries of one head, from index `start` of their row. The arrays are scalars."""

    row: jax.Array
    head: jax.Array
    start: jax.Array
    count: int
    q_length: jax.Array  # of the row
    kv_length: jax.Array
    mask: Mask  # of references
    block_kv: int
    segment_blocks: tuple[jax.Array, ...]  # empty with no segments

    def blocks(self) -> tuple[jax.Array, jax.Array]:
        """The blocks [first, end) that any live query can see. The rest are never loaded."""
        live, size = jnp.minimum(self.q_length - self.start, self.count), self.block_kv
        first = div(jnp.maximum(self._visible(0)[0], 0), size)
        end = div(jnp.maximum(self._visible(live - 1)[1], 0) + (size - 1), size)
        if self.segment_blocks:
            first, end = jnp.maximum(first, self.segment_blocks[0]), jnp.minimum(end, self.segment_blocks[1])
        return first, jnp.where(live > 0, jnp.maximum(end, first), first)

    def is_live(self, shape: tuple[int, ...]) -> jax.Array:
        """For an array [count] or [count, n]: whether the query is inside its row's length."""
        layout = PER_ROW if len(shape) == 1 else TILE
        return plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout) < self.q_length - self.start

    def masked(self, scores: jax.Array, block: jax.Array, then: Callable[[jax.Array], Any]) -> Any:
        """`then(scores)`, with -inf in [count, block_kv] for pairs that cannot see each other. Only edge blocks pay.

        `then` runs inside each branch, because ptxas moves a wait for the tensor cores up past any arithmetic, but
        not into a branch.
        """
        start = block * self.block_kv
        full = (start >= self._visible(self.count - 1)[0]) & (start + self.block_kv <= self._visible(0)[1])
        if self.segment_blocks:
            full &= (block >= self.segment_blocks[2]) & (block < self.segment_blocks[3])
        return lax.cond(full, lambda: then(scores), lambda: then(jnp.where(self._sees(start), scores, -jnp.inf)))

    def _visible(self, offset: Any) -> tuple[Any, Any]:
        """The keys [first, end) in the window of the tile's query `offset`, a scalar or an array."""
        left, right = self.mask.window
        position = (self.start if self.mask.top_left else self.kv_length - self.q_length + self.start) + offset
        end = self.kv_length if right is None else jnp.minimum(position + (right + 1), self.kv_length)
        return 0 if left is None else position - left, end

    def _sees(self, start: jax.Array) -> jax.Array:
        shape = self.count, self.block_kv
        rows, columns = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=TILE) for axis in (0, 1))
        first, end = self._visible(rows)
        # A column is a constant plus its place among eight. Moving the place to the other side saves 32 registers.
        eights, start_here = columns & -8, start + (columns & 7)
        sees = eights < end - start_here
        if self.mask.window[0] is not None:
            sees &= eights >= first - start_here
        ids: Ref = self.mask.segment_ids
        if ids is not None:
            q_ids, kv_ids = (
                plgpu.load(ids.at[self.row, pl.ds(at, size)], layout=layout, optimized=False)
                for at, size, layout in zip((self.start, start), shape, (PER_ROW, PER_COLUMN), strict=True)
            )
            sees &= along_rows(q_ids, shape) == along_columns(kv_ids, shape)
        return sees


class TileScheduler:
    """Shares the tiles out among the blocks of a persistent grid.

    A head's tiles run at the same time, so that what they stream stays in L2. Under a causal mask a tile's cost
    depends on its place, so they are ordered last, first, last but one, second, ... and taken in pairs of equal cost.
    """

    def __init__(self, batch: int, heads: int, length: int, tuning: Tuning) -> None:
        self.heads, self.tuning, self.tiles_per_head = heads, tuning, pl.cdiv(length, tuning.tile)
        self.tiles = batch * heads * self.tiles_per_head
        self.at_a_time = 2 if self.tiles > sm_count() and self.tiles % 2 == 0 else 1
        self.blocks = min(sm_count(), self.tiles // self.at_a_time)

    def run(self, mask: Mask, segments_ref: Ref | None, visit: Callable[..., jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Calls `steps = visit(index, tile, steps)` on this block's tiles, and returns (how many there were, steps).

        `steps` counts the blocks of keys that have been streamed so far.
        """
        block, group, size = mosaic.axis_index("block"), self.at_a_time, self.tuning.tile

        def one_tile(index: jax.Array, steps: jax.Array) -> jax.Array:
            item = (block + div(index, group) * self.blocks) * group + rem(index, group)
            head, order = div(item, self.tiles_per_head), rem(item, self.tiles_per_head)
            place = jnp.where(rem(order, 2) == 0, self.tiles_per_head - 1 - div(order, 2), div(order, 2))
            row = div(head, self.heads)
            lengths = mask.q_lengths[row], mask.kv_lengths[row]
            segments = () if segments_ref is None else tuple(segments_ref[row, place, i] for i in range(4))
            tile = Tile(row, rem(head, self.heads), place * size, size, *lengths, mask, self.tuning.block_kv, segments)
            return visit(index, tile, steps)

        count = div(self.tiles // group - block + self.blocks - 1, self.blocks) * group
        return count, lax.fori_loop(0, count, one_tile, jnp.int32(0))
