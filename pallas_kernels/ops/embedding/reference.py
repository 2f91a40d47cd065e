"""Token and position embedding in plain jax.numpy: the definition that the kernel answers to."""

import jax
import jax.numpy as jnp


def embed(
    tokens: jax.Array,
    positions: jax.Array,
    token_table: jax.Array,
    position_table: jax.Array | None,
    *,
    vocab_size: int,
) -> jax.Array:
    """tokens, positions [...] and tables [rows, width] -> [..., width], at least float32."""
    rows = _rows(token_table, tokens)
    if position_table is not None:
        rows += _rows(position_table, positions)
    return jnp.where(in_range(tokens, positions, position_table, vocab_size)[..., None], rows, jnp.nan)


def in_range(tokens: jax.Array, positions: jax.Array, position_table: jax.Array | None, vocab_size: int) -> jax.Array:
    known = (tokens >= 0) & (tokens < vocab_size)
    return known if position_table is None else known & (positions >= 0) & (positions < len(position_table))


@jax.custom_jvp
def _rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table[indices].astype(jnp.promote_types(table.dtype, jnp.float32))


@_rows.defjvp
def _(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Widens before it gathers, so that the gradient of a frequent token is summed in float32 and rounded once."""
    rows = _rows(*primals)
    return rows, tangents[0].astype(rows.dtype)[primals[1]]
