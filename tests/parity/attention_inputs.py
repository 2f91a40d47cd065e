"""Random operands and masks for attention."""

import jax.numpy as jnp
import numpy as np

from tests.parity.rule import normal

DIMS = [32, 96, 128, 160, 192, 224, 256]  # beside 64, which most tests use


def operands(q_length, kv_length=None, *, batch=1, heads=1, kv_heads=None, dim=64, dtype=np.float16, scale=1.0):
    kv_shape = (batch, kv_length or q_length, kv_heads or heads, dim)
    q = normal(0, (batch, q_length, heads, dim), dtype, scale)
    return q, normal(1, kv_shape, dtype, scale), normal(2, kv_shape, dtype)


def padded_with_nan(array, lengths):
    return jnp.where((np.arange(array.shape[1]) < np.asarray(lengths)[:, None])[..., None, None], array, jnp.nan)


def segments(*lengths):
    """The ids of one packed row."""
    return np.repeat(np.arange(len(lengths)), lengths)[None]
