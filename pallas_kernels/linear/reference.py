"""The dense layer in plain jax.numpy: the definition that the kernel answers to."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.mosaic import pad_to_multiples
from pallas_kernels.packed import RUN, Int4Matrix, Int8Matrix, Matrix, Packed

type Layer = tuple[Any, jax.Array | None]  # (weight, bias)

_FEW_ROWS = 64
_MOST_FOLDS = 32


def linear(
    x: jax.Array,
    weight: Matrix,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    gelu: bool,
    out_dtype: DTypeLike,
) -> jax.Array:
    """x [..., in] and weight [out, in] -> [..., out]."""
    y = _packed_affine(x, weight, bias) if isinstance(weight, Packed) else _affine(x, weight, bias)
    if gelu:
        y = tanh_gelu(y)
    if residual is not None:
        y += residual
    return y.astype(out_dtype)


def mlp(x: jax.Array, up: Layer, down: Layer, residual: jax.Array | None, *, out_dtype: DTypeLike) -> jax.Array:
    return linear(linear(x, *up, None, gelu=True, out_dtype=x.dtype), *down, residual, gelu=False, out_dtype=out_dtype)


@jax.custom_jvp
def _affine(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    if math.prod(x.shape[:-1]) <= _FEW_ROWS:
        y = lax.platform_dependent(x, weight, cpu=_weights_on_the_left, default=_product)
    else:
        y = _product(x, weight)
    return y if bias is None else y + bias


@_affine.defjvp
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    """The tangent is formed in the operands' dtype, so a gradient multiplies 16-bit numbers too, on the tensor cores.

    Without the barrier, XLA leaves every weight's gradient to the end, and keeps each layer's cotangent until then.
    """
    (x, weight, _), y = primals, _affine(*primals)
    dx, dweight, dbias = lax.optimization_barrier(tangents)
    multiply = functools.partial(jnp.einsum, "...i,oi->...o", precision="highest")
    dy = multiply(dx, weight) + multiply(x, dweight)
    if dbias is not None:
        dy += jnp.broadcast_to(dbias.astype(y.dtype), y.shape).astype(dy.dtype)
    return y, dy.astype(y.dtype)


@functools.partial(jax.checkpoint, prevent_cse=False)  # a gradient keeps y alone, and not each step from it
def tanh_gelu(y: jax.Array) -> jax.Array:
    """y (1 + tanh(u)) / 2, as y sigmoid(2u). XLA hands the first form to cuBLAS, whose GELU is coarser than float32."""
    return y * jax.nn.sigmoid(2 * math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))


def _product(a: jax.Array, b: jax.Array, spec: str = "...i,oi->...o") -> jax.Array:
    return jnp.einsum(spec, a, b, precision="highest", preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))


def _weights_on_the_left(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The same product. With few rows, XLA's CPU matmul is two to four times as fast this way round.

    The barriers keep XLA from folding the transposes back in.
    """
    columns = lax.optimization_barrier(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).T)
    return lax.optimization_barrier(_product(weight, columns, "oi,in->on")).T.reshape(*x.shape[:-1], len(weight))


def _packed_affine(x: jax.Array, weight: Packed, bias: jax.Array | None) -> jax.Array:
    # Tied to x, the float weights can be neither hoisted out of a loop nor all made at the start of a program.
    x, weight = lax.optimization_barrier((x, weight))
    if x.size == x.shape[-1]:
        y = lax.platform_dependent(x, weight, cpu=_folded_product, default=_dequantized_product)
    else:
        y = _dequantized_product(x, weight)
    if isinstance(weight, Int8Matrix):
        y *= weight.scales
        if weight.outliers is not None:
            y += _product(x[..., weight.outlier_columns], weight.outliers.astype(x.dtype), "...i,io->...o")
    return y if bias is None else y + bias


def _dequantized_product(x: jax.Array, weight: Packed) -> jax.Array:
    """By int4 weights, or by int8 codes."""
    return _affine(
        x, weight.codes.astype(x.dtype) if isinstance(weight, Int8Matrix) else weight.dequantize(x.dtype), None
    )


def _folded_product(x: jax.Array, weight: Packed) -> jax.Array:
    """The same for one row on a CPU, with no float matrix written and read again.

    XLA fuses a conversion into neither a matmul nor a fast reduction, but it does into an elementwise sum. So each row
    is cut into parts, their products are added up as vectors, and a small matmul sums what is left.
    """
    row = x.reshape(-1).astype(jnp.promote_types(x.dtype, jnp.float32))
    terms, rest = _int8_terms(row, weight) if isinstance(weight, Int8Matrix) else _int4_terms(row, weight)
    total = lax.optimization_barrier(functools.reduce(operator.add, terms)).reshape(weight.shape[0], -1)
    return (total @ jnp.ones(total.shape[1], row.dtype) + rest).reshape(*x.shape[:-1], -1)


def _folds(inputs: int) -> int:
    return max(n for n in range(1, _MOST_FOLDS + 1) if n == 1 or inputs % (n * RUN) == 0)


def _int8_terms(row: jax.Array, weight: Int8Matrix) -> tuple[list[jax.Array], Any]:
    """(Each part's products [out, ...], what is left to add to their sum)."""
    parts = (jnp.split(array, _folds(len(row)), axis=-1) for array in (weight.codes, row))
    return [codes.astype(row.dtype) * inputs for codes, inputs in zip(*parts, strict=True)], 0


def _int4_terms(row: jax.Array, weight: Int4Matrix) -> tuple[list[jax.Array], Any]:
    """The same. A run's offset multiplies the sum of its inputs."""
    runs, halves = weight.in_runs(), pad_to_multiples(row, RUN).reshape(-1, 2, RUN // 2)
    pairs, folds = runs.pairs.reshape(weight.shape[0], -1, RUN // 2), _folds(halves.size)
    scales = lax.optimization_barrier(runs.scales.T.astype(row.dtype))
    parts = zip(jnp.split(pairs, folds, 1), jnp.split(scales, folds, 1), jnp.split(halves, folds), strict=True)
    terms = [((pair & 15) * x[:, 0] + (pair >> 4) * x[:, 1]) * scale[..., None] for pair, scale, x in parts]
    return terms, halves.sum((1, 2)) @ runs.offsets.astype(row.dtype)
