"""Token and position embedding: a block gathers and adds one token's two rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref
from pallas_kernels.norm.rows import block_layout


def unsupported(tokens: jax.Array, token_table: jax.Array, position_table: jax.Array) -> str | None:
    if tokens.size == 0:
        return "there are no tokens"
    if token_table.shape[1] % 64:
        return f"the kernel takes widths that are multiples of 64, not {token_table.shape[1]}"
    return mosaic.unsupported_dtype(mosaic.FLOATS, token_table.dtype, position_table.dtype)


def table_row(table_ref: Ref, index: jax.Array, rows: int, layout: Any) -> jax.Array:
    """Row `index` as float32 [1, width], or NaN if it is not among the first `rows`."""
    inside = jnp.clip(index, 0, rows - 1)
    row = mosaic.load(table_ref.at[pl.ds(inside, 1)], layout)
    return row + jnp.where(index == inside, 0.0, jnp.nan)


def embed(
    tokens: jax.Array,
    positions: jax.Array,
    token_table: jax.Array,
    position_table: jax.Array,
    *,
    vocab_size: int,
    interpret: bool,
) -> jax.Array:
    """tokens, positions [...] and tables [rows, width] -> float32 [..., width]."""
    width = token_table.shape[1]
    _, layout = block_layout(1, width, jnp.float32)

    def body(tokens_ref: Ref, positions_ref: Ref, token_table_ref: Ref, position_table_ref: Ref, out_ref: Ref) -> None:
        i = lax.axis_index("token")
        token = table_row(token_table_ref, tokens_ref[i], vocab_size, layout)
        out_ref[pl.ds(i, 1)] = token + table_row(position_table_ref, positions_ref[i], len(position_table), layout)

    out = mosaic.launch(
        body,
        name="embed",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct((tokens.size, width), jnp.float32),
        grid=(tokens.size,),
        grid_names=("token",),
    )(tokens.reshape(-1), positions.reshape(-1), token_table, position_table)
    return out.reshape(*tokens.shape, width)
