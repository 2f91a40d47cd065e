"""The order of a decode step's tasks, which worker takes each, and the arrays that they work on.

docs/decode-kernel.md has the picture.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.mosaic import Ref, div, rem
from pallas_kernels.common.quantized import Int8Matrix
from pallas_kernels.ops.decode_step.tuning import Tiling, Tuning
from pallas_kernels.ops.decode_step.weights import Block, Stack

# (layer, the task's index in its phase, slots of the ring used so far) -> slots used after it
type Task = Callable[[Any, jax.Array, jax.Array], jax.Array]


class Inputs(NamedTuple):
    matrices: dict[str, list[Ref]]  # each layer's floats or codes, and the head's. `kernel._streamed` has the rest.
    stack: Stack
    token_table: Ref  # floats, or an `Int8Matrix` of references
    position_table: Ref  # or None
    int8_head: Int8Matrix | None  # for its scales and its outliers
    token: Ref  # [B]
    lengths: Ref  # [B]
    page_table: Ref  # [B, pages a row], or None
    rotation: Ref  # [B, 2, dim]: what multiplies a head, and the same head with its halves swapped. Or None.


class Outputs(NamedTuple):
    caches: list[Ref]  # the keys' arrays and then the values', each [layers * pages * kv_heads, page_size, ...]
    logits: Ref  # [rows, padded vocabulary]
    normaliser: Ref  # [B]
    token: Ref  # [B]
    logprob: Ref  # [B]


class Tile(NamedTuple):
    """What a matrix task multiplies."""

    matrix: str
    layer: Any
    top: jax.Array  # its first output
    cut: Any
    rows: Any  # of the batch, as a slice
    is_first: Any  # If not, a lone row's input is still there from the worker's last task.


class Keys(NamedTuple):
    """An attention task's share of the cache: `slots` of the ring from key `start`, of which [first, end) are live."""

    row: jax.Array
    head: jax.Array
    kv_head: jax.Array
    split: jax.Array
    start: jax.Array
    slots: jax.Array
    first: jax.Array
    end: jax.Array
    has_room: jax.Array  # for the new token, at `end`


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Tasks are numbered through the whole step, and task n goes to worker n % workers.

    A task needs only tasks with lower numbers, and a worker takes its own in order, so the lowest unfinished task can
    always run: with every block resident, nothing deadlocks.
    """

    block: Block
    tuning: Tuning
    tilings: Mapping[str, Tiling]  # of a layer's matrices, and of the head
    blocks: int  # never more than the multiprocessors: they wait for each other, so all must be resident
    layers: int
    batch: int
    pages: int  # With no page table, each row has one.
    page_size: int
    capacity: int  # of a row
    cache_bits: int
    keys_per_slot: int
    vocab_size: int
    window: int | None
    epsilon: float
    interpret: bool

    @property
    def workers(self) -> int:
        return self.blocks * self.tuning.workers_per_block

    @property
    def groups(self) -> int:
        return pl.cdiv(self.batch, self.tuning.group)

    @property
    def rows(self) -> int:
        """The batch, padded to whole groups."""
        return self.groups * self.tuning.group

    @property
    def head_shares(self) -> int:
        """The workers that share the vocabulary, for each group."""
        return max(self.workers // self.groups, 1)

    @property
    def head_tasks(self) -> int:
        return self.head_shares * self.groups

    def _phases(self) -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
        """The tasks in each phase: before the layers, of one layer, and after them."""
        # Every reader normalises a lone row for itself, which saves an exchange. More rows would be too much to read.
        norms = self.batch if self.batch > 1 else 0
        tasks = {name: tiling.tiles * tiling.cuts * self.groups for name, tiling in self.tilings.items()}
        layer = {
            "attention_norm": norms,
            "qkv": tasks["qkv"],
            "attend": self.batch * self.block.heads * self.tuning.splits,
            "out": tasks["out"],
            "mlp_norm": norms,
            "up": tasks["up"],
            "down": tasks["down"],
        }
        ending = {"last_norm": norms, "head": self.head_tasks, "argmax": self.batch}
        return {"embed": self.batch}, {k: n for k, n in layer.items() if n}, {k: n for k, n in ending.items() if n}

    @property
    def phase_count(self) -> int:
        before, layer, after = self._phases()
        return len(before) + self.layers * len(layer) + len(after)

    def has_room(self, length: jax.Array) -> jax.Array:
        return (length >= 0) & (length < self.capacity)

    def is_needed(self, inputs: Inputs) -> jax.Array:
        """If no row has room for a token, every result is NaN, and no task need run."""
        return functools.reduce(operator.or_, (self.has_room(inputs.lengths[row]) for row in range(self.batch)))

    def run(self, worker: jax.Array, tasks: Mapping[str, Task], only: jax.Array | None) -> None:
        """Runs a worker's share of the phases named in `tasks`, or of phase number `only`."""
        (before, each_layer, after), workers = self._phases(), self.workers

        def run_phases(phases: dict[str, int], layer: Any, phase: Any, numbered: Any, slots: jax.Array) -> jax.Array:
            for name, count in phases.items():
                if name in tasks:
                    first = rem(worker + workers - rem(numbered, workers), workers)
                    end = count if only is None else jnp.where(phase == only, count, 0)
                    slots = self._run_tasks(name, tasks[name], layer, first, end, slots)
                phase, numbered = phase + 1, numbered + count
            return slots

        def counts(layer: Any) -> tuple[Any, Any]:
            """The phases and the tasks before a layer."""
            return len(before) + layer * len(each_layer), sum(before.values()) + layer * sum(each_layer.values())

        slots = run_phases(before, 0, 0, 0, jnp.int32(0))
        slots = lax.fori_loop(0, self.layers, lambda i, slots: run_phases(each_layer, i, *counts(i), slots), slots)
        run_phases(after, self.layers, *counts(self.layers), slots)

    def _run_tasks(self, name: str, task: Task, layer: Any, first: jax.Array, end: Any, slots: jax.Array) -> jax.Array:
        def one_task(index: jax.Array, slots: jax.Array) -> jax.Array:
            with jax.named_scope(name):  # a span in Mosaic's in-kernel profiler
                return task(layer, first + index * self.workers, slots)

        return lax.fori_loop(0, _strides(first, end, self.workers), one_task, slots)

    def tile(self, matrix: str, layer: Any, task: jax.Array) -> Tile:
        """Neighbouring tasks take the same weights for other groups, so that those are read from memory once."""
        tiling, groups = self.tilings[matrix], self.groups
        index, rows = div(task, groups), pl.ds(rem(task, groups) * tiling.group if groups > 1 else 0, tiling.group)
        if tiling.cuts > 1:
            return Tile(matrix, layer, div(index, tiling.cuts) * tiling.outputs, rem(index, tiling.cuts), rows, True)
        return Tile(matrix, layer, index * tiling.outputs, 0, rows, tiling.tiles <= self.workers or task < self.workers)

    def fold_head[State](self, task: jax.Array, body: Callable[[Tile, State], State], state: State) -> State:
        """Folds `body` over the tiles of a head task."""
        first, tiling, shares = self.tile("head", 0, task), self.tilings["head"], self.head_shares

        def one_tile(index: jax.Array, state: State) -> State:
            return body(first._replace(top=first.top + index * shares * tiling.outputs), state)

        return lax.fori_loop(0, _strides(div(task, self.groups), tiling.tiles, shares), one_tile, state)

    def chunks(self, tile: Tile) -> tuple[Any, Any]:
        """The first of a task's chunks, and their number."""
        tiling = self.tilings[tile.matrix]
        first, most = tile.cut * tiling.chunks_per_cut, tiling.chunks_per_cut
        return first, jnp.minimum(tiling.chunks - first, most) if tiling.chunks % most else most

    def keys(self, inputs: Inputs, task: jax.Array) -> Keys:
        """What an attention task reads."""
        heads, splits, size = self.block.heads, self.tuning.splits, self.keys_per_slot
        row, head, split = div(task, splits * heads), rem(div(task, splits), heads), rem(task, splits)
        length = inputs.lengths[row]
        has_room = self.has_room(length)
        end = jnp.where(has_room, length, 0)
        first = jnp.int32(0) if self.window is None else jnp.maximum(end - self.window, 0)
        start = first - rem(first, size)  # A slot must not straddle two pages.
        slots = div(end - start + (size - 1), size)
        before, after = (div(slots * n, splits) for n in (split, split + 1))
        kv_head = div(head, heads // self.block.kv_heads)
        return Keys(row, head, kv_head, split, start + before * size, after - before, first, end, has_room)

    def place(self, inputs: Inputs, layer: Any, keys: Keys, token: Any) -> tuple[jax.Array, jax.Array]:
        """Where one of a row's tokens lies, along the first two axes of `Outputs.caches`."""
        page = keys.row
        if inputs.page_table is not None:
            page, token = inputs.page_table[keys.row, div(token, self.page_size)], rem(token, self.page_size)
        return (layer * self.pages + page) * self.block.kv_heads + keys.kv_head, token


def _strides(first: jax.Array, end: Any, stride: int) -> jax.Array:
    """How many of first, first + stride, ... lie below `end`."""
    return div(end - first + (stride - 1), stride)
