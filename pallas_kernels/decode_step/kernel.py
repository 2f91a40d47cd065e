"""Launches the persistent decode kernel: one block a multiprocessor, each a producer and a consumer warpgroup."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.backend import sm_count
from pallas_kernels.decode_step import exchange
from pallas_kernels.decode_step.feed import Feed
from pallas_kernels.decode_step.memory import Inputs, Mailboxes, Outputs, Shared
from pallas_kernels.decode_step.multiply import CudaCores, Dequantizer, Multiplier, TensorCores
from pallas_kernels.decode_step.phases import Phases
from pallas_kernels.decode_step.reference import Step
from pallas_kernels.decode_step.schedule import MOST_ROWS, ROW_MULTIPLE, Schedule
from pallas_kernels.decode_step.tiles import TILE, Tiles
from pallas_kernels.decode_step.weights import Stack, Tables
from pallas_kernels.mosaic import Ref
from pallas_kernels.packed import Int8Matrix

_WIDEST = 2048
_INTERPRETED_BLOCKS = 3  # the interpreter's time goes with the blocks
_PROFILED_SPANS, _PROFILE_BYTES = 500, 13 * 1024


@dataclasses.dataclass(frozen=True)
class Tuning:
    blocks: int  # never more than the multiprocessors: blocks wait for each other, so all must be resident
    outputs: int  # of one matrix task
    splits: int  # of one head's keys. Only a lone row can have several.
    in_flight: int  # slots of a block's ring
    keys_per_slot: int  # with their values, they should fill about as much of a slot as a matrix does
    patience: int = 1 << 21  # polls before a wait times out: a second or more
    profile_dir: str = ""  # where Mosaic's in-kernel profiler writes a trace of each call


def tuning_for(batch: int, heads: int, blocks: int, packed: bool) -> Tuning:
    if batch > 1:
        return Tuning(blocks, outputs=TILE, splits=1, in_flight=3, keys_per_slot=TILE)
    if packed:
        return Tuning(blocks, outputs=TILE, splits=2, in_flight=2, keys_per_slot=TILE)
    # The widest model is bound by memory, and a split's keys take room in a ring that its weights need.
    return Tuning(
        blocks, outputs=32, splits=2 if heads <= 20 else 1, in_flight=2, keys_per_slot=16 * max(heads // 4, 1)
    )


def unsupported(tables: Tables, cache_shape: tuple[int, ...], dtype: np.dtype) -> str | None:
    _, batch, heads, capacity, dim = cache_shape
    if batch > MOST_ROWS:
        return f"the persistent kernel takes up to {MOST_ROWS} rows, not {batch}"
    if dim != TILE or heads * dim > _WIDEST:
        return f"the persistent kernel takes up to {_WIDEST // TILE} heads of dim {TILE}, not {heads} of dim {dim}"
    if capacity % 8 or tables.head.shape[0] % TILE:
        return f"the persistent kernel needs the cache padded to 8n slots and the head to {TILE}n rows"
    if isinstance(tables.head, Int8Matrix):
        return mosaic.unsupported_dtype([jnp.float16], dtype)
    if tables.head.dtype != dtype:
        return f"the persistent kernel needs one dtype, not a {tables.head.dtype} head and a {dtype} cache"
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, dtype)


def _streamed(matrix: Any, schedule: Schedule, interpret: bool) -> tuple[Multiplier, jax.Array]:
    """What multiplies by a matrix, and the array that its slots are filled from."""
    if isinstance(matrix, Tiles):
        return Dequantizer(schedule, matrix.bits, interpret), matrix.pieces.reshape(-1, TILE)
    multiplier = CudaCores(schedule, interpret) if schedule.batch == 1 else TensorCores(schedule)
    return multiplier, multiplier.as_streamed(matrix)


def decode_step(
    stack: Stack,
    tables: Tables,
    token: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    *,
    vocab_size: int,
    window: int | None,
    epsilon: float,
    interpret: bool,
    tuning: Tuning | None = None,
) -> Step:
    """token, lengths [B] and keys, values [L, B, H, T, 64] -> the `Step`."""
    layers, batch, heads, capacity, _ = keys.shape
    config = tuning or tuning_for(
        batch, heads, _INTERPRETED_BLOCKS if interpret else sm_count(), stack.head is not None
    )
    schedule = Schedule(
        layers,
        heads,
        batch,
        config.blocks,
        vocab_size,
        window,
        epsilon,
        config.outputs,
        config.splits,
        config.keys_per_slot,
    )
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
        stack.matrices.scales if isinstance(stack.matrices, Tiles) else None,
        tables.head if isinstance(tables.head, Int8Matrix) else None,
    )
    mail_refs = list(map(jax.new_ref, exchange.empty(Mailboxes.types(schedule, keys.dtype), token, interpret)))
    outputs = Outputs(
        jax.empty_ref(jax.ShapeDtypeStruct((schedule.rows, schedule.vocab_tiles * schedule.outputs), jnp.float32)),
        *(jax.empty_ref(jax.ShapeDtypeStruct((batch,), dtype)) for dtype in (jnp.float32, jnp.int32, jnp.float32)),
        *(jax.new_ref(cache.reshape(-1, capacity, TILE)) for cache in (keys, values)),
    )

    def body(inputs: Inputs, mail_refs: list[Ref], outputs: Outputs, phase_ref: Ref, shared: Shared) -> None:
        only = None if phase_ref is None else phase_ref[0]
        boxes = Mailboxes.within(schedule, *mail_refs)
        mail = exchange.Exchange(boxes.alarm, config.patience, interpret)

        def producer() -> None:
            feed = Feed(schedule, inputs, outputs, multiplier, head_multiplier, shared.operands.ring, config.in_flight)
            feed.finish(schedule.run(feed.tasks(), only))

        def consumer() -> None:
            schedule.run(
                Phases(schedule, inputs, boxes, outputs, shared, mail, multiplier, head_multiplier).tasks(), only
            )

        mosaic.specialise(1, producer, consumer)

    params: dict[str, Any] = {"approx_math": True, "lowering_semantics": plgpu.LoweringSemantics.Lane}
    if config.profile_dir:
        params |= {"profile_space": _PROFILED_SPANS, "profile_dir": config.profile_dir, "profile_bounds_check": True}
    launch = mosaic.launch(
        body,
        name="decode_step",
        interpret=interpret,
        params=params,
        scratch_types=[Shared.scratch(schedule, multiplier, keys.dtype, _PROFILE_BYTES if config.profile_dir else 0)],
        grid=(schedule.blocks,),
        grid_names=("block",),
        num_threads=2,
        thread_name="warpgroup",
    )

    def launch_phase(phase: jax.Array, _: None) -> None:
        launch(inputs, mail_refs, outputs, phase.reshape(1))

    if interpret:
        lax.fori_loop(0, schedule.phase_count, launch_phase, None)
    else:
        launch(inputs, mail_refs, outputs, None)
    logits, normaliser, best, logprob, new_keys, new_values = map(jax.freeze, outputs)
    timed_out = Mailboxes.alarm_rang(jax.freeze(mail_refs[0]))
    caches = new_keys.reshape(keys.shape), new_values.reshape(keys.shape)
    return Step(logits[:batch, :vocab_size], normaliser, best, logprob, timed_out, *caches)
