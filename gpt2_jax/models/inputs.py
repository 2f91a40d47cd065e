"""Token arrays on their way in: their checks, of values wherever those are not traced, and their padded sizes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gpt2_jax.models.config import Config


def concrete(*arrays: object) -> bool:
    """Whether the values can be read now, which inside a caller's jit they cannot."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays))


def token_batch(
    config: Config, tokens: ArrayLike | None, lengths: ArrayLike | None, inputs_embeds: ArrayLike | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns (int32 tokens [B, T] or float32 embeddings [B, T, width], lengths [B]). Padding may hold anything."""
    if (tokens is None) == (inputs_embeds is None):
        raise ValueError(f"pass either tokens or inputs_embeds, got {'neither' if tokens is None else 'both'}")
    if tokens is None:
        embeds, width = jnp.asarray(inputs_embeds), config.hidden_size
        if embeds.shape[2:] != (width,) or embeds.size == 0 or not jnp.issubdtype(embeds.dtype, jnp.floating):
            raise ValueError(
                f"inputs_embeds must be floats of shape [batch, length, {width}], not empty, got"
                f" {embeds.dtype}{list(embeds.shape)}"
            )
        return embeds.astype(jnp.float32), jnp.asarray(_lengths(config, lengths, *embeds.shape[:2]), jnp.int32)
    ids = np.asarray(tokens) if concrete(tokens) else jnp.asarray(tokens)
    if ids.ndim != 2 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"tokens must be integers of shape [batch, length], not empty, got {ids.dtype}{list(ids.shape)}"
        )
    counts = _lengths(config, lengths, *ids.shape)
    if concrete(ids, counts):
        check_ids(config, np.asarray(ids)[np.arange(ids.shape[1]) < counts[:, None]])
    return jnp.asarray(ids, jnp.int32), jnp.asarray(counts, jnp.int32)


def _lengths(config: Config, lengths: ArrayLike | None, batch: int, width: int) -> np.ndarray | jax.Array:
    context = config.max_position_embeddings
    if lengths is None:
        if width > context:
            raise ValueError(f"{width} tokens do not fit the context of {context}: pass fewer")
        lengths = np.full(batch, width)
    counts = np.asarray(lengths) if concrete(lengths) else jnp.asarray(lengths)
    if counts.shape != (batch,) or not jnp.issubdtype(counts.dtype, jnp.integer):
        raise ValueError(f"lengths must be {batch} integers, one for each row, got {counts.dtype}{list(counts.shape)}")
    if isinstance(counts, np.ndarray):
        longest = min(width, context)
        if (bad := counts[(counts < 0) | (counts > longest)]).size:
            raise ValueError(
                f"lengths must be from 0 to {longest} (tokens has {width} columns, and the context is"
                f" {context}), got {bad[0]}"
            )
    return counts


def without_padding(inputs: jax.Array, positions: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Both with zeros where they are padding, which would otherwise be looked up in the tables."""
    live = jnp.arange(inputs.shape[1]) < lengths[:, None]
    return jnp.where(live if inputs.ndim == 2 else live[..., None], inputs, 0), jnp.where(live, positions, 0)


def positions_in_segments(shape: tuple[int, ...], segment_ids: ArrayLike | None) -> jax.Array:
    """[B, T]: each token's place in its run of equal ids, or with no ids in its row."""
    columns = jnp.broadcast_to(jnp.arange(shape[1]), shape)
    if segment_ids is None:
        return columns
    if (ids := jnp.asarray(segment_ids)).shape != shape:
        raise ValueError(f"segment_ids must have the shape of tokens, {shape}, got {ids.shape}")
    return columns - jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis=1), columns, 0), axis=1)


def check_ids(config: Config, ids: np.ndarray) -> None:
    if (bad := ids[(ids < 0) | (ids >= config.vocab_size)]).size:
        raise ValueError(f"token id {bad[0]} is outside the vocabulary: ids run from 0 to {config.vocab_size - 1}")


def power_of_two(count: int) -> int:
    """The least power of two that holds `count`."""
    return 1 << max(count - 1, 0).bit_length()
