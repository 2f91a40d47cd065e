"""Generation as one compiled program: the prefill, then the decode loop or a beam search. Nothing is checked."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike

from gpt2_jax import devices
from gpt2_jax.cache import KVCache
from gpt2_jax.generation import beams, loop, processors
from gpt2_jax.generation.sampling import PAD, Sampling
from gpt2_jax.generation.stops import FinishReason, StopStrings
from gpt2_jax.runner import Prediction, Runner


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

    def joined(self, tokens: ArrayLike, lengths: ArrayLike | None = None) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each prompt in tokens [B, T] followed at once by its new tokens, to score or to train on.

        Returns the ids [B, T + max_new_tokens], right-padded with 0; their lengths; and a mask of the new ones.
        """
        prompts, (rows, new) = jnp.asarray(tokens), self.tokens.shape
        ends = jnp.full(len(prompts), prompts.shape[1]) if lengths is None else jnp.asarray(lengths)
        prompts, ends = (jnp.repeat(array, rows // len(prompts), axis=0) for array in (prompts, ends))  # for beams
        places = jnp.arange(prompts.shape[1] + new) - ends[:, None]  # counted from the first new token
        mask = (places >= 0) & (places < self.lengths[:, None])
        ids = jnp.where(places < 0, jnp.pad(prompts, ((0, 0), (0, new))), 0)
        return jnp.where(mask, jnp.take_along_axis(self.tokens, places, 1, mode="clip"), ids), ends + self.lengths, mask


class Inputs(NamedTuple):
    """What each row brings."""

    tokens: Any  # [B, T], or embeddings [B, T, width]
    lengths: Any
    limit: Any = None  # [B]: the most new tokens, if rows differ in that
    seeds: Any = None  # for `loop.seeded_keys`, in place of a key


def run(
    runner: Runner,
    inputs: Inputs,
    sampling: Sampling,
    max_new_tokens: int,
    mesh: Mesh | None,
    *,
    key: jax.Array | None = None,
    stop_strings: StopStrings | None = None,
    cache: KVCache | None = None,
    donate: bool = False,
    keep_cache: bool = True,
    searches: bool = False,
) -> Generation:
    shared = devices.put((runner, sampling, key, stop_strings), mesh, devices.REPLICATED)
    inputs = devices.put(inputs, mesh, devices.BATCH_SHARDED)
    # Only the engine keeps no cache, and it is inside no jit. Beside the persistent kernel, no matmul is worth tuning.
    program = _jitted(donate, autotunes=keep_cache or not runner.is_persistent)
    return program(shared, inputs, cache, max_new_tokens, mesh, keep_cache, searches)


def _program(
    shared: Any,
    inputs: Inputs,
    cache: KVCache | None,
    max_new_tokens: int,
    mesh: Mesh | None,
    keep_cache: bool,
    searches: bool,
) -> Generation:
    """Each device decodes its own rows to their end, and never waits for another."""

    def own_rows(shared: Any, inputs: Inputs, cache: KVCache | None) -> Generation:
        runner, sampling, key, stop_strings = shared
        numbers = devices.row_numbers(len(inputs.tokens), mesh)
        keys = _keys(key, inputs.seeds, numbers, max_new_tokens) if sampling.samples else None
        started = prefill(runner, inputs, sampling.take(numbers), cache, max_new_tokens, keys, stop_strings)
        output, cache = (_beam_search if searches else decode)(runner, *started)
        logprobs = jnp.where(output.finish_reason[:, None] == FinishReason.NOT_FINITE, jnp.nan, output.logprobs)
        return Generation(**output._replace(logprobs=logprobs)._asdict(), cache=cache if keep_cache else None)  # type: ignore[arg-type]

    if mesh is None:
        return own_rows(shared, inputs, cache)
    rows: Any = devices.BATCH_SHARDED
    after = (
        jax.eval_shape(lambda: cache or _new_cache(shared[0], inputs.tokens, max_new_tokens)) if keep_cache else None
    )
    result = Generation(**dict.fromkeys(loop.Output._fields, rows), cache=_cache_specs(after))
    on_each_device = devices.shard_map(own_rows, mesh, (devices.REPLICATED, rows, _cache_specs(cache)), result)
    return on_each_device(shared, inputs, cache)


def prefill(
    runner: Runner,
    inputs: Inputs,
    sampling: Sampling,
    cache: KVCache | None,
    max_new_tokens: int,
    keys: jax.Array | None = None,
    stop_strings: StopStrings | None = None,
) -> tuple[loop.Params, loop.Rows, jax.Array, KVCache]:
    """Reads the prompts. Returns what `decode` takes."""
    config, tokens, lengths = runner.config, inputs.tokens, inputs.lengths
    before = cache or _new_cache(runner, tokens, max_new_tokens)
    logits, cache = runner.prefill(tokens, before, lengths, empty=cache is None)
    # Traced lengths were not checked, so a row ends where the context or cache does. Its last token needs no slot.
    room = min(config.max_position_embeddings, cache.max_length + 1) - cache.lengths
    limit = jnp.minimum(room, max_new_tokens if inputs.limit is None else inputs.limit)
    params = loop.Params(sampling, loop.eos_ids(config, sampling), limit, cache.lengths, keys, stop_strings)
    ids, known = (tokens, lengths) if tokens.ndim == 2 else (jnp.full(tokens.shape[:2], PAD), 0 * lengths)
    history = processors.newest_first(ids, known, tokens.shape[1] + max_new_tokens)
    return params, loop.empty_rows(config, params, history, max_new_tokens), logits, cache


def decode(
    runner: Runner, params: loop.Params, rows: loop.Rows, logits: jax.Array, cache: KVCache
) -> tuple[loop.Output, KVCache]:
    first = loop.choose(params, rows, lambda: Prediction.from_logits(logits), runner.backend)
    rows, cache = loop.run(runner, params, loop.record(params, rows, first), cache)
    return rows.output, cache


def _beam_search(runner: Runner, *started: Any) -> tuple[loop.Output, KVCache]:
    output, prompts = beams.search(runner, *started)
    # A hypothesis's keys are overwritten once it leaves the beams. One prefill costs less than keeping them.
    _, cache = runner.prefill(output.tokens, prompts, jnp.maximum(output.lengths - 1, 0))
    return output, cache.with_lengths(prompts.lengths + output.lengths - 1)


def _keys(key: jax.Array | None, seeds: jax.Array | None, numbers: jax.Array, width: int) -> jax.Array:
    zeros = jnp.zeros_like(numbers)
    if seeds is not None:
        return loop.seeded_keys(seeds, zeros, width)
    key = jax.random.key(0) if key is None else key  # at temperature 0
    key = jax.random.wrap_key_data(key) if key.dtype == jnp.uint32 else key
    keys, folded = (key[numbers], zeros) if key.ndim else (jnp.broadcast_to(key, len(numbers)), numbers)
    return loop.draw_keys(keys, folded, zeros, zeros, width)


def _new_cache(runner: Runner, tokens: jax.Array, max_new_tokens: int) -> KVCache:
    length = min(tokens.shape[1] + max_new_tokens, runner.config.max_position_embeddings)
    return KVCache.create(runner.model, len(tokens), length)


def _cache_specs(cache: KVCache | None) -> Any:
    """All of a cache but its lengths has the layers first, and then the rows."""
    return jax.tree.map(lambda array: devices.BATCH_SHARDED if array.ndim == 1 else jax.P(None, devices.AXIS), cache)


@functools.cache
def _jitted(donate: bool, autotunes: bool) -> jax.stages.Wrapped:
    return jax.jit(
        _program,
        static_argnames=("max_new_tokens", "mesh", "keep_cache", "searches"),
        donate_argnames="cache" if donate else (),
        compiler_options=None if autotunes else devices.NO_AUTOTUNING,
    )
