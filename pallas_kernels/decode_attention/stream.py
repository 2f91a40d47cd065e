"""Finds one head's keys and values in the cache, and streams them through shared memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import Ref, div, rem


class Place(NamedTuple):
    """Where a token lies in a cache [layers x pages x kv_heads, page_size, dim]. It is always inside the cache."""

    sheet: jax.Array
    slot: jax.Array
    lost: jax.Array  # 1 if the page table pointed outside the pool, so this is some other token's place


class Head(NamedTuple):
    """One key head of one row."""

    caches: list[Ref]  # the arrays of the keys, and of the values
    table: Ref | None  # the row's pages
    first_sheet: jax.Array  # of page 0, or with no table, of the row
    pages: int
    kv_heads: int

    @property
    def page_size(self) -> int:
        return int(self.caches[0].shape[1])

    def place(self, token: jax.Array) -> Place:
        if self.table is None:
            return Place(self.first_sheet, token, jnp.int32(0))
        entry = self.table[div(token, self.page_size)]
        page = jnp.clip(entry, 0, self.pages - 1)
        return Place(self.first_sheet + page * self.kv_heads, rem(token, self.page_size), jnp.int32(page != entry))


class Span(NamedTuple):
    """Tokens [first, end), as blocks of `size`.

    Blocks are counted back from `end`, so that the ragged one overlaps slots that were just read, and are still in L2,
    rather than unused ones. Each starts at a multiple of `grain`.
    """

    first: jax.Array
    end: jax.Array
    size: int
    grain: int

    def _down(self, token: jax.Array) -> jax.Array:
        return token - rem(token, self.grain)

    def _top(self, block: jax.Array | int) -> jax.Array:
        return self._down(self.end + (self.grain - 1)) - block * self.size

    def split(self, index: jax.Array, share: jax.Array) -> "Span":
        """The `index`-th `share` of tokens from the end."""
        top = self._top(0) - index * share
        return self._replace(first=jnp.maximum(top - share, self.first), end=jnp.clip(top, self.first, self.end))

    def blocks(self) -> jax.Array:
        return jnp.where(self.end > self.first, div(self._top(0) - self.first + (self.size - 1), self.size), 0)

    def start(self, block: jax.Array) -> jax.Array:
        return jnp.maximum(self._top(block + 1), self._down(self.first))

    def live_rows(self, block: jax.Array) -> tuple[jax.Array | None, jax.Array]:
        """(first, end) of the block's rows that count. None is from its first row on."""
        start = self.start(block)
        return None if self.grain == 1 else self.first - start, jnp.minimum(self._top(block), self.end) - start


def _copies(buffer: Any) -> list[tuple[int, ...]]:
    """The copies for a run of tokens: one a chunk of [stages, chunks, size, columns], or one of [stages, size]."""
    return [(chunk,) for chunk in range(buffer.shape[1])] if len(buffer.shape) == 4 else [()]


def loaded_type(buffers: list[Any], pieces: int) -> Any:
    """A barrier for each stage of `buffers`, where a block arrives in `pieces` runs of tokens."""
    return plgpu.Barrier(num_arrivals=pieces * sum(len(_copies(b)) for b in buffers), num_barriers=buffers[0].shape[0])


def stream[State](
    head: Head,
    span: Span,
    buffers: list[Ref],
    loaded: Ref,
    begin: Callable[[], State],
    add: Callable[[State, jax.Array, jax.Array | None, jax.Array], State],
) -> tuple[State, jax.Array]:
    """Folds `add(state, stage, first live row, end)` over the span's blocks. Also says whether a page was lost."""
    stages, _, size, columns = buffers[0].shape
    piece = size if head.table is None else span.grain
    blocks = span.blocks()
    # Unless TMA has to pad the dim with zeros, a piece is one run of bytes, which is faster than narrow rows. With no
    # table, a piece may then run on into the next head, though never out of the cache. Those rows are not live.
    if head.caches[0].shape[2] % columns:
        oob_mode = plgpu.OOBFillMode.ZEROS
    else:
        oob_mode = plgpu.OOBFillMode.UNDEFINED if head.table is None else plgpu.OOBFillMode.PROMISE_IN_BOUNDS

    def locate(block: jax.Array, lost: jax.Array) -> tuple[list[Place], jax.Array]:
        # A piece past the end repeats the last, since its entry of the table may hold anything.
        last = span.end - 1 - rem(span.end - 1, span.grain)
        places = [head.place(jnp.minimum(span.start(block) + offset, last)) for offset in range(0, size, piece)]
        for place in places:
            lost |= place.lost
        return places, lost

    def fetch(stage: jax.Array, places: list[Place]) -> None:
        for cache, smem in zip(head.caches, buffers, strict=True):
            for index, (sheet, slot, _) in enumerate(places):
                for chunk in _copies(smem):
                    # A traced start may run past the dim, where TMA reads nothing and writes zeros.
                    source = cache.at[
                        sheet, pl.ds(slot, piece), *(pl.ds(0 * slot + c * columns, columns) for c in chunk)
                    ]
                    target = smem.at[stage, *chunk, pl.ds(index * piece, piece)]
                    plgpu.copy_gmem_to_smem(source, target, loaded.at[stage], oob_mode=oob_mode)

    def fill(block: jax.Array, lost: jax.Array) -> jax.Array:
        places, lost = locate(block, lost)
        fetch(block, places)
        return lost

    def step(block: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        stage = rem(block, stages)
        places, lost = locate(block + stages, carry[1])  # early, so that the table's latency is hidden
        plgpu.barrier_wait(loaded.at[stage])
        state = add(carry[0], stage, *span.live_rows(block))

        @pl.when(block + stages < blocks)
        def _() -> None:
            plgpu.commit_smem()  # the reads must be over before TMA overwrites the stage
            fetch(stage, places)

        return state, lost

    lost = lax.fori_loop(0, jnp.minimum(blocks, stages), fill, jnp.int32(0))
    return lax.fori_loop(0, blocks, step, (begin(), lost))
