"""Layer norm and RMS norm in one pass: a row is read once into registers, and written once."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, along_rows
from pallas_kernels.common.rows import Chunk, RowLoop, RowTiling

_WIDEST_HELD = 16384  # 128 registers a thread


def unsupported(x: jax.Array, residual: jax.Array | None, out_dtype: DTypeLike) -> str | None:
    if x.size == 0:
        return "the array is empty"
    return mosaic.unsupported_dtype(mosaic.FLOATS, x.dtype, out_dtype, (x if residual is None else residual).dtype)


def load_sum(refs: list[Ref], chunk: Chunk) -> jax.Array:
    """A chunk of x, or of x + residual, in float32."""
    return functools.reduce(operator.add, map(chunk.load, refs))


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
    dtypes = [out_dtype] if residual is None else [out_dtype, jnp.result_type(x, residual)]
    tiling = RowTiling.of(x.size // x.shape[-1], x.shape[-1], [x.dtype, *dtypes], widest_held=_WIDEST_HELD)
    terms = [tiling.as_rows(a) for a in (x, residual) if a is not None]

    def body(term_refs: list[Ref], scale_ref: Ref, bias_ref: Ref, out_ref: Ref, sum_ref: Ref = None) -> None:
        loop = RowLoop(tiling, mosaic.axis_index("block"), functools.partial(load_sum, term_refs))
        if sum_ref is not None:
            loop.each(lambda chunk, total: chunk.store(sum_ref, total))
        centred = loop.centring(lambda total: total, centre)
        (variance,) = loop.means(1, lambda _, total: [jnp.square(centred(total))])
        inverse = lax.rsqrt(variance + epsilon)

        @loop.each
        def _(chunk: Chunk, total: jax.Array) -> None:
            scaled = centred(total) * along_rows(inverse, tiling.shape) * chunk.load_parameter(scale_ref)
            chunk.store(out_ref, scaled if bias_ref is None else scaled + chunk.load_parameter(bias_ref))

    outs = mosaic.launch(
        body,
        name="layer_norm" if centre else "rms_norm",
        interpret=interpret,
        out_type=[jax.ShapeDtypeStruct(terms[0].shape, dtype) for dtype in dtypes],
        grid=(len(terms[0]) // tiling.shape[0],),
        grid_names=("block",),
    )(terms, *jax.tree.map(tiling.as_rows, (scale, bias)))
    outs = [out[:, : tiling.width].reshape(x.shape) for out in outs]
    return outs[0] if residual is None else (outs[0], outs[1])
