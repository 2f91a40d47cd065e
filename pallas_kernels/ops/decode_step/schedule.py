"""The order of a decode step's tasks, which block takes each, and the arrays that they work on.

docs/decode-kernel.md has the picture.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, div, rem
from pallas_kernels.common.quantized import Int8Matrix
from pallas_kernels.ops.decode_step.weights import TILE, Block

ROW_MULTIPLE = 256  # a warpgroup holds a row as 128 threads x 2 columns

# (layer, the task's index in its phase, slots of the ring used so far) -> slots used after it
type Task = Callable[[Any, jax.Array, jax.Array], jax.Array]


class Inputs(NamedTuple):
    matrices: Ref  # the stack's, shaped for the multiplier, as the head is
    biases: Ref  # [layers * rows]
    norms: Ref  # [2 * layers + 1, 2, padded width]
    attention_scales: Ref  # [layers]
    token_table: Ref  # floats, or an `Int8Matrix` of references
    position_table: Ref | None
    head: Ref
    token: Ref  # [B]
    lengths: Ref  # [B]
    page_table: Ref | None  # [B, pages a row]
    rotation: Ref | None  # [B, 2, 64]: what multiplies a head, and the same head with its halves swapped
    scales: Ref | None  # of int8 matrices, laid out as the biases are
    int8_head: Int8Matrix | None  # for its scales and its outliers


class Outputs(NamedTuple):
    logits: Ref  # [rows, padded vocabulary]
    normaliser: Ref  # [B]
    token: Ref  # [B]
    logprob: Ref  # [B]
    keys: Ref  # [layers * pages * kv_heads, page_size, 64]
    values: Ref


class Keys(NamedTuple):
    """An attention task's share of the cache: `slots` of the ring from key `start`, of which [first, end) are live."""

    row: jax.Array
    kv_head: jax.Array
    start: jax.Array
    slots: jax.Array
    first: jax.Array
    end: jax.Array
    has_room: jax.Array  # for the new token, at `end`


@dataclasses.dataclass(frozen=True)
class Tuning:
    blocks: int  # never more than the multiprocessors: blocks wait for each other, so all must be resident
    outputs: int  # of one matrix task
    splits: int  # of one head's keys. Only a lone row can have several.
    in_flight: int  # slots of a block's ring
    keys_per_slot: int  # with their values, they should fill about as much of a slot as a matrix does
    spin_limit: int = 1 << 21  # polls before a wait times out: a second or more
    profile_dir: str = ""  # where Mosaic's in-kernel profiler writes a trace of each call


def tuning_for(batch: int, heads: int, blocks: int, quantized: bool, page_size: int | None) -> Tuning:
    most = math.gcd(TILE, page_size or TILE)  # A slot must not straddle two pages.
    if batch > 1:
        return Tuning(blocks, outputs=TILE, splits=1, in_flight=3, keys_per_slot=most)
    if quantized:
        return Tuning(blocks, outputs=TILE, splits=2, in_flight=2, keys_per_slot=most)
    # The widest model is bound by memory, and a split's keys take room in a ring that its weights need.
    splits = 2 if heads <= 20 else 1
    return Tuning(blocks, 32, splits, in_flight=2, keys_per_slot=most if page_size else 16 * max(heads // 4, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule(Tuning):
    """Tasks are numbered through the whole step, and task n goes to block n % blocks.

    A task needs only tasks with lower numbers, and a block takes its own in order, so the lowest unfinished task can
    always run: with every block resident, nothing deadlocks.
    """

    block: Block
    layers: int
    batch: int
    pages: int  # With no page table, each row has one.
    page_size: int
    capacity: int  # of a row
    vocab_size: int
    window: int | None
    epsilon: float

    @property
    def width(self) -> int:
        return self.block.width

    @property
    def heads(self) -> int:
        return self.width // TILE

    @property
    def kv_heads(self) -> int:
        return self.block.kv_width // TILE

    @property
    def is_grouped(self) -> bool:
        return self.kv_heads < self.heads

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
            "qkv": self.block.rows["qkv"] // self.outputs,
            "attend": self.rows * self.heads * self.splits,
            "append": self.batch * self.kv_heads if self.is_grouped else 0,
            "out": self.tiles,
            "mlp_norm": norms,
            "up": self.block.cuts * self.tiles,
            "down": self.block.cuts * self.tiles,
        }
        ending = {"last_norm": norms, "head": self.blocks, "argmax": self.batch}
        return {"embed": self.rows}, {k: n for k, n in layer.items() if n}, {k: n for k, n in ending.items() if n}

    @property
    def phase_count(self) -> int:
        before, layer, after = self._phases()
        return len(before) + self.layers * len(layer) + len(after)

    def run(self, tasks: Mapping[str, Task], only: jax.Array | None) -> jax.Array:
        """Runs this block's share of the phases named in `tasks`, or of phase number `only`. Returns the slots used."""
        before, each_layer, after = self._phases()

        def run_phases(phases: dict[str, int], layer: Any, phase: Any, numbered: Any, slots: jax.Array) -> jax.Array:
            for name, count in phases.items():
                if name in tasks:
                    first = rem(mosaic.axis_index("block") + self.blocks - rem(numbered, self.blocks), self.blocks)
                    end = count if only is None else jnp.where(phase == only, count, 0)
                    slots = self._run_tasks(name, tasks[name], layer, first, end, slots)
                phase, numbered = phase + 1, numbered + count
            return slots

        def counts(layer: Any) -> tuple[Any, Any]:
            """The phases and the tasks before a layer."""
            return len(before) + layer * len(each_layer), sum(before.values()) + layer * sum(each_layer.values())

        slots = run_phases(before, 0, 0, 0, jnp.int32(0))
        slots = lax.fori_loop(0, self.layers, lambda i, slots: run_phases(each_layer, i, *counts(i), slots), slots)
        return run_phases(after, self.layers, *counts(self.layers), slots)

    def _run_tasks(self, name: str, task: Task, layer: Any, first: jax.Array, end: Any, slots: jax.Array) -> jax.Array:
        def one_task(index: jax.Array, slots: jax.Array) -> jax.Array:
            with jax.named_scope(name):  # a span in Mosaic's in-kernel profiler
                return task(layer, first + index * self.blocks, slots)

        return lax.fori_loop(0, self.tasks_from(first, end), one_task, slots)

    def tasks_from(self, first: jax.Array, end: Any) -> jax.Array:
        """How many of first, first + blocks, ... lie below `end`."""
        return div(end - first + (self.blocks - 1), self.blocks)

    def matrix_row(self, layer: Any, matrix: str, tile: jax.Array) -> jax.Array:
        """Where a matrix task's rows begin in the stack."""
        tiles, first = sum(self.block.rows.values()) // self.outputs, self.block.first_row(matrix) // self.outputs
        return (layer * tiles + first + tile) * self.outputs

    def attention_task(self, task: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """(row, head, split)."""
        head = div(task, self.splits)
        return div(head, self.heads), rem(head, self.heads), rem(task, self.splits)

    def row_length(self, inputs: Inputs, row: jax.Array) -> jax.Array:
        """The tokens that a row holds, or -1 for a row that only pads the batch."""
        return jnp.where(row < self.batch, inputs.lengths[jnp.minimum(row, self.batch - 1)], -1)

    def has_room(self, length: jax.Array) -> jax.Array:
        return (length >= 0) & (length < self.capacity)

    def keys(self, inputs: Inputs, task: jax.Array) -> Keys:
        """What an attention task reads."""
        row, head, split = self.attention_task(task)
        has_room = self.has_room(length := self.row_length(inputs, row))
        end = jnp.where(has_room, length, 0)
        first = jnp.int32(0) if self.window is None else jnp.maximum(end - self.window, 0)
        multiple = 8 if inputs.page_table is None else self.keys_per_slot  # 8 is where a swizzled TMA can start
        start = div(first, multiple) * multiple
        slots = div(end - start + (self.keys_per_slot - 1), self.keys_per_slot)
        before, after = (div(slots * n, self.splits) for n in (split, split + 1))
        kv_head = div(head, self.heads // self.kv_heads)
        return Keys(row, kv_head, start + before * self.keys_per_slot, after - before, first, end, has_room)

    def place(self, inputs: Inputs, layer: Any, row: Any, kv_head: Any, token: Any) -> tuple[jax.Array, jax.Array]:
        """Where one of a row's tokens lies, along the first two axes of the keys and the values."""
        page = row
        if inputs.page_table is not None:
            page, token = inputs.page_table[row, div(token, self.page_size)], rem(token, self.page_size)
        return (layer * self.pages + page) * self.kv_heads + kv_head, token
