"""Launches the persistent decode kernel: one block a multiprocessor, each a few consumers and their producers."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import sm_count
from pallas_kernels.common.dispatch import in_place
from pallas_kernels.common.mosaic import Ref, div
from pallas_kernels.common.quantized import RUN, Int4Matrix, Int8Matrix, Matrix
from pallas_kernels.ops.decode_attention import codes
from pallas_kernels.ops.decode_attention.kernel import flattened, sequential_under_vmap
from pallas_kernels.ops.decode_attention.quantized import Cache, QuantizedCache
from pallas_kernels.ops.decode_step import attend, consumer, exchange, head, layers
from pallas_kernels.ops.decode_step.exchange import Mailboxes
from pallas_kernels.ops.decode_step.multiply import Multiplier
from pallas_kernels.ops.decode_step.producer import Producer
from pallas_kernels.ops.decode_step.reference import Rotation, Step
from pallas_kernels.ops.decode_step.ring import Log, Ring
from pallas_kernels.ops.decode_step.schedule import Inputs, Outputs, Schedule
from pallas_kernels.ops.decode_step.tuning import SLOT_BYTES, WIDEST, Tiling, most_rows, tuning_for
from pallas_kernels.ops.decode_step.weights import MATRICES, MOST_OUTPUTS, Block, Matrices, Stack, bits_of

_WIDEST_MLP = 32768  # A lone row's task receives its cut of that into registers.
_INTERPRETED_BLOCKS = 2  # the interpreter's time goes with the blocks
_PROFILED_SPANS, _PROFILE_BYTES = 500, 8 * 1024  # for each warpgroup
_BUFFER_ALIGNMENT, _SPARE_BYTES = 1024, 4096  # the second for the barriers, and Mosaic's own scratch


def unsupported(block: Block, matrices: Matrices, batch: int, dtype: np.dtype) -> str | None:
    every = [matrix for layer in matrices.layers for matrix in layer.values()]
    if block.dim not in (64, 128):
        return f"the persistent kernel takes heads of dim 64 or 128, not {block.dim}"
    if max(block.width, block.heads * block.dim) > WIDEST or block.hidden > _WIDEST_MLP:
        return f"the persistent kernel takes a model up to {WIDEST:,} wide, with an MLP of up to {_WIDEST_MLP:,} units"
    if batch > (most := most_rows(block)):
        return f"the persistent kernel takes up to {most} rows of this model, not {batch}"
    if block.width % MOST_OUTPUTS or matrices.head.shape[0] % MOST_OUTPUTS:
        return f"the persistent kernel needs the width, and the head's rows, to be multiples of {MOST_OUTPUTS}"
    if block.hidden % (multiple := 128 // bits_of(every[0])):  # A copy moves multiples of 16 bytes.
        return f"the persistent kernel needs an MLP of a multiple of {multiple} units, not {block.hidden}"
    if any(isinstance(matrix, Int8Matrix) and matrix.outliers is not None for matrix in every):
        return "the persistent kernel keeps columns as floats only in the embedding and the head"
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, dtype, matrices.head_dtype(dtype))


def unsupported_cache(keys: Cache, paged: bool) -> str | None:
    multiple = 8 if not paged else codes.RUN if isinstance(keys, QuantizedCache) else 32
    if keys.shape[3] % multiple:
        return f"the persistent kernel needs this cache's {'pages' if paged else 'rows'} to have {multiple}n slots"
    return None


@sequential_under_vmap
def decode_step(
    matrices: Matrices, stack: Stack, token: jax.Array, keys: Cache, values: Cache, lengths: jax.Array,
    page_table: jax.Array | None, rotation: Rotation | None,
    *, block: Block, dtype: np.dtype, interpret: bool, **options: Any,
) -> Step:  # fmt: skip
    """token, lengths [B] and keys, values [L, B or pages, K, slots, D] -> the `Step`."""
    schedule = _schedule(block, matrices, len(token), keys, page_table, interpret=interpret, **options)
    caches = [array for cache in in_place((keys, values)) for array in flattened(cache)]
    int8_head, head_dtype = matrices.head if isinstance(matrices.head, Int8Matrix) else None, matrices.head_dtype(dtype)
    inputs = Inputs(
        _streamed(schedule, matrices, caches),
        stack,
        *(matrices.tokens, matrices.positions, int8_head, token, lengths, page_table),
        None if rotation is None else _for_swapped_halves(*rotation),
    )
    outliers = 0 if int8_head is None or int8_head.outliers is None else len(int8_head.outliers)
    boxes = jax.tree.map(jax.new_ref, exchange.empty(schedule, dtype, head_dtype, outliers, token))
    per_row = (jax.empty_ref(jax.ShapeDtypeStruct(token.shape, kind)) for kind in (jnp.float32, jnp.int32, jnp.float32))
    outputs = Outputs(
        list(map(jax.new_ref, caches)),
        jax.empty_ref(jax.ShapeDtypeStruct((schedule.rows, matrices.head.shape[0]), jnp.float32)),
        *per_row,
    )
    params: dict[str, Any] = {"approx_math": True, "lowering_semantics": plgpu.LoweringSemantics.Lane}
    if folder := schedule.tuning.profile_dir:
        params |= {"profile_space": _PROFILED_SPANS, "profile_dir": folder, "profile_bounds_check": True}
    launch = mosaic.launch(
        functools.partial(_interpreted_block if interpret else _block, schedule),
        name="decode_step",
        interpret=interpret,
        params=params,
        scratch_types=[_Scratch.of(schedule, caches, dtype, head_dtype, outliers)],
        grid=(schedule.blocks,),
        grid_names=("block",),
        num_threads=schedule.tuning.workers_per_block + (not interpret),
        thread_name="warpgroup",
    )

    def launch_phase(phase: jax.Array) -> None:
        launch(inputs, boxes, outputs, phase.reshape(1))

    if interpret:
        pl.loop(0, schedule.phase_count)(launch_phase)
    else:
        launch(inputs, boxes, outputs)
    logits, normaliser, best, logprob = map(jax.freeze, outputs[1:])
    timed_out, frozen = exchange.was_written(jax.freeze(boxes.abort_flag)[0, 0, 0, 0]), map(jax.freeze, outputs.caches)
    keys, values = in_place(jax.tree.map(lambda old: next(frozen).reshape(old.shape), (keys, values)))
    return Step(logits[: len(token), : schedule.vocab_size], normaliser, best, logprob, timed_out, keys, values)


def _schedule(
    block: Block, matrices: Matrices, batch: int, keys: Cache, page_table: jax.Array | None, **options: Any
) -> Schedule:
    (_, pages, _, page_size, dim), first = keys.shape, matrices.layers[0]["qkv"]
    tuning = tuning_for(block, batch)
    tilings = {
        name: Tiling.of(name, shape, parts, bits_of(first), getattr(first, "group_size", RUN), tuning)
        for name, shape in block.shapes.items()
        for parts in [2 if name == "up" and block.gated else 1]
    }
    tilings["head"] = Tiling.of("head", matrices.head.shape, 1, bits_of(matrices.head), RUN, tuning)
    bits, most = (keys.bits, codes.RUN) if isinstance(keys, QuantizedCache) else (16, 4096 // dim)
    blocks = _INTERPRETED_BLOCKS if options["interpret"] else sm_count()
    return Schedule(
        *(block, tuning, tilings, blocks, len(matrices.layers), batch),
        pages=pages,
        page_size=page_size,
        capacity=page_size * (1 if page_table is None else page_table.shape[1]),
        cache_bits=bits,
        keys_per_slot=most if page_table is None else math.gcd(most, page_size),
        **options,
    )


def _streamed(schedule: Schedule, matrices: Matrices, caches: list[jax.Array]) -> dict[str, list[jax.Array]]:
    """`Inputs.matrices`. The interpreter gets floats, in one array for all the layers, and the cache as it was."""

    def codes_of(matrix: Matrix) -> jax.Array:
        if isinstance(matrix, Int4Matrix):
            return matrix.dequantize(jnp.float16) if schedule.interpret else matrix.pairs
        return matrix.codes if isinstance(matrix, Int8Matrix) else matrix

    arrays = {name: [codes_of(layer[name]) for layer in matrices.layers] for name in MATRICES}
    arrays["head"] = [codes_of(matrices.head)]
    if not schedule.interpret:
        return arrays
    padding = {name: ((0, 0), (0, tiling.outputs), (0, tiling.chunk)) for name, tiling in schedule.tilings.items()}
    arrays = {name: [jnp.pad(jnp.stack(each), padding[name], mode="edge")] for name, each in arrays.items()}
    in_slots = (mosaic.pad_to_multiples(a, *(1, schedule.keys_per_slot, 1)[: a.ndim]) for a in caches)
    return arrays | {"cache": list(in_slots)}


def _for_swapped_halves(cos: jax.Array, sin: jax.Array) -> jax.Array:
    """`Inputs.rotation`. Halves (a, b) turn into (a cos - b sin, b cos + a sin)."""
    return jnp.concatenate([cos, cos, -sin, sin], axis=1).reshape(len(cos), 2, -1)


class _Scratch(NamedTuple):
    """A block's shared memory. Each buffer has an axis for the workers first."""

    ring: Ring | Log
    sums: Ref
    consumer: consumer.Scratch
    attention: attend.Scratch

    @classmethod
    def of(cls, schedule: Schedule, caches: list[Any], dtype: Any, head_dtype: Any, outliers: int) -> "_Scratch":
        """The rings get all that the rest leaves."""
        workers, tilings, is_lone = schedule.tuning.workers_per_block, schedule.tilings, schedule.batch == 1
        x = plgpu.SMEM((max(tilings[name].cut_columns for name in MATRICES),), dtype) if is_lone else None
        head_x = plgpu.SMEM((tilings["head"].cut_columns,), head_dtype) if is_lone or outliers else None
        buffers = (
            plgpu.SMEM(Multiplier.scratch_shape(schedule), jnp.float32),
            consumer.Scratch(x, head_x, plgpu.SMEM((4, 16), jnp.float32)),
            attend.Scratch.of(schedule),
        )
        buffers = jax.tree.map(lambda smem: plgpu.SMEM((workers, *smem.shape), smem.dtype), buffers)
        if schedule.interpret:
            return cls(Log.scratch(workers), *buffers)
        sizes = (math.prod(smem.shape) * jnp.dtype(smem.dtype).itemsize for smem in jax.tree.leaves(buffers))
        taken = _SPARE_BYTES + sum(pl.cdiv(size, _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT for size in sizes)
        room = mosaic.SHARED_BYTES - taken - ((workers + 1) * _PROFILE_BYTES if schedule.tuning.profile_dir else 0)
        slot = max(SLOT_BYTES, *(t.slot_bytes for t in tilings.values()))
        slot = pl.cdiv(slot, 128) * 128
        return cls(Ring.scratch(workers, room // workers // slot, slot, caches[0].dtype), *buffers)

    def of_worker(self, index: jax.Array) -> "_Scratch":
        return jax.tree.map(lambda ref: ref.at[index], self)


def _block(schedule: Schedule, inputs: Inputs, boxes: Mailboxes, outputs: Outputs, scratch: _Scratch) -> None:
    """Each consumer is a warpgroup. The last warpgroup's warps are shared out among them as their producers."""
    workers = schedule.tuning.workers_per_block
    warps = 4 // workers
    assert isinstance(scratch.ring, Ring)
    scratch.ring.initialise(warps)

    def produce() -> None:
        index = div(exchange.warp_index(), warps)
        producer = Producer(schedule, inputs, outputs.caches, scratch.of_worker(index).ring, warps)
        pl.when(schedule.is_needed(inputs))(lambda: producer.run(_worker(schedule, index), None))

    mosaic.specialise(workers, produce, lambda: _consume(schedule, inputs, boxes, outputs, scratch, None))


def _interpreted_block(
    schedule: Schedule, inputs: Inputs, boxes: Mailboxes, outputs: Outputs, phase_ref: Ref, scratch: _Scratch
) -> None:
    """One phase, in which each warpgroup is first its own producer."""
    index, only = mosaic.axis_index("warpgroup"), phase_ref[0]
    Producer(schedule, inputs, outputs.caches, scratch.of_worker(index).ring, 0).run(_worker(schedule, index), only)
    _consume(schedule, inputs, boxes, outputs, scratch, only)


def _consume(
    schedule: Schedule, inputs: Inputs, boxes: Mailboxes, outputs: Outputs, scratch: _Scratch, only: jax.Array | None
) -> None:
    index = mosaic.axis_index("warpgroup")
    ring, sums, own, for_attention = scratch.of_worker(index)
    mail = exchange.Exchange(boxes.abort_flag.at[0, 0, 0], schedule.tuning.spin_limit, schedule.interpret)
    me = consumer.Consumer(schedule, inputs, boxes, mail, outputs, Multiplier(schedule, inputs, ring, sums), own)
    attention = attend.Attention(schedule, inputs, boxes, mail, outputs.caches, ring, for_attention)
    tasks, worker = {**layers.tasks(me), "attend": attention.attend, **head.tasks(me)}, _worker(schedule, index)
    lax.cond(schedule.is_needed(inputs), lambda: schedule.run(worker, tasks, only), lambda: head.give_nan(me, worker))


def _worker(schedule: Schedule, index: jax.Array) -> jax.Array:
    """Neighbouring tasks go to different multiprocessors."""
    return index * schedule.blocks + mosaic.axis_index("block")
