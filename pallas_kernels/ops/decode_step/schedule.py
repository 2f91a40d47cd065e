"""The order of a decode step's tasks, which worker takes each, and the arrays that they work on.

docs/decode-kernel.md has the picture.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, div, rem
from pallas_kernels.common.quantized import Int8Matrix
from pallas_kernels.ops.decode_step.tuning import Tiling, Tuning
from pallas_kernels.ops.decode_step.weights import Block, Stack

# (layer, the task's index in its phase, slots of the ring used so far) -> slots used after it
type Task = Callable[[Any, jax.Array, jax.Array], jax.Array]

_FIRST_STEP = "empty_all", "embed"
_EACH_LAYER = "check_emptied", "attention_norm", "qkv", "attend", "out", "mlp_norm", "up", "down"
_LAST = "last_norm", "empty_last", "head", "choose"
_PHASES = _FIRST_STEP + _EACH_LAYER + _LAST
# The rows of `Inputs.control`. The abort flag and the three counters are a word each, and start as zeros.
# If rows draw at random, the temperatures' bits follow, and two rows of seeds a step. The EOS ids come last.
LENGTHS, LIMITS, ABORT_FLAG, BEFORE_HEAD, AFTER_HEAD, EMPTIED, TEMPERATURE, SEEDS = range(8)
IN_A_WARP = mosaic.row_layout(1, 1, 32, 1)  # [1, 32n]. Each warp has it all, so a reduction needs no shared memory.


class Inputs(NamedTuple):
    matrices: dict[str, list[Ref]]  # each layer's floats or codes, and the head's. `kernel._streamed` has the rest.
    stack: Stack
    token_table: Ref  # floats, or an `Int8Matrix` of references
    position_table: Ref  # or None
    int8_head: Int8Matrix | None  # for its scales and its outliers
    token: Ref  # [B]
    page_table: Ref  # [B, pages a row], or None
    rotation: Ref  # [steps, B, 2, dim]: what multiplies a head, and the same head with its halves swapped. Or None.
    control: Ref  # int32 [n, B padded to 32m]. It is one array because each would cost a launch to make.


class Outputs(NamedTuple):
    caches: list[Ref]  # the keys' arrays and then the values', each [layers * pages * kv_heads, page_size, ...]
    control: Ref  # where the limits are lowered, and the barriers count
    last_normed: Ref  # [rows, padded width]: the head's input
    partial: Ref  # [fields, rows, shares of the vocabulary]: each share's `head.PartialChoice`
    logits: Ref  # [rows, padded vocabulary], of the last step
    normaliser: Ref  # [B]
    token: Ref  # [steps, B]
    logprob: Ref  # [steps, B]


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
    is_live: jax.Array  # whether the row takes this step, and so has a new token to put at `end`


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Tasks go to the workers in turn.

    A task needs only tasks of earlier phases, and a worker takes its own in order, so the earliest unfinished task can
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
    cache_bits: int
    keys_per_slot: int
    vocab_size: int
    spare_ids: int
    window: int | None
    epsilon: float
    steps: int  # the most in a launch
    chooses: bool
    draws: bool
    eos_ids: int
    interpret: bool
    # Inside the kernel:
    step: Any = 0
    live: Any = 1  # the rows that have tasks in this step. None after them takes it.
    only: Any = None  # for the interpreter: the one phase that is to run, and its layer

    @property
    def workers(self) -> int:
        return self.blocks * self.tuning.workers_per_block

    @property
    def rows(self) -> int:
        """The batch, padded to whole groups."""
        return pl.cdiv(self.batch, self.tuning.group) * self.tuning.group

    @property
    def groups(self) -> Any:
        """Of the live rows."""
        return 1 if self.rows == self.tuning.group else div(self.live + self.tuning.group - 1, self.tuning.group)

    @property
    def head_shares(self) -> Any:
        """The workers that share the vocabulary, for each group."""
        return jnp.maximum(div(self.workers, self.groups), 1)

    @property
    def sets(self) -> int:
        """Of mailboxes, as `emptying` explains."""
        return min(3, self.layers + 1) if self.batch > 1 else self.layers + 1

    @property
    def reuses_sets(self) -> bool:
        return self.sets <= self.layers

    def has(self, phase: str) -> bool:
        """Every reader normalises a lone row for itself, which saves two exchanges a layer."""
        if phase in ("attention_norm", "mlp_norm"):
            return self.batch > 1
        if phase == "check_emptied":
            return self.reuses_sets and not self.interpret
        return {"empty_last": self.steps > 1, "choose": self.chooses}.get(phase, True)

    def _count(self, phase: str) -> Any:
        """Of its tasks."""
        if phase == "empty_all":
            return self.sets * self.groups * self.tuning.group
        if phase == "check_emptied":
            return self.workers
        if phase == "head":
            return self.head_shares * self.groups
        if tiling := self.tilings.get(phase):
            return tiling.tiles * tiling.cuts * self.groups
        return self.live * {"attend": self.block.heads * self.tuning.splits, "empty_last": 2}.get(phase, 1)

    def goes_on(self, inputs: Inputs) -> jax.Array:
        """Whether there is a step after this one. That is settled once every worker has finished the layers."""
        return self._live_rows(inputs, self.step + 1) > 0 if self.steps > 1 else jnp.bool_(False)

    def _live_rows(self, inputs: Inputs, step: Any) -> jax.Array:
        if self.batch == 1:
            return (inputs.control[LIMITS, 0] > step).astype(jnp.int32)
        limits = plgpu.load(inputs.control.at[pl.ds(LIMITS, 1)], layout=IN_A_WARP, optimized=False)
        rows = plgpu.broadcasted_iota(jnp.int32, limits.shape, 1, layout=IN_A_WARP)
        return jnp.where(limits > step, rows + 1, 0).max(axis=1).max()

    def run_steps(self, inputs: Inputs, one_step: Callable[["Schedule", jax.Array], jax.Array]) -> None:
        """Folds `one_step(its schedule, the slots of the ring used so far)`, until no row has a step left."""
        size, at_first = self.tuning.group, self._live_rows(inputs, 0)

        def live_at(step: Any) -> jax.Array:
            """Only whole groups drop out, since the others would wait for a row whose mailboxes have been emptied."""
            return jnp.minimum(div(self._live_rows(inputs, step) + size - 1, size) * size, at_first)

        def turn(state: tuple[Any, ...]) -> tuple[Any, ...]:
            step, live, slots = state
            slots = one_step(dataclasses.replace(self, step=step, live=live if self.batch > 1 else 1), slots)
            return step + 1, jnp.int32(0) if self.interpret else live_at(step + 1), slots

        start = jnp.int32(self.step), live_at(self.step), jnp.int32(0)
        lax.while_loop(lambda state: state[1] > 0, turn, start)

    def run_layers(self, worker: jax.Array, tasks: Mapping[str, Task], slots: jax.Array) -> jax.Array:
        """A worker's share of those phases of each layer that are in `tasks`."""
        phases = list(filter(self.has, _EACH_LAYER))
        counts = list(map(self._count, phases))

        def one_layer(layer: jax.Array, slots: jax.Array) -> jax.Array:
            for index, name in enumerate(phases):
                if name in tasks:
                    before = self.live + layer * sum(counts) + sum(counts[:index])
                    slots = self.run(name, worker, tasks[name], slots, layer, before)
            return slots

        return lax.fori_loop(0, self.layers, one_layer, slots)

    def run(self, name: str, worker: jax.Array, task: Task, slots: Any, layer: Any = 0, before: Any = 0) -> jax.Array:
        """A worker's share of one phase, whose first task has number `before`."""
        if not self.has(name):
            return slots
        first, end = rem(worker + self.workers - rem(before, self.workers), self.workers), self._count(name)
        if self.only is not None:
            end = jnp.where((self.only[0] == _PHASES.index(name)) & (self.only[1] == layer), end, 0)

        def one_task(index: jax.Array, slots: jax.Array) -> jax.Array:
            with jax.named_scope(name):  # a span in Mosaic's in-kernel profiler
                return task(layer, first + index * self.workers, slots)

        return lax.fori_loop(0, _strides(first, end, self.workers), one_task, jnp.int32(slots))

    def launches(self) -> np.ndarray:
        """For the interpreter, [n, 3]: each phase in turn, as (its place in `_PHASES`, its layer, its step)."""
        each_step = [(name, layer) for layer in range(self.layers) for name in _EACH_LAYER] + [
            (name, 0) for name in _LAST
        ]
        order = [(name, 0, 0) for name in _FIRST_STEP] + [
            (*one, step) for step in range(self.steps) for one in each_step
        ]
        return np.array([(_PHASES.index(name), *rest) for name, *rest in order if self.has(name)], np.int32)

    def tile(self, matrix: str, layer: Any, task: jax.Array) -> Tile:
        """Neighbouring tasks take the same weights for other groups, so that those are read from memory once."""
        tiling, groups = self.tilings[matrix], self.groups
        index, rows = div(task, groups), pl.ds(rem(task, groups) * tiling.group, tiling.group)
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
        is_live = self.step < inputs.control[LIMITS, row]
        end = jnp.where(is_live, inputs.control[LENGTHS, row] + self.step, 0)
        first = jnp.int32(0) if self.window is None else jnp.maximum(end - self.window, 0)
        start = first - rem(first, size)  # A slot must not straddle two pages.
        slots = div(end - start + (size - 1), size)
        before, after = (div(slots * n, splits) for n in (split, split + 1))
        kv_head = div(head, heads // self.block.kv_heads)
        return Keys(row, head, kv_head, split, start + before * size, after - before, first, end, is_live)

    def place(self, inputs: Inputs, layer: Any, keys: Keys, token: Any) -> tuple[jax.Array, jax.Array]:
        """Where one of a row's tokens lies, along the first two axes of `Outputs.caches`."""
        page = keys.row
        if inputs.page_table is not None:
            page, token = inputs.page_table[keys.row, div(token, self.page_size)], rem(token, self.page_size)
        return (layer * self.pages + page) * self.block.kv_heads + keys.kv_head, token


def _strides(first: jax.Array, end: Any, stride: int) -> jax.Array:
    """How many of first, first + stride, ... lie below `end`."""
    return div(end - first + (stride - 1), stride)
