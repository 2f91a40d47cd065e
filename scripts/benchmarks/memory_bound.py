"""Decode attention and the norms, which answer to the copy rate. Each takes a back end: the reference's is XLA."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels
from pallas_kernels import QuantizedCache
from scripts.benchmarks import arrays
from scripts.benchmarks.cases import Cached
from scripts.benchmarks.timing import Timed


def decode_attention(case: Cached, backend: str) -> Timed:
    page_size = case.page_size or case.length + 8
    pages = case.batch * (case.length // page_size + 1)
    table = np.random.default_rng(0).permutation(pages).reshape(case.batch, -1) if case.page_size else None
    caches: Any = [arrays.normal((1, pages, case.kv_heads, page_size, case.dim), jnp.float16) for _ in "kv"]
    if case.bits < 16:
        caches = [jax.jit(functools.partial(QuantizedCache.of, bits=case.bits))(cache) for cache in caches]

    def op(last: tuple[Any, ...], qkv: jax.Array, lengths: jax.Array, table: jax.Array | None) -> tuple[Any, ...]:
        return pallas_kernels.decode_attention(qkv, last[1], last[2], lengths, page_table=table, backend=backend)

    qkv = arrays.normal((case.batch, case.heads + 2 * case.kv_heads, case.dim), jnp.float16)
    return arrays.chained(op, (qkv[:, : case.heads], *caches), qkv, jnp.full(case.batch, case.length), table)


def rms_norm(shape: tuple[int, int], backend: str) -> Timed:
    op = functools.partial(pallas_kernels.rms_norm, backend=backend)
    return arrays.chained(op, *(arrays.normal(part, jnp.bfloat16) for part in (shape, shape[1:])))


def layer_norm_backward(shape: tuple[int, int], backend: str) -> Timed:
    def op(gradients: tuple[jax.Array, ...], *inputs: jax.Array) -> tuple[jax.Array, ...]:
        return jax.vjp(functools.partial(pallas_kernels.layer_norm, backend=backend), *inputs)[1](gradients[0])

    x, cotangent = (arrays.normal(shape, jnp.bfloat16) for _ in range(2))
    scale, bias = jnp.ones(shape[1], jnp.bfloat16), jnp.zeros(shape[1], jnp.bfloat16)
    return arrays.chained(op, (cotangent, scale, bias), x, scale, bias)
