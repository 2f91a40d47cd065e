"""Keys or values in 8 or 4 bits. Each token of each head has a range of its own: value = code * step + low.

The kernel appends with the same three functions as `QuantizedCache.of`, so they use only what Mosaic GPU lowers.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

WORD = 32  # bits
# Exact ties are common among 16-bit inputs. Just past a half, they round up however a division's last bit falls.
_HALF = 0.5 + 2**-12


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedCache:
    """Stands for an array [..., dim] of keys or of values. Index or update its leading axes with `jax.tree.map`.

    A vector is cut into 32 / bits equal planes, and word i holds element i of each, the first plane's lowest. So one
    mask takes a whole plane out of a row of words.
    """

    codes: jax.Array  # uint32 [..., dim * bits / 32]
    ranges: jax.Array  # uint32 [..., 1]: a float16 step in the low half, and a float16 low in the high half
    bits: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def zeros(cls, shape: Sequence[int], *, bits: int) -> Self:
        words = _words(shape[-1], bits)
        return cls(jnp.zeros((*shape[:-1], words), jnp.uint32), jnp.zeros((*shape[:-1], 1), jnp.uint32), bits)

    @classmethod
    def of(cls, x: jax.Array, *, bits: int) -> Self:
        """Rounds x [..., dim], which must lie within float16's range, to the nearest codes."""
        x = jnp.asarray(x, jnp.float32)
        planes = jnp.split(x, x.shape[-1] // _words(x.shape[-1], bits), axis=-1)
        ranges = pack_range(x.min(-1, keepdims=True), x.max(-1, keepdims=True), bits)
        return cls(pack_codes(planes, *unpack_range(ranges)), ranges, bits)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * WORD // self.bits)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        shifts = jnp.arange(0, WORD, self.bits, dtype=jnp.uint32)[:, None]
        codes = (self.codes[..., None, :] >> shifts) & (2**self.bits - 1)
        step, low = unpack_range(self.ranges)
        return (codes.reshape(self.shape).astype(jnp.float32) * step + low).astype(dtype)


type Cache = jax.Array | QuantizedCache


def written[C: Cache](cache: C, slots: tuple[Any, ...], new: jax.Array) -> C:
    """The cache with vectors [..., dim] at `slots`, an index into its other axes. Those out of range are dropped."""
    rounded = QuantizedCache.of(new, bits=cache.bits) if isinstance(cache, QuantizedCache) else new.astype(cache.dtype)
    return jax.tree.map(lambda a, b: a.at[slots].set(b, mode="drop", wrap_negative_indices=False), cache, rounded)


def _words(dim: int, bits: int) -> int:
    if bits not in (8, 4):
        raise ValueError(f"a quantised cache has 8 or 4 bits, not {bits}")
    if dim == 0 or dim * bits % WORD:
        raise ValueError(f"a cache of {bits} bits needs a head dim that is a multiple of {WORD // bits}, not {dim}")
    return dim * bits // WORD


def pack_range(least: jax.Array, most: jax.Array, bits: int) -> jax.Array:
    """The word for a vector with these float32 extremes."""
    step, low = (
        lax.bitcast_convert_type(part.astype(jnp.float16), jnp.uint16).astype(jnp.uint32)
        for part in ((most - least) * (1 / (2**bits - 1)), least)
    )
    return step | (low << 16)


def unpack_range(word: jax.Array) -> list[jax.Array]:
    """The step and the low, in float32."""
    halves = word.astype(jnp.uint16), (word >> 16).astype(jnp.uint16)
    return [lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32) for half in halves]


def pack_codes(planes: Sequence[jax.Array], step: jax.Array, low: jax.Array) -> jax.Array:
    """A vector's float32 planes -> its words."""
    bits, inverse = WORD // len(planes), 1 / jnp.maximum(step, 2**-24)  # a constant vector has no step
    codes = (jnp.clip((plane - low) * inverse + _HALF, 0, 2**bits - 1).astype(jnp.uint32) for plane in planes)
    return functools.reduce(operator.or_, (code << (index * bits) for index, code in enumerate(codes)))
