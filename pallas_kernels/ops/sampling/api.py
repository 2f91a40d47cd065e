"""`sample`: its arguments."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import dispatch
from pallas_kernels.ops.sampling import kernel, reference
from pallas_kernels.ops.sampling.reference import Setting


def sample(
    logits: jax.Array,
    keys: jax.Array,
    *,
    temperature: Setting = None,
    top_k: Setting = None,
    top_p: Setting = None,
    min_p: Setting = None,
    vocab_size: int | None = None,
    with_logprobs: bool = False,
    backend: Backend = "auto",
) -> Any:
    """Draws a token a row, after temperature, top-k, top-p and min-p, in that order.

    A row's draw depends on its own logits, numbers and key alone. The kernel and the reference draw from one
    distribution, but not the same token for the same key. A logit of -inf or NaN is never drawn, and a row of nothing
    else gives some id in range. Each number is traced, a scalar or [B], and None compiles its rule out.

    Args:
      logits: [B, V], float32.
      keys: [B], from `jax.random.key`.
      temperature: divides the logits. 0 takes the first of the likeliest tokens.
      top_k: keeps the k likeliest tokens, and any equal to the last of them. 0 is off.
      top_p: of those, keeps the fewest whose probabilities reach p, and any equal to the last of them. 1 is off.
      min_p: keeps the tokens at least this many times as likely as the likeliest. 0 is off.
      vocab_size: the logits from this column on are padding, and are not read. None is V.
      with_logprobs: also give each token's log-probability before any of the rules. A NaN in its row makes that NaN.

    Returns:
      The ids, int32 [B], or (those, their log-probabilities [B]).
    """
    if logits.ndim != 2 or logits.size == 0:
        raise ValueError(f"logits must have shape [batch, vocabulary], not empty, got {logits.shape}")
    batch, width = logits.shape
    if not 0 < (vocab_size := width if vocab_size is None else vocab_size) <= width:
        raise ValueError(f"vocab_size must be from 1 to the {width} columns of logits, got {vocab_size}")
    if keys.shape != (batch,) or not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        raise ValueError(
            f"keys must be {batch} keys from jax.random.key, one for each row, got {keys.dtype}{list(keys.shape)}"
        )

    def checked(name: str, value: Setting, dtype: DTypeLike = jnp.float32) -> jax.Array | None:
        if value is None:
            return None
        array = jnp.asarray(value, dtype)
        if array.shape not in ((), (1,), (batch,)):
            raise ValueError(f"{name} must be one number, or one for each of {batch} rows, got shape {array.shape}")
        return array

    return dispatch(
        choose("sample", backend, unsupported=kernel.unsupported(logits)),
        kernel.sample,
        reference.sample,
        logits,
        keys,
        checked("temperature", temperature),
        checked("top_k", top_k, jnp.int32),
        checked("top_p", top_p),
        checked("min_p", min_p),
        vocab_size=vocab_size,
        with_logprobs=with_logprobs,
    )
