"""How far one model's predictions are from another's, and how much memory its parameters take."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.model import GPT2


class Closeness(NamedTuple):
    divergence: float  # the mean KL divergence from the truth, in nats
    agreement: float  # the share of positions with the same likeliest token

    @classmethod
    def of(cls, logits: jax.Array, truth: jax.Array) -> "Closeness":
        return cls(*map(float, _compare(logits, truth)))

    def __str__(self) -> str:
        return f"mean KL {self.divergence:.2e}, same top token {self.agreement:.2%}"


def closeness(model: GPT2, truth: GPT2, tokens: np.ndarray) -> Closeness:
    """Teacher-forced on tokens [rows, T], a row at a time, since one row's logits take 200 MB."""
    rows = [Closeness.of(_forward(model, row[None]), _forward(truth, row[None])) for row in tokens]
    return Closeness(*np.mean(rows, axis=0).tolist())


def size(tree: Any) -> int:
    """The bytes in a model, or in any other tree of arrays."""
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


def float16_size(model: GPT2) -> int:
    """What a model that is not quantised would take with float16 matrices."""
    return sum(array.size * (2 if array.ndim == 2 else array.dtype.itemsize) for array in jax.tree.leaves(model))


_forward = jax.jit(GPT2.__call__)


@jax.jit
def _compare(logits: jax.Array, truth: jax.Array) -> tuple[jax.Array, jax.Array]:
    ours, exact = jax.nn.log_softmax(logits), jax.nn.log_softmax(truth)
    return (jnp.exp(exact) * (exact - ours)).sum(-1).mean(), (ours.argmax(-1) == exact.argmax(-1)).mean()
