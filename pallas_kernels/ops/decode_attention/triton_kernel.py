"""Decode attention in Triton. A program reads one key head's cache, or a split of it, for all its queries."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels.common import backend, mosaic
from pallas_kernels.common.dispatch import in_place
from pallas_kernels.common.triton_launch import launch

_LOG2_E = tl.constexpr(mosaic.LOG2_E)
_NO_SCORE = tl.constexpr(mosaic.NO_SCORE)
_TILE = 8192  # elements of the keys in one step
_WARPS, _STAGES = 4, 3
_UNSPLIT = 1024  # up to this many keys, merging splits takes longer than they save
_SHORTEST_SPLIT = 256


class _Config(NamedTuple):
    kv_heads: int
    group: int  # the query heads of one key head
    members: int  # the group, up to a size that the tensor cores take
    dim: int
    width: int  # dim, likewise
    block: int  # keys in one step
    page_size: int | None


def decode_attention(
    qkv: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    layer: jax.Array,
    page_table: jax.Array | None,
    *,
    window: int | None,
    scale: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """qkv [B, H + 2K, D] and keys, values [L, pages, K, page size, D] -> (out [B, H, D], keys, values)."""
    (layers, pages, kv_heads, slots, dim), batch = keys.shape, len(qkv)
    heads, capacity = qkv.shape[1] - 2 * kv_heads, slots * (1 if page_table is None else page_table.shape[1])
    window = capacity if window is None else window
    wanted = min(2 * backend.sm_count() // (batch * kv_heads), window // _SHORTEST_SPLIT)
    splits = max(1, wanted) if window > _UNSPLIT else 1
    members, width = (max(16, triton.next_power_of_2(size)) for size in (heads // kv_heads, dim))
    block, page_size = min(128, _TILE // width), None if page_table is None else slots

    sizes = dict(batch=batch, layers=layers, pages=pages, capacity=capacity, window=window)
    parts = jax.ShapeDtypeStruct((batch, heads, splits, dim), qkv.dtype if splits == 1 else jnp.float32)
    lse = None if splits == 1 else parts.update(shape=parts.shape[:3])
    keys, values = in_place((keys, values))
    out, lse, keys, values = launch(
        decode_attention_split,
        batch * kv_heads * splits,
        inputs=dict(qkv=qkv, keys=keys, values=values, lengths=lengths, layer=layer[None], page_table=page_table),
        outputs=dict(out=parts, lse=lse, new_keys=keys, new_values=values),
        in_place=dict(keys="new_keys", values="new_values"),
        scalars=dict(sizes, splits=splits, scale=scale),
        warps=_WARPS,
        stages=_STAGES if width < 256 else 2,
        config=_Config(kv_heads, heads // kv_heads, members, dim, width, block, page_size),
    )
    if splits > 1:
        out = (out * jax.nn.softmax(lse)[..., None]).sum(2).astype(qkv.dtype)
    return out.reshape(batch, heads, dim), *in_place((keys, values))


@triton.jit
def _find(
    tokens: tl.tensor, wanted: tl.tensor, row: tl.tensor, page_table: tl.tensor, pages: tl.tensor, capacity: tl.tensor,
    config: tl.constexpr,
) -> Any:  # fmt: skip
    """Where a row's wanted tokens are among a layer's vectors, for head 0; and which of them are in the pool at all."""
    if page_table is None:
        return (row % pages) * config.kv_heads * capacity + tokens, wanted
    else:
        page = tl.load(page_table + row * (capacity // config.page_size) + tokens // config.page_size, wanted, -1)
        vector = page.to(tl.int64) * (config.kv_heads * config.page_size) + tokens % config.page_size
        return vector, (page >= 0) & (page < pages)


@triton.jit
def decode_attention_split(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, lengths: tl.tensor, layer: tl.tensor, page_table: tl.tensor,
    out: tl.tensor, lse: tl.tensor, new_keys: tl.tensor, new_values: tl.tensor,
    batch: tl.tensor, layers: tl.tensor, pages: tl.tensor, capacity: tl.tensor, window: tl.tensor, splits: tl.tensor,
    scale: tl.tensor, config: tl.constexpr,
) -> None:  # fmt: skip
    split, kv_head = tl.program_id(0) % splits, tl.program_id(0) // splits % config.kv_heads
    row = tl.program_id(0) // splits // config.kv_heads
    problem = row // batch  # more than 0 only under jax.vmap
    length, layer_index = tl.load(lengths + row), tl.load(layer + problem)
    has_room = (length >= 0) & (length < capacity) & (layer_index >= 0) & (layer_index < layers)
    length, row = tl.where(has_room, length, 0), row.to(tl.int64)
    slots = capacity if page_table is None else config.page_size
    first_vector = ((problem * layers + layer_index).to(tl.int64) * pages * config.kv_heads + kv_head) * slots

    member, column = tl.arange(0, config.members)[:, None], tl.arange(0, config.width)[None, :]
    in_head, heads = column < config.dim, config.kv_heads * config.group
    qkv += row * (heads + 2 * config.kv_heads) * config.dim + column
    q = tl.load(qkv + (kv_head * config.group + member) * config.dim, (member < config.group) & in_head, 0)
    k_new = tl.load(qkv + (heads + kv_head) * config.dim, in_head, 0)
    v_new = tl.load(qkv + (heads + config.kv_heads + kv_head) * config.dim, in_head, 0)

    # The first split begins with the new token, from registers. So nothing reads the slot that it writes.
    scale *= _LOG2_E
    row_max = tl.where(split == 0, tl.sum(q.to(tl.float32) * k_new.to(tl.float32), 1) * scale, _NO_SCORE)
    row_sum = tl.where(split == 0, 1.0, tl.zeros((config.members,), tl.float32))
    acc = tl.where(split == 0, v_new.to(tl.float32), tl.zeros((config.members, config.width), tl.float32))

    oldest = tl.maximum(length - window, 0)
    split_size = tl.cdiv(length - oldest, splits * config.block) * config.block
    end = tl.minimum(oldest + (split + 1) * split_size, length)
    for start in range(oldest + split * split_size, end, config.block):
        tokens = start + tl.arange(0, config.block)
        vectors, found = _find(tokens, tokens < end, row, page_table, pages, capacity, config)
        at, wanted = (first_vector + vectors)[:, None] * config.dim + column, found[:, None] & in_head
        scores = tl.dot(q, tl.load(keys + at, wanted, 0).T) * scale
        scores = tl.where(found[None, :], scores, tl.where(tokens < end, float("nan"), -float("inf"))[None, :])
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(q.dtype), tl.load(values + at, wanted, 0), acc * rescale[:, None])

    free_vector, appends = _find(length, has_room, row, page_table, pages, capacity, config)
    free_at = (first_vector + free_vector) * config.dim + column
    tl.store(new_keys + free_at, k_new, in_head & appends & (split == 0))
    tl.store(new_values + free_at, v_new, in_head & appends & (split == 0))

    part = (row * heads + kv_head * config.group + member) * splits + split
    acc = tl.where(appends, acc / tl.where(row_sum == 0, 1, row_sum)[:, None], float("nan"))
    tl.store(out + part * config.dim + column, acc, (member < config.group) & in_head)
    if lse is not None:
        tl.store(lse + part, ((row_max + tl.log2(row_sum)) * (1 / _LOG2_E))[:, None], member < config.group)
