"""The phases after the last layer: its norm, the logits, and the choice of a token. Each function is one task.

A draw needs no second pass over the logits. With `noise.perturbed` it is an argmax, as the greedy choice is.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import NO_SCORE, along_rows, div, filled
from pallas_kernels.ops.decode_step import layers
from pallas_kernels.ops.decode_step.consumer import BEFORE_ATTENTION, Consumer, total
from pallas_kernels.ops.decode_step.mailboxes import row_layout
from pallas_kernels.ops.decode_step.multiply import OPERAND
from pallas_kernels.ops.decode_step.schedule import ABORT_FLAG, IN_A_WARP, LIMITS, SEEDS, TEMPERATURE, Tile
from pallas_kernels.ops.decode_step.weights import outliers_of
from pallas_kernels.ops.sampling import noise


class PartialChoice(NamedTuple):
    """The choice and the normaliser over a part of the vocabulary. float32 holds any id exactly."""

    score: jax.Array  # the largest: a logit, with noise if the row draws at random
    token: jax.Array  # the lowest id that has it
    logit: jax.Array  # that token's
    row_max: jax.Array  # the largest logit
    row_sum: jax.Array  # the sum of exp(logit - row_max)

    @classmethod
    def empty(cls, shape: tuple[int, int], layout: Any) -> "PartialChoice":
        return cls(*(filled(shape, value, layout) for value in (NO_SCORE, 0, 0, NO_SCORE, 0)))

    def add(self, logits: jax.Array, scores: jax.Array, ids: jax.Array) -> "PartialChoice":
        """Takes in one more logit an element, with a higher id than any before."""
        row_max, new = jnp.maximum(self.row_max, logits), (scores, ids.astype(jnp.float32), logits)
        score, token, logit = (jnp.where(scores > self.score, *pair) for pair in zip(new, self, strict=False))
        row_sum = self.row_sum * jnp.exp(self.row_max - row_max) + jnp.exp(logits - row_max)
        return PartialChoice(score, token, logit, row_max, row_sum)

    def merge(self, layout: Any) -> "PartialChoice":
        """[rows, n] -> [rows]. A row with a NaN keeps it in `row_max` and `row_sum`, and gets some id that it saw."""

        def spread(per_row: jax.Array) -> jax.Array:
            return along_rows(per_row, self.score.shape, layout)

        score, row_max = self.score.max(axis=1), self.row_max.max(axis=1)
        token = jnp.where(self.score < spread(score), jnp.inf, self.token).min(axis=1)
        logit = jnp.where((self.score < spread(score)) | (self.token > spread(token)), -jnp.inf, self.logit).max(axis=1)
        row_sum = (self.row_sum * jnp.exp(self.row_max - spread(row_max))).sum(axis=1)
        return PartialChoice(score, token, logit, row_max, row_sum)


class _Received(NamedTuple):
    """What a head task learns once the layers are done, and keeps for all its tiles."""

    goes_on: jax.Array  # whether there is another step
    x: jax.Array | None  # the input, if it is one chunk
    outliers: list[jax.Array]  # [group]: the input at each column that an int8 head keeps as floats


def last_norm(consumer: Consumer, _: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
    """One row of the residual stream -> its norm."""
    x = consumer.normed(BEFORE_ATTENTION, consumer.schedule.layers, row)
    consumer.mail.publish(consumer.outputs.last_normed.at[row], x, row_layout(len(x)))
    return slots


def head(consumer: Consumer, _: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
    """norm(x) -> one share of a group's logits, and their `PartialChoice`."""
    schedule, int8_head, outputs = consumer.schedule, consumer.inputs.int8_head, consumer.outputs
    first = schedule.tile("head", 0, task)
    shape, layout, scores_of = consumer.shape(first), consumer.layout(first), _scorer(consumer, first)

    def one_tile(tile: Tile, carry: tuple[PartialChoice, _Received, jax.Array]) -> tuple[Any, ...]:
        scales = None if int8_head is None else consumer.per_output(int8_head.scales, tile)
        columns = [consumer.per_output(values, tile) for _, values in outliers_of(int8_head)]
        multiply, slots = consumer.multiplier.prepare(tile, outputs.last_normed.dtype, carry[2])
        goes_on, x, outliers = got = lax.cond(tile.top == first.top, lambda: _receive(consumer, tile), lambda: carry[1])
        (logits,) = multiply(lambda chunk: _input(consumer, tile, chunk) if x is None else x)
        terms = [along_rows(one, shape, layout) * column for one, column in zip(outliers, columns, strict=True)]
        logits = logits if scales is None else total([logits * scales, *terms])
        pl.when(~goes_on)(lambda: consumer.publish(outputs.logits, tile, logits))
        ids = consumer.columns(tile)
        logits = jnp.where(ids < schedule.vocab_size, logits, -jnp.inf)
        eligible = jnp.where(ids < schedule.vocab_size - schedule.spare_ids, logits, -jnp.inf)
        return carry[0].add(logits, scores_of(eligible, ids), ids), got, slots

    start = PartialChoice.empty(shape, layout), _nothing_received(consumer, first), slots
    best, _, slots = schedule.fold_head(task, one_tile, start)
    for index, field in enumerate(best.merge(layout) if schedule.chooses else ()):
        place = outputs.partial.at[index, first.rows, div(task, schedule.groups)]
        consumer.mail.publish(place, field, layout.reduce(1))
    return slots


def choose(consumer: Consumer, _: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
    """Every share's `PartialChoice` -> one row's token and its log-probability, and the next step's embedding."""
    schedule, inputs, outputs = consumer.schedule, consumer.inputs, consumer.outputs
    fields = [mosaic.load(outputs.partial.at[index, pl.ds(row, 1)], IN_A_WARP) for index in range(len(outputs.partial))]
    is_real = plgpu.broadcasted_iota(jnp.int32, fields[0].shape, 1, layout=IN_A_WARP) < schedule.head_shares
    nothing = PartialChoice.empty(is_real.shape, IN_A_WARP)
    shares = PartialChoice(*(jnp.where(is_real, *pair) for pair in zip(fields, nothing, strict=True)))
    _, best, logit, row_max, row_sum = (field.max() for field in shares.merge(IN_A_WARP))
    step, token, log_sum = schedule.step, best.astype(jnp.int32), jnp.log(row_sum)
    if schedule.steps > 1:
        layers.publish_embedding(consumer, row, layers.embedding(consumer, row, token, step + 1))
    outputs.token[step, row], outputs.logprob[step, row] = token, logit - row_max - log_sum
    outputs.normaliser[row] = row_max + log_sum
    if schedule.eos_ids:
        # A producer and its consumer must agree on a row's steps. They are already reading whether it takes the next,
        # so that one stands. After a timeout they may be at any step, so all do.
        control, limit = inputs.control, inputs.control[LIMITS, row]
        is_eos = (control[control.shape[0] - 1 - index, row] == token for index in range(schedule.eos_ids))
        ends = functools.reduce(operator.or_, is_eos) & (control[ABORT_FLAG, 0] == 0)
        outputs.control[LIMITS, row] = jnp.where(ends, jnp.minimum(limit, step + 2), limit)
    return slots


def _scorer(consumer: Consumer, tile: Tile) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """(logits, their ids) -> the scores whose largest each row takes."""
    control, shape, layout = consumer.inputs.control, consumer.shape(tile), consumer.layout(tile)
    if not consumer.schedule.draws:
        return lambda logits, _: logits

    def of_rows(index: Any, dtype: DTypeLike) -> jax.Array:
        bits = plgpu.load(control.at[index, tile.rows], layout=layout.reduce(1), optimized=False)
        return along_rows(lax.bitcast_convert_type(bits, dtype), shape, layout)

    seeds, temperature = SEEDS + 2 * consumer.schedule.step, of_rows(TEMPERATURE, jnp.float32)
    seed = of_rows(seeds, jnp.uint32), of_rows(seeds + 1, jnp.uint32)
    draws = mosaic.load(control.at[pl.ds(TEMPERATURE, 1)], IN_A_WARP).max(axis=1).max() > 0
    return lambda logits, ids: lax.cond(draws, lambda: noise.perturbed(logits, ids, temperature, seed), lambda: logits)


def _receive(consumer: Consumer, tile: Tile) -> _Received:
    schedule, layout = consumer.schedule, consumer.layout(tile).reduce(1)
    consumer.wait_for_layers()
    rows, outliers = consumer.outputs.last_normed.at[tile.rows], outliers_of(consumer.inputs.int8_head)
    return _Received(
        schedule.goes_on(consumer.inputs),
        _input(consumer, tile, 0) if schedule.tilings["head"].chunks == 1 else None,
        [mosaic.load(rows.at[:, column], layout) for column, _ in outliers],
    )


def _nothing_received(consumer: Consumer, tile: Tile) -> _Received:
    tiling, dtype = consumer.schedule.tilings["head"], consumer.outputs.last_normed.dtype
    rows, layout = ([tiling.group], OPERAND) if tiling.group > 1 else ([], OPERAND.reduce(0))
    return _Received(
        jnp.bool_(False),
        filled((*rows, tiling.chunk), 0, layout, dtype) if tiling.chunks == 1 else None,
        [filled((tiling.group,), 0, consumer.layout(tile).reduce(1)) for _ in outliers_of(consumer.inputs.int8_head)],
    )


def _input(consumer: Consumer, tile: Tile, chunk: Any) -> jax.Array:
    tiling = consumer.schedule.tilings["head"]
    rows, layout = (tile.rows, OPERAND) if tiling.group > 1 else (0, OPERAND.reduce(0))
    columns = pl.ds(chunk * tiling.chunk, tiling.chunk)
    return plgpu.load(consumer.outputs.last_normed.at[rows, columns], layout=layout, optimized=False)
