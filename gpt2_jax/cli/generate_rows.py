"""gpt2-jax generate --prompts: a completion for each row of a file. This imports JAX."""

import array
import contextlib
import hashlib
import itertools
import json
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpt2_jax.cli import resume, tables, terminal
from gpt2_jax.cli.generate import fields_of
from gpt2_jax.cli.options import Options
from gpt2_jax.data.records import Record, kind_of, read_texts
from gpt2_jax.data.text import json_line, name_of
from gpt2_jax.engine import results
from gpt2_jax.engine.options import KNOWN
from gpt2_jax.engine.request import CheckedRequest, Request
from gpt2_jax.generation.sampling import NUMBERS
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.progress import ProgressBar

_ADDED = ("index", "prompt", "text", "tokens", "logprobs", "finish_reason", "top_logprobs")
_CELL_OPTIONS = (*NUMBERS, "max_new_tokens", "max_length", "seed")  # those that a table's cell can hold
_KEPT_ROWS = 1024  # The first rows stay as they were checked, so that the device need not wait for a second reading.
_ERASE_LINE = "\r\x1b[K"


class RowGenerator:
    """A row's draws depend on the seed and its index alone, so it does not matter which other rows run."""

    def __init__(self, lm: LanguageModel, prompts: Path, field: str | None, options: Options, seed: int | None) -> None:
        """`seed` is that of an earlier run, for when `options` have none."""
        self._lm, self._prompts, self._field, self._options = lm, prompts, field, options
        self._seed = options.get("seed", secrets.randbits(63) if seed is None else seed)
        self._call = lm.call(options | {"seed": self._seed}, None)
        self._columns: dict[str, None] = {}
        self._kept: list[CheckedRequest] = []
        self._lines = array.array("I")  # for each row of a file, the lines that it has yet to get
        self.tokens = self.failures = 0

    def run(self, out: Path | None, resumes: bool, overwrite: bool) -> None:
        digest = self._check_file() if resume.can_be_read_again(self._prompts) else None
        if out is None:
            self._print_in_order()
            return
        run = digest and resume.Run.of(self._lm, digest, self._options, self._seed)
        with resume.opened(out, run or None, resumes, overwrite, self._names()["index"], self._lines) as file:
            for _, lines in self._finished():
                file.write(lines.encode())
                file.flush()

    def _print_in_order(self) -> None:
        # On a terminal the progress bar has the last line. It draws itself again below ours.
        start, waiting, due = _ERASE_LINE if sys.stdout.isatty() else "", {}, 0
        for index, lines in self._finished():
            waiting[index] = lines
            while due in waiting:
                print(start + waiting.pop(due), end="", flush=True)
                due += 1

    def _check_file(self) -> str:
        """Checks every row before any runs. Returns a digest of them all."""
        digest = hashlib.sha256()
        for index, record in enumerate(self._records()):
            request = self._request(index, record)
            self._kept += [request] if index < _KEPT_ROWS else []
            self._lines.append(request.settings.sampling.returned)
            self._columns |= dict.fromkeys(_other_fields(record))
            digest.update(json.dumps([record.field, record.fields]).encode())
        if own := [name for name in self._columns if name in _options_in(record)]:
            terminal.note(f"these fields are each row's own options: {', '.join(own)}")
        return digest.hexdigest()

    def _finished(self) -> Iterator[tuple[int, str]]:
        """Each row's index and lines, as it finishes. One that fails has none."""
        running: dict[int, tuple[int, Record]] = {}
        unreadable: list[ValueError] = []

        def requests() -> Iterator[CheckedRequest | Exception]:
            rows = (row for row in enumerate(self._records()) if row[0] >= len(self._lines) or self._lines[row[0]])
            try:
                for number, (index, record) in enumerate(rows):
                    running[number] = index, record
                    yield self._kept[index] if index < len(self._kept) else self._request_or_error(index, record)
            except ValueError as error:  # The rows before this still finish.
                unreadable.append(error)

        bar = ProgressBar("prompts", len(self._lines) or None, done=self._lines.count(0))
        finishing = results.as_completed(self._lm.engine, self._call.source, requests(), None, bar)
        with contextlib.closing(finishing):
            for number, result in finishing:
                index, record = running.pop(number)
                yield index, self._as_lines(index, record, result)
        if unreadable:
            raise unreadable[0]

    def _as_lines(self, index: int, record: Record, result: results.Result | Exception) -> str:
        if isinstance(result, ValueError):
            terminal.note(f"error: {result if isinstance(result, _RowError) else record.error(result)}")
            self.failures += 1
            return ""
        if isinstance(result, Exception):
            raise result
        others, lines = _other_fields(record), ""
        names = self._names(*others)
        for completion in result if isinstance(result, list) else [result]:
            added = {"index": index, "prompt": record.text, **fields_of(completion)}
            lines += json_line(others | {names[name]: value for name, value in added.items()}) + "\n"
            self.tokens += len(completion.tokens)
        return lines

    def _names(self, *taken: str) -> dict[str, str]:
        return dict(zip(_ADDED, tables.free_names(_ADDED, [*self._columns, *taken]), strict=True))

    def _records(self) -> Iterator[Record]:
        records = read_texts(self._prompts, self._field, "prompt")
        if (first := next(records, None)) is None:
            raise ValueError(f"{name_of(self._prompts)} has no prompts: put one on each line or row")
        return itertools.chain([first], records)

    def _request(self, index: int, record: Record) -> CheckedRequest:
        prompt = record.text
        try:
            return self._call.check(index, Request(prompt, **_own_options(record)), "the prompt")
        except ValueError as error:
            raise record.error(error) from None

    def _request_or_error(self, index: int, record: Record) -> CheckedRequest | Exception:
        try:
            return self._request(index, record)
        except ValueError as error:
            return _RowError(error)


class _RowError(ValueError):
    """One that names its line already."""


def _other_fields(record: Record) -> dict[str, Any]:
    return {name: value for name, value in record.fields.items() if name != record.field}


def _options_in(record: Record) -> tuple[str, ...]:
    return _CELL_OPTIONS if kind_of(record.path) in ("csv", "tsv") else KNOWN


def _own_options(record: Record) -> dict[str, Any]:
    names = _options_in(record)
    options = {name: value for name, value in _other_fields(record).items() if name in names}
    if names is _CELL_OPTIONS:
        return {name: _number(cell) for name, cell in options.items() if cell.strip()}
    if isinstance(bias := options.get("logit_bias"), dict):  # JSON's keys are all strings.
        options["logit_bias"] = {_number(id): value for id, value in bias.items()}
    return options


def _number(text: str) -> int | float | str:
    """Other text stays as it is, for the option's own check to refuse."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text
