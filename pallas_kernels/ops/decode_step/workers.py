"""What each block of the persistent kernel runs: one or two workers, each a consumer and its producer."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, div
from pallas_kernels.ops.decode_step import attend, consumer, emptying, exchange, head, layers
from pallas_kernels.ops.decode_step.mailboxes import Mailboxes
from pallas_kernels.ops.decode_step.multiply import Multiplier
from pallas_kernels.ops.decode_step.producer import Producer
from pallas_kernels.ops.decode_step.ring import Log, Ring
from pallas_kernels.ops.decode_step.schedule import ABORT_FLAG, AFTER_HEAD, BEFORE_HEAD, Inputs, Outputs, Schedule
from pallas_kernels.ops.decode_step.tuning import SLOT_BYTES
from pallas_kernels.ops.decode_step.weights import MATRICES

_PROFILE_BYTES = 8 * 1024  # for each warpgroup
_BUFFER_ALIGNMENT, _SPARE_BYTES = 1024, 4096  # the second for the barriers, and Mosaic's own scratch


class Scratch(NamedTuple):
    """A block's shared memory. Each buffer has an axis for the workers first."""

    ring: Ring | Log
    sums: Ref
    consumer: consumer.Scratch
    attention: attend.Scratch

    @classmethod
    def of(cls, schedule: Schedule, caches: list[Any], dtype: Any) -> "Scratch":
        """The rings get all that the rest leaves."""
        workers, tilings, is_lone = schedule.tuning.workers_per_block, schedule.tilings, schedule.batch == 1
        x = plgpu.SMEM((max(tilings[name].cut_columns for name in MATRICES),), dtype) if is_lone else None
        buffers = (
            plgpu.SMEM(Multiplier.scratch_shape(schedule), jnp.float32),
            consumer.Scratch(x, plgpu.SMEM((4, 16), jnp.float32)),
            attend.Scratch.of(schedule),
        )
        buffers = jax.tree.map(lambda smem: plgpu.SMEM((workers, *smem.shape), smem.dtype), buffers)
        if schedule.interpret:
            return cls(Log.scratch(workers), *buffers)
        sizes = (math.prod(smem.shape) * jnp.dtype(smem.dtype).itemsize for smem in jax.tree.leaves(buffers))
        taken = _SPARE_BYTES + sum(pl.cdiv(size, _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT for size in sizes)
        room = mosaic.SHARED_BYTES - taken - ((workers + 1) * _PROFILE_BYTES if schedule.tuning.profile_dir else 0)
        slot = max(SLOT_BYTES, *(t.slot_bytes for t in tilings.values()))
        slot = pl.cdiv(slot, 128) * 128
        return cls(Ring.scratch(workers, room // workers // slot, slot, caches[0].dtype), *buffers)

    def of_worker(self, index: jax.Array) -> "Scratch":
        return jax.tree.map(lambda ref: ref.at[index], self)


def run(schedule: Schedule, inputs: Inputs, boxes: Mailboxes, outputs: Outputs, scratch: Scratch) -> None:
    """Each consumer is a warpgroup. The last warpgroup's warps are shared out among them as their producers."""
    workers, inputs = schedule.tuning.workers_per_block, inputs._replace(control=outputs.control)
    warps = 4 // workers
    assert isinstance(scratch.ring, Ring)
    scratch.ring.initialise(warps)

    def produce() -> None:
        _produce(schedule, inputs, outputs, scratch, div(exchange.warp_index(), warps), warps)

    mosaic.specialise(workers, produce, lambda: _consume(schedule, inputs, boxes, outputs, scratch))


def run_interpreted(
    schedule: Schedule, inputs: Inputs, boxes: Mailboxes, outputs: Outputs, phase_ref: Ref, scratch: Scratch
) -> None:
    """One phase, in which each warpgroup is first its own producer."""
    schedule = dataclasses.replace(schedule, only=(phase_ref[0], phase_ref[1]), step=phase_ref[2])
    _produce(schedule, inputs, outputs, scratch, mosaic.axis_index("warpgroup"), 0)
    _consume(schedule, inputs, boxes, outputs, scratch)


def _produce(
    schedule: Schedule, inputs: Inputs, outputs: Outputs, scratch: Scratch, index: jax.Array, warps: int
) -> None:
    mail, ring, worker = _exchange(schedule, outputs), scratch.of_worker(index).ring, _worker(schedule, index)

    def one_step(now: Schedule, slots: jax.Array) -> jax.Array:
        slots = Producer(now, inputs, outputs.caches, ring, warps).run(worker, slots)
        if now.steps > 1:  # The next step reads the keys that this one appends.
            mail.wait(outputs.control.at[BEFORE_HEAD], (now.step + 1) * now.workers, is_producer=True)
        return slots

    schedule.run_steps(inputs, one_step)


def _consume(schedule: Schedule, inputs: Inputs, boxes: Mailboxes, outputs: Outputs, scratch: Scratch) -> None:
    index, mail = mosaic.axis_index("warpgroup"), _exchange(schedule, outputs)
    (ring, sums, own, for_attention), worker = scratch.of_worker(index), _worker(schedule, index)

    def one_step(now: Schedule, slots: jax.Array) -> jax.Array:
        me = consumer.Consumer(now, inputs, boxes, mail, outputs, Multiplier(now, inputs, ring, sums), own)
        attention = attend.Attention(now, inputs, boxes, mail, outputs.caches, ring, for_attention)

        def phase(task: Callable[..., jax.Array], slots: jax.Array) -> jax.Array:
            return now.run(task.__name__, worker, functools.partial(task, me), slots)

        @pl.when(now.step == 0)  # Later, the step before has done both.
        def _() -> None:
            phase(emptying.empty_all, slots)
            mail.arrive(outputs.control.at[AFTER_HEAD])
            phase(layers.embed, slots)
            me.wait_until_ready(0)

        slots = now.run_layers(worker, layers.tasks(me) | {"attend": attention.attend}, slots)
        phase(head.last_norm, slots)
        mail.arrive(outputs.control.at[BEFORE_HEAD])  # The head waits for this, once it has loaded its first weights.
        phase(emptying.empty_last, slots)
        slots = phase(head.head, slots)
        if now.chooses:
            mail.arrive(outputs.control.at[AFTER_HEAD])
            me.wait_until_ready(now.step + 1)
        return phase(head.choose, slots)

    schedule.run_steps(inputs, one_step)


def _exchange(schedule: Schedule, outputs: Outputs) -> exchange.Exchange:
    return exchange.Exchange(outputs.control.at[ABORT_FLAG], schedule.tuning.spin_limit, schedule.interpret)


def _worker(schedule: Schedule, index: jax.Array) -> jax.Array:
    """Neighbouring tasks go to different multiprocessors."""
    return index * schedule.blocks + mosaic.axis_index("block")
