"""Filling a paged cache, and attending to it, in plain jax.numpy: the definitions that the kernels answer to."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.backend import default_device
from pallas_kernels.common.mosaic import NO_SCORE
from pallas_kernels.ops.decode_attention.quantized import Cache, QuantizedCache, written

type Softmax = tuple[jax.Array, jax.Array, jax.Array]  # (row_max [...], row_sum [...], acc [..., D])

# Keys in one step of the loop. On an accelerator each step waits for the host, so the steps are long.
_CPU_BLOCK, _BLOCK = 128, 512


def write_pages[C: Cache](
    qkv: jax.Array, keys: C, values: C, pages: jax.Array, lengths: jax.Array, layer: jax.Array
) -> tuple[C, C]:
    """qkv [R, S, H + 2K, D] and keys, values [L, pages, K, S, D] -> (keys, values)."""
    _, _, kv_heads, size, _ = keys.shape
    live = (jnp.arange(size) < lengths[:, None])[:, None, :, None]
    k, v = jnp.split(jnp.where(live, qkv[:, :, -2 * kv_heads :].swapaxes(1, 2), 0), 2, axis=1)
    return written(keys, (layer, pages), k), written(values, (layer, pages), v)


def paged_attention(
    q: jax.Array, keys: Cache, values: Cache, page_table: jax.Array, starts: jax.Array, layer: jax.Array,
    *, window: int | None, scale: float,
) -> jax.Array:  # fmt: skip
    """q [R, S, H, D] and keys, values [L, pages, K, S, D] -> [R, S, H, D]."""
    (rows, size, heads, dim), kv_heads = q.shape, keys.shape[2]
    valid = in_range(keys, page_table, starts, layer)
    positions = jnp.where(valid, starts, 0)[:, None] + jnp.arange(size)
    first = 0 * positions if window is None else positions - window
    grouped = q.reshape(rows, size, kv_heads, heads // kv_heads, dim).transpose(0, 2, 3, 1, 4)
    acc = jnp.zeros_like(grouped, jnp.promote_types(q.dtype, jnp.float32))
    empty = acc[..., 0] + NO_SCORE, acc[..., 0], acc
    out = attend_to_pages(grouped, keys, values, layer, page_table, first, positions + 1, scale, empty)
    return jnp.where(valid[:, None, None, None], out.transpose(0, 3, 1, 2, 4).reshape(q.shape), jnp.nan).astype(q.dtype)


def in_range(keys: Cache, page_table: jax.Array, starts: jax.Array, layer: jax.Array) -> jax.Array:
    """[R]: whether the layer exists, and the row starts where one of its table's pages does."""
    layers, _, _, size, _ = keys.shape
    in_table = (starts >= 0) & (starts // size < page_table.shape[1])
    return in_table & (starts % size == 0) & (layer >= 0) & (layer < layers)


def attend_to_pages(
    q: jax.Array, keys: Cache, values: Cache, layer: jax.Array, page_table: jax.Array,
    first: jax.Array, end: jax.Array, scale: Any, initial: Softmax,
) -> jax.Array:  # fmt: skip
    """Queries [R, K, group, n, D] attend to their rows' tokens [first, end), each [R, n] -> the same shape.

    It continues the online softmax `initial`, a few pages at a time, so its cost follows the tokens that are seen. One
    of those in a page outside the pool gives its row NaN.
    """
    on_cpu, (_, pool, kv_heads, size, dim) = default_device().platform == "cpu", keys.shape
    count = min(max((_CPU_BLOCK if on_cpu else _BLOCK) // size, 1), page_table.shape[1])
    if on_cpu and q.shape[3] == 1:  # For one token, joining pages would cost more than multiplying them.
        count = 1

    def product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        # On a CPU, a matrix-vector product for each head of a small group is far faster than one thin matmul.
        if on_cpu and a.shape[2] == 1 and 1 < a.shape[1] <= 8:
            return jnp.concatenate([product(spec, part, b) for part in jnp.split(a, a.shape[1], axis=1)], axis=1)
        return jnp.einsum(spec, a, b, precision="highest", preferred_element_type=initial[2].dtype)

    def one_row(row: Any) -> jax.Array:
        q, table, first, end, softmax = row

        def step(carry: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
            column, (row_max, row_sum, acc) = carry
            pages = table.at[column + jnp.arange(count)].get(mode="clip")
            tokens = column * size + jnp.arange(count * size)
            visible = (tokens >= first[:, None]) & (tokens < end[:, None])

            def block(cache: Cache) -> jax.Array:
                """[K, tokens, D]. The slots that no query sees may hold NaN, which a zero weight would not cancel."""
                part = jax.tree.map(lambda a: a.at[layer, pages].get(mode="clip"), cache)
                part = part.dequantize(q.dtype) if isinstance(part, QuantizedCache) else part.astype(q.dtype)
                part = jnp.where(((pages >= 0) & (pages < pool))[:, None, None, None], part, jnp.nan)
                return jnp.where(visible.any(0)[:, None], part.swapaxes(0, 1).reshape(kv_heads, -1, dim), 0)

            scores = jnp.where(visible, product("kgnd,ktd->kgnt", q, block(keys)) * scale, -jnp.inf)
            new_max = jnp.maximum(row_max, scores.max(-1))
            weights, rescale = jnp.exp(scores - new_max[..., None]), jnp.exp(row_max - new_max)
            acc = acc * rescale[..., None] + product("kgnt,ktd->kgnd", weights.astype(q.dtype), block(values))
            return column + count, (new_max, row_sum * rescale + weights.sum(-1), acc)

        carry = jnp.maximum(first.min(), 0) // size, softmax
        _, (_, row_sum, acc) = lax.while_loop(lambda carry: carry[0] * size < end.max(), step, carry)
        return acc / row_sum[..., None]

    # A CPU takes one row at a time, so that a short row does not cost as much as the longest.
    rows = q, page_table, first, end, initial
    return lax.map(one_row, rows) if on_cpu else jax.vmap(one_row)(rows)
