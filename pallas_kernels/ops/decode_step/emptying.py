"""When the mailboxes are emptied, so that they can be written again.

A batch's are large. Its layers take turns with three sets, which then stay in L2: a layer writes its own set and the
next layer's input, and empties the set of the layer before. A lone row's layers have a set each, and need no check.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.mosaic import div, rem
from pallas_kernels.ops.decode_step.consumer import Consumer
from pallas_kernels.ops.decode_step.schedule import EMPTIED


def empty_all(consumer: Consumer, _: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
    """As a launch begins: one row of one set."""
    sets = consumer.schedule.sets
    consumer.boxes.empty(consumer.schedule, rem(task, sets), div(task, sets))
    return slots


def previous(consumer: Consumer, layer: Any, row: Any) -> None:
    """One row of the layer before, for a task that has received all of its output. So every reader has finished."""
    schedule = consumer.schedule

    @pl.when((layer > 0) & (schedule.reuses_sets or schedule.steps > 1))
    def _() -> None:
        consumer.boxes.empty(schedule, layer - 1, row)
        if schedule.reuses_sets:
            consumer.mail.arrive(consumer.outputs.control.at[EMPTIED])


def check_emptied(consumer: Consumer, layer: Any, _: jax.Array, slots: jax.Array) -> jax.Array:
    """Each worker begins a layer by making sure of the emptying that the last one began with. It seldom waits."""
    rows = (layer - 1) * consumer.schedule.live
    pl.when(layer > 1)(lambda: consumer.mail.wait(consumer.outputs.control.at[EMPTIED], rows))
    return slots


def empty_last(consumer: Consumer, _: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
    """For the next step: one row of the last layer's set, or of its output's."""
    consumer.wait_for_layers()
    consumer.boxes.empty(consumer.schedule, consumer.schedule.layers - rem(task, 2), div(task, 2))

    @pl.when(task == 0)
    def restart_count() -> None:
        consumer.outputs.control[EMPTIED, 0] = jnp.int32(0)

    return slots
