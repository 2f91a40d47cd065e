"""The order of a decode step's tasks, and which block takes each. docs/decode-kernel.md has the picture."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.decode_step.tiles import TILE
from pallas_kernels.decode_step.weights import EXPANSION, SQUARES
from pallas_kernels.mosaic import div, rem

ROW_MULTIPLE = 256  # a warpgroup holds a row as 128 threads x 2 columns
MOST_ROWS = 32

# (layer, the task's index in its phase, slots of the ring used so far) -> slots used after it
type Task = Callable[[Any, jax.Array, jax.Array], jax.Array]


class Keys(NamedTuple):
    """An attention task's share of the cache: `slots` of the ring from key `start`, of which [first, end) are live."""

    head: jax.Array  # counted through all the layers and rows
    start: jax.Array
    slots: jax.Array
    first: jax.Array
    end: jax.Array
    has_room: jax.Array  # for the new token, at `end`


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Tasks are numbered through the whole step, and task n goes to block n % blocks.

    A task needs only tasks with lower numbers, and a block takes its own in order, so the lowest unfinished task can
    always run: with every block resident, nothing deadlocks.
    """

    layers: int
    heads: int
    batch: int
    blocks: int
    vocab_size: int
    window: int | None
    epsilon: float
    outputs: int  # of one matrix task
    splits: int  # the tasks that share one head's keys
    keys_per_slot: int

    @property
    def width(self) -> int:
        return self.heads * TILE

    @property
    def rows(self) -> int:
        """The batch, padded to what wgmma takes. A lone row does not use it."""
        return 1 if self.batch == 1 else -(-self.batch // 8) * 8

    @property
    def tiles(self) -> int:
        """The matrix tasks in a square [width, width]."""
        return self.width // self.outputs

    @property
    def vocab_tiles(self) -> int:
        return -(-self.vocab_size // self.outputs)

    def _phases(self) -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
        """The tasks in each phase: before the layers, of one layer, and after them."""
        # Every reader normalises a lone row for itself, which saves an exchange. More rows would be too much to read.
        norms = self.rows if self.rows > 1 else 0
        layer = {
            "attention_norm": norms,
            "qkv": 3 * self.tiles,
            "attend": self.rows * self.heads * self.splits,
            "out": self.tiles,
            "mlp_norm": norms,
            "up": EXPANSION * self.tiles,
            "down": EXPANSION * self.tiles,
        }
        ending = {"attention_norm": norms, "head": self.blocks, "choose": self.batch}
        return {"embed": self.rows}, {k: n for k, n in layer.items() if n}, {k: n for k, n in ending.items() if n}

    @property
    def phase_count(self) -> int:
        before, layer, after = self._phases()
        return len(before) + self.layers * len(layer) + len(after)

    def run(self, tasks: Mapping[str, Task], only: jax.Array | None) -> jax.Array:
        """Runs this block's share of the phases named in `tasks`, or of phase number `only`. Returns the slots used."""
        before, each_layer, after = self._phases()

        def run_phases(phases: dict[str, int], layer: Any, phase: Any, dealt: Any, slots: jax.Array) -> jax.Array:
            for name, count in phases.items():
                if name in tasks:
                    first = rem(lax.axis_index("block") + self.blocks - rem(dealt, self.blocks), self.blocks)
                    end = count if only is None else jnp.where(phase == only, count, 0)
                    slots = self._deal(name, tasks[name], layer, first, end, slots)
                phase, dealt = phase + 1, dealt + count
            return slots

        def counts(layer: Any) -> tuple[Any, Any]:
            """The phases and the tasks before a layer."""
            return len(before) + layer * len(each_layer), sum(before.values()) + layer * sum(each_layer.values())

        slots = run_phases(before, 0, 0, 0, jnp.int32(0))
        slots = lax.fori_loop(0, self.layers, lambda i, slots: run_phases(each_layer, i, *counts(i), slots), slots)
        return run_phases(after, self.layers, *counts(self.layers), slots)

    def _deal(self, name: str, task: Task, layer: Any, first: jax.Array, end: Any, slots: jax.Array) -> jax.Array:
        def turn(index: jax.Array, slots: jax.Array) -> jax.Array:
            with jax.named_scope(name):  # a span in Mosaic's in-kernel profiler
                return task(layer, first + index * self.blocks, slots)

        return lax.fori_loop(0, self.turns(first, end), turn, slots)

    def turns(self, first: jax.Array, end: Any) -> jax.Array:
        """How many of first, first + blocks, ... lie below `end`."""
        return div(end - first + (self.blocks - 1), self.blocks)

    def matrix_row(self, layer: Any, square: int, tile: jax.Array) -> jax.Array:
        """Where a matrix task's rows begin in the stack, counting tiles on from one of the layer's squares."""
        return ((layer * SQUARES + square) * self.tiles + tile) * self.outputs

    def attention_task(self, task: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """(row, head, split)."""
        head = div(task, self.splits)
        return div(head, self.heads), rem(head, self.heads), rem(task, self.splits)

    def keys(self, layer: Any, task: jax.Array, length: jax.Array, capacity: int) -> Keys:
        """What an attention task reads, if its row holds `length` tokens."""
        has_room = (length >= 0) & (length < capacity)
        end = jnp.where(has_room, length, 0)
        first = jnp.int32(0) if self.window is None else jnp.maximum(end - self.window, 0)
        start = div(first, 8) * 8  # where a swizzled TMA can
        slots, split = div(end - start + (self.keys_per_slot - 1), self.keys_per_slot), rem(task, self.splits)
        before, after = (div(slots * n, self.splits) for n in (split, split + 1))
        head = layer * self.batch * self.heads + div(task, self.splits)
        return Keys(head, start + before * self.keys_per_slot, after - before, first, end, has_room)
