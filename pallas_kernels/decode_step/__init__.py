"""A whole GPT-2 decode step in one persistent kernel."""

import jax
import jax.numpy as jnp

from pallas_kernels.backend import Backend, choose
from pallas_kernels.decode_step import kernel, reference
from pallas_kernels.decode_step.reference import Step
from pallas_kernels.decode_step.weights import Layer, Stack, Tables, stack
from pallas_kernels.dispatch import dispatch
from pallas_kernels.packed import Int8Matrix

__all__ = ["Layer", "Stack", "Step", "Tables", "decode_step", "stack"]


def decode_step(
    stack: Stack,
    tables: Tables,
    token: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    *,
    vocab_size: int,
    window: int | None = None,
    epsilon: float = 1e-5,
    backend: Backend = "auto",
) -> Step:
    """Embedding, every layer, the cache append, the final norm, the head and the greedy choice.

    Args:
      token: [B]. An id outside the vocabulary gives its row NaN logits.
      keys, values, lengths, window: as in `decode_attention`. A row's new token has position `lengths`.
      vocab_size: the rows of the tables that are real.

    Check `timed_out` in the result: it is how the kernel reports that its blocks could not all run at once.
    """
    layers, _, width = stack.biases.shape
    if (
        keys.ndim != 5
        or keys.shape != values.shape
        or (keys.shape[0], keys.shape[2] * keys.shape[4]) != (layers, width)
    ):
        raise ValueError(
            f"keys and values must be [{layers}, batch, heads, capacity, dim] with heads x dim = {width}, got"
            f" {keys.shape} and {values.shape}"
        )
    if not token.shape == lengths.shape == keys.shape[1:2]:
        raise ValueError(f"token {token.shape} and lengths {lengths.shape} must be {keys.shape[1:2]}, one for each row")
    if not stack.dtype == keys.dtype == values.dtype:
        raise ValueError(f"the cache must be {stack.dtype}, as the matrices are, not {keys.dtype}")
    if (stack.head is not None) != isinstance(tables.head, Int8Matrix):
        raise ValueError("an int8 head goes with a stack of packed matrices, and only with one")
    rows = min(tables.tokens.shape[0], tables.head.shape[0])
    if any(table.shape[1:] != (width,) for table in tables) or vocab_size > rows:
        raise ValueError(
            f"the tables must be {width} wide and cover {vocab_size} ids, got {[table.shape for table in tables]}"
        )
    return dispatch(
        choose("decode_step", backend, unsupported=kernel.unsupported(tables, keys.shape, keys.dtype)),
        kernel.decode_step,
        reference.decode_step,
        *(stack, tables, token.astype(jnp.int32), keys, values, lengths.astype(jnp.int32)),
        vocab_size=vocab_size,
        window=window,
        epsilon=float(epsilon),
    )
