"""A corpus as rows and batches. A step's batch depends on its number alone, so a run can resume at any."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from gpt2_jax.training.config import TrainingConfig
from gpt2_jax.training.corpus import in_parts
from gpt2_jax.training.examples import is_examples
from gpt2_jax.training.step import Batch

_LENGTH_MULTIPLE = 32
_LONGEST_BY_DEFAULT = 2048  # One stray example must not make every row as long as a Llama's context.


class LeftOutWarning(UserWarning):
    """Some examples are not trained on."""


class Batches:
    """With no `validation`, that is the end of `tokens`: rows from all over would share documents with the rest.

    An example that is left out is named by its `place`, a line or an index.
    """

    def __init__(
        self,
        config: TrainingConfig,
        eos: int | None,
        tokens: np.ndarray,
        validation: np.ndarray | None,
        place: str = "index",
    ) -> None:
        if not len(tokens):
            raise ValueError("the corpus is empty: give it some text")
        if validation is not None and len(validation) < 2 and not is_examples(validation):
            raise ValueError(f"the validation text needs at least 2 tokens, got {len(validation)}: give it more")

        def rows(corpus: np.ndarray, name: str, held_out: float) -> list[DocumentRows] | list[ExampleRows]:
            if not is_examples(corpus):
                return [DocumentRows(config, eos, part) for part in np.split(corpus, [_kept(len(corpus), held_out)])]
            spans = Spans.of(corpus).usable(corpus, config.sequence_length, name, place)
            kept = _kept(len(spans.starts), held_out)
            return [ExampleRows(config, corpus, spans.at(part)) for part in (slice(kept), slice(kept, None))]

        both = rows(tokens, "examples", config.validation_fraction if validation is None else 0)
        self._config, self.training = config, both[0]
        self.validation = both[1] if validation is None else rows(validation, "validation examples", 0)[0]
        needed = config.batch_size * config.sequence_length + 1
        if isinstance(self.training, DocumentRows) and (kept := len(self.training.tokens)) < needed:
            held_out = f" ({kept:,} once validation has its share)" if kept < len(tokens) else ""
            raise ValueError(
                f"the corpus has {len(tokens):,} tokens{held_out}, and one batch of {config.batch_size} x"
                f" {config.sequence_length} needs {needed:,}: add text, or lower batch_size or sequence_length"
            )

    def batch(self, step: int) -> Batch:
        """Each epoch takes every row once, in an order of its own. A batch may run on into the next."""
        size, rows = self._config.batch_size, len(self.training)
        places = (divmod(place, rows) for place in range(step * size, (step + 1) * size))
        return self.training.read([_order(self._config.seed, epoch, rows)[at] for epoch, at in places])

    def validation_batches(self) -> Iterator[Batch]:
        """Always the same rows: all of them, or as many as the config allows, evenly spaced."""
        size, rows = self._config.batch_size, len(self.validation)
        count = min(rows, size * self._config.validation_batches)
        for start in range(0, count, size):
            yield self.validation.read([at * rows // count for at in range(count)[start : start + size]])


class DocumentRows:
    """Row r is the tokens from r x length to (r + 1) x length, inclusive, so each is predicted once."""

    def __init__(self, config: TrainingConfig, eos: int | None, tokens: np.ndarray) -> None:
        self._config, self._eos, self.tokens = config, eos, tokens

    def __len__(self) -> int:
        return len(range(1, len(self.tokens), self._config.sequence_length))

    def read(self, rows: Sequence[int]) -> Batch:
        length, (tokens, lengths) = self._config.sequence_length, _empty(self._config)
        for index, row in enumerate(rows):
            ids = self.tokens[row * length : (row + 1) * length + 1]
            tokens[index, : len(ids)], lengths[index] = ids, len(ids)
        # EOS is the last target of one document and the first input of the next, as BOS is for an empty prompt.
        segment_ids = np.cumsum(tokens == self._eos, 1, np.int32) if self._config.separate_documents else None
        return Batch(tokens, lengths, segment_ids)


class Spans(NamedTuple):
    """Where examples lie in their array."""

    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, examples: np.ndarray) -> Self:
        found, offset = [np.empty(0, int)], 0
        for part in in_parts(examples):
            found.append(offset + np.flatnonzero(part["source"] >= 0))
            offset += len(part)
        return cls(starts := np.concatenate(found), np.diff(starts, append=offset))

    def at(self, index: slice | np.ndarray) -> "Spans":
        return Spans(self.starts[index], self.sizes[index])

    def usable(self, examples: np.ndarray, length: int, name: str, place: str) -> "Spans":
        """Those that fit a row and have something to learn from. It warns of any others."""
        is_empty, is_long = self.sizes < 2, self.sizes > length + 1
        needed = self.sizes.max(initial=0) - 1
        too_long = f"do not fit a row of {length:,} tokens"
        raise_it = f"shorten them, or raise sequence_length (--sequence-length) to {needed:,} if the context allows"
        faults = [
            f"{which.sum():,} of {len(which):,} {name} {cause}, the first at {place}"
            f" {examples['source'][self.starts[which.argmax()]]}: {remedy}"
            for which, cause, remedy in (
                (is_empty, "have nothing to learn from", "give each a completion, or an assistant's reply"),
                (is_long, too_long, raise_it),
            )
            if which.any()
        ]
        if (is_empty | is_long).all():
            raise ValueError("; and ".join(faults) or f"there are no {name}: pass some")
        for fault in faults:
            warnings.warn(f"{fault}. They are left out", LeftOutWarning, stacklevel=6)
        return self.at(~(is_empty | is_long))


class ExampleRows:
    """Whole examples, shuffled once and packed into rows, where each is a segment that sees no other."""

    def __init__(self, config: TrainingConfig, examples: np.ndarray, spans: Spans) -> None:
        self._config, self._examples = config, examples
        self._spans = spans.at(np.random.RandomState(config.seed).permutation(len(spans.starts)))
        ends, self._firsts = np.cumsum(np.append(0, self._spans.sizes)), [0]  # each row's first example, and the end
        while (first := self._firsts[-1]) < len(spans.starts):
            self._firsts.append(int(np.searchsorted(ends, ends[first] + config.sequence_length + 1, "right")) - 1)

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def read(self, rows: Sequence[int]) -> Batch:
        tokens, lengths = _empty(self._config)
        begins, loss_mask = np.zeros(tokens.shape, bool), np.zeros(tokens.shape, bool)
        for index, row in enumerate(rows):
            spans = zip(*self._spans.at(slice(*self._firsts[row : row + 2])), strict=True)
            packed = np.concatenate([self._examples[start : start + size] for start, size in spans])
            lengths[index], filled = len(packed), np.s_[index, : len(packed)]
            tokens[filled], loss_mask[filled] = packed["token"], packed["loss_mask"]
            begins[filled] = packed["source"] >= 0
        return Batch(tokens, lengths, np.cumsum(begins, 1, np.int32), loss_mask)


def fitting_length(corpora: Sequence[np.ndarray], context: int) -> int:
    """A row that holds the longest of the examples. A longer one would give a small set too few steps an epoch."""
    sizes = np.concatenate([Spans.of(corpus).sizes for corpus in corpora if is_examples(corpus)])
    most = min(context, _LONGEST_BY_DEFAULT)
    inputs = int(sizes.max(initial=2)) - 1
    return min(inputs + -inputs % _LENGTH_MULTIPLE, most)


def _kept(count: int, held_out: float) -> int:
    return count - int(count * held_out)


def _empty(config: TrainingConfig) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros((config.batch_size, config.sequence_length + 1), np.int32), np.zeros(config.batch_size, np.int32)


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, rows: int) -> np.ndarray:
    # Unlike its newer generators, NumPy promises never to change what this one draws.
    return np.random.RandomState([seed, epoch]).permutation(rows)
