"""`gelu`, `residual_add` and `softmax`: their arguments."""

import jax
import jax.numpy as jnp

from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import dispatch
from pallas_kernels.ops.elementwise import kernel, reference


def gelu(x: jax.Array, *, backend: Backend = "auto") -> jax.Array:
    """GPT-2's GELU, x/2 (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3))), computed in float32, for x of any shape."""
    _check_floats(x=x)
    return dispatch(choose("gelu", backend, unsupported=kernel.unsupported(x)), kernel.gelu, reference.gelu, x)


def residual_add(x: jax.Array, residual: jax.Array, *, backend: Backend = "auto") -> jax.Array:
    """x + residual, for two arrays of one shape. If their dtypes differ, the sum's is one that holds both."""
    _check_floats(x=x, residual=residual)
    if residual.shape != x.shape:
        raise ValueError(f"residual {residual.shape} must have the shape of x {x.shape}")
    choice = choose("residual_add", backend, unsupported=kernel.unsupported(x, residual))
    return dispatch(choice, kernel.residual_add, reference.residual_add, x, residual)


def softmax(x: jax.Array, *, backend: Backend = "auto") -> jax.Array:
    """Softmax over the last axis of x [..., width], computed in float32. Mask with -inf: a row of it gives zeros."""
    _check_floats(x=x)
    if x.ndim == 0:
        raise ValueError("softmax needs an array with at least one axis, got a scalar")
    choice = choose("softmax", backend, unsupported=kernel.unsupported(x))
    return dispatch(choice, kernel.softmax, reference.softmax, x)


def _check_floats(**arrays: jax.Array) -> None:
    for name, array in arrays.items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(f"{name} must be an array of floats, got {array.dtype}: convert it with astype")
