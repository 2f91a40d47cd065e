"""The gradients of a layer that ends in an activation, and of GPT-2's MLP.

Any other layer is linear, so the reference's gradient recomputes nothing for it. These need the activation's input,
which the kernel writes beside its output.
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
    out, parts = kernel.linear(x, weight, bias, residual, keep=True, **options)
    return out, (x, weight, bias, parts)


def _backward(kept: tuple[Any, ...], cotangent: jax.Array, *, interpret: bool, **options: Any) -> Any:
    *operands, parts = kept
    activate = functools.partial(reference.epilogue, residual=None, **options)
    d_product = jax.vjp(activate, jnp.concatenate(parts, axis=-1).astype(jnp.float32))[1](cotangent)
    return *jax.vjp(reference.affine, *operands)[1](*d_product), None


def _mlp(
    x: jax.Array, up: _Layer, down: _Layer, residual: Any, *, out_dtype: DTypeLike, interpret: bool, keep: bool = False
) -> Any:
    first = kernel.linear(x, *up, None, gelu=True, out_dtype=x.dtype, interpret=interpret, keep=keep)
    hidden = first[0] if keep else first
    out = kernel.linear(hidden, *down, residual, gelu=False, out_dtype=out_dtype, interpret=interpret)
    return (out, (x, up, down, residual, *first)) if keep else out


def _mlp_backward(kept: tuple[Any, ...], cotangent: jax.Array, *, out_dtype: DTypeLike, interpret: bool) -> Any:
    x, up, (weight, bias), residual, hidden, (before_gelu,) = kept
    d_out = cotangent.astype(x.dtype)
    d_before_gelu = kernel.linear(
        d_out, weight.T, None, before_gelu, gelu=False, out_dtype=x.dtype, interpret=interpret, backward=True
    )
    d_weight = jnp.einsum("...o,...i->oi", d_out, hidden)
    d_bias = None if bias is None else d_out.reshape(-1, len(bias)).sum(0, jnp.float32).astype(bias.dtype)
    # XLA would otherwise leave the weight's gradient to the end, and keep its operands until then.
    d_before_gelu, d_down = lax.optimization_barrier((d_before_gelu, (d_weight, d_bias)))
    dx, *d_up = jax.vjp(reference.affine, x, *up)[1](as_varying(d_before_gelu.astype(jnp.float32), varying_axes(x)))
    return dx, tuple(d_up), d_down, None if residual is None else cotangent


ACTIVATED = WithGradient(kernel.linear, _remember, _backward)
MLP = WithGradient(_mlp, functools.partial(_mlp, keep=True), _mlp_backward)
