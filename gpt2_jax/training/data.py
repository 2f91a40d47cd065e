"""From an array of ids to batches. A step's batch depends on its number alone, so a run can resume at any."""

import functools
from collections.abc import Iterator

import numpy as np

from gpt2_jax.training.recipe import Recipe
from gpt2_jax.training.step import Batch


class Data:
    """Row r of an array is its tokens from r x length to (r + 1) x length, inclusive, so each is predicted once."""

    def __init__(self, recipe: Recipe, eos: int | None, tokens: np.ndarray, validation: np.ndarray | None) -> None:
        """With no `validation`, that is the end of `tokens`: rows from all over would share documents with the rest."""
        total, needed = len(tokens), recipe.batch_size * recipe.sequence_length + 1
        if not total:
            raise ValueError("the corpus is empty: give it some text")
        if validation is None:
            tokens, validation = np.split(tokens, [total - int(total * recipe.validation_fraction)])
        elif len(validation) < 2:
            raise ValueError(f"the validation text needs at least 2 tokens, got {len(validation)}: give it more")
        if len(tokens) < needed:
            held_out = f" ({len(tokens):,} once validation has its share)" if len(tokens) < total else ""
            raise ValueError(
                f"the corpus has {total:,} tokens{held_out}, and one batch of {recipe.batch_size} x"
                f" {recipe.sequence_length} needs {needed:,}: add text, or lower batch_size or sequence_length"
            )
        self._recipe, self._eos, self.training, self.validation = recipe, eos, tokens, validation

    def batch(self, step: int) -> Batch:
        """Each epoch takes every row once, in an order of its own. A batch may run on into the next."""
        size, rows = self._recipe.batch_size, self._rows(self.training)
        places = (divmod(place, rows) for place in range(step * size, (step + 1) * size))
        return self._read(self.training, [_order(self._recipe.seed, epoch, rows)[at] for epoch, at in places], size)

    def validation_batches(self) -> Iterator[Batch]:
        """Always the same rows: all of them, or as many as the recipe allows, evenly spaced."""
        size, rows = self._recipe.batch_size, self._rows(self.validation)
        count = min(rows, size * self._recipe.validation_batches)
        for start in range(0, count, size):
            yield self._read(self.validation, [at * rows // count for at in range(count)[start : start + size]], size)

    def _rows(self, tokens: np.ndarray) -> int:
        return len(range(1, len(tokens), self._recipe.sequence_length))

    def _read(self, source: np.ndarray, rows: list[int], size: int) -> Batch:
        length = self._recipe.sequence_length
        tokens, lengths = np.zeros((size, length + 1), np.int32), np.zeros(size, np.int32)
        for index, row in enumerate(rows):
            ids = source[row * length : (row + 1) * length + 1]
            tokens[index, : len(ids)], lengths[index] = ids, len(ids)
        # EOS is the last target of one document and the first input of the next, as BOS is for an empty prompt.
        segment_ids = np.cumsum(tokens == self._eos, 1, np.int32) if self._recipe.separate_documents else None
        return Batch(tokens, lengths, segment_ids)


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, rows: int) -> np.ndarray:
    # Unlike its newer generators, NumPy promises never to change what this one draws.
    return np.random.RandomState([seed, epoch]).permutation(rows)
