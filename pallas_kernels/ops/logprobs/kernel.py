"""The head's matmul with an online log-softmax as its epilogue: the logits never leave the registers.

A block takes 128 rows and walks along the vocabulary. One warpgroup streams both operands through a ring of
shared-memory stages. Two others multiply 64 rows each, and fold every tile of logits into three numbers a row. They
meet only at the ring, so one can fold while the other multiplies.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import sm_count
from pallas_kernels.common.dispatch import in_place
from pallas_kernels.common.mosaic import LOG2_E, PER_ROW, TILE, Ref, along_rows
from pallas_kernels.common.ring import Ring

_CONSUMERS = 2
_DEPTH = 64  # columns of both operands in a stage: one 128-byte swizzle
_PIECE = 64  # columns of exponentials that leave together
# A row's kept exponentials add up to at least this, not 1, or float16 would flush those of unlikely tokens to zero.
LEAST_SUM = 2.0**8
# Tokenizers number the commonest tokens first. These, or else the target, nearly always have 1/256 of the probability.
_COMMON_TOKENS = 1024


@dataclasses.dataclass(frozen=True)
class Tuning:
    rows: int = 64  # of one consumer
    tokens: int = 256  # of the vocabulary, in one tile
    stages: int = 4
    cluster: int = 2  # blocks that fetch each tile of the head from L2 once between them
    splits: int | None = None  # blocks that share the vocabulary of one row; None fills the card


_TUNING, _FOR_FEW_BLOCKS = Tuning(), Tuning(splits=16)


class _RowStats(NamedTuple):
    """The state of a row's online softmax."""

    row_max: jax.Array
    row_sum: jax.Array  # of exp(logit - row_max)
    picked: jax.Array  # the target's logit, or 0 until it comes; with no target, the first id that has the maximum


class _Kept(NamedTuple):
    """Asks for each LEAST_SUM exp(logit - shift), in 16 bits. The logits, near -90, would keep too few digits."""

    shifts: Ref  # [N]
    values: Ref = None  # [N, padded vocabulary], to write again in place; by default they are a new result
    stale: Ref = None  # [N / a cluster's rows]: nonzero where they are to be written again


def unsupported(head: jax.Array) -> str | None:
    if head.shape[0] % 64 or head.shape[1] % _DEPTH:
        return f"both sides of the head must be multiples of 64, not {list(head.shape)}"
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, head.dtype)


def token_logprobs(
    hidden: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    *,
    vocab_size: int,
    interpret: bool,
    tuning: Tuning = _TUNING,
) -> tuple[jax.Array, jax.Array]:
    """hidden [N, width], head [padded vocabulary, width] and targets [N] -> (logprobs [N], is_greedy [N])."""
    stats, _ = _row_stats(hidden, head, targets, vocab_size, tuning, interpret)
    shifted, log_sum = _merge(stats, targets, vocab_size)
    return shifted - log_sum, shifted == 0


def exponentials(
    hidden: jax.Array, head: jax.Array, targets: jax.Array, *, vocab_size: int, interpret: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`token_logprobs`'s logprobs, and a softmax before its division: (logprobs [N], values [N, len(head)], sums [N]).

    The values are in the operands' dtype, and even float16 holds their sums. A row's must share one shift, which is
    needed before its logits are known. So a lower bound on their log-sum-exp serves, and if that proves far too low,
    the row is written again.
    """
    count, cluster_rows = len(hidden), _cluster(_TUNING, len(hidden)) * _CONSUMERS * _TUNING.rows
    hidden, targets = in_place((hidden, targets))  # or XLA fuses their slicing with the kernel that works in place
    run = functools.partial(_row_stats, hidden, targets=targets, interpret=interpret)
    common, _ = run(head[:_COMMON_TOKENS], vocab_size=min(vocab_size, _COMMON_TOKENS), tuning=_TUNING)
    at_target = (hidden.astype(jnp.float32) * head[targets]).sum(1)
    bound = jnp.maximum(jax.nn.logsumexp(common.row_max, axis=0, b=common.row_sum), at_target)
    stats, values = run(head, vocab_size=vocab_size, tuning=_TUNING, kept=_Kept(bound))
    (shifted, log_sum), row_max = _merge(stats, targets, vocab_size), stats.row_max.max(0)

    def sums(shifts: jax.Array) -> jax.Array:
        return LEAST_SUM * jnp.exp(row_max - shifts + log_sum)

    fits = (sums(bound) > LEAST_SUM / 2) & (sums(bound) < 0.99 * float(jnp.finfo(jnp.float16).max))
    shifts = jnp.where(fits, bound, row_max + log_sum)
    stale = mosaic.pad_to_multiples(~fits, cluster_rows).reshape(-1, cluster_rows).any(1).astype(jnp.int32)
    # Each block decides for itself, since a branch in XLA would leave the card idle until the host had taken it.
    again = _Kept(shifts, jax.new_ref(in_place(values)), stale)
    run(head, vocab_size=vocab_size, tuning=_FOR_FEW_BLOCKS, kept=again)
    return shifted - log_sum, in_place(jax.freeze(again.values))[:count], sums(shifts)


def _merge(stats: _RowStats, targets: jax.Array, vocab_size: int) -> tuple[jax.Array, jax.Array]:
    """The splits' results -> the target's logit and the log-sum-exp, each less the largest logit."""
    row_max, row_sum, picked = stats
    overall = row_max.max(0)
    shifted = jnp.where((targets >= 0) & (targets < vocab_size), picked.sum(0) - overall, jnp.nan)
    return shifted, jnp.log((row_sum * jnp.exp(row_max - overall)).sum(0))


def greedy_token(
    hidden: jax.Array, head: jax.Array, *, vocab_size: int, interpret: bool, tuning: Tuning = _TUNING
) -> tuple[jax.Array, jax.Array]:
    """hidden [N, width] and head [padded vocabulary, width] -> (ids [N], logprobs [N])."""
    (row_max, row_sum, picked), _ = _row_stats(hidden, head, None, vocab_size, tuning, interpret)
    gap = row_max - row_max.max(0)
    return jnp.where(gap < 0, jnp.inf, picked).min(0).astype(jnp.int32), -jnp.log((row_sum * jnp.exp(gap)).sum(0))


def _row_stats(
    hidden: jax.Array, head: jax.Array, targets: jax.Array | None, vocab_size: int, tuning: Tuning, interpret: bool,
    kept: _Kept | None = None,
) -> tuple[_RowStats, Any]:  # fmt: skip
    """Fits the tuning to the shapes, and runs the kernel. Gives fields [splits, N], and any new exponentials."""
    count, cluster, tokens = len(hidden), _cluster(tuning, len(hidden)), min(tuning.tokens, len(head))
    multiple, tiles = cluster * _CONSUMERS * tuning.rows, pl.cdiv(vocab_size, tokens)
    splits = min(tuning.splits or _fastest_splits(pl.cdiv(count, multiple) * cluster, tiles), tiles)
    tuning = dataclasses.replace(tuning, tokens=tokens, cluster=cluster, splits=splits)
    hidden = mosaic.pad_to_multiples(hidden, multiple, 1)
    targets = None if targets is None else mosaic.pad_to_multiples(targets, multiple)
    kept = kept and kept._replace(shifts=mosaic.pad_to_multiples(kept.shifts, multiple))
    stats, values = _launch(hidden, head, targets, kept, vocab_size, splits, tuning, interpret)
    return _RowStats(*(part[:, :count] for part in stats)), values


def _cluster(tuning: Tuning, rows: int) -> int:
    return tuning.cluster if rows > _CONSUMERS * tuning.rows else 1


def _fastest_splits(row_blocks: int, tiles: int) -> int:
    """Few rows leave multiprocessors idle unless they share out the vocabulary. Starting a block costs about a tile."""
    return min(range(1, tiles + 1), key=lambda n: pl.cdiv(row_blocks * n, sm_count()) * (pl.cdiv(tiles, n) + 1))


def _launch(
    hidden: jax.Array,
    head: jax.Array,
    targets: jax.Array | None,
    kept: _Kept | None,
    vocab_size: int,
    splits: int,
    tuning: Tuning,
    interpret: bool,
) -> tuple[_RowStats, jax.Array | None]:
    (count, width), clustered = hidden.shape, tuning.cluster > 1
    block_rows, steps = _CONSUMERS * tuning.rows, width // _DEPTH
    tiles = pl.cdiv(vocab_size, tuning.tokens)
    all_tiles = pl.cdiv(len(head), tuning.tokens) if kept else tiles  # The last split also zeroes the padding's.

    def body(hidden_gmem: Ref, head_gmem: Ref, targets_gmem: Ref, kept: _Kept | None, *refs: Ref) -> None:
        outputs, values_gmem, ring, pieces_smem = refs
        block = mosaic.axis_index("rows") * tuning.cluster + (mosaic.axis_index("peer") if clustered else 0)
        split, role = mosaic.axis_index("split"), mosaic.axis_index("warpgroup")
        first, end = mosaic.div(split * tiles, splits), mosaic.div((split + 1) * tiles, splits)
        if all_tiles > tiles:
            end = jnp.where(end == tiles, all_tiles, end)

        def consume() -> None:
            rows = pl.ds(block * block_rows + role * tuning.rows, tuning.rows)
            wanted = None if targets is None else plgpu.load(targets_gmem.at[rows], layout=PER_ROW, optimized=False)
            shifts: Any = mosaic.load(kept.shifts.at[rows], PER_ROW) if kept else None

            def one_tile(tile: jax.Array, stats: _RowStats, *, ragged: bool) -> _RowStats:
                start, mine = (tile - first) * steps, pl.ds(role * tuning.rows, tuning.rows)
                logits = ring.matmul(start, steps, mine, pl.ds(block_rows, tuning.tokens))
                columns = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=TILE)
                if ragged:
                    logits = jnp.where(columns < vocab_size - tile * tuning.tokens, logits, -jnp.inf)
                stats, exponentials = _fold(stats, logits, columns, tile * tuning.tokens, wanted)
                if kept:
                    factors = LEAST_SUM * jnp.exp2((stats.row_max - shifts) * LOG2_E)
                    gmem = (kept.values if values_gmem is None else values_gmem).at[rows]
                    _store(exponentials, factors, pieces_smem.at[role], gmem, tile * tuning.tokens)
                return stats

            stats = _RowStats(*(mosaic.filled((tuning.rows,), start, PER_ROW) for start in (-jnp.inf, 0, 0)))
            # Only the last tiles can hold padding, so only they pay for a mask.
            whole = jnp.minimum(end, vocab_size // tuning.tokens)
            stats = lax.fori_loop(first, whole, functools.partial(one_tile, ragged=False), stats)
            if vocab_size < all_tiles * tuning.tokens:
                stats = lax.fori_loop(whole, end, functools.partial(one_tile, ragged=True), stats)
            for out_gmem, value in zip(outputs, stats, strict=True):
                out_gmem[split, rows] = value
            if kept:
                plgpu.wait_smem_to_gmem(0)

        produce = functools.partial(_stream, ring, hidden_gmem, head_gmem, block * block_rows, first, end, tuning)
        is_wanted = kept is None or kept.stale is None or kept.stale[mosaic.axis_index("rows")] != 0
        pl.when(is_wanted)(lambda: mosaic.specialise(_CONSUMERS, produce, consume))

    # A stage holds the block's hidden states above a tile of the head.
    stages = mosaic.swizzled((tuning.stages, block_rows + tuning.tokens, _DEPTH), head.dtype)
    ring = Ring.scratch(stages, readers=_CONSUMERS, copies=2, peers="peer" if clustered else None)
    per_split: Any = jax.ShapeDtypeStruct((splits, count), jnp.float32)
    values = jax.ShapeDtypeStruct((count, len(head)), head.dtype) if kept and kept.values is None else None
    return mosaic.launch(
        body,
        name="softmax_head" if kept else "greedy_token" if targets is None else "token_logprobs",
        interpret=interpret,
        params={"approx_math": True},
        out_type=(_RowStats(per_split, per_split, per_split), values),
        scratch_types=(ring, mosaic.swizzled((_CONSUMERS, 2, tuning.rows, _PIECE), head.dtype) if kept else None),
        # Rows vary fastest, so the blocks that run together read the same part of the head.
        grid=(splits, count // (block_rows * tuning.cluster)),
        grid_names=("split", "rows"),
        cluster=(tuning.cluster,) * clustered,
        cluster_names=("peer",) * clustered,
        num_threads=_CONSUMERS + 1,
        thread_name="warpgroup",
    )(hidden, head, targets, kept)


def _stream(
    ring: Ring, hidden_gmem: Ref, head_gmem: Ref, row: jax.Array, first: jax.Array, end: jax.Array, tuning: Tuning
) -> None:
    """The producer: copies the operands of tiles `first` up to `end`, each stage as soon as it is released."""
    steps = head_gmem.shape[1] // _DEPTH
    total, block_rows = (end - first) * steps, _CONSUMERS * tuning.rows

    @pl.loop(0, total)
    def _(step: jax.Array) -> None:
        tokens = pl.ds((first + mosaic.div(step, steps)) * tuning.tokens, tuning.tokens)
        depth = pl.ds(mosaic.rem(step, steps) * _DEPTH, _DEPTH)
        sources = hidden_gmem.at[pl.ds(row, block_rows), depth], head_gmem.at[tokens, depth]
        ring.load(step, *sources, peers="peer" if tuning.cluster > 1 else None)

    ring.drain(total)  # A block must also outlive its peer's last arrivals on its barriers.


def _fold(
    stats: _RowStats, logits: jax.Array, columns: jax.Array, first_id: jax.Array, targets: jax.Array | None
) -> tuple[_RowStats, jax.Array]:
    """Also returns exp(logits - the new maximum)."""
    row_max = jnp.maximum(stats.row_max, logits.max(1))
    gaps = logits - along_rows(row_max, logits.shape)
    exponentials = jnp.exp2(gaps * LOG2_E)
    row_sum = stats.row_sum * jnp.exp2((stats.row_max - row_max) * LOG2_E) + exponentials.sum(1)
    if targets is None:
        column = jnp.where(gaps < 0, logits.shape[1], columns).min(1)
        picked = jnp.where(row_max > stats.row_max, (first_id + column).astype(jnp.float32), stats.picked)
    else:
        picked = stats.picked + jnp.where(columns == along_rows(targets - first_id, logits.shape), logits, 0).sum(1)
    return _RowStats(row_max, row_sum, picked), exponentials


def _store(tile: jax.Array, factors: jax.Array, smem: Ref, gmem: Ref, left: jax.Array) -> None:
    """Writes each row times its factor, a piece at a time, through the two buffers that fit beside the ring."""
    for piece in range(tile.shape[1] // _PIECE):
        values = tile[:, piece * _PIECE : (piece + 1) * _PIECE] * along_rows(factors, smem.shape[1:])
        plgpu.wait_smem_to_gmem(1 if piece else 0, wait_read_only=True)
        smem[piece % 2] = values.astype(smem.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem.at[piece % 2], gmem.at[:, pl.ds(left + piece * _PIECE, _PIECE)])
