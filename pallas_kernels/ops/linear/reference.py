"""The dense layer in plain jax.numpy: the definition that the kernels answer to."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from pallas_kernels.common.activations import ACTIVATIONS
from pallas_kernels.common.quantized import Int8Matrix, Matrix, QuantizedMatrix

type Layer = tuple[Matrix, jax.Array | None]  # (weight, bias)


def linear(
    x: jax.Array,
    weight: Matrix,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    gelu: bool,
    gate: str | None = None,
    out_dtype: DTypeLike,
) -> jax.Array:
    """x [..., in] and weight [out, in] -> [..., out]. With a gate, the weight is [2 * out, in]."""
    return epilogue(affine(x, weight, bias), residual, gelu=gelu, gate=gate, out_dtype=out_dtype)


def mlp(x: jax.Array, up: Layer, down: Layer, residual: jax.Array | None, *, out_dtype: DTypeLike) -> jax.Array:
    return linear(linear(x, *up, None, gelu=True, out_dtype=x.dtype), *down, residual, gelu=False, out_dtype=out_dtype)


def epilogue(
    y: jax.Array, residual: jax.Array | None, *, gelu: bool, gate: str | None, out_dtype: DTypeLike
) -> jax.Array:
    """All that follows the matmul and the bias."""

    @functools.partial(jax.checkpoint, prevent_cse=False)  # a gradient keeps y alone, and not each step from it
    def activate(y: jax.Array) -> jax.Array:
        if gate is None:
            return ACTIVATIONS["gelu_tanh"](y)
        gates, up = jnp.split(y, 2, axis=-1)
        return ACTIVATIONS[gate](gates) * up

    y = activate(y) if gelu or gate else y
    return (y if residual is None else y + residual).astype(out_dtype)


def affine(x: jax.Array, weight: Matrix, bias: jax.Array | None) -> jax.Array:
    """x weight^T + bias, in float32 at least."""
    if not isinstance(weight, QuantizedMatrix):
        return _affine(x, weight, bias)
    return quantized_affine(lambda x, matrix: _affine(x, as_floats(matrix, x.dtype), None), x, weight, bias)


def as_floats(weight: QuantizedMatrix, dtype: DTypeLike) -> jax.Array:
    """int4 weights, or int8 codes: those are exact in any float, so their scales wait for the product."""
    return weight.codes.astype(dtype) if isinstance(weight, Int8Matrix) else weight.dequantize(dtype)


def quantized_affine(
    multiply: Callable[..., jax.Array], x: jax.Array, weight: QuantizedMatrix, bias: jax.Array | None
) -> jax.Array:
    """`affine`, where `multiply(x, weight)` is x as_floats(weight)^T."""
    # Tied to x, the float weights can be neither hoisted out of a loop nor all made at the start of a program.
    x, weight = lax.optimization_barrier((x, weight))
    y = multiply(x, weight)
    if isinstance(weight, Int8Matrix):
        y *= weight.scales
        if weight.outliers is not None:
            y += product("...i,io->...o", x[..., weight.outlier_columns], weight.outliers.astype(x.dtype))
    return y if bias is None else y + bias


def product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum that accumulates in float32 at least, and never rounds to TF32."""
    return jnp.einsum(spec, a, b, precision="highest", preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))


@jax.custom_jvp
def _affine(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    y = product("...i,oi->...o", x, weight)
    return y if bias is None else y + bias


@functools.partial(_affine.defjvp, symbolic_zeros=True)
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    """The tangent is formed in the operands' dtype, so a gradient multiplies 16-bit numbers too, on the tensor cores.

    Without the barrier, XLA leaves every weight's gradient to the end, and keeps each layer's cotangent until then.
    A frozen argument's zero must stay outside the barrier, or it could not be transposed.
    """
    (x, weight, _), y = primals, _affine(*primals)
    dx, dweight, dbias = lax.optimization_barrier([None if isinstance(t, SymbolicZero) else t for t in tangents])
    pairs = [(a, b) for a, b in ((dx, weight), (x, dweight)) if a is not None and b is not None]
    terms = [jnp.einsum("...i,oi->...o", *pair, precision="highest") for pair in pairs]
    if dbias is not None:
        terms.append((jnp.zeros_like(y) + dbias).astype(x.dtype))
    return y, functools.reduce(operator.add, terms).astype(y.dtype)
