"""Which part of a packed row each block of it has anything to do with."""

import jax
import jax.numpy as jnp


def reach(segment_ids: jax.Array, size: int, other_size: int) -> jax.Array:
    """segment_ids [B, T] -> int32 [B, blocks of `size`, 3]: (first, end, whether they are all of one segment).

    Only the blocks [first, end) of `other_size` tokens can share a segment with this one. That is exact when each
    segment is contiguous and the ids rise or fall along the row. For other ids it is safe, but may be wider.
    """
    (low, high), (other_low, other_high) = _bounds(segment_ids, size), _bounds(segment_ids, other_size)
    meets = (low[:, :, None] <= other_high[:, None]) & (other_low[:, None] <= high[:, :, None])
    index = jnp.arange(other_low.shape[1], dtype=jnp.int32)
    first, end = jnp.where(meets, index, len(index)).min(2), jnp.where(meets, index + 1, 0).max(2)
    within = (index >= first[..., None]) & (index < end[..., None])
    same = (other_low[:, None] == high[:, :, None]) & (other_high[:, None] == low[:, :, None])
    return jnp.stack([first, end, (same | ~within).all(2).astype(jnp.int32)], axis=2)


def _bounds(segment_ids: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The least and the greatest id of each block."""
    batch, length = segment_ids.shape
    blocks = jnp.pad(segment_ids, ((0, 0), (0, -length % size)), mode="edge").reshape(batch, -1, size)
    return blocks.min(2), blocks.max(2)
