"""What the persistent kernel keeps in global and in shared memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.decode_attention.softmax import Meeting
from pallas_kernels.decode_step import exchange
from pallas_kernels.decode_step.schedule import TILE, Schedule
from pallas_kernels.decode_step.weights import EXPANSION
from pallas_kernels.mosaic import Ref
from pallas_kernels.ring import Ring

# A layer's float32 mailboxes. Its input is the sum of the first four, one from each cut of the last layer's `down`.
INPUT, AFTER_ATTENTION = 0, EXPANSION
# A layer's 16-bit mailboxes: q, k and v; attention's output; the MLP's hidden units; and the two norms.
QUERY, MIXED, HIDDEN, NORMED = 0, 3, 4, 8

ROW_MULTIPLE = 256  # a warpgroup holds a row as 128 threads x 2 columns
_SHARED_BYTES = 227 * 1024
_SMALL_BUFFERS_BYTES = 9 * 1024


class Inputs(NamedTuple):
    matrices: Ref  # [layers * 12 * width, width]
    biases: Ref  # [layers * 12 * width]
    norms: Ref  # [2 * layers + 1, 2, padded width]
    attention_scales: Ref  # [layers]
    token_table: Ref
    position_table: Ref
    head: Ref
    token: Ref  # [B]
    lengths: Ref  # [B]


class Mailboxes(NamedTuple):
    residuals: Ref  # [layers + 1, 5, rows, width], float32
    activations: Ref  # [layers + 1, 10, rows, width]
    votes: Ref  # [4, rows, blocks], float32: each block's best logit, its id, its sum of exp; and the alarm

    @classmethod
    def empty(cls, schedule: Schedule, dtype: DTypeLike) -> "Mailboxes":
        layers, rows = schedule.layers + 1, (schedule.rows, schedule.width)
        return cls(
            exchange.empty((layers, AFTER_ATTENTION + 1, *rows), jnp.float32),
            exchange.empty((layers, NORMED + 2, *rows), dtype),
            exchange.empty((4, schedule.rows, schedule.blocks), jnp.float32),
        )


class Outputs(NamedTuple):
    logits: Ref  # [rows, padded vocabulary]
    normaliser: Ref  # [B]
    token: Ref  # [B]
    logprob: Ref  # [B]
    keys: Ref  # [layers * B * heads, capacity, 64]
    values: Ref


class Shared(NamedTuple):
    ring: Ring  # slots of [2, 64, 64]: two tiles of a matrix, or a tile of keys and one of values
    x_smem: Ref  # [rows, width]: a matrix task's input. A lone row is folded into [8, 256].
    y_smem: Ref  # [rows, 64], float32: its product, turned so that a row is a sequence again
    meeting: Meeting

    @classmethod
    def scratch(cls, schedule: Schedule, dtype: DTypeLike, profiled: bool) -> "Shared":
        rows, columns = (8, ROW_MULTIPLE) if schedule.rows == 1 else (schedule.rows, schedule.width)
        slots = (_SHARED_BYTES - _SMALL_BUFFERS_BYTES - rows * (2 * columns + 4 * TILE)) // (4 * TILE * TILE)
        return cls(
            Ring.scratch(mosaic.swizzled((slots - profiled, 2, TILE, TILE), dtype), readers=1, copies=2),
            mosaic.swizzled((rows, columns), dtype),
            plgpu.SMEM((schedule.rows, TILE), jnp.float32),
            Meeting.scratch(TILE),
        )


def padded_width(schedule: Schedule) -> int:
    return -(-schedule.width // ROW_MULTIPLE) * ROW_MULTIPLE


def row_length(schedule: Schedule, inputs: Inputs, row: jax.Array) -> Any:
    """The tokens that a row holds, or -1 for a row that only pads the batch."""
    return jnp.where(row < schedule.batch, inputs.lengths[jnp.minimum(row, schedule.batch - 1)], -1)
