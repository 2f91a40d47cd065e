"""Attention in plain jax.numpy: the definition that the kernels answer to."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.attention.call import Factors, Mask, Operands, Result, Window


def forward(
    operands: Operands,
    mask: Mask,
    factors: Factors | None,
    *,
    window: Window,
    scale: float,
    with_lse: bool,
    out_dtype: DTypeLike,
) -> Result:
    """Causal is a right window of 0."""
    # bfloat16 holds every fp8 value, and the small weights of a long row, which fp8 does not.
    q, k, v = (a.astype(jnp.bfloat16) if a.dtype.itemsize == 1 else a for a in operands.split())
    live_q = jnp.arange(q.shape[1]) < mask.q_lengths[:, None]
    live_k = jnp.arange(k.shape[1]) < mask.kv_lengths[:, None]
    visible = (live_q[:, :, None] & live_k[:, None, :] & _in_reach(mask, window, q.shape[1], k.shape[1]))[:, None]

    # Padding may hold NaN, which a zero weight would not cancel.
    q = jnp.where(live_q[:, :, None, None], q, 0)
    k, v = (jnp.repeat(jnp.where(live_k[:, :, None, None], a, 0), q.shape[2] // a.shape[2], axis=2) for a in (k, v))

    scores = _product("bqhd,bkhd->bhqk", q, k) * scale
    if factors is not None:
        scores *= factors.scores[:, :, None, None]
    scores = jnp.where(visible, scores, jnp.finfo(scores.dtype).min)
    out = _product("bhqk,bkhd->bqhd", jnp.where(visible, jax.nn.softmax(scores), 0).astype(v.dtype), v)
    if factors is not None:
        out *= factors.values[:, None, :, None]
    lse = jnp.where(visible.any(-1), jax.nn.logsumexp(scores, axis=-1), -jnp.inf) if with_lse else None
    return Result(out.astype(out_dtype), lse)


def _in_reach(mask: Mask, window: Window, queries: int, keys: int) -> jax.Array:
    """[B, Tq, Tk]: whether the key is in the query's window and of its segment."""
    positions = (mask.kv_lengths - mask.q_lengths)[:, None] + jnp.arange(queries)
    distance = positions[:, :, None] - jnp.arange(keys)
    visible = jnp.ones(distance.shape, bool)
    left, right = window
    if left is not None:
        visible &= distance <= left
    if right is not None:
        visible &= distance >= -right
    if mask.segment_ids is not None:
        visible &= mask.segment_ids[:, :, None] == mask.segment_ids[:, None, :]
    return visible


def _product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a, b, precision="highest", preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))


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
    """q [B, Tq, H, D] and k, v [B, Tk, Hkv, D] -> [B, Tq, H, D]."""
    call = Operands((q, k, v)), Mask(q_lengths, kv_lengths, segment_ids), None
    return forward(*call, window=window, scale=scale, with_lse=False, out_dtype=q.dtype).out


def packed_attention(qkv: jax.Array, lengths: jax.Array, *, window: Window, scale: float) -> jax.Array:
    """qkv [B, T, 3H, D] -> [B, T, H, D]."""
    q, k, v = jnp.split(qkv, 3, axis=2)
    return attention(q, k, v, lengths, lengths, None, window=window, scale=scale)
