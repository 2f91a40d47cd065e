"""Flash attention forward for Hopper: keys and values stream past a tile of queries, under an online softmax."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.attention import arrays, fp8, product
from pallas_kernels.attention.arrays import Heads, TokensLast
from pallas_kernels.attention.call import Factors, Mask, Operands, Result, Window
from pallas_kernels.attention.pipeline import Pipeline, Work
from pallas_kernels.attention.tuning import Tuning, tuning_for
from pallas_kernels.mosaic import NO_SCORE, PER_ROW, TILE, WGMMA_ROWS, Ref, along_rows, filled

_WIDEST = 256


def unsupported(q: jax.Array, scale: float, backend: object, out_dtype: DTypeLike) -> str | None:
    if q.size == 0:
        return "the arrays are empty"
    if q.shape[-1] > _WIDEST:
        return f"the kernel takes head dims up to {_WIDEST}, not {q.shape[-1]}"
    if not scale > 0:
        return f"the kernel takes a positive scale, not {scale}"
    if backend == "interpret" and jax.__version_info__ < (0, 12):
        return f"the interpreter of JAX {jax.__version__} cannot multiply from registers, as that of 0.12 can"
    operands = fp8.DTYPE, *mosaic.HALF_FLOATS
    return mosaic.unsupported_dtype(operands, q.dtype) or mosaic.unsupported_dtype(mosaic.FLOATS, out_dtype)


class _Softmax(NamedTuple):
    """The online softmax of 64 queries. Scores are in base 2."""

    top: jax.Array  # [64]: the largest score so far
    total: jax.Array  # [64, 8]: sums of 2 ** (score - top), left in their threads until the end
    mixed: jax.Array  # [64, dim]: the values under those weights

    @classmethod
    def empty(cls, dim: int) -> "_Softmax":
        sums = (filled((WGMMA_ROWS, width), 0, TILE) for width in (8, dim))
        return cls(filled((WGMMA_ROWS,), NO_SCORE, PER_ROW), *sums)


@dataclasses.dataclass(frozen=True)
class _Attender:
    """One consumer's walk along the keys. Block n is at step `base + n` of the rings."""

    work: Work
    scale: Any  # from a product to a score in base 2
    base: jax.Array

    @property
    def is_fp8(self) -> bool:
        return self.work.held[0].dtype == fp8.DTYPE

    def as_operand(self, weights: jax.Array) -> jax.Array:
        return fp8.as_operand(weights, self.work.interpret) if self.is_fp8 else weights.astype(self.work.held[0].dtype)

    def run(self, first: jax.Array, end: jax.Array) -> _Softmax:
        """Each block's softmax runs while the tensor cores mix in the values of the block before."""
        empty = _Softmax.empty(self.work.held[0].shape[1])

        def some() -> _Softmax:
            weights, top, total, _ = self._weigh(self._score(first, None), first, empty.top, empty.total)
            carry = self.as_operand(weights), _Softmax(top, total, empty.mixed)
            weights, state = lax.fori_loop(first + 1, end, self._step, carry)
            self.work.release_held()
            mixed = pl.run_state(lambda acc: self._mix(acc, weights, end - 1))(plgpu.ACC.init(state.mixed))
            self.work.streamed[1].release(self.base + end - 1)
            return state._replace(mixed=mixed)

        def none() -> _Softmax:
            self.work.release_held()
            return empty

        return lax.cond(end > first, some, none)

    def _step(self, block: jax.Array, carry: tuple[jax.Array, _Softmax]) -> tuple[jax.Array, _Softmax]:
        earlier, state = carry

        def overlapped(acc: Ref) -> tuple[jax.Array, ...]:
            if not self.work.interpret:  # the interpreter cannot write to an accumulator, so it adds afterwards
                acc[...] = state.mixed
            scores = self._score(block, lambda: self._mix(acc, earlier, block - 1))
            weighed = self._weigh(scores, block, state.top, state.total)
            return *weighed, acc[...] + state.mixed if self.work.interpret else acc[...]

        acc = plgpu.ACC((WGMMA_ROWS, state.mixed.shape[1]), jnp.float32)
        weights, top, total, shrink, mixed = pl.run_scoped(overlapped, acc)
        self.work.streamed[1].release(self.base + block - 1)
        return self.as_operand(weights), _Softmax(top, total, mixed * along_rows(shrink, mixed.shape))

    def _score(self, block: jax.Array, then: Callable[[], None] | None) -> jax.Array:
        """q k^T [64, block_kv]. The product that `then` starts is left running."""
        keys = self.work.streamed[0]
        k_smem = keys.wait(self.base + block)
        with self.work.turn():
            # q stays in shared memory. Given it in registers, ptxas can reuse them while q is still live.
            scores = product.start(self.work.held[0], k_smem, self.work.interpret)
            if then:
                then()
        scores = product.finish(scores, 1 if then else 0, self.work.interpret)
        keys.release(self.base + block)
        return scores

    def _weigh(self, scores: jax.Array, block: jax.Array, top: jax.Array, total: jax.Array) -> tuple[jax.Array, ...]:
        """-> (weights [64, block_kv], the new top, the new total, what the earlier sums shrink by)."""

        def weigh(scores: jax.Array) -> tuple[jax.Array, ...]:
            new_top = jnp.maximum(top, _fold(jnp.maximum, scores).max(axis=1) * self.scale)
            shift = new_top - fp8.LOG2_GAIN if self.is_fp8 else new_top
            weights = jnp.exp2(scores * self.scale - along_rows(shift, scores.shape))
            shrink = jnp.exp2(top - new_top)
            return weights, new_top, total * along_rows(shrink, total.shape) + _fold(operator.add, weights), shrink

        return self.work.tile.masked(scores, block, weigh)

    def _mix(self, acc: Ref, weights: jax.Array, block: jax.Array) -> None:
        v_smem = self.work.streamed[1].wait(self.base + block)
        plgpu.wgmma(acc, weights, v_smem.transpose((1, 0)) if self.is_fp8 else v_smem)


def _fold(combine: Callable[[Any, Any], Any], x: jax.Array) -> jax.Array:
    """[64, 8n] -> [64, 8], which takes no exchange between threads."""
    while x.shape[1] % 16 == 0:
        x = combine(x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :])
    return functools.reduce(combine, (x[:, left : left + 8] for left in range(0, x.shape[1], 8)))


def _attend(scale: float, work: Work, factors: Factors | None, out: Ref, lse: Ref | None = None) -> None:
    tile, q_smem = work.tile, work.held[0]
    is_fp8 = q_smem.dtype == fp8.DTYPE
    score_factor, value_factor = (1.0, 1.0) if factors is None else (ref[tile.row, tile.head] for ref in factors)
    attender = functools.partial(_Attender, work, scale * mosaic.LOG2_E * score_factor)
    top, totals, mixed = work.sweep(lambda first, end, base: attender(base).run(first, end))

    total = totals.sum(axis=1)
    normalised = mixed * along_rows(jnp.where(total == 0, 0.0, value_factor / total), mixed.shape)
    work.store(normalised, Heads(out, q_smem.shape[1]))
    if lse is not None:
        log2_total = jnp.log2(total) + (top - fp8.LOG2_GAIN if is_fp8 else top)
        work.store_vector(jnp.where(tile.is_live(total.shape), log2_total * math.log(2), -jnp.inf), lse)


def forward(
    operands: Operands,
    mask: Mask,
    factors: Factors | None,
    *,
    window: Window,
    scale: float,
    with_lse: bool,
    out_dtype: DTypeLike,
    interpret: bool,
    tuning: Tuning | None = None,
) -> Result:
    """The kernel for `reference.forward`."""
    first = operands.arrays[0]
    (batch, length, _, true_dim), heads, dim = first.shape, operands.heads, arrays.padded_dim(first)
    q, k, v = arrays.heads_of(operands)
    values: Heads | TokensLast = dataclasses.replace(v, summed=True)
    if is_fp8 := first.dtype == fp8.DTYPE:
        values = fp8.transposed_values(v, operands.kv_heads, mask.kv_lengths, interpret)
    tuning = tuning or tuning_for("fp8" if is_fp8 else "forward", dim, k.array.shape[1], window)

    out_type = [jax.ShapeDtypeStruct((batch, q.array.shape[1], heads * dim), out_dtype)]
    if with_lse:  # a contiguous store, unlike one of a tile, is not cut off at the end of its row
        tile = tuning.consumers * WGMMA_ROWS
        out_type.append(jax.ShapeDtypeStruct((batch, heads, length + -length % tile), jnp.float32))
    out, *lse = Pipeline([q], [k, values], mask, window, heads, tuning, interpret).run(
        functools.partial(_attend, scale),
        factors,
        out_type=out_type,
        out_dtype=out_dtype,
        name="flash_attention",
    )
    return Result(arrays.unflattened(out, (batch, length, heads, true_dim)), lse[0][..., :length] if lse else None)
