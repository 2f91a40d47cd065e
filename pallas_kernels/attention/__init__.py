"""Multi-head attention over whole sequences."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.attention import kernels, reference
from pallas_kernels.attention.call import Factors, Mask, Operands, Window
from pallas_kernels.backend import Backend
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
    segment_ids: ArrayLike | None = None,
    q_scale: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
) -> Any:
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
      segment_ids: integers [B, T]; a query sees only keys of its own segment.
      q_scale, k_scale, v_scale: for fp8 operands, the positive number that each stored value is to be multiplied by:
        a scalar, or [B, that operand's heads].
      out_dtype: by default q's dtype, or bfloat16 if that is fp8.
      return_lse: also return the log of each query's sum of exp(score), which is -inf if it sees no key.

    Returns:
      [B, Tq, heads, dim]; with `return_lse`, that and float32 [B, heads, Tq].
    """
    _check_operands(q, k, v)
    if q_lengths is None and q.shape[1] == k.shape[1]:
        q_lengths = kv_lengths
    lengths = _lengths("q_lengths", q_lengths, q), _lengths("kv_lengths", kv_lengths, k)
    call = Operands((q, k, v)), Mask(*lengths, _segments(segment_ids, q, k)), _factors(q, k, q_scale, k_scale, v_scale)
    return _attend(*call, _window(window, causal), scale, out_dtype, return_lse, backend)


def packed_attention(
    qkv: jax.Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
) -> Any:
    """Self-attention straight from a fused projection, which saves copying q, k and v out of it.

    `qkv` is [B, T, 3 * heads, dim]: the query heads, then the keys', then the values'. The rest is as in `attention`.
    """
    if qkv.ndim != 4 or qkv.shape[2] % 3:
        raise ValueError(f"qkv must be [batch, length, 3 * heads, dim], got {qkv.shape}")
    lengths = _lengths("lengths", lengths, qkv)
    mask = Mask(lengths, lengths, _segments(segment_ids, qkv, qkv))
    return _attend(Operands((qkv,)), mask, None, _window(window, causal), scale, None, return_lse, backend)


def _attend(
    operands: Operands,
    mask: Mask,
    factors: Factors | None,
    window: Window,
    scale: float | None,
    out_dtype: DTypeLike | None,
    return_lse: bool,
    backend: Backend,
) -> Any:
    q = operands.arrays[0]
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    out_dtype = jnp.dtype((jnp.bfloat16 if q.dtype.itemsize == 1 else q.dtype) if out_dtype is None else out_dtype)
    result = dispatch(
        *kernels.pick(operands, factors, scale, out_dtype, backend),
        reference.forward,
        *(operands, mask, factors),
        window=window,
        scale=scale,
        with_lse=bool(return_lse),
        out_dtype=out_dtype,
    )
    return tuple(result) if return_lse else result.out


def _check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(
            f"q must be [batch, Tq, heads, dim] and k and v [batch, Tk, kv_heads, dim], got {q.shape}, {k.shape}"
            f" and {v.shape}"
        )
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"the {q.shape[2]} query heads must be a multiple of the {k.shape[2]} key heads")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype, got {q.dtype}, {k.dtype} and {v.dtype}")


def _segments(segment_ids: ArrayLike | None, q: jax.Array, k: jax.Array) -> jax.Array | None:
    if segment_ids is None:
        return None
    ids = jnp.asarray(segment_ids)
    if not ids.shape == q.shape[:2] == k.shape[:2]:
        raise ValueError(f"segment_ids {ids.shape} must be the [batch, length] of q {q.shape} and k {k.shape}")
    return ids.astype(jnp.int32)


def _factors(q: jax.Array, k: jax.Array, *scales: ArrayLike | None) -> Factors | None:
    if all(scale is None for scale in scales):
        return None

    def for_each_query_head(name: str, scale: ArrayLike | None, operand: jax.Array) -> jax.Array:
        scale, shape = jnp.asarray(1 if scale is None else scale, jnp.float32), (q.shape[0], operand.shape[2])
        if scale.shape not in ((), shape):
            raise ValueError(f"{name}_scale must be a scalar or [batch, heads], {shape}, got {scale.shape}")
        return jnp.repeat(jnp.broadcast_to(scale, shape), q.shape[2] // shape[1], axis=1)

    q_scale, k_scale, v_scale = map(for_each_query_head, "qkv", scales, (q, k, k))
    return Factors(q_scale * k_scale, v_scale)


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
