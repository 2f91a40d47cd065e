"""Token and position embedding in plain jax.numpy: the definition that the kernel answers to."""

import jax
import jax.numpy as jnp


def embed(
    tokens: jax.Array, positions: jax.Array, token_table: jax.Array, position_table: jax.Array, *, vocab_size: int
) -> jax.Array:
    """tokens, positions [...] and tables [rows, width] -> [..., width], at least float32."""
    wide = jnp.promote_types(token_table.dtype, jnp.float32)
    known = (tokens >= 0) & (tokens < vocab_size) & (positions >= 0) & (positions < position_table.shape[0])
    total = token_table[tokens].astype(wide) + position_table[positions].astype(wide)
    return jnp.where(known[..., None], total, jnp.nan)
