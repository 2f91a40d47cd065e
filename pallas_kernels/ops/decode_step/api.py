"""`decode_step`: its arguments are checked here, and the kernel or the reference chosen."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import dispatch
from pallas_kernels.common.quantized import QuantizedMatrix
from pallas_kernels.ops.decode_attention.api import as_index, as_page_table, checked_window
from pallas_kernels.ops.decode_attention.quantized import Cache
from pallas_kernels.ops.decode_step import kernel, reference
from pallas_kernels.ops.decode_step.reference import Step
from pallas_kernels.ops.decode_step.weights import Block, Matrices, Stack, bits_of
from pallas_kernels.ops.rope.api import cos_and_sin


def decode_step(
    matrices: Matrices,
    stack: Stack,
    token: jax.Array,
    keys: Cache,
    values: Cache,
    lengths: jax.Array,
    *,
    block: Block,
    vocab_size: int,
    dtype: DTypeLike = jnp.float16,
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
      vocab_size: the rows of the embedding and the head that are real.
      dtype: what quantised matrices multiply in. Floats multiply in their own.
      inverse_frequencies: [dim / 2], to rotate the queries and keys as `rope` does, with `rope_scale` as its `scale`.

    Check `timed_out` in the result: it is how the kernel reports that its blocks could not all run at once.
    """
    token, lengths = as_index("token", token), as_index("lengths", lengths)
    table, first = None if page_table is None else as_page_table(page_table), matrices.layers[0]["qkv"]
    dtype = jnp.dtype(dtype if isinstance(first, QuantizedMatrix) else first.dtype)
    _check_weights(block, matrices, stack, vocab_size)
    _check_cache(block, len(matrices.layers), keys, values, dtype)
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
    unsupported = kernel.unsupported(block, matrices, batch, dtype) or kernel.unsupported_cache(keys, table is not None)
    return dispatch(
        choose("decode_step", backend, unsupported=unsupported),
        kernel.decode_step,
        reference.decode_step,
        *(matrices, stack, token, keys, values, lengths, table, rotation),
        block=block,
        dtype=dtype,
        vocab_size=vocab_size,
        window=window,
        epsilon=float(epsilon),
    )


def _has_its_pages(table: jax.Array, lengths: jax.Array, pages: int, size: int, window: int | None) -> jax.Array:
    """[B]: whether every page that a row reads or writes is in the pool."""
    starts, newest = size * jnp.arange(table.shape[1]), lengths[:, None]
    is_unused = starts > newest if window is None else (starts > newest) | (starts + size <= newest - window)
    return (is_unused | (table >= 0) & (table < pages)).all(1)


def _check_weights(block: Block, matrices: Matrices, stack: Stack, vocab_size: int) -> None:
    """The kernel reads every layer's matrices by their addresses alone, so each must be just like the first's."""
    for layer in matrices.layers:
        if (shapes := {name: tuple(matrix.shape) for name, matrix in layer.items()}) != block.shapes:
            raise ValueError(f"this block needs matrices of shapes {block.shapes}, got {shapes}")
    every = [matrix for layer in matrices.layers for matrix in layer.values()]
    if len({(bits_of(m), getattr(m, "dtype", None), getattr(m, "group_size", None)) for m in every}) > 1:
        raise ValueError("the layers' matrices must all have one dtype, or all be quantised alike")
    bits = bits_of(every[0])
    wanted = block.width, sum(rows for rows, _ in block.shapes.values()), len(matrices.layers), bits == 8, bits == 4
    layers = len(stack.numbers) - stack.start("attention_scales", 0)
    if (stack.size("norms"), stack.size("biases"), layers, stack.size("scales") > 0, stack.grids is not None) != wanted:
        raise ValueError("the stack was not made from these layers")
    tables, rows = [table.shape for table in matrices[1:] if table is not None], matrices.tokens.shape[0]
    if any(shape[1:] != (block.width,) for shape in tables) or not 0 < vocab_size <= min(rows, tables[-1][0]):
        raise ValueError(f"the tables must be {block.width} wide and cover {vocab_size} ids, got {tables}")


def _check_cache(block: Block, layers: int, keys: Cache, values: Cache, dtype: DTypeLike) -> None:
    if keys.shape != values.shape or keys.shape[::2] != (layers, block.kv_heads, block.dim) or len(keys.shape) != 5:
        raise ValueError(
            f"keys and values must be [{layers}, batch, {block.kv_heads}, capacity, {block.dim}], got {keys.shape} and"
            f" {values.shape}"
        )
    kinds = [getattr(cache, "bits", None) or cache.dtype for cache in (keys, values)]  # type: ignore[union-attr]
    if str(kinds[0]) != str(kinds[1]) or (isinstance(keys, jax.Array) and keys.dtype != dtype):
        raise ValueError(f"keys and values must be {dtype}, as the matrices are, or quantised alike, got {kinds}")
