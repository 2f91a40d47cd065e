"""`rope`: its arguments, and the angles that they stand for."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import dispatch
from pallas_kernels.ops.rope import kernel, reference


def rope(
    x: jax.Array,
    positions: ArrayLike,
    inverse_frequencies: ArrayLike,
    interleaved: bool = False,
    *,
    scale: float = 1.0,
    heads: int | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """Rotary position embedding: turns pair i of each head by the angle position * inverse_frequencies[i].

    Args:
      x: floats [B, T, heads, dim].
      positions: [B, T].
      inverse_frequencies: [pairs]. The first 2 * pairs elements of a head are turned, and the rest pass through.
      interleaved: pair i is elements 2i and 2i + 1, as in GLM. Otherwise it is i and i + pairs, as in Llama.
      scale: multiplies the cosines and sines, as YaRN asks.
      heads: turn only this many heads, and pass the rest through: the queries and keys of a fused qkv.

    Returns:
      An array like x. The angles and the products are float32.
    """
    positions, frequencies = jnp.asarray(positions), jnp.asarray(inverse_frequencies)
    if x.ndim != 4 or not jnp.issubdtype(x.dtype, jnp.floating) or positions.shape != x.shape[:2]:
        raise ValueError(
            f"x must be floats [batch, length, heads, dim] and positions [batch, length], got {x.dtype}{list(x.shape)}"
            f" and {list(positions.shape)}"
        )
    if frequencies.ndim != 1 or not 0 < 2 * len(frequencies) <= x.shape[3]:
        raise ValueError(
            f"inverse_frequencies must be a vector of 1 to {x.shape[3] // 2} numbers, half the head's dim, got shape"
            f" {list(frequencies.shape)}"
        )
    heads = x.shape[2] if heads is None else heads
    if not 0 <= heads <= x.shape[2]:
        raise ValueError(f"heads must be from 0 to the {x.shape[2]} that x has, got {heads}")
    # Outside the kernel, XLA computes these once for all the layers of a model.
    cos, sin = cos_and_sin(positions, frequencies, scale, jnp.promote_types(x.dtype, jnp.float32))
    return dispatch(
        choose("rope", backend, unsupported=kernel.unsupported(x, len(frequencies))),
        kernel.ROTATE,
        reference.rotate,
        *(x, cos, sin),
        heads=heads,
        interleaved=bool(interleaved),
    )


def cos_and_sin(
    positions: jax.Array, inverse_frequencies: ArrayLike, scale: float, dtype: DTypeLike = jnp.float32
) -> tuple[jax.Array, jax.Array]:
    """positions [...] and frequencies [pairs] -> two arrays [..., pairs], each times `scale`."""
    angles = positions[..., None] * jnp.asarray(inverse_frequencies, dtype)
    return jnp.cos(angles) * scale, jnp.sin(angles) * scale
