"""A whole GPT-2's parameters, stacked so that one kernel can index them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.decode_step.tiles import Tiles
from pallas_kernels.packed import RUN, Int4Matrix, Int8Matrix, Matrix, Packed

type Affine = tuple[Any, jax.Array]  # (weight, bias)

# A layer's matrices as 12 squares [width, width]: where each one's first square is, and how many it has.
QKV, OUT, UP, DOWN = 0, 3, 4, 8
EXPANSION = 4
SQUARES = 12


class Layer(NamedTuple):
    """One block's parameters. Matrices are [out, in], and all floats or all packed alike."""

    attention_norm: Affine
    qkv: Affine
    out: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """A copy of the blocks' parameters. `down` is cut along its inputs, and its bias goes with the first cut."""

    matrices: jax.Array | Tiles  # [layers, 12, width, width]
    biases: jax.Array  # [layers, 12, width], float32
    norms: jax.Array  # [2 * layers + 1, 2, width], float32: the scale and bias of each norm, in the order they run
    attention_scales: jax.Array  # [layers], float32
    head: Tiles | None = None  # packed matrices go with an int8 head, which is rearranged as they are

    @property
    def dtype(self) -> np.dtype:
        """What the matrices are multiplied in."""
        return (self.matrices.pieces if isinstance(self.matrices, Tiles) else self.matrices).dtype


class Tables(NamedTuple):
    """The embedding and the head, which the kernel reads where they are."""

    tokens: jax.Array | Int8Matrix  # [padded vocabulary, width]
    positions: jax.Array  # [context, width]
    head: jax.Array | Int8Matrix  # [padded vocabulary, width]


def stack(
    layers: Sequence[Layer], final_norm: Affine, attention_scales: Sequence[float], head: Int8Matrix | None = None
) -> Stack:
    """Copies every block's parameters into one `Stack`. Do it once, not at every step. Packed ones need the `head`."""
    width = final_norm[0].shape[0]
    if (hidden := layers[0].up[0].shape[0]) != EXPANSION * width:
        raise ValueError(f"the MLP must be {EXPANSION} x {width} wide, got {hidden}")
    if isinstance(layers[0].up[0], Packed) != (head is not None):
        raise ValueError("pass an int8 head with packed matrices, and only with them")
    matrices: list[Any] = []
    biases, norms = [], []
    for layer in layers:
        matrices += [layer.qkv[0], layer.out[0], layer.up[0], *_cuts(layer.down[0])]
        biases += [layer.qkv[1], layer.out[1], layer.up[1], layer.down[1], jnp.zeros((EXPANSION - 1) * width)]
        norms += [*layer.attention_norm, *layer.mlp_norm]
    return Stack(
        jnp.concatenate(matrices).reshape(-1, SQUARES, width, width) if head is None else Tiles.of(matrices),
        jnp.concatenate(biases, dtype=jnp.float32).reshape(-1, SQUARES, width),
        jnp.concatenate([*norms, *final_norm], dtype=jnp.float32).reshape(-1, 2, width),
        jnp.asarray(attention_scales, jnp.float32),
        None if head is None else Tiles.of([head]),
    )


def _cuts(down: Matrix) -> Sequence[Matrix]:
    """[width, 4 * width] -> four squares."""
    if isinstance(down, Int8Matrix):
        return [Int8Matrix(codes, down.scales) for codes in jnp.split(down.codes, EXPANSION, axis=1)]
    if isinstance(down, Int4Matrix):
        runs = down.in_runs()
        cuts = jnp.split(runs.pairs, EXPANSION, axis=1), *(jnp.split(a, EXPANSION) for a in (runs.scales, runs.offsets))
        return [
            Int4Matrix(pairs, scales, offsets, RUN, down.shape[0]) for pairs, scales, offsets in zip(*cuts, strict=True)
        ]
    return jnp.split(down, EXPANSION, axis=1)
