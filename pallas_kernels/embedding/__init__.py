"""Token and position embedding."""

import jax
import jax.numpy as jnp

from pallas_kernels.backend import Backend, choose
from pallas_kernels.dispatch import dispatch
from pallas_kernels.embedding import gradient, kernel, reference


def embed(
    tokens: jax.Array,
    positions: jax.Array,
    token_table: jax.Array,
    position_table: jax.Array,
    *,
    vocab_size: int | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """token_table[tokens] + position_table[positions], in float32. An index outside its table gives a row of NaN.

    Args:
      tokens, positions: integers of one shape [...].
      token_table, position_table: [rows, width].
      vocab_size: the rows of token_table that are real, if it is padded.

    Returns:
      [..., width].
    """
    if tokens.shape != positions.shape or not all(jnp.issubdtype(a.dtype, jnp.integer) for a in (tokens, positions)):
        raise ValueError(
            f"tokens and positions must be integers of one shape, got {tokens.dtype}{list(tokens.shape)} and"
            f" {positions.dtype}{list(positions.shape)}"
        )
    if token_table.ndim != 2 or token_table.shape[1:] != position_table.shape[1:]:
        raise ValueError(f"both tables must be [rows, width], got {token_table.shape} and {position_table.shape}")
    rows = token_table.shape[0]
    if vocab_size is not None and not 0 < vocab_size <= rows:
        raise ValueError(f"vocab_size must be from 1 to the table's {rows} rows, got {vocab_size}")
    return dispatch(
        choose("embed", backend, unsupported=kernel.unsupported(tokens, token_table, position_table)),
        gradient.EMBED,
        reference.embed,
        *(tokens.astype(jnp.int32), positions.astype(jnp.int32), token_table, position_table),
        vocab_size=vocab_size or rows,
    )
