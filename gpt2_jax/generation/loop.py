"""The decode loop: run the model, choose a token, record it.

On a GPU a step is so short that each launch counts, and a data-dependent branch waits for the host. So a step has no
branch, rows that have ended go through it unchanged, and its bookkeeping is elementwise, which XLA fuses. If
the rows need nothing but a temperature, the persistent kernel runs the whole loop itself.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import pallas_kernels as ops
from gpt2_jax.cache import KVCache
from gpt2_jax.devices import platform
from gpt2_jax.generation import processors
from gpt2_jax.generation.sampling import PAD, WARPERS, Sampling
from gpt2_jax.generation.stops import RUNNING, FinishReason, StopStrings
from gpt2_jax.models import Config
from gpt2_jax.runner import Predict, Runner
from pallas_kernels.common.backend import Preferred
from pallas_kernels.ops.decode_step import Loop

# Steps between two looks at whether every row has ended. Up to one fewer than this are wasted at the end.
STEPS_PER_CHECK = {"cpu": 1, "accelerator": 16}
# The same for the persistent kernel, which returns at once when every row has ended.
PERSISTENT_STEPS_PER_CHECK = {"cpu": 1, "accelerator": 64}
# Steps of the persistent kernel in one turn of a loop. They share the loop's own launches, and XLA fuses their records.
UNROLLED = {"cpu": 1, "accelerator": 8}


class Params(NamedTuple):
    """What stays the same from step to step."""

    sampling: Sampling
    eos: jax.Array  # [n], or [B, n] with PAD where a row has fewer
    limit: jax.Array  # [B]: the most new tokens
    prompt_end: jax.Array  # [B]: the cache's lengths after the prompt
    keys: Any  # [B, N]: a key for each draw, or None
    stop_strings: StopStrings | None
    generated: Any = 0  # [B]: the new tokens that an earlier loop made, which are now part of the prompt
    constraint: processors.Constraint | None = None
    like: Loop | None = None  # for `Runner.decode`
    spare_ids: int = 0  # for the kernel's own loop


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
    penalties: processors.PenaltyState
    tail: Any  # the newest bytes, with stop strings


class Choice(NamedTuple):
    """One step's result for each row."""

    token: jax.Array
    logprob: jax.Array
    allowed: Any  # False where every token was banned
    top_tokens: Any
    top_logprobs: Any


def draw_keys(keys: jax.Array, prompt: jax.Array, sample: jax.Array, first: jax.Array, width: int) -> jax.Array:
    """keys [B], folded with each row's prompt and sample numbers, then with each step from `first` -> [B, width]."""
    fold = jax.vmap(jax.random.fold_in)
    with_each_step = jax.vmap(jax.vmap(jax.random.fold_in, in_axes=(None, 0)))
    return with_each_step(fold(fold(keys, prompt), sample), first[:, None] + jnp.arange(width))


def seeded_keys(seeds: jax.Array, first: jax.Array, width: int) -> jax.Array:
    """The same from uint32 [B, 4]: a seed's two halves, the prompt's number and the sample's."""
    return draw_keys(
        jax.random.wrap_key_data(seeds[:, :2], impl="threefry2x32"), seeds[:, 2], seeds[:, 3], first, width
    )


def eos_ids(config: Config, sampling: Sampling) -> jax.Array:
    if sampling.eos_token_id is not None:
        return jnp.asarray(sampling.eos_token_id)
    return jnp.array(config.eos_token_ids, jnp.int32)


def empty_rows(config: Config, params: Params, history: jax.Array, width: int) -> Rows:
    """Rows that have a prompt, `history` [B, H], and room for `width` new tokens."""
    batch, top = len(history), params.sampling.top_logprobs
    padding = params.eos[0] if params.eos.ndim == 1 and len(params.eos) else config.eos_token_id or 0
    output = Output(
        tokens=jnp.full((batch, width), padding, jnp.int32),
        logprobs=jnp.zeros((batch, width), jnp.float32),
        top_tokens=jnp.full((batch, width, top), padding, jnp.int32) if top else None,
        top_logprobs=jnp.zeros((batch, width, top), jnp.float32) if top else None,
        lengths=jnp.zeros(batch, jnp.int32),
        finish_reason=jnp.where(params.limit > 0, RUNNING, FinishReason.LENGTH.value).astype(jnp.int32),
    )
    penalties = processors.initial_state(params.sampling, history, config.vocab_size, params.generated)
    tail = params.stop_strings and params.stop_strings.empty_tail(batch)
    return Rows(output, history[:, 0], penalties, tail)


def process(params: Params, rows: Rows, scores: jax.Array) -> jax.Array:
    scores = processors.penalise(params.sampling, rows.penalties, scores)
    scores = processors.ban(params.sampling, rows.penalties, scores, params.eos, params.generated + rows.output.lengths)
    return scores if params.constraint is None else params.constraint.apply(scores, rows.output.lengths)


def likeliest(params: Params, logprobs: jax.Array) -> tuple[Any, Any]:
    """The ids and log-probabilities [B, top_logprobs] that the model ranks first, if they were asked for."""
    if not params.sampling.top_logprobs:
        return None, None
    values, ids = jax.lax.top_k(logprobs, params.sampling.top_logprobs)
    return ids, values


def choose(params: Params, rows: Rows, predict: Predict, backend: str) -> Choice:
    """Picks each row's next token."""
    logits, normaliser, best, best_logprob, padded = prediction = predict()
    sampling, scores = params.sampling, process(params, rows, logits)
    top = likeliest(params, prediction.logprobs)
    if scores is logits and not sampling.samples:  # the model's kernels have already chosen
        return Choice(best, best_logprob, True, *top)
    if sampling.samples:
        options: dict[str, Any] = {name: getattr(sampling, name) for name in WARPERS} | {"backend": Preferred(backend)}
        keys = _pick(params.keys, rows.output.lengths)
        if scores is logits and padded is not None:  # The sampler is then all that reads the head's output.
            token, logprob = ops.sample(padded, keys, vocab_size=logits.shape[1], with_logprobs=True, **options)
            return Choice(token, logprob, True, *top)
        token = ops.sample(scores, keys, **options)
    else:
        token = jax.lax.argmax(scores, 1, jnp.int32)
    allowed = True if scores is logits else _pick(scores, token) > -jnp.inf
    return Choice(token, _pick(logits, token) - normaliser, allowed, *top)


def record(params: Params, rows: Rows, choice: Choice, timed_out: Any = False) -> Rows:
    """Appends the choice to each row that is still running, and decides whether that ends it."""
    output, token = rows.output, choice.token
    running = output.finish_reason == RUNNING
    grows = running & _is_token(choice, timed_out)
    lengths = output.lengths + grows
    penalties = processors.updated(params.sampling, rows.penalties, token, params.generated + output.lengths)

    stopped, tail = jnp.zeros_like(running), None
    if params.stop_strings is not None:
        stopped, tail = params.stop_strings.read(rows.tail, token)
    if params.sampling.stop_ids is not None:
        is_new = jnp.arange(penalties.history.shape[1]) < lengths[:, None]
        stopped |= processors.matches(jnp.where(is_new, penalties.history, PAD), params.sampling.stop_ids.ids).any(1)
    reason = _finish_reason(params, choice, lengths, stopped, timed_out)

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
    return Rows(output, token, penalties, tail)


def _is_token(choice: Choice, timed_out: Any) -> jax.Array:
    """NaN or infinity among the logits spreads to their log-sum-exp, and from that to every log-probability."""
    return choice.allowed & jnp.isfinite(choice.logprob) & jnp.logical_not(timed_out)


def _finish_reason(params: Params, choice: Choice, lengths: jax.Array, stopped: Any, timed_out: Any) -> jax.Array:
    """Of rows that the choice brings to `lengths`. The arrays are [B], or [steps, B]."""
    reason = jnp.where(lengths >= params.limit, FinishReason.LENGTH.value, RUNNING)
    reason = jnp.where(stopped, FinishReason.STOP.value, reason)
    reason = jnp.where((choice.token[..., None] == params.eos).any(-1), FinishReason.EOS.value, reason)
    reason = jnp.where(choice.allowed, reason, FinishReason.BANNED.value)
    reason = jnp.where(jnp.isfinite(choice.logprob), reason, FinishReason.NOT_FINITE.value)
    return jnp.where(timed_out, FinishReason.TIMED_OUT.value, reason)


def all_but_newest(params: Params, rows: Rows, cache: KVCache) -> KVCache:
    """Sets the cache's lengths, which is all it takes to undo a step for a row that had ended."""
    return cache.with_lengths(params.prompt_end + rows.output.lengths - 1)


type Choose = Callable[[Params, Rows, Predict, str], Choice]


def step(runner: Runner, params: Params, choose: Choose, state: tuple[Rows, KVCache]) -> tuple[Rows, KVCache]:
    """One more token for each running row. The array-level loop and the engine both repeat this."""
    rows, cache = state
    running = rows.output.finish_reason == RUNNING
    prediction, timed_out, stepped = runner.decode(
        rows.token, all_but_newest(params, rows, cache), running, params.like
    )
    rows = record(params, rows, choose(params, rows, prediction, runner.backend), timed_out)
    # The loop need not maintain the lengths, which `all_but_newest` derives.
    return rows, cache.holding(stepped.keys, stepped.values, cache.lengths)


def repeat_while[State](
    goes_on: Callable[[State], jax.Array], body: Callable[[State], State], state: State, steps: int, unroll: int = 1
) -> State:
    """A while loop that tests its condition only every few `steps`, for a `body` that is harmless once it is false."""

    def block(state: State) -> State:
        return (
            body(state) if steps == 1 else jax.lax.fori_loop(0, steps, lambda _, now: body(now), state, unroll=unroll)
        )

    return jax.lax.while_loop(goes_on, block, state)


def run(
    runner: Runner,
    params: Params,
    rows: Rows,
    cache: KVCache,
    *,
    choose: Choose = choose,
    in_blocks: bool = True,
    unrolled: bool = True,
) -> tuple[Rows, KVCache]:
    """Steps until every row has ended. Without `in_blocks`, it looks for that after every step."""
    if runner.is_persistent and params.sampling.is_plain and params.stop_strings is None and params.constraint is None:
        return _run_in_kernel(runner, params, rows, cache)
    body = functools.partial(step, runner, params, choose)

    def goes_on(state: tuple[Rows, KVCache]) -> jax.Array:
        return (state[0].output.finish_reason == RUNNING).any()

    steps, unroll = STEPS_PER_CHECK[platform()], 1
    if runner.is_persistent:
        most, turn = PERSISTENT_STEPS_PER_CHECK[platform()], UNROLLED[platform()]
        steps, unroll = min(most, -(-rows.output.tokens.shape[1] // turn) * turn), turn if unrolled else 1
    rows, cache = repeat_while(goes_on, body, (rows, cache), steps if in_blocks else 1, unroll)
    return rows, all_but_newest(params, rows, cache)


def kernel_loop(params: Params, rows: Rows) -> Loop:
    """All the steps that the rows have left."""
    (batch, width), lengths, sampling = rows.output.tokens.shape, rows.output.lengths, params.sampling
    limits = jnp.where(rows.output.finish_reason == RUNNING, params.limit - lengths, 0)
    loop = Loop(width, limits, jnp.broadcast_to(params.eos, (batch, params.eos.shape[-1])), spare_ids=params.spare_ids)
    if not sampling.samples:
        return loop
    temperature = jnp.broadcast_to(1.0 if sampling.temperature is None else sampling.temperature, batch)
    keys = params.keys[jnp.arange(batch)[:, None], jnp.minimum(lengths[:, None] + jnp.arange(width), width - 1)]
    return loop._replace(temperature=temperature, keys=keys)


def _run_in_kernel(runner: Runner, params: Params, rows: Rows, cache: KVCache) -> tuple[Rows, KVCache]:
    """Records the kernel's tokens all at once, up to the first that ends each row."""
    output, steps = rows.output, jnp.arange(rows.output.tokens.shape[1])
    result = runner.kernel_loop(rows.token, all_but_newest(params, rows, cache), kernel_loop(params, rows))
    choices = Choice(result.token.T, result.logprob.T, True, None, None)
    reasons = _finish_reason(params, choices, output.lengths + 1 + steps[:, None], False, result.timed_out)
    last, running = jax.lax.argmax(reasons != RUNNING, 0, jnp.int32), output.finish_reason == RUNNING
    count = jnp.where(running, last + _pick(_is_token(choices, result.timed_out).T, last), 0)

    def append(buffer: jax.Array, new: jax.Array) -> jax.Array:
        places = steps - output.lengths[:, None]
        is_new = (places >= 0) & (places < count[:, None])
        return jnp.where(is_new, jnp.take_along_axis(new, places, axis=1, mode="clip"), buffer)

    output = output._replace(
        tokens=append(output.tokens, result.token),
        logprobs=append(output.logprobs, result.logprob),
        lengths=output.lengths + count,
        finish_reason=jnp.where(running, _pick(reasons.T, last).astype(jnp.int32), output.finish_reason),
    )
    rows = rows._replace(output=output, token=_pick(result.token, last))
    return rows, all_but_newest(params, rows, cache.holding(result.keys, result.values, cache.lengths))


def _pick(array: jax.Array, columns: jax.Array) -> jax.Array:
    """array[b, columns[b]] for each row b."""
    return jax.vmap(lambda row, column: jax.lax.dynamic_index_in_dim(row, column, keepdims=False))(array, columns)
