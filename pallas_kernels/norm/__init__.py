"""Layer norm and RMS norm."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.backend import Backend, choose
from pallas_kernels.dispatch import dispatch
from pallas_kernels.norm import backward, kernel, reference


def layer_norm(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    *,
    epsilon: float = 1e-5,
    residual: jax.Array | None = None,
    pass_through: bool = False,
    out_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias over the last axis, with float32 statistics.

    Args:
      x: [..., width].
      scale, bias: [width].
      residual: of x's shape, added to x first.
      pass_through: also return x. If its other uses take that one, the backward kernel adds their gradient to its
        own, which saves a pass. With a residual, the sum is returned in any case.
      out_dtype: the norm's dtype; x's by default.

    Returns:
      The norm; with a residual, (norm(x + residual), x + residual); else with `pass_through`, (the norm, x).
    """
    if x.ndim == 0 or not scale.shape == bias.shape == x.shape[-1:]:
        raise ValueError(f"scale {scale.shape} and bias {bias.shape} must match the last axis of x {x.shape}")
    return _norm("layer_norm", x, scale, bias, residual, pass_through, epsilon, out_dtype, backend)


def rms_norm(
    x: jax.Array,
    scale: jax.Array,
    *,
    epsilon: float = 1e-6,
    residual: jax.Array | None = None,
    pass_through: bool = False,
    out_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> Any:
    """x / sqrt(mean(x ** 2) + epsilon) * scale over the last axis. The arguments and results are `layer_norm`'s."""
    if x.ndim == 0 or scale.shape != x.shape[-1:]:
        raise ValueError(f"scale {scale.shape} must match the last axis of x {x.shape}")
    return _norm("rms_norm", x, scale, None, residual, pass_through, epsilon, out_dtype, backend)


def _norm(
    op: str,
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    pass_through: bool,
    epsilon: float,
    out_dtype: DTypeLike | None,
    backend: Backend,
) -> Any:
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"residual {residual.shape} must have the shape of x {x.shape}")
    out_dtype = jnp.dtype(x.dtype if out_dtype is None else out_dtype)
    choice = choose(
        op,
        backend,
        unsupported=kernel.unsupported(x, residual, out_dtype),
        triton_unsupported=_triton_unsupported(x, scale, bias, residual, out_dtype),
    )
    if choice.backend == "triton":
        from pallas_kernels.norm import triton_kernel
    returns_x = pass_through and residual is None
    fused = returns_x and choice.backend in ("pallas", "interpret")
    pallas_kernel = backward.passing_through if fused else backward.layer_norm
    result = dispatch(
        choice,
        triton_kernel.layer_norm if choice.backend == "triton" else pallas_kernel,
        reference.layer_norm,
        *(x, scale, bias, residual),
        epsilon=float(epsilon),
        out_dtype=out_dtype,
        centre=op == "layer_norm",
    )
    return (result, x) if returns_x and not fused else result


def _triton_unsupported(
    x: jax.Array, scale: jax.Array, bias: jax.Array | None, residual: jax.Array | None, out_dtype: DTypeLike
) -> str | None:
    if x.size == 0:
        return "the arrays are empty"
    if x.shape[-1] > 16384:
        return f"the kernel takes widths up to 16384, not {x.shape[-1]}"
    dtypes = (array.dtype for array in (x, scale, bias, residual) if array is not None)
    return mosaic.unsupported_dtype(mosaic.FLOATS, *dtypes, out_dtype)
