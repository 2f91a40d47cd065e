"""A whole GPT-2's parameters, stacked so that one kernel can index them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

type Affine = tuple[jax.Array, jax.Array]  # (weight, bias)

# A layer's matrices as 12 squares [width, width]: where each one's first square is, and how many it has.
QKV, OUT, UP, DOWN = 0, 3, 4, 8
EXPANSION = 4
SQUARES = 12


class Layer(NamedTuple):
    """One block's parameters. Matrices are [out, in]."""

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

    matrices: jax.Array  # [layers, 12, width, width]
    biases: jax.Array  # [layers, 12, width], float32
    norms: jax.Array  # [2 * layers + 1, 2, width], float32: the scale and bias of each norm, in the order they run
    attention_scales: jax.Array  # [layers], float32


class Tables(NamedTuple):
    """The embedding and the head, which the kernel reads where they are."""

    tokens: jax.Array  # [padded vocabulary, width]
    positions: jax.Array  # [context, width]
    head: jax.Array  # [padded vocabulary, width]


def stack(layers: Sequence[Layer], final_norm: Affine, attention_scales: Sequence[float]) -> Stack:
    """Copies every block's parameters into one `Stack`. Do it once, not at every step."""
    width = final_norm[0].shape[0]
    if (hidden := layers[0].up[0].shape[0]) != EXPANSION * width:
        raise ValueError(f"the MLP must be {EXPANSION} x {width} wide, got {hidden}")
    matrices, biases, norms = [], [], []
    for layer in layers:
        matrices += [layer.qkv[0], layer.out[0], layer.up[0], *jnp.split(layer.down[0], EXPANSION, axis=1)]
        biases += [layer.qkv[1], layer.out[1], layer.up[1], layer.down[1], jnp.zeros((EXPANSION - 1) * width)]
        norms += [*layer.attention_norm, *layer.mlp_norm]
    return Stack(
        jnp.concatenate(matrices).reshape(-1, SQUARES, width, width),
        jnp.concatenate(biases, dtype=jnp.float32).reshape(-1, SQUARES, width),
        jnp.concatenate([*norms, *final_norm], dtype=jnp.float32).reshape(-1, 2, width),
        jnp.asarray(attention_scales, jnp.float32),
    )
