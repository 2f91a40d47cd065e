"""The phases up to the last layer's output, but for attention. Each function is one task."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.activations import MOSAIC_ACTIVATIONS
from pallas_kernels.common.mosaic import Ref, filled
from pallas_kernels.common.quantized import Int8Matrix
from pallas_kernels.ops.decode_step import emptying
from pallas_kernels.ops.decode_step.consumer import BEFORE_ATTENTION, BEFORE_MLP, Consumer, total
from pallas_kernels.ops.decode_step.mailboxes import AFTER_ATTENTION, INPUT, row_layout
from pallas_kernels.ops.decode_step.multiply import Input, Multiply
from pallas_kernels.ops.decode_step.schedule import LENGTHS, Task, Tile
from pallas_kernels.ops.decode_step.weights import outliers_of
from pallas_kernels.ops.embedding.kernel import table_row


def tasks(consumer: Consumer) -> dict[str, Task]:
    norms = {"attention_norm": BEFORE_ATTENTION, "mlp_norm": BEFORE_MLP}
    plain: list[Callable[..., jax.Array]] = [emptying.check_emptied, qkv, out, up, down]
    others: dict[str, Task] = {task.__name__: functools.partial(task, consumer) for task in plain}
    return others | {name: functools.partial(norm, consumer, which) for name, which in norms.items()}


def embed(consumer: Consumer, _: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
    """The token that a row came with -> the first layer's input. It loads that while the mailboxes are emptied."""
    x = embedding(consumer, row, consumer.inputs.token[row], 0)
    consumer.wait_until_ready(0)
    publish_embedding(consumer, row, x)
    return slots


def embedding(consumer: Consumer, row: jax.Array, token: jax.Array, step: Any) -> jax.Array:
    """Of a token and its position in this step. A bad id or position gives NaN."""
    inputs, positions, layout = consumer.inputs, consumer.inputs.position_table, _embedding_layout(consumer)
    x = _token_row(inputs.token_table, token, consumer.schedule.vocab_size, layout)
    if positions is not None:
        x += table_row(positions, inputs.control[LENGTHS, row] + step, positions.shape[0], layout)
    return x


def publish_embedding(consumer: Consumer, row: jax.Array, x: jax.Array) -> None:
    layout = _embedding_layout(consumer)
    for index, box in enumerate(consumer.layer_input(0)):
        part = filled(x.shape, 0, layout) if index else x
        consumer.mail.publish(box.at[pl.ds(row, 1), : x.shape[1]], part, layout)


def norm(consumer: Consumer, which: int, layer: Any, row: jax.Array, slots: jax.Array) -> jax.Array:
    """One row of the residual stream -> its norm, for batches of several rows."""
    x = consumer.normed(which, layer, row)
    consumer.mail.publish(consumer.boxes.of(layer).normed.at[which, row], x, row_layout(len(x)))
    if which == BEFORE_ATTENTION:
        emptying.previous(consumer, layer, row)
    return slots


def qkv(consumer: Consumer, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
    """norm(x) -> some of the queries, keys or values."""
    tile = consumer.schedule.tile("qkv", layer, task)
    multiply, slots = _prepare(consumer, tile, slots)
    (y,) = multiply(_norm_input(consumer, BEFORE_ATTENTION, tile))
    consumer.publish(consumer.boxes.of(layer).qkv.at[0], tile, y)
    if consumer.boxes.normed is None:
        pl.when(task == consumer.schedule.tilings["qkv"].tiles - 1)(lambda: emptying.previous(consumer, layer, 0))
    return slots


def out(consumer: Consumer, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
    """Attention's output -> some columns of x + projection."""
    tile, boxes = consumer.schedule.tile("out", layer, task), consumer.boxes
    multiply, slots = _prepare(consumer, tile, slots)
    x = total(consumer.receive(consumer.layer_input(layer), tile))
    if boxes.lse is None:
        (y,) = multiply(consumer.input(boxes.of(layer).attended.at[0], tile))
    else:
        (y,) = multiply(consumer.lone_input(tile, lambda: _joined(consumer, layer)))
    consumer.publish(boxes.of(layer).residuals.at[AFTER_ATTENTION], tile, x + y)
    return slots


def up(consumer: Consumer, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
    """norm(x) -> some of the MLP's hidden units."""
    block, tile = consumer.schedule.block, consumer.schedule.tile("up", layer, task)
    multiply, slots = _prepare(consumer, tile, slots)
    first, *gated = multiply(_norm_input(consumer, BEFORE_MLP, tile))
    hidden = functools.reduce(operator.mul, gated, MOSAIC_ACTIVATIONS[block.activation](first))
    if block.hidden % hidden.shape[1]:  # The last task runs on into the mailbox's padding.
        hidden = jnp.where(consumer.columns(tile) < block.hidden, hidden, 0.0)
    consumer.publish(consumer.boxes.of(layer).hidden.at[0], tile, hidden)
    return slots


def down(consumer: Consumer, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
    """A cut of the hidden units -> their share of some columns of the next layer's input. The first cut's adds x."""
    tile, boxes = consumer.schedule.tile("down", layer, task), consumer.boxes
    multiply, slots = _prepare(consumer, tile, slots)
    x = lax.cond(
        tile.cut == 0,
        lambda: consumer.receive([boxes.of(layer).residuals.at[AFTER_ATTENTION]], tile)[0],
        lambda: filled(consumer.shape(tile), 0, consumer.layout(tile)),
    )
    (y,) = multiply(consumer.input(boxes.of(layer).hidden.at[0], tile))
    consumer.publish(boxes.of(layer + 1).residuals.at[INPUT + tile.cut], tile, x + y)
    return slots


def _prepare(consumer: Consumer, tile: Tile, slots: jax.Array) -> tuple[Multiply, jax.Array]:
    """`Multiplier.prepare`, with int8's scales and, for the first cut, the biases."""
    stack, tiling = consumer.inputs.stack, consumer.schedule.tilings[tile.matrix]

    def of_each_part(section: str) -> list[jax.Array]:
        start = stack.start(section, tile.layer) + consumer.schedule.block.first_row(tile.matrix)
        return [consumer.per_output(stack.numbers, tile, start + part * tiling.rows) for part in range(tiling.parts)]

    biases, scales = of_each_part("biases"), of_each_part("scales") if stack.size("scales") else None
    multiply, slots = consumer.multiplier.prepare(tile, consumer.boxes.qkv.dtype, slots)

    def affine(input_of: Input) -> list[jax.Array]:
        products = multiply(input_of) if scales is None else map(operator.mul, multiply(input_of), scales)
        addends = biases if tiling.cuts == 1 else (jnp.where(tile.cut == 0, bias, 0.0) for bias in biases)
        return list(map(operator.add, products, addends))

    return affine, slots


def _norm_input(consumer: Consumer, which: int, tile: Tile) -> Input:
    if consumer.boxes.normed is None:
        return consumer.lone_input(tile, lambda: consumer.normed(which, tile.layer, 0))
    return consumer.input(consumer.boxes.of(tile.layer).normed.at[which], tile)


def _joined(consumer: Consumer, layer: Any) -> jax.Array:
    """Joins a lone row's splits of attention, each under its share of the softmax's sum."""
    splits, own = consumer.schedule.tuning.splits, consumer.boxes.of(layer)
    boxes = [array.at[split, 0] for array in (own.lse, own.attended) for split in range(splits)]
    received = [x.astype(jnp.float32) for x in consumer.receive_rows(boxes)]
    logs, outputs = received[:splits], received[splits:]
    largest = functools.reduce(jnp.maximum, logs)
    shares = [jnp.exp2(log - largest) for log in logs]
    root = lax.rsqrt(total(shares))  # one instruction and a multiply, where a division takes about ten
    return total(list(map(operator.mul, shares, outputs))) * root * root


def _embedding_layout(consumer: Consumer) -> Any:
    """Of [1, width], in as many warps as divide it. If any phase is short of registers, ptxas slows every loop."""
    return mosaic.row_layout(1, math.gcd(4, consumer.schedule.block.width // 64), 32, 2)


def _token_row(table: Ref, token: jax.Array, vocab_size: int, layout: Any) -> jax.Array:
    if not isinstance(table, Int8Matrix):
        return table_row(table, token, vocab_size, layout)
    inside = jnp.clip(token, 0, vocab_size - 1)
    row = table_row(table.codes, token, vocab_size, layout) * table.scales[inside]
    columns = plgpu.broadcasted_iota(jnp.int32, row.shape, 1, layout=layout)
    for column, values in outliers_of(table):
        row = jnp.where(columns == column, row + values[inside].astype(jnp.float32), row)
    return row
