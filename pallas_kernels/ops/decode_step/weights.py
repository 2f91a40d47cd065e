"""A description of a model's block, and the model's parameters as the kernel takes them.

The matrices are read where they lie. Only the small parameters are copied, into one `Stack`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.common.quantized import Int4Matrix, Int8Matrix, Matrix

type Affine = tuple[Any, jax.Array | None]  # (weight, bias)

MATRICES = ("qkv", "out", "up", "down")  # of a layer, in the order that they run
MOST_OUTPUTS = 64  # of one task


@dataclasses.dataclass(frozen=True)
class Block:
    """All that the kernel knows of a model family, beside its arrays."""

    width: int
    heads: int
    kv_heads: int
    dim: int
    hidden: int
    activation: str = "gelu_tanh"
    gated: bool = False
    rms_norm: bool = False

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Each matrix's [out, in]. A gate's rows lead those of `up`."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.dim, self.width),
            "out": (self.width, self.heads * self.dim),
            "up": ((1 + self.gated) * self.hidden, self.width),
            "down": (self.width, self.hidden),
        }

    def first_row(self, matrix: str) -> int:
        """Where a matrix's biases begin among its layer's."""
        return sum(self.shapes[name][0] for name in MATRICES[: MATRICES.index(matrix)])


class Layer(NamedTuple):
    """One block's parameters. The matrices are all floats, or all quantised alike."""

    attention_norm: Affine
    qkv: Affine
    out: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine
    qk_norms: tuple[jax.Array, jax.Array] | None = None  # the scales [dim] of RMS norms on each query and each key

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {name: getattr(self, name)[0] for name in MATRICES}


class Matrices(NamedTuple):
    """What is too large to copy."""

    layers: Sequence[Mapping[str, Matrix]]  # each `Layer.matrices`
    tokens: jax.Array | Int8Matrix  # [padded vocabulary, width]
    positions: jax.Array | None  # [context, width], if positions are learned
    head: jax.Array | Int8Matrix  # [padded vocabulary, width]

    def head_dtype(self, dtype: DTypeLike) -> np.dtype:
        """What the head multiplies in, if the layers do in `dtype`. bfloat16 is too coarse for logits."""
        if isinstance(self.head, Int8Matrix):
            return jnp.dtype(jnp.float16 if dtype == jnp.bfloat16 else dtype)
        return self.head.dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """The small parameters. They are one array, because inside a caller's scan each copy costs a launch a step.

    It has these sections, each a list of vectors of one size:

        norms             the scale and then the bias [width] of each norm, in the order that they run
        biases            those of each layer's four matrices, end to end
        scales            the same of int8 matrices' scales
        qk_norms          each layer's two scales [dim]
        attention_scales  one number a layer
    """

    numbers: Any  # float32
    sections: tuple[tuple[str, int, int], ...] = dataclasses.field(metadata={"static": True})  # (name, start, size)
    # For each of the int4 matrices, [layers * out / 8, groups, 8, 2]: the scale and offset of eight rows at a time.
    grids: dict[str, Any] | None

    def size(self, section: str) -> int:
        """Of each of its vectors, or 0 if there is no such section."""
        return sum(size for name, _, size in self.sections if name == section)

    def start(self, section: str, index: Any) -> Any:
        """Where one of a section's vectors begins."""
        return next(start + index * size for name, start, size in self.sections if name == section)


def stack(layers: Sequence[Layer], final_norm: Affine, attention_scales: Sequence[float]) -> Stack:
    """Copies the small parameters into one `Stack`. Missing biases become zeros."""

    def bias(affine: Affine) -> jax.Array:
        return jnp.zeros(affine[0].shape[0]) if affine[1] is None else affine[1]

    def grid(matrix: Any) -> jax.Array:
        both = jnp.stack([matrix.scales, matrix.offsets], axis=2)
        return both.reshape(len(both), -1, 8, 2).swapaxes(0, 1)

    affines, bits = [getattr(layer, name) for layer in layers for name in MATRICES], bits_of(layers[0].qkv[0])
    norms = [*(norm for layer in layers for norm in (layer.attention_norm, layer.mlp_norm)), final_norm]
    lists = {  # (the arrays, the vectors that they make)
        "norms": ([part for norm in norms for part in (norm[0], bias(norm))], 2 * len(norms)),
        "biases": (list(map(bias, affines)), len(layers)),
        "scales": ([matrix.scales for matrix, _ in affines if bits == 8], len(layers)),
        "qk_norms": ([scale for layer in layers for scale in layer.qk_norms or ()], 2 * len(layers)),
        "attention_scales": ([jnp.asarray(attention_scales)], len(layers)),
    }
    sections, start = [], 0
    for name, (arrays, count) in lists.items():
        total = sum(map(len, arrays))
        sections.append((name, start, total // count))
        start += total
    return Stack(
        jnp.concatenate([array for arrays, _ in lists.values() for array in arrays], dtype=jnp.float32),
        tuple(sections),
        {name: jnp.concatenate([grid(one.matrices[name]) for one in layers]) for name in MATRICES}
        if bits == 4
        else None,
    )


def bits_of(matrix: Matrix) -> int:
    return 4 if isinstance(matrix, Int4Matrix) else 8 if isinstance(matrix, Int8Matrix) else 16


def outliers_of(matrix: Int8Matrix | None) -> list[tuple[jax.Array, Any]]:
    """In a kernel, each column that is kept as floats: (its index, its values)."""
    if matrix is None or matrix.outlier_columns is None or matrix.outliers is None:
        return []
    return [(matrix.outlier_columns[i], matrix.outliers.at[i]) for i in range(matrix.outliers.shape[0])]
