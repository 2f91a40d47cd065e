"""`generate` and `beam_search` on arrays of ids: each is its checks, then one compiled program."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from gpt2_jax import devices, persistent
from gpt2_jax.cache import KVCache
from gpt2_jax.config import GPT2Config
from gpt2_jax.decoding import beams, loop, rules
from gpt2_jax.decoding.sampling import Sampling, check_integer
from gpt2_jax.decoding.stops import FinishReason
from gpt2_jax.inputs import concrete, token_batch
from gpt2_jax.model import GPT2
from gpt2_jax.steps import Prediction, fill
from pallas_kernels.decode_step import Stack

_GREEDY = Sampling()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Generation:
    """The new tokens of each row."""

    tokens: jax.Array  # [B, max_new_tokens], padded with EOS
    lengths: jax.Array  # [B], counting an EOS that ended the row
    logprobs: jax.Array  # [B, max_new_tokens], under the model's own distribution, padded with 0
    finish_reason: jax.Array  # [B]: a FinishReason's code
    cache: KVCache  # holds all but each row's last token, which the next call passes first
    top_tokens: jax.Array | None  # [B, max_new_tokens, top_logprobs], likeliest first
    top_logprobs: jax.Array | None


def generate(
    model: GPT2,
    tokens: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    max_new_tokens: int = 32,
    sampling: Sampling = _GREEDY,
    key: jax.Array | None = None,
    cache: KVCache | None = None,
    donate: bool = False,
    mesh: Mesh | None = None,
) -> Generation:
    """Continues tokens [B, T], right-padded to `lengths`, until every row has ended.

    Args:
      max_new_tokens: static, since it is the width of the result.
      key: needed to sample. One key is folded with each row's number; [B] keys give each row its own.
      cache: what comes before `tokens`. A cache holds no ids, so the rules see only `tokens` and what follows.
      donate: update `cache` in place, after which the one passed in is gone.
      mesh: its devices share the rows, and each keeps its own rows of the result.
    """
    tokens, lengths = _check(model, tokens, lengths, max_new_tokens, sampling, cache, mesh)
    if sampling.beams > 1:
        raise ValueError(f"generate has no beams, got num_beams={sampling.beams}: call beam_search")
    if sampling.returned > 1:
        raise ValueError(
            f"generate gives one sequence a row, got num_return_sequences={sampling.returned}: repeat rows"
        )
    if key is None and sampling.is_random:
        raise ValueError("sampling needs a key: pass key=jax.random.key(seed)")
    if key is not None:
        _check_key(key, len(tokens))
    return _run(_generate, model, tokens, lengths, sampling, key, cache, max_new_tokens, donate, mesh)


def beam_search(
    model: GPT2,
    tokens: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    max_new_tokens: int = 32,
    sampling: Sampling = _GREEDY,
    key: jax.Array | None = None,
    cache: KVCache | None = None,
    donate: bool = False,
    mesh: Mesh | None = None,
    **options: Any,
) -> Generation:
    """`generate` by beam search. Each prompt gives `num_return_sequences` adjacent rows, best first.

    `options`, such as `num_beams=4`, replace those of `sampling`. Beams draw nothing, so `key` has no effect.
    """
    sampling = with_options(sampling, options)
    tokens, lengths = _check(model, tokens, lengths, max_new_tokens, sampling, cache, mesh)
    if sampling.num_beams is None:
        raise ValueError("beam_search needs num_beams: pass, say, num_beams=4")
    if sampling.is_random:
        raise ValueError("beam_search cannot sample: call generate")
    reusable = donate and sampling.returned == 1  # otherwise the cache that comes back has another shape
    return _run(_beam_search, model, tokens, lengths, sampling, None, cache, max_new_tokens, reusable, mesh)


def with_options(sampling: Sampling, options: dict[str, Any], also_known: tuple[str, ...] = ()) -> Sampling:
    """`sampling` with some options replaced. An unknown name raises ValueError, listing the others."""
    if unknown := options.keys() - vars(sampling).keys():
        known = ", ".join(sorted([*vars(sampling), *also_known]))
        raise ValueError(f"unknown option {min(unknown)!r}: the options are {known}")
    return dataclasses.replace(sampling, **options) if options else sampling


def check_room(config: GPT2Config, prompt_length: int, max_new_tokens: int, name: str = "a prompt") -> None:
    if prompt_length + max_new_tokens > config.n_positions:
        room = config.n_positions - prompt_length
        raise ValueError(
            f"{name} of {prompt_length} tokens plus max_new_tokens={max_new_tokens} is past the context of"
            f" {config.n_positions}: shorten it" + (f", or lower max_new_tokens to {room}" if room > 0 else "")
        )


def _check(
    model: GPT2,
    tokens: ArrayLike,
    lengths: ArrayLike | None,
    max_new_tokens: int,
    sampling: Sampling,
    cache: KVCache | None,
    mesh: Mesh | None,
) -> tuple[jax.Array, jax.Array]:
    check_integer("max_new_tokens", max_new_tokens, 1)
    if not isinstance(sampling, Sampling):
        raise ValueError(f"sampling must be a gpt2_jax.Sampling, got {sampling!r}")
    ids, counts = token_batch(model.config, tokens, lengths)
    batch, width = ids.shape
    devices.check_divides(mesh, batch)
    sampling.check(model.config, batch, max_new_tokens)
    # Traced lengths cannot be read, so those prompts are given the benefit of the doubt: one token each.
    known = np.broadcast_to(width if lengths is None else np.asarray(lengths) if concrete(lengths) else 1, batch)
    if not known.all():
        raise ValueError(f"row {known.argmin()} has no tokens: start it with the BOS id, {model.config.bos_token_id}")
    if cache is not None:
        cache = cache.with_lengths(devices.to_host(cache.lengths)) if concrete(cache.lengths) else cache
        cache.check_fits(model, batch, known + max_new_tokens - 1)
        known = known + (np.asarray(cache.lengths) if concrete(cache.lengths) else 0)
    check_room(model.config, int(known.max()), max_new_tokens)
    return ids, counts


def _run(
    decode: Callable[..., Generation],
    model: GPT2,
    tokens: jax.Array,
    lengths: jax.Array,
    sampling: Sampling,
    key: jax.Array | None,
    cache: KVCache | None,
    max_new_tokens: int,
    donate: bool,
    mesh: Mesh | None,
) -> Generation:
    stack = persistent.stack_for(model, len(tokens) // devices.count(mesh) * sampling.beams, cache)
    whole = devices.put((model, stack, sampling, key), mesh, devices.WHOLE)
    prompts = devices.put((tokens, lengths), mesh, devices.BY_ROWS)
    generation = _PROGRAM[donate](decode, whole, prompts, cache, max_new_tokens, mesh)
    reasons = generation.finish_reason
    if stack is not None and concrete(reasons) and FinishReason.TIMED_OUT in devices.to_host(reasons):
        raise TimeoutError(persistent.TIMED_OUT)
    return generation


def _check_key(key: Any, batch: int) -> None:
    dtype, shape = getattr(key, "dtype", np.dtype(object)), np.shape(key)
    typed = jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape in ((), (batch,))
    if not typed and not (dtype == np.uint32 and shape in ((2,), (batch, 2))):
        raise ValueError(f"key must be a jax.random.key, or one for each of {batch} rows, got {key!r}")


def _draw_keys(key: jax.Array | None, numbers: jax.Array, width: int) -> jax.Array:
    key = jax.random.key(0) if key is None else key  # at temperature 0
    key = jax.random.wrap_key_data(key) if key.dtype == jnp.uint32 else key
    zeros = jnp.zeros_like(numbers)
    keys, folded = (key[numbers], zeros) if key.ndim else (jnp.broadcast_to(key, len(numbers)), numbers)
    return loop.draw_keys(keys, folded, zeros, width)


def _new_cache(model: GPT2, tokens: jax.Array, max_new_tokens: int) -> KVCache:
    return KVCache.create(model, len(tokens), min(tokens.shape[1] + max_new_tokens, model.config.n_positions))


def _prefill(
    model: GPT2, tokens: jax.Array, lengths: jax.Array, sampling: Sampling, cache: KVCache | None, max_new_tokens: int
) -> tuple[loop.Plan, loop.Rows, jax.Array, KVCache]:
    config, batch, total = model.config, len(tokens), tokens.shape[1] + max_new_tokens
    before = cache or _new_cache(model, tokens, max_new_tokens)
    logits, cache = fill(model, tokens, before, lengths, empty=cache is None)
    limit = jnp.full(batch, max_new_tokens)
    plan = loop.Plan(sampling, loop.eos_ids(config, sampling), limit, cache.lengths, keys=None, stop_strings=None)
    rows = loop.empty_rows(config, plan, rules.newest_first(tokens, lengths, total), max_new_tokens)
    return plan, rows, logits, cache


def _generate(
    model: GPT2,
    stack: Stack | None,
    tokens: jax.Array,
    lengths: jax.Array,
    sampling: Sampling,
    keys: jax.Array | None,
    cache: KVCache | None,
    max_new_tokens: int,
) -> Generation:
    plan, rows, logits, cache = _prefill(model, tokens, lengths, sampling, cache, max_new_tokens)
    plan = plan._replace(keys=keys)
    rows = loop.record(plan, rows, loop.choose(plan, rows, Prediction.from_logits(logits), model.backend))
    rows, cache = loop.run(model, stack, plan, rows, cache)
    return Generation(**rows.output._asdict(), cache=cache)


def _beam_search(
    model: GPT2,
    stack: Stack | None,
    tokens: jax.Array,
    lengths: jax.Array,
    sampling: Sampling,
    keys: jax.Array | None,
    cache: KVCache | None,
    max_new_tokens: int,
) -> Generation:
    output, prompts = beams.search(model, stack, *_prefill(model, tokens, lengths, sampling, cache, max_new_tokens))
    # A hypothesis's keys are overwritten once it leaves the beams. One prefill costs less than keeping them.
    _, cache = fill(model, output.tokens, prompts, jnp.maximum(output.lengths - 1, 0))
    return Generation(**output._asdict(), cache=cache.with_lengths(prompts.lengths + output.lengths - 1))


def _program(
    decode: Callable[..., Generation],
    whole: Any,
    prompts: Any,
    cache: KVCache | None,
    max_new_tokens: int,
    mesh: Mesh | None,
) -> Generation:
    """Each device decodes its own rows to their end, and never waits for another."""

    def own_rows(whole: Any, prompts: Any, cache: KVCache | None) -> Generation:
        (model, stack, sampling, key), (tokens, lengths) = whole, prompts
        numbers = devices.row_numbers(len(tokens), mesh)
        keys = _draw_keys(key, numbers, max_new_tokens) if sampling.samples else None
        return decode(model, stack, tokens, lengths, sampling.take(numbers), keys, cache, max_new_tokens)

    if mesh is None:
        return own_rows(whole, prompts, cache)
    rows: Any = devices.BY_ROWS
    after = jax.eval_shape(lambda: cache or _new_cache(whole[0], prompts[0], max_new_tokens))
    result = Generation(**dict.fromkeys(loop.Output._fields, rows), cache=_cache_specs(after))
    return devices.on_each(own_rows, mesh, (devices.WHOLE, rows, _cache_specs(cache)), result)(whole, prompts, cache)


def _cache_specs(cache: KVCache | None) -> Any:
    """All of a cache but its lengths has the layers first, and then the rows."""
    return jax.tree.map(lambda array: devices.BY_ROWS if array.ndim == 1 else jax.P(None, devices.AXIS), cache)


_jit = functools.partial(jax.jit, _program, static_argnames=("decode", "max_new_tokens", "mesh"))
_PROGRAM = {False: _jit(), True: _jit(donate_argnames="cache")}
