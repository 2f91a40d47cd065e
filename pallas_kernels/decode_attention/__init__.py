"""Attention for one new token a row, against a cache that it extends."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels import mosaic
from pallas_kernels.backend import Backend, choose
from pallas_kernels.decode_attention import reference, split_kv
from pallas_kernels.decode_attention.quantized import Cache, QuantizedCache
from pallas_kernels.dispatch import dispatch


def decode_attention[C: Cache](
    qkv: jax.Array,
    keys: C,
    values: C,
    lengths: ArrayLike,
    *,
    layer: ArrayLike = 0,
    page_table: ArrayLike | None = None,
    window: int | None = None,
    scale: float | None = None,
    backend: Backend = "auto",
) -> tuple[jax.Array, C, C]:
    """Appends each row's new key and value to the cache, and attends to the cache with the new query.

    Under jit the append is in place wherever the old cache is dead: in a loop's carry, or donated.

    Args:
      qkv: [B, heads + 2 * kv_heads, dim], the fused projection of the new token: queries, then keys, then values.
        Query head h uses key head h // (heads // kv_heads).
      keys, values: [layers, B, kv_heads, capacity, dim], or with a page table [layers, pages, kv_heads, page_size,
        dim]. A row's slots from `lengths` on may hold anything. Both may be a `QuantizedCache`: the new key and
        value are then rounded as they are stored, though this step sees them as they came.
      lengths: [B], the tokens that each row already has. A row with no free slot gives NaN and is left unchanged.
      layer: which layer of the cache to use. It may be traced.
      page_table: [B, pages a row]. Token t of row b is in slot t % page_size of page `page_table[b, t // page_size]`.
        An entry for no token that the query sees may hold anything. Any other, if outside the pool, gives NaN for its
        row. Rows may share pages, apart from those that take the new tokens.
      window: how many earlier keys the query sees, beside its own. None is all.
      scale: 1 / sqrt(dim) by default.

    Returns:
      (out [B, heads, dim], keys, values).
    """
    lengths = jnp.asarray(lengths, jnp.int32)
    table = None if page_table is None else jnp.asarray(page_table)
    _check_arrays(qkv, keys, values, lengths, table)
    if isinstance(layer, int) and not 0 <= layer < keys.shape[0]:
        raise ValueError(f"layer must be from 0 to {keys.shape[0] - 1}, got {layer}")
    if window is not None and window < 0:
        raise ValueError(f"window must be None or at least 0, got {window}")
    choice = choose(
        "decode_attention",
        backend,
        unsupported=split_kv.unsupported(qkv, keys, table is not None, backend),
        triton_unsupported=_triton_unsupported(qkv, keys),
    )
    if choice.backend == "triton":
        from pallas_kernels.decode_attention import triton_kernel
    return dispatch(
        choice,
        triton_kernel.decode_attention if choice.backend == "triton" else split_kv.decode_attention,
        reference.decode_attention,
        *(qkv, keys, values, lengths, jnp.asarray(layer, jnp.int32)),
        None if table is None else table.astype(jnp.int32),
        window=window,
        scale=keys.shape[-1] ** -0.5 if scale is None else float(scale),
    )


def _triton_unsupported(qkv: jax.Array, keys: Cache) -> str | None:
    if isinstance(keys, QuantizedCache):
        return "the kernel takes a cache of floats, not a quantised one"
    if qkv.size == 0 or keys.size == 0:
        return "the arrays are empty"
    if qkv.shape[2] > 256:
        return f"the kernel takes head dims up to 256, not {qkv.shape[2]}"
    if (group := qkv.shape[1] // keys.shape[2] - 2) > 64:
        return f"the kernel takes up to 64 query heads for each key head, not {group}"
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, qkv.dtype)


def _check_arrays(qkv: jax.Array, keys: Cache, values: Cache, lengths: jax.Array, table: jax.Array | None) -> None:
    if len(keys.shape) != 5 or keys.shape != values.shape or 0 in keys.shape[2:]:
        layout = "batch, kv_heads, capacity" if table is None else "pages, kv_heads, page_size"
        raise ValueError(f"keys and values must both be [layers, {layout}, dim], got {keys.shape} and {values.shape}")
    if table is not None and (table.ndim != 2 or not table.shape[1] or not jnp.issubdtype(table.dtype, jnp.integer)):
        raise ValueError(f"page_table must be integers [batch, pages a row], got {table.dtype} {table.shape}")
    batch, kv_heads, dim = keys.shape[1] if table is None else len(table), keys.shape[2], keys.shape[4]
    fits = qkv.ndim == 3 and qkv.shape[::2] == (batch, dim) and lengths.shape == (batch,)
    if not fits or qkv.shape[1] % kv_heads or qkv.shape[1] < 3 * kv_heads:
        raise ValueError(
            f"this cache needs qkv ({batch}, heads + {2 * kv_heads}, {dim}), where heads is a multiple of {kv_heads},"
            f" and lengths ({batch},), got {qkv.shape} and {lengths.shape}"
        )
    of_keys, of_values = (f"{a.bits} bits" if isinstance(a, QuantizedCache) else a.dtype.name for a in (keys, values))
    if of_keys != of_values or not (isinstance(keys, QuantizedCache) or of_keys == qkv.dtype.name):
        raise ValueError(
            "qkv and the cache must share a dtype, unless keys and values are quantised alike, got"
            f" {qkv.dtype}, {of_keys} and {of_values}"
        )
