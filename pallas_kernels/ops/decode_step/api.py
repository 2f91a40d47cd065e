"""`decode_step`: its arguments are checked here, and the kernel or the reference chosen."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import dispatch
from pallas_kernels.common.quantized import Int8Matrix
from pallas_kernels.ops.decode_attention.api import as_index, as_page_table, checked_window
from pallas_kernels.ops.decode_step import kernel, reference
from pallas_kernels.ops.decode_step.reference import Step
from pallas_kernels.ops.decode_step.weights import Stack, Tables
from pallas_kernels.ops.rope.api import cos_and_sin


def decode_step(
    stack: Stack,
    tables: Tables,
    token: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    *,
    vocab_size: int,
    page_table: ArrayLike | None = None,
    window: int | None = None,
    epsilon: float = 1e-5,
    inverse_frequencies: ArrayLike | None = None,
    rope_scale: float = 1.0,
    backend: Backend = "auto",
) -> Step:
    """Embedding, every layer, the cache append, the final norm, the head and the greedy choice.

    Args:
      token: [B]. An id outside the vocabulary gives its row NaN logits.
      keys, values, lengths, page_table, window: as in `decode_attention`. A row's new token has position `lengths`.
      vocab_size: the rows of the tables that are real.
      inverse_frequencies: [dim / 2], to rotate the queries and keys as `rope` does, with `rope_scale` as its `scale`.

    Check `timed_out` in the result: it is how the kernel reports that its blocks could not all run at once.
    """
    token, lengths = as_index("token", token), as_index("lengths", lengths)
    table = None if page_table is None else as_page_table(page_table)
    _check(stack, tables, keys, values, vocab_size)
    _, pages, _, slots, dim = keys.shape
    batch, capacity = (pages, slots) if table is None else (len(table), table.shape[1] * slots)
    if not token.shape == lengths.shape == (batch,):
        raise ValueError(f"token {token.shape} and lengths {lengths.shape} must be ({batch},), one for each row")
    if inverse_frequencies is not None and jnp.shape(inverse_frequencies) != (dim // 2,):
        raise ValueError(f"inverse_frequencies must have shape ({dim // 2},), got {jnp.shape(inverse_frequencies)}")
    window = checked_window(window, capacity)
    rotation = None if inverse_frequencies is None else cos_and_sin(lengths, inverse_frequencies, rope_scale)
    if table is not None:
        lengths = jnp.where(_has_its_pages(table, lengths, pages, slots, window), lengths, -1)  # as good as full
    unsupported = kernel.unsupported(stack.block, tables, batch, dim, slots, keys.dtype, paged=table is not None)
    return dispatch(
        choose("decode_step", backend, unsupported=unsupported),
        kernel.decode_step,
        reference.decode_step,
        *(stack, tables, token, keys, values, lengths, table, rotation),
        vocab_size=vocab_size,
        window=window,
        epsilon=float(epsilon),
    )


def _has_its_pages(table: jax.Array, lengths: jax.Array, pages: int, size: int, window: int | None) -> jax.Array:
    """[B]: whether every page that a row reads or writes is in the pool."""
    starts, newest = size * jnp.arange(table.shape[1]), lengths[:, None]
    is_unused = starts > newest if window is None else (starts > newest) | (starts + size <= newest - window)
    return (is_unused | (table >= 0) & (table < pages)).all(1)


def _check(stack: Stack, tables: Tables, keys: jax.Array, values: jax.Array, vocab_size: int) -> None:
    layers, width, kv_width = len(stack.biases), stack.block.width, stack.block.kv_width
    if keys.ndim != 5 or keys.shape != values.shape or (len(keys), keys.shape[2] * keys.shape[4]) != (layers, kv_width):
        raise ValueError(
            f"keys and values must be [{layers}, batch, kv_heads, capacity, dim] with kv_heads x dim = {kv_width}, got"
            f" {keys.shape} and {values.shape}"
        )
    if not stack.dtype == keys.dtype == values.dtype:
        raise ValueError(f"the cache must be {stack.dtype}, as the matrices are, not {keys.dtype}")
    if (stack.head is not None) != isinstance(tables.head, Int8Matrix):
        raise ValueError("an int8 head goes with a stack of quantised matrices, and only with one")
    shapes, rows = [table.shape for table in tables if table is not None], tables.tokens.shape[0]
    if any(shape[1:] != (width,) for shape in shapes) or not 0 < vocab_size <= min(rows, tables.head.shape[0]):
        raise ValueError(f"the tables must be {width} wide and cover {vocab_size} ids, got {shapes}")
