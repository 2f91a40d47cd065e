"""Flash attention backward for Hopper, as two kernels.

With weights p = exp(score - lse), the scores' gradient is ds = p (d_out v^T - delta), where delta = d_out . out. One
kernel holds queries and sums dq = ds k. The other holds keys, and sums dk = ds^T q and dv = p^T d_out. Each computes p
and ds for itself. That is seven products where five would do, but nothing is added up across blocks: there are no
atomics and no float32 copy of dq, and the same inputs always give the same bits.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.attention import arrays, product
from pallas_kernels.attention.arrays import Heads, TokensLast
from pallas_kernels.attention.call import Mask, Operands, Result, Window
from pallas_kernels.attention.pipeline import Pipeline, Work, repeat_times
from pallas_kernels.attention.tuning import Tuning, tuning_for
from pallas_kernels.mosaic import PER_COLUMN, PER_ROW, TILE, WGMMA_ROWS, Ref, along_columns, along_rows, filled

_WIDEST_WITH_BOTH = 128  # registers hold the sums of both dk and dv up to this dim
_KEYS, _VALUES = 0, 1


def _weights_and_slopes(
    work: Work, scale: float, block: jax.Array, streamed: list[Ref], statistic: Callable[[int], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """(p, ds), each [64, block_kv], for the held (q, d_out) against streamed (k, v), or the other way round.

    `statistic(0)` is the lse in base 2 and `statistic(1)` delta, spread to that shape.
    """
    scores, slopes = (product.start(*pair, work.interpret) for pair in zip(work.held, streamed, strict=True))
    scores = product.finish(scores, 1, work.interpret)  # the exponentials run under the second product
    weights = work.tile.masked(scores, block, lambda s: jnp.exp2(s * (scale * mosaic.LOG2_E) - statistic(0)))
    return weights, weights * (product.finish(slopes, 0, work.interpret) - statistic(1))


def _sum_over_blocks(work: Work, repeats: int, count: int, add: Callable[..., None]) -> tuple[jax.Array, ...]:
    """Calls `add(block, the streamed slots, *accumulators)` on every visible block -> `count` sums [64, dim]."""

    def step(base: jax.Array, block: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        slots = [ring.wait(base + block) for ring in work.streamed]
        sums = pl.run_state(lambda accs: add(block, slots, *accs))(tuple(map(plgpu.ACC.init, sums)))
        for ring in work.streamed:
            ring.release(base + block)
        return sums

    def sweep(repeat: Any, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return work.sweep(
            lambda first, end, base: lax.fori_loop(first, end, functools.partial(step, base), sums), repeat
        )

    sums = repeat_times(repeats, sweep, tuple(filled(work.held[0].shape, 0, TILE) for _ in range(count)))
    work.release_held()
    return sums


def _queries_gradient(scale: float, work: Work, statistics_ref: Ref, dq_ref: Ref) -> None:
    tile = work.tile
    mine = statistics_ref.at[tile.row, tile.head]
    statistics = [mosaic.load(mine.at[index, pl.ds(tile.start, tile.count)], PER_ROW) for index in range(2)]

    def statistic(index: int) -> jax.Array:
        return along_rows(statistics[index], (tile.count, tile.block_size))

    def add(block: jax.Array, slots: list[Ref], dq: Ref) -> None:
        _, slopes = _weights_and_slopes(work, scale, block, slots, statistic)
        plgpu.wgmma(dq, slopes.astype(dq_ref.dtype), slots[0])

    (dq,) = _sum_over_blocks(work, 1, 1, add)
    work.store(dq * scale, Heads(dq_ref, dq.shape[1]))


def _keys_gradients(scale: float, group: int, firsts: dict[int, int], work: Work, *refs: Ref) -> None:
    """Sums dk, dv or both: the keys of `firsts`, which gives the head of its array at which each begins."""
    tile = work.tile

    def add(block: jax.Array, slots: list[Ref], *sums: Ref) -> None:
        *q_and_d_out, statistics_smem = slots

        def statistic(index: int) -> jax.Array:
            return along_columns(mosaic.load(statistics_smem.at[index], PER_COLUMN), (tile.count, tile.block_size))

        weights, slopes = _weights_and_slopes(work, scale, block, q_and_d_out, statistic)
        lefts = [(slopes if side == _KEYS else weights).astype(refs[0].dtype) for side in firsts]
        for side, left, acc in zip(firsts, lefts, sums, strict=True):
            plgpu.wgmma(acc, left, q_and_d_out[side])
        plgpu.commit_smem()  # the statistics must have been read before TMA overwrites them

    sums = _sum_over_blocks(work, group, len(firsts), add)
    for (side, first), total, ref in zip(firsts.items(), sums, itertools.cycle(refs)):
        work.store(total * scale if side == _KEYS else total, Heads(ref, total.shape[1], first))


def _statistics(result: Result, cotangent: Result, multiple: int) -> jax.Array:
    """float32 [B, heads, 2, Tq padded]: each query's lse in base 2, and its delta. Zeros for one with no weights."""
    delta = (result.out.astype(jnp.float32) * cotangent.out.astype(jnp.float32)).sum(-1)
    # A flat vector has only one layout. XLA would otherwise transpose the whole cotangent, not just these sums.
    delta = lax.optimization_barrier(delta.ravel()).reshape(delta.shape).swapaxes(1, 2)
    if cotangent.lse is not None:
        delta -= cotangent.lse
    assert result.lse is not None
    both = jnp.stack([result.lse * mosaic.LOG2_E, delta], axis=2)
    return mosaic.pad_to_multiples(jnp.where(result.lse[:, :, None] == -jnp.inf, 0, both), 1, 1, 1, multiple)


def backward(
    operands: Operands,
    mask: Mask,
    result: Result,
    cotangent: Result,
    *,
    window: Window,
    scale: float,
    interpret: bool,
    dq_tuning: Tuning | None = None,
    dkv_tuning: Tuning | None = None,
) -> Operands:
    """The gradients of q, k and v, packed if they are."""
    q, k, v = arrays.heads_of(operands)
    dtype, group = q.array.dtype, k.group
    d_out = Heads(arrays.flattened(cotangent.out.astype(dtype), q.dim), q.dim)
    for_q = dq_tuning or tuning_for("dq", q.dim, k.array.shape[1], window)
    for_kv = dkv_tuning or tuning_for("dkv", q.dim, q.array.shape[1], window)
    statistics = _statistics(result, cotangent, math.lcm(for_q.consumers * WGMMA_ROWS, for_kv.block_kv))

    def summed(*operands: Heads) -> list[Any]:
        return [dataclasses.replace(heads, summed=True) for heads in operands]

    def like(heads: Heads) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(heads.array.shape, dtype)

    dq = Pipeline([q, d_out], summed(k, v), mask, window, operands.heads, for_q, interpret).run(
        functools.partial(_queries_gradient, scale),
        statistics,
        out_type=like(q),
        name="flash_attention_dq",
        out_dtype=dtype,
    )
    mirrored = Pipeline(
        held=[dataclasses.replace(heads, group=1) for heads in (k, v)],
        streamed=[*summed(q, d_out), TokensLast(statistics)],
        mask=Mask(mask.kv_lengths, mask.q_lengths, mask.segment_ids),
        window=(window[1], window[0]),
        heads=operands.kv_heads,
        tuning=for_kv,
        interpret=interpret,
        repeats=group,
    )
    gradients = [dq]
    for sides in [(_KEYS, _VALUES)] if q.dim <= _WIDEST_WITH_BOTH else [(_KEYS,), (_VALUES,)]:
        consume = functools.partial(_keys_gradients, scale, group, {side: (k, v)[side].first for side in sides})
        run = functools.partial(mirrored.run, consume, name="flash_attention_dkv", out_dtype=dtype)
        if operands.packed:  # dq fills only a third of its array, and this kernel the rest, in place
            run(dqkv := jax.new_ref(gradients[0]), out_type=[])
            gradients = [jax.freeze(dqkv)]
        else:
            gradients += run(out_type=[like(k)] * len(sides))
    return Operands(tuple(arrays.unflattened(g, a.shape) for g, a in zip(gradients, operands.arrays, strict=True)))
