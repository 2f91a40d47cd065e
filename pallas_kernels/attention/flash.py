"""Flash attention forward for Hopper: keys and values stream past a tile of queries, under an online softmax."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.attention import arrays, fp8
from pallas_kernels.attention.arrays import Heads, TokensLast
from pallas_kernels.attention.call import Factors, Mask, Operands, Result, Window
from pallas_kernels.attention.pipeline import Pipeline, Work
from pallas_kernels.attention.sweep import Sweep
from pallas_kernels.attention.tuning import Tuning, tuning_for
from pallas_kernels.mosaic import WGMMA_ROWS, Ref, along_rows

_WIDEST = 256


def unsupported(q: jax.Array, scale: float, backend: object, out_dtype: DTypeLike) -> str | None:
    if q.size == 0:
        return "the arrays are empty"
    if q.shape[-1] > _WIDEST:
        return f"the kernel takes head dims up to {_WIDEST}, not {q.shape[-1]}"
    if not scale > 0:
        return f"the kernel takes a positive scale, not {scale}"
    if backend == "interpret" and jax.__version_info__ < (0, 12):
        return f"the interpreter of JAX {jax.__version__} cannot multiply from registers, as that of 0.12 can"
    operands = fp8.DTYPE, *mosaic.HALF_FLOATS
    return mosaic.unsupported_dtype(operands, q.dtype) or mosaic.unsupported_dtype(mosaic.FLOATS, out_dtype)


def _attend(scale: float, work: Work, factors: Factors | None, out: Ref, lse: Ref | None = None) -> None:
    tile, q_smem = work.tile, work.held[0]
    is_fp8 = q_smem.dtype == fp8.DTYPE
    score_factor, value_factor = (1.0, 1.0) if factors is None else (ref[tile.row, tile.head] for ref in factors)
    sweep = functools.partial(Sweep, work, scale * mosaic.LOG2_E * score_factor)
    top, totals, mixed = work.sweep(lambda first, end, base: sweep(base).run(first, end))

    total = totals.sum(axis=1)
    normalised = mixed * along_rows(jnp.where(total == 0, 0.0, value_factor / total), mixed.shape)
    work.store(normalised, Heads(out, q_smem.shape[1]))
    if lse is not None:
        log2_total = jnp.log2(total) + (top - fp8.LOG2_GAIN if is_fp8 else top)
        work.store_vector(jnp.where(tile.is_live(total.shape), log2_total * math.log(2), -jnp.inf), lse)


def forward(
    operands: Operands,
    mask: Mask,
    factors: Factors | None,
    *,
    window: Window,
    scale: float,
    with_lse: bool,
    out_dtype: DTypeLike,
    interpret: bool,
    tuning: Tuning | None = None,
) -> Result:
    """The kernel for `reference.forward`."""
    first = operands.arrays[0]
    (batch, length, _, true_dim), heads, dim = first.shape, operands.heads, arrays.padded_dim(first)
    q, k, v = arrays.heads_of(operands)
    values: Heads | TokensLast = dataclasses.replace(v, summed=True)
    if is_fp8 := first.dtype == fp8.DTYPE:
        values = fp8.transposed_values(v, operands.kv_heads, mask.kv_lengths, interpret)
    tuning = tuning or tuning_for("fp8" if is_fp8 else "forward", dim, k.array.shape[1], window)

    out_type = [jax.ShapeDtypeStruct((batch, q.array.shape[1], heads * dim), out_dtype)]
    if with_lse:  # a contiguous store, unlike one of a tile, is not cut off at the end of its row
        tile = tuning.consumers * WGMMA_ROWS
        out_type.append(jax.ShapeDtypeStruct((batch, heads, length + -length % tile), jnp.float32))
    out, *lse = Pipeline([q], [k, values], mask, window, heads, tuning, interpret).run(
        functools.partial(_attend, scale),
        factors,
        out_type=out_type,
        out_dtype=out_dtype,
        name="flash_attention",
    )
    return Result(arrays.unflattened(out, (batch, length, heads, true_dim)), lse[0][..., :length] if lse else None)
