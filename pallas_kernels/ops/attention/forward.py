"""Flash attention forward for Hopper: keys and values stream past a tile of queries, under an online softmax.

Scores are in base 2. fp8 differs in two ways. An 8-bit wgmma cannot transpose an operand, so the values are transposed
beforehand. It also wants four adjacent weights in a thread, where the scores leave two pairs eight apart. Rather than
shuffle the weights between threads, each thread keeps its own, and every 16 values are reordered to match.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import Backend, attention_obstacle, name_of
from pallas_kernels.common.mosaic import NO_SCORE, PER_ROW, TILE, WGMMA_ROWS, Ref, along_rows, filled
from pallas_kernels.ops.attention import ptx
from pallas_kernels.ops.attention.pipeline import Heads, Pipeline, TokensLast, WorkTile, unflattened
from pallas_kernels.ops.attention.ptx import FP8
from pallas_kernels.ops.attention.reference import Descales, Mask, Operands, Result
from pallas_kernels.ops.attention.schedule import Tuning, tuning_for

# A row's maximum moves only when a score passes it by this much, so that its sums seldom have to be rescaled.
_RESCALE_THRESHOLD = 8
# To use fp8's range, the maximum gets a weight of 2 ** 7, not 1. A score at the threshold then gets 446 of 448.
_FP8_MAX_OFFSET, _FP8_RESCALE_THRESHOLD = 7, 1.8
_SUM_ROWS = 8  # rows of 1/8 below each head's transposed values, with which the tensor cores add up the weights
_PIECE = 128, 64  # tokens and columns that one product transposes
_PIECES = 4  # side by side, for each block: their loads are all in flight at once


def unsupported(dtype: DTypeLike, backend: Backend) -> str | None:
    if name_of(backend) == "interpret" and jax.__version_info__ < (0, 12):
        return f"the interpreter of JAX {jax.__version__} cannot multiply from registers, as that of 0.12 can"
    return mosaic.unsupported_dtype((FP8, *mosaic.HALF_FLOATS), dtype) or attention_obstacle()


def forward(
    operands: Operands, mask: Mask, descales: Descales | None,
    *, scale: float, with_lse: bool, out_dtype: DTypeLike, interpret: bool, tuning: Tuning | None = None,
) -> Result:  # fmt: skip
    """The kernel for `reference.attention`."""
    (batch, length, _, true_dim), heads, (q, k, v) = operands.arrays[0].shape, operands.heads, Heads.of(operands)
    is_fp8 = q.array.dtype == FP8
    values = _transposed_values(v, operands.kv_heads, mask.kv_lengths, interpret) if is_fp8 else v.zero_padded()
    tuning = tuning or tuning_for("fp8" if is_fp8 else "forward", q.dim, k.array.shape[1], mask.window)

    out_type = [jax.ShapeDtypeStruct((batch, q.array.shape[1], heads * q.dim), out_dtype)]
    if with_lse:  # a contiguous store, unlike one of a tile, is not cut off at the end of its row
        out_type.append(jax.ShapeDtypeStruct((batch, heads, length + -length % tuning.tile), jnp.float32))
    out, *lse = Pipeline([q], [k, values], mask, heads, tuning, interpret).run(
        functools.partial(attend, scale), descales, out_type=out_type, out_dtype=out_dtype, name="flash_attention"
    )
    return Result(unflattened(out, (batch, length, heads, true_dim)), lse[0][..., :length] if lse else None)


def attend(scale: float, work: WorkTile, descales: Descales | None, out_ref: Ref, lse_ref: Ref = None) -> None:
    """A consumer's part: the main loop, and then the epilogue."""
    tile, q_smem = work.tile, work.resident[0]
    score_factor, value_factor = (1.0, 1.0) if descales is None else (ref[tile.row, tile.head] for ref in descales)
    main_loop = functools.partial(_MainLoop, work, scale * mosaic.LOG2_E * score_factor)
    row_max, sums, acc = work.over_blocks(lambda first, end, base: main_loop(base).run(first, end))

    row_sum = sums.sum(axis=1)
    out = acc * along_rows(jnp.where(row_sum == 0, 0.0, value_factor / row_sum), acc.shape)
    work.store(out, Heads(out_ref, q_smem.shape[1]))
    if lse_ref is not None:
        lse = jnp.log2(row_sum) + (row_max - _FP8_MAX_OFFSET if q_smem.dtype == FP8 else row_max)
        work.store_vector(jnp.where(tile.is_live(lse.shape), lse * math.log(2), -jnp.inf), lse_ref)


class _Softmax(NamedTuple):
    """The online softmax of 64 queries."""

    row_max: jax.Array  # [64]: within the threshold of the largest score so far
    row_sum: jax.Array  # [64, 8]: sums of 2 ** (score - row_max), left in their threads until the end
    acc: jax.Array  # [64, dim]: the values under those weights


class _Block(NamedTuple):
    """What one block of keys adds to it."""

    weights: jax.Array  # [64, block_kv]
    row_sum: jax.Array | None  # [64, 8]: of the weights. In fp8 the tensor cores add them up, beside the values.
    row_max: jax.Array  # [64]: the new one
    rescale: jax.Array  # [64]: what the earlier sums must be multiplied by, to go with it


class _MainLoop:
    """Each block's softmax runs while the tensor cores multiply the block before by its values.

    Block n is at step `base + n` of the rings.
    """

    def __init__(self, work: WorkTile, scale: Any, base: jax.Array) -> None:
        self.work, self.scale, self.base, self.interpret = work, scale, base, work.interpret
        (self.q_smem,), (self.keys, self.values) = work.resident, work.streamed
        self.is_fp8 = self.q_smem.dtype == FP8

    def run(self, first: jax.Array, end: jax.Array) -> _Softmax:
        sums = (filled((WGMMA_ROWS, width), 0, TILE) for width in (8, self.q_smem.shape[1]))
        empty = _Softmax(filled((WGMMA_ROWS,), NO_SCORE, PER_ROW), *sums)

        def some() -> _Softmax:
            weights, row_sum, row_max, _ = self._softmax(self._start_scores(first), first, empty.row_max, pending=0)
            carry = (
                self._as_operand(weights),
                _Softmax(row_max, empty.row_sum if row_sum is None else row_sum, empty.acc),
            )
            weights, state = lax.fori_loop(first + 1, end, self._step, carry)
            self.work.release_resident()
            return self._add_values(end - 1, weights, state, meanwhile=lambda _: None)[0]

        def none() -> _Softmax:
            self.work.release_resident()
            return empty

        return lax.cond(end > first, some, none)

    def _step(self, block: jax.Array, carry: tuple[jax.Array, _Softmax]) -> tuple[jax.Array, _Softmax]:
        earlier, state = carry
        softmax = functools.partial(self._softmax, self._start_scores(block), block, state.row_max)
        state, new = self._add_values(block - 1, earlier, state, meanwhile=softmax)
        row_sum = state.row_sum * along_rows(new.rescale, state.row_sum.shape)
        row_sum = row_sum if new.row_sum is None else row_sum + new.row_sum
        weights = self._as_operand(new.weights)
        return weights, _Softmax(new.row_max, row_sum, ptx.rescaled(state.acc, new.rescale, self.interpret))

    def _start_scores(self, block: jax.Array) -> jax.Array:
        # q stays in shared memory. Given it in registers, ptxas can reuse them while q is still live.
        return ptx.start_product(self.q_smem, self.keys.wait(self.base + block), self.interpret)

    def _softmax(self, scores: jax.Array, block: jax.Array, row_max: jax.Array, pending: int) -> _Block:
        """Waits for the scores, and leaves running the `pending` products that were started after them."""
        threshold, offset = (_FP8_RESCALE_THRESHOLD, _FP8_MAX_OFFSET) if self.is_fp8 else (_RESCALE_THRESHOLD, 0)

        def exponentiate(scores: jax.Array) -> _Block:
            largest = _fold(jnp.maximum, scores).max(axis=1) * self.scale
            new_max = jnp.where(largest > row_max + threshold, largest, row_max)
            weights = jnp.exp2(scores * self.scale - along_rows(new_max - offset, scores.shape))
            row_sum = None if self.is_fp8 else _fold(operator.add, weights)
            return _Block(weights, row_sum, new_max, jnp.exp2(row_max - new_max))

        scores = ptx.finish_product(scores, pending, self.interpret)
        self.keys.release(self.base + block)
        return self.work.tile.masked(scores, block, exponentiate)

    def _add_values[T](
        self, block: jax.Array, weights: jax.Array, state: _Softmax, meanwhile: Callable[[int], T]
    ) -> tuple[_Softmax, T]:
        """Adds weights @ values to the state. `meanwhile` gets the number of products that it runs under."""
        dim, sums = state.acc.shape[1], (state.acc, state.row_sum) if self.is_fp8 else (state.acc,)

        def multiply(acc_ref: Ref, sum_ref: Ref = None) -> tuple[_Softmax, T]:
            if not self.interpret:  # the interpreter cannot write to an accumulator, so it adds afterwards
                acc_ref[...] = state.acc
            v_smem = self.values.wait(self.base + block)
            if self.is_fp8:  # The row sum starts from zero, as fp8's accumulation would round small weights away.
                plgpu.wgmma(acc_ref, weights, v_smem.at[pl.ds(0, dim)].transpose((1, 0)))
                plgpu.wgmma(sum_ref, weights, v_smem.at[pl.ds(dim, _SUM_ROWS)].transpose((1, 0)))
            else:
                plgpu.wgmma(acc_ref, weights, v_smem)
            result = meanwhile(len(sums))
            acc = acc_ref[...] + state.acc if self.interpret else acc_ref[...]
            return _Softmax(state.row_max, state.row_sum + sum_ref[...] if self.is_fp8 else state.row_sum, acc), result

        results = pl.run_scoped(multiply, *(plgpu.ACC((WGMMA_ROWS, array.shape[1]), jnp.float32) for array in sums))
        self.values.release(self.base + block)
        return results

    def _as_operand(self, weights: jax.Array) -> jax.Array:
        return ptx.as_fp8_operand(weights, self.interpret) if self.is_fp8 else weights.astype(self.q_smem.dtype)


def _fold(combine: Callable[[Any, Any], Any], x: jax.Array) -> jax.Array:
    """[64, 8n] -> [64, 8], which takes no exchange between threads."""
    while x.shape[1] % 16 == 0:
        x = combine(x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :])
    return functools.reduce(combine, (x[:, left : left + 8] for left in range(0, x.shape[1], 8)))


def _transposed_values(v: Heads, heads: int, lengths: jax.Array, interpret: bool) -> TokensLast:
    """`heads` heads of fp8 values -> [B, heads, dim + _SUM_ROWS, T padded and reordered], with zeros in the padding.

    The tensor cores do it, exactly, as identity @ v^T. XLA takes ten times as long to transpose bytes.
    """
    (batch, length, _), (tokens, columns) = v.array.shape, _PIECE
    blocks, pieces = pl.cdiv(length, tokens), math.gcd(heads * v.dim // columns, _PIECES)

    def body(v_ref: Ref, constants: list[Ref], lengths_ref: Ref, out_ref: Ref, buffers: list[Ref], loaded: Ref) -> None:
        row, block, group = map(mosaic.axis_index, ("row", "block", "group"))
        v_smem, identity_smem, eighths_smem, out_smem = buffers
        span, lefts = pl.ds(block * tokens, tokens), [(group * pieces + piece) * columns for piece in range(pieces)]
        for constant, smem in zip(constants, (identity_smem, eighths_smem), strict=True):
            plgpu.copy_gmem_to_smem(constant, smem, loaded)
        for piece, left in enumerate(lefts):
            source = v_ref.at[row, span, pl.ds(v.first * v.dim + left, columns)]
            plgpu.copy_gmem_to_smem(source, v_smem.at[piece], loaded)
        live_tokens = lengths_ref[row] - block * tokens
        plgpu.barrier_wait(loaded)

        for piece, left in enumerate(lefts):
            tile = ptx.product(identity_smem, v_smem.at[piece])
            live = plgpu.broadcasted_iota(jnp.int32, tile.shape, 1, layout=TILE) < live_tokens
            # Given +0.0, which the accumulator also starts from, ptxas 12.9 drops the whole product.
            out_smem[piece] = ptx.as_fp8_operand(jnp.where(live, tile, -0.0), interpret)
            plgpu.commit_smem()
            head, top = out_ref.at[row, mosaic.div(left, v.dim)], pl.multiple_of(mosaic.rem(left, v.dim), columns)
            plgpu.copy_smem_to_gmem(out_smem.at[piece], head.at[pl.ds(top, columns), span])
            sum_rows = head.at[pl.ds(v.dim, _SUM_ROWS), span]
            pl.when(top == 0)(functools.partial(plgpu.copy_smem_to_gmem, eighths_smem, sum_rows))
        plgpu.wait_smem_to_gmem(0)

    shapes = (pieces, tokens, columns), (columns, columns), (_SUM_ROWS, tokens), (pieces, columns, tokens)
    out = mosaic.launch(
        body,
        name="transpose_values",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct((batch, heads, v.dim + _SUM_ROWS, blocks * tokens), FP8),
        scratch_types=[[mosaic.swizzled(shape, FP8) for shape in shapes], plgpu.Barrier(num_arrivals=2 + pieces)],
        grid=(batch, blocks, heads * v.dim // (pieces * columns)),
        grid_names=("row", "block", "group"),
    )(v.array, [np.eye(columns, dtype=FP8), np.full((_SUM_ROWS, tokens), 1 / _SUM_ROWS, FP8)], lengths)
    return TokensLast(out, v.group)
