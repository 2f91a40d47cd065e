"""What a careful user would write in plain JAX, in bfloat16: XLA's matmuls and fusions, and cuDNN's attention."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gpt2_jax.config import SIZES, GPT2Config
from scripts.benchmarks import arrays
from scripts.benchmarks.attention_cases import Attention
from scripts.benchmarks.cases import PROMPT, SCORED, STEPS
from scripts.benchmarks.timing import Timed

type Affine = tuple[jax.Array, jax.Array]
_cudnn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")


class Weights(NamedTuple):
    tokens: jax.Array
    positions: jax.Array
    layers: list[list[Affine]]  # norm, qkv, out, norm, up, down
    final_norm: Affine


def _weights(config: GPT2Config, out_first: bool) -> Weights:
    width, draw = config.n_embd, functools.partial(arrays.normal, dtype=jnp.bfloat16, std=0.02)

    def dense(inputs: int, outputs: int) -> Affine:
        shape = (outputs * width, inputs * width)
        return draw(shape if out_first else shape[::-1]), draw(shape[:1])

    def norm() -> Affine:
        return draw((width,), std=1), draw((width,))

    layers = [[norm(), dense(1, 3), dense(1, 1), norm(), dense(1, 4), dense(4, 1)] for _ in range(config.n_layer)]
    return Weights(draw((config.padded_vocab_size, width)), draw((config.n_positions, width)), layers, norm())


def _norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    centred = x.astype(jnp.float32) - x.mean(-1, jnp.float32, keepdims=True)
    return (centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5) * scale + bias).astype(x.dtype)


def _logits(weights: Weights, x: jax.Array, attend: Callable[..., jax.Array], out_first: bool) -> jax.Array:
    """Embeddings [B, T, width] -> logits. `attend(layer, q, k, v)` takes and gives [B, T, heads, 64]."""

    def dense(x: jax.Array, matrix: jax.Array, bias: jax.Array) -> jax.Array:
        return x @ (matrix.T if out_first else matrix) + bias

    for layer, (first_norm, qkv, out, second_norm, up, down) in enumerate(weights.layers):
        heads = dense(_norm(x, *first_norm), *qkv).reshape(*x.shape[:2], -1, 64)
        x += dense(attend(layer, *jnp.split(heads, 3, axis=2)).reshape(x.shape), *out)
        x += dense(jax.nn.gelu(dense(_norm(x, *second_norm), *up)), *down)
    return _norm(x, *weights.final_norm) @ weights.tokens.T


def decode(size: str, batch: int, out_first: bool) -> Timed:
    """Every step in one compiled loop, with the layers unrolled and a cache of each one's own updated in place."""
    config, slots = SIZES[size], PROMPT + STEPS
    weights = _weights(config, out_first)

    def step(weights: Weights, position: jax.Array, state: Any) -> Any:
        token, cache = state[0], list(state[1])

        def attend(layer: int, q: jax.Array, *new: jax.Array) -> jax.Array:
            for index, vector in enumerate(new, 2 * layer):
                cache[index] = lax.dynamic_update_slice_in_dim(cache[index], vector.swapaxes(1, 2), position, 2)
            scores = jnp.einsum("bqhd,bhkd->bhqk", q, cache[2 * layer], preferred_element_type=jnp.float32)
            odds = jax.nn.softmax(jnp.where(jnp.arange(slots) > position, -1e30, scores * 0.125))
            return jnp.einsum("bhqk,bhkd->bqhd", odds.astype(q.dtype), cache[2 * layer + 1])

        x = weights.tokens[token] + weights.positions[position]
        return _logits(weights, x, attend, out_first).argmax(-1), cache

    loop = jax.jit(lambda w, state: lax.fori_loop(PROMPT, slots, functools.partial(step, w), state), donate_argnums=1)
    cache = [arrays.normal((batch, config.n_head, slots, 64), jnp.bfloat16) for _ in range(2 * config.n_layer)]
    states = [(arrays.ids((batch, 1)), cache)]
    return Timed(lambda: states.append(jax.block_until_ready(loop(weights, states.pop()))), STEPS)


def score() -> Timed:
    @jax.jit
    def logprobs(weights: Weights, tokens: jax.Array) -> jax.Array:
        x = weights.tokens[tokens] + weights.positions
        logits = _logits(weights, x, lambda _, *qkv: _cudnn(*qkv), False).astype(jnp.float32)
        picked = jnp.take_along_axis(logits, jnp.roll(tokens, -1, axis=1)[..., None], axis=2)
        return picked[..., 0] - jax.nn.logsumexp(logits, axis=2)

    weights, tokens = _weights(SIZES["124M"], False), arrays.ids(SCORED)
    return Timed(lambda: jax.block_until_ready([logprobs(weights, tokens) for _ in range(4)]), 4)


def attention(case: Attention) -> Timed:
    return arrays.attending(functools.partial(_cudnn, is_causal=case.causal), case, jnp.bfloat16)


def layer_norm(shape: tuple[int, int]) -> Timed:
    return arrays.chained(_norm, *(arrays.normal(part, jnp.bfloat16) for part in (shape, shape[1:], shape[1:])))


def top_p(batch: int) -> Timed:
    def draw(logits: jax.Array, keys: jax.Array) -> jax.Array:
        falling = -jnp.sort(-logits)
        odds = jax.nn.softmax(falling)
        cut = jnp.where(odds.cumsum(1) - odds < 0.9, falling, jnp.inf).min(1, keepdims=True)
        return jax.random.categorical(keys[0], jnp.where(logits >= cut, logits, -jnp.inf))

    return arrays.drawing(draw, batch)


def copy() -> Timed:
    """A gibibyte read and written."""
    source, duplicate, calls = jnp.zeros(1 << 28, jnp.float32), jax.jit(jnp.copy), 40

    def run() -> None:
        for _ in range(calls):
            result = duplicate(source)
        result.block_until_ready()

    return Timed(run, calls, facts={"bytes": 2.0 * source.nbytes})
