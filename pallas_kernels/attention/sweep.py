"""One consumer's walk along the keys, under an online softmax. Scores are in base 2."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import fp8, product
from pallas_kernels.attention.pipeline import Work
from pallas_kernels.attention.rescale import rescaled
from pallas_kernels.mosaic import NO_SCORE, PER_ROW, TILE, WGMMA_ROWS, Ref, along_rows, filled

# A row's top moves only when a score passes it by this much, so that its sums seldom have to be rescaled.
_SLACK = 8


class Softmax(NamedTuple):
    """The state of 64 queries."""

    top: jax.Array  # [64]: within _SLACK of the largest score so far
    total: jax.Array  # [64, 8]: sums of 2 ** (score - top), left in their threads until the end
    mixed: jax.Array  # [64, dim]: the values under those weights

    @classmethod
    def empty(cls, dim: int) -> "Softmax":
        sums = (filled((WGMMA_ROWS, width), 0, TILE) for width in (8, dim))
        return cls(filled((WGMMA_ROWS,), NO_SCORE, PER_ROW), *sums)


class _Weighed(NamedTuple):
    """A block of keys."""

    weights: jax.Array  # [64, block_kv]
    total: jax.Array | None  # [64, 8]: of the weights. In fp8 the tensor cores add them up, when they are mixed in.
    top: jax.Array  # [64]: the new top
    shrink: jax.Array  # [64]: what the earlier sums must be multiplied by, to go with it


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Each block's softmax runs while the tensor cores mix in the values of the block before.

    Block n is at step `base + n` of the rings.
    """

    work: Work
    scale: Any  # from a product to a score
    base: jax.Array

    def run(self, first: jax.Array, end: jax.Array) -> Softmax:
        empty = Softmax.empty(self.work.held[0].shape[1])

        def some() -> Softmax:
            weights, total, top, _ = self._weigh(self._start_scores(first), first, empty.top, later=0)
            carry = self._as_operand(weights), Softmax(top, empty.total if total is None else total, empty.mixed)
            weights, state = lax.fori_loop(first + 1, end, self._step, carry)
            self.work.release_held()
            return self._mix(end - 1, weights, state, meanwhile=lambda _: None)[0]

        def none() -> Softmax:
            self.work.release_held()
            return empty

        return lax.cond(end > first, some, none)

    def _step(self, block: jax.Array, carry: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
        earlier, state = carry
        weigh = functools.partial(self._weigh, self._start_scores(block), block, state.top)
        state, new = self._mix(block - 1, earlier, state, meanwhile=weigh)
        total = state.total * along_rows(new.shrink, state.total.shape)
        total = total if new.total is None else total + new.total
        weights = self._as_operand(new.weights)
        return weights, Softmax(new.top, total, rescaled(state.mixed, new.shrink, self.work.interpret))

    def _start_scores(self, block: jax.Array) -> jax.Array:
        # q stays in shared memory. Given it in registers, ptxas can reuse them while q is still live.
        return product.start(self.work.held[0], self.work.streamed[0].wait(self.base + block), self.work.interpret)

    def _weigh(self, scores: jax.Array, block: jax.Array, top: jax.Array, later: int) -> _Weighed:
        """Finishes the scores, and leaves running the `later` products that were started after them."""
        slack, gain = (fp8.SLACK, fp8.LOG2_GAIN) if self._is_fp8 else (_SLACK, 0)

        def weigh(scores: jax.Array) -> _Weighed:
            largest = _fold(jnp.maximum, scores).max(axis=1) * self.scale
            new_top = jnp.where(largest > top + slack, largest, top)
            weights = jnp.exp2(scores * self.scale - along_rows(new_top - gain, scores.shape))
            return _Weighed(
                weights, None if self._is_fp8 else _fold(operator.add, weights), new_top, jnp.exp2(top - new_top)
            )

        scores = product.finish(scores, later, self.work.interpret)
        self.work.streamed[0].release(self.base + block)
        return self.work.tile.masked(scores, block, weigh)

    def _mix[T](
        self, block: jax.Array, weights: jax.Array, state: Softmax, meanwhile: Callable[[int], T]
    ) -> tuple[Softmax, T]:
        """Adds a block's values to the state. `meanwhile` gets the number of products that it runs under."""
        values, interpret, dim = self.work.streamed[1], self.work.interpret, state.mixed.shape[1]

        def multiply(mixed_acc: Ref, total_acc: Ref = None) -> tuple[Softmax, T]:
            if not interpret:  # the interpreter cannot write to an accumulator, so it adds afterwards
                mixed_acc[...] = state.mixed
            v_smem = values.wait(self.base + block)
            if self._is_fp8:  # The total starts from zero, as fp8's accumulation would round small weights away.
                plgpu.wgmma(mixed_acc, weights, v_smem.at[pl.ds(0, dim)].transpose((1, 0)))
                plgpu.wgmma(total_acc, weights, v_smem.at[pl.ds(dim, fp8.EIGHTHS)].transpose((1, 0)))
            else:
                plgpu.wgmma(mixed_acc, weights, v_smem)
            result = meanwhile(len(sums))
            mixed = mixed_acc[...] + state.mixed if interpret else mixed_acc[...]
            return Softmax(state.top, state.total + total_acc[...] if self._is_fp8 else state.total, mixed), result

        sums = (state.mixed, state.total) if self._is_fp8 else (state.mixed,)
        results = pl.run_scoped(multiply, *(plgpu.ACC((WGMMA_ROWS, array.shape[1]), jnp.float32) for array in sums))
        values.release(self.base + block)
        return results

    def _as_operand(self, weights: jax.Array) -> jax.Array:
        return fp8.as_operand(weights, self.work.interpret) if self._is_fp8 else weights.astype(self.work.held[0].dtype)

    @property
    def _is_fp8(self) -> bool:
        return self.work.held[0].dtype == fp8.DTYPE


def _fold(combine: Callable[[Any, Any], Any], x: jax.Array) -> jax.Array:
    """[64, 8n] -> [64, 8], which takes no exchange between threads."""
    while x.shape[1] % 16 == 0:
        x = combine(x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :])
    return functools.reduce(combine, (x[:, left : left + 8] for left in range(0, x.shape[1], 8)))
