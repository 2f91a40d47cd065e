"""What each of the blocks' matrices is multiplied by, when the model reads a text."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.models import Linear, Model, not_finite
from gpt2_jax.models.inputs import check_ids
from gpt2_jax.quantize.config import is_linear, linears
from gpt2_jax.tokenization import Tokenizer

MOST_TOKENS = 32 * 1024
_FEWEST_TOKENS = 64
_LONGEST_WINDOW = 1024
_MOST_RUNS = 4096  # of a window's length, held while a text is read
_MOMENTS_BYTES = 2**30


class Moments(NamedTuple):
    """Sums over the tokens, of a matrix's input x [in]."""

    count: Any
    first: jax.Array  # [in]: of x
    second: jax.Array  # [in, in]: of x x^T


def windows(model: Model, tokenizer: Tokenizer, text: str | Iterator[str], most: int, purpose: str) -> np.ndarray:
    """Ids [rows, T]: about `most` at most, in rows of up to 1,024, spread evenly over the text or its parts."""
    if not isinstance(text, str | Iterator):
        raise ValueError(
            f"the text {purpose} must be a string, got {type(text).__name__}: read a file first, and join a list"
        )
    longest = min(_LONGEST_WINDOW, model.config.max_position_embeddings)
    ids = _even_sample(tokenizer.encode_pieces([text] if isinstance(text, str) else text), longest)
    if len(ids) < _FEWEST_TOKENS:
        raise ValueError(
            f"the text {purpose} has {len(ids)} tokens, and at least {_FEWEST_TOKENS} are needed: pass a longer"
            " text, and not the name of a file"
        )
    check_ids(model.config, ids)
    length = min(len(ids), longest)
    starts = np.linspace(0, len(ids) - length, -(-min(len(ids), most) // length), dtype=int)
    return ids[starts[:, None] + np.arange(length)]


def _even_sample(pieces: Iterator[np.ndarray], length: int) -> np.ndarray:
    """All the ids, or from a long text only every n-th run of `length`, so that memory stays bounded."""
    runs, stride = [np.empty(0, np.int32)], 1
    for index, run in enumerate(
        itertools.batched(itertools.chain.from_iterable(map(np.ndarray.tolist, pieces)), length), 1
    ):
        if index % stride == 0:
            runs.append(np.array(run, np.int32))
        if len(runs) > _MOST_RUNS:
            runs, stride = runs[::2], 2 * stride
    return np.concatenate(runs)


def input_moments(model: Model, tokens: np.ndarray) -> Iterator[Moments | None]:
    """For each of `linears(model)` in turn. A large model's do not fit in memory together, so it is run again."""
    sizes = np.cumsum([4 * linear.weight.shape[1] ** 2 for linear in linears(model)])
    for _, group in itertools.groupby(range(len(sizes)), lambda index: sizes[index] // _MOMENTS_BYTES):
        watched, total = tuple(group), None
        for row in tokens:
            total = jax.block_until_ready(_observe(model, row[None], total, watched))  # so that rows do not pile up
        if not all(np.isfinite(moments.first).all() for moments in total.values()):  # type: ignore[union-attr]
            raise not_finite(model)
        yield from (total.pop(index, None) for index in watched)  # type: ignore[union-attr]


@functools.partial(jax.jit, static_argnums=3, donate_argnums=2)
def _observe(
    model: Model, tokens: jax.Array, total: dict[int, Moments] | None, watched: tuple[int, ...]
) -> dict[int, Moments]:
    """Runs the model, and adds what the watched matrices were given to `total`. XLA drops the layers after them."""
    seen, numbers = {}, itertools.count()

    def observed(index: int, linear: Linear, x: jax.Array) -> jax.Array:
        rows = x.reshape(-1, x.shape[-1]).astype(linear.dtype)
        second = jnp.einsum("ti,tj->ij", rows, rows, precision="highest", preferred_element_type=jnp.float32)
        seen[index] = Moments(len(rows), rows.sum(0, dtype=jnp.float32), second)
        return linear(x)

    def wrap(node: Any) -> Any:
        return (
            functools.partial(observed, index, node)
            if is_linear(node) and (index := next(numbers)) in watched
            else node
        )

    model.h = jax.tree.map(wrap, model.h, is_leaf=is_linear)  # Inside jit, the model is a copy.
    model.hidden_states(tokens)
    return seen if total is None else jax.tree.map(jnp.add, total, seen)
