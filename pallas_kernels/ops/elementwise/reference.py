"""The small ops in plain jax.numpy: the definitions that their kernels answer to."""

import jax
import jax.numpy as jnp

from pallas_kernels.common.activations import gelu_tanh


def gelu(x: jax.Array) -> jax.Array:
    return gelu_tanh(_widened(x)).astype(x.dtype)


def residual_add(x: jax.Array, residual: jax.Array) -> jax.Array:
    return x + residual


def softmax(x: jax.Array) -> jax.Array:
    return jax.nn.softmax(_widened(x), where=x != -jnp.inf).astype(x.dtype)


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
