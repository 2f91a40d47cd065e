"""Picks a back end's forward kernel, and pairs it with its backward kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import DTypeLike

from pallas_kernels.attention import flash
from pallas_kernels.attention.call import Factors, Mask, Operands, Result
from pallas_kernels.backend import Backend, Choice, choose
from pallas_kernels.dispatch import Kernel, WithGradient


def pick(q: jax.Array, scale: float, out_dtype: DTypeLike, backend: Backend) -> tuple[Choice, Kernel]:
    choice = choose("attention", backend, unsupported=flash.unsupported(q, scale, backend))
    return choice, flash.forward


@functools.cache
def paired(forward: Callable[..., Result], backward: Callable[..., Operands]) -> WithGradient:
    """`forward` has the reference's signature. `backward` is (operands, mask, result, cotangent, *, window, scale)."""

    def remember(operands: Operands, mask: Mask, factors: Factors | None, *, with_lse: bool, **options: Any) -> Any:
        result = forward(operands, mask, factors, with_lse=True, **options)
        return result if with_lse else result._replace(lse=None), (operands, mask, result)

    def pull_back(kept: Any, cotangent: Result, *, with_lse: bool, out_dtype: DTypeLike, **options: Any) -> Any:
        return backward(*kept, cotangent, **options), None, None

    return WithGradient(forward, remember, pull_back)
