"""The tables' gradients, with the same bits on every run.

A GPU adds a repeated token's rows in whatever order its atomics land. For floats the order changes the sum, and two
training runs then drift apart. For integers it does not, so each row of a table is summed in a fixed point of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.dispatch import WithGradient
from pallas_kernels.embedding import kernel

_LARGEST_SUM = 2.0**30
_SMALLEST_UNIT = 2.0**-120


def _remember(*arrays: jax.Array, **options: Any) -> Any:
    return kernel.embed(*arrays, **options), arrays


def _backward(arrays: tuple[jax.Array, ...], cotangent: jax.Array, *, vocab_size: int, interpret: bool) -> Any:
    tokens, positions, token_table, position_table = arrays
    known = (tokens >= 0) & (tokens < vocab_size) & (positions >= 0) & (positions < len(position_table))
    terms = cotangent.reshape(tokens.size, -1)

    def gradient(indices: jax.Array, table: jax.Array) -> jax.Array:
        return _sum_by_index(terms, jnp.where(known, indices, len(table)).ravel(), len(table)).astype(table.dtype)

    return None, None, gradient(tokens, token_table), gradient(positions, position_table)


def _sum_by_index(terms: jax.Array, indices: jax.Array, rows: int) -> jax.Array:
    """terms [N, width] and indices [N] -> [rows, width]. An index of `rows` or more is dropped."""
    sizes = jnp.abs(terms).max(1)
    sizes = jnp.where(jnp.isnan(sizes), jnp.inf, sizes)  # Its unit is then infinite, and its sums NaN.
    counts = jax.ops.segment_sum((sizes > 0).astype(jnp.int32), indices, rows)
    bounds = jnp.zeros(rows, sizes.dtype).at[indices].max(sizes, mode="drop") * counts
    units = jnp.maximum(bounds / _LARGEST_SUM, _SMALLEST_UNIT)[:, None]
    return jax.ops.segment_sum(jnp.round(terms / units[indices]).astype(jnp.int32), indices, rows) * units


EMBED = WithGradient(kernel.embed, _remember, _backward)
