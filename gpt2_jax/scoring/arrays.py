"""Scoring on the device. No program here ever holds all the logits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

import pallas_kernels as ops
from gpt2_jax import devices
from gpt2_jax.models import Model
from gpt2_jax.models.inputs import concrete, power_of_two, token_batch, without_padding

_LOGITS_AT_ONCE = 1 << 25  # 128 MiB of float32
_CPU_POSITIONS_AT_ONCE = 128  # More are no faster there, and a short text would pay for them all.


class Predictions(NamedTuple):
    """What the model's distribution after each position says. Each array starts with the positions' axes."""

    logprobs: Any  # of the token that does come next
    ranks: Any  # of that token: 1 if none is likelier
    entropies: Any
    set_logprobs: Any  # [..., sets]: of the next token being in each of some sets
    top_ids: Any  # [..., top]
    top_logprobs: Any  # [..., top]


class Prefixes(NamedTuple):
    """The keys and values of P contexts, each of which several texts follow."""

    layers: dict[int, jax.Array]  # each [P, C, 2 * kv_heads, dim]
    lengths: jax.Array  # [P]


def score_tokens(
    model: Model,
    tokens: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 1.0,
    mesh: Mesh | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Scores tokens [B, T], right-padded to `lengths`, in one compiled program, which has a gradient.

    Returns (float32 logprobs, is_greedy), both [B, T - 1]: column t is for token t + 1, given those before it.
    Padding gives 0 and True, so a row's `sum` and `all` need no mask. The logits are divided by `temperature`, as in
    sampling. The devices of a `mesh` share the rows.
    """
    batch = token_batch(model.config, tokens, lengths)
    devices.check_divides(mesh, len(batch[0]))
    if np.shape(temperature) or (concrete(temperature) and not _is_positive(np.asarray(temperature))):
        raise ValueError(f"temperature must be one number above 0, got {temperature!r}")
    divisor = None if concrete(temperature) and temperature == 1 else jnp.float32(temperature)
    model, batch = devices.put(model, mesh, devices.REPLICATED), devices.put(batch, mesh, devices.BATCH_SHARDED)
    return _score_tokens(model, divisor, *batch, mesh)


def _is_positive(number: np.ndarray) -> bool:
    return number.dtype.kind in "iuf" and bool(0 < number < np.inf)


@functools.partial(jax.jit, static_argnames="mesh")
def _score_tokens(
    model: Model, temperature: jax.Array | None, tokens: jax.Array, lengths: jax.Array, mesh: Mesh | None
) -> tuple[jax.Array, jax.Array]:
    whole, rows = devices.REPLICATED, devices.BATCH_SHARDED
    return devices.shard_map(_score_rows, mesh, (whole, whole, rows, rows), rows)(model, temperature, tokens, lengths)


def _score_rows(
    model: Model, temperature: jax.Array | None, tokens: jax.Array, lengths: jax.Array
) -> tuple[jax.Array, jax.Array]:
    hidden = model.hidden_states(tokens, lengths)
    # The last position has no target, but scoring it anyway is cheaper than copying the hidden states without it.
    logprobs, is_greedy = model.token_logprobs(hidden, _targets(tokens, lengths), temperature)
    padding = jnp.arange(1, tokens.shape[1]) >= lengths[:, None]
    return jnp.where(padding, 0, logprobs[:, :-1]), padding | is_greedy[:, :-1]


def _targets(tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    """Each position's next token, or 0 where it has none."""
    return jnp.where(jnp.arange(tokens.shape[1]) + 1 < lengths[:, None], jnp.roll(tokens, -1, axis=1), 0)


_outermost_jit = functools.partial(jax.jit, compiler_options=devices.NO_AUTOTUNING)


@functools.partial(_outermost_jit, static_argnames=("top", "mesh"))
def predict(
    model: Model, sets: ArrayLike, tokens: ArrayLike, lengths: ArrayLike, starts: ArrayLike, top: int, mesh: Mesh | None
) -> Predictions:
    """For tokens [B, T], at each row's positions from starts [B] to its length. `sets` is bool [sets, vocab_size]."""

    def on_rows(model: Model, sets: jax.Array, tokens: jax.Array, lengths: jax.Array, starts: jax.Array) -> Predictions:
        return _predict_at(model, model.hidden_states(tokens, lengths), sets, tokens, lengths, starts, top)

    whole, rows = devices.REPLICATED, devices.BATCH_SHARDED
    sharded = devices.shard_map(on_rows, mesh, (whole, whole, rows, rows, rows), rows)
    return sharded(model, sets, tokens, lengths, starts)


@_outermost_jit
def read_prefixes(model: Model, tokens: jax.Array, lengths: jax.Array) -> Prefixes:
    """Not a KVCache, which may be quantised: a text's score must not depend on the texts beside it."""
    layers = {}

    def attend(layer: int, qkv: jax.Array, scale: float) -> jax.Array:
        layers[layer] = qkv[:, :, -2 * model.config.num_key_value_heads :].astype(model.dtype)
        return model.attend(layer, qkv, scale, lengths=lengths)

    model.forward(*without_padding(tokens, jnp.arange(tokens.shape[1])[None], lengths), attend)
    return Prefixes(layers, lengths)


@functools.partial(_outermost_jit, static_argnames="top")
def predict_after(
    model: Model, sets: jax.Array, prefixes: Prefixes, which: jax.Array, tokens: jax.Array, lengths: jax.Array, top: int
) -> Predictions:
    """`predict` at every position of tokens [B, T], where row b follows the prefix which[b]."""
    before, width = prefixes.lengths[which], tokens.shape[1]

    def attend(layer: int, qkv: jax.Array, scale: float) -> jax.Array:
        q, own = jnp.split(qkv.astype(model.dtype), [qkv.shape[2] - 2 * model.config.num_key_value_heads], axis=2)
        room = jnp.pad(prefixes.layers[layer][which], ((0, 0), (0, width), (0, 0), (0, 0)))
        k, v = jnp.split(jax.vmap(functools.partial(lax.dynamic_update_slice_in_dim, axis=0))(room, own, before), 2, 2)
        return ops.attention(
            *(q, k, v),
            window=(model.attention_window, 0),
            scale=scale,
            q_lengths=lengths,
            kv_lengths=before + lengths,
            backend=model.backend,
        )

    hidden = model.forward(*without_padding(tokens, before[:, None] + jnp.arange(width), lengths), attend)
    return _predict_at(model, hidden, sets, tokens, lengths, jnp.zeros_like(lengths), top)


def _predict_at(
    model: Model, hidden: jax.Array, sets: jax.Array, tokens: jax.Array, lengths: jax.Array, starts: jax.Array, top: int
) -> Predictions:
    """Runs the head on a chunk of the wanted positions at a time, and on no others: most may be context or padding."""
    size, columns = tokens.size, jnp.arange(tokens.shape[1])
    most = _CPU_POSITIONS_AT_ONCE if devices.platform() == "cpu" else size
    chunk = min(max(power_of_two(_LOGITS_AT_ONCE // model.config.vocab_size) // 2, 1), most, size)
    wanted = ((columns >= starts[:, None]) & (columns < lengths[:, None])).reshape(size)
    (places,) = jnp.nonzero(wanted, size=size + -size % chunk, fill_value=size)
    hidden, targets = hidden.reshape(size, -1), _targets(tokens, lengths).reshape(size)

    def one_chunk(index: jax.Array, found: Predictions) -> Predictions:
        at = lax.dynamic_slice_in_dim(places, index * chunk, chunk)
        new = _summarize(model.logits(hidden.at[at].get(mode="clip")), targets.at[at].get(mode="clip"), sets, top)
        return jax.tree.map(lambda old, values: old.at[at].set(values, mode="drop"), found, new)

    floats, integers = functools.partial(jnp.zeros, dtype=jnp.float32), functools.partial(jnp.zeros, dtype=jnp.int32)
    empty = Predictions(
        floats(size),
        integers(size),
        floats(size),
        floats((size, len(sets))),
        integers((size, top)),
        floats((size, top)),
    )
    found = lax.fori_loop(0, -(-wanted.sum() // chunk), one_chunk, empty)
    return jax.tree.map(lambda array: array.reshape(*tokens.shape, *array.shape[1:]), found)


def _summarize(logits: jax.Array, targets: jax.Array, sets: jax.Array, top: int) -> Predictions:
    logprobs = jax.nn.log_softmax(logits)
    own = jnp.take_along_axis(logprobs, targets[:, None], axis=1)
    top_logprobs, top_ids = lax.top_k(logprobs, top) if top else (logprobs[:, :0], targets[:, None][:, :0])
    return Predictions(
        logprobs=own[:, 0],
        ranks=1 + (logprobs > own).sum(1, dtype=jnp.int32),
        entropies=-(jnp.exp(logprobs) * logprobs).sum(1),
        set_logprobs=jnp.stack([jax.nn.logsumexp(logprobs, 1, where=members) for members in sets], axis=1),
        top_ids=top_ids,
        top_logprobs=top_logprobs,
    )
