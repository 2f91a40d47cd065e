"""The phases after the last layer: its norm, the logits, and the greedy choice. Each function is one task."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import NO_SCORE, Ref, along_rows, div, filled
from pallas_kernels.ops.decode_step.consumer import BEFORE_ATTENTION, Consumer, total
from pallas_kernels.ops.decode_step.exchange import row_layout
from pallas_kernels.ops.decode_step.schedule import Task, Tile
from pallas_kernels.ops.decode_step.weights import outliers_of

_PER_SHARE = mosaic.row_layout(1, 1, 32, 1)  # [1, 32m]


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


def tasks(consumer: Consumer) -> dict[str, Task]:
    return {task.__name__: functools.partial(task, consumer) for task in (last_norm, head, argmax)}


def last_norm(consumer: Consumer, layer: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
    """One row of the residual stream -> its norm, for batches of several rows."""
    x, boxes, smem = consumer.normed(BEFORE_ATTENTION, layer, row), consumer.boxes, consumer.scratch.head_x
    consumer.mail.publish(boxes.last_normed.at[0, 0, row], x, row_layout(len(x)))
    if boxes.outliers is not None:
        mosaic.store(smem, x.astype(smem.dtype))
        for index, (column, _) in enumerate(outliers_of(consumer.inputs.int8_head)):
            value = filled((1,), 0, _PER_SHARE.reduce(1)) + smem[column].astype(jnp.float32)
            consumer.mail.publish(boxes.outliers.at[0, index, pl.ds(row, 1), 0], value, _PER_SHARE.reduce(1))
    return slots


def head(consumer: Consumer, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
    """norm(x) -> one share of a group's logits, and their `PartialArgmax`."""
    schedule, box, smem = consumer.schedule, consumer.boxes.last_normed, consumer.scratch.head_x
    first, int8_head = schedule.tile("head", 0, task)._replace(is_first=True), consumer.inputs.int8_head
    if box is None:
        input_of = consumer.lone_input(smem, first, lambda: consumer.normed(BEFORE_ATTENTION, layer, 0))
    else:
        input_of = consumer.input(box.at[0, 0], first)
    if schedule.tilings["head"].chunks == 1:  # which can stay in registers for all the tiles
        input_of = functools.partial(lambda x, _: x, input_of(0))
    outliers, layout = _outlier_inputs(consumer, first), consumer.layout(first)

    def one_tile(tile: Tile, carry: tuple[PartialArgmax, jax.Array]) -> tuple[PartialArgmax, jax.Array]:
        scales = None if int8_head is None else consumer.per_output(int8_head.scales, tile)
        terms = [x * consumer.per_output(values, tile) for x, values in outliers]
        multiply, slots = consumer.multiplier.prepare(tile, (smem if box is None else box).dtype, carry[1])
        (logits,), ids = multiply(input_of), consumer.columns(tile)
        logits = logits if scales is None else total([logits * scales, *terms])
        consumer.publish(consumer.outputs.logits, tile, logits)
        return carry[0].add(jnp.where(ids < schedule.vocab_size, logits, -jnp.inf), ids), slots

    best, slots = schedule.fold_head(task, one_tile, (PartialArgmax.empty(consumer.shape(first), layout), slots))
    for index, field in enumerate(best.merge(layout)):
        place = consumer.boxes.argmax.at[0, index, first.rows, div(task, schedule.groups)]
        consumer.mail.publish(place, field, layout.reduce(1))
    return slots


def argmax(consumer: Consumer, layer: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
    """Every share's `PartialArgmax` -> one row's greedy token and its log-probability."""
    shares, outputs = consumer.schedule.head_shares, consumer.outputs
    boxes = [consumer.boxes.argmax.at[0, index, pl.ds(row, 1), : pl.cdiv(shares, 32) * 32] for index in range(3)]
    maxima, tokens, sums = consumer.mail.receive(boxes, _PER_SHARE)
    real = plgpu.broadcasted_iota(jnp.int32, maxima.shape, 1, layout=_PER_SHARE) < shares
    row_max, token, row_sum = PartialArgmax(jnp.where(real, maxima, -jnp.inf), tokens, sums).merge(_PER_SHARE)
    outputs.token[row] = token.max().astype(jnp.int32)
    logprob = -jnp.log(row_sum.max())
    outputs.logprob[row], outputs.normaliser[row] = logprob, row_max.max() - logprob
    return slots


def give_nan(consumer: Consumer, worker: jax.Array) -> None:
    """In place of all its tasks, a worker's share of the results of a step that is not needed."""
    schedule, outputs = consumer.schedule, consumer.outputs

    def fill(tile: Tile, _: None) -> None:
        consumer.publish(outputs.logits, tile, filled(consumer.shape(tile), jnp.nan, consumer.layout(tile)))

    @pl.loop(worker, schedule.head_tasks, step=schedule.workers)
    def _(task: jax.Array) -> None:
        schedule.fold_head(task, fill, None)

    @pl.loop(worker, schedule.batch, step=schedule.workers)
    def _(row: jax.Array) -> None:
        outputs.token[row] = jnp.int32(0)
        outputs.logprob[row] = outputs.normaliser[row] = jnp.float32(jnp.nan)


def _outlier_inputs(consumer: Consumer, tile: Tile) -> list[tuple[jax.Array, Ref]]:
    """For each column that an int8 head keeps as floats: (the input there, for each output; the column)."""
    outliers, shape, layout = outliers_of(consumer.inputs.int8_head), consumer.shape(tile), consumer.layout(tile)
    if consumer.boxes.outliers is None:
        return [(consumer.scratch.head_x[column].astype(jnp.float32), values) for column, values in outliers]
    boxes = [consumer.boxes.outliers.at[0, index, tile.rows, 0] for index in range(len(outliers))]
    received = consumer.mail.receive(boxes, layout.reduce(1))
    return [(along_rows(x, shape, layout), values) for x, (_, values) in zip(received, outliers, strict=True)]
