"""Launches the persistent decode kernel: one block a multiprocessor, each a producer and a consumer warpgroup."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import sm_count
from pallas_kernels.common.dispatch import in_place
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.common.quantized import Int8Matrix
from pallas_kernels.common.ring import Ring
from pallas_kernels.ops.decode_attention.cores import ReductionScratch
from pallas_kernels.ops.decode_attention.kernel import sequential_under_vmap
from pallas_kernels.ops.decode_step import exchange
from pallas_kernels.ops.decode_step.consumer import Consumer
from pallas_kernels.ops.decode_step.exchange import Mailboxes
from pallas_kernels.ops.decode_step.multiply import CudaCores, Dequantizer, Multiplier, Operands, TensorCores
from pallas_kernels.ops.decode_step.reference import Rotation, Step
from pallas_kernels.ops.decode_step.schedule import ROW_MULTIPLE, Inputs, Outputs, Schedule, Tuning, tuning_for
from pallas_kernels.ops.decode_step.weights import TILE, Block, Stack, Tables, Tiles

_WIDEST = 2048
_WIDEST_MLP, _MOST_CUTS = 8192, 8  # A task holds a row of each cut's share of the stream in registers.
_INTERPRETED_BLOCKS = 3  # the interpreter's time goes with the blocks
_PROFILED_SPANS, _PROFILE_BYTES = 500, 13 * 1024
_SMALL_BUFFERS_BYTES = 9 * 1024
_MOST_BARRIERS = 32  # in one of Mosaic's arrays


def unsupported(
    block: Block, tables: Tables, batch: int, dim: int, slots: int, dtype: np.dtype, *, paged: bool = False
) -> str | None:
    """`slots` are those of a row of the cache, or of a page."""
    if batch > (most := 64 if block.width <= _WIDEST // 2 else 32):  # Each block holds them all in shared memory.
        return f"the persistent kernel takes up to {most} rows of this width, not {batch}"
    if dim != TILE or block.width > _WIDEST:
        heads = block.width // dim
        return f"the persistent kernel takes up to {_WIDEST // TILE} heads of dim {TILE}, not {heads} of dim {dim}"
    if block.hidden > _WIDEST_MLP or block.cuts > _MOST_CUTS:
        return f"the persistent kernel takes an MLP of up to {min(_WIDEST_MLP, _MOST_CUTS * block.width)} units"
    if slots % (multiple := 16 if paged else 8) or tables.head.shape[0] % TILE:
        return f"the persistent kernel needs the cache padded to {multiple}n slots and the head to {TILE}n rows"
    if isinstance(tables.head, Int8Matrix) and block.hidden % block.width:
        return f"the persistent kernel needs a quantised MLP to be a multiple of {block.width} wide"
    if isinstance(tables.head, Int8Matrix):
        return mosaic.unsupported_dtype([jnp.float16], dtype)
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, dtype, tables.head.dtype)


@sequential_under_vmap
def decode_step(
    stack: Stack, tables: Tables, token: jax.Array, keys: jax.Array, values: jax.Array, lengths: jax.Array,
    page_table: jax.Array | None = None, rotation: Rotation | None = None,
    *, vocab_size: int, window: int | None, epsilon: float, interpret: bool, tuning: Tuning | None = None,
) -> Step:  # fmt: skip
    """token, lengths [B] and keys, values [L, B or pages, K, slots, 64] -> the `Step`."""
    (layers, pages, _, page_size, _), batch, block = keys.shape, len(token), stack.block
    blocks, paged = _INTERPRETED_BLOCKS if interpret else sm_count(), page_table is not None
    tuning = tuning or tuning_for(
        batch, block.width // TILE, blocks, stack.head is not None, page_size if paged else None
    )
    capacity = page_size * (1 if page_table is None else page_table.shape[1])
    sizes: dict[str, Any] = dict(layers=layers, batch=batch, pages=pages, page_size=page_size, capacity=capacity)
    schedule = Schedule(**vars(tuning), **sizes, block=block, vocab_size=vocab_size, window=window, epsilon=epsilon)
    multiplier, matrices = _streamed(stack.matrices, schedule, interpret)
    head_multiplier, head = _streamed(stack.head or tables.head, schedule, interpret)
    inputs = Inputs(
        matrices,
        stack.biases.reshape(-1),
        mosaic.pad_to_multiples(stack.norms, 1, 1, ROW_MULTIPLE),
        stack.attention_scales,
        *tables._replace(head=head),
        token,
        lengths,
        page_table,
        None if rotation is None else _for_swapped_halves(*rotation),
        stack.matrices.scales if isinstance(stack.matrices, Tiles) else None,
        tables.head if isinstance(tables.head, Int8Matrix) else None,
    )
    mail_refs = list(map(jax.new_ref, exchange.empty(Mailboxes.types(schedule, keys.dtype), token, interpret)))
    outputs = Outputs(
        jax.empty_ref(jax.ShapeDtypeStruct((schedule.rows, schedule.vocab_tiles * schedule.outputs), jnp.float32)),
        *(jax.empty_ref(jax.ShapeDtypeStruct((batch,), dtype)) for dtype in (jnp.float32, jnp.int32, jnp.float32)),
        *(jax.new_ref(cache.reshape(-1, page_size, TILE)) for cache in in_place((keys, values))),
    )

    def body(inputs: Inputs, mail_refs: list[Ref], outputs: Outputs, phase_ref: Ref, *shared: Any) -> None:
        (buffers, reduction, twice), only = shared, None if phase_ref is None else phase_ref[0]
        boxes = Mailboxes.within(schedule, *mail_refs)
        mail = exchange.Exchange(boxes.abort_flag, schedule.spin_limit, interpret)
        operands, head_operands = (_view(buffers, index) if is_mixed else buffers for index in range(2))
        producer = Producer(schedule, inputs, outputs, operands.ring, head_operands.ring, multiplier, head_multiplier)
        consumer = Consumer(
            schedule,
            inputs,
            boxes,
            outputs,
            operands,
            head_operands,
            reduction,
            twice,
            mail,
            multiplier,
            head_multiplier,
        )
        mosaic.specialise(1, lambda: producer.run(only), lambda: consumer.run(only))

    scratch = _operands_scratch(schedule, multiplier, keys.dtype)
    if is_mixed := head.dtype != keys.dtype:
        scratch = _overlaid(scratch, _operands_scratch(schedule, head_multiplier, head.dtype), interpret)
    params: dict[str, Any] = {"approx_math": True, "lowering_semantics": plgpu.LoweringSemantics.Lane}
    if tuning.profile_dir:
        params |= {"profile_space": _PROFILED_SPANS, "profile_dir": tuning.profile_dir, "profile_bounds_check": True}
    launch = mosaic.launch(
        body,
        name="decode_step",
        interpret=interpret,
        params=params,
        scratch_types=[
            scratch,
            ReductionScratch.scratch(TILE),
            None if rotation is None else plgpu.SMEM((2 * TILE,), jnp.float32),
        ],
        grid=(schedule.blocks,),
        grid_names=("block",),
        num_threads=2,
        thread_name="warpgroup",
    )

    def launch_phase(phase: jax.Array) -> None:
        launch(inputs, mail_refs, outputs, phase.reshape(1))

    if interpret:
        pl.loop(0, schedule.phase_count)(launch_phase)
    else:
        launch(inputs, mail_refs, outputs, None)
    logits, normaliser, best, logprob, *caches = map(jax.freeze, outputs)
    timed_out, caches = Mailboxes.aborted(jax.freeze(mail_refs[0])), [cache.reshape(keys.shape) for cache in caches]
    return Step(logits[:batch, :vocab_size], normaliser, best, logprob, timed_out, *in_place(caches))


def _for_swapped_halves(cos: jax.Array, sin: jax.Array) -> jax.Array:
    """`Inputs.rotation`. Halves (a, b) turn into (a cos - b sin, b cos + a sin)."""
    return jnp.concatenate([cos, cos, -sin, sin], axis=1).reshape(-1, 2, TILE)


def _streamed(matrix: Any, schedule: Schedule, interpret: bool) -> tuple[Multiplier, jax.Array]:
    """What multiplies by a matrix, and the array that its slots are filled from."""
    if isinstance(matrix, Tiles):
        return Dequantizer(schedule, matrix.bits, interpret), matrix.pieces.reshape(-1, TILE)
    if schedule.batch == 1:  # A slot has the cache's shape, so a row of the matrix is cut into pieces as long as a key.
        return CudaCores(schedule, interpret), matrix.reshape(-1, TILE)
    return TensorCores(schedule), matrix.reshape(-1, schedule.width)


def _operands_scratch(schedule: Schedule, multiplier: Multiplier, dtype: np.dtype) -> Operands:
    """The ring gets all the shared memory that the rest leaves."""
    (slot, x), y = multiplier.scratch(dtype), plgpu.SMEM((schedule.rows, schedule.outputs), jnp.float32)
    slot_bytes, *others = (math.prod(smem.shape) * jnp.dtype(smem.dtype).itemsize for smem in (slot, x, y))
    room = mosaic.SHARED_BYTES - _SMALL_BUFFERS_BYTES - sum(others) - (_PROFILE_BYTES if schedule.profile_dir else 0)
    slots = plgpu.SMEM((min(room // slot_bytes, _MOST_BARRIERS), *slot.shape), dtype, transforms=slot.transforms)
    return Operands(Ring.scratch(slots, readers=1, copies=2), x, y)


def _overlaid(layers: Operands, head: Operands, interpret: bool) -> Operands:
    """A bfloat16 model's head is float16, so the ring's slots and the input each get a view in both dtypes."""

    def views(*both: Any) -> Any:
        return both if interpret else plgpu.RefUnion(*both)  # the interpreter has no aliases

    ring = layers.ring._replace(smem=views(layers.ring.smem, head.ring.smem))
    return Operands(ring, views(layers.x_smem, head.x_smem), layers.y_smem)


def _view(overlaid: Operands, index: int) -> Operands:
    return Operands(overlaid.ring._replace(smem=overlaid.ring.smem[index]), overlaid.x_smem[index], overlaid.y_smem)


@dataclasses.dataclass(frozen=True)
class Producer:
    """Streams into the ring whatever this block's tasks will multiply or attend to.

    Weights and cached keys do not depend on this step's activations. So it waits for no other block, and runs as far
    ahead of the consumer as the ring allows, across phases and layers.
    """

    schedule: Schedule
    inputs: Inputs
    outputs: Outputs
    ring: Ring
    head_ring: Ring  # the same, in the head's dtype
    multiplier: Multiplier
    head_multiplier: Multiplier

    def run(self, only: jax.Array | None) -> None:
        matrices = {name: functools.partial(self.matrix, name) for name in ("qkv", "out", "up", "down")}
        head = dataclasses.replace(self, ring=self.head_ring).head
        slots = self.schedule.run({**matrices, "attend": self.cache, "head": head}, only)
        # Every waiter must observe the barriers' last phases.
        pl.loop(jnp.maximum(slots - self.schedule.in_flight, 0), slots)(self._wait)
        self.ring.drain(slots)

    def matrix(self, name: str, layer: Any, tile: jax.Array, slots: jax.Array) -> jax.Array:
        if name == "up" and self.schedule.block.gated:
            slots = self.matrix("gate", layer, tile, slots)
        return self._rows(self.multiplier, self.inputs.matrices, self.schedule.matrix_row(layer, name, tile), slots)

    def cache(self, layer: Any, task: jax.Array, slots: jax.Array) -> jax.Array:
        keys, size = self.schedule.keys(self.inputs, task), self.schedule.keys_per_slot

        @pl.loop(0, keys.slots)
        def _(index: jax.Array) -> None:
            head, start = self.schedule.place(self.inputs, layer, keys.row, keys.kv_head, keys.start + index * size)
            part = head, pl.ds(pl.multiple_of(start, 8), size)
            self._load(slots + index, self.outputs.keys.at[part], self.outputs.values.at[part])

        return slots + keys.slots

    def head(self, layer: Any, first: jax.Array, slots: jax.Array) -> jax.Array:
        def one_tile(index: jax.Array, slots: jax.Array) -> jax.Array:
            top = (first + index * self.schedule.blocks) * self.schedule.outputs
            return self._rows(self.head_multiplier, self.inputs.head, top, slots)

        return lax.fori_loop(0, self.schedule.tasks_from(first, self.schedule.vocab_tiles), one_tile, slots)

    def _wait(self, slot: jax.Array) -> None:
        self.ring.wait(slot)

    def _load(self, slot: jax.Array, *tiles: Ref) -> None:
        """A few slots in flight fill the memory bus. More only lengthen the queues that the exchanges wait in."""
        pl.when(slot >= self.schedule.in_flight)(lambda: self._wait(slot - self.schedule.in_flight))
        self.ring.load(slot, *tiles)

    def _rows(self, multiplier: Multiplier, matrix: Ref, top: jax.Array, slots: jax.Array) -> jax.Array:
        """Streams one task's rows of a matrix, from `top` on."""

        @pl.loop(0, multiplier.slots)
        def _(index: jax.Array) -> None:
            self._load(slots + index, *(multiplier.source(matrix, top, 2 * index + half) for half in range(2)))

        return slots + multiplier.slots
