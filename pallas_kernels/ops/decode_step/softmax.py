"""One query's attention over slots of 16-bit keys and values, on the tensor cores.

Most of each `mma` is wasted on one query. But the task is a chain of latencies that others wait for, and the CUDA cores
take three times the instructions. Each warp keeps a softmax over its own keys, and they meet only at the end.

`ldmatrix` reads eight keys at once, and in one run of memory they would all lie in the same banks. So a slot has its
keys in eight pieces, each 16 bytes further on in the banks, and a warp takes one or two keys from each.
"""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import NO_SCORE, Ref, along_rows, filled
from pallas_kernels.common.ptx import Integer, array_of, i32, inline_ptx, mma, shuffled, thread_index, to_words

PIECES = 8
PIECE_PADDING = 16  # bytes
# [4, 8n]: warp w has row w, and its thread 4g + t has columns 2t and 2t + 1 of each 8, whatever g is.
_BY_WARP = mosaic.tiled_layout(((4, 8), (2,)), warps=(-3,), lanes=(plgpu.Replicated(8), -2))
VECTOR = mosaic.row_layout(1, 1, 32, 2).reduce(0)  # of one head [dim]


class State(NamedTuple):
    """Each warp's running softmax, in base 2."""

    row_max: jax.Array  # [4]
    weights: jax.Array  # [4, a warp's keys in a slot]: 2 ** (score - row_max), summed over the slots
    acc: jax.Array  # [4, dim]: the values under those weights


@dataclasses.dataclass(frozen=True)
class Softmax:
    """A slot is given as a reference to it, or in the interpreter as its keys and its values [size, dim]."""

    q: jax.Array  # [dim]
    spread: jax.Array  # the same, as `mma`'s left operand
    scale: jax.Array
    size: int  # the keys in a slot: 32 or 64
    interpret: bool

    @classmethod
    def of(cls, q: jax.Array, scale: jax.Array, size: int, interpret: bool) -> "Softmax":
        layout = _BY_WARP.reduce(0)

        @plgpu.inline_mgpu(arg_types=(VECTOR,), return_type=plgpu.ShapeDtypeStruct(q.shape, q.dtype, layout))
        def spread(_: Any, q: Any) -> Any:
            lanes = [thread_index() % 4 + first for first in range(0, 32, 4)]
            return array_of([shuffled(pair, lane) for pair in q.registers.flat for lane in lanes], q.shape, layout)

        return cls(q, q if interpret else spread(q), scale, size, interpret)

    @staticmethod
    def scratch(dim: int) -> Any:
        """Each warp's `acc`, then its `row_max` and its sum, eight times each."""
        return plgpu.SMEM((4, dim + 16), jnp.float32)

    def begin(self) -> State:
        zeros = (filled((4, columns), 0, _BY_WARP) for columns in (self.size // 4, len(self.q)))
        return State(filled((4,), NO_SCORE, _BY_WARP.reduce(1)), *zeros)

    def add(self, state: State, slots: list[Any], first: jax.Array, end: jax.Array) -> State:
        """Takes in keys [first, end) of some slots. The others may hold anything. Slots taken together overlap."""
        shape, key = state.weights.shape, self._keys()
        lives = [(key >= first - top) & (key < end - top) for top in range(0, len(slots) * self.size, self.size)]
        scores = [
            jnp.where(live, self._scores(slot) * self.scale, -jnp.inf) for slot, live in zip(slots, lives, strict=True)
        ]
        row_max = jnp.maximum(state.row_max, functools.reduce(jnp.maximum, scores).max(axis=1))
        rescale = jnp.exp2(state.row_max - row_max)
        total, acc = (old * along_rows(rescale, old.shape, _BY_WARP) for old in state[1:])
        for slot, live, score in zip(slots, lives, scores, strict=True):
            weights = jnp.exp2(score - along_rows(row_max, shape, _BY_WARP))
            total += weights
            acc += self._values(slot, weights.astype(self.q.dtype), jnp.where(live, -1, 0).astype(jnp.int16))
        return State(row_max, total, acc)

    def merge(self, state: State, k: jax.Array, v: jax.Array, counted: Any, smem: Ref) -> tuple[jax.Array, jax.Array]:
        """With the new token's key and value if `counted` -> (the output [dim], its log-sum-exp). No key gives 0."""
        dim = len(self.q)
        score = jnp.where(counted, (self.q.astype(jnp.float32) * k.astype(jnp.float32)).sum() * self.scale, -jnp.inf)
        totals = [along_rows(part, (4, 8), _BY_WARP) for part in (state.row_max, state.weights.sum(axis=1))]
        mosaic.store(smem, jnp.concatenate([state.acc, *totals], axis=1))
        maxima = [*(smem[warp, dim] for warp in range(4)), score]
        sums = [*(smem[warp, dim + 8] for warp in range(4)), 1.0]
        accs = [*(mosaic.load(smem.at[warp, :dim], VECTOR) for warp in range(4)), v.astype(jnp.float32)]
        row_max = functools.reduce(jnp.maximum, maxima)
        shares = [jnp.exp2(each - row_max) for each in maxima]
        row_sum, out = (functools.reduce(operator.add, map(operator.mul, parts, shares)) for parts in (sums, accs))
        row_sum = jnp.maximum(row_sum, 1.0)
        return out * (1 / row_sum), row_max + jnp.log2(row_sum)

    @property
    def _octets(self) -> int:
        """The keys that a warp takes from each piece."""
        return self.size // (4 * PIECES)

    def _keys(self) -> jax.Array:
        """Which of a slot's keys each score is for."""
        warp, column = (plgpu.broadcasted_iota(jnp.int32, (4, self.size // 4), i, layout=_BY_WARP) for i in range(2))
        return (column & 7) * (self.size // PIECES) + warp * self._octets + (column >> 3)

    def _scores(self, slot: Any) -> jax.Array:
        if self.interpret:  # which runs no PTX
            return jnp.dot(slot[0][...][self._keys()], self.q, preferred_element_type=jnp.float32)
        shape = (4, self.size // 4)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _BY_WARP.reduce(0)), return_type=_floats(shape))
        def scores(_: Any, slot: ir.Value, q: Any) -> Any:
            words, pairs = [to_words(register)[0] for register in q.registers.flat], []
            for keys in self._load(slot, is_values=False):
                halves: list[Any] = [None, None]  # two chains of sums, each half as long
                for at in range(0, len(words), 2):
                    left, which = [words[at], words[at], words[at + 1], words[at + 1]], at // 2 % 2
                    halves[which] = mma(self.q.dtype, left, keys[at : at + 2], halves[which])
                pairs.append(arith.addf(*map(_pair, halves)))
            return array_of(pairs, shape, _BY_WARP)

        return scores(slot, self.spread)

    def _values(self, slot: Any, weights: jax.Array, masks: jax.Array) -> jax.Array:
        """The weighted sums [4, dim]. A value counts only where its mask has every bit set, since 0 * NaN is NaN."""
        if self.interpret:
            values = jnp.where(masks[..., None] != 0, slot[1][...][self._keys()], 0)
            return jnp.einsum("wk,wkd->wd", weights, values, preferred_element_type=jnp.float32)
        shape = (4, len(self.q))

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _BY_WARP, _BY_WARP), return_type=_floats(shape))
        def weighted(_: Any, slot: ir.Value, *arrays: Any) -> Any:
            weights, masks = ([to_words(register)[0] for register in array.registers.flat] for array in arrays)
            left, columns = (
                [word for word in weights for _ in range(2)],
                zip(*self._load(slot, is_values=True), strict=True),
            )
            sums = [mma(self.q.dtype, left, list(map(arith.andi, right, masks)), None) for right in columns]
            return array_of(list(map(_pair, sums)), shape, _BY_WARP)

        return weighted(slot, weights, masks)

    def _load(self, slot: ir.Value, *, is_values: bool) -> list[list[ir.Value]]:
        """For each eight of this warp's keys or values, a word for each 8 dims: `mma`'s right operand."""
        thread, row_bytes = thread_index(), 2 * len(self.q)
        pitch = self.size // PIECES * row_bytes + PIECE_PADDING
        mine = (
            Integer.address(slot)
            + thread % 8 * pitch
            + thread % 32 // 8 * 16
            + thread // 32 * (self._octets * row_bytes)
        )

        def four(start: int) -> list[ir.Value]:
            code = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * is_values}.shared.b16 {{$0, $1, $2, $3}}, [$4 + {start}];"
            return inline_ptx(code, i32(), [mine.value], "=r,=r,=r,=r,r", has_side_effects=True)

        starts = (is_values * PIECES * pitch + octet * row_bytes for octet in range(self._octets))
        return [[word for left in range(0, row_bytes, 64) for word in four(start + left)] for start in starts]


def _floats(shape: tuple[int, int]) -> Any:
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.float32), _BY_WARP)


def _pair(sums: Any) -> ir.Value:
    """Every row of the product is the same, so a thread's first two sums are all that it needs."""
    return vector.from_elements(ir.VectorType.get((2,), sums[0].type), sums[:2])
