"""The head, log-softmax and gather in plain jax.numpy: the definition that the kernel answers to."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.ops.linear import cpu
from pallas_kernels.ops.linear.reference import affine, product

_LOGITS_AT_ONCE = 1 << 25  # 128 MiB of float32


def token_logprobs(
    hidden: jax.Array, head: jax.Array, targets: jax.Array, *, vocab_size: int
) -> tuple[jax.Array, jax.Array]:
    """hidden [N, width], head [padded vocabulary, width] and targets [N] -> (logprobs [N], is_greedy [N])."""

    @jax.checkpoint  # or a gradient would keep every batch's logits
    def one_row(row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        state, target = row
        logits = product("w,vw->v", state, head)
        logits = jnp.where(jnp.arange(len(head)) < vocab_size, logits, -jnp.inf)
        shifted = logits - lax.stop_gradient(logits.max())
        picked = jnp.where((target >= 0) & (target < vocab_size), shifted[target], jnp.nan)
        return picked - jnp.log(jnp.exp(shifted).sum()), picked == 0

    rows_at_once = 1 << max(_LOGITS_AT_ONCE // len(head), 1).bit_length() - 1
    return lax.map(one_row, (hidden, targets), batch_size=min(rows_at_once, len(hidden)))


def softmax(hidden: jax.Array, head: jax.Array, targets: jax.Array, *, vocab_size: int) -> tuple[jax.Array, jax.Array]:
    """(`token_logprobs`'s logprobs [N], every probability [N, padded vocabulary])."""
    logits = product("nw,vw->nv", hidden, head)
    logprobs = jax.nn.log_softmax(jnp.where(jnp.arange(len(head)) < vocab_size, logits, -jnp.inf))
    picked = jnp.take_along_axis(logprobs, targets[:, None], axis=1)[:, 0]
    return jnp.where((targets >= 0) & (targets < vocab_size), picked, jnp.nan), jnp.exp(logprobs)


def greedy_token(hidden: jax.Array, head: jax.Array, *, vocab_size: int) -> tuple[jax.Array, jax.Array]:
    """hidden [N, width] and head [padded vocabulary, width] -> (ids [N], logprobs [N])."""
    logits = (cpu.affine if cpu.is_faster(hidden) else affine)(hidden, head, None)[:, :vocab_size]
    return lax.argmax(logits, 1, jnp.int32), logits.max(1) - jax.nn.logsumexp(logits, 1)
