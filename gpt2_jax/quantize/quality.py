"""How far one model's predictions are from another's, and how much memory its parameters take."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.models import Model


class Comparison(NamedTuple):
    kl: float  # the mean KL divergence from the truth, in nats
    top1_agreement: float  # the share of positions with the same likeliest token

    @classmethod
    def of(cls, logits: jax.Array, truth: jax.Array) -> "Comparison":
        return cls(*map(float, _compare(logits, truth)))

    def __str__(self) -> str:
        return f"mean KL {self.kl:.2e}, same top token {self.top1_agreement:.2%}"


def compare(model: Model, truth: Model, tokens: np.ndarray) -> Comparison:
    """Teacher-forced on tokens [rows, T], a row at a time, since one row's logits take 200 MB."""
    rows = [Comparison.of(_forward(model, row[None]), _forward(truth, row[None])) for row in tokens]
    return Comparison(*np.mean(rows, axis=0).tolist())


def size(tree: Any) -> int:
    """The bytes in a model, or in any other tree of arrays."""
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


def float16_size(model: Model) -> int:
    """What a model that is not quantised would take with float16 matrices."""
    return sum(array.size * (2 if array.ndim == 2 else array.dtype.itemsize) for array in jax.tree.leaves(model))


_forward = jax.jit(lambda model, tokens: model(tokens))


@jax.jit
def _compare(logits: jax.Array, truth: jax.Array) -> tuple[jax.Array, jax.Array]:
    ours, exact = jax.nn.log_softmax(logits), jax.nn.log_softmax(truth)
    return (jnp.exp(exact) * (exact - ours)).sum(-1).mean(), (ours.argmax(-1) == exact.argmax(-1)).mean()
