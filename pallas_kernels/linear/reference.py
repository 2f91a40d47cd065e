"""The dense layer in plain jax.numpy: the definition that the kernel answers to."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

_FEW_ROWS = 64


def linear(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    gelu: bool,
    out_dtype: DTypeLike,
) -> jax.Array:
    """x [..., in] and weight [out, in] -> [..., out]."""
    y = _affine(x, weight, bias)
    if gelu:
        y = tanh_gelu(y)
    if residual is not None:
        y += residual
    return y.astype(out_dtype)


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
