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
from pallas_kernels.decode_step.schedule import Schedule, Task
from pallas_kernels.decode_step.tiles import TILE
from pallas_kernels.decode_step.vote import Vote
from pallas_kernels.embedding.kernel import table_row
from pallas_kernels.linear.kernel import tanh_gelu
from pallas_kernels.mosaic import Ref, along_columns, along_rows, div, filled, rem
from pallas_kernels.packed import Int8Matrix

_ROW = mosaic.row_layout(1, 4, 32, 2).reduce(0)  # [256n]
_EMBEDDING = mosaic.row_layout(1, 1, 32, 2)  # [1, 64m]
_VOTES = mosaic.row_layout(1, 1, 32, 1)  # [1, 32m]
_MOST_RECEIVED = 96 * 2 * mosaic.WARPGROUP  # 16-bit values in 96 registers a thread

type _Product = Callable[[], jax.Array]


@dataclasses.dataclass(frozen=True)
class Phases:
    schedule: Schedule
    inputs: Inputs
    boxes: Mailboxes
    outputs: Outputs
    shared: Shared
    exchange: Exchange
    multiplier: Multiplier
    head_multiplier: Multiplier

    def tasks(self) -> dict[str, Task]:
        norms = {"attention_norm": functools.partial(self.norm, 0), "mlp_norm": functools.partial(self.norm, 1)}
        names = ("embed", "qkv", "attend", "out", "up", "down", "head", "choose")
        return norms | {name: getattr(self, name) for name in names}

    def embed(self, layer: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
        """One row's token and position -> the first layer's input. A bad id or position gives NaN."""
        inputs, schedule = self.inputs, self.schedule
        token = inputs.token[jnp.minimum(row, schedule.batch - 1)]
        x = _token_row(inputs.token_table, token, schedule.vocab_size)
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
        multiply, bias, slots = self._prepare(layer, weights.QKV, tile, slots)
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
        multiply, bias, slots = self._prepare(layer, weights.OUT, tile, slots)
        parts = [self._tile(self.boxes.residuals, layer, INPUT + part, tile) for part in range(weights.EXPANSION)]
        addend = bias + _sum(self.exchange.receive(parts, self.multiplier.layout))
        self._take_attention(layer)
        self._publish(self._tile(self.boxes.residuals, layer, AFTER_ATTENTION, tile), multiply() + addend)
        return slots

    def up(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """norm(x) -> some of the MLP's hidden units."""
        multiply, bias, slots = self._prepare(layer, weights.UP, tile, slots)
        self._take_norm(1, layer)
        self._publish(self._tile(self.boxes.activations, layer, HIDDEN, tile), tanh_gelu(multiply() + bias))
        return slots

    def down(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """A quarter of the hidden units -> their share of some columns of the next layer's input."""
        multiply, bias, slots = self._prepare(layer, weights.DOWN, tile, slots)
        part = div(tile, self.schedule.tiles)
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
        finish = self._finish_logits()

        def turn(index: jax.Array, carry: tuple[Vote, jax.Array]) -> tuple[Vote, jax.Array]:
            left = (first + index * schedule.blocks) * schedule.outputs
            logits = finish(self.head_multiplier.prepare(self.shared.operands, carry[1]), left)
            slots = carry[1] + self.head_multiplier.slots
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

    def _prepare(
        self, layer: Any, square: int, tile: jax.Array, slots: jax.Array
    ) -> tuple[_Product, jax.Array, jax.Array]:
        """(What multiplies a task's rows of a matrix by the input, once that is taken; their bias; the slots used)."""
        multiply, slots = self.multiplier.prepare(self.shared.operands, slots), slots + self.multiplier.slots
        top = self.schedule.matrix_row(layer, square, tile)
        bias = self._per_output(self.inputs.biases, top)
        if self.inputs.scales is None:
            return multiply, bias, slots
        scales = self._per_output(self.inputs.scales, top)
        return lambda: multiply() * scales, bias, slots

    def _finish_logits(self) -> Callable[[_Product, jax.Array], jax.Array]:
        """What makes the logits from `left` on out of the head's product. Call it once the input is taken."""
        head, x_smem, layout = self.inputs.int8_head, self.shared.operands.x_smem, self.multiplier.layout
        if head is None:
            return lambda multiply, left: multiply()
        shape = (self.schedule.rows, self.schedule.outputs)
        apart = [
            (along_rows(mosaic.load(x_smem.at[:, column], layout.reduce(1)), shape, layout), values)
            for column, values in _outliers(head)
        ]

        def finish(multiply: _Product, left: jax.Array) -> jax.Array:
            scales, terms = self._per_output(head.scales, left), [(x, self._per_output(v, left)) for x, v in apart]
            return _sum([multiply() * scales, *(x * values for x, values in terms)])

        return finish

    def _publish(self, box: Ref, product: jax.Array) -> None:
        self.exchange.publish(box, product, self.multiplier.layout)

    def _tile(self, boxes: Ref, layer: Any, first: int, tile: jax.Array) -> Ref:
        """The mailbox [rows, outputs] of a tile, counting on through the boxes from `first`."""
        tiles, outputs = self.schedule.tiles, self.schedule.outputs
        return boxes.at[layer, first + div(tile, tiles), :, pl.ds(rem(tile, tiles) * outputs, outputs)]

    def _per_output(self, vector: Ref, top: jax.Array) -> jax.Array:
        """A task's part of a vector, in every row of its product."""
        schedule, layout = self.schedule, self.multiplier.layout
        part = mosaic.load(vector.at[pl.ds(top, schedule.outputs)], layout.reduce(0))
        return along_columns(part, (schedule.rows, schedule.outputs), layout)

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
            self._put(0, self._normed(which, layer, 0))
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
        self._put(0, _sum(list(map(operator.mul, shares, outputs))) * root * root)

    def _take(self, box: Ref) -> None:
        """Receives a matrix task's input [rows, width] into shared memory."""
        rows, width = box.shape
        if rows == 1:
            self._put(0, *self.exchange.receive([box.at[0]], _ROW, columns=self._padded_width))
            return
        step = max(_MOST_RECEIVED // width // 8, 1) * 8
        for top in range(0, rows, step):
            part = pl.ds(top, min(step, rows - top))
            self._put(part, *self.exchange.receive([box.at[part]], ROWS))

    def _put(self, rows: Any, x: jax.Array) -> None:
        self.multiplier.put(self.shared.operands.x_smem, rows, x)


def _outliers(matrix: Int8Matrix) -> list[tuple[jax.Array, Ref]]:
    """Each column that is kept as floats: (its index, its values)."""
    if matrix.outlier_columns is None or matrix.outliers is None:
        return []
    return [(matrix.outlier_columns[i], matrix.outliers.at[i]) for i in range(matrix.outliers.shape[0])]


def _token_row(table: Ref, token: jax.Array, vocab_size: int) -> jax.Array:
    if not isinstance(table, Int8Matrix):
        return table_row(table, token, vocab_size, _EMBEDDING)
    inside = jnp.clip(token, 0, vocab_size - 1)
    row = table_row(table.codes, token, vocab_size, _EMBEDDING) * table.scales[inside]
    columns = plgpu.broadcasted_iota(jnp.int32, row.shape, 1, layout=_EMBEDDING)
    for column, values in _outliers(table):
        row = jnp.where(columns == column, row + values[inside].astype(jnp.float32), row)
    return row


def _sum(parts: list[jax.Array]) -> jax.Array:
    """In a fixed order, so that a step always gives the same bits."""
    return functools.reduce(operator.add, parts)
