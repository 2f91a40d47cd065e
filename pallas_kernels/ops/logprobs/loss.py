"""The head and cross-entropy, with a gradient that never holds all the logits.

The loss is one number, so its gradients are known, up to a factor, as soon as a chunk of rows has its softmax. The
forward pass computes them there and then, which takes three matmuls. Recomputing the logits later would take four.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.backend import default_device
from pallas_kernels.common.dispatch import WithGradient, as_varying, varying_axes
from pallas_kernels.common.mosaic import pad_to_multiples
from pallas_kernels.ops.linear.reference import product
from pallas_kernels.ops.logprobs import kernel, reference

# A 16-bit operand is scaled so that this is its largest value, or float16 would flush most of it to zero.
_SCALE = 2.0**14
_TINY = 2.0**-60  # stands in for the largest of some values that are all 0
# Each chunk adds to the whole of the head's gradient, so chunks should be large. The kernel's logits take 2 bytes each,
# and the reference's about 10.
LOGITS_AT_ONCE = {"kernel": 1 << 29, "accelerator": 1 << 27, "cpu": 1 << 25}


class _Rows(NamedTuple):
    hidden: jax.Array  # [N, width], with zeros for a masked row
    targets: jax.Array
    weights: jax.Array  # from -1 to 1


class _Result(NamedTuple):
    """Both gradients are float32, and one multiple of the true ones."""

    d_head: jax.Array
    d_hidden: jax.Array
    logprobs: jax.Array


def _loss(token_logprobs: Callable[..., Any], *arrays: jax.Array, **options: Any) -> jax.Array:
    *operands, mask = arrays
    return -_weighted(token_logprobs(*operands, **options)[0], mask).sum()


def _weighted(values: jax.Array, mask: jax.Array) -> jax.Array:
    """A masked row's values may be NaN."""
    return jnp.where(mask != 0, values if mask.dtype == bool else values * mask, 0)


def _wide(array: jax.Array) -> Any:
    return jnp.promote_types(array.dtype, jnp.float32)


def _with_gradients(differentiate: Callable[..., Any], *arrays: jax.Array, **options: Any) -> Any:
    """hidden [N, width], head [padded vocabulary, width], targets and mask [N] -> (loss, (factor, *gradients)).

    The gradients, of hidden and of head, are float32 and still to be multiplied by the factor.
    """
    hidden, head, targets, mask = arrays
    heaviest = jnp.maximum(jnp.abs(weights := mask.astype(_wide(hidden))).max(), _TINY)
    rows = _Rows(jnp.where(mask[:, None] != 0, hidden, 0), targets, weights / heaviest)
    (d_head, d_hidden, logprobs), multiple = differentiate(head, rows, **options)
    loss = -_weighted(logprobs, mask).sum()
    # A target past the vocabulary makes the loss NaN, and must not leave a gradient that looks right.
    return loss, (jnp.where(jnp.isnan(loss), jnp.nan, heaviest / multiple), d_hidden, d_head)


def _by_reference(head: jax.Array, rows: _Rows, *, vocab_size: int) -> tuple[_Result, float]:
    """The result, and its multiple."""

    def one_chunk(hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> _Result:
        logprobs, probabilities = reference.softmax(hidden, head, targets, vocab_size=vocab_size)
        ids = jnp.arange(len(head))
        d_logits = jnp.where(ids == targets[:, None], jnp.expm1(logprobs)[:, None], probabilities)
        d_logits = jnp.where(ids < vocab_size, _weighted(_SCALE * d_logits, weights[:, None]), 0).astype(hidden.dtype)
        return _Result(product("vn,nw->vw", d_logits.T, hidden), product("nv,vw->nw", d_logits, head), logprobs)

    return _in_chunks(one_chunk, head, rows, "cpu" if default_device().platform == "cpu" else "accelerator"), _SCALE


def _by_kernel(head: jax.Array, rows: _Rows, **options: Any) -> tuple[_Result, jax.Array]:
    """The matmuls read the kernel's exponentials as they are, so a row's factor goes into the narrow arrays instead."""
    multiple = kernel.LEAST_SUM * _SCALE / jnp.maximum(jnp.abs(rows.hidden).max().astype(jnp.float32), _TINY)

    def one_chunk(hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> _Result:
        logprobs, values, sums = kernel.exponentials(hidden, head, targets, **options)
        at_targets = jnp.where(weights != 0, jnp.expm1(logprobs) * sums, 0).astype(values.dtype)
        d_logits = values.at[jnp.arange(len(targets)), targets].set(at_targets, unique_indices=True)
        factors = (weights * multiple / sums)[:, None]
        d_head = product("vn,nw->vw", d_logits.T, (hidden * factors).astype(hidden.dtype))
        return _Result(d_head, product("nv,vw->nw", d_logits, head) * factors, logprobs)

    return _in_chunks(one_chunk, head, rows, "kernel"), multiple


def _in_chunks(one_chunk: Callable[..., _Result], head: jax.Array, rows: _Rows, where: str) -> _Result:
    def add(total: jax.Array, chunk: _Rows) -> tuple[jax.Array, Any]:
        d_head, *by_rows = one_chunk(*chunk)
        return total + d_head, by_rows

    count = len(rows.hidden)
    size = _chunk_rows(count, max(LOGITS_AT_ONCE[where] // len(head), 1))
    chunks = _Rows(*(pad_to_multiples(a, size, *a.shape[1:]).reshape(-1, size, *a.shape[1:]) for a in rows))
    d_head, by_rows = lax.scan(add, as_varying(jnp.zeros(head.shape, _wide(head)), varying_axes((rows, head))), chunks)
    return _Result(d_head, *(lax.collapse(part, 0, 2)[:count] for part in by_rows))


def _chunk_rows(rows: int, most: int) -> int:
    """The rows of each of the fewest equal chunks. Several are whole tiles of the kernel, if they can be."""
    chunks = -(-rows // most)
    multiple = 256 if chunks > 1 and most >= 256 else 1
    return -(-rows // (chunks * multiple)) * multiple


def _remember(hidden: jax.Array, head: jax.Array, *arrays: jax.Array, **options: Any) -> tuple[jax.Array, Any]:
    loss, gradients = _with_gradients(_by_kernel, hidden, head, *arrays, **options)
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
        value, (factor, *gradients) = _with_gradients(_by_reference, *primals, vocab_size=vocab_size)
        return value, factor * sum((a * b).sum() for a, b in zip(gradients, tangents[:2], strict=True))

    return loss(*arrays)
