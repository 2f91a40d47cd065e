"""The producer: it streams into a worker's ring whatever that worker's tasks will multiply or attend to.

Weights and cached keys do not depend on this step's activations. So within a step it waits for no other worker, and
runs as far ahead of the consumer as the ring allows, across phases and layers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.mosaic import Ref, div, rem
from pallas_kernels.ops.decode_step.ring import Copy, Log, Ring
from pallas_kernels.ops.decode_step.schedule import Inputs, Schedule, Task, Tile
from pallas_kernels.ops.decode_step.softmax import PIECE_PADDING, PIECES
from pallas_kernels.ops.decode_step.weights import MATRICES


@dataclasses.dataclass(frozen=True)
class Producer:
    schedule: Schedule
    inputs: Inputs
    caches: list[Ref]
    ring: Ring | Log
    warps: int

    def run(self, worker: jax.Array, slots: jax.Array) -> jax.Array:
        """One step's copies."""
        tasks: dict[str, Task] = {name: functools.partial(self.matrix, name) for name in MATRICES}
        slots = self.schedule.run_layers(worker, tasks | {"attend": self.cache}, slots)
        return self.schedule.run("head", worker, self.head, slots)

    def matrix(self, name: str, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
        return self._tile(self.schedule.tile(name, layer, task), slots)

    def head(self, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
        return self.schedule.fold_head(task, self._tile, slots)

    def cache(self, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
        keys, size = self.schedule.keys(self.inputs, task), self.schedule.keys_per_slot

        @pl.loop(0, keys.slots)
        def _(index: jax.Array) -> None:
            token = keys.start + index * size
            head, start = self.schedule.place(self.inputs, layer, keys, token)
            self._fill(slots + index, (head, start, 0), lambda: self._tokens(head, start, keys.end - token), "cache")

        return slots + keys.slots

    def _tokens(self, head: jax.Array, start: jax.Array, live: jax.Array) -> list[Copy]:
        """A slot has room for `keys_per_slot` tokens of each of the cache's arrays, one array after another."""
        size, copies, to = self.schedule.keys_per_slot, [], 0
        for cache in self.caches:
            each = math.prod(cache.shape[2:]) * cache.dtype.itemsize
            if self.schedule.cache_bits == 16:
                piece, pitch = size // PIECES, size // PIECES * each + PIECE_PADDING
                runs = jnp.minimum(div(live + piece - 1, piece), PIECES)
                copies.append(Copy([cache], 0, head, start * each, piece * each, to, runs, pitch, is_rows=False))
                to += PIECES * pitch
            else:
                count = jnp.minimum(div(live + 3, 4) * 4, size)  # Four tokens' ranges are 16 bytes.
                copies.append(Copy([cache], 0, head, start * each, count * each, to))
                to += size * each
        return copies

    def _tile(self, tile: Tile, slots: jax.Array) -> jax.Array:
        tiling, (first, chunks) = self.schedule.tilings[tile.matrix], self.schedule.chunks(tile)
        per_part = tiling.outputs // tiling.band

        @pl.loop(0, chunks * tiling.bands)
        def _(index: jax.Array) -> None:
            band, left = rem(index, tiling.bands), (first + div(index, tiling.bands)) * tiling.chunk
            top = div(band, per_part) * tiling.rows + tile.top + rem(band, per_part) * tiling.band
            self._fill(
                slots + index,
                (tile.layer, top, left),
                lambda: self._band(tile, top, left),
                "head" if tile.matrix == "head" else "layers",
            )

        return slots + chunks * tiling.bands

    def _band(self, tile: Tile, top: jax.Array, left: jax.Array) -> list[Copy]:
        tiling, grids = self.schedule.tilings[tile.matrix], self.inputs.stack.grids
        columns, matrices = jnp.minimum(tiling.columns - left, tiling.chunk), self.inputs.matrices[tile.matrix]
        offset, size = (div(count * tiling.bits, 8) for count in (left, columns))
        copies = [Copy(matrices, tile.layer, top, offset, size, 0, tiling.band, tiling.pitch)]
        if grids is not None and tiling.bits == 4:
            octet = div(tile.layer * tiling.parts * tiling.rows + top, 8)
            offset, size = (32 * div(count + tiling.group_size - 1, tiling.group_size) for count in (left, columns))
            place = tiling.band * tiling.pitch, tiling.band // 8, tiling.grid_bytes
            copies.append(Copy([grids[tile.matrix]], 0, octet, offset, size, *place))
        return copies

    def _fill(self, step: jax.Array, place: tuple[Any, ...], copies: Callable[[], list[Copy]], kind: str) -> None:
        if isinstance(self.ring, Log):
            self.ring.note(step, *place)
        else:
            tuning, head = self.schedule.tuning, self.schedule.tilings["head"]
            kept = min(8 * tuning.kept_bytes / (head.rows * head.columns * head.bits), 1) if kind == "head" else 0
            self.ring.fill(step, copies(), warps=self.warps, in_flight=getattr(tuning.in_flight, kind), kept=kept)
