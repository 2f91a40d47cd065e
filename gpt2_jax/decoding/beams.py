"""Beam search, which ranks and ends hypotheses as transformers does.

Each of B prompts has K beams, held as B * K rows. A beam or a finished hypothesis that does not exist scores -inf.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.cache import KVCache
from gpt2_jax.decoding import loop
from gpt2_jax.decoding.loop import Choice, Output, Plan, Rows
from gpt2_jax.decoding.stops import RUNNING, FinishReason
from gpt2_jax.model import GPT2
from pallas_kernels.decode_step import Stack


class _Search(NamedTuple):
    beams: Rows  # B * K rows
    scores: jax.Array  # [B, K]: the sum of each beam's log-probabilities after the rules, best first
    finished: Output  # B * K rows
    finished_scores: jax.Array  # [B, K]: such sums over length ** length_penalty, best first
    is_open: jax.Array  # [B]: whether the finished hypotheses may still change
    cache: KVCache
    timed_out: jax.Array


def search(
    model: GPT2, stack: Stack | None, plan: Plan, rows: Rows, logits: jax.Array, cache: KVCache
) -> tuple[Output, KVCache]:
    """From B empty rows and their prompts' logits and cache, finds the best `num_return_sequences` for each.

    Returns them as B * num_return_sequences rows, best first, and a cache of those rows that holds only the prompts.
    """
    batch, width = len(logits), plan.sampling.beams
    copies = np.repeat(np.arange(batch), width)
    beams, nothing = _take(rows, copies), jnp.full((batch, width), -jnp.inf, jnp.float32)
    state = _Search(
        beams=beams,
        scores=nothing.at[:, 0].set(0),  # the copies are all alike, so only one may branch
        finished=beams.output._replace(finish_reason=jnp.full(len(copies), FinishReason.BANNED.value, jnp.int32)),
        finished_scores=nothing,
        is_open=jnp.ones(batch, bool),
        cache=cache.take_rows(jnp.asarray(copies)),
        timed_out=jnp.array(False),
    )

    def step(state: _Search) -> _Search:
        prediction, cache = loop.predict(model, stack, _for_copies(plan, width), state.beams, state.cache)
        state = state._replace(cache=cache, timed_out=state.timed_out | prediction.timed_out)
        return _extend(plan, state, prediction.logits)

    state = _extend(plan, state, logits[copies])
    state = loop.repeat_while(lambda state: state.is_open.any() & ~state.timed_out, step, state)
    reasons = jnp.where(state.timed_out, FinishReason.TIMED_OUT.value, state.finished.finish_reason)
    best = _flat(jnp.tile(jnp.arange(plan.sampling.returned), (batch, 1)), width)
    output = _take(state.finished._replace(finish_reason=reasons), best)
    return output, state.cache.take_rows(best).with_lengths(plan.prompt_end[best // width])


def _extend(plan: Plan, state: _Search, logits: jax.Array) -> _Search:
    """Adds a token to the best continuations, of which some finish and the next best become the beams."""
    batch, width = state.scores.shape
    scores, parents, candidates = _candidates(plan, state, logits)
    count = scores.shape[1]
    ended = candidates.output.finish_reason.reshape(batch, count) != RUNNING
    beam_scores, kept = jax.lax.top_k(jnp.where(ended, -jnp.inf, scores), width)
    kept = _flat(kept, count)

    # Only a candidate that would have been a beam may finish.
    length = candidates.output.lengths.reshape(batch, count).max(1, keepdims=True)
    finishes = ended[:, :width] & state.is_open[:, None]
    offered = jnp.where(finishes, _normalise(plan, scores[:, :width], length), -jnp.inf)
    finished_scores, order = jax.lax.top_k(jnp.concatenate([state.finished_scores, offered], axis=1), width)
    both = jax.tree.map(lambda old, new: jnp.concatenate([old, new]), state.finished, candidates.output)
    source = jnp.where(order.ravel() < width, _flat(order, width), batch * width + _flat(order - width, count))

    is_open = state.is_open & _may_improve(plan, beam_scores[:, :1], finished_scores[:, -1:], length)[:, 0]
    cache = state.cache.take_rows(parents[kept])
    finished = _take(both, source)
    return _Search(_take(candidates, kept), beam_scores, finished, finished_scores, is_open, cache, state.timed_out)


def _candidates(plan: Plan, state: _Search, logits: jax.Array) -> tuple[jax.Array, jax.Array, Rows]:
    """The C best continuations of each prompt: their scores [B, C], their beams' rows [B * C], and themselves."""
    (batch, width), vocab_size = state.scores.shape, logits.shape[1]
    logprobs = jax.nn.log_softmax(logits)
    gains = loop.apply_rules(_for_copies(plan, width), state.beams, logprobs).reshape(batch, width, vocab_size)
    totals = state.scores[..., None] + gains
    # Where the rules allow no beam any token, each beam is its own candidate, and ends as it is.
    stuck = (totals == -jnp.inf).all((1, 2))
    totals = totals.at[..., 0].set(jnp.where(stuck[:, None], state.scores, totals[..., 0]))

    count = min(max(2, 1 + len(plan.eos)), vocab_size) * width  # leaves K beams even if each ends in every EOS
    scores, best = jax.lax.top_k(totals.reshape(batch, -1), count)
    parents, token = _flat(best // vocab_size, width), best.ravel() % vocab_size
    top = _take(loop.likeliest(plan, logprobs), parents)
    choice = Choice(token, logprobs[parents, token], ~jnp.repeat(stuck, count), *top)
    return scores, parents, loop.record(_for_copies(plan, count), _take(state.beams, parents), choice)


def _may_improve(plan: Plan, best_beam: jax.Array, worst_finished: jax.Array, length: jax.Array) -> jax.Array:
    """Whether the search goes on, by `early_stopping`. All are [B, 1]."""
    hope = _normalise(plan, best_beam, length)
    if plan.sampling.early_stopping == "never":
        hope = jnp.maximum(hope, _normalise(plan, best_beam, plan.limit[:, None]))
    elif plan.sampling.early_stopping:
        hope = jnp.where(worst_finished > -jnp.inf, -jnp.inf, hope)
    # Negated, so that a row of NaN runs to its limit and shows them.
    return ~(hope <= worst_finished) & (length < plan.limit[:, None])


def _normalise(plan: Plan, scores: jax.Array, length: jax.Array) -> jax.Array:
    penalty = plan.sampling.length_penalty
    length = jnp.maximum(length, 1).astype(jnp.float32)
    return scores / (length if penalty is None else length ** jnp.reshape(penalty, (-1, 1)))


def _for_copies(plan: Plan, copies: int) -> Plan:
    """The plan for a batch that has `copies` rows for each prompt."""
    rows = np.repeat(np.arange(len(plan.limit)), copies)
    return plan._replace(sampling=plan.sampling.take(rows), limit=plan.limit[rows], prompt_end=plan.prompt_end[rows])


def _flat(columns: jax.Array, width: int) -> jax.Array:
    """Each prompt's indices [B, n] among its own `width` rows -> indices [B * n] among all the rows."""
    return (jnp.arange(len(columns))[:, None] * width + columns).ravel()


def _take[Tree](tree: Tree, rows: jax.Array | np.ndarray) -> Tree:
    return jax.tree.map(lambda array: array[rows], tree)
