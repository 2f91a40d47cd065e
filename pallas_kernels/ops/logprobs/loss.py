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

from pallas_kernels.common.backend import default_device
from pallas_kernels.common.dispatch import WithGradient, as_varying, varying_axes
from pallas_kernels.common.mosaic import pad_to_multiples
from pallas_kernels.ops.logprobs import kernel, reference

# The logits' gradient, from -1 to 1, is multiplied by this, or float16 would flush most of it to zero.
_SCALE = 2.0**14
_LIGHTEST = 1e-30  # stands in for the largest weight when all are 0
# Each chunk adds to the whole of the head's gradient, so chunks should be large. The kernel's logits take 2 bytes each,
# and the reference's about 10.
LOGITS_AT_ONCE = {"kernel": 1 << 29, "accelerator": 1 << 27, "cpu": 1 << 25}


def _loss(token_logprobs: Callable[..., Any], *arrays: jax.Array, **options: Any) -> jax.Array:
    *operands, mask = arrays
    return -_weighted(token_logprobs(*operands, **options)[0], mask).sum()


def _weighted(values: jax.Array, mask: jax.Array) -> jax.Array:
    """A masked row's values may be NaN."""
    return jnp.where(mask != 0, values if mask.dtype == bool else values * mask, 0)


def _with_gradients(softmax: Callable[..., Any], *arrays: jax.Array, vocab_size: int, **mode: bool) -> Any:
    """hidden [N, width], head [padded vocabulary, width], targets and mask [N] -> (loss, (factor, *gradients)).

    The gradients, of hidden and of head, are float32 and still to be multiplied by the factor.
    """
    hidden, head, targets, mask = arrays
    wide = jnp.promote_types(hidden.dtype, jnp.float32)
    multiply = functools.partial(jnp.matmul, precision="highest", preferred_element_type=wide)
    heaviest = 1 if mask.dtype == bool else jnp.maximum(jnp.abs(mask).max().astype(wide), _LIGHTEST)
    scale = _SCALE / heaviest

    def one_chunk(d_head: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        hidden, targets, mask = chunk
        logprobs, probabilities = softmax(hidden, head, targets, vocab_size=vocab_size, **mode)
        ids = jnp.arange(len(head))
        d_logits = jnp.where(ids == targets[:, None], jnp.expm1(logprobs)[:, None], probabilities)
        d_logits = jnp.where(ids < vocab_size, _weighted(scale * d_logits, mask[:, None]), 0).astype(hidden.dtype)
        return d_head + multiply(d_logits.T, hidden), (_weighted(logprobs, mask), multiply(d_logits, head))

    where = "kernel" if mode else "cpu" if default_device().platform == "cpu" else "accelerator"
    rows = _chunk_rows(len(hidden), max(LOGITS_AT_ONCE[where] // len(head), 1))
    chunks = tuple(_split(array, rows) for array in (jnp.where(mask[:, None] != 0, hidden, 0), targets, mask))
    start = as_varying(jnp.zeros(head.shape, wide), varying_axes((chunks, head)))
    d_head, (logprobs, d_hidden) = lax.scan(one_chunk, start, chunks)
    loss, d_hidden = -logprobs.sum(), d_hidden.reshape(-1, head.shape[1])[: len(hidden)]
    # A target past the vocabulary makes the loss NaN, and must not leave a gradient that looks right.
    return loss, (jnp.where(jnp.isnan(loss), jnp.nan, 1 / scale), d_hidden, d_head)


def _chunk_rows(rows: int, most: int) -> int:
    """The rows of each of the fewest equal chunks. Several are whole tiles of the kernel, if they can be."""
    chunks = -(-rows // most)
    multiple = 256 if chunks > 1 and most >= 256 else 1
    return -(-rows // (chunks * multiple)) * multiple


def _split(array: jax.Array, rows: int) -> jax.Array:
    return pad_to_multiples(array, rows, *array.shape[1:]).reshape(-1, rows, *array.shape[1:])


def _remember(hidden: jax.Array, head: jax.Array, *arrays: jax.Array, **options: Any) -> tuple[jax.Array, Any]:
    loss, gradients = _with_gradients(kernel.softmax, hidden, head, *arrays, **options)
    return loss, (*gradients, jnp.zeros(0, head.dtype))  # the last only carries the operands' dtype


def _backward(kept: Any, cotangent: jax.Array, **_: Any) -> tuple[Any, ...]:
    factor, *gradients, like = kept
    return *((gradient * (cotangent * factor)).astype(like.dtype) for gradient in gradients), None, None


KERNEL = WithGradient(functools.partial(_loss, kernel.token_logprobs), _remember, _backward)


def reference_loss(*arrays: jax.Array, vocab_size: int) -> jax.Array:
    """hidden, head, targets and mask -> the loss. Its derivative works in forward mode too."""
    loss = jax.custom_jvp(functools.partial(_loss, reference.token_logprobs, vocab_size=vocab_size))

    @loss.defjvp
    def _(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        value, (factor, *gradients) = _with_gradients(reference.softmax, *primals, vocab_size=vocab_size)
        return value, factor * sum((a * b).sum() for a, b in zip(gradients, tangents[:2], strict=True))

    return loss(*arrays)
