"""How the work is cut up: the shape of a block's buffers, and the splits of each row's keys."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backend import sm_count

CHUNK = 64  # Dims are padded to a multiple of this in shared memory. TMA supplies the zeros.
_SHARED_BYTES = 227 * 1024
# Joining the splits takes another launch, which costs about as much as streaming this many keys.
_SHORTEST_SPLIT = 512


@dataclasses.dataclass(frozen=True)
class Tuning:
    block_kv: int
    stages: int
    splits: int  # the most that a row may have
    wanted_blocks: int  # that fill the card


def padded(dim: int) -> int:
    return pl.cdiv(dim, CHUNK) * CHUNK


def tuning_for(heads: int, group: int, dim: int, bits: int, reach: int) -> Tuning:
    """For `heads` key heads in all the rows, each with `group` queries that see at most `reach` keys."""
    width = padded(dim)
    # Instructions bound a quantised cache, and a long block shares those that start its copies among more keys.
    block_kv = 128 if bits < 16 else 32 if group == 1 and width > 128 else 64
    stage_bytes = 2 * block_kv * width * bits // 8
    if heads < 2 * sm_count():
        stages = 4 if stage_bytes <= 32 * 1024 else 2
        return Tuning(block_kv, stages, max(1, min(4 * sm_count() // heads, reach // _SHORTEST_SPLIT)), sm_count())
    # Many small blocks an SM hide each other's latency. Only a row that is far longer than the rest needs splits.
    resident = sm_count() * max(1, _SHARED_BYTES // (3 * stage_bytes))
    stages = 3 if (group, width, bits) == (1, CHUNK, 16) else 2  # measured on an H100, with pages and without
    return Tuning(block_kv, stages, max(1, min(8 * resident // heads, reach // (4 * _SHORTEST_SPLIT))), resident)


def grain(tuning: Tuning, bits: int, page_size: int | None) -> int:
    """What a block's first token is a multiple of: no copy may leave its page, or start inside 16 bytes of ranges."""
    if page_size is not None:
        return math.gcd(tuning.block_kv, page_size)
    return 1 if bits == 16 else 4


def keys_per_split(live: jax.Array, kv_heads: int, tuning: Tuning) -> jax.Array:
    """live [B], the keys that each row reads -> [B], in whole blocks.

    Every split gets about an equal part of the batch's keys, so a long row has many and a short row has one.
    """
    fair = jnp.maximum(live.sum(dtype=jnp.float32) * (kv_heads / tuning.wanted_blocks), _SHORTEST_SPLIT / 2)
    parts = jnp.clip((live / fair).astype(jnp.int32), 1, tuning.splits)
    return jnp.maximum(-(-live // (parts * tuning.block_kv)), 1) * tuning.block_kv
