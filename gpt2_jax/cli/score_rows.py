"""gpt2-jax score --texts: each row of a file, scored alone. This imports JAX."""

import dataclasses
import itertools
import math
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from gpt2_jax.cli import tables, terminal
from gpt2_jax.data.records import Record, read_texts
from gpt2_jax.data.text import STDIN, name_of
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.progress import ProgressBar
from gpt2_jax.scoring import Example, Score, encode_example, score_examples

# What each kind of row adds to the input's columns, before logprob and surprisal.
_COLUMNS = {
    "text": ("tokens",),
    "word": ("word_index", "word", "start", "end"),
    "token": ("token_index", "token", "token_id", "start", "end", "entropy", "rank"),
}


@dataclasses.dataclass(frozen=True)
class RowScorer:
    """The fields are the command's flags."""

    lm: LanguageModel
    texts: Path
    field: str | None
    context: str
    context_field: str | None
    bos: bool | None
    per: str
    boundary_correction: bool

    def run(self, out: Path | None, overwrite: bool) -> int:
        """Returns how many rows failed. Only those of a pipe can, since a file is checked first."""
        records, total = self._records(), None
        if self.texts != STDIN and (self.texts.is_file() or self.texts.is_dir()):
            columns, total = self._check_file()
        else:  # A pipe can be read only once, so its first good row gives the columns.
            records, ahead = itertools.tee(records)
            columns = next((list(record.fields) for record in ahead if isinstance(record.content, dict)), [])
            del ahead  # or it would keep every row
        added = (*_COLUMNS[self.per], "logprob", "surprisal")
        header = columns if tables.has_header(out) else None
        records, again = itertools.tee(records)
        scores = score_examples(self.lm.model, self.lm.tokenizer, (self._example(record, header) for record in again))
        # Rows that go to the terminal show the progress themselves, and would break into the bar.
        failures, bar = 0, ProgressBar("rows", total, shown=False if out is None and sys.stdout.isatty() else None)
        with tables.writer(out, [*columns, *tables.free_names(added, columns)], overwrite) as write, bar:
            for record, score in zip(records, scores, strict=True):
                if isinstance(score, ValueError):
                    terminal.note(f"error: {score}")
                    failures += 1
                else:
                    names = tables.free_names(added, [*columns, *record.fields])
                    for *values, logprob in self._rows(score):
                        ours = zip(names, [*values, logprob, 0 - logprob / math.log(2)], strict=True)  # never -0.0
                        write(record.fields | dict(ours))
                bar.add()
        return failures

    def _records(self) -> Iterator[Record]:
        records = read_texts(self.texts, self.field, "text")
        if (first := next(records, None)) is None:
            raise ValueError(f"{name_of(self.texts)} has no texts: put one on each line or row")
        return itertools.chain([first], records)

    def _check_file(self) -> tuple[list[str], int]:
        """Returns all the rows' columns, and the number of rows."""
        columns: dict[str, None] = {}
        count = 0
        for record in self._records():
            if isinstance(example := self._example(record, None), ValueError):
                raise example
            columns |= dict.fromkeys(record.fields)
            count += 1
        return list(columns), count

    def _example(self, record: Record, header: Collection[str] | None) -> Example | ValueError:
        try:
            text = record.text
            context = record.string(self.context_field, "--context-field") if self.context_field else self.context
            if header is not None and (new := [name for name in record.fields if name not in header]):
                raise record.error(f"the table has no column for {new!r:.200}: write JSON Lines, or read a file")
        except ValueError as error:
            return error
        try:
            return encode_example(self.lm.model, self.lm.tokenizer, text, context, self.bos)
        except ValueError as error:
            return record.error(error)

    def _rows(self, score: Score) -> Iterator[tuple[Any, ...]]:
        """The values of `_COLUMNS`, and the logprob."""
        if self.per == "text":
            yield len(score.tokens), math.fsum(score.logprobs)
        elif self.per == "word":
            for index, word in enumerate(score.words(boundary_correction=self.boundary_correction)):
                yield index, word.text, word.start, word.end, word.logprob
        else:
            for at, (start, end) in enumerate(score.offsets):
                token = at, score.text[start:end], score.tokens[at], start, end
                yield *token, score.entropies[at], score.ranks[at], score.logprobs[at]
