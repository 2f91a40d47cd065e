"""What the persistent kernel keeps in global and in shared memory."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.decode_attention.softmax import Meeting
from pallas_kernels.decode_step import exchange
from pallas_kernels.decode_step.multiply import Multiplier, Operands
from pallas_kernels.decode_step.schedule import Keys, Schedule
from pallas_kernels.decode_step.tiles import TILE
from pallas_kernels.decode_step.weights import EXPANSION
from pallas_kernels.mosaic import Ref
from pallas_kernels.packed import Int8Matrix
from pallas_kernels.ring import Ring

# A layer's float32 mailboxes. Its input is the sum of the first four, one from each cut of the last layer's `down`.
# With attention in splits, each has a WEIGHT.
INPUT, AFTER_ATTENTION, WEIGHT = 0, EXPANSION, EXPANSION + 1
# A layer's 16-bit mailboxes: q, k and v; the MLP's hidden units; the two norms; and each split's attention output.
QUERY, HIDDEN, NORMED, MIXED = 0, 3, 7, 9

_MOST_BARRIERS = 32  # in one of Mosaic's arrays
_SHARED_BYTES = 227 * 1024
_SMALL_BUFFERS_BYTES = 9 * 1024


class Inputs(NamedTuple):
    matrices: Ref  # the stack's, shaped for the multiplier, as the head is
    biases: Ref  # [layers * 12 * width]
    norms: Ref  # [2 * layers + 1, 2, padded width]
    attention_scales: Ref  # [layers]
    token_table: Ref  # floats, or an `Int8Matrix` of references
    position_table: Ref
    head: Ref
    token: Ref  # [B]
    lengths: Ref  # [B]
    scales: Ref | None  # of int8 matrices, laid out as the biases are
    int8_head: Int8Matrix | None  # for its scales and its outliers


class Mailboxes(NamedTuple):
    residuals: Ref  # [layers + 1, boxes, rows, width], float32
    activations: Ref  # [layers + 1, boxes, rows, width]
    votes: Ref  # [3, rows, blocks], float32: each block's best logit, its id, and its sum of exp
    alarm: Ref

    @staticmethod
    def types(schedule: Schedule, dtype: DTypeLike) -> list[jax.ShapeDtypeStruct]:
        """One array for each dtype. The votes and the alarm are in a layer of their own, after the others."""
        layers, rows, width, splits = schedule.layers + 2, schedule.rows, schedule.width, schedule.splits
        columns = max(width, pl.cdiv(schedule.blocks, TILE) * TILE)
        return [
            jax.ShapeDtypeStruct((layers, WEIGHT + splits * (splits > 1), rows, columns), jnp.float32),
            jax.ShapeDtypeStruct((layers, MIXED + splits, rows, width), dtype),
        ]

    @classmethod
    def within(cls, schedule: Schedule, singles: Ref, halves: Ref) -> "Mailboxes":
        last = singles.at[schedule.layers + 1]
        return cls(singles.at[..., : schedule.width], halves, last.at[:3, :, : schedule.blocks], last.at[3, 0])

    @staticmethod
    def alarm_rang(singles: jax.Array) -> jax.Array:
        return exchange.was_written(singles[-1, 3, 0, 0])


class Outputs(NamedTuple):
    logits: Ref  # [rows, padded vocabulary]
    normaliser: Ref  # [B]
    token: Ref  # [B]
    logprob: Ref  # [B]
    keys: Ref  # [layers * B * heads, capacity, 64]
    values: Ref


class Shared(NamedTuple):
    operands: Operands
    meeting: Meeting

    @classmethod
    def scratch(cls, schedule: Schedule, multiplier: Multiplier, dtype: DTypeLike, reserved: int) -> "Shared":
        """The ring gets all that the rest, and `reserved` bytes, leave."""
        slot, x = multiplier.scratch(dtype)
        y = plgpu.SMEM((schedule.rows, schedule.outputs), jnp.float32)
        room = _SHARED_BYTES - _SMALL_BUFFERS_BYTES - _bytes(x) - _bytes(y) - reserved
        slots = min(room // _bytes(slot), _MOST_BARRIERS)
        ring = Ring.scratch(plgpu.SMEM((slots, *slot.shape), dtype, transforms=slot.transforms), readers=1, copies=2)
        return cls(Operands(ring, x, y), Meeting.scratch(TILE))


def _bytes(buffer: Any) -> int:
    return math.prod(buffer.shape) * jnp.dtype(buffer.dtype).itemsize


def keys_of(schedule: Schedule, inputs: Inputs, outputs: Outputs, layer: Any, task: jax.Array) -> Keys:
    length = row_length(schedule, inputs, schedule.attention_task(task)[0])
    return schedule.keys(layer, task, length, outputs.keys.shape[1])


def row_length(schedule: Schedule, inputs: Inputs, row: jax.Array) -> Any:
    """The tokens that a row holds, or -1 for a row that only pads the batch."""
    return jnp.where(row < schedule.batch, inputs.lengths[jnp.minimum(row, schedule.batch - 1)], -1)
