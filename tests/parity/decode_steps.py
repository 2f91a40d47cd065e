"""Random arguments for `decode_step`."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels.decode_step import Stack, Tables
from tests.parity.rule import normal

VOCAB = 200


def arguments(lengths, *, layers=2, heads=2, capacity=96, dtype=jnp.float16, seed=0):
    """(stack, tables, token, keys, values, lengths), with NaN in the unused cache and in the padded vocabulary."""
    width, lengths = 64 * heads, np.asarray(lengths)
    stack = Stack(
        normal(seed, (layers, 12, width, width), dtype, width**-0.5),
        normal(seed + 1, (layers, 12, width), np.float32, 0.1),
        normal(seed + 2, (2 * layers + 1, 2, width), np.float32, 0.1).at[:, 0].add(1),
        jnp.asarray(0.125 / np.arange(1, layers + 1), jnp.float32),
    )
    table = normal(seed + 3, (256, width), dtype, 0.3).at[VOCAB:].set(jnp.nan)
    tables = Tables(table, normal(seed + 4, (capacity, width), dtype, 0.3), table)
    used = (np.arange(capacity) < lengths[:, None])[:, None, :, None]
    shape = (layers, len(lengths), heads, capacity, 64)
    keys, values = (jnp.where(used, normal(seed + i, shape, dtype), jnp.nan) for i in (5, 6))
    token = np.random.default_rng(seed).integers(VOCAB, size=len(lengths))
    return stack, tables, jnp.asarray(token), keys, values, jnp.asarray(lengths)
