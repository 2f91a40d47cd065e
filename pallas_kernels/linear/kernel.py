"""The dense layer on Hopper's tensor cores.

Each block is persistent. A producer warpgroup streams slices of x and of the weights by TMA. Two consumers take the
output tiles in turn, so that one's epilogue runs while the other keeps the tensor cores busy.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.backend import sm_count
from pallas_kernels.mosaic import PER_COLUMN, Ref, along_columns, div, rem
from pallas_kernels.packed import Matrix
from pallas_kernels.ring import Ring

_CONSUMERS = 2
_RING_BYTES = 160 * 1024
_PIECE_BYTES = 256  # of each row of a tile, stored at a time
# GELU's 2u is _LINEAR x + _CUBIC x ** 3.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


@dataclasses.dataclass(frozen=True)
class Tuning:
    tile_m: int
    tile_n: int
    tile_k: int = 64

    @property
    def stages(self) -> int:
        return _RING_BYTES // (2 * (self.tile_m + self.tile_n) * self.tile_k)


def tuning_for(rows: int, outputs: int) -> Tuning:
    """The largest tile that still gives most multiprocessors one."""
    for tuning in (Tuning(128, 128), Tuning(64, 128), Tuning(64, 64, 128)):
        if pl.cdiv(rows, tuning.tile_m) * pl.cdiv(outputs, tuning.tile_n) >= 0.7 * sm_count():
            return tuning
    return Tuning(64, 32, 128)


def unsupported(x: jax.Array, weight: Matrix, residual: jax.Array | None, out_dtype: DTypeLike) -> str | None:
    if x.size == 0 or 0 in weight.shape:
        return "an array is empty"
    if residual is not None and residual.dtype != out_dtype:
        return f"the kernel's output has the residual's dtype, {residual.dtype}"
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, x.dtype) or mosaic.unsupported_dtype(mosaic.FLOATS, out_dtype)


def slower(x: jax.Array) -> str | None:
    """Where XLA's matmul measures faster on an H100: with no more than one tile of rows."""
    return f"XLA is faster up to {mosaic.WGMMA_ROWS} rows" if math.prod(x.shape[:-1]) <= mosaic.WGMMA_ROWS else None


def tanh_gelu(x: jax.Array) -> jax.Array:
    """x (1 + tanh(u)) / 2, as x sigmoid(2u): the hardware's own tanh has only 11 bits."""
    return x * _gate(x)


def _gelu_slope(x: jax.Array) -> jax.Array:
    gate = _gate(x)
    return gate + gate * (1 - gate) * x * (_LINEAR + 3 * _CUBIC * (x * x))


def _gate(x: jax.Array) -> jax.Array:
    root = lax.rsqrt(1 + jnp.exp2(x * (-mosaic.LOG2_E * _LINEAR - mosaic.LOG2_E * _CUBIC * (x * x))))
    return root * root  # one instruction and a multiply, where a division takes about ten


def _multiply(ring: Ring, first: jax.Array, steps: int, config: Tuning) -> jax.Array:
    """Sums x w^T over steps [first, first + steps) -> float32 [tile_m, tile_n]. A slot has x above the weights."""

    def accumulate(acc: Ref) -> jax.Array:
        @pl.loop(first, first + steps)
        def _(step: jax.Array) -> None:
            slot = ring.wait(step)
            plgpu.wgmma(acc, slot.at[: config.tile_m], slot.at[config.tile_m :].transpose((1, 0)))
            plgpu.wgmma_wait(1)  # this product stays in flight, and the one before is done with its slot
            pl.when(step > first)(lambda: ring.release(step - 1))

        return acc[...]

    product = pl.run_scoped(accumulate, plgpu.ACC((config.tile_m, config.tile_n), jnp.float32))
    ring.release(first + steps - 1)
    return product


class _Epilogue(NamedTuple):
    """One consumer's way out. A tile leaves in pieces, each through the buffer that its residual arrived in."""

    bias_ref: Ref | None
    residual_ref: Ref | None
    out_ref: Ref
    before_gelu_ref: Ref | None
    smem: Ref  # [tile_m, piece]
    loaded: Ref

    def _window(self, ref: Ref, top: jax.Array, left: jax.Array) -> Ref:
        return ref.at[pl.ds(top, self.smem.shape[0]), pl.ds(left, self.smem.shape[1])]

    def prepare(self, top: jax.Array, left: jax.Array) -> None:
        """Frees the buffer, and starts to load the residual of the piece at (top, left)."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if self.residual_ref is not None:
            plgpu.copy_gmem_to_smem(self._window(self.residual_ref, top, left), self.smem, self.loaded)

    def finish(self, y: jax.Array, top: jax.Array, left: jax.Array, gelu: bool, backward: bool) -> None:
        if self.bias_ref is not None:
            y += along_columns(mosaic.load(self.bias_ref.at[pl.ds(left, y.shape[1])], PER_COLUMN), y.shape)
        if self.before_gelu_ref is not None:
            self._store(self.before_gelu_ref, y, top, left)
        if gelu:
            y = tanh_gelu(y)
        if self.before_gelu_ref is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if self.residual_ref is not None:
            plgpu.barrier_wait(self.loaded)
            arrived = self.smem[...].astype(jnp.float32)
            y = y * _gelu_slope(arrived) if backward else y + arrived
        self._store(self.out_ref, y, top, left)

    def _store(self, ref: Ref, y: jax.Array, top: jax.Array, left: jax.Array) -> None:
        self.smem[...] = y.astype(self.smem.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(self.smem, self._window(ref, top, left))


def linear(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    gelu: bool,
    out_dtype: DTypeLike,
    interpret: bool,
    tuning: Tuning | None = None,
    keep: bool = False,
    backward: bool = False,
) -> Any:
    """x [..., in] and weight [out, in] -> [..., out]. With `keep`, and no residual: (that, the GELU's input).

    With `backward`, `residual` is such an input, and GELU's slope there multiplies the product.
    """
    out_shape = (*x.shape[:-1], weight.shape[0])
    rows = math.prod(x.shape[:-1])
    # A swizzled TMA moves tiles of 8 rows by 64 columns, and can clip a lone tile.
    row_multiple = 8 if rows > 8 else 1
    x = mosaic.pad_to_multiples(x.reshape(rows, -1), row_multiple, 64)
    weight = mosaic.pad_to_multiples(weight, 64, 64)
    outputs = weight.shape[0]
    config = tuning or tuning_for(rows, outputs)
    tile_m, tile_n, tile_k = config.tile_m, config.tile_n, config.tile_k
    piece = min(tile_n, _PIECE_BYTES // jnp.dtype(out_dtype).itemsize)
    tiles_m, tiles_n, steps = pl.cdiv(rows, tile_m), pl.cdiv(outputs, tile_n), pl.cdiv(x.shape[1], tile_k)
    blocks = min(sm_count(), tiles_m * tiles_n)

    def corner(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Where this block's tile begins. Neighbours share a slice of the larger operand, which is then read once."""
        tile = lax.axis_index("block") + turn * blocks
        if rows >= outputs:
            return div(tile, tiles_n) * tile_m, rem(tile, tiles_n) * tile_n
        return rem(tile, tiles_m) * tile_m, div(tile, tiles_m) * tile_n

    def body(
        x_ref: Ref, w_ref: Ref, epilogue_refs: tuple[Ref, Ref], out_ref: Ref, kept_ref: Ref, ring: Ring,
        out_smem: Ref, residual_loaded: Ref,
    ) -> None:  # fmt: skip
        turns = div(tiles_m * tiles_n - lax.axis_index("block") + blocks - 1, blocks)

        def produce(turn: jax.Array) -> None:
            top, left = corner(turn)

            @pl.loop(0, steps)
            def _(k: jax.Array) -> None:
                depth = pl.ds(k * tile_k, tile_k)
                sources = x_ref.at[pl.ds(top, tile_m), depth], w_ref.at[pl.ds(left, tile_n), depth]
                ring.in_lane(rem(turn, _CONSUMERS)).load(turn * steps + k, *sources)

        def consume(turn: jax.Array) -> None:
            me = lax.axis_index("warpgroup")
            epilogue = _Epilogue(*epilogue_refs, out_ref, kept_ref, out_smem.at[me], residual_loaded.at[me])
            top, left = corner(turn)
            epilogue.prepare(top, left)
            tile = _multiply(ring.in_lane(me), turn * steps, steps, config)
            for offset in range(0, tile_n, piece):
                if offset:
                    epilogue.prepare(top, left + offset)
                epilogue.finish(tile[:, offset : offset + piece], top, left + offset, gelu, backward)

        def producer() -> None:
            pl.loop(0, turns)(produce)
            ring.drain(turns * steps)

        def consumer() -> None:
            pl.loop(lax.axis_index("warpgroup"), turns, step=_CONSUMERS)(consume)
            plgpu.wait_smem_to_gmem(0)

        mosaic.specialise(_CONSUMERS, producer, consumer)

    slots = mosaic.swizzled((config.stages, tile_m + tile_n, tile_k), x.dtype)
    if bias is not None:
        bias = mosaic.pad_to_multiples(bias, max(tile_n, 64))
    if residual is not None:
        residual = mosaic.pad_to_multiples(residual.reshape(rows, -1), row_multiple, 64)
    out_type = jax.ShapeDtypeStruct((x.shape[0], outputs), out_dtype)
    results = mosaic.launch(
        body,
        name="linear",
        interpret=interpret,
        params={"approx_math": True},
        out_type=(out_type, out_type if keep else None),
        scratch_types=[
            Ring.scratch(slots, readers=1, copies=2, lanes=_CONSUMERS),
            mosaic.swizzled((_CONSUMERS, tile_m, piece), out_dtype),
            plgpu.Barrier(num_barriers=_CONSUMERS),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=_CONSUMERS + 1,
        thread_name="warpgroup",
    )(x, weight, (bias, residual))
    out, kept = jax.tree.map(lambda padded: padded[:rows, : out_shape[-1]].reshape(out_shape), results)
    return (out, kept) if keep else out
