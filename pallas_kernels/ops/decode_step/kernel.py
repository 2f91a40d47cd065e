"""Launches the persistent decode kernel, with one block a multiprocessor."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import sm_count
from pallas_kernels.common.dispatch import in_place
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.common.quantized import RUN, Int4Matrix, Int8Matrix, Matrix
from pallas_kernels.ops.decode_attention import codes
from pallas_kernels.ops.decode_attention.kernel import flattened, sequential_under_vmap
from pallas_kernels.ops.decode_attention.quantized import Cache, QuantizedCache
from pallas_kernels.ops.decode_step import head, workers
from pallas_kernels.ops.decode_step.mailboxes import Mailboxes
from pallas_kernels.ops.decode_step.reference import Rows, Step
from pallas_kernels.ops.decode_step.schedule import ABORT_FLAG, LIMITS, TEMPERATURE, Inputs, Outputs, Schedule
from pallas_kernels.ops.decode_step.tuning import WIDEST, Tiling, most_rows, tuning_for
from pallas_kernels.ops.decode_step.weights import MATRICES, MOST_OUTPUTS, Block, Matrices, Stack, bits_of

_WIDEST_MLP = 32768  # A lone row's task receives its cut of that into registers.
_INTERPRETED_BLOCKS = 2  # the interpreter's time goes with the blocks
_PROFILED_SPANS = 500  # for each warpgroup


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
    matrices: Matrices, stack: Stack, rows: Rows, keys: Cache, values: Cache,
    *, block: Block, dtype: np.dtype, interpret: bool, **options: Any,
) -> Step:  # fmt: skip
    """The kernel for `reference.decode_step`."""
    schedule = _schedule(block, matrices, rows, keys, interpret=interpret, **options)
    caches = [array for cache in in_place((keys, values)) for array in flattened(cache)]
    inputs, boxes = _inputs(schedule, matrices, stack, rows), Mailboxes.allocate(schedule, dtype)
    outputs = _outputs(schedule, caches, inputs.control, matrices.head_dtype(dtype))
    params: dict[str, Any] = {"approx_math": True, "lowering_semantics": plgpu.LoweringSemantics.Lane}
    if folder := schedule.tuning.profile_dir:
        params |= {"profile_space": _PROFILED_SPANS, "profile_dir": folder, "profile_bounds_check": True}
    launch = mosaic.launch(
        functools.partial(workers.run_interpreted if interpret else workers.run, schedule),
        name="decode_step",
        interpret=interpret,
        params=params,
        scratch_types=[workers.Scratch.of(schedule, caches, dtype)],
        grid=(schedule.blocks,),
        grid_names=("block",),
        num_threads=schedule.tuning.workers_per_block + (not interpret),
        thread_name="warpgroup",
    )

    def launch_phase(index: jax.Array) -> None:
        """It reads copies of what it also changes, or the race detector would object."""
        slots = 1, schedule.keys_per_slot, 1
        cache = [mosaic.pad_to_multiples(ref[...], *slots[: ref.ndim]) for ref in outputs.caches]
        before = inputs._replace(matrices=inputs.matrices | {"cache": cache}, control=outputs.control[...])
        launch(before, boxes, outputs, phases[index])

    if interpret:
        phases = jnp.asarray(schedule.launches())
        pl.loop(0, (phases[:, 2] < rows.limits.max()).sum())(launch_phase)
    else:
        launch(inputs._replace(control=None), boxes, outputs)
    control, _, _, logits, normaliser, tokens, logprobs = map(jax.freeze, outputs[1:])
    frozen, logits = map(jax.freeze, outputs.caches), logits[: schedule.batch, : schedule.vocab_size]
    keys, values = in_place(jax.tree.map(lambda old: next(frozen).reshape(old.shape), (keys, values)))
    step = Step(logits, normaliser, tokens.T, logprobs.T, control[ABORT_FLAG, 0] != 0, keys, values)
    return step.within(control[LIMITS, : schedule.batch])


def _inputs(schedule: Schedule, matrices: Matrices, stack: Stack, rows: Rows) -> Inputs:
    control = [jnp.stack([rows.lengths, rows.limits]), jnp.zeros((TEMPERATURE - ABORT_FLAG, schedule.batch), jnp.int32)]
    if rows.temperature is not None and rows.seeds is not None:
        control += [rows.temperature[None], jnp.stack(rows.seeds, axis=1).reshape(-1, schedule.batch)]
    return Inputs(
        *(_streamed(schedule, matrices), stack, matrices.tokens, matrices.positions),
        int8_head=matrices.head if isinstance(matrices.head, Int8Matrix) else None,
        token=rows.token,
        page_table=rows.page_table,
        rotation=rows.rotation and _for_swapped_halves(*rows.rotation),
        control=mosaic.pad_to_multiples(jnp.concatenate([a.view(jnp.int32) for a in (*control, rows.eos.T)]), 1, 32),
    )


def _outputs(schedule: Schedule, caches: list[jax.Array], control: jax.Array, head_dtype: np.dtype) -> Outputs:
    def array(*shape: int, dtype: Any = jnp.float32) -> Ref:
        return jax.empty_ref(jax.ShapeDtypeStruct(shape, dtype))

    return Outputs(
        caches=list(map(jax.new_ref, caches)),
        control=jax.new_ref(in_place(control)),
        last_normed=array(schedule.rows, schedule.tilings["up"].padded_columns, dtype=head_dtype),
        partial=array(len(head.PartialChoice._fields), schedule.rows, pl.cdiv(schedule.workers, 32) * 32),
        logits=array(schedule.rows, schedule.tilings["head"].rows),
        normaliser=array(schedule.batch),
        token=array(schedule.steps, schedule.batch, dtype=jnp.int32),
        logprob=array(schedule.steps, schedule.batch),
    )


def _schedule(block: Block, matrices: Matrices, rows: Rows, keys: Cache, **options: Any) -> Schedule:
    (_, pages, _, page_size, dim), first, batch = keys.shape, matrices.layers[0]["qkv"], len(rows.token)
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
        cache_bits=bits,
        draws=rows.temperature is not None,
        eos_ids=rows.eos.shape[1],
        keys_per_slot=most if rows.page_table is None else math.gcd(most, page_size),
        **options,
    )


def _streamed(schedule: Schedule, matrices: Matrices) -> dict[str, list[jax.Array]]:
    """`Inputs.matrices`. The interpreter gets floats, in one array for all the layers."""

    def codes_of(matrix: Matrix) -> jax.Array:
        if isinstance(matrix, Int4Matrix):
            return matrix.dequantize(jnp.float16) if schedule.interpret else matrix.pairs
        return matrix.codes if isinstance(matrix, Int8Matrix) else matrix

    arrays = {name: [codes_of(layer[name]) for layer in matrices.layers] for name in MATRICES}
    arrays["head"] = [codes_of(matrices.head)]
    if not schedule.interpret:
        return arrays
    padding = {name: ((0, 0), (0, tiling.outputs), (0, tiling.chunk)) for name, tiling in schedule.tilings.items()}
    return {name: [jnp.pad(jnp.stack(each), padding[name], mode="edge")] for name, each in arrays.items()}


def _for_swapped_halves(cos: jax.Array, sin: jax.Array) -> jax.Array:
    """`Inputs.rotation`. Halves (a, b) turn into (a cos - b sin, b cos + a sin)."""
    return jnp.concatenate([cos, cos, -sin, sin], axis=2).reshape(*cos.shape[:2], 2, -1)
