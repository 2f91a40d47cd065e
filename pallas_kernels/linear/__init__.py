"""The dense layer, with its bias, activation and residual fused."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend, choose
from pallas_kernels.dispatch import Kernel, dispatch
from pallas_kernels.linear import gradient, kernel, packed, reference
from pallas_kernels.linear.reference import Layer
from pallas_kernels.packed import Matrix, Packed


def linear(
    x: jax.Array,
    weight: Matrix,
    bias: jax.Array | None = None,
    *,
    gelu: bool = False,
    residual: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """residual + gelu(x weight^T + bias), accumulated in float32. Each of the three extras is optional.

    Args:
      x: [..., in].
      weight: [out, in], in x's dtype; or an `Int8Matrix` or an `Int4Matrix`, which is dequantised to it.
      bias: [out].
      gelu: apply GPT-2's tanh approximation of GELU.
      residual: [..., out].
      out_dtype: by default the residual's dtype, or else x's.

    Returns:
      [..., out].
    """
    out_dtype = _check(x, weight, bias, residual, out_dtype)
    unsupported = kernel.unsupported(x, weight, residual, out_dtype)
    is_packed = isinstance(weight, Packed)
    choice = choose(
        "linear",
        backend,
        unsupported=unsupported,
        slower=None if is_packed else kernel.slower(x),
        triton_unsupported=unsupported or _triton_unsupported(x, is_packed),
    )
    floats: Kernel = gradient.GELU_LAYER if gelu and residual is None else kernel.linear
    if choice.backend == "triton":
        from pallas_kernels.linear import triton_kernel

        floats = triton_kernel.linear
    return dispatch(
        choice,
        packed.linear if is_packed else floats,
        reference.linear,
        *(x, weight, bias, residual),
        gelu=gelu,
        out_dtype=out_dtype,
    )


def mlp(
    x: jax.Array, up: Layer, down: Layer, *, residual: jax.Array | None = None, backend: Backend = "auto"
) -> jax.Array:
    """`linear` with GELU by `up`, then `linear` by `down`, each a (weight, bias).

    It gives what the two calls give, but the gradient goes back through the GELU in a matmul's epilogue.
    """
    # Packed weights have a kernel of their own, and so has a single row on Triton.
    if isinstance(up[0], Packed) or isinstance(down[0], Packed) or math.prod(x.shape[:-1]) == 1:
        return linear(linear(x, *up, gelu=True, backend=backend), *down, residual=residual, backend=backend)
    _check(x, *up, None, None)
    hidden = jax.ShapeDtypeStruct((*x.shape[:-1], len(up[0])), x.dtype)
    out_dtype = _check(hidden, *down, residual, None)
    unsupported = kernel.unsupported(x, up[0], None, x.dtype) or kernel.unsupported(x, down[0], residual, out_dtype)
    rows = _triton_unsupported(x, is_packed=False)
    choice = choose("linear", backend, unsupported=unsupported, slower=kernel.slower(x), triton_unsupported=rows)
    return dispatch(choice, gradient.MLP, reference.mlp, x, up, down, residual, out_dtype=out_dtype)


def _triton_unsupported(x: jax.Array, is_packed: bool) -> str | None:
    if is_packed:
        return "the kernel takes a matrix of floats, not a packed one"
    rows = math.prod(x.shape[:-1])
    return None if rows == 1 else f"the kernel takes one row of x, not {rows}"


def _check(
    x: Any, weight: Matrix, bias: jax.Array | None, residual: jax.Array | None, out_dtype: DTypeLike | None
) -> np.dtype:
    """Returns the output's dtype."""
    dtype = x.dtype if isinstance(weight, Packed) else weight.dtype
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:] or x.dtype != dtype:
        raise ValueError(
            f"x must be [..., in] and weight [out, in], of one dtype, got {x.dtype}{list(x.shape)} and"
            f" {dtype}{list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape {weight.shape[:1]}, got {bias.shape}")
    if residual is not None and residual.shape != (out_shape := (*x.shape[:-1], weight.shape[0])):
        raise ValueError(f"residual must have the output's shape {out_shape}, got {residual.shape}")
    if out_dtype is None:
        out_dtype = x.dtype if residual is None else residual.dtype
    return jnp.dtype(out_dtype)
