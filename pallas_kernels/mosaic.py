"""The Mosaic GPU vocabulary that the kernels share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

# A reference to global or shared memory, a barrier or an accumulator. Pallas exports no common type for them.
type Ref = Any

WARPGROUP = 128  # CUDA threads in one Pallas thread
WGMMA_ROWS = 64  # rows of one tensor-core product
SWIZZLE_BYTES = 128
LOG2_E = 1.4426950408889634

TILE = plgpu.Layout.WGMMA  # a [64m, 8n] tile in registers, as the tensor cores hold it
PER_ROW = TILE.reduce(1)  # one value for each row of such a tile
PER_COLUMN = TILE.reduce(0)  # one value for each column


def launch(
    body: Callable[..., None], *, name: str, interpret: bool, params: dict[str, Any] | None = None, **kwargs: Any
) -> Callable[..., Any]:
    """`plgpu.kernel`, named for profiles, and run in the race-detecting interpreter if asked."""
    return plgpu.kernel(
        body,
        kernel_name=name,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        compiler_params=plgpu.CompilerParams(**(params or {})),
        **kwargs,
    )


def swizzled(shape: Sequence[int], dtype: DTypeLike) -> Any:
    """Shared memory laid out as wgmma reads it, and free of bank conflicts for `TILE` loads and stores."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(shape[-1] * itemsize * 8)
    transforms = (plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle))
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def along_rows(per_row: jax.Array, shape: Sequence[int]) -> jax.Array:
    """[rows] -> [rows, columns]."""
    return lax.broadcast_in_dim(per_row, shape, (0,))


def along_columns(per_column: jax.Array, shape: Sequence[int]) -> jax.Array:
    """[columns] -> [rows, columns]."""
    return lax.broadcast_in_dim(per_column, shape, (1,))


def filled(shape: Sequence[int], value: float, layout: Any, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A constant with a register layout, which a loop's carry needs from its first iteration."""
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def unsupported_dtype(allowed: Sequence[DTypeLike], *dtypes: DTypeLike) -> str | None:
    """The `unsupported=` reason for `backend.choose`, if any of `dtypes` is not allowed."""
    names = [jnp.dtype(dtype).name for dtype in allowed]
    for dtype in map(jnp.dtype, dtypes):
        if dtype.name not in names:
            return f"the kernel takes {' or '.join(names)}, not {dtype.name}"
    return None


HALF_FLOATS = (jnp.float16, jnp.bfloat16)
FLOATS = (*HALF_FLOATS, jnp.float32)
