"""Runs a Triton kernel as a JAX primitive. Like the kernels, this is imported only once Triton has been chosen.

jax-triton compiles the kernel. Its own `triton_call` is not used, for two reasons. That makes a custom call which XLA
cannot put in a CUDA graph, so a decoding step would wait on the host at each kernel. And it leaves the PTX version to
Triton, whose choice can be too new for the ptxas that JAX was installed with.
"""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import triton.language as tl
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from pallas_kernels.common import backend

_PTX_VERSION = 88  # CUDA 12.9's, the oldest that the cuda12 extra installs
_ALIGNMENT = 16  # of every XLA buffer, in bytes


class _Launch(NamedTuple):
    kernel: Any
    programs: int
    inputs: tuple[str, ...]
    outputs: tuple[tuple[str, jax.ShapeDtypeStruct], ...]
    in_place: tuple[tuple[str, str], ...]
    scalars: tuple[tuple[str, int | float], ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int
    capability: int


def capability() -> int:
    """The card that kernels are built for. With no GPU, that is the oldest that they run on."""
    return backend.compute_capability() or 80


def launch(
    kernel: Any,
    programs: int,
    *,
    inputs: Mapping[str, jax.Array | None],
    outputs: Mapping[str, Any],
    scalars: Mapping[str, int | float],
    in_place: Mapping[str, str] | None = None,
    warps: int,
    stages: int,
    **constants: Any,
) -> list[Any]:
    """Runs `programs` programs of `kernel`, and returns its outputs.

    `jax.vmap` joins its problems along the first axis of every array, and runs as many times the programs. So a kernel
    finds its place on that axis from its program id, and is never told how long the axis is.

    Args:
      inputs, outputs: arrays and their shapes and dtypes, by the name of the kernel's pointer. Any may be None.
      scalars: int32 or float32 arguments. Another value does not compile the kernel again.
      in_place: for each input that is overwritten, the output that it becomes.
      constants: named tuples of values that are compiled in, by the name of the kernel's argument.
    """
    arrays = {name: array for name, array in inputs.items() if array is not None}
    shapes = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in outputs.items() if a is not None}
    named = tuple(arrays), tuple(shapes.items()), tuple((in_place or {}).items()), tuple(scalars.items())
    call = _Launch(kernel, programs, *named, tuple(constants.items()), warps, stages, capability())
    results = dict(zip(shapes, _launch_p.bind(*arrays.values(), call=call), strict=True))
    return [results.get(name) for name in outputs]


class _Compiler(CUDABackend):
    def __init__(self, device: int, capability: int) -> None:
        super().__init__(GPUTarget("cuda", capability, 32))

    def parse_options(self, options: dict[str, Any]) -> Any:
        return super().parse_options(options | {"ptx_version": _PTX_VERSION})


def _lower(context: mlir.LoweringRuleContext, *arrays: Any, call: _Launch) -> Any:
    from jax_triton import triton_lib  # which refuses to be imported without JAX's CUDA plugin

    runtime, outputs = triton_lib.triton_kernel_call_lib, list(dict(call.outputs))
    pointers = dict(zip([*call.inputs, *outputs], [*context.avals_in, *context.avals_out], strict=True))
    # The runtime hands the buffers out in XLA's order, so the kernel must name its inputs and then its outputs.
    if [name for name in call.kernel.arg_names if name in pointers] != list(pointers):
        raise TypeError(f"{call.kernel.__name__} must take its pointers in the order {list(pointers)}")

    types, scalars, parameters = [], [], []
    for index, name in enumerate(call.kernel.arg_names):
        value = dict(call.scalars).get(name)
        if name in pointers:
            types.append(triton_lib.get_triton_type(pointers[name]))
            parameters.append(runtime.create_array_parameter(0, _ALIGNMENT))
            continue
        types.append(triton_lib.get_triton_type(np.float32() if isinstance(value, float) else 0))
        scalars.append((index, types[-1], 0))  # not the value: jax-triton would compile a 1 into the kernel
        if value is not None:
            parameters.append(runtime.create_scalar_parameter(value, types[-1]))

    constants = {name: None for name in call.kernel.arg_names if name not in pointers | dict(call.scalars)}
    constants |= {name: values._make(map(tl.constexpr, values)) for name, values in call.constants}
    compiled, _ = triton_lib.get_or_create_triton_kernel(
        *(_Compiler, "cuda", call.kernel, types, scalars),
        num_warps=call.warps,
        num_stages=call.stages,
        num_ctas=1,
        compute_capability=call.capability,
        enable_fp_fusion=True,
        metaparams=constants,
        dump=False,
    )
    described = runtime.TritonKernelCall(compiled, call.programs, 1, 1, parameters).to_proto(call.kernel.__name__, b"")
    aliases = {call.inputs.index(old): outputs.index(new) for old, new in call.in_place}
    rule = jax.ffi.ffi_lowering("triton_kernel_call_ffi", operand_output_aliases=aliases)
    return rule(context, *arrays, opaque=zlib.compress(described))


def _batch(arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call: _Launch) -> tuple[list[Any], list[int]]:
    count = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    stacked = (batching.bdim_at_front(array, axis, count) for array, axis in zip(arrays, axes, strict=True))
    outputs = tuple((name, a.update(shape=(count * a.shape[0], *a.shape[1:]))) for name, a in call.outputs)
    joined = call._replace(programs=count * call.programs, outputs=outputs)
    results = _launch_p.bind(*(jax.lax.collapse(array, 0, 2) for array in stacked), call=joined)
    split = [result.reshape(count, *a.shape) for result, (_, a) in zip(results, call.outputs, strict=True)]
    return split, [0] * len(split)


_launch_p = Primitive("triton_launch")
_launch_p.multiple_results = True
_launch_p.def_impl(lambda *arrays, call: jax.jit(functools.partial(_launch_p.bind, call=call))(*arrays))
_launch_p.def_abstract_eval(lambda *_, call: [jax.core.ShapedArray(a.shape, a.dtype) for _, a in call.outputs])
mlir.register_lowering(_launch_p, _lower, platform="cuda")
batching.primitive_batchers[_launch_p] = _batch
