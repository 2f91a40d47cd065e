"""The consumer warpgroup: each phase of a decode step, as one task's worth of work.

A task loads what it can before it waits, receives its input from earlier tasks, and publishes its output.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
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
    WEIGHT,
    Inputs,
    Mailboxes,
    Outputs,
    Shared,
    keys_of,
    row_length,
)
from pallas_kernels.decode_step.multiply import ROWS, Multiplier
from pallas_kernels.decode_step.schedule import TILE, Schedule, Task
from pallas_kernels.decode_step.vote import Vote
from pallas_kernels.embedding.kernel import table_row
from pallas_kernels.linear.kernel import tanh_gelu
from pallas_kernels.mosaic import Ref, along_columns, div, filled, rem

_ROW = mosaic.row_layout(1, 4, 32, 2).reduce(0)  # [256n]
_EMBEDDING = mosaic.row_layout(1, 1, 32, 2)  # [1, 64m]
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
    multiplier: Multiplier

    def tasks(self) -> dict[str, Task]:
        norms = {"attention_norm": functools.partial(self.norm, 0), "mlp_norm": functools.partial(self.norm, 1)}
        names = ("embed", "qkv", "attend", "out", "up", "down", "head", "choose")
        return norms | {name: getattr(self, name) for name in names}

    def embed(self, layer: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
        """One row's token and position -> the first layer's input. A bad id or position gives NaN."""
        inputs, schedule = self.inputs, self.schedule
        token = inputs.token[jnp.minimum(row, schedule.batch - 1)]
        x = table_row(inputs.token_table, token, schedule.vocab_size, _EMBEDDING)
        x += table_row(
            inputs.position_table, row_length(schedule, inputs, row), inputs.position_table.shape[0], _EMBEDDING
        )
        for part in range(weights.EXPANSION):
            box = self.boxes.residuals.at[layer, INPUT + part, pl.ds(row, 1)]
            self.exchange.publish(box, x if part == 0 else filled(x.shape, 0, _EMBEDDING), _EMBEDDING)
        return slots

    def norm(self, which: int, layer: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
        """One row of the residual stream -> its norm, for batches of several rows."""
        self.exchange.publish(
            self.boxes.activations.at[layer, NORMED + which, row], self._normed(which, layer, row), _ROW
        )
        return slots

    def qkv(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """norm(x) -> some of the queries, keys or values."""
        multiply, slots = self._prepare(slots)
        bias = self._bias(layer, weights.QKV, tile)
        self._take_norm(0, layer)
        self._publish(self._tile(self.boxes.activations, layer, QUERY, tile), multiply() + bias)
        return slots

    def attend(self, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
        """One head of one row attends to a split of its cache. The last split also takes and appends the new token."""
        schedule, ring, size = self.schedule, self.shared.operands.ring, self.schedule.keys_per_slot
        row, head, split = schedule.attention_task(task)
        keys, columns = keys_of(schedule, self.inputs, self.outputs, layer, task), pl.ds(head * TILE, TILE)
        scale = self.inputs.attention_scales[layer] * mosaic.LOG2_E
        new = self.exchange.receive([self.boxes.activations.at[layer, QUERY + i, row, columns] for i in range(3)], HEAD)
        q, k, v = (vector.astype(jnp.float32) for vector in new)
        q, is_last = q * scale, split == schedule.splits - 1

        def step(index: jax.Array, partial: Partial) -> Partial:
            slot, top = ring.wait(slots + index), keys.start + index * size
            live = keys.end - top, None if schedule.window is None else keys.first - top
            partial = partial.add(q, slot.at[:size], slot.at[size : 2 * size], *live)
            plgpu.commit_smem()  # the reads must be over before TMA overwrites the slot
            ring.release(slots + index)
            return partial

        with jax.named_scope("keys"):
            partial = lax.fori_loop(0, keys.slots, step, Partial.of_new_token(q, k, v, is_last))
        mixed, weight = partial.merge(self.shared.meeting)
        mixed += jnp.where(keys.has_room, 0.0, jnp.nan)
        self.exchange.publish(self.boxes.activations.at[layer, MIXED + split, row, columns], mixed, MERGED)
        if schedule.splits > 1:
            box = self.boxes.residuals.at[layer, WEIGHT + split, row, columns]
            self.exchange.publish(box, filled((TILE,), 0, MERGED) + weight, MERGED)

        @pl.when(keys.has_room & is_last)
        def _() -> None:
            self.outputs.keys[keys.head, keys.end], self.outputs.values[keys.head, keys.end] = new[1:]

        return slots + keys.slots

    def out(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """Attention's output -> some columns of x + projection."""
        multiply, slots = self._prepare(slots)
        bias = self._bias(layer, weights.OUT, tile)
        parts = [self._tile(self.boxes.residuals, layer, INPUT + part, tile) for part in range(weights.EXPANSION)]
        addend = bias + _sum(self.exchange.receive(parts, self.multiplier.layout))
        self._take_attention(layer)
        self._publish(self._tile(self.boxes.residuals, layer, AFTER_ATTENTION, tile), multiply() + addend)
        return slots

    def up(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """norm(x) -> some of the MLP's hidden units."""
        multiply, slots = self._prepare(slots)
        bias = self._bias(layer, weights.UP, tile)
        self._take_norm(1, layer)
        self._publish(self._tile(self.boxes.activations, layer, HIDDEN, tile), tanh_gelu(multiply() + bias))
        return slots

    def down(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """A quarter of the hidden units -> their share of some columns of the next layer's input."""
        multiply, slots = self._prepare(slots)
        part, bias = div(tile, self.schedule.tiles), self._bias(layer, weights.DOWN, tile)
        box = self._tile(self.boxes.residuals, layer, AFTER_ATTENTION, rem(tile, self.schedule.tiles))
        layout = self.multiplier.layout
        addend = lax.cond(part == 0, lambda: bias + self.exchange.receive([box], layout)[0], lambda: bias)
        self._take(self.boxes.activations.at[layer, HIDDEN + part])
        self._publish(self._tile(self.boxes.residuals, layer + 1, INPUT, tile), multiply() + addend)
        return slots

    def head(self, layer: Any, first: jax.Array, slots: jax.Array) -> jax.Array:
        """norm(x) -> this block's tiles of the logits, and its vote: the best of them and their sum of exp."""
        schedule, layout = self.schedule, self.multiplier.layout
        shape = (schedule.rows, schedule.outputs)
        self._take_norm(0, layer)

        def turn(index: jax.Array, carry: tuple[Vote, jax.Array]) -> tuple[Vote, jax.Array]:
            left = (first + index * schedule.blocks) * schedule.outputs
            multiply, slots = self._prepare(carry[1])
            logits = multiply()
            self.outputs.logits[:, pl.ds(left, schedule.outputs)] = logits
            ids = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout) + left
            return carry[0].add(jnp.where(ids < schedule.vocab_size, logits, -jnp.inf), ids), slots

        turns = schedule.turns(first, schedule.vocab_tiles)
        vote, slots = lax.fori_loop(0, turns, turn, (Vote.empty(shape, layout), slots))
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
    def _padded_width(self) -> int:
        return self.inputs.norms.shape[-1]

    def _prepare(self, slots: jax.Array) -> tuple[Callable[[], jax.Array], jax.Array]:
        """(What multiplies the ring's next rows of a matrix by the input, once that is taken; the slots then used)."""
        return self.multiplier.prepare(self.shared.operands, slots), slots + self.multiplier.slots

    def _publish(self, box: Ref, product: jax.Array) -> None:
        self.exchange.publish(box, product, self.multiplier.layout)

    def _tile(self, boxes: Ref, layer: Any, first: int, tile: jax.Array) -> Ref:
        """The mailbox [rows, outputs] of a tile, counting on through the boxes from `first`."""
        tiles, outputs = self.schedule.tiles, self.schedule.outputs
        return boxes.at[layer, first + div(tile, tiles), :, pl.ds(rem(tile, tiles) * outputs, outputs)]

    def _bias(self, layer: Any, square: int, tile: jax.Array) -> jax.Array:
        schedule, layout = self.schedule, self.multiplier.layout
        bias = self.inputs.biases.at[pl.ds(schedule.matrix_row(layer, square, tile), schedule.outputs)]
        return along_columns(mosaic.load(bias, layout.reduce(0)), (schedule.rows, schedule.outputs), layout)

    def _receive_rows(self, boxes: list[Ref]) -> list[jax.Array]:
        """Mailboxes [width] -> float32 [padded width] each."""
        return [x.astype(jnp.float32) for x in self.exchange.receive(boxes, _ROW, columns=self._padded_width)]

    def _normed(self, which: int, layer: Any, row: Any) -> jax.Array:
        """Receives a row of the stream as it is before attention (0) or the MLP (1) -> its norm [padded width]."""
        width, columns = self.schedule.width, self._padded_width
        gain, shift = (mosaic.load(self.inputs.norms.at[2 * layer + which, i], _ROW) for i in range(2))
        parts = [AFTER_ATTENTION] if which else range(INPUT, INPUT + weights.EXPANSION)
        x = _sum(self._receive_rows([self.boxes.residuals.at[layer, i, row] for i in parts]))

        def real(values: jax.Array) -> jax.Array:
            if columns == width:
                return values
            return jnp.where(plgpu.broadcasted_iota(jnp.int32, (columns,), 0, layout=_ROW) < width, values, 0.0)

        centred = real(x - real(x).sum() * (1 / width))
        return centred * lax.rsqrt((centred * centred).sum() * (1 / width) + self.schedule.epsilon) * gain + shift

    def _take_norm(self, which: int, layer: Any) -> None:
        if self.schedule.rows == 1:
            mosaic.store(self.shared.operands.x_smem, self._normed(which, layer, 0))
        else:
            self._take(self.boxes.activations.at[layer, NORMED + which])

    def _take_attention(self, layer: Any) -> None:
        """Joins the splits' outputs, each under its share of the softmax's total."""
        splits = range(self.schedule.splits)
        if len(splits) == 1:
            self._take(self.boxes.activations.at[layer, MIXED])
            return
        boxes = [self.boxes.residuals.at[layer, WEIGHT + split, 0] for split in splits]
        boxes += [self.boxes.activations.at[layer, MIXED + split, 0] for split in splits]
        received = self._receive_rows(boxes)
        logs, outputs = received[: len(splits)], received[len(splits) :]
        top = functools.reduce(jnp.maximum, logs)
        shares = [jnp.exp2(log - top) for log in logs]
        root = lax.rsqrt(_sum(shares))  # one instruction and a multiply, where a division takes about ten
        mosaic.store(self.shared.operands.x_smem, _sum(list(map(operator.mul, shares, outputs))) * root * root)

    def _take(self, box: Ref) -> None:
        """Receives a matrix task's input [rows, width] into shared memory."""
        (rows, width), x_smem = box.shape, self.shared.operands.x_smem
        if rows == 1:
            mosaic.store(x_smem, *self._receive_rows([box.at[0]]))
            return
        step = max(_MOST_RECEIVED // width // 8, 1) * 8
        for top in range(0, rows, step):
            part = pl.ds(top, min(step, rows - top))
            [x_smem[part]] = self.exchange.receive([box.at[part]], ROWS)


def _sum(parts: list[jax.Array]) -> jax.Array:
    """In a fixed order, so that a step always gives the same bits."""
    return functools.reduce(operator.add, parts)
