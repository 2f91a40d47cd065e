"""The Mosaic GPU vocabulary that the kernels share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

# A reference to global or shared memory, a barrier or an accumulator. Pallas exports no common type for them.
type Ref = Any

WARPGROUP = 128  # CUDA threads in one Pallas thread
WGMMA_ROWS = 64  # rows of one tensor-core product
SHARED_BYTES = 227 * 1024  # the most shared memory that a block may have, barriers included
LOG2_E = 1.4426950408889634
# Below every real score, yet finite, so that a softmax that has seen nothing yet computes no inf - inf.
NO_SCORE = -1e30

TILE = plgpu.Layout.WGMMA  # a [64m, 8n] tile in registers, as the tensor cores hold it
PER_ROW = TILE.reduce(1)  # one value for each row of such a tile
PER_COLUMN = TILE.reduce(0)  # one value for each column


def launch(
    body: Callable[..., None], *, name: str, interpret: bool, params: dict[str, Any] | None = None, **kwargs: Any
) -> Callable[..., Any]:
    """`plgpu.kernel`, named for profiles, and run in the race-detecting interpreter if asked."""
    names = kwargs.keys() & {"grid_names", "cluster_names", "thread_name"}
    return plgpu.kernel(
        body,
        kernel_name=name,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        compiler_params=plgpu.CompilerParams(**(params or {})),
        **kwargs | {key: jax.tree.map(axis, kwargs[key]) for key in names},
    )


def axis(name: str) -> str:
    """An axis of a kernel's grid. Inside `shard_map`, Pallas would take a mesh axis of the same name in its place."""
    return f"kernel's {name}"


def axis_index(name: str) -> jax.Array:
    """This block's or warpgroup's place along an axis that `launch` named."""
    return lax.axis_index(axis(name))


def swizzled(shape: Sequence[int], dtype: DTypeLike) -> Any:
    """Shared memory laid out as wgmma reads it, and free of bank conflicts for `TILE` loads and stores."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(shape[-1] * itemsize * 8)
    transforms = plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def along_rows(per_row: jax.Array, shape: Sequence[int], layout: Any = None) -> jax.Array:
    """[rows] -> [rows, columns]. A kernel that is lowered without layout inference must name the result's."""
    result = lax.broadcast_in_dim(per_row, shape, (0,))
    return result if layout is None else plgpu.layout_cast(result, layout)


def along_columns(per_column: jax.Array, shape: Sequence[int], layout: Any = None) -> jax.Array:
    """[columns] -> [rows, columns]."""
    result = lax.broadcast_in_dim(per_column, shape, (1,))
    return result if layout is None else plgpu.layout_cast(result, layout)


def filled(shape: Sequence[int], value: float, layout: Any, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A constant with a register layout, which a loop's carry needs from its first iteration."""
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def unsupported_dtype(allowed: Sequence[DTypeLike], *dtypes: DTypeLike) -> str | None:
    """The `unsupported=` reason for `backend.choose`, if any of `dtypes` is not allowed."""
    names = [jnp.dtype(dtype).name for dtype in allowed]
    for dtype in dtypes:
        if (name := jnp.dtype(dtype).name) not in names:
            return f"the kernel takes {' or '.join(names)}, not {name}"
    return None


HALF_FLOATS = (jnp.float16, jnp.bfloat16)
FLOATS = (*HALF_FLOATS, jnp.float32)


def row_layout(rows: int, warps: int, lanes: int, vector: int) -> Any:
    """A register layout for 2-D arrays in which each row is shared by `warps` x `lanes` threads.

    A warpgroup holds `rows` rows at a time, and a thread `vector` adjacent columns, so that a row's loads coalesce.
    Warps and lanes that are left over repeat the work of the others.
    """
    rows_per_warp = min(rows, 32 // lanes)
    tiles = (rows, warps * lanes * vector), (rows_per_warp, lanes * vector), (vector,)

    def repeated(spare: int, *dims: int) -> tuple[Any, ...]:
        return (plgpu.Replicated(spare), *dims) if spare > 1 else dims

    warp_dims = repeated(4 // (warps * (rows // rows_per_warp)), -5, -4)
    lane_dims = repeated(32 // (lanes * rows_per_warp), -3, -2)
    return tiled_layout(tiles, warps=warp_dims, lanes=lane_dims)


def tiled_layout(tiles: tuple[tuple[int, ...], ...], *, warps: tuple[Any, ...], lanes: tuple[Any, ...]) -> Any:
    """`plgpu.Layout.TILED` with a thread's vector along the last axis. Unlike that, it allows axes of size 1."""
    layout = mgpu.TiledLayout(plgpu.Tiling(tiles), warps, lanes, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def pad_to_multiples(x: jax.Array, *multiples: int) -> jax.Array:
    """Pads the end of each axis of `x` with zeros, up to a multiple. Aligned arrays cost nothing."""
    padding = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, padding) if any(after for _, after in padding) else x


def div(a: Any, b: Any) -> jax.Array:
    """a // b for scalars that are not negative, without the sign fix-ups of `//`."""
    return lax.div(jnp.int32(a), jnp.int32(b))


def rem(a: Any, b: Any) -> jax.Array:
    """a % b for scalars that are not negative."""
    return lax.rem(jnp.int32(a), jnp.int32(b))


def load(ref: Ref, layout: Any) -> jax.Array:
    """Reads global or unswizzled shared memory into float32 registers."""
    # `optimized` would insist on a proof that there are no bank conflicts, which only swizzled tiles have.
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)


def store(ref: Ref, value: jax.Array) -> None:
    """Writes to unswizzled shared memory. JAX 0.12 wants to be told that bank conflicts are acceptable."""
    if jax.__version_info__ < (0, 12):
        ref[...] = value
    else:
        plgpu.store(ref, value, optimized=False)


# (producer, consumer) registers a thread, by the number of consumers. A block's threads share 65,536.
_REGISTERS = {2: (40, 232), 3: (32, 160), 4: (32, 112)}


def specialise(consumers: int, producer: Callable[[], None], consumer: Callable[[], None]) -> None:
    """Runs `consumer` on the first warpgroups and `producer` on the last, which gives them most of its registers."""

    def role(body: Callable[[], None], index: int, action: Any) -> None:
        if consumers in _REGISTERS:
            plgpu.set_max_registers(_REGISTERS[consumers][index], action=action)
        body()

    is_consumer = axis_index("warpgroup") < consumers
    lax.cond(is_consumer, lambda: role(consumer, 1, "increase"), lambda: role(producer, 0, "decrease"))
