"""What the forward kernel does differently for fp8.

An 8-bit wgmma cannot transpose an operand, so the values are transposed beforehand. It also wants four adjacent
weights in a thread, where the scores leave two pairs eight apart. Rather than shuffle the weights between threads,
each thread keeps its own, and every 16 values are reordered to match.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.attention.arrays import Heads, TokensLast
from pallas_kernels.mosaic import Ref

DTYPE = jnp.dtype(jnp.float8_e4m3fn)
# A row's top score gets a weight of 128, not 1, to use the format's range. One that passes it by SLACK gets 446 of 448.
LOG2_GAIN, SLACK = 7, 1.8
EIGHTHS = 8  # rows of 1/8 below each head's transposed values, with which the tensor cores add up the weights
_PIECE = 128, 64  # tokens and columns that one product transposes
_PIECES = 4  # side by side, for each block: their loads are all in flight at once


def transposed_values(v: Heads, heads: int, lengths: jax.Array, interpret: bool) -> TokensLast:
    """`heads` heads of values -> [B, heads, dim + EIGHTHS, T padded and reordered], with zeros in the padding.

    The tensor cores do it, exactly, as identity @ v^T. XLA takes ten times as long to transpose bytes.
    """
    (batch, length, _), (tokens, columns) = v.array.shape, _PIECE
    blocks, pieces = pl.cdiv(length, tokens), math.gcd(heads * v.dim // columns, _PIECES)

    def body(v_ref: Ref, constants: list[Ref], lengths_ref: Ref, out_ref: Ref, buffers: list[Ref], loaded: Ref) -> None:
        row, block, group = map(lax.axis_index, ("row", "block", "group"))
        v_smem, identity_smem, eighths_smem, out_smem = buffers
        span, lefts = pl.ds(block * tokens, tokens), [(group * pieces + piece) * columns for piece in range(pieces)]
        for constant, smem in zip(constants, (identity_smem, eighths_smem), strict=True):
            plgpu.copy_gmem_to_smem(constant, smem, loaded)
        for piece, left in enumerate(lefts):
            plgpu.copy_gmem_to_smem(
                v_ref.at[row, span, pl.ds(v.first * v.dim + left, columns)], v_smem.at[piece], loaded
            )
        live_tokens = lengths_ref[row] - block * tokens
        plgpu.barrier_wait(loaded)

        def transpose(piece: int, acc: Ref) -> jax.Array:
            plgpu.wgmma(acc, identity_smem, v_smem.at[piece].transpose((1, 0)))
            return acc[...]

        for piece, left in enumerate(lefts):
            tile = pl.run_scoped(functools.partial(transpose, piece), plgpu.ACC((columns, tokens), jnp.float32))
            live = plgpu.broadcasted_iota(jnp.int32, tile.shape, 1, layout=mosaic.TILE) < live_tokens
            # Given +0.0, which the accumulator also starts from, ptxas 12.9 drops the whole product.
            out_smem[piece] = as_operand(jnp.where(live, tile, -0.0), interpret)
            plgpu.commit_smem()
            head, top = out_ref.at[row, mosaic.div(left, v.dim)], pl.multiple_of(mosaic.rem(left, v.dim), columns)
            plgpu.copy_smem_to_gmem(out_smem.at[piece], head.at[pl.ds(top, columns), span])
            pl.when(top == 0)(
                functools.partial(plgpu.copy_smem_to_gmem, eighths_smem, head.at[pl.ds(v.dim, EIGHTHS), span])
            )
        plgpu.wait_smem_to_gmem(0)

    shapes = (pieces, tokens, columns), (columns, columns), (EIGHTHS, tokens), (pieces, columns, tokens)
    out = mosaic.launch(
        body,
        name="transpose_values",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct((batch, heads, v.dim + EIGHTHS, blocks * tokens), DTYPE),
        scratch_types=[[mosaic.swizzled(shape, DTYPE) for shape in shapes], plgpu.Barrier(num_arrivals=2 + pieces)],
        grid=(batch, blocks, heads * v.dim // (pieces * columns)),
        grid_names=("row", "block", "group"),
    )(v.array, [np.eye(columns, dtype=DTYPE), np.full((EIGHTHS, tokens), 1 / EIGHTHS, DTYPE)], lengths)
    return TokensLast(out, v.group)


def as_operand(weights: jax.Array, interpret: bool) -> jax.Array:
    """float32 [64, n] -> fp8, with column 8 * half + 2 * thread + i of every 16 at 4 * thread + 2 * half + i."""
    weights = weights.astype(DTYPE)
    if interpret:  # which has no registers to relabel
        return weights.reshape(len(weights), -1, 2, 4, 2).swapaxes(2, 3).reshape(weights.shape)
    layout = plgpu.Layout.WGMMA_8BIT

    @plgpu.inline_mgpu(arg_types=(mosaic.TILE,), return_type=plgpu.ShapeDtypeStruct(weights.shape, DTYPE, layout))
    def relabel(_: Any, tile: Any) -> Any:
        pairs = tile.registers.reshape(-1, 2, 2)  # [16 columns, their half, the thread's row]
        fours = np.empty(layout.to_mgpu().registers_shape(tile.shape), object)
        for index, (group, row) in enumerate(np.ndindex(len(pairs), 2)):
            fours.flat[index] = mgpu.utils.vector_concat(list(pairs[group, :, row]))
        return mgpu.FragmentedArray(_registers=fours, _layout=layout.to_mgpu(), _is_signed=None)

    return relabel(weights)
