"""Multi-head attention over whole sequences."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.attention import flash, reference
from pallas_kernels.attention.reference import Window
from pallas_kernels.backend import Backend, choose
from pallas_kernels.dispatch import dispatch


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    q_lengths: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    segment_ids: jax.Array | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """softmax(scale * q k^T) v, without ever holding the scores.

    Query i of row b sits at key position `kv_lengths[b] - q_lengths[b] + i`, so short queries continue a cache.
    Padding may hold anything. A padded query, or one that sees no key, gives zeros.

    Args:
      q: [B, Tq, heads, dim].
      k, v: [B, Tk, kv_heads, dim], where kv_heads divides heads.
      causal: a query sees no key after its own position.
      window: (left, right), the furthest keys that a query sees on each side, inclusive. None is unbounded.
      scale: 1 / sqrt(dim) by default.
      q_lengths, kv_lengths: [B], the live part of each right-padded row. If Tq == Tk, q_lengths defaults to kv_lengths.
      segment_ids: [B, T]; a query sees only keys of its own segment. The reference alone takes it.

    Returns:
      [B, Tq, heads, dim], in q's dtype.
    """
    _check_operands(q, k, v, segment_ids)
    if q_lengths is None and q.shape[1] == k.shape[1]:
        q_lengths = kv_lengths
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    unsupported = flash.unsupported(q, scale, backend) if segment_ids is None else "the kernel takes no segment_ids"
    return dispatch(
        choose("attention", backend, unsupported=unsupported),
        flash.attention,
        reference.attention,
        *(q, k, v, _lengths("q_lengths", q_lengths, q), _lengths("kv_lengths", kv_lengths, k), segment_ids),
        window=_window(window, causal),
        scale=scale,
    )


def packed_attention(
    qkv: jax.Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    lengths: ArrayLike | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """Self-attention straight from a fused projection, which saves copying q, k and v out of it.

    `qkv` is [B, T, 3 * heads, dim]: the query heads, then the keys', then the values'. The rest is as in `attention`.
    """
    if qkv.ndim != 4 or qkv.shape[2] % 3:
        raise ValueError(f"qkv must be [batch, length, 3 * heads, dim], got {qkv.shape}")
    scale = qkv.shape[-1] ** -0.5 if scale is None else float(scale)
    return dispatch(
        choose("attention", backend, unsupported=flash.unsupported(qkv, scale, backend)),
        flash.packed_attention,
        reference.packed_attention,
        *(qkv, _lengths("lengths", lengths, qkv)),
        window=_window(window, causal),
        scale=scale,
    )


def _check_operands(q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array | None) -> None:
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(
            f"q must be [batch, Tq, heads, dim] and k and v [batch, Tk, kv_heads, dim], got {q.shape}, {k.shape}"
            f" and {v.shape}"
        )
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"the {q.shape[2]} query heads must be a multiple of the {k.shape[2]} key heads")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if segment_ids is not None and not segment_ids.shape == q.shape[:2] == k.shape[:2]:
        raise ValueError(f"segment_ids {segment_ids.shape} must be the [batch, length] of q {q.shape} and k {k.shape}")


def _lengths(name: str, lengths: ArrayLike | None, array: jax.Array) -> jax.Array:
    batch, length = array.shape[:2]
    if lengths is None:
        return jnp.full((batch,), length, jnp.int32)
    lengths = jnp.asarray(lengths, jnp.int32)
    if lengths.shape != (batch,):
        raise ValueError(f"{name} must have shape ({batch},), one for each row, got {lengths.shape}")
    return jnp.clip(lengths, 0, length)


def _window(window: Window | None, causal: bool) -> Window:
    if window is None:
        window = (None, None)
    if not isinstance(window, tuple | list) or len(window) != 2 or any(s is not None and s < 0 for s in window):
        raise ValueError(f"window must be (left, right), each None or at least 0, got {window!r}")
    return window[0], 0 if causal else window[1]
