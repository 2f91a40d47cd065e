"""The model against a cache: many tokens at once (prefill), or one a row (a decode step)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import pallas_kernels as ops
from gpt2_jax.cache import KVCache
from gpt2_jax.inputs import concrete, token_batch
from gpt2_jax.model import GPT2


def prefill(
    model: GPT2, tokens: ArrayLike, cache: KVCache, lengths: ArrayLike | None = None, *, donate: bool = False
) -> tuple[jax.Array, KVCache]:
    """Appends tokens [B, T], right-padded to `lengths`, to the cache.

    Returns the float32 logits [B, vocab_size] after each row's last token, and the longer cache. With `donate`, the
    cache is updated in place and the one passed in is gone. Inside a caller's jit nothing can raise, so an id outside
    the vocabulary or a full cache gives NaN logits for that row. So does a row of no tokens, anywhere.
    """
    tokens, lengths = token_batch(model.config, tokens, lengths)
    cache.check_fits(model, tokens.shape[0], lengths)
    return _FILL[donate](model, tokens, cache, lengths)


def decode_step(model: GPT2, token: ArrayLike, cache: KVCache, *, donate: bool = False) -> tuple[jax.Array, KVCache]:
    """Appends one token a row, token [B], to the cache. The rest is as in `prefill`."""
    ids = np.asarray(token) if concrete(token) else jnp.asarray(token)
    if ids.ndim != 1:
        raise ValueError(f"token must have shape [batch], one id for each row, got {ids.shape}")
    tokens, _ = token_batch(model.config, ids[:, None], None)
    cache.check_fits(model, tokens.shape[0], 1)
    return _ADVANCE[donate](model, tokens[:, 0], cache)


def fill(
    model: GPT2, tokens: jax.Array, cache: KVCache, lengths: jax.Array, *, empty: bool = False
) -> tuple[jax.Array, KVCache]:
    """`prefill` without its checks or its jit. `empty` promises an empty cache, which then need not be read."""
    keys, values, start = cache.keys, cache.values, cache.lengths
    total = start + lengths

    def attend(layer: int, qkv: jax.Array) -> jax.Array:
        nonlocal keys, values
        q, k, v = jnp.split(qkv.astype(keys.dtype), 3, axis=2)
        if empty:
            slots = (layer, slice(None), slice(None), slice(min(tokens.shape[1], cache.max_length)))
            keys, values = (
                old.at[slots].set(new[:, : cache.max_length].swapaxes(1, 2)) for old, new in ((keys, k), (values, v))
            )
            return model.attend(layer, qkv, lengths=lengths)
        rows = jnp.arange(tokens.shape[0])[:, None]
        slots_at = (layer, rows, slice(None), start[:, None] + jnp.arange(tokens.shape[1]))
        keys, values = keys.at[slots_at].set(k, mode="drop"), values.at[slots_at].set(v, mode="drop")
        return ops.attention(
            *(q, keys[layer].swapaxes(1, 2), values[layer].swapaxes(1, 2)),
            window=(model.window, 0),
            scale=model.config.attention_scale(layer),
            q_lengths=lengths,
            kv_lengths=total,
            backend=model.backend,
        ).astype(qkv.dtype)

    x = model.transform(tokens, start, lengths, attend)
    last = jnp.take_along_axis(x, lengths[:, None, None] - 1, axis=1)[:, 0]
    valid = (lengths > 0) & (total <= cache.max_length)
    return model.logits(model.ln_f(jnp.where(valid[:, None], last, jnp.nan))), KVCache(keys, values, total)


def advance(model: GPT2, token: jax.Array, cache: KVCache) -> tuple[jax.Array, KVCache]:
    """`decode_step` without its checks or its jit."""
    keys, values = cache.keys, cache.values

    def attend(layer: int, qkv: jax.Array) -> jax.Array:
        nonlocal keys, values
        out, keys, values = ops.decode_attention(
            *(qkv[:, 0].astype(keys.dtype), keys, values, cache.lengths),
            layer=layer,
            window=model.window,
            scale=model.config.attention_scale(layer),
            backend=model.backend,
        )
        return out[:, None].astype(qkv.dtype)

    x = model.transform(token[:, None], cache.lengths, jnp.ones_like(token), attend)
    return model.logits(model.ln_f(x[:, 0])), KVCache(keys, values, cache.lengths + 1)


_FILL = {False: jax.jit(fill), True: jax.jit(fill, donate_argnames="cache")}
_ADVANCE = {False: jax.jit(advance), True: jax.jit(advance, donate_argnames="cache")}
