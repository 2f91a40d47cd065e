"""Which part of a packed row each block of it has anything to do with."""

import jax
import jax.numpy as jnp


def reach(segment_ids: jax.Array, size: int, other_size: int) -> jax.Array:
    """segment_ids [B, T] -> int32 [B, blocks of `size`, 4]: (first, end, clear_first, clear_end).

    Only the blocks [first, end) of `other_size` tokens can share a segment with this one. That is exact when the ids
    rise or fall along the row; for other ids it is safe, but may be wider. The blocks [clear_first, clear_end) need no
    mask: they and this one are all of one segment.
    """
    low, high = (bound[:, :, None] for bound in _bounds(segment_ids, size))
    other_low, other_high = (bound[:, None] for bound in _bounds(segment_ids, other_size))
    clear = (other_low == high) & (other_high == low)
    clear_first, clear_end = _span(clear)
    unbroken = clear.sum(2) == clear_end - clear_first
    meets = (low <= other_high) & (other_low <= high)
    return jnp.stack([*_span(meets), clear_first, jnp.where(unbroken, clear_end, 0)], axis=2)


def _span(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first true index along the last axis, and one past the last."""
    index = jnp.arange(flags.shape[-1], dtype=jnp.int32)
    return jnp.where(flags, index, len(index)).min(-1), jnp.where(flags, index + 1, 0).max(-1)


def _bounds(segment_ids: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The least and the greatest id of each block."""
    batch, length = segment_ids.shape
    blocks = jnp.pad(segment_ids, ((0, 0), (0, -length % size)), mode="edge").reshape(batch, -1, size)
    return blocks.min(2), blocks.max(2)
