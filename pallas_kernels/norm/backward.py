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

from pallas_kernels import mosaic
from pallas_kernels.backend import sm_count
from pallas_kernels.dispatch import WithGradient
from pallas_kernels.mosaic import Ref, along_rows
from pallas_kernels.norm import kernel
from pallas_kernels.norm.rows import Cut, Piece, Sweep, block_layout

_WIDEST_HELD = 8192
_SHARED_BYTES = 220 * 1024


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
    cut: Cut, block: jax.Array, refs: _Refs, dx_refs: list[Ref], sums: Ref, epsilon: float, centre: bool
) -> None:
    """Writes dx for a block of rows, and adds its part of dscale and dbias to `sums` [1 or 2, pieces, *cut.shape]."""
    type Values = tuple[jax.Array, jax.Array]
    sweep = Sweep(cut, block, lambda piece: (kernel.load_sum(refs.terms, piece), piece.load(refs.d_out)))
    centred = sweep.centring(lambda values: values[0], centre)

    def moments(piece: Piece, values: Values) -> list[jax.Array]:
        g = values[1] * piece.load_parameter(refs.scale)
        return [jnp.square(centred(values)), g * centred(values), *[g] * centre]

    variance, covariance, *mean_g = sweep.means(2 + centre, moments)
    inverse = lax.rsqrt(variance + epsilon)

    @sweep.each
    def _(piece: Piece, values: Values) -> None:
        d_out, normed = values[1], centred(values) * along_rows(inverse, cut.shape)
        for index, term in enumerate([d_out * normed, d_out][: sums.shape[0]]):
            ref = sums.at[index, piece.index]
            mosaic.store(ref, mosaic.load(ref, cut.layout) + term)
        g = d_out * piece.load_parameter(refs.scale) - normed * along_rows(covariance * inverse, cut.shape)
        dx = (g - along_rows(mean_g[0], cut.shape) if centre else g) * along_rows(inverse, cut.shape)
        if refs.d_sum is not None:
            dx += piece.load(refs.d_sum)
        for ref in dx_refs:
            piece.store(ref, dx)


def _blocks_per_sm(cut: Cut, itemsize: int, sums_bytes: int) -> int:
    """As many as its registers and shared memory hold at once, so that no block waits for another to end."""
    per_thread = cut.shape[0] * cut.shape[1] * (cut.pieces if cut.held else 1) // mosaic.WARPGROUP
    load = per_thread + 8 * (itemsize == 4) - 8 * (cut.shape[0] == 1)  # fitted to ptxas's counts of registers
    return max(1, min(4 if load <= 24 else 3 if load <= 32 else 2, _SHARED_BYTES // sums_bytes))


def _backward(
    saved: _Saved, cotangent: Any, *, epsilon: float, out_dtype: DTypeLike, centre: bool, interpret: bool
) -> tuple[jax.Array | None, ...]:
    """The gradients of (x, scale, bias, residual)."""
    d_out, d_sum = cotangent if isinstance(cotangent, tuple) else (cotangent, None)
    rows, dx_dtypes = d_out.size // d_out.shape[-1], list(dict.fromkeys(a.dtype for a in saved.like))
    cut = Cut.of(rows, d_out.shape[-1], [out_dtype, *dx_dtypes], widest_held=_WIDEST_HELD)
    # With 8 rows or more, Mosaic swizzles the sums unasked, and then misreads the single rows that `_add_rows` takes.
    cut = dataclasses.replace(cut, shape=(min(cut.shape[0], 4), cut.shape[1]))
    arrays = jax.tree.map(cut.as_rows, _Refs(saved.terms, saved.scale, d_out, d_sum))
    parameters = [a for a in (saved.scale, saved.bias) if a is not None]
    sums_shape, (block_rows, columns) = (len(parameters), cut.pieces, *cut.shape), cut.shape
    sums_bytes = 4 * len(parameters) * cut.pieces * block_rows * columns
    in_smem = sums_bytes <= _SHARED_BYTES
    itemsize = max(a.dtype.itemsize for a in (d_out, *saved.like))
    turns = pl.cdiv(rows // block_rows, sm_count() * _blocks_per_sm(cut, itemsize, sums_bytes))
    blocks = pl.cdiv(rows // block_rows, turns)

    def body(refs: _Refs, *outs: Ref, sums_smem: Ref = None) -> None:
        me, (*dx_refs, sums_ref) = lax.axis_index("block"), outs
        sums = sums_smem if in_smem else sums_ref.at[me]

        @pl.loop(0, cut.pieces)
        def clear(piece: jax.Array) -> None:
            for index in range(len(parameters)):
                mosaic.store(sums.at[index, piece], mosaic.filled(cut.shape, 0, cut.layout))

        @pl.loop(0, mosaic.div(rows // block_rows - me + (blocks - 1), blocks))
        def take(turn: jax.Array) -> None:
            _one_block(cut, turn * blocks + me, refs, dx_refs, sums, epsilon, centre)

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
    dxs = [dx[:, : cut.width].reshape(d_out.shape) for dx in dxs]
    sums = sums.sum(0).reshape(len(parameters), -1)
    if cut.overlap:
        sums = jnp.concatenate([sums[:, :-columns], sums[:, cut.overlap - columns :]], axis=1)
    d_scale, *d_bias = (total[: cut.width].astype(a.dtype) for total, a in zip(sums, parameters, strict=True))
    return dxs[0], d_scale, d_bias[0] if d_bias else None, dxs[-1] if len(saved.like) == 2 else None


def _add_rows(sums_smem: Ref, out_ref: Ref) -> None:
    """[parameters, pieces, rows, columns] -> [parameters, pieces, 1, columns]."""
    parameters, pieces, rows, columns = sums_smem.shape
    layout = block_layout(1, columns, jnp.float32)[1]

    @pl.loop(0, pieces)
    def _(piece: jax.Array) -> None:
        for index in range(parameters):
            parts = (mosaic.load(sums_smem.at[index, piece, pl.ds(row, 1)], layout) for row in range(rows))
            out_ref[index, piece] = functools.reduce(operator.add, parts)


def _remember_with_x(x: jax.Array, *arrays: Any, **options: Any) -> tuple[Any, _Saved]:
    result, saved = _remember(x, *arrays, **options)
    return (result, x), saved


layer_norm = WithGradient(kernel.layer_norm, _remember, _backward)
passing_through = WithGradient(lambda *a, **options: _remember_with_x(*a, **options)[0], _remember_with_x, _backward)
