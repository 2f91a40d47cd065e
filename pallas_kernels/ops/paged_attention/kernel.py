"""Prefill into a paged cache on Hopper.

One kernel copies keys and values into their pages, which XLA's scatter does at a tenth of the copy rate. The other is
flash attention's forward kernel, with its keys and values found through a page table.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import Backend
from pallas_kernels.common.dispatch import in_place
from pallas_kernels.common.mosaic import WGMMA_ROWS, Ref, div, rem
from pallas_kernels.ops.attention import forward
from pallas_kernels.ops.attention.pipeline import Heads, Pipeline, flattened
from pallas_kernels.ops.attention.reference import Descales, Mask
from pallas_kernels.ops.attention.schedule import Tuning
from pallas_kernels.ops.decode_attention.kernel import sequential_under_vmap
from pallas_kernels.ops.decode_attention.quantized import Cache, QuantizedCache
from pallas_kernels.ops.paged_attention.reference import in_range

_HEAD_OF_A_PAGE = mosaic.row_layout(rows=16, warps=1, lanes=8, vector=8)  # a thread moves 16 bytes at a time


def unsupported_write(qkv: jax.Array, keys: Cache) -> str | None:
    _, size, _, dim = qkv.shape
    if isinstance(keys, QuantizedCache):
        return "the kernel takes a cache of floats, not a quantised one"
    if qkv.size == 0 or keys.size == 0:
        return "the arrays are empty"
    if size % 16 or dim % 64 or size * dim > 128 * 128:
        return f"the kernel takes pages of 16n slots by 64n dims, up to 16,384 in all, not {size} by {dim}"
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, qkv.dtype)


@sequential_under_vmap
def write_pages(
    qkv: jax.Array, keys: jax.Array, values: jax.Array, pages: jax.Array, lengths: jax.Array, layer: jax.Array,
    *, interpret: bool,
) -> tuple[jax.Array, jax.Array]:  # fmt: skip
    """The kernel for `reference.write_pages`. A block copies one key head of one page, and then its values."""
    (rows, size, all_heads, dim), (layers, pool, kv_heads, _, _) = qkv.shape, keys.shape

    def body(qkv_ref: Ref, cache_refs: list[Ref], pages_ref: Ref, lengths_ref: Ref, layer_ref: Ref) -> None:
        row, head = mosaic.axis_index("row"), mosaic.axis_index("head")
        page, layer = pages_ref[row], layer_ref[0]

        @pl.when((page >= 0) & (page < pool) & (layer >= 0) & (layer < layers))
        def _() -> None:
            live = plgpu.broadcasted_iota(jnp.int32, (size, dim), 0, layout=_HEAD_OF_A_PAGE) < lengths_ref[row]
            for cache_ref, first_head in zip(cache_refs, (all_heads - 2 * kv_heads, all_heads - kv_heads), strict=True):
                new = mosaic.load(qkv_ref.at[row, :, first_head + head], _HEAD_OF_A_PAGE)
                mosaic.store(cache_ref.at[layer, page, head], jnp.where(live, new, 0.0).astype(qkv.dtype))

    cache_refs = [jax.new_ref(cache) for cache in in_place((keys, values))]
    mosaic.launch(
        body, name="write_pages", interpret=interpret, out_type=(), grid=(rows, kv_heads), grid_names=("row", "head")
    )(qkv, cache_refs, pages, lengths, layer.reshape(1))
    # One at a time: XLA would take the pair for the kernel's own result, and log a warning for each layer.
    return in_place(jax.freeze(cache_refs[0])), in_place(jax.freeze(cache_refs[1]))


def unsupported(q: jax.Array, keys: Cache, scale: float, backend: Backend) -> str | None:
    _, size, _, dim = q.shape
    if isinstance(keys, QuantizedCache):
        return "the kernel takes a cache of floats, not a quantised one"
    if q.size == 0 or not scale > 0:
        return "the kernel takes a positive scale, and arrays that are not empty"
    if size % WGMMA_ROWS:
        return f"the kernel takes pages of a multiple of {WGMMA_ROWS} slots, not {size}"
    if dim % 32 or dim > 256:
        return f"the kernel takes head dims that are multiples of 32 up to 256, not {dim}"
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, q.dtype) or forward.unsupported(q.dtype, backend)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Pages:
    """One layer of a pool, for `Pipeline` to stream as it does `Heads`. An index out of range reads the nearest."""

    array: Ref  # [layers x pages x kv_heads, page size, dim]
    table: Ref
    layer: Ref  # [1]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # of the pool
    group: int = dataclasses.field(metadata={"static": True})
    zero_padding = False

    def at(self, row: jax.Array, head: jax.Array, start: jax.Array, count: int) -> Ref:
        layers, pages, kv_heads, size, _ = self.shape
        layer, entry = jnp.clip(self.layer[0], 0, layers - 1), self.table[row, div(start, size)]
        page = layer * pages + jnp.clip(entry, 0, pages - 1)
        return self.array.at[page * kv_heads + div(head, self.group), pl.ds(pl.multiple_of(rem(start, size), 8), count)]

    def slots(self, slots: int, count: int) -> Ref:
        return mosaic.swizzled((slots, count, self.shape[-1]), self.array.dtype)


def paged_attention(
    q: jax.Array, keys: jax.Array, values: jax.Array, page_table: jax.Array, starts: jax.Array, layer: jax.Array,
    *, window: int | None, scale: float, interpret: bool,
) -> jax.Array:  # fmt: skip
    """The kernel for `reference.paged_attention`."""
    (rows, size, heads, dim), (_, pages, kv_heads, _, _) = q.shape, keys.shape
    valid = in_range(keys, page_table, starts, layer)
    starts, firsts = jnp.where(valid, starts, 0)[:, None], size * jnp.arange(page_table.shape[1])  # of each page
    seen = (firsts <= starts) & (True if window is None else firsts + size > starts - window)
    valid &= ~(seen & ((page_table < 0) | (page_table >= pages))).any(1)
    # The kernel multiplies each head's output by a factor anyway, so a bad row's NaN costs no pass of its own.
    ones = jnp.ones((rows, heads), jnp.float32)
    descales = Descales(ones, jnp.where(valid[:, None], ones, jnp.nan))

    queries = Heads(flattened(q, dim), dim)
    streamed = [
        _Pages(pool.reshape(-1, size, dim), page_table, layer.reshape(1), pool.shape, heads // kv_heads)
        for pool in (keys, values)
    ]
    mask = Mask(jnp.full(rows, size, jnp.int32), starts[:, 0] + size, None, (window, 0))
    tuning = Tuning(consumers=1, block_kv=WGMMA_ROWS, stages=4 if dim <= 128 else 2)
    out_type, attend = jax.ShapeDtypeStruct(queries.array.shape, q.dtype), functools.partial(forward.attend, scale)
    pipeline = Pipeline([queries], streamed, mask, heads, tuning, interpret)
    return pipeline.run(attend, descales, out_type=out_type, out_dtype=q.dtype, name="paged_attention").reshape(q.shape)
