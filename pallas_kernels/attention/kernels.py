"""Picks a back end's forward kernel, and pairs it with its backward kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.attention import backward, flash
from pallas_kernels.attention.call import Factors, Mask, Operands, Result
from pallas_kernels.backend import Backend, Choice, choose
from pallas_kernels.dispatch import Kernel, WithGradient


def pick(
    operands: Operands, factors: Factors | None, scale: float, out_dtype: DTypeLike, backend: Backend
) -> tuple[Choice, Kernel]:
    choice = choose(
        "attention",
        backend,
        unsupported=flash.unsupported(operands.arrays[0], scale, backend, out_dtype),
        triton_unsupported=_triton_unsupported(operands, factors, scale, out_dtype),
    )
    if choice.backend == "triton":
        from pallas_kernels.attention import triton_backward, triton_forward

        return choice, paired(triton_forward.forward, triton_backward.backward)
    if factors is None and operands.arrays[0].dtype.itemsize == 2:
        return choice, paired(flash.forward, backward.backward)
    # Only "auto" may leave the gradient to the reference.
    return choice, _scaled_forward if backend == "auto" else paired(flash.forward, _no_scaled_backward)


def _no_scaled_backward(*_: Any, **__: Any) -> Operands:
    raise ValueError(
        "attention's backward kernel takes float16 or bfloat16 with no q_scale, k_scale or v_scale;"
        " use backend 'auto' or 'reference' for this gradient"
    )


def _triton_unsupported(operands: Operands, factors: Factors | None, scale: float, out_dtype: DTypeLike) -> str | None:
    q = operands.arrays[0]
    if not all(array.size for array in operands.arrays):
        return "the arrays are empty"
    if q.shape[-1] > 256:
        return f"the kernel takes head dims up to 256, not {q.shape[-1]}"
    if not scale > 0:
        return f"the kernel takes a positive scale, not {scale}"
    if reason := mosaic.unsupported_dtype(mosaic.HALF_FLOATS, q.dtype):
        return reason
    if factors is not None:
        return "the kernel takes no q_scale, k_scale or v_scale"
    return mosaic.unsupported_dtype(mosaic.FLOATS, out_dtype)


@functools.cache
def paired(forward: Callable[..., Result], backward: Callable[..., Operands]) -> WithGradient:
    """`forward` has the reference's signature. `backward` is (operands, mask, result, cotangent, *, window, scale)."""

    forward, backward = _rows_under_vmap(forward), _rows_under_vmap(backward)

    def remember(operands: Operands, mask: Mask, factors: Factors | None, *, with_lse: bool, **options: Any) -> Any:
        result = forward(operands, mask, factors, with_lse=True, **options)
        return result if with_lse else result._replace(lse=None), (operands, mask, result)

    def pull_back(kept: Any, cotangent: Result, *, with_lse: bool, out_dtype: DTypeLike, **options: Any) -> Any:
        return backward(*kept, cotangent, **options), None, None

    return WithGradient(forward, remember, pull_back)


def _rows_under_vmap(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Every array of a call begins with the batch axis, so `jax.vmap` only has to give the kernel more rows."""

    def call(*arrays: Any, **options: Any) -> Any:
        mappable = jax.custom_batching.custom_vmap(lambda *arrays: kernel(*arrays, **options))

        @mappable.def_vmap
        def _(size: int, mapped: list[Any], *arrays: Any) -> Any:
            def as_rows(array: jax.Array, is_mapped: bool) -> jax.Array:
                return jax.lax.collapse(array if is_mapped else jnp.broadcast_to(array, (size, *array.shape)), 0, 2)

            result = mappable(*jax.tree.map(as_rows, list(arrays), mapped))
            result = jax.tree.map(lambda a: a.reshape(size, -1, *a.shape[1:]), result)
            return result, jax.tree.map(lambda _: True, result)

        return mappable(*arrays)

    return call


_scaled_forward = _rows_under_vmap(flash.forward)
