"""The KV cache: an immutable pytree of every layer's keys and values."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from gpt2_jax.dtypes import BITS, check_cache_dtype
from gpt2_jax.inputs import concrete
from gpt2_jax.model import GPT2
from pallas_kernels.decode_attention.quantized import Cache, QuantizedCache


def _slots(max_length: int) -> int:
    """A swizzled TMA moves 8 rows at a time."""
    return -(-max_length // 8) * 8


def default_dtype(model: GPT2) -> np.dtype:
    return model.dtype if model.cache_dtype is None else model.cache_dtype


def bytes_per_token(model: GPT2) -> int:
    """Of the keys and values in every layer. A quantised vector has four bytes of range beside its codes."""
    config, dtype = model.config, default_dtype(model)
    vector = config.head_dim * BITS[dtype.name] // 8 + 4 if dtype.name in BITS else config.head_dim * dtype.itemsize
    return 2 * config.n_layer * config.n_head * vector


def as_floats(cache: Cache, layer: int, dtype: DTypeLike) -> jax.Array:
    """One layer [B, heads, slots, dim]. If it is quantised, it is given in `dtype`."""
    part = jax.tree.map(lambda array: array[layer], cache)
    return part.dequantize(dtype) if isinstance(part, QuantizedCache) else part


def written(cache: Cache, slots: tuple[Any, ...], new: jax.Array) -> Cache:
    """The cache with vectors [..., dim] at `slots`, an index into its other axes. Those out of range are dropped."""
    rounded = QuantizedCache.of(new, bits=cache.bits) if isinstance(cache, QuantizedCache) else new.astype(cache.dtype)
    return jax.tree.map(lambda old, part: old.at[slots].set(part, mode="drop"), cache, rounded)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """What attention remembers of each row's tokens. Only `lengths` and `max_length` are public.

    The layers share one array, so that a kernel can index them, and each head's keys are contiguous.
    """

    keys: Cache  # [layers, B, heads, max_length rounded up, dim]
    values: Cache
    lengths: jax.Array  # [B]: the tokens that each row holds. Later slots may hold anything.
    max_length: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls, model: GPT2, batch_size: int, max_length: int | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """An empty cache, by default as long as the model's context and in the model's `cache_dtype`."""
        config = model.config
        if max_length is None:
            max_length = config.n_positions
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        if not 1 <= max_length <= config.n_positions:
            raise ValueError(f"max_length must be from 1 to the context of {config.n_positions}, got {max_length}")
        shape = (config.n_layer, batch_size, config.n_head, _slots(max_length), config.head_dim)
        dtype = default_dtype(model) if dtype is None else check_cache_dtype(dtype)
        keys, values = (
            QuantizedCache.zeros(shape, bits=BITS[dtype.name]) if dtype.name in BITS else jnp.zeros(shape, dtype)
            for _ in range(2)
        )
        return cls(keys, values, jnp.zeros(batch_size, jnp.int32), max_length)

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(f"int{self.keys.bits}") if isinstance(self.keys, QuantizedCache) else self.keys.dtype

    def next_slots(self) -> jax.Array:
        """Where each row's next token goes. For a full row that is past the arrays' end, which the kernels refuse."""
        slots = self.keys.shape[3]
        return (
            self.lengths if slots == self.max_length else jnp.where(self.lengths < self.max_length, self.lengths, slots)
        )

    def holding(self, keys: Cache, values: Cache, lengths: jax.Array) -> Self:
        return type(self)(keys, values, lengths, self.max_length)

    def with_lengths(self, lengths: jax.Array) -> Self:
        """The same cache, with each row cut back to `lengths`. Nothing is copied."""
        return dataclasses.replace(self, lengths=lengths)

    def take_rows(self, rows: jax.Array) -> Self:
        """A cache whose row i is this one's row `rows[i]`."""
        keys, values = jax.tree.map(lambda array: array[:, rows], (self.keys, self.values))
        return self.holding(keys, values, self.lengths[rows])

    def check_fits(self, model: GPT2, batch_size: int, added: ArrayLike) -> None:
        """Raises ValueError unless the cache is for this model and batch, with room for `added` tokens a row."""
        config = model.config
        wanted = (config.n_layer, batch_size, config.n_head, _slots(self.max_length), config.head_dim)
        if self.keys.shape != wanted:
            raise ValueError(
                f"the cache has shape {self.keys.shape}, but this model and a batch of {batch_size} need {wanted}:"
                f" make it with KVCache.create(model, {batch_size})"
            )
        if concrete(self.lengths, added):
            needed = int((np.asarray(self.lengths) + np.asarray(added)).max())
            if needed > self.max_length:
                raise ValueError(
                    f"a row would hold {needed} tokens, but the cache has room for {self.max_length}: pass fewer"
                    f" tokens, or create it with a larger max_length (at most {config.n_positions})"
                )
