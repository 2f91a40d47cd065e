"""Attention for one new token a row, against a cache that it extends."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.backend import Backend, choose
from pallas_kernels.decode_attention import reference, split_kv
from pallas_kernels.dispatch import dispatch


def decode_attention(
    qkv: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: ArrayLike,
    *,
    layer: ArrayLike = 0,
    window: int | None = None,
    scale: float | None = None,
    backend: Backend = "auto",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Appends each row's new key and value to the cache, and attends to the cache with the new query.

    Under jit the append is in place wherever the old cache is dead: in a loop's carry, or donated.

    Args:
      qkv: [B, 3 * heads, dim], the fused projection of the new token: queries, then keys, then values.
      keys, values: [layers, B, heads, capacity, dim]. Slots from `lengths` on may hold anything.
      lengths: [B], the tokens that each row already has. A row with no free slot gives NaN and is left unchanged.
      layer: which layer of the cache to use. It may be traced.
      window: how many earlier keys the query sees, beside its own. None is all.
      scale: 1 / sqrt(dim) by default.

    Returns:
      (out [B, heads, dim], keys, values).
    """
    lengths = jnp.asarray(lengths, jnp.int32)
    if keys.ndim != 5 or keys.shape != values.shape:
        raise ValueError(
            f"keys and values must both be [layers, batch, heads, capacity, dim], got {keys.shape} and {values.shape}"
        )
    layers, batch, heads, _, dim = keys.shape
    if qkv.shape != (batch, 3 * heads, dim) or lengths.shape != (batch,):
        raise ValueError(
            f"this cache needs qkv {(batch, 3 * heads, dim)} and lengths {(batch,)}, got {qkv.shape} and"
            f" {lengths.shape}"
        )
    if not qkv.dtype == keys.dtype == values.dtype:
        raise ValueError(f"qkv and the cache must share a dtype, got {qkv.dtype}, {keys.dtype} and {values.dtype}")
    if isinstance(layer, int) and not 0 <= layer < layers:
        raise ValueError(f"layer must be from 0 to {layers - 1}, got {layer}")
    if window is not None and window < 0:
        raise ValueError(f"window must be None or at least 0, got {window}")
    return dispatch(
        choose("decode_attention", backend, unsupported=split_kv.unsupported(keys)),
        split_kv.decode_attention,
        reference.decode_attention,
        *(qkv, keys, values, lengths, jnp.asarray(layer, jnp.int32)),
        window=window,
        scale=dim**-0.5 if scale is None else float(scale),
    )
