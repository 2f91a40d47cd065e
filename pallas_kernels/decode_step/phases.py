"""The consumer warpgroup: each phase of a decode step, as one task's worth of work.

A task loads what it can before it waits, receives its input from earlier tasks, and publishes its output.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.decode_attention.softmax import HEAD, MERGED, Partial
from pallas_kernels.decode_step import weights
from pallas_kernels.decode_step.exchange import Exchange
from pallas_kernels.decode_step.memory import (
    AFTER_ATTENTION,
    HIDDEN,
    INPUT,
    MIXED,
    NORMED,
    QUERY,
    ROW_MULTIPLE,
    Inputs,
    Mailboxes,
    Outputs,
    Shared,
    padded_width,
    row_length,
)
from pallas_kernels.decode_step.schedule import TILE, Schedule, Task, key_tiles
from pallas_kernels.decode_step.vote import Vote
from pallas_kernels.embedding.kernel import table_row
from pallas_kernels.linear.kernel import tanh_gelu
from pallas_kernels.mosaic import Ref, along_columns, div, filled, rem

# [8, 256n]: eight copies of a row, which each thread makes of its own columns.
_REPEATED = plgpu.Layout.TILED(plgpu.Tiling(((8, ROW_MULTIPLE), (8, TILE), (2,))), (-4,), (-2,), -1)
_ROW = _REPEATED.reduce(0)
_ROWS = mosaic.row_layout(8, 1, 16, 4)  # [8n, 64m]
_LONE_ROW = mosaic.row_layout(1, 1, 32, 2)  # [1, 64m]
_VOTES = mosaic.row_layout(1, 1, 32, 1)  # [1, 32m]
_MOST_RECEIVED = 96 * 2 * mosaic.WARPGROUP  # 16-bit values in 96 registers a thread


@dataclasses.dataclass(frozen=True)
class Phases:
    schedule: Schedule
    inputs: Inputs
    boxes: Mailboxes
    outputs: Outputs
    shared: Shared
    exchange: Exchange
    eager: bool
    fence: bool

    def tasks(self) -> dict[str, Task]:
        norms = {"attention_norm": functools.partial(self.norm, 0), "mlp_norm": functools.partial(self.norm, 1)}
        names = ("embed", "qkv", "attend", "out", "up", "down", "head", "choose")
        return norms | {name: getattr(self, name) for name in names}

    def embed(self, layer: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
        """One row's token and position -> the first layer's input. A bad id or position gives NaN."""
        inputs, schedule = self.inputs, self.schedule
        token = inputs.token[jnp.minimum(row, schedule.batch - 1)]
        x = table_row(inputs.token_table, token, schedule.vocab_size, _LONE_ROW)
        x += table_row(
            inputs.position_table, row_length(schedule, inputs, row), inputs.position_table.shape[0], _LONE_ROW
        )
        for part in range(weights.EXPANSION):
            box = self.boxes.residuals.at[layer, INPUT + part, pl.ds(row, 1)]
            self.exchange.publish(box, x if part == 0 else filled(x.shape, 0, _LONE_ROW), _LONE_ROW)
        return slots

    def norm(self, which: int, layer: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
        """One row of the residual stream -> its norm, for batches of several rows."""
        self.exchange.publish(
            self.boxes.activations.at[layer, NORMED + which, row], self._normed(which, layer, row), _ROW
        )
        return slots

    def qkv(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """norm(x) -> one head's queries, keys or values."""
        self._early(slots)
        bias = self._bias(layer, weights.QKV, tile)
        self._take_norm(0, layer)
        product, slots = self._multiply(slots, self.eager)
        self.exchange.publish(self._tile(self.boxes.activations, layer, QUERY, tile), product + bias, self._layout)
        self._late(slots)
        return slots

    def attend(self, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
        """One row's one head: attends to the cache and to the new token, and appends that token."""
        schedule, ring, caches = self.schedule, self.shared.ring, (self.outputs.keys, self.outputs.values)
        row, columns = div(task, schedule.heads), pl.ds(rem(task, schedule.heads) * TILE, TILE)
        has_room, first, end = schedule.live_keys(row_length(schedule, self.inputs, row), caches[0].shape[1])
        start, count = key_tiles(first, end)
        scale = self.inputs.attention_scales[layer] * mosaic.LOG2_E
        with jax.named_scope("wait"):
            new = self.exchange.receive(
                [self.boxes.activations.at[layer, QUERY + i, row, columns] for i in range(3)], HEAD
            )
        q, k, v = (vector.astype(jnp.float32) for vector in new)
        q *= scale

        def step(index: jax.Array, partial: Partial) -> Partial:
            slot, top = ring.wait(slots + index), start + index * TILE
            partial = partial.add(
                q, slot.at[0], slot.at[1], end - top, None if schedule.window is None else first - top
            )
            if self.fence:
                plgpu.commit_smem()  # the reads must be over before TMA overwrites the slot
            ring.release(slots + index)
            return partial

        with jax.named_scope("keys"):
            partial = lax.fori_loop(0, count, step, Partial.of_new_token(q, k, v, jnp.array(True)))
        mixed = partial.merge(self.shared.meeting)[0] + jnp.where(has_room, 0.0, jnp.nan)
        self.exchange.publish(self.boxes.activations.at[layer, MIXED, row, columns], mixed, MERGED)

        @pl.when(has_room)
        def _() -> None:
            for cache, vector in zip(caches, new[1:], strict=True):
                cache[layer * schedule.batch * schedule.heads + task, end] = vector

        return slots + count

    def out(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """Attention's output -> 64 columns of x + projection."""
        self._early(slots)
        bias = self._bias(layer, weights.OUT, tile)
        parts = [self._tile(self.boxes.residuals, layer, INPUT + part, tile) for part in range(weights.EXPANSION)]
        addend = bias + _sum(self.exchange.receive(parts, self._layout))
        self._take(self.boxes.activations.at[layer, MIXED])
        product, slots = self._multiply(slots, self.eager)
        box = self._tile(self.boxes.residuals, layer, AFTER_ATTENTION, tile)
        self.exchange.publish(box, product + addend, self._layout)
        self._late(slots)
        return slots

    def up(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """norm(x) -> 64 of the MLP's hidden units."""
        self._early(slots)
        bias = self._bias(layer, weights.UP, tile)
        self._take_norm(1, layer)
        product, slots = self._multiply(slots, self.eager)
        box = self._tile(self.boxes.activations, layer, HIDDEN, tile)
        self.exchange.publish(box, tanh_gelu(product + bias), self._layout)
        self._late(slots)
        return slots

    def down(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """A quarter of the hidden units -> their share of 64 columns of the next layer's input."""
        part, heads = div(tile, self.schedule.heads), self.schedule.heads
        self._early(slots)
        bias = self._bias(layer, weights.DOWN, tile)
        box = self._tile(self.boxes.residuals, layer, AFTER_ATTENTION, rem(tile, heads))
        addend = lax.cond(part == 0, lambda: bias + self.exchange.receive([box], self._layout)[0], lambda: bias)
        self._take(self.boxes.activations.at[layer, HIDDEN + part])
        product, slots = self._multiply(slots, self.eager)
        self.exchange.publish(self._tile(self.boxes.residuals, layer + 1, INPUT, tile), product + addend, self._layout)
        self._late(slots)
        return slots

    def head(self, layer: Any, first: jax.Array, slots: jax.Array) -> jax.Array:
        """norm(x) -> this block's tiles of the logits, and its vote: the best of them and their sum of exp."""
        schedule, layout, shape = self.schedule, self._layout, (self.schedule.rows, TILE)
        self._take_norm(0, layer)

        def turn(index: jax.Array, carry: tuple[Vote, jax.Array]) -> tuple[Vote, jax.Array]:
            left = (first + index * schedule.blocks) * TILE
            logits, slots = self._multiply(carry[1])
            self.outputs.logits[:, pl.ds(left, TILE)] = logits
            ids = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout) + left
            return carry[0].add(jnp.where(ids < schedule.vocab_size, logits, -jnp.inf), ids), slots

        vote, slots = lax.fori_loop(
            0, schedule.turns(first, schedule.vocab_tiles), turn, (Vote.empty(shape, layout), slots)
        )
        for index, field in enumerate(vote.merge(layout)):
            self.exchange.publish(self.boxes.votes.at[index, :, first], field, layout.reduce(1))
        return slots

    def choose(self, layer: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
        """Every block's vote -> one row's greedy token and its log-probability."""
        columns = pl.cdiv(self.schedule.blocks, 32) * 32
        boxes = [self.boxes.votes.at[index, pl.ds(row, 1)] for index in range(3)]
        top, token, total = self.exchange.receive(boxes, _VOTES, columns=columns)
        real = plgpu.broadcasted_iota(jnp.int32, top.shape, 1, layout=_VOTES) < self.schedule.blocks
        top, token, total = Vote(jnp.where(real, top, -jnp.inf), token, jnp.where(real, total, 0.0)).merge(_VOTES)
        self.outputs.token[row] = token.max().astype(jnp.int32)
        logprob = -jnp.log(total.max())
        self.outputs.logprob[row], self.outputs.normaliser[row] = logprob, top.max() - logprob
        return slots

    @property
    def _layout(self) -> Any:
        """Of a matrix task's output [rows, 64]."""
        return _LONE_ROW if self.schedule.rows == 1 else _ROWS

    def _tile(self, boxes: Ref, layer: Any, first: int, tile: jax.Array) -> Ref:
        """The mailbox [rows, 64] of a tile, counting on through the boxes from `first`."""
        heads = self.schedule.heads
        return boxes.at[layer, first + div(tile, heads), :, pl.ds(rem(tile, heads) * TILE, TILE)]

    def _bias(self, layer: Any, square: int, tile: jax.Array) -> jax.Array:
        bias = self.inputs.biases.at[pl.ds(self.schedule.matrix_row(layer, square, tile), TILE)]
        shape = (self.schedule.rows, TILE)
        return along_columns(mosaic.load(bias, self._layout.reduce(0)), shape, self._layout)

    def _normed(self, which: int, layer: Any, row: Any) -> jax.Array:
        """Receives a row of the stream as it is before attention (0) or the MLP (1) -> its norm [padded width]."""
        width, columns = self.schedule.width, padded_width(self.schedule)
        gain, shift = (mosaic.load(self.inputs.norms.at[2 * layer + which, i], _ROW) for i in range(2))
        parts = [AFTER_ATTENTION] if which else range(INPUT, INPUT + weights.EXPANSION)
        with jax.named_scope("wait"):
            x = _sum(
                self.exchange.receive([self.boxes.residuals.at[layer, i, row] for i in parts], _ROW, columns=columns)
            )

        def real(values: jax.Array) -> jax.Array:
            if columns == width:
                return values
            return jnp.where(plgpu.broadcasted_iota(jnp.int32, (columns,), 0, layout=_ROW) < width, values, 0.0)

        centred = real(x - real(x).sum() * (1 / width))
        return centred * lax.rsqrt((centred * centred).sum() * (1 / width) + self.schedule.epsilon) * gain + shift

    def _take_norm(self, which: int, layer: Any) -> None:
        if self.schedule.rows == 1:
            self._stage_row(self._normed(which, layer, 0))
        else:
            self._take(self.boxes.activations.at[layer, NORMED + which])

    def _take(self, box: Ref) -> None:
        """Receives a matrix task's input [rows, width] into shared memory."""
        rows, width = box.shape
        if rows == 1:
            with jax.named_scope("wait"):
                [x] = self.exchange.receive([box.at[0]], _ROW, columns=padded_width(self.schedule))
            self._stage_row(x)
            return
        step = max(_MOST_RECEIVED // width // 8, 1) * 8
        for top in range(0, rows, step):
            part = pl.ds(top, min(step, rows - top))
            with jax.named_scope("wait"):
                [x] = self.exchange.receive([box.at[part]], _ROWS)
            self.shared.x_smem[part] = x
        plgpu.commit_smem()

    def _stage_row(self, x: jax.Array) -> None:
        """Folds a lone row [256n] into the 8 that wgmma needs: row i holds its i-th piece of 256."""
        x_smem = self.shared.x_smem
        rows = plgpu.broadcasted_iota(jnp.int32, x_smem.shape, 0, layout=_REPEATED)
        folded = filled(x_smem.shape, 0, _REPEATED)
        for i in range(len(x) // ROW_MULTIPLE):
            piece = x[i * ROW_MULTIPLE : (i + 1) * ROW_MULTIPLE].astype(jnp.float32)
            folded = jnp.where(rows == i, along_columns(piece, x_smem.shape, _REPEATED), folded)
        x_smem[...] = folded.astype(x_smem.dtype)
        plgpu.commit_smem()

    def _early(self, slots):
        if self.eager:
            for i in range(pl.cdiv(self.schedule.heads, 2)):
                self.shared.ring.wait(slots + i)

    def _late(self, slots):
        if self.eager:
            n = pl.cdiv(self.schedule.heads, 2)
            for i in range(n):
                self.shared.ring.release(slots - n + i)

    def _multiply(self, slots: jax.Array, eager: bool = False) -> tuple[jax.Array, jax.Array]:
        """The ring's next 64 matrix rows times the staged input -> (float32 [rows, 64], slots used).

        The weights are wgmma's left operand, whose 64 rows are fixed, and the batch its right, which may be 8 wide.
        """
        ring, x_smem, y_smem, _ = self.shared
        tiles, tiles_per_piece = self.schedule.heads, x_smem.shape[1] // TILE
        count = pl.cdiv(tiles, 2)

        def accumulate(*accs: Ref) -> list[jax.Array]:
            for index in range(count):
                slot = ring.smem.at[ring._slot(slots + index)] if eager else ring.wait(slots + index)
                halves = min(2, tiles - 2 * index)
                for half in range(halves):
                    piece, tile = divmod(2 * index + half, tiles_per_piece)
                    plgpu.wgmma(accs[piece], slot.at[half], x_smem.at[:, pl.ds(tile * TILE, TILE)].transpose((1, 0)))
                if index and not eager:
                    plgpu.wgmma_wait(halves)  # this slot's products stay in flight, and the one before is free
                    ring.release(slots + index - 1)
            return [acc[...] for acc in accs]

        accs = [plgpu.ACC((TILE, x_smem.shape[0]), jnp.float32)] * pl.cdiv(tiles, tiles_per_piece)
        with jax.named_scope("multiply"):
            products = pl.run_scoped(accumulate, *accs)
        if not eager:
            ring.release(slots + count - 1)
        if self.schedule.rows == 1:  # piece i of the matrix met piece i of the row in column i
            columns = plgpu.broadcasted_iota(jnp.int32, products[0].shape, 1, layout=mosaic.TILE)
            mosaic.store(
                y_smem.at[0], _sum([jnp.where(columns == i, p, 0.0) for i, p in enumerate(products)]).sum(axis=1)
            )
        else:
            mosaic.store(y_smem.transpose((1, 0)), plgpu.layout_cast(products[0], plgpu.Layout.WGMMA_TRANSPOSED))
        return mosaic.load(y_smem, self._layout), slots + count


def _sum(parts: list[jax.Array]) -> jax.Array:
    """In a fixed order, so that a step always gives the same bits."""
    return functools.reduce(operator.add, parts)
