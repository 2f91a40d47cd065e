"""The head and cross-entropy, with a gradient that never holds all the logits.

The loss is one number, so its gradients are known, up to a factor, as soon as a chunk of rows has its softmax. The
forward pass computes them there and then, which takes three matmuls. Recomputing the logits later would take four.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backend import default_device
from pallas_kernels.dispatch import WithGradient
from pallas_kernels.logprobs import kernel, reference
from pallas_kernels.mosaic import pad_to_multiples

# The logits' gradient, from -1 to 1, is multiplied by this, or float16 would flush most of it to zero.
_SCALE = 2.0**14
# Each chunk adds to the whole of the head's gradient, so chunks should be large. The kernel's logits take 2 bytes each,
# and the reference's about 10.
LOGITS_AT_ONCE = {"kernel": 1 << 29, "accelerator": 1 << 27, "cpu": 1 << 25}


def _loss(token_logprobs: Callable[..., Any], *arrays: jax.Array, **options: Any) -> jax.Array:
    *operands, mask = arrays
    return -jnp.where(mask, token_logprobs(*operands, **options)[0], 0).sum()


def _remember(
    softmax: Callable[..., Any],
    hidden: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    mask: jax.Array,
    *,
    vocab_size: int,
    **mode: bool,
) -> tuple[jax.Array, Any]:
    """hidden [N, width], head [padded vocabulary, width], targets and mask [N] -> the loss, and _SCALE x gradients."""
    wide = jnp.promote_types(hidden.dtype, jnp.float32)
    multiply = functools.partial(jnp.matmul, precision="highest", preferred_element_type=wide)

    def one_chunk(d_head: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        hidden, targets, mask = chunk
        logprobs, probabilities = softmax(hidden, head, targets, vocab_size=vocab_size, **mode)
        ids = jnp.arange(len(head))
        d_logits = jnp.where(ids == targets[:, None], jnp.expm1(logprobs)[:, None], probabilities)
        d_logits = jnp.where(mask[:, None] & (ids < vocab_size), _SCALE * d_logits, 0).astype(hidden.dtype)
        return d_head + multiply(d_logits.T, hidden), (jnp.where(mask, logprobs, 0), multiply(d_logits, head))

    where = "kernel" if mode else "cpu" if default_device().platform == "cpu" else "accelerator"
    rows = _chunk_rows(len(hidden), max(LOGITS_AT_ONCE[where] // len(head), 1))
    chunks = tuple(_split(array, rows) for array in (jnp.where(mask[:, None], hidden, 0), targets, mask))
    d_head, (logprobs, d_hidden) = lax.scan(one_chunk, jnp.zeros_like(head, wide), chunks)
    # The operands are kept only for their dtypes.
    return -logprobs.sum(), ((d_hidden.reshape(-1, head.shape[1])[: len(hidden)], hidden), (d_head, head))


def _chunk_rows(rows: int, most: int) -> int:
    """The rows of each of the fewest equal chunks. Several are whole tiles of the kernel, if they can be."""
    chunks = -(-rows // most)
    multiple = 256 if chunks > 1 and most >= 256 else 1
    return -(-rows // (chunks * multiple)) * multiple


def _split(array: jax.Array, rows: int) -> jax.Array:
    return pad_to_multiples(array, rows, *array.shape[1:]).reshape(-1, rows, *array.shape[1:])


def _backward(kept: Any, cotangent: jax.Array, **_: Any) -> tuple[Any, ...]:
    return *((gradient * (cotangent / _SCALE)).astype(operand.dtype) for gradient, operand in kept), None, None


KERNEL, REFERENCE = (
    WithGradient(functools.partial(_loss, ops.token_logprobs), functools.partial(_remember, ops.softmax), _backward)
    for ops in (kernel, reference)
)
