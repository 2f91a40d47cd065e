"""Rotary position embedding in plain jax.numpy: the definition that the kernel answers to."""

import jax
import jax.numpy as jnp


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array, *, heads: int, interleaved: bool) -> jax.Array:
    """Turns each pair of x [B, T, all heads, dim] by its angle's cos and sin [B, T, pairs], in the first `heads`."""
    pairs, cos, sin = cos.shape[-1], cos[:, :, None], sin[:, :, None]
    turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    if interleaved:
        first, second = jnp.unstack(turned.reshape(*x.shape[:-1], pairs, 2), axis=-1)
    else:
        first, second = jnp.split(turned, 2, axis=-1)
    turned = jnp.stack([first * cos - second * sin, second * cos + first * sin], axis=-1 if interleaved else -2)
    rotated = jnp.concatenate([turned.reshape(*x.shape[:-1], 2 * pairs).astype(x.dtype), rest], axis=-1)
    return rotated if heads == x.shape[2] else jnp.where(jnp.arange(x.shape[2])[:, None] < heads, rotated, x)
