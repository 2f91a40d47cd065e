"""One decoding step of attention in plain jax.numpy: the definition that the kernel answers to."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.decode_attention.quantized import Cache, QuantizedCache


def decode_attention[C: Cache](
    qkv: jax.Array,
    keys: C,
    values: C,
    lengths: jax.Array,
    layer: jax.Array,
    page_table: jax.Array | None = None,
    *,
    window: int | None,
    scale: float | jax.Array,
) -> tuple[jax.Array, C, C]:
    """qkv [B, H + 2K, D] and keys, values [L, pages, K, page size, D] -> (out [B, H, D], keys, values).

    With no `page_table` [B, pages a row], row b has one page, number b.
    """
    _, pages, kv_heads, page_size, dim = keys.shape
    q, k, v = jnp.split(qkv, [qkv.shape[1] - 2 * kv_heads, qkv.shape[1] - kv_heads], axis=1)
    rows = jnp.arange(len(qkv))
    table = rows[:, None] if page_table is None else page_table
    capacity = table.shape[1] * page_size
    has_room = (lengths >= 0) & (lengths < capacity)

    slot = (layer, jnp.where(has_room, table[rows, lengths // page_size], -1), slice(None), lengths % page_size)
    keys, values = _append(keys, slot, k), _append(values, slot, v)
    # Without this, XLA on a CPU repeats the append inside its readers, and copies the whole cache for each layer.
    keys, values = jax.lax.optimization_barrier((keys, values))

    def by_row(cache: jax.Array) -> jax.Array:  # [B, K, 1, capacity, D]
        gathered = cache[layer] if page_table is None else cache.at[layer, table].get(mode="clip").swapaxes(1, 2)
        return gathered.reshape(len(qkv), kv_heads, 1, capacity, cache.shape[-1])

    def seen(cache: Cache, new: jax.Array) -> jax.Array:
        if not isinstance(cache, QuantizedCache):
            return by_row(cache)
        is_new = (distance == 0)[:, None, None, :, None]
        return jnp.where(is_new, new[:, :, None, None], jax.tree.map(by_row, cache).dequantize())

    distance = lengths[:, None] - jnp.arange(capacity)
    visible = distance >= 0 if window is None else (distance >= 0) & (distance <= window)  # [B, capacity]
    lost = visible & jnp.repeat((table < 0) | (table >= pages), page_size, axis=1)
    grouped = q.reshape(len(qkv), kv_heads, q.shape[1] // kv_heads, dim)
    out = _attend(grouped, seen(keys, k), seen(values, v), visible[:, None, None], scale).reshape(q.shape)
    return jnp.where((has_room & ~lost.any(1))[:, None, None], out, jnp.nan).astype(q.dtype), keys, values


def _append[C: Cache](cache: C, slot: tuple[Any, ...], new: jax.Array) -> C:
    stored = QuantizedCache.of(new, bits=cache.bits) if isinstance(cache, QuantizedCache) else new
    return jax.tree.map(lambda a, b: a.at[slot].set(b, mode="drop", wrap_negative_indices=False), cache, stored)


def _attend(
    q: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array, scale: float | jax.Array
) -> jax.Array:
    """q [..., D], keys and values [..., T, D] and visible [..., T] -> [..., D], in float32 at least."""
    # Products and sums, not einsum: XLA fuses these with the slice, where a matmul would copy the layer out.
    wide = jnp.promote_types(q.dtype, jnp.float32)
    scores = (q[..., None, :].astype(wide) * keys.astype(wide)).sum(-1) * scale
    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(wide).min))
    return (weights[..., None] * jnp.where(visible[..., None], values, 0).astype(wide)).sum(-2)
