"""The decode loop: run the model, choose a token, record it.

On a GPU a step is so short that each launch counts, and a data-dependent branch waits for the host. So a step has no
branch, rows that have ended go through it unchanged, and its bookkeeping is elementwise, which XLA fuses.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import pallas_kernels as ops
from gpt2_jax.cache import KVCache
from gpt2_jax.config import GPT2Config
from gpt2_jax.decoding import rules
from gpt2_jax.decoding.sampling import PAD, Sampling
from gpt2_jax.decoding.stops import RUNNING, FinishReason, StopStrings
from gpt2_jax.model import GPT2
from gpt2_jax.steps import Prediction, advance
from pallas_kernels.backend import Preferred, default_device
from pallas_kernels.decode_step import Stack

# Steps between two looks at whether every row has ended. Up to one fewer than this are wasted at the end.
STEPS_PER_CHECK = {"cpu": 1, "accelerator": 16}
# Steps of the persistent kernel in one turn of a loop. They share the loop's own launches, and XLA fuses their records.
UNROLLED = {"cpu": 1, "accelerator": 8}


class Plan(NamedTuple):
    """What stays the same from step to step."""

    sampling: Sampling
    eos: jax.Array  # [any number]
    limit: jax.Array  # [B]: the most new tokens
    prompt_end: jax.Array  # [B]: the cache's lengths after the prompt
    keys: Any  # [B, N]: a key for each draw, or None
    stop_strings: StopStrings | None


class Output(NamedTuple):
    """The new tokens so far, in buffers N wide."""

    tokens: Any  # [B, N]
    logprobs: Any  # [B, N]
    top_tokens: Any  # [B, N, top_logprobs], or None
    top_logprobs: Any
    lengths: Any  # [B]
    finish_reason: Any  # [B]


class Rows(NamedTuple):
    """What changes from step to step, apart from the cache. Every array has a row axis first."""

    output: Output
    token: jax.Array  # [B]: the newest, which the cache does not hold yet
    memory: rules.Memory
    tail: Any  # the newest bytes, with stop strings


class Choice(NamedTuple):
    """One step's result for each row."""

    token: jax.Array
    logprob: jax.Array
    allowed: Any  # False where the rules left no token
    top_tokens: Any
    top_logprobs: Any
    timed_out: Any = False


def platform() -> str:
    """The key into the tables of tuning constants."""
    return "cpu" if default_device().platform == "cpu" else "accelerator"


def draw_keys(keys: jax.Array, prompt: jax.Array, sample: jax.Array, width: int) -> jax.Array:
    """keys [B], folded with each row's prompt and sample numbers and then with each step -> [B, width]."""
    fold = jax.vmap(jax.random.fold_in)
    with_each_step = jax.vmap(jax.random.fold_in, in_axes=(None, 0))
    return jax.vmap(lambda key: with_each_step(key, jnp.arange(width)))(fold(fold(keys, prompt), sample))


def eos_ids(config: GPT2Config, sampling: Sampling) -> jax.Array:
    if sampling.eos_token_id is not None:
        return jnp.asarray(sampling.eos_token_id)
    return jnp.array(config.eos_token_ids, jnp.int32)


def empty_rows(config: GPT2Config, plan: Plan, history: jax.Array, width: int) -> Rows:
    """Rows that have a prompt, `history` [B, H], and room for `width` new tokens."""
    batch, top = len(history), plan.sampling.top_logprobs
    padding = plan.eos[0] if len(plan.eos) else config.eos_token_id or 0
    output = Output(
        tokens=jnp.full((batch, width), padding, jnp.int32),
        logprobs=jnp.zeros((batch, width), jnp.float32),
        top_tokens=jnp.full((batch, width, top), padding, jnp.int32) if top else None,
        top_logprobs=jnp.zeros((batch, width, top), jnp.float32) if top else None,
        lengths=jnp.zeros(batch, jnp.int32),
        finish_reason=jnp.full(batch, RUNNING, jnp.int32),
    )
    memory = rules.remember_prompt(plan.sampling, history, config.vocab_size)
    tail = plan.stop_strings and plan.stop_strings.empty_tail(batch)
    return Rows(output, history[:, 0], memory, tail)


def apply_rules(plan: Plan, rows: Rows, scores: jax.Array) -> jax.Array:
    scores = rules.penalise(plan.sampling, rows.memory, scores)
    return rules.ban(plan.sampling, rows.memory, scores, plan.eos, rows.output.lengths)


def likeliest(plan: Plan, logprobs: jax.Array) -> tuple[Any, Any]:
    """The ids and log-probabilities [B, top_logprobs] that the model ranks first, if they were asked for."""
    if not plan.sampling.top_logprobs:
        return None, None
    values, ids = jax.lax.top_k(logprobs, plan.sampling.top_logprobs)
    return ids, values


def choose(plan: Plan, rows: Rows, prediction: Prediction, backend: str) -> Choice:
    """Picks each row's next token."""
    logits, normaliser, best, best_logprob, timed_out = prediction
    sampling, scores = plan.sampling, apply_rules(plan, rows, logits)
    top = likeliest(plan, logits - normaliser[:, None])
    if scores is logits and not sampling.samples:  # the model's kernels have already chosen
        return Choice(best, best_logprob, True, *top, timed_out)
    if sampling.samples:
        token = ops.sample(
            scores,
            _pick(plan.keys, rows.output.lengths),
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            backend=Preferred(backend),
        )
    else:
        token = jax.lax.argmax(scores, 1, jnp.int32)
    allowed = True if scores is logits else _pick(scores, token) != -jnp.inf
    return Choice(token, _pick(logits, token) - normaliser, allowed, *top, timed_out)


def record(plan: Plan, rows: Rows, choice: Choice) -> Rows:
    """Appends the choice to each row that is still running, and decides whether that ends it."""
    output, token = rows.output, choice.token
    running = output.finish_reason == RUNNING
    grows = running & choice.allowed & jnp.logical_not(choice.timed_out)
    lengths = output.lengths + grows
    memory = rules.remember(plan.sampling, rows.memory, token)

    stopped, tail = jnp.zeros_like(running), None
    if plan.stop_strings is not None:
        stopped, tail = plan.stop_strings.read(rows.tail, token)
    if plan.sampling.stop_ids is not None:
        is_new = jnp.arange(memory.history.shape[1]) < lengths[:, None]
        stopped |= rules.matches(jnp.where(is_new, memory.history, PAD), plan.sampling.stop_ids.ids).any(1)
    reason = jnp.where(lengths >= plan.limit, FinishReason.LENGTH.value, RUNNING)
    reason = jnp.where(stopped, FinishReason.STOP.value, reason)
    reason = jnp.where((token[:, None] == plan.eos).any(1), FinishReason.EOS.value, reason)
    reason = jnp.where(choice.allowed, reason, FinishReason.BANNED.value)
    reason = jnp.where(choice.timed_out, FinishReason.TIMED_OUT.value, reason)

    slot = grows[:, None] & (jnp.arange(output.tokens.shape[1]) == output.lengths[:, None])

    def append(buffer: Any, value: Any) -> Any:
        if buffer is None:
            return None
        return jnp.where(slot if buffer.ndim == 2 else slot[..., None], value[:, None], buffer)

    output = Output(
        tokens=append(output.tokens, token),
        logprobs=append(output.logprobs, choice.logprob),
        top_tokens=append(output.top_tokens, choice.top_tokens),
        top_logprobs=append(output.top_logprobs, choice.top_logprobs),
        lengths=lengths,
        finish_reason=jnp.where(running, reason, output.finish_reason),
    )
    return Rows(output, token, memory, tail)


def all_but_newest(plan: Plan, rows: Rows, cache: KVCache) -> KVCache:
    """Sets the cache's lengths, which is all it takes to undo a step for a row that had ended."""
    return cache.with_lengths(plan.prompt_end + rows.output.lengths - 1)


def predict(model: GPT2, stack: Stack | None, plan: Plan, rows: Rows, cache: KVCache) -> tuple[Prediction, KVCache]:
    """The one place where decoding runs the model."""
    return advance(model, stack, rows.token, all_but_newest(plan, rows, cache))


def step(model: GPT2, stack: Stack | None, plan: Plan, state: tuple[Rows, KVCache]) -> tuple[Rows, KVCache]:
    """One more token for each running row."""
    rows, cache = state
    prediction, stepped = predict(model, stack, plan, rows, cache)
    rows = record(plan, rows, choose(plan, rows, prediction, model.backend))
    return rows, stepped.with_lengths(cache.lengths)  # the loop need not maintain what `all_but_newest` derives


def repeat[State](body: Callable[[State], State], state: State, steps: int, unroll: int = 1) -> State:
    """Runs `body` a fixed number of times, for which the device never waits for the host."""
    return body(state) if steps == 1 else jax.lax.fori_loop(0, steps, lambda _, now: body(now), state, unroll=unroll)


def repeat_while[State](
    goes_on: Callable[[State], jax.Array], body: Callable[[State], State], state: State, unroll: int = 1
) -> State:
    """A while loop that tests its condition only now and then, for a `body` that is harmless once it is false."""
    return jax.lax.while_loop(goes_on, lambda state: repeat(body, state, STEPS_PER_CHECK[platform()], unroll), state)


def run(
    model: GPT2, stack: Stack | None, plan: Plan, rows: Rows, cache: KVCache, steps: int | None = None
) -> tuple[Rows, KVCache]:
    """From rows that have their first token, takes `steps` steps, or with None as many as end every row."""
    body, unroll = functools.partial(step, model, stack, plan), 1 if stack is None else UNROLLED[platform()]

    def goes_on(state: tuple[Rows, KVCache]) -> jax.Array:
        return (state[0].output.finish_reason == RUNNING).any()

    if steps is None:
        rows, cache = repeat_while(goes_on, body, (rows, cache), unroll)
    else:
        rows, cache = repeat(body, (rows, cache), steps, unroll)
    return rows, all_but_newest(plan, rows, cache)


def _pick(array: jax.Array, columns: jax.Array) -> jax.Array:
    """array[b, columns[b]] for each row b."""
    return jax.vmap(lambda row, column: jax.lax.dynamic_index_in_dim(row, column, keepdims=False))(array, columns)
