"""The gradient of a layer that ends in GELU.

Any other layer is linear, so the reference's gradient recomputes nothing for it. This one needs the GELU's input, which
the kernel writes beside its output.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.dispatch import WithGradient
from pallas_kernels.linear import kernel, reference


def _remember(x: jax.Array, weight: jax.Array, bias: jax.Array | None, residual: None, **options: Any) -> Any:
    out, before_gelu = kernel.linear(x, weight, bias, residual, keep=True, **options)
    return out, (x, weight, bias, before_gelu)


def _backward(kept: tuple[Any, ...], cotangent: jax.Array, **_: Any) -> Any:
    *operands, before_gelu = kept
    _, through_gelu = jax.vjp(reference.tanh_gelu, before_gelu.astype(jnp.float32))
    affine = functools.partial(reference.linear, gelu=False, out_dtype=jnp.float32)
    return jax.vjp(affine, *operands, None)[1](*through_gelu(cotangent.astype(jnp.float32)))


GELU_LAYER = WithGradient(kernel.linear, _remember, _backward)
