"""Token arrays on their way in: their checks, of values wherever those are not traced, and their padded sizes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gpt2_jax.config import GPT2Config


def concrete(*arrays: object) -> bool:
    """Whether the values can be read now, which inside a caller's jit they cannot."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays))


def token_batch(config: GPT2Config, tokens: ArrayLike, lengths: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    """Returns int32 (tokens [B, T], lengths [B]), or raises ValueError. Padding may hold any id."""
    ids = np.asarray(tokens) if concrete(tokens) else jnp.asarray(tokens)
    if ids.ndim != 2 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"tokens must be integers of shape [batch, length], not empty, got {ids.dtype}{list(ids.shape)}"
        )
    batch, width = ids.shape
    if lengths is None:
        if width > config.n_positions:
            raise ValueError(f"{width} tokens do not fit the context of {config.n_positions}: pass fewer")
        lengths = np.full(batch, width)
    counts = np.asarray(lengths) if concrete(lengths) else jnp.asarray(lengths)
    if counts.shape != (batch,) or not jnp.issubdtype(counts.dtype, jnp.integer):
        raise ValueError(f"lengths must be {batch} integers, one for each row, got {counts.dtype}{list(counts.shape)}")
    if isinstance(counts, np.ndarray):
        longest = min(width, config.n_positions)
        if (bad := counts[(counts < 0) | (counts > longest)]).size:
            raise ValueError(
                f"lengths must be from 0 to {longest} (tokens has {width} columns, and the context is"
                f" {config.n_positions}), got {bad[0]}"
            )
        if isinstance(ids, np.ndarray):
            check_ids(config, ids[np.arange(width) < counts[:, None]])
    return jnp.asarray(ids, jnp.int32), jnp.asarray(counts, jnp.int32)


def positions_in_segments(tokens: jax.Array, segment_ids: ArrayLike | None) -> jax.Array:
    """[B, T]: each token's place in its run of equal ids, or with no ids in its row."""
    columns = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    if segment_ids is None:
        return columns
    if (ids := jnp.asarray(segment_ids)).shape != tokens.shape:
        raise ValueError(f"segment_ids must have the shape of tokens, {tokens.shape}, got {ids.shape}")
    return columns - jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis=1), columns, 0), axis=1)


def check_ids(config: GPT2Config, ids: np.ndarray) -> None:
    if (bad := ids[(ids < 0) | (ids >= config.vocab_size)]).size:
        raise ValueError(f"token id {bad[0]} is outside the vocabulary: ids run from 0 to {config.vocab_size - 1}")


def power_of_two(count: int) -> int:
    """The least power of two that holds `count`."""
    return 1 << max(count - 1, 0).bit_length()
