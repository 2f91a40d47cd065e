"""One decoding step of attention in plain jax.numpy: the definition that the kernel answers to."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.ops.decode_attention.quantized import Cache, QuantizedCache, written
from pallas_kernels.ops.paged_attention.reference import attend_to_pages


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
    layers, pages, kv_heads, page_size, dim = keys.shape
    q, k, v = jnp.split(qkv, [qkv.shape[1] - 2 * kv_heads, qkv.shape[1] - kv_heads], axis=1)
    rows = jnp.arange(len(qkv))
    table = rows[:, None] if page_table is None else page_table
    page = table[rows, lengths // page_size]
    has_room = (lengths >= 0) & (lengths < table.shape[1] * page_size) & (page >= 0) & (page < pages)
    has_room &= (layer >= 0) & (layer < layers)

    slot = (layer, jnp.where(has_room, page, -1), slice(None), lengths % page_size)
    keys, values = written(keys, slot, k), written(values, slot, v)
    # Without this, XLA on a CPU repeats the append inside its readers, and copies the whole cache for each layer.
    keys, values = jax.lax.optimization_barrier((keys, values))

    token = q.reshape(len(q), kv_heads, q.shape[1] // kv_heads, dim), k, v
    attend = _over_every_slot if page_table is None else _over_live_pages
    out = attend(window, token, keys, values, jnp.where(has_room, lengths, 0), layer, page_table, scale)
    return jnp.where(has_room[:, None, None], out.reshape(q.shape), jnp.nan).astype(q.dtype), keys, values


def _over_every_slot(
    window: int | None, token: Any, keys: Cache, values: Cache, lengths: jax.Array, layer: Any, table: Any, scale: Any
) -> jax.Array:
    """The new token's (q [B, K, group, D], k, v [B, K, D]), which the cache already holds -> [B, K, group, D]."""
    (q, k, v), capacity = token, keys.shape[3] * (1 if table is None else table.shape[1])
    distance = (lengths[:, None] - jnp.arange(capacity))[:, None, None, :, None]
    visible = distance >= 0 if window is None else (distance >= 0) & (distance <= window)
    wide = jnp.promote_types(q.dtype, jnp.float32)

    def by_row(cache: jax.Array) -> jax.Array:  # [B, K, 1, capacity, D]
        gathered = cache[layer] if table is None else cache.at[layer, table].get(mode="clip").swapaxes(1, 2)
        return gathered.reshape(*q.shape[:2], 1, capacity, cache.shape[-1])

    def seen(cache: Cache, new: jax.Array) -> jax.Array:
        if not isinstance(cache, QuantizedCache):
            return by_row(cache).astype(wide)
        return jnp.where(distance == 0, new[:, :, None, None], jax.tree.map(by_row, cache).dequantize())

    # Products and sums, not einsum: XLA fuses these with the slice, where a matmul would copy the layer out.
    scores = (q[..., None, :].astype(wide) * seen(keys, k)).sum(-1) * scale
    weights = jax.nn.softmax(jnp.where(visible[..., 0], scores, jnp.finfo(wide).min))
    return (weights[..., None] * jnp.where(visible, seen(values, v), 0)).sum(-2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _over_live_pages(
    window: int | None, token: Any, keys: Cache, values: Cache, lengths: jax.Array, layer: Any, table: Any, scale: Any
) -> jax.Array:
    """The same, at a cost that follows the lengths and not the table's width. A page outside the pool gives NaN."""
    q, k, v = (a.astype(jnp.promote_types(a.dtype, jnp.float32)) for a in token)
    end = lengths[:, None]
    first, own = 0 * end if window is None else end - window, (q * k[:, :, None]).sum(-1, keepdims=True) * scale
    initial = own, jnp.ones_like(own), jnp.broadcast_to(v[:, :, None, None], (*own.shape, v.shape[-1]))
    return attend_to_pages(q[..., None, :], keys, values, layer, table, first, end, scale, initial)[..., 0, :]


@_over_live_pages.defjvp
def _(window: int | None, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """JAX cannot transpose a loop whose length depends on the data, so the derivative reads every slot."""
    _, tangent = jax.jvp(functools.partial(_over_every_slot, window), primals, tangents)
    return _over_live_pages(window, *primals), tangent
