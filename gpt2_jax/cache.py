"""The KV cache: an immutable pytree of every layer's keys and values."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from gpt2_jax.dtypes import check_dtype
from gpt2_jax.inputs import concrete
from gpt2_jax.model import GPT2


def _slots(max_length: int) -> int:
    """A swizzled TMA moves 8 rows at a time."""
    return -(-max_length // 8) * 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """What attention remembers of each row's tokens. Only `lengths` and `max_length` are public.

    The layers share one array, so that a kernel can index them, and each head's keys are contiguous.
    """

    keys: jax.Array  # [layers, B, heads, max_length rounded up, dim]
    values: jax.Array
    lengths: jax.Array  # [B]: the tokens that each row holds. Later slots may hold anything.
    max_length: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls, model: GPT2, batch_size: int, max_length: int | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """An empty cache, by default as long as the model's context and in the model's dtype."""
        config = model.config
        if max_length is None:
            max_length = config.n_positions
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        if not 1 <= max_length <= config.n_positions:
            raise ValueError(f"max_length must be from 1 to the context of {config.n_positions}, got {max_length}")
        shape = (config.n_layer, batch_size, config.n_head, _slots(max_length), config.head_dim)
        dtype = model.dtype if dtype is None else check_dtype(dtype)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(batch_size, jnp.int32), max_length)

    def next_slots(self) -> jax.Array:
        """Where each row's next token goes. For a full row that is past the arrays' end, which the kernels refuse."""
        slots = self.keys.shape[3]
        return (
            self.lengths if slots == self.max_length else jnp.where(self.lengths < self.max_length, self.lengths, slots)
        )

    def holding(self, keys: jax.Array, values: jax.Array, lengths: jax.Array) -> Self:
        return type(self)(keys, values, lengths, self.max_length)

    def with_lengths(self, lengths: jax.Array) -> Self:
        """The same cache, with each row cut back to `lengths`. Nothing is copied."""
        return dataclasses.replace(self, lengths=lengths)

    def take_rows(self, rows: jax.Array) -> Self:
        """A cache whose row i is this one's row `rows[i]`."""
        return self.holding(self.keys[:, rows], self.values[:, rows], self.lengths[rows])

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
