"""The dense layer for a few rows on a CPU, as in decoding: the reference's sums, in the order that XLA runs fastest."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.backend import default_device
from pallas_kernels.common.mosaic import pad_to_multiples
from pallas_kernels.common.quantized import RUN, Int4Matrix, Int8Matrix, Matrix, QuantizedMatrix
from pallas_kernels.ops.linear import reference

_FEW_ROWS = 64
_MOST_PARTS = 32


def is_faster(x: jax.Array) -> bool:
    return default_device().platform == "cpu" and 0 < math.prod(x.shape[:-1]) <= _FEW_ROWS


def linear(
    x: jax.Array, weight: Matrix, bias: jax.Array | None, residual: jax.Array | None, **options: Any
) -> jax.Array:
    return reference.epilogue(affine(x, weight, bias), residual, **options)


def affine(x: jax.Array, weight: Matrix, bias: jax.Array | None) -> jax.Array:
    if isinstance(weight, QuantizedMatrix):
        return reference.quantized_affine(_one_row if x.size == x.shape[-1] else _weights_on_the_left, x, weight, bias)
    y = _weights_on_the_left(x, weight)
    return y if bias is None else y + bias


def _weights_on_the_left(x: jax.Array, weight: Matrix) -> jax.Array:
    """XLA's matmul is two to four times as fast this way round. The barriers keep it from undoing the transposes."""
    floats = reference.as_floats(weight, x.dtype) if isinstance(weight, QuantizedMatrix) else weight
    columns = lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
    y = lax.optimization_barrier(reference.product("oi,in->on", floats, columns))
    return y.T.reshape(*x.shape[:-1], len(floats))


def _one_row(x: jax.Array, weight: QuantizedMatrix) -> jax.Array:
    """One row times int4 weights or int8 codes, with no float matrix written and read again.

    XLA fuses a conversion into neither a matmul nor a fast reduction, but it does into an elementwise sum. So each row
    is cut into parts, their products are added up as vectors, and a small matmul sums what is left.
    """
    row = x.reshape(-1).astype(jnp.promote_types(x.dtype, jnp.float32))
    terms, rest = _int8_terms(row, weight) if isinstance(weight, Int8Matrix) else _int4_terms(row, weight)
    total = lax.optimization_barrier(functools.reduce(operator.add, terms)).reshape(weight.shape[0], -1)
    return (total @ jnp.ones(total.shape[1], row.dtype) + rest).reshape(*x.shape[:-1], -1)


def _parts(inputs: int) -> int:
    return max(n for n in range(1, _MOST_PARTS + 1) if n == 1 or inputs % (n * RUN) == 0)


def _int8_terms(row: jax.Array, weight: Int8Matrix) -> tuple[list[jax.Array], jax.Array | int]:
    """(Each part's products [out, ...], what is left to add to their sum)."""
    parts = (jnp.split(array, _parts(len(row)), axis=-1) for array in (weight.codes, row))
    return [codes.astype(row.dtype) * inputs for codes, inputs in zip(*parts, strict=True)], 0


def _int4_terms(row: jax.Array, weight: Int4Matrix) -> tuple[list[jax.Array], jax.Array | int]:
    """The same. A run's offset multiplies the sum of its inputs."""
    runs, halves = weight.in_runs(), pad_to_multiples(row, RUN).reshape(-1, 2, RUN // 2)
    pairs, count = runs.pairs.reshape(weight.shape[0], -1, RUN // 2), _parts(halves.size)
    scales = lax.optimization_barrier(runs.scales.T.astype(row.dtype))
    parts = zip(jnp.split(pairs, count, 1), jnp.split(scales, count, 1), jnp.split(halves, count), strict=True)
    terms = [((pair & 15) * x[:, 0] + (pair >> 4) * x[:, 1]) * scale[..., None] for pair, scale, x in parts]
    return terms, halves.sum((1, 2)) @ runs.offsets.astype(row.dtype)
