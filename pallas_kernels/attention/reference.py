"""Attention in plain jax.numpy: the definition that the kernel answers to."""

import jax
import jax.numpy as jnp

type Window = tuple[int | None, int | None]


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    q_lengths: jax.Array,
    kv_lengths: jax.Array,
    segment_ids: jax.Array | None,
    *,
    window: Window,
    scale: float,
) -> jax.Array:
    """q [B, Tq, H, D] and k, v [B, Tk, Hkv, D] -> [B, Tq, H, D]. Causal is a right window of 0."""
    live_q = jnp.arange(q.shape[1]) < q_lengths[:, None]
    live_k = jnp.arange(k.shape[1]) < kv_lengths[:, None]
    visible = live_q[:, :, None] & live_k[:, None, :]  # [B, Tq, Tk]
    positions = (kv_lengths - q_lengths)[:, None] + jnp.arange(q.shape[1])
    distance = positions[:, :, None] - jnp.arange(k.shape[1])
    left, right = window
    if left is not None:
        visible &= distance <= left
    if right is not None:
        visible &= distance >= -right
    if segment_ids is not None:
        visible &= segment_ids[:, :, None] == segment_ids[:, None, :]

    # Padding may hold NaN, which a zero weight would not cancel.
    q = jnp.where(live_q[:, :, None, None], q, 0)
    k, v = (jnp.repeat(jnp.where(live_k[:, :, None, None], a, 0), q.shape[2] // a.shape[2], axis=2) for a in (k, v))

    wide = jnp.promote_types(q.dtype, jnp.float32)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest", preferred_element_type=wide) * scale
    scores = jnp.where(visible[:, None], scores, jnp.finfo(wide).min)
    weights = jnp.where(visible[:, None], jax.nn.softmax(scores), 0).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest", preferred_element_type=wide).astype(q.dtype)


def packed_attention(qkv: jax.Array, lengths: jax.Array, *, window: Window, scale: float) -> jax.Array:
    """qkv [B, T, 3H, D] -> [B, T, H, D]."""
    q, k, v = jnp.split(qkv, 3, axis=2)
    return attention(q, k, v, lengths, lengths, None, window=window, scale=scale)
