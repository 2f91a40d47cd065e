"""The rules that change logits before a token is chosen: penalties, then bans.

Each rule keeps a running summary of the row, so a step never rescans the sequence. Sequences are held newest first,
which makes "the last n tokens" the same slice in every row of a ragged batch.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gpt2_jax.decoding.sampling import PAD, Sampling


class Memory(NamedTuple):
    """What the rules remember of each row, prompt included. A field that no rule reads is None."""

    history: Any  # [B, H]: the ids, newest first, then PAD
    counts: Any  # [B, V]: how often each id occurs in the penalty window
    echoes: Any  # [B, H]: how many of the newest ids equal, in order, those just older than history[i]


def newest_first(tokens: jax.Array, lengths: jax.Array, width: int) -> jax.Array:
    """Right-padded tokens [B, T] -> a history [B, width]."""
    source = lengths[:, None] - 1 - jnp.arange(width)
    return jnp.where(source >= 0, jnp.take_along_axis(tokens, source, axis=1, mode="clip"), PAD)


def matches(recent: jax.Array, patterns: jax.Array) -> jax.Array:
    """Whether recent [..., any width] starts with each of patterns [count, length], where PAD matches anything."""
    length = patterns.shape[1]
    missing = [(0, 0)] * (recent.ndim - 1) + [(0, max(length - recent.shape[-1], 0))]
    recent = jnp.pad(recent[..., :length], missing, constant_values=PAD)
    return ((recent[..., None, :] == patterns) | (patterns == PAD)).all(-1)


def remember_prompt(sampling: Sampling, history: jax.Array, vocab_size: int) -> Memory:
    batch, width = history.shape
    ages = jnp.arange(width)
    counts = echoes = None
    if any(x is not None for x in (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)):
        counted = history != PAD
        if sampling.penalty_window is not None:
            counted &= ages < _column(sampling.penalty_window)
        counts = jnp.zeros((batch, vocab_size), jnp.int32).at[_rows(history), history].add(counted.astype(jnp.int32))
    if sampling.no_repeat_ngram_size is not None:
        older = history.at[:, ages[:, None] + 1 + ages].get(mode="fill", fill_value=PAD)  # [B, i, age]
        echoes = jnp.where((older == history[:, None]) & (older != PAD), width, ages).min(-1)
    readers = (sampling.penalty_window, sampling.no_repeat_ngram_size, sampling.bad_words_ids, sampling.stop_ids)
    return Memory(history if any(x is not None for x in readers) else None, counts, echoes)


def remember(sampling: Sampling, memory: Memory, token: jax.Array) -> Memory:
    """The memory after one more token [B]."""
    history, counts, echoes = memory
    token = token[:, None]
    if counts is not None:
        ids = jnp.arange(counts.shape[1])
        counts += ids == token  # a comparison fuses with its neighbours, where a scatter is a launch of its own
        if sampling.penalty_window is not None:
            oldest = _column(sampling.penalty_window) - 1
            counts -= ids == history.at[_rows(history), oldest].get(mode="fill", fill_value=PAD)
    if echoes is not None:
        echoes = jnp.where(history == token, echoes + 1, 0)
    if history is not None:
        history = jnp.concatenate([token, history[:, :-1]], axis=1)
    return Memory(history, counts, echoes)


def penalise(sampling: Sampling, memory: Memory, scores: jax.Array) -> jax.Array:
    """scores [B, V] after the repetition, presence and frequency penalties."""
    if sampling.repetition_penalty is not None:
        penalty = _column(sampling.repetition_penalty)
        scores = jnp.where(memory.counts > 0, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)
    if sampling.presence_penalty is not None:
        scores -= _column(sampling.presence_penalty) * (memory.counts > 0)
    if sampling.frequency_penalty is not None:
        scores -= _column(sampling.frequency_penalty) * memory.counts
    return scores


def ban(sampling: Sampling, memory: Memory, scores: jax.Array, eos: jax.Array, generated: jax.Array) -> jax.Array:
    """scores [B, V] with -inf for each id that may not follow the `generated` [B] new tokens."""
    banned = []
    if sampling.no_repeat_ngram_size is not None:
        size = _column(sampling.no_repeat_ngram_size)
        banned.append(jnp.where((size > 0) & (memory.echoes >= size - 1), memory.history, PAD))
    if sampling.bad_words_ids is not None:
        words = sampling.bad_words_ids.ids
        banned.append(jnp.where(matches(memory.history, words[:, 1:]), words[:, 0], PAD))
    if sampling.min_new_tokens is not None:
        banned.append(jnp.where(generated[:, None] < _column(sampling.min_new_tokens), eos, PAD))
    if not banned:
        return scores
    ids = jnp.concatenate(banned, axis=1)
    return scores.at[_rows(ids), ids].set(-jnp.inf, mode="drop", wrap_negative_indices=False)


def _column(number: jax.Array) -> jax.Array:
    return jnp.reshape(number, (-1, 1))


def _rows(array: jax.Array) -> jax.Array:
    return jnp.arange(len(array))[:, None]
