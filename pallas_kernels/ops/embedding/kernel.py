"""Token and position embedding: a block gathers and adds one token's two rows.

The tables' gradients have the same bits on every run. A GPU adds a repeated token's rows in whatever order its atomics
land. For floats the order changes the sum, and two training runs then drift apart. For integers it does not, so each
row of a table is summed in a fixed point of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common import mosaic
from pallas_kernels.common.dispatch import WithGradient
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.common.rows import block_layout
from pallas_kernels.ops.embedding.reference import in_range

_LARGEST_SUM = 2.0**30
_SMALLEST_UNIT = 2.0**-120


def unsupported(tokens: jax.Array, tables: list[jax.Array]) -> str | None:
    if tokens.size == 0:
        return "there are no tokens"
    if tables[0].shape[1] % 64:
        return f"the kernel takes widths that are multiples of 64, not {tables[0].shape[1]}"
    return mosaic.unsupported_dtype(mosaic.FLOATS, *(table.dtype for table in tables))


def table_row(table_ref: Ref, index: jax.Array, rows: int, layout: Any) -> jax.Array:
    """Row `index` as float32 [1, width], or NaN if it is not among the first `rows`."""
    inside = jnp.clip(index, 0, rows - 1)
    row = mosaic.load(table_ref.at[pl.ds(inside, 1)], layout)
    return row + jnp.where(index == inside, 0.0, jnp.nan)


def embed(
    tokens: jax.Array,
    positions: jax.Array,
    token_table: jax.Array,
    position_table: jax.Array | None,
    *,
    vocab_size: int,
    interpret: bool,
) -> jax.Array:
    """tokens, positions [N] and tables [rows, width] -> float32 [N, width]."""
    width = token_table.shape[1]
    _, layout = block_layout(1, width, jnp.float32)

    def body(tokens_ref: Ref, positions_ref: Ref, token_table_ref: Ref, position_table_ref: Ref, out_ref: Ref) -> None:
        i = mosaic.axis_index("token")
        row = table_row(token_table_ref, tokens_ref[i], vocab_size, layout)
        if position_table is not None:
            row += table_row(position_table_ref, positions_ref[i], len(position_table), layout)
        out_ref[pl.ds(i, 1)] = row

    return mosaic.launch(
        body,
        name="embed",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct((tokens.size, width), jnp.float32),
        grid=(tokens.size,),
        grid_names=("token",),
    )(tokens, positions, token_table, position_table)


def _backward(arrays: tuple[jax.Array, ...], cotangent: jax.Array, *, vocab_size: int, interpret: bool) -> Any:
    tokens, positions, token_table, position_table = arrays
    known = in_range(tokens, positions, position_table, vocab_size)

    def gradient(indices: jax.Array, table: jax.Array) -> jax.Array:
        return _sum_by_index(cotangent, jnp.where(known, indices, len(table)), len(table)).astype(table.dtype)

    return (
        None,
        None,
        gradient(tokens, token_table),
        None if position_table is None else gradient(positions, position_table),
    )


def _sum_by_index(terms: jax.Array, indices: jax.Array, rows: int) -> jax.Array:
    """terms [N, width] and indices [N] -> [rows, width]. An index of `rows` or more is dropped."""
    sizes = jnp.abs(terms).max(1)
    sizes = jnp.where(jnp.isnan(sizes), jnp.inf, sizes)  # Its unit is then infinite, and its sums NaN.
    counts = jax.ops.segment_sum((sizes > 0).astype(jnp.int32), indices, rows)
    bounds = jnp.zeros(rows, sizes.dtype).at[indices].max(sizes, mode="drop") * counts
    units = jnp.maximum(bounds / _LARGEST_SUM, _SMALLEST_UNIT)[:, None]
    return jax.ops.segment_sum(jnp.round(terms / units[indices]).astype(jnp.int32), indices, rows) * units


EMBED = WithGradient(embed, lambda *arrays, **options: (embed(*arrays, **options), arrays), _backward)
