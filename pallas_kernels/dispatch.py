"""Runs the kernel or the reference that `backend.choose` picked, and gives the kernel a gradient."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax import lax

from pallas_kernels.backend import Choice


class WithGradient(NamedTuple):
    """A kernel with a backward pass of its own. All three functions also get the options."""

    forward: Callable[..., Any]  # (*arrays) -> result
    remember: Callable[..., Any]  # (*arrays) -> (result, whatever `backward` needs)
    backward: Callable[..., Any]  # (that, the result's cotangent) -> a gradient for each array, or None


type Kernel = Callable[..., Any] | WithGradient
type _Options = tuple[tuple[str, Hashable], ...]


def dispatch(choice: Choice, kernel: Kernel, reference: Kernel, *arrays: Any, **options: Hashable) -> Any:
    """Calls `reference(*arrays, **options)`, or `kernel` with the same arguments. A Pallas one also gets `interpret=`.

    `arrays` are traced and may be None; `options` are static. A plain function's VJP is the reference's.
    """
    if choice.is_reference and not isinstance(reference, WithGradient):
        return _call_reference(reference, tuple(options.items()), arrays)
    chosen = reference if choice.is_reference else kernel
    return _call_kernel(chosen, reference, choice.backend, tuple(options.items()), arrays)


# Under jit, a model's many calls of one op at one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _call_reference(reference: Callable[..., Any], options: _Options, arrays: tuple[Any, ...]) -> Any:
    return reference(*arrays, **dict(options))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _call_kernel(
    kernel: Kernel, reference: Callable[..., Any], backend: str, options: _Options, arrays: tuple[Any, ...]
) -> Any:
    # Inside `shard_map`, whatever comes out of a kernel differs between devices if anything that went in does.
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(arrays)))
    mode = {} if backend in ("triton", "reference") else {"interpret": backend == "interpret"}

    def bound(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: _varying(function(*arguments, **mode, **dict(options)), axes)

    def reference_backward(arrays: tuple[Any, ...], cotangent: Any) -> Any:
        return jax.vjp(functools.partial(reference, **dict(options)), *arrays)[1](cotangent)

    if isinstance(kernel, WithGradient):
        op = jax.custom_vjp(bound(kernel.forward))
        op.defvjp(bound(kernel.remember), bound(kernel.backward))
    else:
        op = jax.custom_vjp(forward := bound(kernel))
        op.defvjp(lambda *arrays: (forward(*arrays), arrays), reference_backward)
    return op(*_varying(arrays, axes))


def _varying_axes(array: jax.Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def _varying(arrays: Any, axes: frozenset[Any]) -> Any:
    return jax.tree.map(lambda a: lax.pcast(a, tuple(axes - _varying_axes(a)), to="varying") if axes else a, arrays)
