"""One forward pass that keeps what the model computed on the way."""

import dataclasses
import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gpt2_jax.models import hooks
from gpt2_jax.models.inputs import positions_in_segments, token_batch, without_padding
from gpt2_jax.models.layers import is_stock
from gpt2_jax.models.model import Model
from gpt2_jax.models.structure import with_hooks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trace:
    """Activations are as the model's hooks left them. What lies past a row's length means nothing."""

    logits: jax.Array  # [B, T, vocab_size]
    activations: dict[str, jax.Array]  # by site
    hidden_states: jax.Array | None  # [layers + 1, B, T, width]: the embedding, then each block's output, never normed
    attentions: jax.Array | None  # [layers, B, heads, T, T]: for each query, its weights over the keys


def trace(
    model: Model,
    tokens: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    inputs_embeds: ArrayLike | None = None,
    sites: Iterable[str] | None = None,
) -> Trace:
    """`model(tokens, lengths, inputs_embeds)`, with every activation and attention pattern.

    With `sites`, only the logits and those activations are kept, and `hidden_states` and `attentions` are None.
    """
    if sites is not None:
        sites = (sites,) if isinstance(sites, str) else tuple(sites)
    return _trace(model, *token_batch(model.config, tokens, lengths, inputs_embeds), sites)


@functools.partial(jax.jit, static_argnames="sites")
def _trace(model: Model, inputs: jax.Array, lengths: jax.Array, sites: tuple[str, ...] | None) -> Trace:
    activations, patterns = {}, {}

    def keep(site: str, x: jax.Array, positions: jax.Array) -> jax.Array:
        activations[site] = x
        return x

    def attend(layer: int, qkv: jax.Array, scale: float) -> jax.Array:
        patterns[layer] = _attention_weights(model, qkv, scale, lengths)
        return model.attend(layer, qkv, scale, lengths=lengths)

    kept = _reachable_sites(model) if sites is None else sites
    watched = with_hooks(model, {site: functools.partial(keep, site) for site in kept})
    positions = positions_in_segments(inputs.shape[:2], None)
    logits = model.logits(watched.forward(*without_padding(inputs, positions, lengths), attend))
    if sites is not None:
        return Trace(logits, activations, None, None)
    layers, (batch, length) = range(len(model.h)), positions.shape
    stream = [activations[site] for site in ("embed", *(f"h.{layer}" for layer in layers))]
    unused = jnp.zeros((batch, model.config.num_attention_heads, length, length))  # by a block that never attends
    return Trace(logits, activations, jnp.stack(stream), jnp.stack([patterns.get(layer, unused) for layer in layers]))


def _reachable_sites(model: Model) -> list[str]:
    """All but those inside a module that the user replaced."""

    def is_reachable(site: str) -> bool:
        if site.count(".") < 2:
            return True
        _, layer, branch, name = site.split(".")
        block = model.h[int(layer)]
        return is_stock(block) and (name == "out" or is_stock(getattr(block, branch)))

    return list(filter(is_reachable, hooks.sites(len(model.h))))


def _attention_weights(model: Model, qkv: jax.Array, scale: float, lengths: jax.Array) -> jax.Array:
    """float32 [B, heads, T, T], which the attention kernels never write out. A padded query has zeros."""
    q, k, _ = model.split_heads(qkv.astype(jnp.float32))
    k = jnp.repeat(k, q.shape[2] // k.shape[2], axis=2)
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest")
    places, window = jnp.arange(q.shape[1]), model.attention_window
    distance = places[:, None] - places
    seen = (distance >= 0) & (window is None or distance <= window) & (places[:, None] < lengths[:, None, None, None])
    return jax.nn.softmax(scores, where=seen)
