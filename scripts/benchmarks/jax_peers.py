"""What a careful user would write in plain JAX, in bfloat16: XLA's matmuls and fusions, and cuDNN's attention."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gpt2_jax.models import SIZES, Config, LlamaConfig
from scripts.benchmarks import arrays
from scripts.benchmarks.attention_cases import Attention
from scripts.benchmarks.cases import PEER_SLOTS, PROMPT, SCORED, STEPS
from scripts.benchmarks.timing import Timed

_cudnn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
type Affine = tuple[jax.Array, ...]  # a weight, and in GPT-2 a bias


class Weights(NamedTuple):
    tokens: jax.Array
    positions: Any  # None in a Llama
    layers: list[list[Affine]]  # norm, qkv, out, norm, up, down
    final_norm: Affine


def _weights(config: Config, out_first: bool) -> Weights:
    is_llama, draw = isinstance(config, LlamaConfig), functools.partial(arrays.normal, dtype=jnp.bfloat16, std=0.02)
    width, hidden, kv_width = config.hidden_size, config.intermediate_size, config.num_key_value_heads * config.head_dim

    def biased(weight: jax.Array, outputs: int) -> Affine:
        return (weight,) if is_llama else (weight, draw((outputs,)))

    def dense(inputs: int, outputs: int) -> Affine:
        return biased(draw((outputs, inputs) if out_first else (inputs, outputs)), outputs)

    def norm() -> Affine:
        return biased(draw((width,), std=1), width)

    def layer() -> list[Affine]:
        attention = dense(width, width + 2 * kv_width), dense(width, width)
        return [norm(), *attention, norm(), dense(width, (1 + is_llama) * hidden), dense(hidden, width)]

    positions = None if is_llama else draw((config.max_position_embeddings, width))
    layers = [layer() for _ in range(config.num_hidden_layers)]
    return Weights(draw((config.padded_vocab_size, width)), positions, layers, norm())


def _norm(x: jax.Array, scale: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """Layer norm, or with no bias RMS norm."""
    wide = x.astype(jnp.float32) if bias is None else x.astype(jnp.float32) - x.mean(-1, jnp.float32, keepdims=True)
    scaled = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5) * scale
    return (scaled if bias is None else scaled + bias).astype(x.dtype)


def _logits(
    weights: Weights, x: jax.Array, attend: Callable[..., jax.Array], out_first: bool, dim: int = 64
) -> jax.Array:
    """Embeddings [B, T, width] -> logits. `attend(layer, qkv)` takes and gives [B, T, heads, dim]."""

    def dense(x: jax.Array, matrix: jax.Array, *bias: jax.Array) -> jax.Array:
        return sum(bias, x @ (matrix.T if out_first else matrix))

    def activate(hidden: jax.Array) -> jax.Array:
        half = hidden.shape[-1] // 2
        return (
            jax.nn.silu(hidden[..., :half]) * hidden[..., half:] if weights.positions is None else jax.nn.gelu(hidden)
        )

    for layer, (first_norm, qkv, out, second_norm, up, down) in enumerate(weights.layers):
        heads = dense(_norm(x, *first_norm), *qkv).reshape(*x.shape[:2], -1, dim)
        x += dense(attend(layer, heads).reshape(x.shape), *out)
        x += dense(activate(dense(_norm(x, *second_norm), *up)), *down)
    return _norm(x, *weights.final_norm) @ weights.tokens.T


def _rotated(x: jax.Array, position: jax.Array) -> jax.Array:
    angles = position * 1e4 ** -jnp.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    (real, imaginary), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=-1).astype(x.dtype)


def decode(size: str, batch: int, out_first: bool) -> Timed:
    """Every step in one compiled loop, with the layers unrolled and a cache of each one's own updated in place."""
    config = SIZES[size]
    weights, kv_heads, dim = _weights(config, out_first), config.num_key_value_heads, config.head_dim

    def step(weights: Weights, position: jax.Array, state: Any) -> Any:
        token, cache = state[0], list(state[1])

        def attend(layer: int, qkv: jax.Array) -> jax.Array:
            qk, v = qkv[:, 0, :-kv_heads], qkv[:, 0, -kv_heads:]
            qk = _rotated(qk, position) if weights.positions is None else qk
            for index, new in enumerate((qk[:, -kv_heads:], v), 2 * layer):
                cache[index] = lax.dynamic_update_slice_in_dim(cache[index], new[:, :, None], position % PEER_SLOTS, 2)
            q = qk[:, :-kv_heads].reshape(batch, kv_heads, -1, dim)
            scores = jnp.einsum("bhqd,bhkd->bhqk", q, cache[2 * layer], preferred_element_type=jnp.float32)
            odds = jax.nn.softmax(jnp.where(jnp.arange(PEER_SLOTS) > position, -1e30, scores * dim**-0.5))
            return jnp.einsum("bhqk,bhkd->bhqd", odds.astype(q.dtype), cache[2 * layer + 1])

        x = weights.tokens[token] if weights.positions is None else weights.tokens[token] + weights.positions[position]
        return _logits(weights, x, attend, out_first, dim).argmax(-1), cache

    def run(weights: Weights, state: Any) -> Any:
        return lax.fori_loop(PROMPT, PROMPT + STEPS, functools.partial(step, weights), state)

    loop, shape = jax.jit(run, donate_argnums=1), (batch, kv_heads, PEER_SLOTS, dim)
    cache = [arrays.normal(shape, jnp.bfloat16) for _ in range(2 * config.num_hidden_layers)]
    states = [(arrays.ids((batch, 1)) % config.vocab_size, cache)]
    return Timed(lambda: states.append(jax.block_until_ready(loop(weights, states.pop()))), STEPS)


def score() -> Timed:
    @jax.jit
    def logprobs(weights: Weights, tokens: jax.Array) -> jax.Array:
        x = weights.tokens[tokens] + weights.positions
        logits = _logits(weights, x, lambda _, qkv: _cudnn(*jnp.split(qkv, 3, axis=2)), False).astype(jnp.float32)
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
