"""`write_pages` and `paged_attention`, the two halves of a prefill into a paged cache: their arguments."""

import jax
from jax.typing import ArrayLike

from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import dispatch
from pallas_kernels.ops.decode_attention.api import as_index, as_page_table, check_cache, checked_window
from pallas_kernels.ops.decode_attention.quantized import Cache
from pallas_kernels.ops.paged_attention import kernel, reference


def write_pages[C: Cache](
    qkv: jax.Array,
    keys: C,
    values: C,
    pages: ArrayLike,
    lengths: ArrayLike,
    *,
    layer: ArrayLike = 0,
    backend: Backend = "auto",
) -> tuple[C, C]:
    """Fills whole pages of a cache with a prompt's keys and values, for `paged_attention` to read.

    Args:
      qkv: [R, page_size, heads + 2 * kv_heads, dim]: the queries' heads, which it ignores, the keys' and the values'.
      keys, values, layer: as in `decode_attention` with a page table. A traced layer out of range writes nothing.
      pages: [R], a different page for each row. A row whose page is outside the pool, such as -1, writes nothing.
      lengths: [R], each row's tokens. The rest of its page becomes zeros.

    Returns:
      The keys and the values, updated in place if they are donated or inside a loop.
    """
    pages, lengths = as_index("pages", pages), as_index("lengths", lengths)
    check_cache(keys, values, layer, pages, "qkv", qkv)
    _, _, kv_heads, size, dim = keys.shape
    if qkv.ndim != 4 or qkv.shape[1::2] != (size, dim) or qkv.shape[2] < 2 * kv_heads:
        raise ValueError(f"this cache needs qkv (rows, {size}, heads + {2 * kv_heads}, {dim}), got {qkv.shape}")
    if not pages.shape == lengths.shape == qkv.shape[:1]:
        raise ValueError(f"pages and lengths must both be ({len(qkv)},), got {pages.shape} and {lengths.shape}")
    choice = choose("write_pages", backend, unsupported=kernel.unsupported_write(qkv, keys))
    arrays = qkv, keys, values, pages, lengths, as_index("layer", layer)
    return dispatch(choice, kernel.write_pages, reference.write_pages, *arrays)


def paged_attention[C: Cache](
    q: jax.Array,
    keys: C,
    values: C,
    page_table: ArrayLike,
    starts: ArrayLike,
    *,
    layer: ArrayLike = 0,
    window: int | None = None,
    scale: float | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """Causal attention of whole pages of queries to a paged cache that already holds their keys and values.

    It is for prefill, where each row is one page of some prompt. It only reads the cache, and has no gradient. A traced
    layer, a start or a page that is out of range gives its row NaN.

    Args:
      q: [R, page_size, heads, dim].
      keys, values, layer, window, scale: as in `decode_attention` with a page table.
      page_table: [R, pages a row]. Every slot of a page that a row's queries see must be finite. The other entries may
        hold anything.
      starts: [R], the position of each row's first query, which is a multiple of page_size.

    Returns:
      [R, page_size, heads, dim].
    """
    table, starts = as_page_table(page_table), as_index("starts", starts)
    check_cache(keys, values, layer, table, "q", q)
    _, _, kv_heads, size, dim = keys.shape
    if (
        q.ndim != 4
        or q.shape != (len(table), size, q.shape[2], dim)
        or q.shape[2] % kv_heads
        or starts.shape != q.shape[:1]
    ):
        raise ValueError(
            f"this cache and table need q ({len(table)}, {size}, heads, {dim}), where heads is a multiple of"
            f" {kv_heads}, and starts ({len(table)},), got {q.shape} and {starts.shape}"
        )
    scale = dim**-0.5 if scale is None else float(scale)
    return dispatch(
        choose("paged_attention", backend, unsupported=kernel.unsupported(q, keys, scale, backend)),
        kernel.paged_attention,
        reference.paged_attention,
        *(q, keys, values, table, starts, as_index("layer", layer)),
        window=checked_window(window, table.shape[1] * size),
        scale=scale,
    )
