"""The dense layer in plain jax.numpy: the definition that the kernel answers to."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def linear(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    gelu: bool,
    out_dtype: DTypeLike,
) -> jax.Array:
    """x [..., in] and weight [out, in] -> [..., out]."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    y = jnp.einsum("...i,oi->...o", x, weight, precision="highest", preferred_element_type=wide)
    if bias is not None:
        y += bias
    if gelu:
        y = jax.nn.gelu(y, approximate=True)
    if residual is not None:
        y += residual
    return y.astype(out_dtype)
