"""A description of a model's block, and all the blocks' parameters, stacked so that one kernel can index them.

Quantised matrices are also rearranged into `Tiles`, the order in which the kernel's threads read them.

A tile is 64 rows by 64 columns. Thread 32w + 4g + t of the warpgroup holds rows 16w + 2g and 16w + 2g + 1 of it, from
column 16t to 16t + 15. In pieces of 128 bytes, a tile is:

    int8   16 pieces of each thread's first row, then 16 of its second. A byte is its code + 128.
    int4   16 pieces of each thread's four words: half a row each, with column 2p + e in bits 16e + 4p and up.
           Then 4 pieces of (scale, offset) for both rows, which two neighbouring threads share.

The pieces are typed as float16 [64], because they pass through the same ring as the cache's keys.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.common.quantized import RUN, Int4Matrix, Int8Matrix, Matrix, QuantizedMatrix

type Affine = tuple[Any, jax.Array | None]  # (weight, bias)

TILE = 64  # also the head dim, and the width of a slot of the ring
PIECES = {8: 32, 4: 20}  # in a tile, by the bits of a code
CODE_PIECES = 16  # 16 bytes for each thread

# From [band, w, g, row, tile, t, ...] to the order above.
_INT8_ORDER, _INT4_ORDER = (0, 4, 3, 1, 2, 5, 6), (0, 4, 1, 2, 5, 3, 6)


@dataclasses.dataclass(frozen=True)
class Block:
    """All that the kernel knows of a model family, beside its arrays.

    Every matrix of the stack has `width` columns. So the MLP's hidden units are padded to a multiple of that, and its
    second matrix is cut along them into squares.
    """

    width: int
    kv_width: int  # of all the key heads
    hidden: int
    activation: str = "gelu_tanh"
    gated: bool = False
    rms_norm: bool = False

    @property
    def cuts(self) -> int:
        return -(-self.hidden // self.width)

    @property
    def rows(self) -> dict[str, int]:
        """Of each of a layer's matrices, in the stack's order."""
        padded = self.cuts * self.width
        gate = {"gate": padded} if self.gated else {}
        return {"qkv": self.width + 2 * self.kv_width, "out": self.width, **gate, "up": padded, "down": padded}

    def first_row(self, matrix: str) -> int:
        return sum(list(self.rows.values())[: list(self.rows).index(matrix)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """A matrix [64m, 64n], a band of 64 rows at a time."""

    pieces: jax.Array  # [m, n * PIECES, 64]
    scales: jax.Array | None  # [64m]: those of int8 rows
    bits: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, matrices: Sequence[QuantizedMatrix]) -> Self:
        """Matrices of one kind and one width, one below another. Outliers are left out."""
        if int8 := [matrix for matrix in matrices if isinstance(matrix, Int8Matrix)]:
            codes = jnp.concatenate([matrix.codes for matrix in int8]).view(jnp.uint8) ^ 128
            pieces = _by_thread(codes, _INT8_ORDER, 4).reshape(len(codes) // TILE, -1, TILE, 2)
            return cls(lax.bitcast_convert_type(pieces, jnp.float16), jnp.concatenate([m.scales for m in int8]), 8)
        int4 = [matrix.in_runs() for matrix in matrices if isinstance(matrix, Int4Matrix)]
        whole = Int4Matrix(
            jnp.concatenate([matrix.pairs for matrix in int4]),
            jnp.concatenate([matrix.scales for matrix in int4], axis=1),
            jnp.concatenate([matrix.offsets for matrix in int4], axis=1),
            RUN,
            int4[0].columns,
        )
        codes = whole.codes.reshape(whole.shape[0], -1, 4, 2)
        words = (codes.astype(jnp.uint16) << _shifts()).sum(axis=2, dtype=jnp.uint16).view(jnp.float16)
        grids = jnp.stack([whole.scales.T, whole.offsets.T], axis=2)
        parts = [_by_thread(words, _INT4_ORDER, 4, 4), _by_thread(grids, _INT4_ORDER, 2, 2)]
        pieces = jnp.concatenate([part.reshape(*part.shape[:2], -1, TILE) for part in parts], axis=2)
        return cls(pieces.reshape(len(pieces), -1, TILE), None, 4)

    def dequantize(self) -> jax.Array:
        """float32 [64m, 64n]."""
        weight = unpack(self.pieces, self.bits).astype(jnp.float32)
        return weight if self.scales is None else weight * self.scales[:, None]


class Layer(NamedTuple):
    """One block's parameters. Matrices are [out, in], and all floats or all quantised alike. A gate leads `up`."""

    attention_norm: Affine
    qkv: Affine
    out: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """A copy of the blocks' parameters. The bias of `down` goes with its first cut."""

    block: Block = dataclasses.field(metadata={"static": True})
    matrices: jax.Array | Tiles  # [layers, rows, width]
    biases: jax.Array  # [layers, rows], float32
    norms: jax.Array  # [2 * layers + 1, 2, width], float32: the scale and bias of each norm, in the order they run
    attention_scales: jax.Array  # [layers], float32
    head: Tiles | None = None  # quantised matrices go with an int8 head, which is rearranged as they are

    @property
    def dtype(self) -> np.dtype:
        """What the matrices are multiplied in."""
        return (self.matrices.pieces if isinstance(self.matrices, Tiles) else self.matrices).dtype


class Tables(NamedTuple):
    """The embedding and the head, which the kernel reads where they are."""

    tokens: jax.Array | Int8Matrix  # [padded vocabulary, width]
    positions: jax.Array | None  # [context, width], if positions are learned
    head: jax.Array | Int8Matrix  # [padded vocabulary, width]


def stack(
    block: Block,
    layers: Sequence[Layer],
    final_norm: Affine,
    attention_scales: Sequence[float],
    head: Int8Matrix | None = None,
) -> Stack:
    """Copies every block's parameters into one `Stack`. Do it once, not at each step. Quantised ones need `head`."""
    width, padded, parts = block.width, block.rows["up"], 1 + block.gated
    wanted = [(block.rows["qkv"], width), (width, width), (parts * block.hidden, width), (width, block.hidden)]
    if (shapes := [tuple(getattr(layers[0], name)[0].shape) for name in ("qkv", "out", "up", "down")]) != wanted:
        raise ValueError(f"this block needs matrices of shapes {wanted}, got {shapes}")
    if isinstance(layers[0].up[0], QuantizedMatrix) != (head is not None):
        raise ValueError("pass an int8 head with quantised matrices, and only with them")
    if head is not None and padded != block.hidden:
        raise ValueError(f"a quantised MLP must be a multiple of {width} wide, got {block.hidden}")

    def bias(affine: Affine) -> jax.Array:
        return jnp.zeros(affine[0].shape[0]) if affine[1] is None else affine[1]

    def with_padding(up: Any) -> Any:
        """The units that this adds are 0, which every activation leaves as it is."""
        if padded == block.hidden:
            return up
        each = up.reshape(parts, block.hidden, -1)
        return jnp.pad(each, ((0, 0), (0, padded - block.hidden), (0, 0))).reshape(parts * padded, *up.shape[1:])

    matrices: list[Any] = []
    biases, norms = [], []
    for layer in layers:
        matrices += [layer.qkv[0], layer.out[0], with_padding(layer.up[0]), *_cuts(layer.down[0], block.cuts)]
        biases += [bias(layer.qkv), bias(layer.out), with_padding(bias(layer.up))]
        biases += [bias(layer.down), jnp.zeros(padded - width)]
        norms += [layer.attention_norm, layer.mlp_norm]
    norm_parts = [part for norm in (*norms, final_norm) for part in (norm[0], bias(norm))]
    return Stack(
        block,
        jnp.concatenate(matrices).reshape(len(layers), -1, width) if head is None else Tiles.of(matrices),
        jnp.concatenate(biases, dtype=jnp.float32).reshape(len(layers), -1),
        jnp.concatenate(norm_parts, dtype=jnp.float32).reshape(-1, 2, width),
        jnp.asarray(attention_scales, jnp.float32),
        None if head is None else Tiles.of([head]),
    )


def _cuts(down: Matrix, count: int) -> Sequence[Matrix]:
    """[width, hidden] -> that many squares."""
    width, hidden = down.shape
    if isinstance(down, Int8Matrix):
        return [Int8Matrix(codes, down.scales) for codes in jnp.split(down.codes, count, axis=1)]
    if isinstance(down, Int4Matrix):
        runs = down.in_runs()
        cuts = jnp.split(runs.pairs, count, axis=1), *(jnp.split(a, count) for a in (runs.scales, runs.offsets))
        return [Int4Matrix(pairs, scales, offsets, RUN, width) for pairs, scales, offsets in zip(*cuts, strict=True)]
    return jnp.split(jnp.pad(down, ((0, 0), (0, count * width - hidden))), count, axis=1)


def unpack(pieces: jax.Array, bits: int) -> jax.Array:
    """Pieces [m, n * PIECES, 64] -> float16 [64m, 64n], as the kernel forms it: int8 rows are not yet scaled."""
    tiles = pieces.reshape(len(pieces), -1, PIECES[bits], TILE)
    if bits == 8:
        codes = _by_row(lax.bitcast_convert_type(tiles, jnp.uint8), _INT8_ORDER, 4)
        return codes.astype(jnp.float16) - 128
    words = _by_row(lax.bitcast_convert_type(tiles[:, :, :CODE_PIECES], jnp.uint16), _INT4_ORDER, 4)
    codes = (words.reshape(len(words), -1, 1, 2) >> _shifts() & 15).reshape(len(words), -1, RUN)
    grids = _by_row(tiles[:, :, CODE_PIECES:], _INT4_ORDER, 2).reshape(len(words), -1, 2).astype(jnp.float32)
    return (codes * grids[..., :1] + grids[..., 1:]).reshape(len(words), -1).astype(jnp.float16)


def _by_thread(matrix: jax.Array, order: tuple[int, ...], threads: int, each: int = 16) -> jax.Array:
    """[64m, ...] -> [m, n, ...], where `threads` share a tile's row and hold `each` elements of it."""
    return matrix.reshape(len(matrix) // TILE, 4, 8, 2, -1, threads, each).transpose(order)


def _by_row(tiles: jax.Array, order: tuple[int, ...], threads: int) -> jax.Array:
    """The inverse of `_by_thread`."""
    sizes = (len(tiles), 4, 8, 2, tiles.shape[1], threads, -1)
    return tiles.reshape([sizes[axis] for axis in order]).transpose(np.argsort(order)).reshape(len(tiles) * TILE, -1)


def _shifts() -> jax.Array:
    """Where the codes of four pairs of columns [4, 2] lie in two half words."""
    return 4 * lax.broadcasted_iota(jnp.uint16, (4, 1), 0)
