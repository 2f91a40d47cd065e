"""Attention in plain jax.numpy: the definition that the kernels answer to, and the arguments that they all take."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

type Window = tuple[int | None, int | None]

_MOST_SCORES = 2**27  # that are held at once: 512 MiB of float32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    """(q [B, Tq, H, D], k, v [B, Tk, K, D]), or a fused (qkv [B, T, H + 2K, D],), which the kernels read as it is."""

    arrays: tuple[jax.Array, ...]
    heads: int = dataclasses.field(metadata={"static": True})
    kv_heads: int = dataclasses.field(metadata={"static": True})

    @property
    def fused(self) -> bool:
        return len(self.arrays) == 1

    @property
    def sources(self) -> tuple[jax.Array, ...]:
        """The array in which each of q, k and v lies."""
        return self.arrays * 3 if self.fused else self.arrays

    @property
    def first_heads(self) -> tuple[int, int, int]:
        """The head of its source at which each of q, k and v begins."""
        return (0, self.heads, self.heads + self.kv_heads) if self.fused else (0, 0, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """What hides keys from queries. Causal is a right window of 0."""

    q_lengths: jax.Array  # int32 [B], from 0 to Tq
    kv_lengths: jax.Array  # int32 [B], from 0 to Tk
    segment_ids: jax.Array | None  # int32 [B, T]
    window: Window = dataclasses.field(metadata={"static": True})
    # The window lines the first query up with the first key. Otherwise it lines up the last live ones.
    top_left: bool = dataclasses.field(default=False, metadata={"static": True})

    def transposed(self) -> "Mask":
        """The same mask, with the keys in the queries' place."""
        return Mask(self.kv_lengths, self.q_lengths, self.segment_ids, self.window[::-1], self.top_left)


class Descales(NamedTuple):
    """What turns fp8 operands back into the values that they stand for. Each is float32 [B, H]."""

    scores: jax.Array  # q's scale times k's
    values: jax.Array


class Result(NamedTuple):
    out: jax.Array  # [B, Tq, H, D]; zero for a query that is padding or sees no key
    lse: jax.Array | None  # float32 [B, H, Tq]: the natural log of the sum of exp(score); -inf for such a query


def attention(
    operands: Operands, mask: Mask, descales: Descales | None, *, scale: float, with_lse: bool, out_dtype: DTypeLike
) -> Result:
    """If all the scores would take much memory, it takes the queries a block at a time."""
    arrays = jnp.split(operands.arrays[0], operands.first_heads[1:], axis=2) if operands.fused else operands.arrays
    # bfloat16 holds every fp8 value, and the small weights of a long row, which fp8 does not.
    q, k, v = (a.astype(jnp.bfloat16) if a.dtype.itemsize == 1 else a for a in arrays)
    (batch, queries, heads, _), (_, keys, kv_heads, _), (left, right) = q.shape, k.shape, mask.window
    live_keys = jnp.arange(keys) < mask.kv_lengths[:, None]
    # Padding may hold NaN, which a zero weight would not cancel.
    k, v = (jnp.repeat(jnp.where(live_keys[:, :, None, None], a, 0), heads // kv_heads, axis=2) for a in (k, v))

    def attend(index: jax.Array, q: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Some queries [B, n, H, D] and their indices [n] -> (out [B, n, H, D], lse [B, n, H])."""
        live = index < mask.q_lengths[:, None]
        position = index + (0 if mask.top_left else mask.kv_lengths[:, None] - mask.q_lengths[:, None])
        visible, distance = live[:, :, None] & live_keys[:, None], position[..., None] - jnp.arange(keys)
        if left is not None:
            visible &= distance <= left
        if right is not None:
            visible &= distance >= -right
        if mask.segment_ids is not None:
            visible &= mask.segment_ids[:, index, None] == mask.segment_ids[:, None]
        visible = visible[:, None]

        scores = _product("bqhd,bkhd->bhqk", jnp.where(live[:, :, None, None], q, 0), k) * scale
        if descales is not None:
            scores *= descales.scores[:, :, None, None]
        scores = jnp.where(visible, scores, jnp.finfo(scores.dtype).min)
        out = _product("bhqk,bkhd->bqhd", jnp.where(visible, jax.nn.softmax(scores), 0).astype(v.dtype), v)
        if descales is not None:
            out *= descales.values[:, None, :, None]
        lse = jnp.where(visible.any(-1), jax.nn.logsumexp(scores, axis=-1), -jnp.inf)
        return out.astype(out_dtype), lse.swapaxes(1, 2)

    if queries <= (block := max(_MOST_SCORES // max(batch * heads * keys, 1), 1)):
        out, lse = attend(jnp.arange(queries), q)
    else:
        indices = jnp.arange(queries + -queries % block).reshape(-1, block)  # those past the end are not live
        blocks = jax.lax.map(jax.checkpoint(lambda index: attend(index, q[:, index])), indices)
        out, lse = (jax.lax.collapse(a.swapaxes(0, 1), 1, 3)[:, :queries] for a in blocks)
    return Result(out, lse.swapaxes(1, 2) if with_lse else None)


def _product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a, b, precision="highest", preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))
