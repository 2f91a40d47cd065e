"""A consumer warpgroup: how its matrix tasks receive their inputs and publish their outputs.

A task loads what it can before it waits. The phases that are made of these steps are in `layers` and `head`.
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
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, along_columns, div, rem
from pallas_kernels.common.ptx import array_of
from pallas_kernels.ops.decode_step.exchange import Exchange
from pallas_kernels.ops.decode_step.mailboxes import AFTER_ATTENTION, INPUT, Mailboxes, row_layout
from pallas_kernels.ops.decode_step.multiply import OPERAND, Input, Multiplier, product_layout, sums_layout
from pallas_kernels.ops.decode_step.schedule import AFTER_HEAD, BEFORE_HEAD, Inputs, Outputs, Schedule, Tile

BEFORE_ATTENTION, BEFORE_MLP = 0, 1  # a layer's norms. The final norm is the first of a layer after the last.


class Scratch(NamedTuple):
    x: Ref  # a lone row's input to a layer's matrix, or None
    moments: Ref  # [4, 16]: each warp's sum of a row, and of its squares


@dataclasses.dataclass(frozen=True)
class Consumer:
    schedule: Schedule
    inputs: Inputs
    boxes: Mailboxes
    mail: Exchange
    outputs: Outputs
    multiplier: Multiplier
    scratch: Scratch

    def shape(self, tile: Tile) -> tuple[int, int]:
        """Of a task's product."""
        tiling = self.schedule.tilings[tile.matrix]
        return tiling.group, tiling.outputs

    def layout(self, tile: Tile) -> Any:
        return product_layout(*self.shape(tile))

    def columns(self, tile: Tile) -> jax.Array:
        """Which output each element of the product is."""
        return plgpu.broadcasted_iota(jnp.int32, self.shape(tile), 1, layout=self.layout(tile)) + tile.top

    def per_output(self, vector: Ref, tile: Tile, start: Any = 0) -> jax.Array:
        """A task's part of a vector that begins at `start`, in every row of its product."""
        shape, layout = self.shape(tile), self.layout(tile)
        return along_columns(mosaic.load(vector.at[pl.ds(start + tile.top, shape[1])], layout.reduce(0)), shape, layout)

    def publish(self, box: Ref, tile: Tile, product: jax.Array) -> None:
        """To a task's part of a mailbox [rows, columns]."""
        self.mail.publish(box.at[tile.rows, pl.ds(tile.top, product.shape[1])], product, self.layout(tile))

    def receive(self, boxes: list[Ref], tile: Tile) -> list[jax.Array]:
        """The same part of other mailboxes."""
        columns = pl.ds(tile.top, self.shape(tile)[1])
        return self.mail.receive([box.at[tile.rows, columns] for box in boxes], self.layout(tile))

    def receive_rows(self, boxes: list[Ref]) -> list[jax.Array]:
        return self.mail.receive(boxes, row_layout(boxes[0].shape[0]))

    def input(self, box: Ref, tile: Tile) -> Input:
        """From a mailbox [rows, columns]. A group's goes straight into the registers that multiply it."""
        tiling, (first, _) = self.schedule.tilings[tile.matrix], self.schedule.chunks(tile)
        left = first * tiling.chunk
        if self.schedule.batch == 1:
            cut = box.at[0, pl.ds(left, tiling.cut_columns)]
            return self.lone_input(tile, lambda: self.receive_rows([cut])[0])
        # Each task watches some other word, since many readers of one would hold up its writer.
        index = div(tile.top, tiling.outputs)
        row = jnp.minimum(tile.rows.start + rem(index, tiling.group), self.schedule.live - 1)
        self.mail.watch(box.at[row, pl.ds(left + 8 * rem(41 * index, tiling.shortest_chunk // 8), 2)])

        def input_of(chunk: Any) -> jax.Array:
            columns = pl.ds(left + chunk * tiling.chunk, tiling.chunk)
            return self.mail.receive([box.at[tile.rows, columns]], OPERAND, is_shared=True)[0]

        return input_of

    def lone_input(self, tile: Tile, receive: Callable[[], jax.Array]) -> Input:
        """A lone row's threads each receive a part, and share them through shared memory."""
        size, smem = self.schedule.tilings[tile.matrix].chunk, self.scratch.x

        @pl.when(tile.is_first)
        def _() -> None:
            x = receive()
            mosaic.store(smem.at[: len(x)], x.astype(smem.dtype))

        return lambda chunk: plgpu.load(smem.at[pl.ds(chunk * size, size)], layout=OPERAND.reduce(0), optimized=False)

    def wait_for_layers(self) -> None:
        """Until every worker has finished this step's, and the last norm."""
        self.mail.wait(self.outputs.control.at[BEFORE_HEAD], (self.schedule.step + 1) * self.schedule.workers)

    def wait_until_ready(self, step: Any) -> None:
        """Until every worker has finished all that comes before a step, which includes emptying the mailboxes."""
        self.mail.wait(self.outputs.control.at[AFTER_HEAD], (step + 1) * self.schedule.workers)

    def layer_input(self, layer: Any) -> list[Ref]:
        """The mailboxes [rows, columns] whose sum is the residual stream as it enters a layer."""
        return [self.boxes.of(layer).residuals.at[part] for part in range(INPUT, self.boxes.residuals.shape[1])]

    def normed(self, which: int, layer: Any, row: Any) -> jax.Array:
        """Receives a row of the residual stream -> its norm [padded width], which is 0 in the padding."""
        block, stack, smem = self.schedule.block, self.inputs.stack, self.scratch.moments
        layout = row_layout(columns := self.boxes.residuals.shape[-1])
        starts = (stack.start("norms", 4 * layer + 2 * which + index) for index in range(2))
        scale, bias = (mosaic.load(stack.numbers.at[pl.ds(start, columns)], layout) for start in starts)
        if columns > block.width:
            is_real = plgpu.broadcasted_iota(jnp.int32, (columns,), 0, layout=layout) < block.width
            scale, bias = jnp.where(is_real, scale, 0.0), jnp.where(is_real, bias, 0.0)

        boxes = [self.boxes.of(layer).residuals.at[AFTER_ATTENTION]] if which == BEFORE_MLP else self.layer_input(layer)
        x = total(self.receive_rows([box.at[row] for box in boxes]))
        mosaic.store(smem, _moments(x, self.schedule.interpret))
        mean, square = (total([smem[warp, left] for warp in range(4)]) * (1 / block.width) for left in (0, 8))
        if not block.rms_norm:  # One pass, as Flax's layer norm takes by default, saves a second sum across the warps.
            x, square = x - mean, jnp.maximum(square - mean * mean, 0.0)
        return x * lax.rsqrt(square + self.schedule.epsilon) * scale + bias


def total(parts: list[jax.Array]) -> jax.Array:
    """In a fixed order, so that a step always gives the same bits."""
    return functools.reduce(operator.add, parts)


def _moments(x: jax.Array, interpret: bool) -> jax.Array:
    """A row -> [4, 16]: each warp's sum of its share, eight times, and then the same of the squares.

    Mosaic's own sums across warps would share one scratch among the workers.
    """
    if interpret:
        return jnp.repeat(jnp.stack([terms.reshape(4, -1).sum(1) for terms in (x, x * x)], axis=1), 8, axis=1)
    layout = row_layout(len(x))
    result = plgpu.ShapeDtypeStruct((4, 16), jnp.dtype(jnp.float32), sums_layout(1))

    @plgpu.inline_mgpu(arg_types=(layout, layout), return_type=result)
    def in_warp(_: Any, *arrays: Any) -> Any:
        def of_thread(array: Any) -> ir.Value:
            total = functools.reduce(arith.addf, array.registers.flat)
            return functools.reduce(arith.addf, (vector.extract(total, [], [i]) for i in range(total.type.shape[0])))

        totals = list(map(of_thread, arrays))
        for distance in (1, 2, 4, 8, 16):
            totals = [arith.addf(total, mgpu.utils.shfl_bfly(total, distance)) for total in totals]
        return array_of([vector.broadcast(ir.VectorType.get((1,), t.type), t) for t in totals], (4, 16), result.layout)

    return in_warp(x, x * x)
