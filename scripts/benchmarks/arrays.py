"""Random arrays, and a way to time a small op, for the cases in JAX."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from scripts.benchmarks.attention_cases import Attention
from scripts.benchmarks.timing import Timed

_seeds = itertools.count()


def normal(shape: tuple[int, ...], dtype: DTypeLike, std: float = 1.0) -> jax.Array:
    return _normal(next(_seeds), std, shape, dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _normal(seed: int, std: float, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed), shape) * std).astype(dtype)


def ids(shape: tuple[int, ...]) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).integers(50257, size=shape, dtype=np.int32))


def chained(op: Callable[..., Any], first: Any, *rest: Any, calls: int = 400) -> Timed:
    """Times `first = op(first, *rest)`. Each call needs the one before, so that none is dropped or overlapped."""

    def call(_: jax.Array, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        return jax.lax.optimization_barrier((op(*operands), *operands[1:]))

    # One loop on the device: dispatching a small op takes longer than running it.
    chain = jax.jit(lambda *operands: jax.lax.fori_loop(0, calls, call, operands, unroll=10)[0])
    return Timed(lambda: jax.block_until_ready(chain(first, *rest)), calls)


def attending(attend: Callable[..., jax.Array], case: Attention, dtype: DTypeLike) -> Timed:
    """Times `attend(q, k, v)`, with its gradients if the case has them."""

    def op(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> jax.Array:
        results = jax.vjp(attend, q, k, v)[1](d_out) if case.backward else [attend(q, k, v)]
        # One number links the calls. A whole result would shrink from call to call, and small numbers run faster.
        return q.at[0, 0, 0, 0].set(jnp.tanh(sum(result[0, 0, 0, 0] for result in results)).astype(dtype))

    return chained(op, *(normal(case.shape, dtype) for _ in range(4)), calls=case.calls)


def drawing(draw: Callable[[jax.Array, jax.Array], jax.Array], batch: int) -> Timed:
    """Times `ids = draw(logits, keys)`, with new keys for every call."""

    def op(words: jax.Array, logits: jax.Array) -> jax.Array:
        return words + 1 + draw(logits, jax.random.wrap_key_data(words)).astype(jnp.uint32)[:, None]

    words = jnp.arange(2 * batch, dtype=jnp.uint32).reshape(batch, 2)
    return chained(op, words, normal((batch, 50257), jnp.float32, 3))
