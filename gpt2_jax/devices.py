"""Data parallelism: every device of a mesh has the whole model, and takes some of a batch's rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from pallas_kernels.common.backend import default_device

AXIS = "rows"
REPLICATED, BATCH_SHARDED = jax.P(), jax.P(AXIS)
# Options for an outermost jit. Timing the candidates for each matmul would be most of the compilation, and the next run
# might choose others, which round differently. With many rows, cuBLAS's own choices are as fast.
NO_AUTOTUNING: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


def platform() -> str:
    """The key into the tables of tuning constants."""
    return "cpu" if default_device().platform == "cpu" else "accelerator"


def memory_bytes() -> int:
    """All that the default device has."""
    stats = default_device().memory_stats()
    return stats["bytes_limit"] if stats else psutil.virtual_memory().total


def as_1d_mesh(mesh: Mesh) -> Mesh:
    """The same devices along one axis, whatever the names and types of the caller's axes."""
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh((4,), ('data',)), got {mesh!r}")
    if jax.sharding.get_abstract_mesh().axis_names not in ((), (AXIS,)):
        raise ValueError("mesh= lays its devices out along an axis of its own: make the call outside jax.set_mesh")
    return Mesh(mesh.devices.reshape(-1), (AXIS,))


def of(mesh: Mesh | None) -> list[Any]:
    return [default_device()] if mesh is None else list(as_1d_mesh(mesh).devices)


def count(mesh: Mesh | None) -> int:
    return len(of(mesh))


def check_divides(mesh: Mesh | None, rows: int) -> None:
    if rows % (devices := count(mesh)):
        raise ValueError(
            f"a batch of {rows} rows cannot be shared equally by {devices} devices: use a multiple of {devices}, such"
            f" as {rows + -rows % devices}"
        )


def sharding(mesh: Mesh, spec: Any) -> NamedSharding:
    return NamedSharding(as_1d_mesh(mesh), spec)


def put(tree: Any, mesh: Mesh | None, spec: Any) -> Any:
    """Arrays that each process has whole, placed on the mesh. No process sends anything to another."""
    if mesh is None:
        return tree
    target = sharding(mesh, spec)

    def place(array: Any) -> Any:
        is_traced = isinstance(array, jax.core.Tracer)
        if is_traced or (isinstance(array, jax.Array) and array.sharding.device_set == target.device_set):
            return jax.device_put(array, target)
        return jax.make_array_from_callback(
            array.shape, target, lambda index: array if spec == REPLICATED else array[index]
        )

    return jax.tree.map(place, tree)


def shard_map(function: Callable[..., Any], mesh: Mesh | None, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`shard_map`: XLA cannot partition a kernel, so each device runs the one-device program on its own rows."""
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=as_1d_mesh(mesh), in_specs=in_specs, out_specs=out_specs, check_vma=False)


def row_numbers(rows: int, mesh: Mesh | None) -> jax.Array:
    """Inside `shard_map`: where this device's `rows` rows are in the whole batch."""
    return jnp.arange(rows) + (0 if mesh is None else rows * jax.lax.axis_index(AXIS))


def to_host(tree: Any) -> Any:
    """NumPy arrays, whole on every process. If any is spread over several, all of them must call this."""

    def whole(array: Any) -> Any:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return np.asarray(jax.device_put(array, array.sharding.update(spec=REPLICATED)))  # type: ignore[attr-defined]
        return array

    return jax.device_get(jax.tree.map(whole, tree))


def wait_for_every_process(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)
