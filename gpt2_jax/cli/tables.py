"""Writing rows of results: CSV, TSV or JSON Lines to a file, and JSON Lines to standard output."""

import contextlib
import csv
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpt2_jax.data.text import json_line

type Write = Callable[[Mapping[str, Any]], object]

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None}
# A spreadsheet runs a cell that starts like this, unless the cell is a plain number.
_FORMULA = re.compile(r"[\t\r]|\s*(?![-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?\s*\Z)[-+=@]")


def check_out(out: Path, source: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in _DELIMITERS:
        raise ValueError(f"--out must end in one of {', '.join(_DELIMITERS)}, which chooses its format, got {out}")
    if out.exists() and source.exists() and out.samefile(source):
        raise ValueError(f"--out is the input, {source}: name another file")
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"--out is inside the input, {source}: name a file elsewhere")
    if out.is_dir() or not out.parent.is_dir():
        raise ValueError(f"--out must be a file in a folder that exists, got {out}")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists: name another file, or replace it with --overwrite")


def free_names(ours: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Names for the columns that we add, none of which the input has. Databases do not tell names apart by case."""
    names, taken = [], {name.lower() for name in taken}
    for name in ours:
        while name in taken:
            name = f"model_{name}"
        names.append(name)
    return names


def has_header(out: Path | None) -> bool:
    return out is not None and _DELIMITERS[out.suffix.lower()] is not None


@contextlib.contextmanager
def writer(out: Path | None, columns: Sequence[str], overwrite: bool) -> Iterator[Write]:
    """A file gets its name only once it is whole. `columns` are the header, if the format has one."""
    if out is None:
        yield lambda row: print(json_line(row), flush=True)
        return
    partial = out.with_name(f"{out.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if delimiter := _DELIMITERS[out.suffix.lower()]:
                table = csv.writer(file, delimiter=delimiter)
                table.writerow(map(_cell, columns))
                yield lambda row: table.writerow([_cell(row.get(column)) for column in columns])
            else:
                yield lambda row: print(json_line(row), file=file)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    try:
        if not overwrite:
            out.touch(exist_ok=False)  # This takes the name in one step, so of two runs only one gets it.
    except FileExistsError:
        raise FileExistsError(f"{out} was made during this run, and is kept: the rows are in {partial}") from None
    partial.replace(out)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool) else value
