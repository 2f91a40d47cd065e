"""Log-probabilities, of given tokens or of the likeliest, straight from hidden states."""

import jax
import jax.numpy as jnp

from pallas_kernels.backend import Backend, choose
from pallas_kernels.dispatch import dispatch
from pallas_kernels.logprobs import kernel, loss, reference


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
    logprobs, is_greedy = dispatch(
        choose("token_logprobs", backend, unsupported=kernel.unsupported(head)),
        kernel.token_logprobs,
        reference.token_logprobs,
        *(hidden.reshape(-1, head.shape[1]), head, targets.reshape(-1).astype(jnp.int32)),
        vocab_size=vocab_size,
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
    """Minus the sum of `token_logprobs` where `mask` [...] is true. Nor does its gradient hold all the logits.

    Masked rows and their targets may hold anything, but the head's padding must be finite.
    """
    vocab_size = _check(hidden, head, vocab_size, targets)
    mask = jnp.ones(targets.shape, bool) if mask is None else mask
    if mask.shape != targets.shape or mask.dtype != bool:
        raise ValueError(f"mask must be booleans of shape {list(targets.shape)}, got {mask.dtype}{list(mask.shape)}")
    return dispatch(
        choose("cross_entropy", backend, unsupported=kernel.unsupported(head)),
        loss.KERNEL,
        loss.REFERENCE,
        *(hidden.reshape(-1, head.shape[1]), head, targets.reshape(-1).astype(jnp.int32), mask.reshape(-1)),
        vocab_size=vocab_size,
    )


def greedy_token(
    hidden: jax.Array, head: jax.Array, *, vocab_size: int | None = None, backend: Backend = "auto"
) -> tuple[jax.Array, jax.Array]:
    """The first id [...] with the largest logit, and its log-probability. The arguments are `token_logprobs`'s."""
    vocab_size = _check(hidden, head, vocab_size)
    token, logprob = dispatch(
        choose("greedy_token", backend, unsupported=kernel.unsupported(head)),
        kernel.greedy_token,
        reference.greedy_token,
        *(hidden.reshape(-1, head.shape[1]), head),
        vocab_size=vocab_size,
    )
    return token.reshape(hidden.shape[:-1]), logprob.reshape(hidden.shape[:-1])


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
