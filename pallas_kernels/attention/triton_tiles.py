"""What the Triton attention kernels share: their tile sizes, and which tiles of the score matrix a program visits.

A program keeps one block of tokens, its own, and walks over the other side's. The forward pass and the gradient of q
own queries and walk over keys. The gradients of k and v own keys and walk over queries, by the same rules.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pallas_kernels import mosaic, triton_launch
from pallas_kernels.attention import segments
from pallas_kernels.attention.call import Mask, Operands, Window

LOG2_E = tl.constexpr(mosaic.LOG2_E)


class Tiles(NamedTuple):
    own: int  # tokens
    other: int
    warps: int
    stages: int  # of the other side's blocks in flight


# By the kernel and the padded dim. Hopper's were measured, on causal rows of 4,096 tokens.
_HOPPER = {
    "forward": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 64, 4, 3), 256: Tiles(128, 64, 8, 2)},
    "dq": {64: Tiles(64, 64, 4, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(128, 32, 8, 3)},
    "dkv": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 64, 4, 2), 256: Tiles(64, 32, 8, 3)},
}
# These fit 99 KiB of shared memory, the least that any card from sm_80 on has.
_ELSEWHERE = {
    "forward": {64: Tiles(128, 64, 4, 3), 128: Tiles(128, 32, 4, 3), 256: Tiles(64, 32, 4, 2)},
    "dq": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 32, 4, 3), 256: Tiles(32, 32, 8, 2)},
    "dkv": {64: Tiles(64, 32, 4, 3), 128: Tiles(64, 32, 8, 2), 256: Tiles(32, 32, 8, 2)},
}


class Plan(NamedTuple):
    """What is compiled into a kernel. Lengths and windows are not, so one kernel serves them all."""

    own: int
    other: int
    dim: int
    width: int  # dim, up to a power of two
    heads: int
    kv_heads: int
    q_stride: int  # elements from one token to the next, in the array that holds q
    kv_stride: int
    k_first: int  # the head of its array at which k begins
    v_first: int


def launch(
    kernel: Any, name: str, operands: Operands, mask: Mask, window: Window, scale: float, inputs: Any, **options: Any
) -> list[Any]:
    """Runs a program for each block of each head. The kernel takes q, k, v, the mask, and then `inputs`."""
    q, k, v = operands.sources
    (batch, queries, _, dim), keys = q.shape, k.shape[1]
    width = max(16, triton.next_power_of_2(dim))
    tiles = (_HOPPER if triton_launch.capability() == 90 else _ELSEWHERE)[name][max(64, width)]
    heads, strides = (operands.heads, operands.kv_heads), (q.shape[2] * dim, k.shape[2] * dim)
    own_heads, own_tokens = (heads[1], keys) if name == "dkv" else (heads[0], queries)
    reach = None if mask.segment_ids is None else segments.reach(mask.segment_ids, tiles.own, tiles.other)
    left, right = (queries + keys if side is None else min(int(side), queries + keys) for side in window)
    return triton_launch.launch(
        kernel,
        batch * own_heads * triton.cdiv(own_tokens, tiles.own),
        inputs=dict(q=q, k=k, v=v, **mask._asdict(), reach=reach, **inputs),
        scalars=dict(queries=queries, keys=keys, left=left, right=right, scale=scale),
        warps=tiles.warps,
        stages=tiles.stages,
        plan=Plan(tiles.own, tiles.other, dim, width, *heads, *strides, *operands.first_heads[1:]),
        **options,
    )


class Band(NamedTuple):
    """A program's strip of the score matrix. Own token i sees the other side's from i + low to i + high."""

    start: tl.tensor  # the first own token
    own_length: tl.tensor
    other_length: tl.tensor
    low: tl.tensor
    high: tl.tensor
    # Of the other side's blocks, [first, end) hold all that is seen, and [clear_first, clear_end) need no mask.
    first: tl.tensor
    clear_first: tl.tensor
    clear_end: tl.tensor
    end: tl.tensor


@triton.jit
def place(tokens: tl.tensor, heads: tl.constexpr, plan: tl.constexpr, last_first: tl.constexpr) -> Any:
    """This program's (row, head, block). A head's blocks run together, so that they share the other side in L2.

    Under a causal mask the blocks with most to do should start first: the last queries, and the first keys.
    """
    blocks = tl.cdiv(tokens, plan.own)
    block, head = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    return (head // heads).to(tl.int64), head % heads, blocks - 1 - block if last_first else block


@triton.jit
def band_of(
    block: tl.tensor,
    own_length: tl.tensor,
    other_length: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    plan: tl.constexpr,
) -> Band:
    start = block * plan.own
    last = tl.minimum(start + plan.own, own_length) - 1
    begin, stop = tl.maximum(start + low, 0), tl.minimum(last + high + 1, other_length)
    first = begin // plan.other
    end = tl.where((start <= last) & (begin < stop), tl.cdiv(stop, plan.other), first)
    clear_first = _clamp(tl.cdiv(last + low, plan.other), first, end)
    clear_end = _clamp(tl.minimum(start + high + 1, other_length) // plan.other, clear_first, end)
    return Band(start, own_length, other_length, low, high, first, clear_first, clear_end, end)


@triton.jit
def within_segments(band: Band, reach: tl.tensor, row: tl.tensor, tokens: tl.tensor, plan: tl.constexpr) -> Band:
    """Narrows the band by what `segments.reach` found."""
    reach += 4 * (row * tl.cdiv(tokens, plan.own) + band.start // plan.own)
    first = _clamp(tl.load(reach), band.first, band.end)
    end = _clamp(tl.load(reach + 1), first, band.end)
    clear_first = _clamp(tl.maximum(tl.load(reach + 2), band.clear_first), first, end)
    clear_end = _clamp(tl.minimum(tl.load(reach + 3), band.clear_end), clear_first, end)
    return Band(band.start, band.own_length, band.other_length, band.low, band.high, first, clear_first, clear_end, end)


@triton.jit
def _clamp(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, least), most)


@triton.jit
def steps(band: Band, edge: tl.constexpr) -> tl.tensor:
    """How many blocks need a mask, or how many need none. Sums take any order, so both edges share a loop."""
    clear = band.clear_end - band.clear_first
    return band.end - band.first - clear if edge else clear


@triton.jit
def start_of(band: Band, step: tl.tensor, edge: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    if edge:
        block = band.first + step
        block += tl.where(block < band.clear_first, 0, band.clear_end - band.clear_first)
    else:
        block = band.clear_first + step
    return block * plan.other


@triton.jit
def visible(band: Band, start: tl.tensor, ids: tl.tensor, ids_at: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """[own, other], for the block at `start`. Own tokens that are padding are dealt with when they are stored."""
    own, other = band.start + tl.arange(0, plan.own), start + tl.arange(0, plan.other)
    last = tl.minimum(own + band.high, band.other_length - 1)
    seen = (other[None, :] >= (own + band.low)[:, None]) & (other[None, :] <= last[:, None])
    if ids is not None:
        own_ids = tl.load(ids + ids_at + own, own < band.own_length)
        seen &= own_ids[:, None] == tl.load(ids + ids_at + other, other < band.other_length)[None, :]
    return seen


@triton.jit
def _tile(head: tl.tensor, start: tl.tensor, size: tl.constexpr, stride: tl.constexpr, plan: tl.constexpr) -> Any:
    tokens, columns = tl.arange(0, size)[:, None], tl.arange(0, plan.width)[None, :]
    return head + tl.cast(start, tl.int64) * stride + (tokens * stride + columns), start + tokens, columns < plan.dim


@triton.jit
def load(
    head: tl.tensor, start: tl.tensor, end: tl.tensor, size: tl.constexpr, stride: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """[size, width] of one head. Tokens from `end` on, if there is one, are read as zeros whatever they hold."""
    pointers, tokens, wanted = _tile(head, start, size, stride, plan)
    if end is not None:
        wanted &= tokens < end
    return tl.load(pointers, wanted, 0)


@triton.jit
def store(
    head: tl.tensor, values: tl.tensor, band: Band, end: tl.tensor, stride: tl.constexpr, plan: tl.constexpr
) -> None:
    """Writes the own block of one head, whose array has `end` tokens a row. Padding gets zeros."""
    pointers, tokens, wanted = _tile(head, band.start, plan.own, stride, plan)
    tl.store(pointers, tl.where(tokens < band.own_length, values, 0), wanted & (tokens < end))
