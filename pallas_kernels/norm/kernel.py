"""Layer norm in one pass: a row is read once into registers, and written once."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref, along_columns, along_rows

_WARP = 32
# Up to this width, one warp's registers hold a row, and its sums need no shared memory and no barrier.
_WIDEST_FOR_A_WARP = 2048


def unsupported(x: jax.Array, residual: jax.Array | None, out_dtype: DTypeLike) -> str | None:
    if x.size == 0:
        return "the array is empty"
    return mosaic.unsupported_dtype(mosaic.FLOATS, x.dtype, out_dtype, (x if residual is None else residual).dtype)


def width_multiple(width: int) -> int:
    """What to pad a row to. A thread stores at least two columns, and a wide row must divide among four warps."""
    return 2 * (_WARP if width <= _WIDEST_FOR_A_WARP else mosaic.WARPGROUP)


def block_layout(rows: int, width: int, *dtypes: DTypeLike) -> tuple[int, Any]:
    """(rows a block, their register layout) for arrays [rows, width] of `dtypes`, where width is a multiple of 64."""
    block_rows = math.gcd(rows, 4) if width <= _WIDEST_FOR_A_WARP else 1
    warps = math.gcd(4 // block_rows, width // (2 * _WARP))
    vector = math.gcd(16 // max(jnp.dtype(dtype).itemsize for dtype in dtypes), width // (warps * _WARP))
    return block_rows, mosaic.row_layout(block_rows, warps, _WARP, vector)


def normalise(x: jax.Array, width: int, epsilon: float, centre: bool, layout: Any) -> jax.Array:
    """float32 [rows, padded width], zero from `width` on -> zero mean and unit variance in each row."""
    centred = x - along_rows(x.sum(axis=1) * (1 / width), x.shape) if centre else x
    if x.shape[1] != width:
        centred = jnp.where(plgpu.broadcasted_iota(jnp.int32, x.shape, 1, layout=layout) < width, centred, 0.0)
    variance = (centred * centred).sum(axis=1) * (1 / width)
    return centred * along_rows(lax.rsqrt(variance + epsilon), x.shape)


def layer_norm(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    epsilon: float,
    out_dtype: DTypeLike,
    centre: bool,
    interpret: bool,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """x [..., width] -> its norm, or with a residual (the norm of the sum, the sum)."""
    width, multiple = x.shape[-1], width_multiple(x.shape[-1])
    terms = [mosaic.pad_to_multiples(a.reshape(-1, width), 1, multiple) for a in (x, residual) if a is not None]
    shape, bias = terms[0].shape, jnp.zeros_like(scale) if bias is None else bias
    dtypes = [out_dtype] if residual is None else [out_dtype, jnp.result_type(x, residual)]
    block_rows, layout = block_layout(shape[0], shape[1], x.dtype, *dtypes)

    def body(term_refs: list[Ref], scale_ref: Ref, bias_ref: Ref, out_ref: Ref, sum_ref: Ref = None) -> None:
        rows = pl.ds(lax.axis_index("block") * block_rows, block_rows)
        total = mosaic.load(term_refs[0].at[rows], layout)
        if sum_ref is not None:
            total += mosaic.load(term_refs[1].at[rows], layout)
            sum_ref[rows] = total.astype(sum_ref.dtype)
        normed = normalise(total, width, epsilon, centre, layout)
        gain, shift = (along_columns(mosaic.load(ref, layout.reduce(0)), total.shape) for ref in (scale_ref, bias_ref))
        out_ref[rows] = (normed * gain + shift).astype(out_ref.dtype)

    outs = mosaic.launch(
        body,
        name="layer_norm",
        interpret=interpret,
        out_type=[jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes],
        grid=(shape[0] // block_rows,),
        grid_names=("block",),
    )(terms, mosaic.pad_to_multiples(scale, multiple), mosaic.pad_to_multiples(bias, multiple))
    outs = [out[:, :width].reshape(x.shape) for out in outs]
    return outs[0] if residual is None else (outs[0], outs[1])
