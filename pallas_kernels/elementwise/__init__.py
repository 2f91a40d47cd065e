"""GELU, residual add and softmax on their own. The model has them fused into its other kernels."""

import jax
import jax.numpy as jnp

from pallas_kernels.backend import Backend, choose
from pallas_kernels.dispatch import dispatch
from pallas_kernels.elementwise import pointwise, reference, row_softmax


def gelu(x: jax.Array, *, backend: Backend = "auto") -> jax.Array:
    """GPT-2's GELU, x/2 (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3))), computed in float32, for x of any shape."""
    _check_floats(x=x)
    return dispatch(choose("gelu", backend, unsupported=pointwise.unsupported(x)), pointwise.gelu, reference.gelu, x)


def residual_add(x: jax.Array, residual: jax.Array, *, backend: Backend = "auto") -> jax.Array:
    """x + residual, for two arrays of one shape. If their dtypes differ, the sum's is one that holds both."""
    _check_floats(x=x, residual=residual)
    if residual.shape != x.shape:
        raise ValueError(f"residual {residual.shape} must have the shape of x {x.shape}")
    choice = choose("residual_add", backend, unsupported=pointwise.unsupported(x, residual))
    return dispatch(choice, pointwise.residual_add, reference.residual_add, x, residual)


def softmax(x: jax.Array, *, backend: Backend = "auto") -> jax.Array:
    """Softmax over the last axis of x [..., width], computed in float32. Mask with -inf: a row of it gives zeros."""
    _check_floats(x=x)
    if x.ndim == 0:
        raise ValueError("softmax needs an array with at least one axis, got a scalar")
    choice = choose("softmax", backend, unsupported=pointwise.unsupported(x))
    return dispatch(choice, row_softmax.softmax, reference.softmax, x)


def _check_floats(**arrays: jax.Array) -> None:
    for name, array in arrays.items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(f"{name} must be an array of floats, got {array.dtype}: convert it with astype")
