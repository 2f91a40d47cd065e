"""The norms' gradients, in one pass over x and the cotangent.

With n the normalised row, r the reciprocal of its deviation and g = cotangent * scale:

    dx = r * (g - mean(g) - n * mean(g * n))      RMS norm has no mean(g)
    dscale = the sum over rows of cotangent * n
    dbias = the sum over rows of cotangent

The statistics are computed again, since the row is in registers anyway. Each block takes a fixed set of rows and keeps
column sums of its own, which XLA adds up afterwards. There are no atomics, so every run gives the same bits.
"""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import sm_count
from pallas_kernels.common.dispatch import WithGradient
from pallas_kernels.common.mosaic import Ref, along_rows
from pallas_kernels.common.rows import Chunk, RowLoop, RowTiling, block_layout
from pallas_kernels.ops.norm import kernel

_WIDEST_HELD = 8192
_SUMS_BYTES = mosaic.SHARED_BYTES - 7 * 1024  # reductions across warps take some too


class _Saved(NamedTuple):
    terms: list[jax.Array]  # whose sum is what was normalised
    scale: jax.Array
    bias: jax.Array | None
    like: list[jax.Array]  # empty arrays with the dtypes of x and of the residual


def _remember(x: jax.Array, scale: jax.Array, bias: Any, residual: Any, **options: Any) -> tuple[Any, _Saved]:
    result = kernel.layer_norm(x, scale, bias, residual, **options)
    terms = [a for a in (x, residual) if a is not None]
    # A float32 sum stands for both terms. One in 16 bits is not quite what was normalised.
    exact_sum = residual is not None and result[1].dtype == jnp.float32
    return result, _Saved([result[1]] if exact_sum else terms, scale, bias, [jnp.zeros(0, a.dtype) for a in terms])


class _Refs(NamedTuple):
    terms: list[Ref]
    scale: Ref
    d_out: Ref
    d_sum: Ref  # the cotangent of the second result, if there is one


def _one_block(
    tiling: RowTiling, block: jax.Array, refs: _Refs, dx_refs: list[Ref], sums: Ref, epsilon: float, centre: bool
) -> None:
    """Writes dx for a block of rows, and adds its dscale and dbias to `sums` [1 or 2, chunks, *tiling.shape]."""
    type Values = tuple[jax.Array, jax.Array]
    loop = RowLoop(tiling, block, lambda chunk: (kernel.load_sum(refs.terms, chunk), chunk.load(refs.d_out)))
    centred = loop.centring(lambda values: values[0], centre)

    def moments(chunk: Chunk, values: Values) -> list[jax.Array]:
        g = values[1] * chunk.load_parameter(refs.scale)
        return [jnp.square(centred(values)), g * centred(values), *[g] * centre]

    variance, covariance, *mean_g = loop.means(2 + centre, moments)
    inverse = lax.rsqrt(variance + epsilon)

    @loop.each
    def _(chunk: Chunk, values: Values) -> None:
        d_out, normed = values[1], centred(values) * along_rows(inverse, tiling.shape)
        for index, term in enumerate([d_out * normed, d_out][: sums.shape[0]]):
            ref = sums.at[index, chunk.index]
            mosaic.store(ref, mosaic.load(ref, tiling.layout) + term)
        g = d_out * chunk.load_parameter(refs.scale) - normed * along_rows(covariance * inverse, tiling.shape)
        dx = (g - along_rows(mean_g[0], tiling.shape) if centre else g) * along_rows(inverse, tiling.shape)
        if refs.d_sum is not None:
            dx += chunk.load(refs.d_sum)
        for ref in dx_refs:
            chunk.store(ref, dx)


def _blocks_per_sm(tiling: RowTiling, itemsize: int, sums_bytes: int) -> int:
    """As many as its registers and shared memory hold at once, so that no block waits for another to end."""
    per_thread = tiling.shape[0] * tiling.shape[1] * (tiling.chunks if tiling.held else 1) // mosaic.WARPGROUP
    load = per_thread + 8 * (itemsize == 4) - 8 * (tiling.shape[0] == 1)  # fitted to ptxas's counts of registers
    return max(1, min(4 if load <= 24 else 3 if load <= 32 else 2, _SUMS_BYTES // sums_bytes))


def _backward(
    saved: _Saved, cotangent: Any, *, epsilon: float, out_dtype: DTypeLike, centre: bool, interpret: bool
) -> tuple[jax.Array | None, ...]:
    """The gradients of (x, scale, bias, residual)."""
    d_out, d_sum = cotangent if isinstance(cotangent, tuple) else (cotangent, None)
    rows, dx_dtypes = d_out.size // d_out.shape[-1], list(dict.fromkeys(a.dtype for a in saved.like))
    tiling = RowTiling.of(rows, d_out.shape[-1], [out_dtype, *dx_dtypes], widest_held=_WIDEST_HELD)
    # With 8 rows or more, Mosaic swizzles the sums unasked, and then misreads the single rows that `_add_rows` takes.
    tiling = dataclasses.replace(tiling, shape=(min(tiling.shape[0], 4), tiling.shape[1]))
    arrays = jax.tree.map(tiling.as_rows, _Refs(saved.terms, saved.scale, d_out, d_sum))
    parameters = [a for a in (saved.scale, saved.bias) if a is not None]
    sums_shape, (block_rows, columns) = (len(parameters), tiling.chunks, *tiling.shape), tiling.shape
    sums_bytes = 4 * len(parameters) * tiling.chunks * block_rows * columns
    in_smem = sums_bytes <= _SUMS_BYTES
    itemsize = max(a.dtype.itemsize for a in (d_out, *saved.like))
    turns = pl.cdiv(rows // block_rows, sm_count() * _blocks_per_sm(tiling, itemsize, sums_bytes))
    blocks = pl.cdiv(rows // block_rows, turns)

    def body(refs: _Refs, *outs: Ref, sums_smem: Ref = None) -> None:
        me, (*dx_refs, sums_ref) = mosaic.axis_index("block"), outs
        sums = sums_smem if in_smem else sums_ref.at[me]

        @pl.loop(0, tiling.chunks)
        def clear(chunk: jax.Array) -> None:
            for index in range(len(parameters)):
                mosaic.store(sums.at[index, chunk], mosaic.filled(tiling.shape, 0, tiling.layout))

        @pl.loop(0, mosaic.div(rows // block_rows - me + (blocks - 1), blocks))
        def take(turn: jax.Array) -> None:
            _one_block(tiling, turn * blocks + me, refs, dx_refs, sums, epsilon, centre)

        if in_smem:
            plgpu.commit_smem()  # for its barrier
            _add_rows(sums_smem, sums_ref.at[me])

    *dxs, sums = mosaic.launch(
        body,
        name="layer_norm_backward" if centre else "rms_norm_backward",
        interpret=interpret,
        # Where each warp has rows of its own, no two threads share a sum, and the warps need not keep in step.
        params={"unsafe_no_auto_barriers": block_rows >= 4},
        out_type=[
            *(jax.ShapeDtypeStruct(arrays.d_out.shape, dtype) for dtype in dx_dtypes),
            jax.ShapeDtypeStruct((blocks, *sums_shape[:2], 1, columns), jnp.float32),
        ],
        scratch_types={"sums_smem": plgpu.SMEM(sums_shape, jnp.float32)} if in_smem else {},
        grid=(blocks,),
        grid_names=("block",),
    )(arrays)
    dxs = [dx[:, : tiling.width].reshape(d_out.shape) for dx in dxs]
    sums = sums.sum(0).reshape(len(parameters), -1)
    if tiling.overlap:
        sums = jnp.concatenate([sums[:, :-columns], sums[:, tiling.overlap - columns :]], axis=1)
    d_scale, *d_bias = (total[: tiling.width].astype(a.dtype) for total, a in zip(sums, parameters, strict=True))
    return dxs[0], d_scale, d_bias[0] if d_bias else None, dxs[-1] if len(saved.like) == 2 else None


def _add_rows(sums_smem: Ref, out_ref: Ref) -> None:
    """[parameters, chunks, rows, columns] -> [parameters, chunks, 1, columns]."""
    parameters, chunks, rows, columns = sums_smem.shape
    layout = block_layout(1, columns, jnp.float32)[1]

    @pl.loop(0, chunks)
    def _(chunk: jax.Array) -> None:
        for index in range(parameters):
            parts = (mosaic.load(sums_smem.at[index, chunk, pl.ds(row, 1)], layout) for row in range(rows))
            out_ref[index, chunk] = functools.reduce(operator.add, parts)


def _remember_with_x(x: jax.Array, *arrays: Any, **options: Any) -> tuple[Any, _Saved]:
    result, saved = _remember(x, *arrays, **options)
    return (result, x), saved


layer_norm = WithGradient(kernel.layer_norm, _remember, _backward)
passing_through = WithGradient(lambda *a, **options: _remember_with_x(*a, **options)[0], _remember_with_x, _backward)
