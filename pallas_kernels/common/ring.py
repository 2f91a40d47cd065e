"""A ring of shared-memory buffers that one warpgroup fills by TMA and others read."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.mosaic import Ref, axis, rem


class Ring(NamedTuple):
    """Step n uses slot n % stages. Every reader must `wait` for and `release` every step, in order.

    Readers that share the steps out take a lane each instead, and a step is loaded in its reader's lane.
    """

    smem: Ref  # [stages, ...]
    filled: Ref  # a barrier a slot, for each lane: a waiter may not miss a phase
    emptied: Ref
    lane: jax.Array | None = None

    @classmethod
    def scratch(cls, smem: Any, *, readers: int, copies: int = 1, lanes: int = 1, peers: str | None = None) -> "Ring":
        """The scratch types of a ring over `smem`, a `plgpu.SMEM` [stages, ...], filled by `copies` TMAs a step.

        With `peers`, the name of a cluster axis, a slot is free only once every block of the cluster has released it.
        """
        filled = plgpu.Barrier(num_arrivals=copies, num_barriers=lanes * smem.shape[0])
        barrier: Any = plgpu.Barrier
        if peers:
            barrier = functools.partial(plgpu.ClusterBarrier, collective_axes=(axis(peers),))
        return cls(smem, filled, barrier(num_arrivals=readers, num_barriers=smem.shape[0]))

    def in_lane(self, lane: jax.Array) -> "Ring":
        return self._replace(lane=lane)

    def _slot(self, step: jax.Array) -> jax.Array:
        return rem(step, self.smem.shape[0])

    def _filled(self, slot: jax.Array) -> Ref:
        return self.filled.at[slot if self.lane is None else self.lane * self.smem.shape[0] + slot]

    def claim(self, step: jax.Array) -> Ref:
        """The producer waits until the step's slot is free, and gets it."""
        slot = self._slot(step)
        pl.when(step >= self.smem.shape[0])(lambda: plgpu.barrier_wait(self.emptied.at[slot]))
        return self.smem.at[slot]

    def load(self, step: jax.Array, *sources: Ref, peers: str | None = None) -> None:
        """The producer starts to fill the step's slot from global memory. Several sources go one below another.

        With `peers`, all but the first are the same in every block of the cluster, which reads them once between them.
        """
        smem, filled = self.claim(step), self._filled(self._slot(step))
        for index, source in enumerate(sources):
            rows = pl.ds(sum(above.shape[0] for above in sources[:index]), source.shape[0])
            destination = smem if len(sources) == 1 else smem.at[rows]
            shared_by = axis(peers) if peers and index else None
            plgpu.copy_gmem_to_smem(source, destination, filled, collective_axes=shared_by)

    def publish(self, step: jax.Array) -> None:
        """The producer hands over a slot that it claimed and filled by itself."""
        plgpu.barrier_arrive(self._filled(self._slot(step)))

    def drain(self, steps: jax.Array) -> None:
        """The producer waits for the last releases: a barrier may not end with a phase that nobody observed."""

        @pl.loop(jnp.maximum(steps - self.smem.shape[0], 0), steps)
        def _(step: jax.Array) -> None:
            plgpu.barrier_wait(self.emptied.at[self._slot(step)])

    def wait(self, step: jax.Array) -> Ref:
        """A reader waits until the step's slot is full, and gets it."""
        slot = self._slot(step)
        plgpu.barrier_wait(self._filled(slot))
        return self.smem.at[slot]

    def release(self, step: jax.Array) -> None:
        plgpu.barrier_arrive(self.emptied.at[self._slot(step)])

    def matmul(self, first: jax.Array, steps: int, a_rows: Any, b_rows: Any) -> jax.Array:
        """A reader's main loop: the float32 sum of a b^T over `steps` steps. a and b are `pl.ds` rows of a slot."""

        def accumulate(acc: Ref) -> jax.Array:
            @pl.loop(first, first + steps)
            def _(step: jax.Array) -> None:
                slot = self.wait(step)
                plgpu.wgmma(acc, slot.at[a_rows], slot.at[b_rows].transpose((1, 0)))
                plgpu.wgmma_wait(1)  # this product stays in flight, and the one before is done with its slot
                pl.when(step > first)(lambda: self.release(step - 1))

            return acc[...]

        product = pl.run_scoped(accumulate, plgpu.ACC((a_rows.size, b_rows.size), jnp.float32))
        self.release(first + steps - 1)
        return product
