"""GELU, residual add and softmax on the CUDA cores."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.activations import gelu_tanh
from pallas_kernels.common.mosaic import WARPGROUP, Ref, along_rows
from pallas_kernels.common.rows import block_layout, width_multiple

_VECTOR = 8  # adjacent elements a thread: 16 bytes of a 16-bit type, the widest load
_MOST_VECTORS = 4  # of one thread
_WIDEST_CHUNK = 4096
# Stands in for the maximum of a fully masked row, so that no -inf is ever subtracted from another.
_LOWEST_FLOAT = float(jnp.finfo(jnp.float32).min)


def unsupported(*arrays: jax.Array) -> str | None:
    if arrays[0].size == 0:
        return "the array is empty"
    return mosaic.unsupported_dtype(mosaic.FLOATS, *(array.dtype for array in arrays))


def gelu(x: jax.Array, *, interpret: bool) -> jax.Array:
    return _map(gelu_tanh, [x], name="gelu", interpret=interpret)


def residual_add(x: jax.Array, residual: jax.Array, *, interpret: bool) -> jax.Array:
    return _map(jnp.add, [x, residual], name="residual_add", interpret=interpret)


def _map(formula: Callable[..., jax.Array], arrays: list[jax.Array], *, name: str, interpret: bool) -> jax.Array:
    """`formula`, in float32, over arrays of one shape, each taken as one long vector."""
    flat = [mosaic.pad_to_multiples(array.reshape(-1), WARPGROUP * _VECTOR) for array in arrays]
    block = math.gcd(flat[0].size, WARPGROUP * _VECTOR * _MOST_VECTORS)
    layout = plgpu.Layout.WG_STRIDED((block,), vec_size=_VECTOR)

    def body(inputs_gmem: list[Ref], out_gmem: Ref) -> None:
        part = pl.ds(mosaic.axis_index("block") * block, block)
        out_gmem[part] = formula(*(mosaic.load(ref.at[part], layout) for ref in inputs_gmem)).astype(out_gmem.dtype)

    out = mosaic.launch(
        body,
        name=name,
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct(flat[0].shape, jnp.result_type(*arrays)),
        grid=(flat[0].size // block,),
        grid_names=("block",),
    )(flat)
    return out[: arrays[0].size].reshape(arrays[0].shape)


def softmax(x: jax.Array, *, interpret: bool) -> jax.Array:
    """x [..., width] -> probabilities like x. A row that fits the registers is read once, and a wider one twice."""
    width = x.shape[-1]
    chunks = pl.cdiv(width, _WIDEST_CHUNK)
    step = width_multiple(width)
    chunk = pl.cdiv(width, chunks * step) * step
    padded = jnp.pad(x.reshape(-1, width), ((0, 0), (0, chunks * chunk - width)), constant_values=-jnp.inf)
    block_rows, layout = block_layout(len(padded), chunk, x.dtype)
    shape = (block_rows, chunk)

    def body(x_gmem: Ref, out_gmem: Ref) -> None:
        rows = pl.ds(mosaic.axis_index("block") * block_rows, block_rows)

        def read(index: jax.Array | int) -> jax.Array:
            return mosaic.load(x_gmem.at[rows, pl.ds(index * chunk, chunk)], layout)

        def fold(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            values = read(index)
            row_max = jnp.maximum(state[0], values.max(axis=1))
            return row_max, state[1] * jnp.exp(state[0] - row_max) + jnp.exp(values - along_rows(row_max, shape)).sum(
                axis=1
            )

        def write(index: jax.Array | int, weights: jax.Array) -> None:
            divisor = along_rows(jnp.where(row_sum == 0, 1, row_sum), shape)
            out_gmem[rows, pl.ds(index * chunk, chunk)] = (weights / divisor).astype(out_gmem.dtype)

        first = read(0)
        row_max = jnp.maximum(first.max(axis=1), _LOWEST_FLOAT)
        weights = jnp.exp(first - along_rows(row_max, shape))
        row_sum = weights.sum(axis=1)
        if chunks == 1:
            write(0, weights)
        else:
            row_max, row_sum = lax.fori_loop(1, chunks, fold, (row_max, row_sum))
            pl.loop(0, chunks)(lambda index: write(index, jnp.exp(read(index) - along_rows(row_max, shape))))

    out = mosaic.launch(
        body,
        name="softmax",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct(padded.shape, x.dtype),
        grid=(len(padded) // block_rows,),
        grid_names=("block",),
    )(padded)
    return out[:, :width].reshape(x.shape)
