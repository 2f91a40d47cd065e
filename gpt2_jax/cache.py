"""The KV cache: an immutable pytree of every layer's keys and values, and attention that reads and extends it."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import pallas_kernels as ops
from gpt2_jax.checks import check_integer
from gpt2_jax.models import Model
from gpt2_jax.models.dtypes import BITS, check_cache_dtype
from gpt2_jax.models.inputs import concrete, without_padding
from gpt2_jax.models.model import Attend
from pallas_kernels.common.backend import Preferred
from pallas_kernels.common.mosaic import pad_to_multiples
from pallas_kernels.ops.decode_attention import Cache, QuantizedCache
from pallas_kernels.ops.decode_attention.quantized import written

_LONGEST_DEFAULT = 4096  # A whole context of 131,072 would take gigabytes a row.


def default_dtype(model: Model) -> np.dtype:
    return model.dtype if model.cache_dtype is None else model.cache_dtype


def bytes_per_token(model: Model) -> int:
    """Of the keys and values in every layer. A quantised vector has four bytes of range beside its codes."""
    (layers, _, heads, _, dim), dtype = _shape(model, 1, 1), default_dtype(model)
    return 2 * layers * heads * (dim * BITS[dtype.name] // 8 + 4 if dtype.name in BITS else dim * dtype.itemsize)


def _shape(model: Model, batch_size: int, max_length: int) -> tuple[int, ...]:
    slots = -(-max_length // 8) * 8  # a swizzled TMA moves 8 rows at a time
    return len(model.h), batch_size, model.config.num_key_value_heads, slots, model.config.head_dim


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """What attention remembers of each row's tokens. Only `lengths` and `max_length` are public.

    The layers share one array, so that a kernel can index them, and each head's keys are contiguous.
    """

    keys: Cache  # [layers, B, kv_heads, max_length rounded up, dim]
    values: Cache
    lengths: jax.Array  # [B]: the tokens that each row holds. Later slots may hold anything.
    max_length: int = dataclasses.field(metadata={"static": True})
    # [B, pages a row], if the arrays are a pool [layers, pages, kv_heads, page_size, dim], which is only for `decode`.
    page_table: jax.Array | None = None

    @classmethod
    def create(
        cls, model: Model, batch_size: int, max_length: int | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """An empty cache, by default in the model's `cache_dtype` and as long as its context, up to 4,096 tokens."""
        context = model.config.max_position_embeddings
        max_length = check_integer(
            "max_length", min(context, _LONGEST_DEFAULT) if max_length is None else max_length, 1, context
        )
        shape = _shape(model, check_integer("batch_size", batch_size, 1), max_length)
        dtype = default_dtype(model) if dtype is None else check_cache_dtype(dtype)
        return cls(_zeros(shape, dtype), _zeros(shape, dtype), jnp.zeros(batch_size, jnp.int32), max_length)

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(f"int{self.keys.bits}") if isinstance(self.keys, QuantizedCache) else self.keys.dtype

    def next_slots(self) -> jax.Array:
        """Where each row's next token goes. For a full row that is past the arrays' end, which the kernels refuse."""
        slots = self.keys.shape[3] * (1 if self.page_table is None else self.page_table.shape[1])
        return (
            self.lengths if slots == self.max_length else jnp.where(self.lengths < self.max_length, self.lengths, slots)
        )

    def holding(self, keys: Cache, values: Cache, lengths: jax.Array) -> Self:
        return dataclasses.replace(self, keys=keys, values=values, lengths=lengths)

    def with_lengths(self, lengths: jax.Array) -> Self:
        """The same cache, with each row cut back to `lengths`. Nothing is copied."""
        return dataclasses.replace(self, lengths=lengths)

    def only(self, rows: jax.Array) -> Self:
        """The same pool, where the rows outside this mask [B] have no token and no page, and cost next to nothing."""
        assert self.page_table is not None
        table = jnp.where(rows[:, None], self.page_table, -1)
        return dataclasses.replace(self, lengths=self.lengths * rows, page_table=table)

    def take_rows(self, rows: jax.Array) -> Self:
        """A cache whose row i is this one's row `rows[i]`."""
        keys, values = jax.tree.map(lambda array: array[:, rows], (self.keys, self.values))
        return self.holding(keys, values, self.lengths[rows])

    def check_fits(self, model: Model, batch_size: int, added: ArrayLike) -> None:
        """Raises ValueError unless the cache is for this model and batch, with room for `added` tokens a row."""
        wanted = _shape(model, batch_size, self.max_length)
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
                    f" tokens, or create it with a larger max_length (at most {model.config.max_position_embeddings})"
                )

    def prefill(
        self, model: Model, inputs: jax.Array, lengths: jax.Array, *, empty: bool = False
    ) -> tuple[jax.Array, Self]:
        """The forward pass on inputs [B, T] that follow those here. Returns its output, and the longer cache."""
        keys, values, (batch, width), total = self.keys, self.values, inputs.shape[:2], self.lengths + lengths
        positions = self.lengths[:, None] + jnp.arange(width)

        def attend_to_own(layer: int, qkv: jax.Array, scale: float) -> jax.Array:
            nonlocal keys, values
            _, k, v = (part[:, : self.max_length].swapaxes(1, 2) for part in model.split_heads(qkv))
            slots = (layer, slice(None), slice(None), slice(k.shape[2]))
            keys, values = written(keys, slots, k), written(values, slots, v)
            return model.attend(layer, qkv, scale, lengths=lengths)

        def attend_to_cache(layer: int, qkv: jax.Array, scale: float) -> jax.Array:
            nonlocal keys, values
            (q, k, v), slots = model.split_heads(qkv), (layer, jnp.arange(batch)[:, None], slice(None), positions)
            keys, values = written(keys, slots, k), written(values, slots, v)
            k, v = (_as_floats(part, layer, model.dtype).swapaxes(1, 2) for part in (keys, values))
            return ops.attention(
                *(q.astype(k.dtype), k, v),
                window=(model.attention_window, 0),
                scale=scale,
                q_lengths=lengths,
                kv_lengths=total,
                backend=model.backend,
            )

        attend = _once_a_layer(attend_to_own if empty else attend_to_cache)
        hidden = model.forward(*without_padding(inputs, positions, lengths), attend)
        return hidden, self.holding(keys, values, total)

    def decode(self, model: Model, token: jax.Array, row_multiple: int = 1) -> tuple[jax.Array, Self]:
        """The same for one token a row, [B]. The output is [B, width]. All but attention get the rows padded."""
        keys, values, slots, rows = self.keys, self.values, self.next_slots(), len(token)
        is_quantized = isinstance(keys, QuantizedCache)  # which Triton has no kernel for

        def attend(layer: int, qkv: jax.Array, scale: float) -> jax.Array:
            nonlocal keys, values
            out, keys, values = ops.decode_attention(
                *(qkv[:rows, 0].astype(model.dtype if is_quantized else self.dtype), keys, values, slots),
                layer=layer,
                page_table=self.page_table,
                window=model.attention_window,
                scale=scale,
                backend=Preferred(model.backend) if is_quantized else model.backend,
            )
            return pad_to_multiples(out, row_multiple, 1, 1)[:, None]

        ids, positions = (pad_to_multiples(array[:, None], row_multiple, 1) for array in (token, self.lengths))
        hidden = model.forward(ids, positions, _once_a_layer(attend))
        return hidden[:rows, 0], self.holding(keys, values, self.lengths + 1)


def new_pages(model: Model, pages: int, page_size: int) -> tuple[Cache, Cache]:
    """A pool of keys and one of values."""
    shape, dtype = _shape(model, pages, page_size), default_dtype(model)
    return _zeros(shape, dtype), _zeros(shape, dtype)


def fill_pages(
    model: Model, pool: tuple[Cache, Cache], tokens: jax.Array, starts: jax.Array, lengths: jax.Array, table: jax.Array
) -> tuple[jax.Array, Cache, Cache]:
    """Reads tokens [R, T <= page_size], where each row is the page of a sequence that begins at position `starts`.

    Returns the forward pass's output, and the pool. A layer writes every row's page before it attends, so a row may
    follow another in the same call.
    """
    (keys, values), size, width = pool, pool[0].shape[3], tokens.shape[1]
    pages = jnp.where(lengths > 0, table[jnp.arange(len(table)), starts // size], -1)

    def attend(layer: int, qkv: jax.Array, scale: float) -> jax.Array:
        nonlocal keys, values
        qkv = qkv.astype(model.dtype if isinstance(keys, QuantizedCache) else keys.dtype)
        qkv = pad_to_multiples(qkv, 1, size, 1, 1)  # Only attention pays for whole pages.
        q, window, backend = model.split_heads(qkv)[0], model.attention_window, Preferred(model.backend)
        keys, values = ops.write_pages(qkv, keys, values, pages, lengths, layer=layer, backend=backend)
        return ops.paged_attention(
            q, keys, values, table, starts, layer=layer, window=window, scale=scale, backend=backend
        )[:, :width]

    inputs = without_padding(tokens, starts[:, None] + jnp.arange(width), lengths)
    return model.forward(*inputs, _once_a_layer(attend)), keys, values


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> Cache:
    return QuantizedCache.zeros(shape, bits=BITS[dtype.name]) if dtype.name in BITS else jnp.zeros(shape, dtype)


def _once_a_layer(attend: Attend) -> Attend:
    used = set()

    def checked(layer: int, qkv: jax.Array, scale: float) -> jax.Array:
        if layer in used:
            raise ValueError(f"block {layer} attends twice, but the cache has one layer for it: make it two blocks")
        used.add(layer)
        return attend(layer, qkv, scale)

    return checked


def _as_floats(cache: Cache, layer: int, dtype: DTypeLike) -> jax.Array:
    """One layer [B, kv_heads, slots, dim]. If it is quantised, it is given in `dtype`."""
    part = jax.tree.map(lambda array: array[layer], cache)
    return part.dequantize(dtype) if isinstance(part, QuantizedCache) else part
