"""The gradients of a layer that ends in an activation, and of GPT-2's MLP.

Any other layer is linear, so the reference's gradient recomputes nothing for it. These need the activation's input or
its slope, which the kernel writes beside its output.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.common.dispatch import WithGradient, as_varying, varying_axes
from pallas_kernels.ops.linear import kernel, reference

type _Layer = tuple[jax.Array, jax.Array | None]


def _remember(x: jax.Array, weight: jax.Array, bias: jax.Array | None, residual: None, **options: Any) -> Any:
    out, parts = kernel.linear(x, weight, bias, residual, role="keep inputs", **options)
    return out, (x, weight, bias, parts)


def _backward(kept: tuple[Any, ...], cotangent: jax.Array, *, interpret: bool, **options: Any) -> Any:
    *operands, parts = kept
    activate = functools.partial(reference.epilogue, residual=None, **options)
    d_product = jax.vjp(activate, jnp.concatenate(parts, axis=-1).astype(jnp.float32))[1](cotangent)
    return *jax.vjp(reference.affine, *operands)[1](*d_product), None


def _mlp(
    x: jax.Array, up: _Layer, down: _Layer, residual: Any, *, out_dtype: DTypeLike, interpret: bool, keep: bool = False
) -> Any:
    role: kernel.Role | None = "keep slope" if keep else None
    first = kernel.linear(x, *up, None, gelu=True, out_dtype=x.dtype, interpret=interpret, role=role)
    hidden = first[0] if keep else first
    out = kernel.linear(hidden, *down, residual, gelu=False, out_dtype=out_dtype, interpret=interpret)
    return (out, (x, up, down, residual, *first)) if keep else out


def _mlp_backward(kept: tuple[Any, ...], cotangent: jax.Array, *, out_dtype: DTypeLike, interpret: bool) -> Any:
    x, up, (weight, bias), residual, hidden, (slope,) = kept
    d_out = cotangent.astype(x.dtype)
    d_before_gelu, sums = kernel.linear(
        d_out, weight.T, None, slope, gelu=False, out_dtype=x.dtype, interpret=interpret, role="backward"
    )
    d_weight = jnp.einsum("...o,...i->oi", d_out, hidden)
    d_bias = None if bias is None else d_out.reshape(-1, len(bias)).sum(0, jnp.float32).astype(bias.dtype)
    # XLA would otherwise leave the weight's gradient to the end, and keep its operands until then.
    d_before_gelu, d_down = lax.optimization_barrier((d_before_gelu, (d_weight, d_bias)))
    pull_back = jax.vjp(functools.partial(reference.affine, bias=None), x, up[0])[1]
    dx, d_up_weight = pull_back(as_varying(d_before_gelu.astype(jnp.float32), varying_axes(x)))
    d_up = d_up_weight, None if up[1] is None else sums.astype(up[1].dtype)
    return dx, d_up, d_down, None if residual is None else cotangent


ACTIVATED = WithGradient(kernel.linear, _remember, _backward)
MLP = WithGradient(_mlp, functools.partial(_mlp, keep=True), _mlp_backward)
