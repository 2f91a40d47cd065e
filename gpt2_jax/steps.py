"""The model against a cache: many tokens at once (prefill), or one a row (a decode step)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import pallas_kernels as ops
from gpt2_jax import persistent
from gpt2_jax.cache import KVCache, as_floats, written
from gpt2_jax.inputs import concrete, token_batch
from gpt2_jax.model import GPT2
from pallas_kernels.backend import Preferred
from pallas_kernels.decode_step import Stack
from pallas_kernels.packed import Int8Matrix


class Prediction(NamedTuple):
    """What the model says of each row's next token. XLA computes only the fields that are used."""

    logits: jax.Array  # [B, vocab_size]
    normaliser: jax.Array  # [B]: their log-sum-exp
    best: jax.Array  # [B]: the first id with the largest logit
    best_logprob: jax.Array  # [B]
    timed_out: Any = False  # the persistent kernel gave up, and the rest is garbage

    @classmethod
    def from_logits(cls, logits: jax.Array) -> "Prediction":
        normaliser = jax.nn.logsumexp(logits, axis=1)
        return cls(logits, normaliser, jax.lax.argmax(logits, 1, jnp.int32), logits.max(1) - normaliser)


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
    # Inside a caller's jit, stacking the parameters for one step would cost more than the persistent kernel saves.
    stack = persistent.stack_for(model, len(tokens), cache) if concrete(model.stored_head, tokens, cache) else None
    logits, timed_out, cache = _STEP[donate](model, stack, tokens[:, 0], cache)
    if stack is not None and concrete(timed_out) and timed_out:
        raise TimeoutError(persistent.TIMED_OUT)
    return logits, cache


def fill(
    model: GPT2, tokens: jax.Array, cache: KVCache, lengths: jax.Array, *, empty: bool = False
) -> tuple[jax.Array, KVCache]:
    """`prefill` without its checks or its jit. `empty` promises an empty cache, which then need not be read."""
    keys, values, start = cache.keys, cache.values, cache.lengths
    total = start + lengths

    def attend(layer: int, qkv: jax.Array) -> jax.Array:
        nonlocal keys, values
        q, k, v = jnp.split(qkv, 3, axis=2)
        if empty:
            slots = (layer, slice(None), slice(None), slice(min(tokens.shape[1], cache.max_length)))
            keys, values = (
                written(old, slots, new[:, : cache.max_length].swapaxes(1, 2)) for old, new in ((keys, k), (values, v))
            )
            return model.attend(layer, qkv, lengths=lengths)
        rows = jnp.arange(tokens.shape[0])[:, None]
        slots_at = (layer, rows, slice(None), start[:, None] + jnp.arange(tokens.shape[1]))
        keys, values = written(keys, slots_at, k), written(values, slots_at, v)
        k, v = (as_floats(part, layer, q.dtype).swapaxes(1, 2) for part in (keys, values))
        return ops.attention(
            *(q.astype(k.dtype), k, v),
            window=(model.window, 0),
            scale=model.config.attention_scale(layer),
            q_lengths=lengths,
            kv_lengths=total,
            backend=model.backend,
        ).astype(qkv.dtype)

    x = model.transform(tokens, start, lengths, attend)
    last = jnp.take_along_axis(x, lengths[:, None, None] - 1, axis=1)[:, 0]
    valid = (lengths > 0) & (total <= cache.max_length)
    return model.logits(model.ln_f(jnp.where(valid[:, None], last, jnp.nan))), cache.holding(keys, values, total)


def advance(model: GPT2, stack: Stack | None, token: jax.Array, cache: KVCache) -> tuple[Prediction, KVCache]:
    """`decode_step` without its checks or its jit: one kernel if there is a `stack`, and otherwise an op at a time."""
    if stack is not None:
        step = persistent.step(model, stack, token, cache)
        prediction = Prediction(step.logits, step.normaliser, step.token, step.logprob, step.timed_out)
        return prediction, cache.holding(step.keys, step.values, cache.lengths + 1)
    keys, values, slots = cache.keys, cache.values, cache.next_slots()
    is_quantized = isinstance(keys, ops.QuantizedCache)  # which Triton has no kernel for

    def attend(layer: int, qkv: jax.Array) -> jax.Array:
        nonlocal keys, values
        out, keys, values = ops.decode_attention(
            *(qkv[:, 0].astype(qkv.dtype if is_quantized else cache.dtype), keys, values, slots),
            layer=layer,
            window=model.window,
            scale=model.config.attention_scale(layer),
            backend=Preferred(model.backend) if is_quantized else model.backend,
        )
        return out[:, None].astype(qkv.dtype)

    hidden = model.ln_f(model.transform(token[:, None], cache.lengths, jnp.ones_like(token), attend)[:, 0])
    prediction = Prediction.from_logits(model.logits(hidden))
    if not isinstance(model.stored_head, Int8Matrix):  # `greedy_token` writes no logits, but it needs floats
        vocab_size, backend = model.config.vocab_size, Preferred(model.backend)
        best, logprob = ops.greedy_token(hidden, model.head, vocab_size=vocab_size, backend=backend)
        prediction = prediction._replace(best=best, best_logprob=logprob)
    return prediction, cache.holding(keys, values, cache.lengths + 1)


def _step(model: GPT2, stack: Stack | None, token: jax.Array, cache: KVCache) -> tuple[jax.Array, Any, KVCache]:
    prediction, cache = advance(model, stack, token, cache)
    return jnp.where(prediction.timed_out, jnp.nan, prediction.logits), prediction.timed_out, cache


_FILL = {False: jax.jit(fill), True: jax.jit(fill, donate_argnames="cache")}
_STEP = {False: jax.jit(_step), True: jax.jit(_step, donate_argnames="cache")}
