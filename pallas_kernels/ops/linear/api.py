"""`linear` and `mlp`: their arguments, and the choice among their kernels."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.common.activations import ACTIVATIONS
from pallas_kernels.common.backend import Backend, choose, name_of
from pallas_kernels.common.dispatch import Kernel, dispatch
from pallas_kernels.common.mosaic import WGMMA_ROWS
from pallas_kernels.common.quantized import Matrix, QuantizedMatrix
from pallas_kernels.ops.linear import cpu, gradient, kernel, one_row, quantized, reference
from pallas_kernels.ops.linear.reference import Layer


def linear(
    x: jax.Array,
    weight: Matrix,
    bias: jax.Array | None = None,
    *,
    gelu: bool = False,
    gate: str | None = None,
    residual: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """residual + activation(x weight^T + bias), accumulated in float32. Each of the three extras is optional.

    Args:
      x: [..., in].
      weight: [out, in], in x's dtype; or an `Int8Matrix` or an `Int4Matrix`, which is dequantised to it.
      bias: [out].
      gelu: apply GPT-2's tanh approximation of GELU.
      gate: "silu", "gelu_tanh", "gelu" or "relu": a gated activation, as in Llama's MLP. The weight is then
        [2 * out, in] and the bias [2 * out], with the gate's rows first, and the result is activation(gate) * up.
      residual: [..., out].
      out_dtype: by default the residual's dtype, or else x's.

    Returns:
      [..., out].
    """
    if gate is not None and (gelu or gate not in ACTIVATIONS):
        raise ValueError(f"gate must be one of {', '.join(ACTIVATIONS)}, and cannot go with gelu=True, got {gate!r}")
    out_dtype = _check(x, weight, bias, residual, out_dtype, gate)
    rows, is_quantized = math.prod(x.shape[:-1]), isinstance(weight, QuantizedMatrix)
    unsupported = kernel.unsupported(x, weight, residual, out_dtype, gate)
    # With few rows, a kernel wins only by saving XLA's separate launch for the epilogue.
    bare = bias is None and residual is None and not gelu and out_dtype == jnp.float32
    choice = choose(
        "linear",
        backend,
        unsupported=unsupported,
        slower=None if is_quantized or gate or (rows == 1 and not bare) else _slower(rows),
        triton_unsupported=unsupported or _triton_unsupported(rows, is_quantized),
    )
    chosen: Kernel = gradient.ACTIVATED if (gelu or gate) and residual is None else kernel.linear
    if choice.backend == "triton":
        from pallas_kernels.ops.linear import triton_kernel

        chosen = triton_kernel.linear
    elif is_quantized:
        chosen = quantized.linear
    elif rows == 1:
        chosen = one_row.linear
    plain = cpu.linear if choice.is_reference and _on_cpu_path(x, backend) else reference.linear
    return dispatch(choice, chosen, plain, x, weight, bias, residual, gelu=gelu, gate=gate, out_dtype=out_dtype)


def mlp(
    x: jax.Array, up: Layer, down: Layer, *, residual: jax.Array | None = None, backend: Backend = "auto"
) -> jax.Array:
    """`linear` with GELU by `up`, then `linear` by `down`, each a (weight, bias).

    It gives what the two calls give, but the gradient goes back through the GELU in a matmul's epilogue.
    """
    rows, weights = math.prod(x.shape[:-1]), (up[0], down[0])
    # Each of these cases has a path of its own in `linear`.
    if rows == 1 or _on_cpu_path(x, backend) or any(isinstance(weight, QuantizedMatrix) for weight in weights):
        return linear(linear(x, *up, gelu=True, backend=backend), *down, residual=residual, backend=backend)
    _check(x, *up, None, None)
    out_dtype = _check(jax.ShapeDtypeStruct((*x.shape[:-1], up[0].shape[0]), x.dtype), *down, residual, None)
    unsupported = kernel.unsupported(x, up[0], None, x.dtype) or kernel.unsupported(x, down[0], residual, out_dtype)
    choice = choose(
        "linear", backend, unsupported=unsupported, slower=_slower(rows), triton_unsupported=_triton_unsupported(rows)
    )
    return dispatch(choice, gradient.MLP, reference.mlp, x, up, down, residual, out_dtype=out_dtype)


def _on_cpu_path(x: jax.Array, backend: Backend) -> bool:
    return name_of(backend) == "auto" and cpu.is_faster(x)


def _slower(rows: int) -> str | None:
    """On an H100, XLA's matmul measures faster with no more than one tile of rows."""
    return f"XLA is faster up to {WGMMA_ROWS} rows" if rows <= WGMMA_ROWS else None


def _triton_unsupported(rows: int, is_quantized: bool = False) -> str | None:
    if is_quantized:
        return "the kernel takes a matrix of floats, not a quantised one"
    return None if rows == 1 else f"the kernel takes one row of x, not {rows}"


def _check(
    x: jax.Array | jax.ShapeDtypeStruct,
    weight: Matrix,
    bias: jax.Array | None,
    residual: jax.Array | None,
    out_dtype: DTypeLike | None,
    gate: str | None = None,
) -> np.dtype:
    """Returns the output's dtype."""
    dtype = x.dtype if isinstance(weight, QuantizedMatrix) else weight.dtype
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:] or x.dtype != dtype:
        raise ValueError(
            f"x must be [..., in] and weight [out, in], of one dtype, got {x.dtype}{list(x.shape)} and"
            f" {dtype}{list(weight.shape)}"
        )
    if gate and weight.shape[0] % 2:
        raise ValueError(f"with a gate, weight must be [2 * out, in], the gate's rows first, got {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape {weight.shape[:1]}, got {bias.shape}")
    out_shape = (*x.shape[:-1], weight.shape[0] // (2 if gate else 1))
    if residual is not None and residual.shape != out_shape:
        raise ValueError(f"residual must have the output's shape {out_shape}, got {residual.shape}")
    if out_dtype is None:
        out_dtype = x.dtype if residual is None else residual.dtype
    return jnp.dtype(out_dtype)
