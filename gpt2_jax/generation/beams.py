"""Beam search, which ranks and ends hypotheses as transformers does.

Each of B prompts has K beams, held as B * K rows. A beam or a finished hypothesis that does not exist scores -inf.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.cache import KVCache
from gpt2_jax.devices import platform
from gpt2_jax.generation import loop
from gpt2_jax.generation.loop import Choice, Output, Params, Rows
from gpt2_jax.generation.stops import RUNNING, FinishReason
from gpt2_jax.runner import Prediction, Runner


class _Search(NamedTuple):
    beams: Rows  # B * K rows
    scores: jax.Array  # [B, K]: the sum of each beam's log-probabilities after the processors, best first
    finished: Output  # B * K rows
    finished_scores: jax.Array  # [B, K]: such sums over length ** length_penalty, best first
    is_open: jax.Array  # [B]: whether the finished hypotheses may still change
    cache: KVCache
    failure: jax.Array  # [B]: TIMED_OUT or NOT_FINITE, or else RUNNING


def search(runner: Runner, params: Params, rows: Rows, logits: jax.Array, cache: KVCache) -> tuple[Output, KVCache]:
    """From B empty rows and their prompts' logits and cache, finds the best `num_return_sequences` for each.

    Returns them as B * num_return_sequences rows, best first, and a cache of those rows that holds only the prompts.
    """
    batch, width = len(logits), params.sampling.beams
    copies = np.repeat(np.arange(batch), width)
    beams, nothing = _take(rows, copies), jnp.full((batch, width), -jnp.inf, jnp.float32)
    unfinished = jnp.where(params.limit > 0, FinishReason.BANNED.value, FinishReason.LENGTH.value).astype(jnp.int32)
    state = _Search(
        beams=beams,
        scores=nothing.at[:, 0].set(0),  # the copies are all alike, so only one may branch
        finished=beams.output._replace(finish_reason=unfinished[copies]),
        finished_scores=nothing,
        is_open=params.limit > 0,
        cache=cache.take_rows(jnp.asarray(copies)),
        failure=jnp.full(batch, RUNNING, jnp.int32),
    )

    def step(state: _Search) -> _Search:
        cache = loop.all_but_newest(_for_copies(params, width), state.beams, state.cache)
        predict, timed_out, cache = runner.decode(state.beams.token, cache)
        prediction = predict()
        return _extend(params, _checked(state._replace(cache=cache), prediction, timed_out), prediction.logits)

    state = _extend(params, _checked(state, Prediction.from_logits(logits[copies])), logits[copies])
    state = loop.repeat_while(lambda state: state.is_open.any(), step, state, loop.STEPS_PER_CHECK[platform()])
    reasons = jnp.where(state.failure[copies] == RUNNING, state.finished.finish_reason, state.failure[copies])
    best = _flat(jnp.tile(jnp.arange(params.sampling.returned), (batch, 1)), width)
    output = _take(state.finished._replace(finish_reason=reasons), best)
    return output, state.cache.take_rows(best).with_lengths(params.prompt_end[best // width])


def _checked(state: _Search, prediction: Prediction, timed_out: Any = False) -> _Search:
    """Ends the search for each prompt that has a beam with unusable logits."""
    broken = ~jnp.isfinite(prediction.normaliser).reshape(state.scores.shape) & (state.scores > -jnp.inf)
    failure = jnp.where(broken.any(1), FinishReason.NOT_FINITE.value, RUNNING)
    failure = jnp.where(timed_out, FinishReason.TIMED_OUT.value, failure)
    failure = jnp.where(state.is_open, failure, state.failure)
    return state._replace(failure=failure, is_open=state.is_open & (failure == RUNNING))


def _extend(params: Params, state: _Search, logits: jax.Array) -> _Search:
    """Adds a token to the best continuations, of which some finish and the next best become the beams."""
    batch, width = state.scores.shape
    scores, parents, candidates = _candidates(params, state, logits)
    count = scores.shape[1]
    ended = candidates.output.finish_reason.reshape(batch, count) != RUNNING
    beam_scores, kept = jax.lax.top_k(jnp.where(ended, -jnp.inf, scores), width)
    kept = _flat(kept, count)

    # Only a candidate that would have been a beam may finish.
    length = candidates.output.lengths.reshape(batch, count).max(1, keepdims=True)
    finishes = ended[:, :width] & state.is_open[:, None]
    offered = jnp.where(finishes, _normalise(params, scores[:, :width], length), -jnp.inf)
    finished_scores, order = jax.lax.top_k(jnp.concatenate([state.finished_scores, offered], axis=1), width)
    both = jax.tree.map(lambda old, new: jnp.concatenate([old, new]), state.finished, candidates.output)
    source = jnp.where(order.ravel() < width, _flat(order, width), batch * width + _flat(order - width, count))

    is_open = state.is_open & _may_improve(params, beam_scores[:, :1], finished_scores[:, -1:], length)[:, 0]
    cache = state.cache.take_rows(parents[kept])
    finished = _take(both, source)
    return _Search(_take(candidates, kept), beam_scores, finished, finished_scores, is_open, cache, state.failure)


def _candidates(params: Params, state: _Search, logits: jax.Array) -> tuple[jax.Array, jax.Array, Rows]:
    """The C best continuations of each prompt: their scores [B, C], their beams' rows [B * C], and themselves."""
    (batch, width), vocab_size = state.scores.shape, logits.shape[1]
    logprobs = jax.nn.log_softmax(logits)
    gains = loop.process(_for_copies(params, width), state.beams, logprobs).reshape(batch, width, vocab_size)
    totals = state.scores[..., None] + gains
    # Where every token is banned for every beam, each beam is its own candidate, and ends as it is.
    stuck = (totals == -jnp.inf).all((1, 2))
    totals = totals.at[..., 0].set(jnp.where(stuck[:, None], state.scores, totals[..., 0]))

    count = min(max(2, 1 + len(params.eos)), vocab_size) * width  # leaves K beams even if each ends in every EOS
    scores, best = jax.lax.top_k(totals.reshape(batch, -1), count)
    parents, token = _flat(best // vocab_size, width), best.ravel() % vocab_size
    top = _take(loop.likeliest(params, logprobs), parents)
    choice = Choice(token, logprobs[parents, token], ~jnp.repeat(stuck, count), *top)
    return scores, parents, loop.record(_for_copies(params, count), _take(state.beams, parents), choice)


def _may_improve(params: Params, best_beam: jax.Array, worst_finished: jax.Array, length: jax.Array) -> jax.Array:
    """Whether the search goes on, by `early_stopping`. All are [B, 1]."""
    hope = _normalise(params, best_beam, length)
    if params.sampling.early_stopping == "never":
        hope = jnp.maximum(hope, _normalise(params, best_beam, params.limit[:, None]))
    elif params.sampling.early_stopping:
        hope = jnp.where(worst_finished > -jnp.inf, -jnp.inf, hope)
    return (hope > worst_finished) & (length < params.limit[:, None])


def _normalise(params: Params, scores: jax.Array, length: jax.Array) -> jax.Array:
    penalty = params.sampling.length_penalty
    length = jnp.maximum(length, 1).astype(jnp.float32)
    return scores / (length if penalty is None else length ** jnp.reshape(penalty, (-1, 1)))


def _for_copies(params: Params, copies: int) -> Params:
    """The params for a batch that has `copies` rows for each prompt."""
    rows = np.repeat(np.arange(len(params.limit)), copies)
    return params._replace(
        sampling=params.sampling.take(rows), limit=params.limit[rows], prompt_end=params.prompt_end[rows]
    )


def _flat(columns: jax.Array, width: int) -> jax.Array:
    """Each prompt's indices [B, n] among its own `width` rows -> indices [B * n] among all the rows."""
    return (jnp.arange(len(columns))[:, None] * width + columns).ravel()


def _take[Tree](tree: Tree, rows: jax.Array | np.ndarray) -> Tree:
    return jax.tree.map(lambda array: array[rows], tree)
