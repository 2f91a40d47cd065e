"""The consumer warpgroup: each phase of a decode step, as one task's worth of work.

A task loads what it can before it waits, receives its input from earlier tasks, and publishes its output.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.activations import MOSAIC_ACTIVATIONS
from pallas_kernels.common.mosaic import NO_SCORE, Ref, along_columns, along_rows, div, filled, rem
from pallas_kernels.common.quantized import Int8Matrix
from pallas_kernels.ops.decode_attention.cores import HEAD, MERGED, OnlineSoftmax, ReductionScratch
from pallas_kernels.ops.decode_step import exchange
from pallas_kernels.ops.decode_step.exchange import AFTER_ATTENTION, ATTENDED, INPUT, NORMED, QUERY
from pallas_kernels.ops.decode_step.multiply import ROWS, Multiplier, Operands
from pallas_kernels.ops.decode_step.schedule import Inputs, Outputs, Schedule
from pallas_kernels.ops.decode_step.weights import TILE
from pallas_kernels.ops.embedding.kernel import table_row

_ROW = mosaic.row_layout(1, 4, 32, 2).reduce(0)  # [256n]
_EMBEDDING = mosaic.row_layout(1, 1, 32, 2)  # [1, 64m]
_PER_BLOCK = mosaic.row_layout(1, 1, 32, 1)  # [1, 32m]
_MOST_RECEIVED = 96 * 2 * mosaic.WARPGROUP  # 16-bit values in 96 registers a thread

type _Product = Callable[[], jax.Array]


class PartialArgmax(NamedTuple):
    """The greedy choice and the normaliser over a part of the vocabulary. float32 holds any id exactly."""

    row_max: jax.Array  # the largest logit
    token: jax.Array  # the lowest id that has it
    row_sum: jax.Array  # the sum of exp(logit - row_max)

    @classmethod
    def empty(cls, shape: tuple[int, int], layout: Any) -> "PartialArgmax":
        return cls(filled(shape, NO_SCORE, layout), filled(shape, 0, layout), filled(shape, 0, layout))

    def add(self, logits: jax.Array, ids: jax.Array) -> "PartialArgmax":
        """Takes in one more logit an element, with a higher id than any before."""
        row_max = jnp.maximum(self.row_max, logits)
        token = jnp.where(logits > self.row_max, ids.astype(jnp.float32), self.token)
        return PartialArgmax(row_max, token, self.row_sum * jnp.exp(self.row_max - row_max) + jnp.exp(logits - row_max))

    def merge(self, layout: Any) -> "PartialArgmax":
        """[rows, n] -> [rows]. A row with a NaN keeps it in `row_max` and `row_sum`, and gets some id that it saw."""
        row_max = self.row_max.max(axis=1)
        gap = self.row_max - along_rows(row_max, self.row_max.shape, layout)
        token = jnp.where(gap < 0, jnp.inf, self.token).min(axis=1)
        return PartialArgmax(row_max, token, (self.row_sum * jnp.exp(gap)).sum(axis=1))


@dataclasses.dataclass(frozen=True)
class Consumer:
    schedule: Schedule
    inputs: Inputs
    boxes: exchange.Mailboxes
    outputs: Outputs
    operands: Operands
    head_operands: Operands  # the same, in the head's dtype
    reduction: ReductionScratch
    twice: Ref | None  # [128] of shared memory, through which a head's halves are swapped
    mail: exchange.Exchange
    multiplier: Multiplier
    head_multiplier: Multiplier

    def run(self, only: jax.Array | None) -> None:
        norms = {"attention_norm": functools.partial(self.norm, 0), "mlp_norm": functools.partial(self.norm, 1)}
        norms["last_norm"] = functools.partial(self.norm, 0, is_last=True)
        names = ("embed", "qkv", "attend", "append", "out", "up", "down", "argmax")
        head = dataclasses.replace(self, operands=self.head_operands).head
        self.schedule.run(norms | {name: getattr(self, name) for name in names} | {"head": head}, only)

    def embed(self, layer: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
        """One row's token and position -> the first layer's input. A bad id or position gives NaN."""
        inputs, schedule = self.inputs, self.schedule
        token = inputs.token[jnp.minimum(row, schedule.batch - 1)]
        x, positions = _token_row(inputs.token_table, token, schedule.vocab_size), inputs.position_table
        if positions is not None:
            x += table_row(positions, schedule.row_length(inputs, row), positions.shape[0], _EMBEDDING)
        for part in range(schedule.block.cuts):
            box = self.boxes.residuals.at[layer, INPUT + part, pl.ds(row, 1)]
            self.mail.publish(box, x if part == 0 else filled(x.shape, 0, _EMBEDDING), _EMBEDDING)
        return slots

    def norm(self, which: int, layer: Any, row: jax.Array, slots: jax.Array, is_last: bool = False) -> jax.Array:
        """One row of the residual stream -> its norm, for batches of several rows."""
        box, x = self.boxes.activations.at[layer, NORMED + which, row], self._normed(which, layer, row)
        if is_last and (dtype := self.inputs.head.dtype) != box.dtype:  # The mailbox then only carries the bits.
            x = lax.bitcast_convert_type(x.astype(dtype), box.dtype)
        self.mail.publish(box, x, _ROW)
        return slots

    def qkv(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """norm(x) -> some of the queries, keys or values."""
        multiply, bias, slots = self._prepare(layer, "qkv", tile, slots)
        self._receive_norm(0, layer)
        self._publish(self._tile(self.boxes.activations, layer, QUERY, tile), multiply() + bias)
        return slots

    def attend(self, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
        """One head of one row attends to a split of its cache. The last split also takes the new token."""
        schedule, ring, size = self.schedule, self.operands.ring, self.schedule.keys_per_slot
        row, head, split = schedule.attention_task(task)
        keys, columns = schedule.keys(self.inputs, task), pl.ds(head * TILE, TILE)
        scale = self.inputs.attention_scales[layer] * mosaic.LOG2_E
        new = self._receive_token(layer, row, keys.kv_head, head)
        q, k, v = (vector.astype(jnp.float32) for vector in new)
        q, is_last = q * scale, split == schedule.splits - 1

        def step(index: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            slot, top = ring.wait(slots + index), keys.start + index * size
            live = keys.end - top, None if schedule.window is None else keys.first - top
            softmax = softmax.add(q, slot.at[:size], slot.at[size : 2 * size], *live)
            plgpu.commit_smem()  # the reads must be over before TMA overwrites the slot
            ring.release(slots + index)
            return softmax

        with jax.named_scope("keys"):
            softmax = lax.fori_loop(0, keys.slots, step, OnlineSoftmax.of_new_token(q, k, v, is_last))
        out, lse = softmax.merge(self.reduction)
        out += jnp.where(keys.has_room, 0.0, jnp.nan)
        self.mail.publish(self.boxes.activations.at[layer, ATTENDED + split, row, columns], out, MERGED)
        if self.boxes.lse is not None:
            self.mail.publish(self.boxes.lse.at[layer, split, row, columns], filled((TILE,), 0, MERGED) + lse, MERGED)
        if not schedule.is_grouped:
            pl.when(keys.has_room & is_last)(lambda: self._store(layer, row, head, keys.end, *new[1:]))
        return slots + keys.slots

    def append(self, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
        """One key head of one row stores the new token. Where a head has one query, `attend` does that."""
        row, kv_head = div(task, self.schedule.kv_heads), rem(task, self.schedule.kv_heads)
        length, new = self.inputs.lengths[row], self._receive_token(layer, row, kv_head)
        pl.when(self.schedule.has_room(length))(lambda: self._store(layer, row, kv_head, length, *new))
        return slots

    def out(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """Attention's output -> some columns of x + projection."""
        multiply, bias, slots = self._prepare(layer, "out", tile, slots)
        parts = [
            self._tile(self.boxes.residuals, layer, INPUT + part, tile) for part in range(self.schedule.block.cuts)
        ]
        addend = bias + _sum(self.mail.receive(parts, self.multiplier.layout))
        self._receive_attention(layer)
        self._publish(self._tile(self.boxes.residuals, layer, AFTER_ATTENTION, tile), multiply() + addend)
        return slots

    def up(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """norm(x) -> some of the MLP's hidden units."""
        block = self.schedule.block
        multiply, bias, slots = self._prepare(layer, "gate" if block.gated else "up", tile, slots)
        self._receive_norm(1, layer)
        hidden = MOSAIC_ACTIVATIONS[block.activation](multiply() + bias)
        if block.gated:
            multiply, bias, slots = self._prepare(layer, "up", tile, slots)
            hidden *= multiply() + bias
        self._publish(self._tile(self.boxes.hidden, layer, 0, tile), hidden)
        return slots

    def down(self, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        """A cut of the hidden units -> their share of some columns of the next layer's input."""
        multiply, bias, slots = self._prepare(layer, "down", tile, slots)
        part = div(tile, self.schedule.tiles)
        box = self._tile(self.boxes.residuals, layer, AFTER_ATTENTION, rem(tile, self.schedule.tiles))
        layout = self.multiplier.layout
        addend = lax.cond(part == 0, lambda: bias + self.mail.receive([box], layout)[0], lambda: bias)
        self._receive_input(self.boxes.hidden.at[layer, part])
        self._publish(self._tile(self.boxes.residuals, layer + 1, INPUT, tile), multiply() + addend)
        return slots

    def head(self, layer: Any, first: jax.Array, slots: jax.Array) -> jax.Array:
        """norm(x) -> this block's tiles of the logits, and their `PartialArgmax`."""
        schedule, layout = self.schedule, self.multiplier.layout
        shape = (schedule.rows, schedule.outputs)
        self._receive_norm(0, layer)
        finish = self._finish_logits()

        def one_tile(index: jax.Array, carry: tuple[PartialArgmax, jax.Array]) -> tuple[PartialArgmax, jax.Array]:
            left = (first + index * schedule.blocks) * schedule.outputs
            logits = finish(self.head_multiplier.prepare(self.operands, carry[1]), left)
            slots = carry[1] + self.head_multiplier.slots
            self.outputs.logits[:, pl.ds(left, schedule.outputs)] = logits
            ids = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout) + left
            return carry[0].add(jnp.where(ids < schedule.vocab_size, logits, -jnp.inf), ids), slots

        tiles = schedule.tasks_from(first, schedule.vocab_tiles)
        best, slots = lax.fori_loop(0, tiles, one_tile, (PartialArgmax.empty(shape, layout), slots))
        for index, field in enumerate(best.merge(layout)):
            self.mail.publish(self.boxes.argmax.at[index, :, first], field, layout.reduce(1))
        return slots

    def argmax(self, layer: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
        """Every block's `PartialArgmax` -> one row's greedy token and its log-probability."""
        columns = pl.cdiv(self.schedule.blocks, 32) * 32
        boxes = [self.boxes.argmax.at[index, pl.ds(row, 1)] for index in range(3)]
        maxima, tokens, sums = self.mail.receive(boxes, _PER_BLOCK, columns=columns)
        real = plgpu.broadcasted_iota(jnp.int32, maxima.shape, 1, layout=_PER_BLOCK) < self.schedule.blocks
        parts = PartialArgmax(jnp.where(real, maxima, -jnp.inf), tokens, jnp.where(real, sums, 0.0))
        row_max, token, row_sum = parts.merge(_PER_BLOCK)
        self.outputs.token[row] = token.max().astype(jnp.int32)
        logprob = -jnp.log(row_sum.max())
        self.outputs.logprob[row], self.outputs.normaliser[row] = logprob, row_max.max() - logprob
        return slots

    @property
    def _padded_width(self) -> int:
        return self.inputs.norms.shape[-1]

    def _prepare(self, layer: Any, matrix: str, tile: jax.Array, slots: jax.Array) -> tuple[_Product, jax.Array, Any]:
        """(What multiplies a task's rows of a matrix by the input, once that is in; their bias; the slots used)."""
        multiply, slots = self.multiplier.prepare(self.operands, slots), slots + self.multiplier.slots
        top = self.schedule.matrix_row(layer, matrix, tile)
        bias = self._per_output(self.inputs.biases, top)
        if self.inputs.scales is None:
            return multiply, bias, slots
        scales = self._per_output(self.inputs.scales, top)
        return lambda: multiply() * scales, bias, slots

    def _finish_logits(self) -> Callable[[_Product, jax.Array], jax.Array]:
        """What makes the logits from `left` on out of the head's product. Call it once the input is in."""
        head, x_smem, layout = self.inputs.int8_head, self.operands.x_smem, self.multiplier.layout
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
        self.mail.publish(box, product, self.multiplier.layout)

    def _tile(self, boxes: Ref, layer: Any, first: int, tile: jax.Array) -> Ref:
        """The mailbox [rows, outputs] of a tile, counting on through the boxes from `first`."""
        tiles, outputs = self.schedule.tiles, self.schedule.outputs
        return boxes.at[layer, first + div(tile, tiles), :, pl.ds(rem(tile, tiles) * outputs, outputs)]

    def _per_output(self, vector: Ref, top: jax.Array) -> jax.Array:
        """A task's part of a vector, in every row of its product."""
        schedule, layout = self.schedule, self.multiplier.layout
        part = mosaic.load(vector.at[pl.ds(top, schedule.outputs)], layout.reduce(0))
        return along_columns(part, (schedule.rows, schedule.outputs), layout)

    def _receive_token(self, layer: Any, row: jax.Array, kv_head: jax.Array, head: Any = None) -> list[jax.Array]:
        """The new token's [64] query of `head`, if that is given; its key; and its value."""
        schedule, rotation = self.schedule, self.inputs.rotation
        heads = [*([] if head is None else [head]), *(schedule.heads + i * schedule.kv_heads + kv_head for i in (0, 1))]
        places = [(QUERY + div(n, schedule.heads), row, pl.ds(rem(n, schedule.heads) * TILE, TILE)) for n in heads]
        boxes = [self.boxes.activations.at[layer, *place] for place in places]
        if rotation is None:
            return self.mail.receive(boxes, HEAD)
        cos, sin = (mosaic.load(rotation.at[jnp.minimum(row, schedule.batch - 1), i], HEAD) for i in range(2))
        *turned, v = self.mail.receive(boxes, HEAD)
        return [*((x.astype(jnp.float32) * cos + self._swapped(x) * sin).astype(x.dtype) for x in turned), v]

    def _swapped(self, x: jax.Array) -> jax.Array:
        """[64] -> its second half and then its first, which is the middle of two copies in a row."""
        twice: Ref = self.twice
        for start in (0, TILE):
            mosaic.store(twice.at[pl.ds(start, TILE)], x.astype(jnp.float32))
        return mosaic.load(twice.at[pl.ds(TILE // 2, TILE)], HEAD)

    def _store(self, layer: Any, row: Any, kv_head: Any, token: jax.Array, k: jax.Array, v: jax.Array) -> None:
        place = self.schedule.place(self.inputs, layer, row, kv_head, token)
        self.outputs.keys[place], self.outputs.values[place] = k, v

    def _receive_rows(self, boxes: list[Ref]) -> list[jax.Array]:
        """Mailboxes [width] -> float32 [padded width] each."""
        return [x.astype(jnp.float32) for x in self.mail.receive(boxes, _ROW, columns=self._padded_width)]

    def _normed(self, which: int, layer: Any, row: Any) -> jax.Array:
        """Receives a row of the stream as it is before attention (0) or the MLP (1) -> its norm [padded width]."""
        width, columns = self.schedule.width, self._padded_width
        scale, bias = (mosaic.load(self.inputs.norms.at[2 * layer + which, i], _ROW) for i in range(2))
        parts = [AFTER_ATTENTION] if which else range(INPUT, INPUT + self.schedule.block.cuts)
        x = _sum(self._receive_rows([self.boxes.residuals.at[layer, i, row] for i in parts]))

        def real(values: jax.Array) -> jax.Array:
            if columns == width:
                return values
            return jnp.where(plgpu.broadcasted_iota(jnp.int32, (columns,), 0, layout=_ROW) < width, values, 0.0)

        centred = real(x if self.schedule.block.rms_norm else x - real(x).sum() * (1 / width))
        return centred * lax.rsqrt((centred * centred).sum() * (1 / width) + self.schedule.epsilon) * scale + bias

    def _receive_norm(self, which: int, layer: Any) -> None:
        if self.schedule.rows == 1:
            self._put(0, self._normed(which, layer, 0))
        else:
            self._receive_input(self.boxes.activations.at[layer, NORMED + which])

    def _receive_attention(self, layer: Any) -> None:
        """Joins the splits' outputs, each under its share of the softmax's sum."""
        splits = range(self.schedule.splits)
        if self.boxes.lse is None:
            self._receive_input(self.boxes.activations.at[layer, ATTENDED])
            return
        boxes = [self.boxes.lse.at[layer, split, 0] for split in splits]
        boxes += [self.boxes.activations.at[layer, ATTENDED + split, 0] for split in splits]
        received = self._receive_rows(boxes)
        logs, outputs = received[: len(splits)], received[len(splits) :]
        largest = functools.reduce(jnp.maximum, logs)
        shares = [jnp.exp2(log - largest) for log in logs]
        root = lax.rsqrt(_sum(shares))  # one instruction and a multiply, where a division takes about ten
        self._put(0, _sum(list(map(operator.mul, shares, outputs))) * root * root)

    def _receive_input(self, box: Ref) -> None:
        """Receives a matrix task's input [rows, width] into shared memory."""
        rows, width = box.shape
        if rows == 1:
            self._put(0, *self.mail.receive([box.at[0]], _ROW, columns=self._padded_width))
            return
        step, dtype = max(_MOST_RECEIVED // width // 8, 1) * 8, self.operands.x_smem.dtype
        for top in range(0, rows, step):
            part = pl.ds(top, min(step, rows - top))
            (x,) = self.mail.receive([box.at[part]], ROWS)
            self._put(part, x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype))

    def _put(self, rows: Any, x: jax.Array) -> None:
        self.multiplier.put(self.operands.x_smem, rows, x)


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
