"""Runs the kernel or the reference that `backend.choose` picked, and gives the kernel a gradient."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax import lax

from pallas_kernels.common.backend import Choice


class WithGradient(NamedTuple):
    """A kernel with a backward pass of its own. All three functions also get the options."""

    forward: Callable[..., Any]  # (*arrays) -> result
    remember: Callable[..., Any]  # (*arrays) -> (result, whatever `backward` needs)
    backward: Callable[..., Any]  # (that, the result's cotangent) -> a gradient for each array, or None


type Kernel = Callable[..., Any] | WithGradient
type _Options = tuple[tuple[str, Hashable], ...]


def dispatch(choice: Choice, kernel: Kernel, reference: Callable[..., Any], *arrays: Any, **options: Hashable) -> Any:
    """Calls `reference(*arrays, **options)`, or `kernel` with the same arguments. A Pallas one also gets `interpret=`.

    `arrays` are traced and may be None; `options` are static. A plain function's VJP is the reference's.
    """
    if choice.is_reference:
        return _call_reference(reference, tuple(options.items()), arrays)
    return _call_kernel(kernel, reference, choice.backend, tuple(options.items()), arrays)


# Under jit, a model's many calls of one op at one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _call_reference(reference: Callable[..., Any], options: _Options, arrays: tuple[Any, ...]) -> Any:
    return reference(*arrays, **dict(options))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _call_kernel(
    kernel: Kernel, reference: Callable[..., Any], backend: str, options: _Options, arrays: tuple[Any, ...]
) -> Any:
    # Inside `shard_map`, whatever comes out of a kernel differs between devices if anything that went in does.
    axes = varying_axes(arrays)
    mode = {} if backend == "triton" else {"interpret": backend == "interpret"}

    def bound(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: as_varying(function(*arguments, **mode, **dict(options)), axes)

    def reference_backward(arrays: tuple[Any, ...], cotangent: Any) -> Any:
        return jax.vjp(functools.partial(reference, **dict(options)), *arrays)[1](cotangent)

    if isinstance(kernel, WithGradient):
        op = jax.custom_vjp(bound(kernel.forward))
        op.defvjp(bound(kernel.remember), bound(kernel.backward))
    else:
        op = jax.custom_vjp(forward := bound(kernel))
        op.defvjp(lambda *arrays: (forward(*arrays), arrays), reference_backward)
    return op(*as_varying(arrays, axes))


def in_place[T](arrays: T) -> T:
    """Marks arrays that a kernel updates in place, both as they go in and as they come out.

    In a loop, XLA would let the kernel read a slice of a scan's `xs`, or write one of its `ys`, where that lies. The
    two are then no longer one buffer, and all that the kernel does not write is lost.
    """
    return lax.optimization_barrier(arrays)


def over_sharded_rows(
    function: Callable[..., Any], rows: tuple[jax.Array, ...], *tables: Any, summed: bool = False
) -> Any:
    """`function(*rows, *tables)`, which treats each row alone. On an explicit mesh, each device takes its own rows.

    JAX can infer no sharding for a gather or for a loop over rows. The tables are replicated. Each result has a row for
    each row or, if `summed`, is a sum over them.
    """
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves((rows, tables))]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return function(*rows, *tables)
    axis = shardings[0].spec[0]
    specs = (jax.P(axis),) * len(rows) + (jax.P(),) * len(tables)

    def on_each(*arrays: Any) -> Any:
        return lax.psum(function(*arrays), axis or ()) if summed else function(*arrays)

    @jax.jit
    def run(*arrays: Any) -> Any:
        placed = [jax.reshard(a, jax.NamedSharding(mesh, spec)) for a, spec in zip(arrays, specs, strict=True)]
        return jax.shard_map(on_each, mesh=mesh, in_specs=specs, out_specs=jax.P() if summed else jax.P(axis))(*placed)

    return run(*rows, *tables)


def varying_axes(arrays: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which any of `arrays` differs between devices."""
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in jax.tree.leaves(arrays)))


def as_varying(arrays: Any, axes: frozenset[Any]) -> Any:
    return jax.tree.map(lambda a: lax.pcast(a, tuple(axes - varying_axes(a)), to="varying") if axes else a, arrays)
