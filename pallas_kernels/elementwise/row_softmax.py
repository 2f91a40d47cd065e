"""Softmax over rows of any width: one that fits the registers is read once, and a wider one in chunks, twice."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref, along_rows
from pallas_kernels.norm.rows import block_layout, width_multiple

_WIDEST_CHUNK = 4096
# Stands in for the maximum of a fully masked row, so that no -inf is ever subtracted from another.
_LOWEST_FLOAT = float(jnp.finfo(jnp.float32).min)


def softmax(x: jax.Array, *, interpret: bool) -> jax.Array:
    """x [..., width] -> probabilities of the same shape and dtype."""
    width = x.shape[-1]
    chunks = pl.cdiv(width, _WIDEST_CHUNK)
    step = width_multiple(width)
    chunk = pl.cdiv(width, chunks * step) * step
    padded = jnp.pad(x.reshape(-1, width), ((0, 0), (0, chunks * chunk - width)), constant_values=-jnp.inf)
    block_rows, layout = block_layout(len(padded), chunk, x.dtype)
    shape = (block_rows, chunk)

    def body(x_gmem: Ref, out_gmem: Ref) -> None:
        rows = pl.ds(lax.axis_index("block") * block_rows, block_rows)

        def read(index: jax.Array | int) -> jax.Array:
            return mosaic.load(x_gmem.at[rows, pl.ds(index * chunk, chunk)], layout)

        def fold(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            values = read(index)
            best = jnp.maximum(state[0], values.max(axis=1))
            return best, state[1] * jnp.exp(state[0] - best) + jnp.exp(values - along_rows(best, shape)).sum(axis=1)

        def write(index: jax.Array | int, weights: jax.Array) -> None:
            divisor = along_rows(jnp.where(total == 0, 1, total), shape)
            out_gmem[rows, pl.ds(index * chunk, chunk)] = (weights / divisor).astype(out_gmem.dtype)

        first = read(0)
        best = jnp.maximum(first.max(axis=1), _LOWEST_FLOAT)
        weights = jnp.exp(first - along_rows(best, shape))
        total = weights.sum(axis=1)
        if chunks == 1:
            write(0, weights)
        else:
            best, total = lax.fori_loop(1, chunks, fold, (best, total))
            pl.loop(0, chunks)(lambda index: write(index, jnp.exp(read(index) - along_rows(best, shape))))

    out = mosaic.launch(
        body,
        name="softmax",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct(padded.shape, x.dtype),
        grid=(len(padded) // block_rows,),
        grid_names=("block",),
    )(padded)
    return out[:, :width].reshape(x.shape)
