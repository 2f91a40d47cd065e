"""A launch's rows as arrays. Every option is data in them, so no option needs another program.

The host pays for each array that it sends, so a row's numbers travel together.
"""

import dataclasses
import functools
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np

from gpt2_jax.engine.options import Settings
from gpt2_jax.engine.pages import SCRATCH
from gpt2_jax.engine.scheduler import Pages
from gpt2_jax.engine.sequence import Sequence
from gpt2_jax.generation.processors import Constraint
from gpt2_jax.generation.sampling import NUMBERS, PAD, WARPERS, IdSequences, LogitBias, Sampling

IN_POOL = -2  # in place of a row's newest token: the launch before this one is still choosing it
# What a row needs done to its logits. A launch does what its neediest row does.
GREEDY, SAMPLE, PROCESS, RANK = range(4)

# Each option, with the value at which it has no effect.
_FLOATS = {
    **{"temperature": 1, "top_p": 1, "min_p": 0},
    **{"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
}
_INTEGERS = {
    "top_k": 0,
    "penalty_window": 2**31 - 1,
    "penalize_prompt": 1,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
}
_STATE = ("position", "steps", "generated", "token", "seed_high", "seed_low", "prompt", "sample")
_COLUMNS = (*_STATE, "need", *_INTEGERS, *_FLOATS)
# The widths of the lists. A longer one takes the next size, eight times as large, which is another program.
_EOS_IDS, _BIASES, _BAD_WORDS, _WORD_LENGTH = 8, 512, 64, 8
_MOST_RANKED = 20


class Lists(NamedTuple):
    """The options that most launches lack. Their empty form stays on the device."""

    bias: LogitBias  # [B, n]; a suppressed token's is -inf
    bad_words: Any  # [B, count, length], newest first
    constraint: Constraint


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Rows past the sequences are padding, and take no steps."""

    numbers: Any  # int32 [B, the columns, then the EOS ids, then the page table]
    lists: Lists
    table_start: int = dataclasses.field(metadata={"static": True})

    def column(self, name: str) -> jax.Array:
        column = self.numbers[:, _COLUMNS.index(name)]
        return jax.lax.bitcast_convert_type(column, np.float32) if name in _FLOATS else column

    @property
    def eos(self) -> jax.Array:
        return self.numbers[:, len(_COLUMNS) : self.table_start]

    @property
    def page_table(self) -> jax.Array:
        return self.numbers[:, self.table_start :]

    def sampling(self, need: int, **others: Any) -> Sampling:
        """Inside jit: the options that rows with this need may have. `others` are those of the whole launch."""
        if need == GREEDY:
            return Sampling()
        numbers: dict[str, Any] = {name: self.column(name) for name in _FLOATS | _INTEGERS}
        if need == SAMPLE:
            return Sampling(**{name: numbers[name] for name in WARPERS})
        lists: dict[str, Any] = {"logit_bias": self.lists.bias, "bad_words_ids": IdSequences(self.lists.bad_words)}
        return Sampling(**numbers, **lists, **others)


class Shape(NamedTuple):
    """The sizes that a launch's arrays are padded to."""

    rows: int
    pages: int  # in a row's table
    steps: int
    vocab_size: int


class _Row(NamedTuple):
    """The part of a row that its settings decide."""

    columns: tuple[int, ...]  # with a float's bits
    bias: dict[int, float]
    bad_words: np.ndarray


_rows = weakref.WeakKeyDictionary[Settings, _Row]()


def _row(settings: Settings) -> _Row:
    if row := _rows.get(settings):
        return row
    sampling = settings.sampling
    given = {name: value.item() for name in NUMBERS if (value := getattr(sampling, name)) is not None}
    values = _FLOATS | _INTEGERS | given | ({} if sampling.is_random else {"temperature": 0})
    bias = {} if sampling.logit_bias is None else dict(zip(*map(np.ndarray.tolist, sampling.logit_bias), strict=True))
    words = np.unique(sampling.bad_words_ids.ids, axis=0) if sampling.bad_words_ids else np.full((0, 2), PAD)
    suppressed = [] if sampling.suppress_tokens is None else sampling.suppress_tokens.tolist()
    bias |= dict.fromkeys([*suppressed, *words[words[:, 1] == PAD, 0].tolist()], -np.inf)
    processes = any(values[name] != off for name, off in (_FLOATS | _INTEGERS).items() if name not in WARPERS)
    need = (
        PROCESS
        if processes or bias or len(words) or sampling.logits_processor or settings.grammar
        else int(sampling.is_random)
    )
    integers = RANK if sampling.top_logprobs else need, *(values[name] for name in _INTEGERS)
    bits = np.array([values[name] for name in _FLOATS], np.float32).view(np.int32).tolist()
    row = _rows[settings] = _Row((*integers, *bits), bias, words[words[:, 1] != PAD])
    return row


def need_of(settings: Settings) -> int:
    return _row(settings).columns[0]


def pack_decode(decode: list[tuple[Sequence, int]], shape: Shape) -> Batch:
    sequences = [sequence for sequence, _ in decode]
    rows, eos_ids = [_row(one.settings) for one in sequences], _width(_EOS_IDS, [one.settings.eos for one in sequences])
    numbers = np.zeros((shape.rows, len(_COLUMNS) + eos_ids + shape.pages), np.int64)
    for index, ((one, steps), row) in enumerate(zip(decode, rows, strict=True)):
        newest, eos = IN_POOL if one.queued else one.ids[-1], (*one.settings.eos, *[PAD] * eos_ids)[:eos_ids]
        state = len(one.ids) + one.queued - 1, steps, one.generated + one.queued, newest
        values = (*state, *divmod(one.seed[0], 2**32), *one.seed[1:], *row.columns, *eos, *one.pages)
        numbers[index, : len(values)] = values
    return Batch(numbers.astype(np.int32), _pack_lists(sequences, rows, shape), len(_COLUMNS) + eos_ids)


def _pack_lists(sequences: list[Sequence], rows: list[_Row], shape: Shape) -> Lists:
    lists = _no_lists(shape._replace(pages=0), jax.default_device.value)
    if any(row.bias for row in rows):
        ids = np.full((shape.rows, _width(_BIASES, [row.bias for row in rows])), PAD, np.int32)
        values = np.zeros(ids.shape, np.float32)
        for index, (_, bias, _) in enumerate(rows):
            ids[index, : len(bias)], values[index, : len(bias)] = list(bias), list(bias.values())
        lists = lists._replace(bias=LogitBias(ids, values))
    if any(len(row.bad_words) for row in rows):
        each = [row.bad_words for row in rows]
        words = np.full(
            (shape.rows, _width(_BAD_WORDS, each), _width(_WORD_LENGTH, [one.T for one in each])), PAD, np.int32
        )
        for index, one in enumerate(each):
            words[index, : len(one), : one.shape[1]] = one
        lists = lists._replace(bad_words=words)
    if any(sequence.matcher for sequence in sequences):
        forced, allowed = constraint = Constraint.none(shape.rows, shape.steps, shape.vocab_size)
        for index, matcher in enumerate(sequence.matcher for sequence in sequences):
            if matcher:
                forced[index, : len(matcher.forced)], allowed[index] = matcher.forced, matcher.allowed
        lists = lists._replace(constraint=constraint)
    return lists


@functools.lru_cache(maxsize=16)
def _no_lists(shape: Shape, device: object) -> Lists:
    bias = LogitBias(np.full((shape.rows, _BIASES), PAD, np.int32), np.zeros((shape.rows, _BIASES), np.float32))
    words = np.full((shape.rows, _BAD_WORDS, _WORD_LENGTH), PAD, np.int32)
    return jax.device_put(Lists(bias, words, Constraint.none(shape.rows, shape.steps, shape.vocab_size)))


def ranked(decode: list[tuple[Sequence, int]], vocab_size: int) -> int:
    """How many of the likeliest tokens the program can report."""
    return min(_width(_MOST_RANKED, [range(one.settings.sampling.top_logprobs or 0) for one, _ in decode]), vocab_size)


def _width(least: int, lists: list[Any]) -> int:
    longest = max(map(len, lists), default=0)
    while least < longest:
        least *= 8
    return least


def pack_prefill(prefill: Pages, rows: int, width: int, pages: int, page_size: int, to_end: bool = False) -> np.ndarray:
    """int32 [rows, 3 + width + pages]: each page's first position, its number of tokens, a place, those, and its table.

    With `to_end`, a prompt's last token is read too. The place is where in the pool the token after that is to go.
    """
    packed = np.full((rows, 3 + width + pages), SCRATCH, np.int32)
    for row, (sequence, start) in zip(packed, prefill, strict=False):
        ids = sequence.ids[start : min(start + page_size, len(sequence.ids) - (not to_end))]
        table = sequence.pages[: start // page_size + 1]
        row[0], row[1], row[3 : 3 + len(ids)], row[3 + width :][: len(table)] = start, len(ids), ids, table
        if to_end:
            page, slot = divmod(len(sequence.ids), page_size)
            row[2] = sequence.pages[page] * page_size + slot
    return packed
