"""Decode attention: a block streams one split of one key head's live cache, and the first split appends."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.decode_attention import plan, stream
from pallas_kernels.decode_attention.codes import Codes
from pallas_kernels.decode_attention.cores import CudaCores, TensorCores, Token
from pallas_kernels.decode_attention.quantized import Cache, QuantizedCache
from pallas_kernels.mosaic import Ref

_WIDEST, _LARGEST_GROUP = 256, 128


def unsupported(qkv: jax.Array, keys: Cache, paged: bool, backend: object) -> str | None:
    _, _, kv_heads, slots, dim = keys.shape
    group = qkv.shape[1] // kv_heads - 2
    # TMA moves multiples of 16 bytes, and each piece of a block must land on a multiple of 128.
    if isinstance(keys, QuantizedCache):
        kind, dim_multiple, slot_multiple = f" in {keys.bits} bits", 128 // keys.bits, 32 if paged else 4
    else:
        kind, dim_multiple, slot_multiple = "", 8, 8 if paged else 1
    if 0 in keys.shape or qkv.size == 0:
        return "the arrays are empty"
    if dim % dim_multiple or dim > _WIDEST:
        return f"the kernel takes head dims{kind} that are multiples of {dim_multiple} up to {_WIDEST}, not {dim}"
    if slots % slot_multiple:
        return (
            f"the kernel takes {'pages' if paged else 'rows'}{kind} of a multiple of {slot_multiple} slots, not {slots}"
        )
    if group > _LARGEST_GROUP:
        return f"the kernel takes up to {_LARGEST_GROUP} query heads for each key head, not {group}"
    if group > 1 and backend == "interpret" and jax.__version_info__ < (0, 12):
        return f"grouped heads need the interpreter of JAX 0.12, not of {jax.__version__}"
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, qkv.dtype)


def _cores_for(keys: Cache, group: int, scale: float, interpret: bool) -> Any:
    dim, scale = keys.shape[-1], scale * mosaic.LOG2_E
    if isinstance(keys, QuantizedCache):
        return Codes(dim, scale, keys.bits, interpret)
    return CudaCores(dim, scale, keys.dtype) if group == 1 else TensorCores(dim, scale, keys.dtype, group, interpret)


def _as_sheets(cache: Cache) -> list[jax.Array]:
    """Each of a cache's arrays, with one axis for its layers, pages and heads."""
    if isinstance(cache, QuantizedCache):
        return [*_as_sheets(cache.codes), cache.ranges.reshape(-1, cache.shape[3])]
    return [cache.reshape(-1, *cache.shape[3:])]


def _live_tokens(lengths: jax.Array, capacity: int, reach: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """(whether a row has a free slot, the first cached token that its query sees, the end of them)."""
    has_room = (lengths >= 0) & (lengths < capacity)
    end = jnp.where(has_room, lengths, 0)
    return has_room, jnp.maximum(end - reach, 0), end


def _join(outs: jax.Array, log_weights: jax.Array, used: jax.Array) -> jax.Array:
    """outs [splits, B, H, D] and log_weights [splits, B, H] -> [B, H, D]. Only the splits `used` [splits, B] ran."""
    log_weights = jnp.where(used[..., None], log_weights, -jnp.inf)
    weights = jnp.exp2(log_weights - log_weights.max(0))[..., None]
    return ((jnp.where(used[..., None, None], outs, 0) * weights).sum(0) / weights.sum(0)).astype(outs.dtype)


def decode_attention[C: Cache](
    qkv: jax.Array,
    keys: C,
    values: C,
    lengths: jax.Array,
    layer: jax.Array,
    page_table: jax.Array | None,
    *,
    window: int | None,
    scale: float,
    interpret: bool,
) -> tuple[jax.Array, C, C]:
    """qkv [B, H + 2K, D] and keys, values [L, pages, K, page size, D] -> (out [B, H, D], keys, values)."""
    layers, pages, kv_heads, page_size, dim = keys.shape
    batch, heads, paged = len(qkv), qkv.shape[1] - 2 * kv_heads, page_table is not None
    group, capacity = heads // kv_heads, page_size * (1 if page_table is None else page_table.shape[1])
    reach = capacity if window is None else min(window, capacity)
    cores, bits = _cores_for(keys, group, scale, interpret), keys.bits if isinstance(keys, QuantizedCache) else 16
    teams = heads // cores.queries  # the blocks of one split of one row
    tuning = plan.tuning_for(batch * teams, cores.queries, dim, bits, reach)
    grain = plan.grain(tuning, bits, page_size if paged else None)

    shares = None
    if tuning.splits > 1:
        _, first, end = _live_tokens(lengths, capacity, reach)
        live = -(-end // grain) * grain - first
        shares = plan.keys_per_split(live, teams, tuning)

    def body(
        qkv_ref: Ref, cache_refs: list[Ref], lengths_ref: Ref, layer_ref: Ref, table_ref: Ref, shares_ref: Ref,
        out_ref: Ref, weight_ref: Ref, shared: Any, loaded: Ref,
    ) -> None:  # fmt: skip
        split, row, team = map(lax.axis_index, ("split", "row", "team"))
        queries, kv_head = pl.ds(team * cores.queries, cores.queries), mosaic.div(team, teams // kv_heads)
        has_room, first, end = _live_tokens(lengths_ref[row], capacity, reach)
        sheet = (jnp.clip(layer_ref[0], 0, layers - 1) * pages + (0 if paged else row)) * kv_heads + kv_head
        head = stream.Head(cache_refs, table_ref.at[row] if paged else None, sheet, pages, kv_heads)
        token = Token(*(qkv_ref.at[row, at] for at in (queries, heads + kv_head, heads + kv_heads + kv_head)))

        def attend(span: stream.Span) -> None:
            free = head.place(end)
            begin = functools.partial(cores.begin, shared, cores.request(shared, token), split == 0)
            add = functools.partial(cores.add, shared)
            state, lost = stream.stream(head, span, cores.destinations(shared), loaded, begin, add)
            can_append = has_room & (free.lost == 0)
            poison = jnp.where(can_append & (lost == 0), 0.0, jnp.nan)
            cores.finish(shared, state, poison, out_ref.at[split, row, queries], weight_ref.at[split, row, team])

            @pl.when(can_append & (split == 0) & (mosaic.rem(team, teams // kv_heads) == 0))
            def _() -> None:
                cores.append([ref.at[free.sheet, free.slot] for ref in cache_refs], token)

        span = stream.Span(first, end, tuning.block_kv, grain)
        if shares_ref is None:
            attend(span)
        else:
            span = span.split(split, shares_ref[row])
            pl.when((split == 0) | (span.end > span.first))(lambda: attend(span))

    buffers = cores.buffers(tuning)
    cache_refs = [jax.new_ref(array) for cache in (keys, values) for array in _as_sheets(cache)]
    outs, log_weights = mosaic.launch(
        body,
        name="decode_attention",
        interpret=interpret,
        # Layout inference would tile the buffers, and a tiled copy cannot pad a dim.
        params={"approx_math": True, "lowering_semantics": plgpu.LoweringSemantics.Lane},
        out_type=[
            jax.ShapeDtypeStruct((tuning.splits, batch, heads, plan.padded(dim)), qkv.dtype),
            jax.ShapeDtypeStruct((tuning.splits, batch, teams, cores.rows), jnp.float32),
        ],
        scratch_types=[cores.scratch(buffers), stream.loaded_type(buffers, tuning.block_kv // grain if paged else 1)],
        grid=(tuning.splits, batch, teams),
        grid_names=("split", "row", "team"),
    )(mosaic.pad_to_multiples(qkv, 1, 1, plan.CHUNK), cache_refs, lengths, layer.reshape(1), page_table, shares)
    out = outs[0]
    if shares is not None:
        used = jnp.arange(tuning.splits)[:, None] * shares < jnp.maximum(live, 1)
        out = _join(outs, log_weights[..., : cores.queries].reshape(outs.shape[:3]), used)
    frozen = iter(cache_refs)
    keys, values = jax.tree.map(lambda old: jax.freeze(next(frozen)).reshape(old.shape), (keys, values))
    return out[..., :dim], keys, values
