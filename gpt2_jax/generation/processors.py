"""The logits processors, which run before a token is chosen: the user's own, biases, penalties, then bans.

Each keeps a running summary of the row, so a step never rescans the sequence. Sequences are held newest first,
which makes "the last n tokens" the same slice in every row of a ragged batch.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.generation.sampling import PAD, Sampling


class PenaltyState(NamedTuple):
    """What the processors remember of each row, prompt included. A field that none reads is None."""

    history: Any  # [B, H]: the ids, newest first, then PAD
    counts: Any  # [B, V]: how often each id occurs in the penalty window
    suffix_matches: Any  # [B, H]: how many of the newest ids equal, in order, those just older than history[i]


class Constraint(NamedTuple):
    """What each row's grammar allows at each step: a forced token, and after those a set of tokens."""

    forced: Any  # [B, steps], PAD where no token is forced
    allowed: Any  # uint32 [B, V / 32], a bit for each id

    @classmethod
    def none(cls, rows: int, steps: int, vocab_size: int) -> "Constraint":
        return cls(np.full((rows, steps), PAD, np.int32), np.full((rows, -(-vocab_size // 32)), 2**32 - 1, np.uint32))

    def apply(self, scores: jax.Array, step: jax.Array) -> jax.Array:
        forced = jnp.take_along_axis(self.forced, step[:, None], axis=1, mode="clip")
        bits = (self.allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(scores), -1)
        ids = jnp.arange(scores.shape[1])
        return jnp.where(jnp.where(forced == PAD, bits[:, : len(ids)] == 1, ids == forced), scores, -jnp.inf)


def newest_first(tokens: jax.Array, lengths: jax.Array, width: int) -> jax.Array:
    """Right-padded tokens [B, T] -> a history [B, width]."""
    source = lengths[:, None] - 1 - jnp.arange(width)
    return jnp.where(source >= 0, jnp.take_along_axis(tokens, source, axis=1, mode="clip"), PAD)


def matches(recent: jax.Array, patterns: jax.Array) -> jax.Array:
    """Whether recent [..., any width] starts with each of patterns [..., count, length]. PAD matches anything."""
    length = patterns.shape[-1]
    missing = [(0, 0)] * (recent.ndim - 1) + [(0, max(length - recent.shape[-1], 0))]
    recent = jnp.pad(recent[..., :length], missing, constant_values=PAD)
    return ((recent[..., None, :] == patterns) | (patterns == PAD)).all(-1)


def initial_state(sampling: Sampling, history: jax.Array, vocab_size: int, generated: Any) -> PenaltyState:
    """For rows whose newest `generated` [B] tokens are not the prompt's."""
    batch, width = history.shape
    counts = suffix_matches = None
    if any(x is not None for x in (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)):
        counted = (history != PAD) & _is_counted(sampling, jnp.arange(width), generated)
        counts = jnp.zeros((batch, vocab_size), jnp.int32).at[_rows(history), history].add(counted.astype(jnp.int32))
    if sampling.no_repeat_ngram_size is not None:
        suffix_matches = _suffix_matches(history, jnp.max(sampling.no_repeat_ngram_size) - 1)
    readers = (
        sampling.penalty_window,
        sampling.no_repeat_ngram_size,
        sampling.bad_words_ids,
        sampling.stop_ids,
        sampling.logits_processor,
    )
    return PenaltyState(history if any(x is not None for x in readers) else None, counts, suffix_matches)


def _is_counted(sampling: Sampling, ages: jax.Array, generated: Any) -> Any:
    """Whether the penalties see the tokens that lie this far back."""
    counted = True if sampling.penalty_window is None else ages < _column(sampling.penalty_window)
    if sampling.penalize_prompt is not None:
        counted &= (_column(sampling.penalize_prompt) == 1) | (ages < _column(generated))
    return counted


def _suffix_matches(history: jax.Array, enough: jax.Array) -> jax.Array:
    """`PenaltyState.suffix_matches`, counted only as far as `enough`, so that the work is linear in the length."""
    width = history.shape[1]
    padded = jnp.pad(history, ((0, 0), (0, width)), constant_values=PAD)

    def extend(age: jax.Array, counts: jax.Array) -> jax.Array:
        older = jax.lax.dynamic_slice_in_dim(padded, age + 1, width, axis=1)
        return counts + ((counts == age) & (older == history[:, age, None]) & (older != PAD))

    return jax.lax.fori_loop(0, jnp.minimum(enough, width), extend, jnp.zeros_like(history))


def updated(sampling: Sampling, state: PenaltyState, token: jax.Array, generated: jax.Array) -> PenaltyState:
    """The state after one more token [B], which follows `generated` [B] new ones."""
    history, counts, suffix_matches = state
    token = token[:, None]
    if counts is not None:
        ids = jnp.arange(counts.shape[1])
        counts += ids == token  # a comparison fuses with its neighbours, where a scatter is a launch of its own
        if sampling.penalty_window is not None:
            oldest = _column(sampling.penalty_window) - 1
            leaving = history.at[_rows(history), oldest].get(mode="fill", fill_value=PAD)
            counts -= (ids == leaving) & _is_counted(sampling, oldest, generated)
    if suffix_matches is not None:
        suffix_matches = jnp.where(history == token, suffix_matches + 1, 0)
    if history is not None:
        history = jnp.concatenate([token, history[:, :-1]], axis=1)
    return PenaltyState(history, counts, suffix_matches)


def penalise(sampling: Sampling, state: PenaltyState, scores: jax.Array) -> jax.Array:
    """scores [B, V] after the user's processor, the biases, and the three penalties."""
    if sampling.logits_processor is not None:
        lengths = (state.history != PAD).sum(1)
        tokens = newest_first(state.history, lengths, state.history.shape[1])  # reversed twice is in order
        new = sampling.logits_processor(jnp.maximum(tokens, 0), lengths, scores)
        if (shape := getattr(new, "shape", new)) != scores.shape:
            raise ValueError(f"logits_processor must return logits of shape {scores.shape}, got {shape}")
        scores = jnp.asarray(new, scores.dtype)
    if sampling.logit_bias is not None:
        ids, values = sampling.logit_bias
        scores = scores.at[_rows(scores), ids].add(values, mode="drop", wrap_negative_indices=False)
    if sampling.repetition_penalty is not None:
        penalty = _column(sampling.repetition_penalty)
        scores = jnp.where(state.counts > 0, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)
    if sampling.presence_penalty is not None:
        scores -= _column(sampling.presence_penalty) * (state.counts > 0)
    if sampling.frequency_penalty is not None:
        scores -= _column(sampling.frequency_penalty) * state.counts
    return scores


def ban(sampling: Sampling, state: PenaltyState, scores: jax.Array, eos: jax.Array, generated: jax.Array) -> jax.Array:
    """scores [B, V] with -inf for each id that may not follow the `generated` [B] new tokens."""
    banned = []
    if sampling.no_repeat_ngram_size is not None:
        size = _column(sampling.no_repeat_ngram_size)
        banned.append(jnp.where((size > 0) & (state.suffix_matches >= size - 1), state.history, PAD))
    if sampling.bad_words_ids is not None:
        words = sampling.bad_words_ids.ids
        banned.append(jnp.where(matches(state.history, words[..., 1:]), words[..., 0], PAD))
    if sampling.suppress_tokens is not None:
        banned.append(jnp.tile(sampling.suppress_tokens, (len(scores), 1)))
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
