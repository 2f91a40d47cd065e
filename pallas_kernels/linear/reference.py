"""The dense layer in plain jax.numpy: the definition that the kernel answers to."""

import math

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
    y = _multiply(x, weight)
    if bias is not None:
        y += bias
    if gelu:
        y = tanh_gelu(y)
    if residual is not None:
        y += residual
    return y.astype(out_dtype)


@jax.custom_jvp
def _multiply(x: jax.Array, weight: jax.Array) -> jax.Array:
    if math.prod(x.shape[:-1]) <= _FEW_ROWS:
        return lax.platform_dependent(x, weight, cpu=_weights_on_the_left, default=_product)
    return _product(x, weight)


@_multiply.defjvp
def _(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Tangents have the operands' dtype. So the gradient multiplies 16-bit numbers too, on the tensor cores."""
    (x, weight), (dx, dweight), y = primals, tangents, _multiply(*primals)
    by_x, by_weight = (jnp.einsum("...i,oi->...o", *pair, precision="highest") for pair in ((dx, weight), (x, dweight)))
    return y, by_x.astype(y.dtype) + by_weight.astype(y.dtype)


@jax.checkpoint  # a gradient keeps y alone, and not each step from it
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
