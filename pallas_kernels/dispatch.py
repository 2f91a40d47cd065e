"""Runs the kernel or the reference that `backend.choose` picked, and gives the kernel a gradient."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from pallas_kernels.backend import Choice


def dispatch(
    choice: Choice, kernel: Callable[..., Any], reference: Callable[..., Any], *arrays: Any, **options: Hashable
) -> Any:
    """Calls `reference(*arrays, **options)`, or `kernel` with the same arguments and `interpret=`.

    `arrays` are traced and may be None; `options` are static. The kernel's VJP is the reference's.
    """
    if choice.is_reference:
        return _call_reference(reference, tuple(options.items()), arrays)
    return _call_kernel(kernel, reference, choice.interpret, tuple(options.items()), arrays)


type _Options = tuple[tuple[str, Hashable], ...]


# Under jit, a model's many calls of one op at one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _call_reference(reference: Callable[..., Any], options: _Options, arrays: tuple[Any, ...]) -> Any:
    return reference(*arrays, **dict(options))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _call_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    interpret: bool,
    options: _Options,
    arrays: tuple[Any, ...],
) -> Any:
    def forward(*arrays: Any) -> Any:
        return kernel(*arrays, interpret=interpret, **dict(options))

    def backward(arrays: tuple[Any, ...], cotangent: Any) -> Any:
        return jax.vjp(functools.partial(reference, **dict(options)), *arrays)[1](cotangent)

    op = jax.custom_vjp(forward)
    op.defvjp(lambda *arrays: (forward(*arrays), arrays), backward)
    return op(*arrays)
