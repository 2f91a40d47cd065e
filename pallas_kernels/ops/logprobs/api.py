"""`token_logprobs`, `cross_entropy` and `greedy_token`: their arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import Kernel, dispatch, over_sharded_rows
from pallas_kernels.ops.logprobs import kernel, loss, reference


def token_logprobs(
    hidden: jax.Array, head: jax.Array, targets: jax.Array, *, vocab_size: int | None = None, backend: Backend = "auto"
) -> tuple[jax.Array, jax.Array]:
    """log_softmax(hidden head^T)[targets], without ever holding all the logits.

    Args:
      hidden: [..., width].
      head: [rows, width], in hidden's dtype.
      targets: integers [...]. One outside the vocabulary gives NaN.
      vocab_size: the head's rows from here on are padding, and may hold anything. By default none is.

    Returns:
      The float32 log-probabilities [...], and booleans [...] that say where no token is likelier than the target.
    """
    vocab_size = _check(hidden, head, vocab_size, targets)
    functions = kernel.token_logprobs, reference.token_logprobs
    logprobs, is_greedy = _run(
        "token_logprobs", *functions, backend, vocab_size, hidden, head, targets.astype(jnp.int32)
    )
    return logprobs.reshape(targets.shape), is_greedy.reshape(targets.shape)


def cross_entropy(
    hidden: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    *,
    mask: jax.Array | None = None,
    vocab_size: int | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """Minus the sum of `token_logprobs` where `mask` [...] is true. Neither it nor its gradient holds all the logits.

    A mask of floats weighs each row's term, and gets no gradient. A weight of 0 masks its row.

    A row whose target is negative, such as -100, counts for nothing, as a masked one does. Such rows may hold anything,
    but the head's padding must be finite. A target past the vocabulary makes the loss and its gradients NaN.
    """
    vocab_size = _check(hidden, head, vocab_size, targets)
    mask = jnp.ones(targets.shape, bool) if mask is None else mask
    if mask.shape != targets.shape or not (mask.dtype == bool or jnp.issubdtype(mask.dtype, jnp.floating)):
        raise ValueError(
            f"mask must be booleans or floats of shape {list(targets.shape)}, got {mask.dtype}{list(mask.shape)}"
        )
    per_row = targets.astype(jnp.int32), jnp.where(targets >= 0, lax.stop_gradient(mask), False)
    return _run("cross_entropy", loss.KERNEL, loss.reference_loss, backend, vocab_size, hidden, head, *per_row)


def greedy_token(
    hidden: jax.Array, head: jax.Array, *, vocab_size: int | None = None, backend: Backend = "auto"
) -> tuple[jax.Array, jax.Array]:
    """The first id [...] with the largest logit, and its log-probability. The arguments are `token_logprobs`'s."""
    vocab_size = _check(hidden, head, vocab_size)
    token, logprob = _run(
        "greedy_token", kernel.greedy_token, reference.greedy_token, backend, vocab_size, hidden, head
    )
    return token.reshape(hidden.shape[:-1]), logprob.reshape(hidden.shape[:-1])


def _run(
    op: str, fast: Kernel, plain: Callable[..., Any], backend: Backend, vocab_size: int,
    hidden: jax.Array, head: jax.Array, *per_row: jax.Array,
) -> Any:  # fmt: skip
    """Calls the op's kernel or reference on hidden [N, width], the head, and arrays [N]."""
    choice = choose(op, backend, unsupported=kernel.unsupported(head))
    rows = hidden.reshape(-1, head.shape[1]), *(array.reshape(-1) for array in per_row)

    def call(hidden: jax.Array, *rest: jax.Array) -> Any:
        return dispatch(choice, fast, plain, hidden, rest[-1], *rest[:-1], vocab_size=vocab_size)

    return over_sharded_rows(call, rows, head, summed=op == "cross_entropy")


def _check(hidden: jax.Array, head: jax.Array, vocab_size: int | None, targets: jax.Array | None = None) -> int:
    if head.ndim != 2 or hidden.shape[-1:] != head.shape[1:] or hidden.dtype != head.dtype or hidden.size == 0:
        raise ValueError(
            f"hidden must be [..., width], not empty, and head [rows, width], of one dtype, got"
            f" {hidden.dtype}{list(hidden.shape)} and {head.dtype}{list(head.shape)}"
        )
    if targets is not None and (targets.shape != hidden.shape[:-1] or not jnp.issubdtype(targets.dtype, jnp.integer)):
        raise ValueError(
            f"targets must be integers of shape {list(hidden.shape[:-1])}, got {targets.dtype}{list(targets.shape)}"
        )
    vocab_size = len(head) if vocab_size is None else vocab_size
    if not 0 < vocab_size <= len(head):
        raise ValueError(f"vocab_size must be from 1 to the head's {len(head)} rows, got {vocab_size}")
    return vocab_size
