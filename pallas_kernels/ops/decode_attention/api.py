"""`decode_attention`: its arguments are checked here, and a back end's kernel chosen."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import dispatch
from pallas_kernels.ops.decode_attention import kernel, reference
from pallas_kernels.ops.decode_attention.quantized import Cache, QuantizedCache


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
      layer: which layer of the cache to use. It may be traced: one out of range then gives NaN and writes nothing.
      page_table: [B, pages a row]. Token t of row b is in slot t % page_size of page `page_table[b, t // page_size]`.
        An entry for no token that the query sees may hold anything. Any other, if outside the pool, gives NaN for its
        row. Rows may share pages, apart from those that take the new tokens.
      window: how many earlier keys the query sees, beside its own. None is all.
      scale: 1 / sqrt(dim) by default.

    Returns:
      (out [B, heads, dim], keys, values).
    """
    lengths, table = as_index("lengths", lengths), None if page_table is None else as_page_table(page_table)
    check_cache(keys, values, layer, table, "qkv", qkv)
    _, pages, kv_heads, slots, dim = keys.shape
    batch, capacity = (pages, slots) if table is None else (len(table), table.shape[1] * slots)
    fits = qkv.ndim == 3 and qkv.shape[::2] == (batch, dim) and lengths.shape == (batch,)
    if not fits or qkv.shape[1] % kv_heads or qkv.shape[1] < 3 * kv_heads:
        raise ValueError(
            f"this cache needs qkv ({batch}, heads + {2 * kv_heads}, {dim}), where heads is a multiple of {kv_heads},"
            f" and lengths ({batch},), got {qkv.shape} and {lengths.shape}"
        )
    choice = choose(
        "decode_attention",
        backend,
        unsupported=kernel.unsupported(qkv, keys, table is not None, backend),
        triton_unsupported=_triton_unsupported(qkv, keys),
    )
    if choice.backend == "triton":
        from pallas_kernels.ops.decode_attention import triton_kernel
    return dispatch(
        choice,
        triton_kernel.decode_attention if choice.backend == "triton" else kernel.decode_attention,
        reference.decode_attention,
        *(qkv, keys, values, lengths, as_index("layer", layer), table),
        window=checked_window(window, capacity),
        scale=dim**-0.5 if scale is None else float(scale),
    )


def as_index(name: str, value: ArrayLike) -> jax.Array:
    """int32. A 64-bit value that is out of range stays so, where a plain cast could wrap it onto a real place."""
    array = jnp.asarray(value) if any(isinstance(a, jax.Array) for a in jax.tree.leaves(value)) else np.asarray(value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must be integers, got {array.dtype}")
    return jnp.asarray(array.clip(-1, 2**31 - 1) if array.dtype.itemsize > 4 else array, jnp.int32)


def as_page_table(value: ArrayLike) -> jax.Array:
    if (table := as_index("page_table", value)).ndim != 2 or not table.shape[1]:
        raise ValueError(f"page_table must be [batch, pages a row], got {table.shape}")
    return table


def checked_window(window: int | None, capacity: int) -> int | None:
    """One that holds the whole cache becomes None."""
    if window is not None and not (isinstance(window, int | np.integer) and window >= 0):
        raise ValueError(f"window must be None or an integer from 0 up, got {window!r}")
    return None if window is None or window >= capacity else int(window)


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


def check_cache(keys: Cache, values: Cache, layer: ArrayLike, table: jax.Array | None, name: str, x: jax.Array) -> None:
    """`x` is the array with the queries, and `name` its argument's."""
    if len(keys.shape) != 5 or keys.shape != values.shape or 0 in keys.shape[2:]:
        layout = "batch, kv_heads, capacity" if table is None else "pages, kv_heads, page_size"
        raise ValueError(f"keys and values must both be [layers, {layout}, dim], got {keys.shape} and {values.shape}")
    if np.ndim(layer) or (isinstance(layer, int | np.integer) and not 0 <= int(layer) < keys.shape[0]):
        raise ValueError(f"layer must be one integer from 0 to {keys.shape[0] - 1}, got {layer!r}")
    of_keys, of_values = (f"{a.bits} bits" if isinstance(a, QuantizedCache) else a.dtype.name for a in (keys, values))
    if of_keys != of_values or not (isinstance(keys, QuantizedCache) or of_keys == x.dtype.name):
        raise ValueError(
            f"{name} and the cache must share a dtype, unless keys and values are quantised alike, got"
            f" {x.dtype}, {of_keys} and {of_values}"
        )
