"""`generate` and `beam_search` on arrays of ids: each is its checks, then one compiled program."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from gpt2_jax import devices
from gpt2_jax.cache import KVCache
from gpt2_jax.checks import check_integer
from gpt2_jax.generation.program import Generation, Inputs, run
from gpt2_jax.generation.sampling import Sampling, largest_of
from gpt2_jax.generation.stops import FinishReason
from gpt2_jax.models import Config, Model, not_finite
from gpt2_jax.models.inputs import concrete, token_batch
from gpt2_jax.runner import Runner, timeout_error

_GREEDY = Sampling()


def generate(
    model: Model,
    tokens: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    *,
    inputs_embeds: ArrayLike | None = None,
    max_new_tokens: int = 32,
    sampling: Sampling = _GREEDY,
    key: jax.Array | None = None,
    cache: KVCache | None = None,
    donate: bool = False,
    mesh: Mesh | None = None,
) -> Generation:
    """Continues tokens [B, T], right-padded to `lengths`, until every row has ended.

    Args:
      inputs_embeds: [B, T, width], in place of `tokens`. Penalties and bans then see only the new tokens.
      max_new_tokens: static, since it is the width of the result.
      key: needed to sample. One key is folded with each row's number; [B] keys give each row its own.
      cache: what comes before `tokens`. A cache holds no ids, so penalties and bans see only `tokens` and what follows.
      donate: update `cache` in place, after which the one passed in is gone.
      mesh: its devices share the rows, and each keeps its own rows of the result.
    """
    tokens, lengths = _check(model, tokens, lengths, inputs_embeds, max_new_tokens, sampling, cache, mesh)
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
    return _run(model, tokens, lengths, sampling, key, cache, max_new_tokens, donate, mesh)


def beam_search(
    model: Model,
    tokens: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    *,
    inputs_embeds: ArrayLike | None = None,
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
    tokens, lengths = _check(model, tokens, lengths, inputs_embeds, max_new_tokens, sampling, cache, mesh)
    if sampling.num_beams is None:
        raise ValueError("beam_search needs num_beams: pass, say, num_beams=4")
    if sampling.is_random:
        raise ValueError("beam_search cannot sample: call generate")
    reusable = donate and sampling.returned == 1  # otherwise the cache that comes back has another shape
    return _run(model, tokens, lengths, sampling, None, cache, max_new_tokens, reusable, mesh, searches=True)


def with_options(sampling: Sampling, options: dict[str, Any], also_known: tuple[str, ...] = ()) -> Sampling:
    """`sampling` with some options replaced. An unknown name raises ValueError, listing the others."""
    if unknown := options.keys() - vars(sampling).keys():
        known = ", ".join(sorted({*vars(sampling), *also_known}))
        raise ValueError(f"unknown option {min(unknown)!r}: the options are {known}")
    return dataclasses.replace(sampling, **options) if options else sampling


def check_room(config: Config, prompt_length: int, max_new_tokens: int, name: str = "a prompt") -> None:
    context = config.max_position_embeddings
    if max_new_tokens > (room := context - prompt_length):
        raise ValueError(
            f"{name} of {prompt_length} tokens plus max_new_tokens={max_new_tokens} is past the context of"
            f" {context}: shorten it" + (f", or lower max_new_tokens to {room}" if room > 0 else "")
        )


def _check(
    model: Model,
    tokens: ArrayLike | None,
    lengths: ArrayLike | None,
    inputs_embeds: ArrayLike | None,
    max_new_tokens: int,
    sampling: Sampling,
    cache: KVCache | None,
    mesh: Mesh | None,
) -> tuple[jax.Array, jax.Array]:
    check_integer("max_new_tokens", max_new_tokens, 1)
    if not isinstance(sampling, Sampling):
        raise ValueError(f"sampling must be a gpt2_jax.Sampling, got {sampling!r}")
    ids, counts = token_batch(model.config, tokens, lengths, inputs_embeds)
    batch, width = ids.shape[:2]
    devices.check_divides(mesh, batch)
    sampling.check(model.config, batch)
    if (least := largest_of(sampling.min_new_tokens)) > max_new_tokens:
        raise ValueError(f"min_new_tokens={least} is above max_new_tokens={max_new_tokens}: lower it")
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
    model: Model,
    tokens: jax.Array,
    lengths: jax.Array,
    sampling: Sampling,
    key: jax.Array | None,
    cache: KVCache | None,
    max_new_tokens: int,
    donate: bool,
    mesh: Mesh | None,
    searches: bool = False,
) -> Generation:
    length = tokens.shape[1] + max_new_tokens if cache is None else cache.max_length
    runner = Runner.for_decoding(model, len(tokens) // devices.count(mesh) * sampling.beams, cache, length)
    inputs = Inputs(tokens, lengths)
    generation = run(
        runner, inputs, sampling, max_new_tokens, mesh, key=key, cache=cache, donate=donate, searches=searches
    )
    if concrete(generation.finish_reason):
        reasons = devices.to_host(generation.finish_reason)
        if FinishReason.TIMED_OUT in reasons:
            raise timeout_error(model)
        if FinishReason.NOT_FINITE in reasons:
            raise not_finite(model)
    return generation


def _check_key(key: Any, batch: int) -> None:
    dtype, shape = getattr(key, "dtype", np.dtype(object)), np.shape(key)
    typed = jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape in ((), (batch,))
    if not typed and not (dtype == np.uint32 and shape in ((2,), (batch, 2))):
        raise ValueError(f"key must be a jax.random.key, or one for each of {batch} rows, got {key!r}")
