"""`embed`: its arguments."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import dispatch, over_sharded_rows
from pallas_kernels.ops.embedding import kernel, reference


def embed(
    tokens: jax.Array,
    positions: jax.Array | None,
    token_table: jax.Array,
    position_table: jax.Array | None,
    *,
    vocab_size: int | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """token_table[tokens] + position_table[positions], in float32. An index outside its table gives a row of NaN.

    Args:
      tokens, positions: integers of one shape [...].
      token_table, position_table: [rows, width]. With None as the second, as for a model with rotary positions,
        nothing is added, and `positions` is not read.
      vocab_size: the rows of token_table that are real, if it is padded.

    Returns:
      [..., width].
    """
    lookups = [(tokens, token_table)]
    if position_table is not None:
        if positions is None:
            raise ValueError("a position_table needs positions")
        lookups.append((positions, position_table))
    for ids, table in lookups:
        if ids.shape != tokens.shape or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(
                f"tokens and positions must be integers of one shape, {list(tokens.shape)}, got"
                f" {ids.dtype}{list(ids.shape)}"
            )
        if table.ndim != 2 or table.shape[1] != token_table.shape[1]:
            raise ValueError(f"the tables must be [rows, width], of one width, got {[t.shape for _, t in lookups]}")
    rows = token_table.shape[0]
    if vocab_size is not None and not 0 < vocab_size <= rows:
        raise ValueError(f"vocab_size must be from 1 to the table's {rows} rows, got {vocab_size}")
    choice = choose("embed", backend, unsupported=kernel.unsupported(tokens, [table for _, table in lookups]))
    call = functools.partial(dispatch, choice, kernel.EMBED, reference.embed, vocab_size=vocab_size or rows)
    flat = tuple(ids.reshape(-1).astype(jnp.int32) for ids, _ in (lookups[0], lookups[-1]))
    return over_sharded_rows(call, flat, token_table, position_table).reshape(*tokens.shape, token_table.shape[1])
