"""Decode attention for Hopper: a block streams one split of one key head's live cache, and the first split appends."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import Backend, name_of, sm_count
from pallas_kernels.common.dispatch import in_place
from pallas_kernels.common.mosaic import Ref, div, rem
from pallas_kernels.ops.decode_attention.codes import QuantizedCores
from pallas_kernels.ops.decode_attention.cores import CHUNK, CudaCores, TensorCores, Token, padded
from pallas_kernels.ops.decode_attention.quantized import Cache, QuantizedCache

_WIDEST, _LARGEST_GROUP = 256, 128
# Joining the splits takes another launch, which costs about as much as streaming this many keys.
_SHORTEST_SPLIT = 512
# A page's floats are copied this many keys at a time, so that little is read past the end of a row.
_KEYS_A_COPY = 32


def unsupported(qkv: jax.Array, keys: Cache, paged: bool, backend: Backend) -> str | None:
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
        unit = "pages" if paged else "rows"
        return f"the kernel takes {unit}{kind} of a multiple of {slot_multiple} slots, not {slots}"
    if group > _LARGEST_GROUP:
        return f"the kernel takes up to {_LARGEST_GROUP} query heads for each key head, not {group}"
    if group > 1 and name_of(backend) == "interpret" and jax.__version_info__ < (0, 12):
        return f"grouped heads need the interpreter of JAX 0.12, not of {jax.__version__}"
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, qkv.dtype)


class Tuning(NamedTuple):
    block_kv: int
    stages: int
    splits: int  # the most that a row may have
    wanted_blocks: int  # that fill the card


def tuning_for(heads: int, group: int, dim: int, bits: int, most_keys: int) -> Tuning:
    """For `heads` key heads in all the rows, each with `group` queries that see at most `most_keys` keys."""
    width = padded(dim)
    # Instructions bound a quantised cache, and a long block shares those that start its copies among more keys.
    block_kv = 128 if bits < 16 else 32 if group == 1 and width > 128 else 64
    stage_bytes = 2 * block_kv * width * bits // 8
    if heads < 2 * sm_count():
        stages = 4 if stage_bytes <= 32 * 1024 else 2
        return Tuning(block_kv, stages, max(1, min(4 * sm_count() // heads, most_keys // _SHORTEST_SPLIT)), sm_count())
    # Many small blocks an SM hide each other's latency. Only a row that is far longer than the rest needs splits.
    resident = sm_count() * max(1, mosaic.SHARED_BYTES // (3 * stage_bytes))
    stages = 3 if (group, width, bits) == (1, CHUNK, 16) else 2  # measured on an H100, with pages and without
    return Tuning(block_kv, stages, max(1, min(8 * resident // heads, most_keys // (4 * _SHORTEST_SPLIT))), resident)


def keys_per_split(live: jax.Array, kv_heads: int, tuning: Tuning) -> jax.Array:
    """live [B], the keys that each row reads -> [B], in whole blocks.

    Every split gets about an equal part of the batch's keys, so a long row has many and a short row has one.
    """
    fair = jnp.maximum(live.sum(dtype=jnp.float32) * (kv_heads / tuning.wanted_blocks), _SHORTEST_SPLIT / 2)
    parts = jnp.clip((live / fair).astype(jnp.int32), 1, tuning.splits)
    return jnp.maximum(-(-live // (parts * tuning.block_kv)), 1) * tuning.block_kv


def sequential_under_vmap(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """One launch for each mapped problem. Launched together, they would all write to an array that is not mapped."""

    def call(*arrays: Any, **options: Any) -> Any:
        return jax.custom_batching.sequential_vmap(functools.partial(kernel, **options))(*arrays)

    return call


@sequential_under_vmap
def decode_attention[C: Cache](
    qkv: jax.Array, keys: C, values: C, lengths: jax.Array, layer: jax.Array, page_table: jax.Array | None,
    *, window: int | None, scale: float, interpret: bool,
) -> tuple[jax.Array, C, C]:  # fmt: skip
    """qkv [B, H + 2K, D] and keys, values [L, pages, K, page size, D] -> (out [B, H, D], keys, values)."""
    layers, pages, kv_heads, page_size, dim = keys.shape
    batch, heads, paged = len(qkv), qkv.shape[1] - 2 * kv_heads, page_table is not None
    capacity = page_size * (1 if page_table is None else page_table.shape[1])
    window = capacity if window is None else window
    cores = _cores_for(keys, heads // kv_heads, scale, interpret)
    bits, groups = keys.bits if isinstance(keys, QuantizedCache) else 16, heads // cores.queries  # a block a group
    tuning = tuning_for(batch * groups, cores.queries, dim, bits, window)
    # Of a block's first token: no copy may leave its page, or start inside 16 bytes of a quantised cache's ranges.
    if paged:
        alignment = math.gcd(_KEYS_A_COPY if bits == 16 else tuning.block_kv, page_size)
    else:
        alignment = 1 if bits == 16 else 4

    split_sizes = None
    if tuning.splits > 1:
        _, first, end = _live_tokens(lengths, capacity, window)
        live = -(-end // alignment) * alignment - first
        split_sizes = keys_per_split(live, groups, tuning)

    def body(
        qkv_ref: Ref, cache_refs: list[Ref], lengths_ref: Ref, layer_ref: Ref, table_ref: Ref, sizes_ref: Ref,
        out_ref: Ref, lse_ref: Ref, shared: Any, loaded: Ref,
    ) -> None:  # fmt: skip
        split, row, group = map(mosaic.axis_index, ("split", "row", "group"))
        queries, kv_head = pl.ds(group * cores.queries, cores.queries), div(group, groups // kv_heads)
        has_room, first, end = _live_tokens(lengths_ref[row], capacity, window)
        layer = jnp.clip(asked_for := layer_ref[0], 0, layers - 1)
        flat_head = (layer * pages + (0 if paged else row)) * kv_heads + kv_head
        head = _Head(cache_refs, table_ref.at[row] if paged else None, flat_head, pages, kv_heads)
        token = Token(*(qkv_ref.at[row, at] for at in (queries, heads + kv_head, heads + kv_heads + kv_head)))

        def attend(span: _Span) -> None:
            free = head.place(end)
            begin = functools.partial(cores.begin, shared, cores.load_token(shared, token), split == 0)
            add = functools.partial(cores.add, shared)
            state, bad_page = _stream(head, span, cores.buffers(shared), loaded, begin, add)
            can_append = has_room & (free.bad_page == 0) & (layer == asked_for)
            nan_or_zero = jnp.where(can_append & (bad_page == 0), 0.0, jnp.nan)
            cores.finish(shared, state, nan_or_zero, out_ref.at[split, row, queries], lse_ref.at[split, row, group])

            @pl.when(can_append & (split == 0) & (rem(group, groups // kv_heads) == 0))
            def _() -> None:
                cores.append([ref.at[free.flat_head, free.slot] for ref in cache_refs], token)

        span = _Span(first, end, tuning.block_kv, alignment)
        if sizes_ref is None:
            attend(span)
        else:
            span = span.split(split, sizes_ref[row])
            pl.when((split == 0) | (span.end > span.first))(lambda: attend(span))

    copies = cores.copies * (tuning.block_kv // alignment if paged else 1)  # that fill a stage
    loaded = plgpu.Barrier(num_arrivals=copies, num_barriers=tuning.stages)
    cache_refs = [jax.new_ref(array) for cache in in_place((keys, values)) for array in flattened(cache)]
    outs, lse = mosaic.launch(
        body,
        name="decode_attention",
        interpret=interpret,
        # Layout inference would tile the buffers, and a tiled copy cannot pad a dim.
        params={"approx_math": True, "lowering_semantics": plgpu.LoweringSemantics.Lane},
        out_type=[
            jax.ShapeDtypeStruct((tuning.splits, batch, heads, padded(dim)), qkv.dtype),
            jax.ShapeDtypeStruct((tuning.splits, batch, groups, cores.rows), jnp.float32),
        ],
        scratch_types=[cores.scratch(tuning.stages, tuning.block_kv), loaded],
        grid=(tuning.splits, batch, groups),
        grid_names=("split", "row", "group"),
    )(mosaic.pad_to_multiples(qkv, 1, 1, CHUNK), cache_refs, lengths, layer.reshape(1), page_table, split_sizes)
    out = outs[0]
    if split_sizes is not None:
        used = jnp.arange(tuning.splits)[:, None] * split_sizes < jnp.maximum(live, 1)
        out = _join(outs, lse[..., : cores.queries].reshape(outs.shape[:3]), used)
    frozen = iter(cache_refs)
    keys, values = jax.tree.map(lambda old: jax.freeze(next(frozen)).reshape(old.shape), (keys, values))
    return out[..., :dim], *in_place((keys, values))


def _cores_for(keys: Cache, group: int, scale: float, interpret: bool) -> Any:
    dim, scale = keys.shape[-1], scale * mosaic.LOG2_E
    if isinstance(keys, QuantizedCache):
        return QuantizedCores(dim, scale, keys.bits, interpret)
    return CudaCores(dim, scale, keys.dtype) if group == 1 else TensorCores(dim, scale, keys.dtype, group, interpret)


def flattened(cache: Cache) -> list[jax.Array]:
    """Each of a cache's arrays, with one axis for its layers, pages and heads."""
    if isinstance(cache, QuantizedCache):
        return [*flattened(cache.codes), cache.ranges.reshape(-1, cache.shape[3])]
    return [cache.reshape(-1, *cache.shape[3:])]


def _live_tokens(lengths: jax.Array, capacity: int, window: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """(whether a row has a free slot, the first cached token that its query sees, the end of them)."""
    has_room = (lengths >= 0) & (lengths < capacity)
    end = jnp.where(has_room, lengths, 0)
    return has_room, jnp.maximum(end - window, 0), end


def _join(outs: jax.Array, lse: jax.Array, used: jax.Array) -> jax.Array:
    """outs [splits, B, H, D] and lse [splits, B, H] -> [B, H, D]. Only the splits `used` [splits, B] ran."""
    lse = jnp.where(used[..., None], lse, -jnp.inf)
    weights = jnp.exp2(lse - lse.max(0))[..., None]
    return ((jnp.where(used[..., None, None], outs, 0) * weights).sum(0) / weights.sum(0)).astype(outs.dtype)


class _Place(NamedTuple):
    """Where a token lies in a cache [layers x pages x kv_heads, page_size, dim]. It is always inside the cache."""

    flat_head: jax.Array  # the first axis
    slot: jax.Array
    bad_page: jax.Array  # 1 if the page table pointed outside the pool, so this is some other token's place


class _Head(NamedTuple):
    """One key head of one row."""

    caches: list[Ref]  # the arrays of the keys, and of the values
    table: Ref | None  # the row's pages
    flat_head: jax.Array  # of page 0, or with no table, of the row
    pages: int
    kv_heads: int

    def place(self, token: jax.Array) -> _Place:
        if self.table is None:
            return _Place(self.flat_head, token, jnp.int32(0))
        page_size = self.caches[0].shape[1]
        entry = self.table[div(token, page_size)]
        page = jnp.clip(entry, 0, self.pages - 1)
        return _Place(self.flat_head + page * self.kv_heads, rem(token, page_size), jnp.int32(page != entry))


class _Span(NamedTuple):
    """Tokens [first, end), as blocks of `size`.

    Blocks are counted back from `end`, so that the ragged one overlaps slots that were just read, and are still in L2,
    rather than unused ones. Each starts at a multiple of `alignment`.
    """

    first: jax.Array
    end: jax.Array
    size: int
    alignment: int

    def _down(self, token: jax.Array) -> jax.Array:
        return token - rem(token, self.alignment)

    def _block_end(self, block: jax.Array | int) -> jax.Array:
        return self._down(self.end + (self.alignment - 1)) - block * self.size

    def split(self, index: jax.Array, size: jax.Array) -> "_Span":
        """The `index`-th `size` tokens from the end."""
        end = self._block_end(0) - index * size
        return self._replace(first=jnp.maximum(end - size, self.first), end=jnp.clip(end, self.first, self.end))

    def blocks(self) -> jax.Array:
        return jnp.where(self.end > self.first, div(self._block_end(0) - self.first + (self.size - 1), self.size), 0)

    def start(self, block: jax.Array) -> jax.Array:
        return jnp.maximum(self._block_end(block + 1), self._down(self.first))

    def live_rows(self, block: jax.Array) -> tuple[jax.Array | None, jax.Array]:
        """(first, end) of the block's rows that count. None is from its first row on."""
        start = self.start(block)
        first = None if self.alignment == 1 else self.first - start
        return first, jnp.minimum(self._block_end(block), self.end) - start


def _stream[State](
    head: _Head, span: _Span, buffers: list[Ref], loaded: Ref, begin: Callable[[], State], add: Callable[..., State]
) -> tuple[State, jax.Array]:
    """Folds `add(state, stage, first live row, end)` over the span's blocks. Also says whether it met a bad page."""
    stages, _, size, columns = buffers[0].shape
    piece = size if head.table is None else span.alignment
    blocks = span.blocks()
    # Unless TMA has to pad the dim with zeros, a piece is one run of bytes, which is faster than narrow rows. With no
    # table, a piece may then run on into the next head, though never out of the cache. Those rows are not live.
    if head.caches[0].shape[2] % columns:
        oob_mode = plgpu.OOBFillMode.ZEROS
    else:
        oob_mode = plgpu.OOBFillMode.UNDEFINED if head.table is None else plgpu.OOBFillMode.PROMISE_IN_BOUNDS

    def locate(block: jax.Array, bad_page: jax.Array) -> tuple[list[_Place], jax.Array]:
        # A piece past the end repeats the last, since its entry of the table may hold anything.
        last = span.end - 1 - rem(span.end - 1, span.alignment)
        places = [head.place(jnp.minimum(span.start(block) + offset, last)) for offset in range(0, size, piece)]
        for place in places:
            bad_page |= place.bad_page
        return places, bad_page

    def fetch(stage: jax.Array, places: list[_Place]) -> None:
        for cache, smem in zip(head.caches, buffers, strict=True):
            # A buffer is [stages, chunks, size, columns], with a copy for each chunk, or [stages, size].
            chunks = [(chunk,) for chunk in range(smem.shape[1])] if len(smem.shape) == 4 else [()]
            for index, (flat_head, slot, _) in enumerate(places):
                for chunk in chunks:
                    # A traced start may run past the dim, where TMA reads nothing and writes zeros.
                    part = (pl.ds(0 * slot + c * columns, columns) for c in chunk)
                    source = cache.at[flat_head, pl.ds(slot, piece), *part]
                    target = smem.at[stage, *chunk, pl.ds(index * piece, piece)]
                    plgpu.copy_gmem_to_smem(source, target, loaded.at[stage], oob_mode=oob_mode)

    def fill(block: jax.Array, bad_page: jax.Array) -> jax.Array:
        places, bad_page = locate(block, bad_page)
        fetch(block, places)
        return bad_page

    def step(block: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        stage = rem(block, stages)
        places, bad_page = locate(block + stages, carry[1])  # early, so that the table's latency is hidden
        plgpu.barrier_wait(loaded.at[stage])
        state = add(carry[0], stage, *span.live_rows(block))

        @pl.when(block + stages < blocks)
        def _() -> None:
            plgpu.commit_smem()  # the reads must be over before TMA overwrites the stage
            fetch(stage, places)

        return state, bad_page

    bad_page = lax.fori_loop(0, jnp.minimum(blocks, stages), fill, jnp.int32(0))
    return lax.fori_loop(0, blocks, step, (begin(), bad_page))
