"""`layer_norm` and `rms_norm`: their arguments, and the choice among their kernels."""

from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import dispatch
from pallas_kernels.ops.norm import backward, kernel, reference

type Pair = tuple[jax.Array, jax.Array]


class _Options(TypedDict, total=False):
    epsilon: float
    out_dtype: DTypeLike | None
    backend: Backend


@overload
def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array | None, **options: Unpack[_Options]) -> jax.Array: ...
@overload
def layer_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array | None, *, pass_through: Literal[True], **options: Unpack[_Options]
) -> Pair: ...
@overload
def layer_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array | None, *, residual: jax.Array, **options: Unpack[_Options]
) -> Pair: ...
def layer_norm(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    *,
    epsilon: float = 1e-5,
    residual: jax.Array | None = None,
    pass_through: bool = False,
    out_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> jax.Array | Pair:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias over the last axis, with float32 statistics.

    Args:
      x: [..., width].
      scale, bias: [width]. The bias may be None.
      residual: of x's shape, added to x first.
      pass_through: also return x, for the residual path to use. The backward kernel then adds the two paths'
        gradients itself, which saves a pass. With a residual, the sum is returned in any case.
      out_dtype: the norm's dtype; x's by default.

    Returns:
      The norm; with a residual, (norm(x + residual), x + residual); else with `pass_through`, (the norm, x).
    """
    return _norm("layer_norm", x, scale, bias, residual, pass_through, epsilon, out_dtype, backend)


@overload
def rms_norm(x: jax.Array, scale: jax.Array, **options: Unpack[_Options]) -> jax.Array: ...
@overload
def rms_norm(x: jax.Array, scale: jax.Array, *, pass_through: Literal[True], **options: Unpack[_Options]) -> Pair: ...
@overload
def rms_norm(x: jax.Array, scale: jax.Array, *, residual: jax.Array, **options: Unpack[_Options]) -> Pair: ...
def rms_norm(
    x: jax.Array,
    scale: jax.Array,
    *,
    epsilon: float = 1e-6,
    residual: jax.Array | None = None,
    pass_through: bool = False,
    out_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> jax.Array | Pair:
    """x / sqrt(mean(x ** 2) + epsilon) * scale over the last axis. The arguments and results are `layer_norm`'s."""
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
    for name, array in (("scale", scale), ("bias", bias)):
        if array is not None and (x.ndim == 0 or array.shape != x.shape[-1:]):
            raise ValueError(f"{name} {array.shape} must match the last axis of x {x.shape}")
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
        from pallas_kernels.ops.norm import triton_kernel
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
