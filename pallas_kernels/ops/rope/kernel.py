"""Rotary position embedding on the CUDA cores. A block takes all the heads of one token."""

import functools
import math
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.dispatch import WithGradient
from pallas_kernels.common.mosaic import Ref, along_columns
from pallas_kernels.ops.rope import reference

_MOST_ELEMENTS = 128 * mosaic.WARPGROUP  # of a token, which the registers hold all at once


def unsupported(x: jax.Array, pairs: int) -> str | None:
    heads, dim = x.shape[2:]
    if x.size == 0:
        return "the array is empty"
    if pairs % 4 or dim % 8:
        return f"the kernel takes head dims and rotated dims that are multiples of 8, not {dim} and {2 * pairs}"
    if heads * dim > _MOST_ELEMENTS:
        return f"the kernel takes up to {_MOST_ELEMENTS} elements a token, not {heads * dim}"
    return mosaic.unsupported_dtype(mosaic.FLOATS, x.dtype)


def _tiles(first: int, end: int, width: int, vector: int) -> list[tuple[Any, Any]]:
    """Covers the heads from `first` to `end` with tiles `width` wide: each one's heads, and its register layout."""
    if first == end or width == 0:
        return []
    lanes = math.gcd(width // vector, 32)
    rows = min(mosaic.WARPGROUP // lanes, 1 << (end - first).bit_length() - 1)
    return [(pl.ds(first, rows), mosaic.row_layout(rows, 1, lanes, vector)), *_tiles(first + rows, end, width, vector)]


def rotate(
    x: jax.Array, cos: jax.Array, sin: jax.Array, *, heads: int, interleaved: bool, interpret: bool
) -> jax.Array:
    """x [B, T, all heads, dim], cos and sin [B, T, pairs] -> an array like x."""
    tokens, (all_heads, dim), pairs = math.prod(x.shape[:2]), x.shape[2:], cos.shape[-1]
    # Interleaved pairs are picked apart by loading one element at a time, from a view [..., dim / 2, 2].
    head_shape, vector = ((dim // 2, 2), 1) if interleaved else ((dim,), 4)

    def half(ref: Ref, rows: Any, side: int, start: int, width: int) -> Ref:
        """One side of `width` pairs, from pair `start` on."""
        if interleaved:
            return ref.at[rows, pl.ds(start, width), side]
        return ref.at[rows, pl.ds(2 * start + side * width, width)]

    def body(x_gmem: Ref, cos_gmem: Ref, sin_gmem: Ref, out_gmem: Ref) -> None:
        token = mosaic.axis_index("token")
        source, destination, writes = x_gmem.at[token], out_gmem.at[token], []
        for rows, layout in _tiles(0, heads, pairs, vector):
            first, second = (mosaic.load(half(source, rows, side, 0, pairs), layout) for side in range(2))
            c, s = (
                along_columns(mosaic.load(a.at[token], layout.reduce(0)), first.shape, layout)
                for a in (cos_gmem, sin_gmem)
            )
            for side, value in enumerate([first * c - second * s, second * c + first * s]):
                writes.append((half(destination, rows, side, 0, pairs), value.astype(x.dtype)))
        # What passes through: the ends of the rotated heads, and the other heads whole.
        for first_head, end, start in ((0, heads, pairs), (heads, all_heads, 0)):
            for rows, layout in _tiles(first_head, end, dim // 2 - start, vector):
                for side in range(2):
                    old, new = (half(ref, rows, side, start, dim // 2 - start) for ref in (source, destination))
                    writes.append((new, plgpu.load(old, layout=layout, optimized=False)))
        for ref, value in writes:  # after all the loads, so that a block waits for memory only once
            mosaic.store(ref, value)

    flat = x.reshape(tokens, all_heads, *head_shape)
    return mosaic.launch(
        body,
        name="rope",
        interpret=interpret,
        # No thread reads what another wrote. Every layout is given: inferring so many different ones takes minutes.
        params={"unsafe_no_auto_barriers": True, "lowering_semantics": plgpu.LoweringSemantics.Lane},
        out_type=jax.ShapeDtypeStruct(flat.shape, x.dtype),
        grid=(tokens,),
        grid_names=("token",),
    )(flat, cos.reshape(tokens, pairs), sin.reshape(tokens, pairs)).reshape(x.shape)


def _backward(arrays: tuple[jax.Array, ...], cotangent: jax.Array, *, interpret: bool, **options: Any) -> Any:
    """A rotation's transpose turns the other way. XLA drops the angles' gradients unless frequencies are learned."""
    x, cos, sin = arrays
    d_angles = jax.vjp(functools.partial(reference.rotate, x, **options), cos, sin)[1](cotangent)
    return rotate(cotangent, cos, -sin, interpret=interpret, **options), *d_angles


ROTATE = WithGradient(rotate, lambda *arrays, **options: (rotate(*arrays, **options), arrays), _backward)
