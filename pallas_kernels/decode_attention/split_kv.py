"""Decode attention: a block streams one split of one head's live cache, and the first split appends."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.backend import sm_count
from pallas_kernels.decode_attention.softmax import HEAD, Meeting, Partial
from pallas_kernels.mosaic import Ref, div, rem


@dataclasses.dataclass(frozen=True)
class Tuning:
    block_kv: int
    stages: int
    splits: int


def tuning_for(heads: int, reach: int) -> Tuning:
    """For `heads` heads in all the rows, whose queries see at most `reach` keys."""
    if heads >= 2 * sm_count():
        return Tuning(64, 2, 1)  # many small blocks an SM hide each other's latency
    # Joining the splits takes another launch, which costs about as much as streaming 512 keys.
    return Tuning(64, 4, max(1, min(sm_count() // heads, reach // 512)))


def unsupported(qkv: jax.Array, keys: Any, paged: bool, backend: object) -> str | None:
    if not hasattr(keys, "dtype"):
        return "the kernel takes no quantised cache"
    if paged or qkv.shape[1] != 3 * keys.shape[2]:
        return "the kernel takes neither a page table nor grouped heads"
    if keys.size == 0:
        return "the cache is empty"
    if keys.shape[-1] not in (64, 128):
        return f"the kernel takes head dims 64 and 128, not {keys.shape[-1]}"
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, keys.dtype)


def _stream(
    start_from: Any, caches: list[Ref], first: jax.Array, end: jax.Array, buffers: list[Ref], loaded: Ref
) -> Partial:
    """Attends to slots [first, end) of one head's keys and values [capacity, dim].

    Blocks are counted back from `end`, so that the ragged one overlaps slots that were just read, and are still in L2,
    rather than unused ones.
    """
    stages, size, _ = buffers[0].shape
    blocks = div(end - first + (size - 1), size)

    def start_of(block: jax.Array) -> jax.Array:
        return jnp.maximum(end - (block + 1) * size, first)

    def fetch(block: jax.Array) -> None:
        slot = rem(block, stages)
        for cache, smem in zip(caches, buffers, strict=True):
            plgpu.copy_gmem_to_smem(cache.at[pl.ds(start_of(block), size)], smem.at[slot], loaded.at[slot])

    pl.loop(0, jnp.minimum(blocks, stages))(fetch)
    q, partial = start_from()

    def step(block: jax.Array, partial: Partial) -> Partial:
        slot = rem(block, stages)
        plgpu.barrier_wait(loaded.at[slot])
        partial = partial.add(q, buffers[0].at[slot], buffers[1].at[slot], end - block * size - start_of(block))

        @pl.when(block + stages < blocks)
        def _() -> None:
            plgpu.commit_smem()  # the reads must be over before TMA overwrites the slot
            fetch(block + stages)

        return partial

    return lax.fori_loop(0, blocks, step, partial)


def decode_attention(
    qkv: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    layer: jax.Array,
    page_table: jax.Array | None = None,
    *,
    window: int | None,
    scale: float,
    interpret: bool,
    tuning: Tuning | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """qkv [B, 3H, D] and keys, values [L, B, H, T, D] -> (out [B, H, D], keys, values)."""
    layers, batch, heads, capacity, dim = keys.shape
    config = tuning or tuning_for(batch * heads, capacity if window is None else min(window, capacity))
    splits = config.splits

    def body(
        qkv_ref: Ref, cache_refs: list[Ref], lengths_ref: Ref, layer_ref: Ref, out_ref: Ref, weight_ref: Ref,
        buffers: list[Ref], loaded: Ref, meeting: Meeting,
    ) -> None:  # fmt: skip
        row, head, split = map(lax.axis_index, ("row", "head", "split"))
        length, index = lengths_ref[row], jnp.clip(layer_ref[0], 0, layers - 1)
        has_room = (length >= 0) & (length < capacity)
        caches = [ref.at[(index * batch + row) * heads + head] for ref in cache_refs]
        new = [mosaic.load(qkv_ref.at[row, part * heads + head], HEAD) for part in range(3)]

        live_end = jnp.where(has_room, length, 0)
        live_first = 0 if window is None else jnp.maximum(live_end - window, 0)
        share = div(live_end - live_first + (splits - 1), splits)
        end = jnp.maximum(live_end - split * share, live_first)

        def start_from() -> tuple[jax.Array, Partial]:
            q = new[0] * (scale * mosaic.LOG2_E)
            return q, Partial.of_new_token(q, new[1], new[2], split == 0)

        partial = _stream(start_from, caches, jnp.maximum(end - share, live_first), end, buffers, loaded)
        out, log_weight = partial.merge(meeting)
        out_ref[row, head, split] = (out + jnp.where(has_room, 0.0, jnp.nan)).astype(out_ref.dtype)
        weight_ref[row, head, split] = log_weight

        @pl.when(has_room & (split == 0))
        def _() -> None:
            for cache, vector in zip(caches, new[1:], strict=True):
                cache[length] = vector.astype(cache.dtype)

    cache_refs = [jax.new_ref(a.reshape(-1, capacity, dim)) for a in (keys, values)]
    out, log_weights = mosaic.launch(
        body,
        name="decode_attention",
        interpret=interpret,
        params={"approx_math": True},
        out_type=[
            jax.ShapeDtypeStruct((batch, heads, splits, dim), qkv.dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((batch, heads, splits), jnp.float32),
        ],
        scratch_types=[
            [plgpu.SMEM((config.stages, config.block_kv, dim), keys.dtype)] * 2,
            plgpu.Barrier(num_arrivals=2, num_barriers=config.stages),
            Meeting.scratch(dim),
        ],
        grid=(batch, heads, splits),
        grid_names=("row", "head", "split"),
    )(qkv, cache_refs, lengths, layer.reshape(1))
    if splits > 1:
        out = (out * jax.nn.softmax(log_weights / mosaic.LOG2_E)[..., None]).sum(axis=2)
    keys, values = (jax.freeze(ref).reshape(keys.shape) for ref in cache_refs)
    return out.reshape(batch, heads, dim).astype(qkv.dtype), keys, values
