"""Flash attention backward for Hopper, as two kernels.

With weights p = exp(score - lse), the scores' gradient is ds = p (d_out v^T - delta), where delta = d_out . out. One
kernel keeps queries resident and sums dq = ds k. The other keeps keys, and sums dk = ds^T q and dv = p^T d_out. Each
computes p and ds for itself. That is seven products where five would do, but nothing is added up across blocks: there
are no atomics and no float32 copy of dq, and the same inputs always give the same bits.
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

from pallas_kernels.common import mosaic
from pallas_kernels.common.dispatch import in_place
from pallas_kernels.common.mosaic import PER_COLUMN, PER_ROW, TILE, Ref, along_columns, along_rows, filled
from pallas_kernels.ops.attention import pipeline, ptx
from pallas_kernels.ops.attention.pipeline import Heads, Pipeline, TokensLast, WorkTile, flattened, unflattened
from pallas_kernels.ops.attention.reference import Mask, Operands, Result
from pallas_kernels.ops.attention.schedule import Tuning, tuning_for

_WIDEST_WITH_BOTH = 128  # registers hold the sums of both dk and dv up to this dim
_MOST_WITH_OUT = 128 * 64  # elements in a tile of queries
_KEYS, _VALUES = 0, 1


def backward(
    operands: Operands, mask: Mask, result: Result, cotangent: Result,
    *, scale: float, interpret: bool, dq_tuning: Tuning | None = None, dkv_tuning: Tuning | None = None,
) -> Operands:  # fmt: skip
    """The gradients of q, k and v, fused if they are."""
    q, k, v = Heads.of(operands)
    dtype, group = q.array.dtype, k.group
    q_type, kv_type = (jax.ShapeDtypeStruct(heads.array.shape, dtype) for heads in (q, k))
    d_out = Heads(flattened(cotangent.out.astype(dtype), q.dim), q.dim)
    for_q = dq_tuning or tuning_for("dq", q.dim, k.array.shape[1], mask.window)
    for_kv = dkv_tuning or tuning_for("dkv", q.dim, q.array.shape[1], mask.window)
    multiple = math.lcm(for_q.tile, for_kv.block_kv)
    # Where shared memory has room for `out` too, the dq kernel sums delta, which saves a pass over both.
    sums_delta = for_q.tile * q.dim <= _MOST_WITH_OUT and result.out.dtype == dtype
    out = [Heads(flattened(result.out, q.dim), q.dim)] if sums_delta else []
    statistics = _statistics(result, cotangent, None if sums_delta else _delta(result, cotangent), multiple)
    delta_type = [jax.ShapeDtypeStruct(statistics[:, :, 1].shape, jnp.float32)] if sums_delta else []

    by_queries = Pipeline([q, d_out, *out], [k.zero_padded(), v.zero_padded()], mask, operands.heads, for_q, interpret)
    dq, *delta = by_queries.run(
        functools.partial(_dq, scale),
        statistics,
        out_type=[q_type, *delta_type],
        out_dtype=dtype,
        name="flash_attention_dq",
    )
    if sums_delta:
        statistics = _statistics(result, cotangent, delta[0][..., : result.out.shape[1]], multiple)
    resident = [dataclasses.replace(heads, group=1) for heads in (k, v)]
    streamed = [q.zero_padded(), d_out.zero_padded(), TokensLast(statistics)]
    transposed = Pipeline(resident, streamed, mask.transposed(), operands.kv_heads, for_kv, interpret, repeats=group)
    gradients = [dq]
    for sides in [(_KEYS, _VALUES)] if q.dim <= _WIDEST_WITH_BOTH else [(_KEYS,), (_VALUES,)]:
        consume = functools.partial(_dkv, scale, group, {side: (k, v)[side].first for side in sides})
        run = functools.partial(transposed.run, consume, out_dtype=dtype, name="flash_attention_dkv")
        if operands.fused:  # dq fills only the first heads of its array, and this kernel the rest, in place
            run(dqkv := jax.new_ref(gradients[0]), out_type=[])
            gradients = [in_place(jax.freeze(dqkv))]
        else:
            gradients += run(out_type=[kv_type] * len(sides))
    return dataclasses.replace(operands, arrays=tuple(map(unflattened, gradients, map(jnp.shape, operands.arrays))))


def _delta(result: Result, cotangent: Result) -> jax.Array:
    """float32 [B, heads, Tq]."""
    delta = (result.out.astype(jnp.float32) * cotangent.out.astype(jnp.float32)).sum(-1)
    # A flat vector has only one layout. XLA would otherwise transpose the whole cotangent, not just these sums.
    return lax.optimization_barrier(delta.ravel()).reshape(delta.shape).swapaxes(1, 2)


def _statistics(result: Result, cotangent: Result, delta: jax.Array | None, multiple: int) -> jax.Array:
    """float32 [B, heads, 2, Tq padded]: each query's lse in base 2, and its delta less the lse's cotangent.

    Both are zeros for a query with no weights.
    """
    assert result.lse is not None
    delta = jnp.zeros_like(result.lse) if delta is None else delta
    if cotangent.lse is not None:
        delta -= cotangent.lse
    both = jnp.stack([result.lse * mosaic.LOG2_E, delta], axis=2)
    return mosaic.pad_to_multiples(jnp.where(result.lse[:, :, None] == -jnp.inf, 0, both), 1, 1, 1, multiple)


def _dq(scale: float, work: WorkTile, statistics_ref: Ref, dq_ref: Ref, delta_ref: Ref = None) -> None:
    tile, shape = work.tile, (work.tile.count, work.tile.block_kv)
    mine = statistics_ref.at[tile.row, tile.head]
    statistics = [mosaic.load(mine.at[index, pl.ds(tile.start, tile.count)], PER_ROW) for index in range(2)]
    if delta_ref is not None:
        d_out, out = (smem[...].astype(jnp.float32) for smem in work.resident[1:])
        statistics[1] += (delta := (d_out * out).sum(1))
        plgpu.commit_smem()  # both must have been read before TMA overwrites them

    def add(block: jax.Array, slots: list[Ref], dq: Ref) -> None:
        _, ds = _p_and_ds(work, scale, block, slots, lambda index: along_rows(statistics[index], shape))
        plgpu.wgmma(dq, ds.astype(dq_ref.dtype), slots[0])

    (dq,) = _sum_over_blocks(work, 1, 1, add)
    work.store(dq * scale, Heads(dq_ref, dq.shape[1]))
    if delta_ref is not None:
        work.store_vector(delta, delta_ref)


def _dkv(scale: float, group: int, firsts: dict[int, int], work: WorkTile, *refs: Ref) -> None:
    """Sums dk, dv or both: the keys of `firsts`, which gives the head of its array at which each begins."""
    shape = work.tile.count, work.tile.block_kv

    def add(block: jax.Array, slots: list[Ref], *sums: Ref) -> None:
        *q_and_d_out, statistics_smem = slots

        def statistic(index: int) -> jax.Array:
            return along_columns(mosaic.load(statistics_smem.at[index], PER_COLUMN), shape)

        p, ds = _p_and_ds(work, scale, block, q_and_d_out, statistic)
        lefts = [(ds if side == _KEYS else p).astype(refs[0].dtype) for side in firsts]
        for side, left, acc in zip(firsts, lefts, sums, strict=True):
            plgpu.wgmma(acc, left, q_and_d_out[side])
        plgpu.commit_smem()  # the statistics must have been read before TMA overwrites them

    sums = _sum_over_blocks(work, group, len(firsts), add)
    for (side, first), acc, ref in zip(firsts.items(), sums, itertools.cycle(refs)):
        work.store(acc * scale if side == _KEYS else acc, Heads(ref, acc.shape[1], first))


def _p_and_ds(
    work: WorkTile, scale: float, block: jax.Array, streamed: list[Ref], statistic: Callable[[int], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Each [64, block_kv], for the resident (q, d_out) against streamed (k, v), or the other way round.

    `statistic(0)` is the lse in base 2 and `statistic(1)` delta, spread to that shape.
    """
    scores, dp = (ptx.start_product(work.resident[index], streamed[index], work.interpret) for index in range(2))
    scores = ptx.finish_product(scores, 1, work.interpret)  # the exponentials run under the second product
    p = work.tile.masked(scores, block, lambda s: jnp.exp2(s * (scale * mosaic.LOG2_E) - statistic(0)))
    return p, p * (ptx.finish_product(dp, 0, work.interpret) - statistic(1))


def _sum_over_blocks(work: WorkTile, repeats: int, count: int, add: Callable[..., None]) -> tuple[jax.Array, ...]:
    """Calls `add(block, the streamed slots, *accumulators)` on every visible block -> `count` sums [64, dim]."""

    def step(base: jax.Array, block: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        slots = [ring.wait(base + block) for ring in work.streamed]
        sums = pl.run_state(lambda accs: add(block, slots, *accs))(tuple(map(plgpu.ACC.init, sums)))
        for ring in work.streamed:
            ring.release(base + block)
        return sums

    def one_head(repeat: Any, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return work.over_blocks(
            lambda first, end, base: lax.fori_loop(first, end, functools.partial(step, base), sums), repeat
        )

    sums = pipeline.repeat_times(
        repeats, one_head, tuple(filled(work.resident[0].shape, 0, TILE) for _ in range(count))
    )
    work.release_resident()
    return sums
