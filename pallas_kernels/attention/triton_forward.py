"""Flash attention in Triton: a program keeps a block of queries, and takes a running softmax over blocks of keys."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.attention import triton_tiles as tiles
from pallas_kernels.attention.call import Mask, Operands, Result, Window

_NO_SCORE = tl.constexpr(mosaic.NO_SCORE)


def forward(
    operands: Operands, mask: Mask, factors: None, *, window: Window, scale: float, with_lse: bool, out_dtype: DTypeLike
) -> Result:
    batch, queries, _, dim = operands.arrays[0].shape
    outputs = dict(
        out=jax.ShapeDtypeStruct((batch, queries, operands.heads, dim), out_dtype),
        lse=jax.ShapeDtypeStruct((batch, operands.heads, queries), jnp.float32) if with_lse else None,
    )
    return Result(*tiles.launch(attention_forward, "forward", operands, mask, window, scale, {}, outputs=outputs))


@triton.jit
def attention_forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor,
    q_lengths: tl.tensor, kv_lengths: tl.tensor, segment_ids: tl.tensor, reach: tl.tensor,
    out: tl.tensor, lse: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, left: tl.tensor, right: tl.tensor, scale: tl.tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    row, head, block = tiles.place(queries, plan.heads, plan, True)
    q_length, kv_length = tl.load(q_lengths + row), tl.load(kv_lengths + row)
    band = tiles.band_of(block, q_length, kv_length, kv_length - q_length - left, kv_length - q_length + right, plan)
    if reach is not None:
        band = tiles.within_segments(band, reach, row, queries, plan)
    kv_at = row * keys * plan.kv_stride + head // (plan.heads // plan.kv_heads) * plan.dim
    k, v = k + kv_at + plan.k_first * plan.dim, v + kv_at + plan.v_first * plan.dim
    q += row * queries * plan.q_stride + head * plan.dim
    q_tile = tiles.load(q, band.start, q_length, plan.own, plan.q_stride, plan)

    scale *= tiles.LOG2_E  # the hardware's exponential is base 2
    peak = tl.full((plan.own,), _NO_SCORE, tl.float32)
    total = tl.zeros((plan.own,), tl.float32)
    mixed = tl.zeros((plan.own, plan.width), tl.float32)
    for edge in tl.static_range(2):
        for step in range(tiles.steps(band, edge)):
            start = tiles.start_of(band, step, edge, plan)
            k_tile = tiles.load(k, start, kv_length if edge else None, plan.other, plan.kv_stride, plan)
            scores = tl.dot(q_tile, k_tile.T)
            if edge:
                scores = tl.where(tiles.visible(band, start, segment_ids, row * keys, plan), scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            v_tile = tiles.load(v, start, kv_length if edge else None, plan.other, plan.kv_stride, plan)
            mixed = tl.dot(weights.to(v_tile.dtype), v_tile, mixed * decay[:, None])

    out += (row * queries * plan.heads + head) * plan.dim
    mixed = tl.where(total[:, None] == 0, 0, mixed * (1 / total)[:, None])
    tiles.store(out, mixed, band, queries, plan.heads * plan.dim, plan)
    if lse is not None:
        own = band.start + tl.arange(0, plan.own)
        logs = tl.where(own < q_length, (peak + tl.log2(total)) * (1 / tiles.LOG2_E), -float("inf"))
        tl.store(lse + (row * plan.heads + head) * queries + own, logs, own < queries)
