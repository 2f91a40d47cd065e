"""Attention's gradients in Triton. Each kernel makes the weights again from the saved log-sum-exp.

With weights p = exp(scale * q k^T - lse), and baseline = sum(d_out * out) - d_lse for each query:

    d_scores = p * (d_out v^T - baseline),  dq = scale * d_scores k,  dk = scale * d_scores^T q,  dv = p^T d_out

One kernel sums over keys and the other over queries. Neither needs atomics, so every run gives the same bits.
"""

import triton
import triton.language as tl

from pallas_kernels.attention import triton_tiles as tiles
from pallas_kernels.attention.call import Mask, Operands, Result, Window


def backward(
    operands: Operands, mask: Mask, result: Result, cotangent: Result, *, window: Window, scale: float
) -> Operands:
    (q, k, v), call = operands.sources, (operands, mask, window, scale)
    shared = dict(lse=result.lse, d_out=cotangent.out.astype(q.dtype))
    inputs = dict(shared, out=result.out, d_lse=cotangent.lse)
    dq, baselines = tiles.launch(attention_dq, "dq", *call, inputs, outputs=dict(dq=q, baselines=result.lse))
    # A packed gradient is one array, of which the second kernel fills what the first has left.
    dk, dv = tiles.launch(
        *(attention_dkv, "dkv", *call, dict(shared, baselines=baselines, begun=dq if operands.packed else None)),
        outputs=dict(dk=k, dv=None if operands.packed else v),
        in_place={"begun": "dk"} if operands.packed else None,
    )
    return Operands((dk,) if operands.packed else (dq, dk, dv))


@triton.jit
def attention_dq(
    q: tl.tensor, k: tl.tensor, v: tl.tensor,
    q_lengths: tl.tensor, kv_lengths: tl.tensor, segment_ids: tl.tensor, reach: tl.tensor,
    lse: tl.tensor, d_out: tl.tensor, out: tl.tensor, d_lse: tl.tensor,
    dq: tl.tensor, baselines: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, left: tl.tensor, right: tl.tensor, scale: tl.tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    row, head, block = tiles.place(queries, plan.heads, plan, True)
    q_length, kv_length = tl.load(q_lengths + row), tl.load(kv_lengths + row)
    band = tiles.band_of(block, q_length, kv_length, kv_length - q_length - left, kv_length - q_length + right, plan)
    if reach is not None:
        band = tiles.within_segments(band, reach, row, queries, plan)
    kv_at = row * keys * plan.kv_stride + head // (plan.heads // plan.kv_heads) * plan.dim
    k, v = k + kv_at + plan.k_first * plan.dim, v + kv_at + plan.v_first * plan.dim
    q_at, out_at = row * queries * plan.q_stride + head * plan.dim, (row * queries * plan.heads + head) * plan.dim
    q_tile = tiles.load(q + q_at, band.start, q_length, plan.own, plan.q_stride, plan)
    d_out_tile = tiles.load(d_out + out_at, band.start, q_length, plan.own, plan.heads * plan.dim, plan)
    out_tile = tiles.load(out + out_at, band.start, q_length, plan.own, plan.heads * plan.dim, plan)

    own = band.start + tl.arange(0, plan.own)
    own_at = (row * plan.heads + head) * queries + own
    logs = tl.load(lse + own_at, own < q_length, 0) * tiles.LOG2_E
    baseline = tl.sum(d_out_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    if d_lse is not None:
        baseline -= tl.load(d_lse + own_at, own < q_length, 0)
    baseline = tl.where(logs == -float("inf"), 0, baseline)  # a query that sees no key passes nothing back
    tl.store(baselines + own_at, baseline, own < queries)

    total = tl.zeros((plan.own, plan.width), tl.float32)
    for edge in tl.static_range(2):
        for step in range(tiles.steps(band, edge)):
            start = tiles.start_of(band, step, edge, plan)
            k_tile = tiles.load(k, start, kv_length if edge else None, plan.other, plan.kv_stride, plan)
            v_tile = tiles.load(v, start, kv_length if edge else None, plan.other, plan.kv_stride, plan)
            weights = tl.exp2(tl.dot(q_tile, k_tile.T) * (scale * tiles.LOG2_E) - logs[:, None])
            d_scores = weights * (tl.dot(d_out_tile, v_tile.T) - baseline[:, None])
            if edge:
                d_scores = tl.where(tiles.visible(band, start, segment_ids, row * keys, plan), d_scores, 0)
            total = tl.dot(d_scores.to(k_tile.dtype), k_tile, total)
    tiles.store(dq + q_at, total * scale, band, queries, plan.q_stride, plan)


@triton.jit
def attention_dkv(
    q: tl.tensor, k: tl.tensor, v: tl.tensor,
    q_lengths: tl.tensor, kv_lengths: tl.tensor, segment_ids: tl.tensor, reach: tl.tensor,
    lse: tl.tensor, d_out: tl.tensor, baselines: tl.tensor, begun: tl.tensor,
    dk: tl.tensor, dv: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, left: tl.tensor, right: tl.tensor, scale: tl.tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    """Its scores are transposed, [keys, queries], so that they are the left operand of both sums as they stand."""
    row, kv_head, block = tiles.place(keys, plan.kv_heads, plan, False)
    q_length, kv_length = tl.load(q_lengths + row), tl.load(kv_lengths + row)
    band = tiles.band_of(block, kv_length, q_length, q_length - kv_length - right, q_length - kv_length + left, plan)
    if reach is not None:
        band = tiles.within_segments(band, reach, row, keys, plan)
    kv_at = row * keys * plan.kv_stride + kv_head * plan.dim
    k_at, v_at = kv_at + plan.k_first * plan.dim, kv_at + plan.v_first * plan.dim
    k_tile = tiles.load(k + k_at, band.start, kv_length, plan.own, plan.kv_stride, plan)
    v_tile = tiles.load(v + v_at, band.start, kv_length, plan.own, plan.kv_stride, plan)

    k_total = tl.zeros((plan.own, plan.width), tl.float32)
    v_total = tl.zeros((plan.own, plan.width), tl.float32)
    group: tl.constexpr = plan.heads // plan.kv_heads
    for member in range(group):
        head = kv_head * group + member
        q_head = q + row * queries * plan.q_stride + head * plan.dim
        d_out_head = d_out + (row * queries * plan.heads + head) * plan.dim
        head_at = (row * plan.heads + head) * queries
        for edge in tl.static_range(2):
            for step in range(tiles.steps(band, edge)):
                start = tiles.start_of(band, step, edge, plan)
                q_tile = tiles.load(q_head, start, q_length if edge else None, plan.other, plan.q_stride, plan)
                d_out_tile = tiles.load(
                    d_out_head, start, q_length if edge else None, plan.other, plan.heads * plan.dim, plan
                )
                other = start + tl.arange(0, plan.other)
                logs = tl.load(lse + head_at + other, other < q_length, 0) * tiles.LOG2_E
                baseline = tl.load(baselines + head_at + other, other < q_length, 0)
                weights = tl.exp2(tl.dot(k_tile, q_tile.T) * (scale * tiles.LOG2_E) - logs[None, :])
                if edge:
                    weights = tl.where(tiles.visible(band, start, segment_ids, row * keys, plan), weights, 0)
                v_total = tl.dot(weights.to(q_tile.dtype), d_out_tile, v_total)
                d_scores = weights * (tl.dot(v_tile, d_out_tile.T) - baseline[None, :])
                k_total = tl.dot(d_scores.to(q_tile.dtype), q_tile, k_total)
    tiles.store(dk + k_at, k_total * scale, band, keys, plan.kv_stride, plan)
    tiles.store((dk if dv is None else dv) + v_at, v_total, band, keys, plan.kv_stride, plan)
