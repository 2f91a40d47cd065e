"""The arrays in global memory through which a step's phases pass their results, and how they are emptied.

An empty mailbox has all its bits set. That is a NaN which no instruction produces (theirs have the sign bit clear), so
a reader can tell from the values themselves that they have arrived. The rows and columns that only pad a mailbox hold
zeros instead, so nobody waits for them, and they add nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, rem
from pallas_kernels.ops.decode_step.schedule import Schedule

AFTER_ATTENTION, INPUT = 0, 1  # of `residuals`. A layer's input is the sum of a box for each cut of the last `down`.


class Mailboxes(NamedTuple):
    """Each is [sets, boxes, rows, padded columns], or None where it is not needed. Layers take the sets in turn."""

    residuals: Ref  # float32
    normed: Ref  # the input of attention and of the MLP, if there are several rows
    qkv: Ref
    attended: Ref  # a box for each split
    lse: Ref  # the same in float32, if there are several splits: each column has its head's log-sum-exp
    hidden: Ref

    @classmethod
    def allocate(cls, schedule: Schedule, dtype: DTypeLike) -> "Mailboxes":
        splits, cuts = schedule.tuning.splits, schedule.tilings["down"].cuts

        def array(columns: _Columns, boxes: int, dtype: DTypeLike) -> Ref:
            shape = schedule.sets, boxes, schedule.rows, columns.padded
            return jax.empty_ref(jax.ShapeDtypeStruct(shape, dtype)) if boxes else None

        boxes = INPUT + cuts, 2 * (schedule.batch > 1), 1, splits, splits * (splits > 1), 1
        return cls(*map(array, _columns(schedule), boxes, (jnp.float32, dtype, dtype, dtype, jnp.float32, dtype)))

    def of(self, layer: Any) -> "Mailboxes":
        """Its set. The last layer's output is the input of a layer after it."""
        return jax.tree.map(lambda ref: ref.at[rem(layer, ref.shape[0])], self)

    def empty(self, schedule: Schedule, layer: Any, row: Any) -> None:
        """One row of one layer's mailboxes."""
        for ref, (written, padded) in zip(self.of(layer), _columns(schedule), strict=True):
            if ref is not None:
                column = plgpu.broadcasted_iota(jnp.int32, (padded,), 0, layout=row_layout(padded))
                bits = jnp.where(column < jnp.where(row < schedule.live, written, 0), -1, 0)
                pattern = lax.bitcast_convert_type(bits.astype(f"int{8 * ref.dtype.itemsize}"), ref.dtype)
                for box in range(ref.shape[0]):
                    mosaic.store(ref.at[box, row], pattern)


class _Columns(NamedTuple):
    written: int
    padded: int


def _columns(schedule: Schedule) -> list[_Columns]:
    tilings = schedule.tilings
    stream, heads, hidden = (_Columns(tilings[m].columns, tilings[m].padded_columns) for m in ("up", "out", "down"))
    qkv = _Columns(tilings["qkv"].rows, pl.cdiv(tilings["qkv"].rows, 256) * 256)
    return [stream, stream, qkv, heads, heads, hidden]


def row_layout(columns: int) -> Any:
    """Of one row [256n], shared among all the threads."""
    return mosaic.row_layout(1, 4, 32, 2 if columns % 512 else 4).reduce(0)
