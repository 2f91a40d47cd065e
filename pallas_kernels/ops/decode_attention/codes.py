"""One query's attention over a quantised cache, on the CUDA cores.

With half the bytes or fewer for each multiply, instructions run short before the memory does. So no vector is ever
dequantised: the ranges are applied once a key, outside the sums over the dim.

    q . key = step * (q . codes) + low * sum(q)
    sum(weight * value) = sum((weight * step) * codes) + sum(weight * low)

Nor is a code converted. An integer below 2 ** 24, read as a float32, is itself times 2 ** -149, and the card multiplies
such subnormal numbers at full speed. So an element costs one mask and one multiply-add. The powers of two that this
leaves, and the mask too, are taken out of q, of the weights and of the result.
"""

import dataclasses
import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import NO_SCORE, Ref, along_columns, along_rows
from pallas_kernels.ops.decode_attention import quantized
from pallas_kernels.ops.decode_attention.cores import OneQuery, ReductionScratch, Shared, Token, padded

_LANES = 4  # that share a key. Each repeats the work on its score, so they are few.
GROUPS = mosaic.WARPGROUP // _LANES
RUN = 64  # keys in one step of the softmax. A ragged block skips the runs that it does not need.
_LINEAR_BITS, _SUBNORMAL = 24, 2.0**-149
_UNIT = 2.0**-69  # of the products: they are normal numbers, and their factors do not overflow


class _State(NamedTuple):
    """The query, and each group's running softmax, as in `cores.OnlineSoftmax`."""

    q: list[jax.Array]  # [words] a plane
    q_sum: jax.Array  # [groups]
    row_max: jax.Array
    row_sum: jax.Array
    lows: jax.Array  # [groups]: the values' lows under the weights
    acc: list[jax.Array]  # [groups, words] a plane


@dataclasses.dataclass(frozen=True)
class QuantizedCores(OneQuery):
    """Its methods are those of `cores.CudaCores`. A plane is as in `QuantizedCache`."""

    dim: int
    scale: float
    bits: int
    interpret: bool
    copies = 4

    @property
    def _words(self) -> int:
        return self.dim * self.bits // quantized.WORD

    @property
    def _shifts(self) -> list[int]:
        """Where each plane's mask finds it. The highest byte's planes are moved to the bottom first."""
        return [shift % _LINEAR_BITS for shift in range(0, quantized.WORD, self.bits)]

    @property
    def _prescale(self) -> float:
        """What the codes' other factors are multiplied by, so that a code of 1 comes to `_UNIT`."""
        return _UNIT if self.interpret else _UNIT / _SUBNORMAL

    @property
    def _layout(self) -> Any:
        return mosaic.row_layout(GROUPS, 1, _LANES, math.gcd(4, self._words // _LANES))

    def _float_planes(self, vector: Ref, layout: Any) -> list[jax.Array]:
        return [mosaic.load(vector.at[pl.ds(at, self._words)], layout) for at in range(0, self.dim, self._words)]

    def _code_planes(self, smem: Ref) -> list[jax.Array]:
        words = plgpu.load(smem, layout=self._layout, optimized=False)
        sources = words, words >> _LINEAR_BITS
        masked = (
            sources[index * self.bits // _LINEAR_BITS] & ((2**self.bits - 1) << shift)
            for index, shift in enumerate(self._shifts)
        )
        # The interpreter converts, since a CPU flushes subnormal numbers to zero.
        return [a.astype(jnp.float32) if self.interpret else lax.bitcast_convert_type(a, jnp.float32) for a in masked]

    def _range(self, smem: Ref) -> list[jax.Array]:
        return quantized.unpack_range(plgpu.load(smem, layout=self._layout.reduce(1), optimized=False))

    def _group_index(self) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, (GROUPS,), 0, layout=self._layout.reduce(1))

    def _each_group(self, plane: jax.Array) -> jax.Array:
        return along_columns(plane, (GROUPS, self._words), self._layout)

    def _each_word(self, per_group: jax.Array) -> jax.Array:
        return along_rows(per_group, (GROUPS, self._words), self._layout)

    def scratch(self, stages: int, block_kv: int) -> Shared:
        """The buffers are the keys' codes and ranges, then the values'."""
        buffers = [plgpu.SMEM(shape, jnp.uint32) for shape in ((stages, 1, block_kv, self._words), (stages, block_kv))]
        return Shared(buffers * 2, ReductionScratch.scratch(padded(self.dim), GROUPS))

    def load_token(self, shared: Shared, token: Token) -> list[list[jax.Array]]:
        return [self._float_planes(ref, self._layout.reduce(0)) for ref in (token.q.at[0], token.k, token.v)]

    def begin(self, shared: Shared, new: list[list[jax.Array]], counted: jax.Array) -> _State:
        q, k, v = new
        q_sum, score = (self._each_group(_sum(part)).sum(axis=1) * self.scale for part in (q, map(operator.mul, q, k)))
        mine = self._group_index() < counted.astype(jnp.int32)
        zeros = mosaic.filled((GROUPS,), 0, self._layout.reduce(1))
        row_sum = jnp.where(mine, 1.0, zeros)
        acc = [
            self._each_word(row_sum * (_UNIT * 2**s)) * self._each_group(plane)
            for s, plane in zip(self._shifts, v, strict=True)
        ]
        q = [plane * (self.scale * self._prescale / 2**shift) for shift, plane in zip(self._shifts, q, strict=True)]
        return _State(q, q_sum, jnp.where(mine, score, NO_SCORE), row_sum, zeros, acc)

    def add(self, shared: Shared, state: _State, stage: jax.Array, first: jax.Array, end: jax.Array) -> _State:
        def one_run(index: jax.Array, state: _State) -> _State:
            run = pl.ds(index * RUN, RUN)
            parts = [smem.at[stage, 0, run] if smem.ndim == 4 else smem.at[stage, run] for smem in shared.buffers]
            return self.add_run(state, parts, first - run.start, end - run.start)

        return lax.fori_loop(0, mosaic.div(end + (RUN - 1), RUN), one_run, state)

    def add_run(self, state: _State, run: list[Ref], first: jax.Array, end: jax.Array) -> _State:
        """Takes in tokens [first, end) of a run: its keys' codes [64, words] and ranges [64], then its values'."""
        parts = [pl.ds(at, GROUPS) for at in range(0, RUN, GROUPS)]
        lives = [(self._group_index() >= first - at.start) & (self._group_index() < end - at.start) for at in parts]
        k_codes, k_ranges, v_codes, v_ranges = run
        scores = []
        for part, live in zip(parts, lives, strict=True):
            products = map(operator.mul, map(self._each_group, state.q), self._code_planes(k_codes.at[part]))
            step, low = self._range(k_ranges.at[part])
            score = step * (_sum(products).sum(axis=1) * (1 / _UNIT)) + low * state.q_sum
            scores.append(jnp.where(live, score, -jnp.inf))
        row_max = functools.reduce(jnp.maximum, scores, state.row_max)
        rescale = jnp.exp2(state.row_max - row_max)
        row_sum, lows = state.row_sum * rescale, state.lows * rescale
        acc = [plane * self._each_word(rescale) for plane in state.acc]
        for part, live, score in zip(parts, lives, scores, strict=True):
            weight = jnp.exp2(score - row_max)
            step, low = (jnp.where(live, a, 0.0) for a in self._range(v_ranges.at[part]))  # 0 * NaN would be NaN
            planes = self._code_planes(v_codes.at[part])
            acc = [a + self._each_word(weight * step * self._prescale) * p for a, p in zip(acc, planes, strict=True)]
            row_sum, lows = row_sum + weight, lows + weight * low
        return state._replace(row_max=row_max, row_sum=row_sum, lows=lows, acc=acc)

    def finish(self, shared: Shared, state: _State, nan_or_zero: jax.Array, out_ref: Ref, lse_ref: Ref) -> None:
        self.write(self.merge(shared.reduction, state), nan_or_zero, out_ref, lse_ref)

    def merge(self, reduction: ReductionScratch, state: _State) -> tuple[jax.Array, jax.Array]:
        mosaic.store(reduction.row_max, state.row_max)
        mosaic.store(reduction.row_sum, state.row_sum)
        for index, (shift, plane) in enumerate(zip(self._shifts, state.acc, strict=True)):
            columns = reduction.acc.at[:, pl.ds(index * self._words, self._words)]
            mosaic.store(columns, plane * (2.0**-shift / _UNIT) + self._each_word(state.lows))
        return reduction.merge()

    def append(self, places: list[Ref], token: Token) -> None:
        layout = mosaic.row_layout(1, 1, math.gcd(32, self._words), 1).reduce(0)
        for codes, ranges, vector in zip(places[::2], places[1::2], token[1:], strict=True):
            planes = self._float_planes(vector, layout)
            least, most = functools.reduce(jnp.minimum, planes).min(), functools.reduce(jnp.maximum, planes).max()
            word = quantized.pack_range(least, most, self.bits)
            mosaic.store(codes, quantized.pack_codes(planes, *quantized.unpack_range(word)))
            ranges[...] = word


def _sum(terms: Any) -> jax.Array:
    return functools.reduce(operator.add, terms)
