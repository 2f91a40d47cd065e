"""The producer warpgroup: it streams into the ring whatever this block's tasks will multiply or attend to.

Weights and cached keys do not depend on this step's activations. So the producer waits for no other block, and runs as
far ahead of the consumer as the ring allows, across phases and layers.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.decode_step import weights
from pallas_kernels.decode_step.memory import Inputs, Outputs, keys_of
from pallas_kernels.decode_step.multiply import Multiplier
from pallas_kernels.decode_step.schedule import Schedule, Task
from pallas_kernels.mosaic import Ref
from pallas_kernels.ring import Ring


@dataclasses.dataclass(frozen=True)
class Feed:
    schedule: Schedule
    inputs: Inputs
    outputs: Outputs
    multiplier: Multiplier
    head_multiplier: Multiplier
    ring: Ring
    in_flight: int

    def tasks(self) -> dict[str, Task]:
        squares = {"qkv": weights.QKV, "out": weights.OUT, "up": weights.UP, "down": weights.DOWN}
        matrices = {name: functools.partial(self.matrix, square) for name, square in squares.items()}
        return {**matrices, "attend": self.cache, "head": self.head}

    def matrix(self, square: int, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        return self._rows(self.multiplier, self.inputs.matrices, self.schedule.matrix_row(layer, square, tile), slots)

    def cache(self, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
        keys, size = keys_of(self.schedule, self.inputs, self.outputs, layer, task), self.schedule.keys_per_slot

        @pl.loop(0, keys.slots)
        def _(index: jax.Array) -> None:
            part = keys.head, pl.ds(pl.multiple_of(keys.start + index * size, 8), size)
            self._load(slots + index, self.outputs.keys.at[part], self.outputs.values.at[part])

        return slots + keys.slots

    def head(self, layer: Any, first: jax.Array, slots: jax.Array) -> jax.Array:
        def turn(index: jax.Array, slots: jax.Array) -> jax.Array:
            top = (first + index * self.schedule.blocks) * self.schedule.outputs
            return self._rows(self.head_multiplier, self.inputs.head, top, slots)

        return lax.fori_loop(0, self.schedule.turns(first, self.schedule.vocab_tiles), turn, slots)

    def finish(self, slots: jax.Array) -> None:
        """Observes the barriers' last phases, as every waiter must."""

        @pl.loop(jnp.maximum(slots - self.in_flight, 0), slots)
        def _(slot: jax.Array) -> None:
            self.ring.wait(slot)

        self.ring.drain(slots)

    def _load(self, slot: jax.Array, *tiles: Ref) -> None:
        """A few slots in flight fill the memory bus. More only lengthen the queues that the exchanges wait in."""

        @pl.when(slot >= self.in_flight)
        def _() -> None:
            self.ring.wait(slot - self.in_flight)

        self.ring.load(slot, *tiles)

    def _rows(self, multiplier: Multiplier, matrix: Ref, top: jax.Array, slots: jax.Array) -> jax.Array:
        """Streams one task's rows of a matrix, from `top` on."""

        @pl.loop(0, multiplier.slots)
        def _(index: jax.Array) -> None:
            self._load(slots + index, *(multiplier.source(matrix, top, 2 * index + half) for half in range(2)))

        return slots + multiplier.slots
