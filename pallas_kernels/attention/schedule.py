"""Which tiles of queries a block of the flash kernel works on, and which keys each of them can see."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.call import Window
from pallas_kernels.backend import sm_count
from pallas_kernels.mosaic import Ref, div, rem


@dataclasses.dataclass(frozen=True)
class Queries:
    """`count` consecutive queries of one head, from index `start` of their row. The arrays are scalars."""

    row: jax.Array
    head: jax.Array
    start: jax.Array
    count: int
    q_length: jax.Array
    kv_length: jax.Array
    window: Window

    def part(self, index: jax.Array, count: int) -> "Queries":
        return dataclasses.replace(self, start=self.start + index * count, count=count)

    @property
    def position(self) -> jax.Array:
        """Where the first query sits among the keys."""
        return self.kv_length - self.q_length + self.start

    def visible(self, position: jax.Array) -> tuple[Any, Any]:
        """The keys [first, end) that queries at `position`, a scalar or a vector, can see."""
        left, right = self.window
        end = self.kv_length if right is None else jnp.minimum(position + (right + 1), self.kv_length)
        return 0 if left is None else position - left, end

    def key_blocks(self, size: int) -> tuple[jax.Array, jax.Array]:
        """The blocks [first, end) of `size` keys that any live query can see. The rest are never loaded."""
        live = jnp.minimum(self.q_length - self.start, self.count)
        first = div(jnp.maximum(self.visible(self.position)[0], 0), size)
        end = div(jnp.maximum(self.visible(self.position + live - 1)[1], 0) + (size - 1), size)
        return first, jnp.where(live > 0, jnp.maximum(end, first), first)

    def sees_all(self, start: jax.Array, size: int) -> jax.Array:
        """Whether every query sees every key of [start, start + size), so that no mask is needed."""
        first = self.visible(self.position + self.count - 1)[0]
        return (start >= first) & (start + size <= self.visible(self.position)[1])


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Deals tiles of queries to a persistent grid.

    A head's tiles run at the same time, so that its keys stay in L2. Under a causal mask a late tile costs more than
    an early one, so they are ordered last, first, last but one, second, ... and dealt in pairs of equal cost.
    """

    batch: int
    heads: int
    tiles_per_head: int
    tile: int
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
        self, q_lengths_ref: Ref, kv_lengths_ref: Ref, visit: Callable[[jax.Array, Queries, jax.Array], jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """Calls `steps = visit(turn, queries, steps)` on this block's tiles, and returns (turns, steps).

        `steps` counts the key blocks that have gone through the pipeline so far.
        """
        block = lax.axis_index("block")

        def turn(index: jax.Array, steps: jax.Array) -> jax.Array:
            item = (block + div(index, self.hand) * self.blocks) * self.hand + rem(index, self.hand)
            head, order = div(item, self.tiles_per_head), rem(item, self.tiles_per_head)
            tile = jnp.where(rem(order, 2) == 0, self.tiles_per_head - 1 - div(order, 2), div(order, 2))
            row = div(head, self.heads)
            lengths = q_lengths_ref[row], kv_lengths_ref[row]
            queries = Queries(row, rem(head, self.heads), tile * self.tile, self.tile, *lengths, self.window)
            return visit(index, queries, steps)

        turns = div(self.total // self.hand - block + self.blocks - 1, self.blocks) * self.hand
        return turns, lax.fori_loop(0, turns, turn, jnp.int32(0))
