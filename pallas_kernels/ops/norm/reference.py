"""Layer norm and RMS norm in plain jax.numpy: the definition that the kernels answer to."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


def layer_norm(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    epsilon: float,
    out_dtype: DTypeLike,
    centre: bool = True,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """x [..., width] -> its norm, or with a residual (the norm of the sum, the sum).

    RMS norm is this with no `centre` and no bias.
    """
    total = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    if residual is not None:
        total += residual
    centred = total - total.mean(-1, keepdims=True) if centre else total
    scaled = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon) * scale
    out = (scaled if bias is None else scaled + bias).astype(out_dtype)
    return out if residual is None else (out, total.astype(jnp.result_type(x, residual)))
