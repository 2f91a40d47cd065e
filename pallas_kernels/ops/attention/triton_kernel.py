"""Flash attention in Triton, forward and backward.

A program keeps one block of tokens, its own, and loops over the other side's. The forward pass and the gradient of q
own queries and loop over keys. The gradients of k and v own keys and loop over queries, by the same rules.

The backward kernels make the weights p = exp(scale * q k^T - lse) again. With delta = sum(d_out * out) - d_lse:

    ds = p * (d_out v^T - delta),  dq = scale * ds k,  dk = scale * ds^T q,  dv = p^T d_out

Neither needs atomics, so every run gives the same bits.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic, triton_launch
from pallas_kernels.ops.attention.reference import Mask, Operands, Result
from pallas_kernels.ops.attention.schedule import segment_blocks

_LOG2_E, _NO_SCORE = tl.constexpr(mosaic.LOG2_E), tl.constexpr(mosaic.NO_SCORE)

# (own tokens, the other side's, warps, stages), by the kernel and the padded dim. Measured on causal rows of 4,096.
_HOPPER = {
    "forward": {64: (64, 64, 4, 3), 128: (64, 64, 4, 3), 256: (128, 64, 8, 2)},
    "dq": {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (128, 32, 8, 3)},
    "dkv": {64: (64, 64, 4, 3), 128: (64, 64, 4, 2), 256: (64, 32, 8, 3)},
}
# These fit 99 KiB of shared memory, the least that any card from sm_80 on has.
_ELSEWHERE = {
    "forward": {64: (128, 64, 4, 3), 128: (128, 32, 4, 3), 256: (64, 32, 4, 2)},
    "dq": {64: (64, 64, 4, 3), 128: (64, 32, 4, 3), 256: (32, 32, 8, 2)},
    "dkv": {64: (64, 32, 4, 3), 128: (64, 32, 8, 2), 256: (32, 32, 8, 2)},
}


class _Config(NamedTuple):
    """What is compiled into a kernel. Lengths and windows are not, so one kernel serves them all."""

    own: int  # tokens in a block
    other: int
    dim: int
    width: int  # dim, up to a power of two
    heads: int
    kv_heads: int
    q_stride: int  # elements from one token to the next, in the array that holds q
    kv_stride: int
    k_first: int  # the head of its array at which k begins
    v_first: int
    top_left: bool


def forward(
    operands: Operands, mask: Mask, descales: None, *, scale: float, with_lse: bool, out_dtype: DTypeLike
) -> Result:
    batch, queries, _, dim = operands.arrays[0].shape
    out = jax.ShapeDtypeStruct((batch, queries, operands.heads, dim), out_dtype)
    lse = jax.ShapeDtypeStruct((batch, operands.heads, queries), jnp.float32) if with_lse else None
    return Result(*_launch(attention_forward, "forward", operands, mask, scale, {}, outputs=dict(out=out, lse=lse)))


def backward(operands: Operands, mask: Mask, result: Result, cotangent: Result, *, scale: float) -> Operands:
    (q, k, v), call, fused = operands.sources, (operands, mask, scale), operands.fused
    shared = dict(lse=result.lse, d_out=cotangent.out.astype(q.dtype))
    inputs = dict(shared, out=result.out, d_lse=cotangent.lse)
    dq, deltas = _launch(attention_dq, "dq", *call, inputs, outputs=dict(dq=q, deltas=result.lse))
    # A fused gradient is one array, of which the second kernel fills what the first has left.
    inputs, outputs = dict(shared, deltas=deltas, dqkv=dq if fused else None), dict(dk=k, dv=None if fused else v)
    dk, dv = _launch(attention_dkv, "dkv", *call, inputs, outputs=outputs, in_place={"dqkv": "dk"} if fused else None)
    return dataclasses.replace(operands, arrays=(dk,) if fused else (dq, dk, dv))


def _launch(kernel: Any, name: str, operands: Operands, mask: Mask, scale: float, inputs: Any, **options: Any) -> Any:
    """Runs a program for each block of each head. The kernel takes q, k, v, the mask, and then `inputs`."""
    q, k, v = operands.sources
    (batch, queries, _, dim), keys = q.shape, k.shape[1]
    width = max(16, triton.next_power_of_2(dim))
    own, other, warps, stages = (_HOPPER if triton_launch.capability() == 90 else _ELSEWHERE)[name][max(64, width)]
    heads, strides = (operands.heads, operands.kv_heads), (q.shape[2] * dim, k.shape[2] * dim)
    own_heads, own_tokens = (heads[1], keys) if name == "dkv" else (heads[0], queries)
    masking = dict(q_lengths=mask.q_lengths, kv_lengths=mask.kv_lengths, segment_ids=mask.segment_ids)
    segments = None if mask.segment_ids is None else segment_blocks(mask.segment_ids, own, other)
    left, right = (queries + keys if side is None else side for side in mask.window)
    return triton_launch.launch(
        kernel,
        batch * own_heads * triton.cdiv(own_tokens, own),
        inputs=dict(q=q, k=k, v=v, **masking, segments=segments, **inputs),
        scalars=dict(queries=queries, keys=keys, left=left, right=right, scale=scale),
        warps=warps,
        stages=stages,
        config=_Config(own, other, dim, width, *heads, *strides, *operands.first_heads[1:], mask.top_left),
        **options,
    )


@triton.jit
def attention_forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor,
    q_lengths: tl.tensor, kv_lengths: tl.tensor, segment_ids: tl.tensor, segments: tl.tensor,
    out: tl.tensor, lse: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, left: tl.tensor, right: tl.tensor, scale: tl.tensor, config: tl.constexpr,
) -> None:  # fmt: skip
    row, head, info = _locate(queries, q_lengths, kv_lengths, left, right, segments, config, owns_queries=True)
    kv_at = row * keys * config.kv_stride + head // (config.heads // config.kv_heads) * config.dim
    k, v = k + kv_at + config.k_first * config.dim, v + kv_at + config.v_first * config.dim
    q_tile = _load_own(q + (row * queries * config.q_stride + head * config.dim), info, config.q_stride, config)

    scale *= _LOG2_E  # the hardware's exponential is base 2
    row_max = tl.full((config.own,), _NO_SCORE, tl.float32)
    row_sum = tl.zeros((config.own,), tl.float32)
    acc = tl.zeros((config.own, config.width), tl.float32)
    for edge in tl.static_range(2):
        for step in range(_steps(info, edge)):
            start = _start_of(info, step, edge, config)
            scores = tl.dot(q_tile, _load_other(k, info, start, edge, config.kv_stride, config).T)
            if edge:
                scores = tl.where(_visible(info, start, segment_ids, row * keys, config), scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
            weights, rescale = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
            v_tile = _load_other(v, info, start, edge, config.kv_stride, config)
            acc = tl.dot(weights.to(v_tile.dtype), v_tile, acc * rescale[:, None])

    out += (row * queries * config.heads + head) * config.dim
    acc = tl.where(row_sum[:, None] == 0, 0, acc * (1 / row_sum)[:, None])
    _store(out, acc, info, queries, config.heads * config.dim, config)
    if lse is not None:
        own = info.start + tl.arange(0, config.own)
        logs = tl.where(own < info.own_length, (row_max + tl.log2(row_sum)) * (1 / _LOG2_E), -float("inf"))
        tl.store(lse + (row * config.heads + head) * queries + own, logs, own < queries)


@triton.jit
def attention_dq(
    q: tl.tensor, k: tl.tensor, v: tl.tensor,
    q_lengths: tl.tensor, kv_lengths: tl.tensor, segment_ids: tl.tensor, segments: tl.tensor,
    lse: tl.tensor, d_out: tl.tensor, out: tl.tensor, d_lse: tl.tensor, dq: tl.tensor, deltas: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, left: tl.tensor, right: tl.tensor, scale: tl.tensor, config: tl.constexpr,
) -> None:  # fmt: skip
    row, head, info = _locate(queries, q_lengths, kv_lengths, left, right, segments, config, owns_queries=True)
    kv_at = row * keys * config.kv_stride + head // (config.heads // config.kv_heads) * config.dim
    k, v = k + kv_at + config.k_first * config.dim, v + kv_at + config.v_first * config.dim
    q_at = row * queries * config.q_stride + head * config.dim
    out_at = (row * queries * config.heads + head) * config.dim
    q_tile = _load_own(q + q_at, info, config.q_stride, config)
    d_out_tile = _load_own(d_out + out_at, info, config.heads * config.dim, config)
    out_tile = _load_own(out + out_at, info, config.heads * config.dim, config)

    own = info.start + tl.arange(0, config.own)
    own_at = (row * config.heads + head) * queries + own
    logs = tl.load(lse + own_at, own < info.own_length, 0) * _LOG2_E
    delta = tl.sum(d_out_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    if d_lse is not None:
        delta -= tl.load(d_lse + own_at, own < info.own_length, 0)
    delta = tl.where(logs == -float("inf"), 0, delta)  # a query that sees no key passes nothing back
    tl.store(deltas + own_at, delta, own < queries)

    acc = tl.zeros((config.own, config.width), tl.float32)
    for edge in tl.static_range(2):
        for step in range(_steps(info, edge)):
            start = _start_of(info, step, edge, config)
            k_tile = _load_other(k, info, start, edge, config.kv_stride, config)
            v_tile = _load_other(v, info, start, edge, config.kv_stride, config)
            p = tl.exp2(tl.dot(q_tile, k_tile.T) * (scale * _LOG2_E) - logs[:, None])
            ds = p * (tl.dot(d_out_tile, v_tile.T) - delta[:, None])
            if edge:
                ds = tl.where(_visible(info, start, segment_ids, row * keys, config), ds, 0)
            acc = tl.dot(ds.to(k_tile.dtype), k_tile, acc)
    _store(dq + q_at, acc * scale, info, queries, config.q_stride, config)


@triton.jit
def attention_dkv(
    q: tl.tensor, k: tl.tensor, v: tl.tensor,
    q_lengths: tl.tensor, kv_lengths: tl.tensor, segment_ids: tl.tensor, segments: tl.tensor,
    lse: tl.tensor, d_out: tl.tensor, deltas: tl.tensor, dqkv: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, left: tl.tensor, right: tl.tensor, scale: tl.tensor, config: tl.constexpr,
) -> None:  # fmt: skip
    """Its scores are transposed, [keys, queries], so that they are the left operand of both sums as they stand."""
    row, kv_head, info = _locate(keys, kv_lengths, q_lengths, right, left, segments, config, owns_queries=False)
    kv_at = row * keys * config.kv_stride + kv_head * config.dim
    k_at, v_at = kv_at + config.k_first * config.dim, kv_at + config.v_first * config.dim
    k_tile = _load_own(k + k_at, info, config.kv_stride, config)
    v_tile = _load_own(v + v_at, info, config.kv_stride, config)

    dk_acc = tl.zeros((config.own, config.width), tl.float32)
    dv_acc = tl.zeros((config.own, config.width), tl.float32)
    group: tl.constexpr = config.heads // config.kv_heads
    for member in range(group):
        head = kv_head * group + member
        q_head = q + row * queries * config.q_stride + head * config.dim
        d_out_head = d_out + (row * queries * config.heads + head) * config.dim
        head_at = (row * config.heads + head) * queries
        for edge in tl.static_range(2):
            for step in range(_steps(info, edge)):
                start = _start_of(info, step, edge, config)
                q_tile = _load_other(q_head, info, start, edge, config.q_stride, config)
                d_out_tile = _load_other(d_out_head, info, start, edge, config.heads * config.dim, config)
                other = start + tl.arange(0, config.other)
                logs = tl.load(lse + head_at + other, other < info.other_length, 0) * _LOG2_E
                delta = tl.load(deltas + head_at + other, other < info.other_length, 0)
                p = tl.exp2(tl.dot(k_tile, q_tile.T) * (scale * _LOG2_E) - logs[None, :])
                if edge:
                    p = tl.where(_visible(info, start, segment_ids, row * keys, config), p, 0)
                dv_acc = tl.dot(p.to(q_tile.dtype), d_out_tile, dv_acc)
                ds = p * (tl.dot(v_tile, d_out_tile.T) - delta[None, :])
                dk_acc = tl.dot(ds.to(q_tile.dtype), q_tile, dk_acc)
    _store(dk + k_at, dk_acc * scale, info, keys, config.kv_stride, config)
    _store((dk if dv is None else dv) + v_at, dv_acc, info, keys, config.kv_stride, config)


class _BlockInfo(NamedTuple):
    """A program's strip of the score matrix. Own token i sees the other side's from i + low to i + high."""

    start: tl.tensor  # the first own token
    own_length: tl.tensor
    other_length: tl.tensor
    low: tl.tensor
    high: tl.tensor
    # Of the other side's blocks, [first, end) hold all that is seen, and [full_first, full_end) need no mask.
    first: tl.tensor
    full_first: tl.tensor
    full_end: tl.tensor
    end: tl.tensor


@triton.jit
def _locate(
    tokens: tl.tensor, own_lengths: tl.tensor, other_lengths: tl.tensor, before: tl.tensor, after: tl.tensor,
    segments: tl.tensor, config: tl.constexpr, owns_queries: tl.constexpr,
) -> Any:  # fmt: skip
    """This program's (row, head, `_BlockInfo`). A head's blocks run together, so that they share the other side in L2.

    Under a causal mask the blocks with most to do should start first: the last queries, and the first keys.
    """
    heads: tl.constexpr = config.heads if owns_queries else config.kv_heads
    blocks = tl.cdiv(tokens, config.own)
    block, head = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    row, block = (head // heads).to(tl.int64), blocks - 1 - block if owns_queries else block
    own_length, other_length = tl.load(own_lengths + row), tl.load(other_lengths + row)
    start, shift = block * config.own, 0 if config.top_left else other_length - own_length
    low, high, last = shift - before, shift + after, tl.minimum(start + config.own, own_length) - 1
    begin, stop = tl.maximum(start + low, 0), tl.minimum(last + high + 1, other_length)
    first = begin // config.other
    end = tl.where((start <= last) & (begin < stop), tl.cdiv(stop, config.other), first)
    full_first = _clamp(tl.cdiv(last + low, config.other), first, end)
    full_end = _clamp(tl.minimum(start + high + 1, other_length) // config.other, full_first, end)
    if segments is not None:  # what `segment_blocks` found
        segments += 4 * (row * blocks + block)
        first = _clamp(tl.load(segments), first, end)
        end = _clamp(tl.load(segments + 1), first, end)
        full_first = _clamp(tl.maximum(tl.load(segments + 2), full_first), first, end)
        full_end = _clamp(tl.minimum(tl.load(segments + 3), full_end), full_first, end)
    return row, head % heads, _BlockInfo(start, own_length, other_length, low, high, first, full_first, full_end, end)


@triton.jit
def _clamp(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, least), most)


@triton.jit
def _steps(info: _BlockInfo, edge: tl.constexpr) -> tl.tensor:
    """How many blocks need a mask, or how many need none. Sums take any order, so both edges share a loop."""
    full = info.full_end - info.full_first
    return info.end - info.first - full if edge else full


@triton.jit
def _start_of(info: _BlockInfo, step: tl.tensor, edge: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    if edge:
        block = info.first + step
        block += tl.where(block < info.full_first, 0, info.full_end - info.full_first)
    else:
        block = info.full_first + step
    return block * config.other


@triton.jit
def _visible(info: _BlockInfo, start: tl.tensor, ids: tl.tensor, ids_at: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """[own, other], for the block at `start`. Own tokens that are padding are dealt with when they are stored."""
    own, other = info.start + tl.arange(0, config.own), start + tl.arange(0, config.other)
    last = tl.minimum(own + info.high, info.other_length - 1)
    seen = (other[None, :] >= (own + info.low)[:, None]) & (other[None, :] <= last[:, None])
    if ids is not None:
        own_ids = tl.load(ids + ids_at + own, own < info.own_length)
        seen &= own_ids[:, None] == tl.load(ids + ids_at + other, other < info.other_length)[None, :]
    return seen


@triton.jit
def _tile(head: tl.tensor, start: tl.tensor, size: tl.constexpr, stride: tl.constexpr, config: tl.constexpr) -> Any:
    """(The pointers [size, width] into one head, their tokens, whether their column is inside the dim)."""
    tokens, columns = tl.arange(0, size)[:, None], tl.arange(0, config.width)[None, :]
    return head + tl.cast(start, tl.int64) * stride + (tokens * stride + columns), start + tokens, columns < config.dim


@triton.jit
def _load_own(head: tl.tensor, info: _BlockInfo, stride: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """Padding is read as zeros, whatever it holds."""
    pointers, tokens, wanted = _tile(head, info.start, config.own, stride, config)
    return tl.load(pointers, wanted & (tokens < info.own_length), 0)


@triton.jit
def _load_other(
    head: tl.tensor, info: _BlockInfo, start: tl.tensor, edge: tl.constexpr, stride: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    pointers, tokens, wanted = _tile(head, start, config.other, stride, config)
    return tl.load(pointers, wanted & (tokens < info.other_length) if edge else wanted, 0)


@triton.jit
def _store(
    head: tl.tensor, values: tl.tensor, info: _BlockInfo, end: tl.tensor, stride: tl.constexpr, config: tl.constexpr
) -> None:
    """Writes the own block of one head, whose array has `end` tokens a row. Padding gets zeros."""
    pointers, tokens, wanted = _tile(head, info.start, config.own, stride, config)
    tl.store(pointers, tl.where(tokens < info.own_length, values, 0), wanted & (tokens < end))
