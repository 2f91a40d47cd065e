"""One decoding step of attention in plain jax.numpy: the definition that the kernel answers to."""

import jax
import jax.numpy as jnp


def decode_attention(
    qkv: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    layer: jax.Array,
    *,
    window: int | None,
    scale: float | jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """qkv [B, 3H, D] and keys, values [L, B, H, T, D] -> (out [B, H, D], keys, values)."""
    q, k, v = jnp.split(qkv, 3, axis=1)
    batch, capacity = q.shape[0], keys.shape[3]
    slot = (layer, jnp.arange(batch), slice(None), lengths)
    keys = keys.at[slot].set(k, mode="drop", wrap_negative_indices=False)
    values = values.at[slot].set(v, mode="drop", wrap_negative_indices=False)
    # Without this, XLA on a CPU repeats the append inside its readers, and copies the whole cache for each layer.
    keys, values = jax.lax.optimization_barrier((keys, values))

    distance = lengths[:, None, None] - jnp.arange(capacity)
    visible = distance >= 0 if window is None else (distance >= 0) & (distance <= window)  # [B, 1, T]

    # Products and sums, not einsum: XLA fuses these with the slice, where a matmul would copy the layer out.
    wide = jnp.promote_types(q.dtype, jnp.float32)
    scores = (q[:, :, None].astype(wide) * keys[layer].astype(wide)).sum(-1) * scale
    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(wide).min))
    out = (weights[..., None] * jnp.where(visible[..., None], values[layer], 0).astype(wide)).sum(-2)
    has_room = (lengths >= 0) & (lengths < capacity)
    return jnp.where(has_room[:, None, None], out, jnp.nan).astype(q.dtype), keys, values
