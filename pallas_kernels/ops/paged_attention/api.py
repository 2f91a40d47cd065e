"""`paged_attention`: its arguments are checked here, and the kernel or the reference chosen."""

import jax
from jax.typing import ArrayLike

from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import dispatch
from pallas_kernels.ops.decode_attention.api import as_index, as_page_table, check_cache, checked_window
from pallas_kernels.ops.decode_attention.quantized import Cache
from pallas_kernels.ops.paged_attention import kernel, reference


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
