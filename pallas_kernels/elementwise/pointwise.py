"""Kernels that map each element on its own, and so treat any array as one long vector."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import WARPGROUP, Ref

_VECTOR = 8  # adjacent elements a thread: 16 bytes of a 16-bit type, the widest load
_MOST_VECTORS = 4  # of one thread


def unsupported(*arrays: jax.Array) -> str | None:
    if arrays[0].size == 0:
        return "the array is empty"
    return mosaic.unsupported_dtype(mosaic.FLOATS, *(array.dtype for array in arrays))


def gelu(x: jax.Array, *, interpret: bool) -> jax.Array:
    def formula(x: jax.Array) -> jax.Array:
        # (1 + tanh(u)) / 2 is the logistic function of 2u, which loses no digits where tanh is near -1.
        return x / (1 + jnp.exp(x * (1 + 0.044715 * x * x) * (-2 * math.sqrt(2 / math.pi))))

    return _map(formula, [x], name="gelu", interpret=interpret)


def residual_add(x: jax.Array, residual: jax.Array, *, interpret: bool) -> jax.Array:
    return _map(jnp.add, [x, residual], name="residual_add", interpret=interpret)


def _map(formula: Callable[..., jax.Array], arrays: list[jax.Array], *, name: str, interpret: bool) -> jax.Array:
    """`formula`, in float32, over arrays of one shape."""
    flat = [mosaic.pad_to_multiples(array.reshape(-1), WARPGROUP * _VECTOR) for array in arrays]
    block = math.gcd(flat[0].size, WARPGROUP * _VECTOR * _MOST_VECTORS)
    layout = plgpu.Layout.WG_STRIDED((block,), vec_size=_VECTOR)

    def body(inputs_gmem: list[Ref], out_gmem: Ref) -> None:
        part = pl.ds(lax.axis_index("block") * block, block)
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
