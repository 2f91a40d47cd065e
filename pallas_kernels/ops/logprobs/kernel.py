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
from pallas_kernels.common.mosaic import LOG2_E, PER_ROW, TILE, Ref, along_rows
from pallas_kernels.common.ring import Ring

_CONSUMERS = 2
_DEPTH = 64  # columns of both operands in a stage: one 128-byte swizzle
_PIECE = 64  # columns of exponentials that leave together
# Kept exponentials are at most this, not 1, or float16 would flush those of unlikely tokens to zero.
_SCALE = 2.0**14


@dataclasses.dataclass(frozen=True)
class Tuning:
    rows: int = 64  # of one consumer
    tokens: int = 256  # of the vocabulary, in one tile
    stages: int = 4
    cluster: int = 2  # blocks that fetch each tile of the head from L2 once between them
    splits: int | None = None  # blocks that share the vocabulary of one row; None fills the card


_TUNING = Tuning()


class _RowStats(NamedTuple):
    """The state of a row's online softmax."""

    row_max: jax.Array
    row_sum: jax.Array  # of exp(logit - row_max)
    picked: jax.Array  # the target's logit, or 0 until it comes; with no target, the first id that has the maximum


class Exponentials(NamedTuple):
    """All the logits in 16 bits, for a gradient. The logits themselves, near -90, would keep too few digits."""

    values: Ref  # [N, padded vocabulary]: _SCALE exp(logit - its tile's shift)
    shifts: Ref  # [tiles, N]: the row's largest logit when the tile was done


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


def softmax(
    hidden: jax.Array, head: jax.Array, targets: jax.Array, *, vocab_size: int, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """(`token_logprobs`'s logprobs [N], every probability [N, padded vocabulary]).

    The second is an elementwise function of 16-bit numbers, for XLA to fuse into its use. Its padding is garbage.
    """
    stats, (values, shifts) = _row_stats(hidden, head, targets, vocab_size, _TUNING, interpret, keep=True)
    shifted, log_sum = _merge(stats, targets, vocab_size)
    factors = lax.optimization_barrier(jnp.exp(shifts[:, : len(hidden)] - stats.row_max.max(0) - log_sum).T / _SCALE)
    return shifted - log_sum, values[: len(hidden)] * jnp.repeat(factors, _TUNING.tokens, axis=1)[:, : len(head)]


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
    keep: bool = False,
) -> tuple[_RowStats, Any]:  # fmt: skip
    """Fits the tuning to the shapes, and runs the kernel. Gives fields [splits, N] and, with `keep`, `Exponentials`."""
    count, block_rows = len(hidden), _CONSUMERS * tuning.rows
    cluster = tuning.cluster if count > block_rows else 1
    multiple, tokens = cluster * block_rows, min(tuning.tokens, len(head))
    splits = tuning.splits or _fastest_splits(pl.cdiv(count, multiple) * cluster, pl.cdiv(vocab_size, tokens))
    tuning = dataclasses.replace(tuning, tokens=tokens, cluster=cluster, splits=splits)
    hidden = mosaic.pad_to_multiples(hidden, multiple, 1)
    targets = None if targets is None else mosaic.pad_to_multiples(targets, multiple)
    stats, kept = _launch(hidden, head, targets, vocab_size, splits, tuning, interpret, keep)
    return _RowStats(*(part[:, :count] for part in stats)), kept


def _fastest_splits(row_blocks: int, tiles: int) -> int:
    """Few rows leave multiprocessors idle unless they share out the vocabulary. Starting a block costs about a tile."""
    return min(range(1, tiles + 1), key=lambda n: pl.cdiv(row_blocks * n, sm_count()) * (pl.cdiv(tiles, n) + 1))


def _launch(
    hidden: jax.Array,
    head: jax.Array,
    targets: jax.Array | None,
    vocab_size: int,
    splits: int,
    tuning: Tuning,
    interpret: bool,
    keep: bool,
) -> tuple[_RowStats, Exponentials | None]:
    count, width = hidden.shape
    block_rows, tiles, steps = _CONSUMERS * tuning.rows, pl.cdiv(vocab_size, tuning.tokens), width // _DEPTH
    clustered = tuning.cluster > 1

    def body(hidden_gmem: Ref, head_gmem: Ref, targets_gmem: Ref, *refs: Ref) -> None:
        outputs, kept, ring, pieces_smem = refs
        block = lax.axis_index("rows") * tuning.cluster + (lax.axis_index("peer") if clustered else 0)
        split, role = lax.axis_index("split"), lax.axis_index("warpgroup")
        first, end = mosaic.div(split * tiles, splits), mosaic.div((split + 1) * tiles, splits)

        def consume() -> None:
            rows = pl.ds(block * block_rows + role * tuning.rows, tuning.rows)
            wanted = None if targets is None else plgpu.load(targets_gmem.at[rows], layout=PER_ROW, optimized=False)

            def one_tile(tile: jax.Array, stats: _RowStats, *, ragged: bool) -> _RowStats:
                start, mine = (tile - first) * steps, pl.ds(role * tuning.rows, tuning.rows)
                logits = ring.matmul(start, steps, mine, pl.ds(block_rows, tuning.tokens))
                columns = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=TILE)
                if ragged:
                    logits = jnp.where(columns < vocab_size % tuning.tokens, logits, -jnp.inf)
                stats, exponentials = _fold(stats, logits, columns, tile * tuning.tokens, wanted)
                if keep:
                    kept.shifts[tile, rows] = stats.row_max
                    _store(exponentials, pieces_smem.at[role], kept.values, rows, tile * tuning.tokens)
                return stats

            stats = _RowStats(*(mosaic.filled((tuning.rows,), start, PER_ROW) for start in (-jnp.inf, 0, 0)))
            # Only the vocabulary's last tile can hold padding, so only it pays for a mask.
            whole = jnp.minimum(end, vocab_size // tuning.tokens)
            stats = lax.fori_loop(first, whole, functools.partial(one_tile, ragged=False), stats)
            if vocab_size % tuning.tokens:
                stats = lax.fori_loop(whole, end, functools.partial(one_tile, ragged=True), stats)
            for out_gmem, value in zip(outputs, stats, strict=True):
                out_gmem[split, rows] = value
            if keep:
                plgpu.wait_smem_to_gmem(0)

        produce = functools.partial(_stream, ring, hidden_gmem, head_gmem, block * block_rows, first, end, tuning)
        mosaic.specialise(_CONSUMERS, produce, consume)

    # A stage holds the block's hidden states above a tile of the head.
    stages = mosaic.swizzled((tuning.stages, block_rows + tuning.tokens, _DEPTH), head.dtype)
    ring = Ring.scratch(stages, readers=_CONSUMERS, copies=2, peers="peer" if clustered else None)
    per_split: Any = jax.ShapeDtypeStruct((splits, count), jnp.float32)
    exponentials = Exponentials(
        jax.ShapeDtypeStruct((count, len(head)), head.dtype),
        jax.ShapeDtypeStruct((pl.cdiv(len(head), tuning.tokens), count), jnp.float32),
    )
    return mosaic.launch(
        body,
        name="softmax_head" if keep else "greedy_token" if targets is None else "token_logprobs",
        interpret=interpret,
        params={"approx_math": True},
        out_type=(_RowStats(per_split, per_split, per_split), exponentials if keep else None),
        scratch_types=(ring, mosaic.swizzled((_CONSUMERS, 2, tuning.rows, _PIECE), head.dtype) if keep else None),
        # Rows vary fastest, so the blocks that run together read the same part of the head.
        grid=(splits, count // (block_rows * tuning.cluster)),
        grid_names=("split", "rows"),
        cluster=(tuning.cluster,) * clustered,
        cluster_names=("peer",) * clustered,
        num_threads=_CONSUMERS + 1,
        thread_name="warpgroup",
    )(hidden, head, targets)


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


def _store(exponentials: jax.Array, smem: Ref, gmem: Ref, rows: Any, left: jax.Array) -> None:
    """Writes a tile a piece at a time, through the two buffers that fit beside the ring."""
    pieces = exponentials.shape[1] // _PIECE
    for piece in range(pieces):
        values = exponentials[:, piece * _PIECE : (piece + 1) * _PIECE] * _SCALE
        plgpu.wait_smem_to_gmem(1 if piece else 0, wait_read_only=True)
        smem[piece % 2] = values.astype(smem.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem.at[piece % 2], gmem.at[rows, pl.ds(left + piece * _PIECE, _PIECE)])
