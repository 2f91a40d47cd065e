"""The dense layer on Hopper's tensor cores.

Each block is persistent. A producer warpgroup streams slices of x and of the weights by TMA. Two consumers take the
output tiles in turn, so that one's epilogue runs while the other keeps the tensor cores busy.

With a gate, a tile's left half is the gate's product and its right half the up projection's, for the same outputs.
"""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.activations import MOSAIC_ACTIVATIONS, mosaic_gelu_tanh, mosaic_gelu_tanh_slope
from pallas_kernels.common.backend import sm_count
from pallas_kernels.common.mosaic import PER_COLUMN, WGMMA_ROWS, Ref, along_columns, div, rem
from pallas_kernels.common.quantized import Matrix, QuantizedMatrix
from pallas_kernels.common.ring import Ring

_CONSUMERS = 2
_RING_BYTES = 160 * 1024
_PIECE_BYTES = 256  # of each row of a tile, stored at a time

type Role = Literal["keep inputs", "keep slope", "backward"]  # of a call, in a gradient


@dataclasses.dataclass(frozen=True)
class Tuning:
    tile_m: int
    tile_n: int
    tile_k: int = 64
    cluster: int = 1  # blocks that take tiles one below another, and fetch the weights from L2 once between them

    @property
    def stages(self) -> int:
        return _RING_BYTES // (2 * (self.tile_m + self.tile_n) * self.tile_k)


# Long products hold the card at its power limit, and these tiles move the fewest bytes out of L2.
_FOR_MANY_ROWS = Tuning(128, 192, cluster=2)


def tuning_for(rows: int, outputs: int, gated: bool) -> Tuning:
    """The largest tile that still gives most multiprocessors one."""
    if rows >= 16384 and rows % 256 == 0 and outputs % _FOR_MANY_ROWS.tile_n == 0 and not gated:
        return _FOR_MANY_ROWS
    for tuning in (Tuning(128, 128), Tuning(64, 128), Tuning(64, 64, 128)):
        tiles = pl.cdiv(rows, tuning.tile_m) * pl.cdiv(outputs, tuning.tile_n)
        if tiles >= 0.7 * sm_count() and rows > tuning.tile_m - WGMMA_ROWS:
            return tuning
    return Tuning(64, 64 if gated else 32, 128)


def unsupported(
    x: jax.Array, weight: Matrix, residual: jax.Array | None, out_dtype: DTypeLike, gate: str | None = None
) -> str | None:
    if x.size == 0 or 0 in weight.shape:
        return "an array is empty"
    if residual is not None and residual.dtype != out_dtype:
        return f"the kernel's output has the residual's dtype, {residual.dtype}"
    if gate and isinstance(weight, QuantizedMatrix) and weight.shape[0] % 128:
        return f"with a gate, the kernel takes quantised rows in multiples of 128, not {weight.shape[0]}"
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, x.dtype) or mosaic.unsupported_dtype(mosaic.FLOATS, out_dtype)


def activate(parts: list[jax.Array], gelu: bool, gate: str | None) -> jax.Array:
    """Inside a kernel: [the product], or [the gate's product, the up projection's] -> the activation's output."""
    if gate:
        return MOSAIC_ACTIVATIONS[gate](parts[0]) * parts[1]
    return mosaic_gelu_tanh(parts[0]) if gelu else parts[0]


def _columns_by_warp(width: int) -> Any:
    """Gives each warp whole columns. A sum across warps would race, in scratch memory that the consumers share."""
    tiling = plgpu.Tiling(((8, width), (8, width // 4), (width // 16,)))
    return plgpu.Layout.TILED(tiling, (-4,), (-3, -2), -1)


class _Epilogue(NamedTuple):
    """A consumer's epilogue. A tile leaves in pieces, each through the buffer that its residual arrived in."""

    bias_ref: Ref | None
    residual_ref: Ref | None
    out_ref: Ref
    kept_refs: list[Ref]  # for the activation's inputs or its slope, if a gradient needs them
    sums_ref: Ref | None  # [rows / tile_m, outputs]: for the sums of each tile's columns
    smem: Ref  # [tile_m, piece]
    loaded: Ref

    def _window(self, ref: Ref, top: jax.Array, left: jax.Array) -> Ref:
        return ref.at[pl.ds(top, self.smem.shape[0]), pl.ds(left, self.smem.shape[1])]

    def prepare(self, top: jax.Array, left: jax.Array) -> None:
        """Frees the buffer, and starts to load the residual of the piece at (top, left)."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if self.residual_ref is not None:
            plgpu.copy_gmem_to_smem(self._window(self.residual_ref, top, left), self.smem, self.loaded)

    def finish(
        self, parts: list[jax.Array], top: jax.Array, left: jax.Array, gelu: bool, gate: str | None, role: Role | None
    ) -> None:
        """`parts` is a piece of the product, or with a gate the same piece of both products."""
        if self.bias_ref is not None:
            for index, part in enumerate(parts):
                columns = pl.ds(left + self.out_ref.shape[1] if index else left, part.shape[1])
                parts[index] = part + along_columns(mosaic.load(self.bias_ref.at[columns], PER_COLUMN), part.shape)
        for index, ref in enumerate(self.kept_refs):
            if index:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            self._store(ref, mosaic_gelu_tanh_slope(parts[0]) if role == "keep slope" else parts[index], top, left)
        y = activate(parts, gelu, gate)
        if self.kept_refs:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if self.residual_ref is not None:
            plgpu.barrier_wait(self.loaded)
            arrived = self.smem[...].astype(jnp.float32)
            y = y * arrived if role == "backward" else y + arrived
        self._store(self.out_ref, y, top, left)

    def _store(self, ref: Ref, y: jax.Array, top: jax.Array, left: jax.Array) -> None:
        self.smem[...] = y.astype(self.smem.dtype)
        if self.sums_ref is not None:
            sums = mosaic.load(self.smem, _columns_by_warp(y.shape[1])).sum(0)
            self.sums_ref[div(top, y.shape[0]), pl.ds(left, y.shape[1])] = sums
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(self.smem, self._window(ref, top, left))


def _pad_parts(array: jax.Array, parts: int, *multiples: int) -> jax.Array:
    """Pads a gate's rows and the up projection's each by themselves."""
    padded = mosaic.pad_to_multiples(array.reshape(parts, -1, *array.shape[1:]), 1, *multiples)
    return lax.collapse(padded, 0, 2)


def linear(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    gelu: bool,
    gate: str | None = None,
    out_dtype: DTypeLike,
    interpret: bool,
    tuning: Tuning | None = None,
    role: Role | None = None,
) -> Any:
    """x [..., in] and weight [out, in] -> [..., out]. With a role in a gradient, it returns that and one more thing.

    - "keep inputs", with no residual: a list of the activation's inputs.
    - "keep slope", with no residual: a list of one array, the GELU's slope.
    - "backward", where `residual` is such a slope and multiplies the product: the float32 sums of the result's columns.
    """
    parts, rows = 2 if gate else 1, math.prod(x.shape[:-1])
    out_shape = (*x.shape[:-1], len(weight) // parts)
    # A swizzled TMA moves tiles of 8 rows by 64 columns, and can clip a lone tile.
    row_multiple = 8 if rows > 8 else 1
    x = mosaic.pad_to_multiples(x.reshape(rows, -1), row_multiple, 64)
    weight = _pad_parts(weight, parts, 64, 64)
    outputs = len(weight) // parts
    config = tuning or tuning_for(rows, len(weight), gated=bool(gate))
    tile_m, tile_n, tile_k = config.tile_m, config.tile_n // parts, config.tile_k
    piece = math.gcd(tile_n, _PIECE_BYTES // jnp.dtype(out_dtype).itemsize)
    span, peers = config.cluster * tile_m, "peer" if config.cluster > 1 else None  # a cluster's rows
    tiles_m, tiles_n, steps = pl.cdiv(rows, span), pl.cdiv(outputs, tile_n), pl.cdiv(x.shape[1], tile_k)
    blocks = min(sm_count() // config.cluster, tiles_m * tiles_n)

    def corner(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Where this block's tile begins. Neighbours share a slice of the larger operand, which is then read once."""
        tile = mosaic.axis_index("block") + turn * blocks
        if rows >= outputs:
            down, across = div(tile, tiles_n), rem(tile, tiles_n)
        else:
            down, across = rem(tile, tiles_m), div(tile, tiles_m)
        return down * span + (mosaic.axis_index(peers) * tile_m if peers else 0), across * tile_n

    def body(
        x_ref: Ref, w_ref: Ref, epilogue_refs: tuple[Ref, Ref], out_ref: Ref, kept_refs: list[Ref], sums_ref: Ref,
        ring: Ring, out_smem: Ref, residual_loaded: Ref,
    ) -> None:  # fmt: skip
        turns = div(tiles_m * tiles_n - mosaic.axis_index("block") + blocks - 1, blocks)

        def produce(turn: jax.Array) -> None:
            top, left = corner(turn)
            starts = (left, left + outputs) if gate else (left,)

            @pl.loop(0, steps)
            def _(k: jax.Array) -> None:
                depth = pl.ds(k * tile_k, tile_k)
                weights = (w_ref.at[pl.ds(start, tile_n), depth] for start in starts)
                sources = x_ref.at[pl.ds(top, tile_m), depth], *weights
                ring.in_lane(rem(turn, _CONSUMERS)).load(turn * steps + k, *sources, peers=peers)

        def consume(turn: jax.Array) -> None:
            me = mosaic.axis_index("warpgroup")
            epilogue = _Epilogue(*epilogue_refs, out_ref, kept_refs, sums_ref, out_smem.at[me], residual_loaded.at[me])
            top, left = corner(turn)
            epilogue.prepare(top, left)
            tile = ring.in_lane(me).matmul(turn * steps, steps, pl.ds(0, tile_m), pl.ds(tile_m, config.tile_n))
            for offset in range(0, tile_n, piece):
                if offset:
                    epilogue.prepare(top, left + offset)
                pieces = [tile[:, start : start + piece] for start in range(offset, config.tile_n, tile_n)]
                epilogue.finish(pieces, top, left + offset, gelu, gate, role)

        def producer() -> None:
            pl.loop(0, turns)(produce)
            ring.drain(turns * steps)

        def consumer() -> None:
            pl.loop(mosaic.axis_index("warpgroup"), turns, step=_CONSUMERS)(consume)
            plgpu.wait_smem_to_gmem(0)

        mosaic.specialise(_CONSUMERS, producer, consumer)

    slots = mosaic.swizzled((config.stages, tile_m + config.tile_n, tile_k), x.dtype)
    if bias is not None:
        bias = _pad_parts(bias, parts, max(tile_n, 64))
    if residual is not None:
        residual = mosaic.pad_to_multiples(residual.reshape(rows, -1), row_multiple, 64)
    out_type = jax.ShapeDtypeStruct((x.shape[0], outputs), out_dtype)
    sums_type = jax.ShapeDtypeStruct((tiles_m * config.cluster, tiles_n * tile_n), jnp.float32)
    extra_types = ([], sums_type) if role == "backward" else ([out_type] * (parts if role else 0), None)
    *results, sums = mosaic.launch(
        body,
        name="linear",
        interpret=interpret,
        params={"approx_math": True},
        out_type=(out_type, *extra_types),
        scratch_types=[
            Ring.scratch(slots, readers=1, copies=1 + parts, lanes=_CONSUMERS, peers=peers),
            mosaic.swizzled((_CONSUMERS, tile_m, piece), out_dtype),
            plgpu.Barrier(num_barriers=_CONSUMERS),
        ],
        grid=(blocks,),
        grid_names=("block",),
        cluster=(config.cluster,) if peers else (),
        cluster_names=(peers,) if peers else (),
        num_threads=_CONSUMERS + 1,
        thread_name="warpgroup",
    )(x, weight, (bias, residual))
    out, kept = jax.tree.map(lambda padded: padded[:rows, : out_shape[-1]].reshape(out_shape), results)
    return (out, sums.sum(0)[: out_shape[-1]] if role == "backward" else kept) if role else out
