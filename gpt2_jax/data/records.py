"""The records of a data file, one at a time: CSV, TSV, JSON Lines, a JSON array, plain lines, or a folder's files."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gpt2_jax.data import text
from gpt2_jax.data.text import STDIN, at_line, check_text, name_of

type Kind = Literal["csv", "tsv", "json", "tokens", "text"]
type Lines = Iterator[tuple[int, str]]

MAX_FILES = 1_000_000

_KINDS: dict[str, Kind] = {".csv": "csv", ".tsv": "tsv", ".json": "json", ".jsonl": "json", ".ndjson": "json"}
_KINDS |= {".bin": "tokens", ".npy": "tokens"}
_NOT_DATA = re.compile(r"\..*|__MACOSX|Thumbs\.db|desktop\.ini|.*~")  # what systems and editors leave in a folder
_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d+)?\s*")
_JSON_SPACE = re.compile(r"[ \t\n]*")


class Record(NamedTuple):
    """A bad line is a record too, which raises its error when it is used. So a reader of a pipe can go on past it."""

    path: Path
    line: int  # where it begins
    content: dict[str, Any] | ValueError
    field: str = ""  # the one that `text` gives

    @property
    def fields(self) -> dict[str, Any]:
        """In the file's order. The cells of CSV and TSV are all strings."""
        if isinstance(self.content, ValueError):
            raise self.content
        return self.content

    @property
    def text(self) -> str:
        return self.string(self.field, "--field")

    def find(self, name: str) -> str | None:
        """The field's name as the file spells it, since a header may have capitals."""
        return name if name in self.fields else next((own for own in self.fields if own.lower() == name.lower()), None)

    def string(self, name: str, flag: str) -> str:
        """The text in a field, which the user can choose with `flag`."""
        if (own := self.find(name)) is None:
            raise self.error(f"no field {name!r}, only {list(self.fields)!r:.200}: name the right one with {flag}")
        if not isinstance(value := self.fields[own], str):
            raise self.error(f"{own!r} must be a string, got {json.dumps(value):.40}")
        if found := _SURROGATE.search(value):
            raise self.error(f"{own!r} has half of a surrogate pair, {found[0]!r}: remove it")
        return value

    def error(self, cause: str | Exception) -> ValueError:
        return at_line(self.path, self.line, cause)


def read_texts(
    path: Path, field: str | None, default: str, *, max_characters: float = math.inf, max_lines: float = math.inf
) -> Iterator[Record]:
    """Records whose `text` is their `field`. With none, it is the field `default`, or else their only one of text."""
    records = read_records(path, default, named=field is not None, max_characters=max_characters, max_lines=max_lines)
    return with_text(records, field, default)


def read_records(
    path: Path, default: str, *, named: bool = False, max_characters: float = math.inf, max_lines: float = math.inf
) -> Iterator[Record]:
    """Blank lines and rows are left out. A plain line, or a folder's text file, is a record with the field `default`.

    If the user has `named` a field, a file with no known suffix is JSON. The limits are for each file.
    """
    for file in files_of(path):
        kind, lines = kind_of(file, named=named), text.read_lines(file, max_characters, max_lines)
        if kind == "tokens":
            raise ValueError(f"{file} holds token ids, which only finetune reads: pass text")
        if kind in ("csv", "tsv"):
            yield from _table(file, lines, "," if kind == "csv" else "\t")
        elif kind == "json":
            yield from _json(file, lines, default)
        elif file == path:
            yield from (_line(file, number, line, default) for number, line in lines if line.strip())
        elif (whole := "".join(text.read_text(file, max_characters=text.MAX_LINE_CHARACTERS))).strip():
            yield Record(file, 1, {"file": file.relative_to(path).as_posix(), default: whole})


def with_text(records: Iterable[Record], field: str | None, default: str, flags: str = "--field") -> Iterator[Record]:
    """The first good record chooses the field for all. If it cannot, the error names the `flags` that do."""
    guessed_from = None
    for record in records:
        if isinstance(record.content, dict):
            if field is None and record.find(default) is None:
                field, guessed_from = _only_text_field(record, default, flags), record.fields.keys()
            field = default if field is None else field
            if guessed_from is not None and record.fields.keys() != guessed_from:
                cause = f"its fields, {list(record.fields)!r:.200}, differ from the first's: name one with --field"
                record = record._replace(content=record.error(cause))
            else:
                record = record._replace(field=record.find(field) or field)
        yield record


def kind_of(path: Path, *, named: bool = False) -> Kind:
    """By its suffix, before any .gz."""
    return _KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix, "json" if named else "text")


def files_of(path: Path) -> list[Path]:
    """The file itself, or those in a folder and its subfolders by name, apart from hidden ones."""
    if path == STDIN or not path.is_dir():
        return [path]
    files: list[Path] = []
    for file in _walk(path):
        if files and kind_of(file) != kind_of(files[0]):
            raise ValueError(f"{path} has files of several kinds, such as {files[0]} and {file}: pass those of one")
        if len(files) == MAX_FILES:
            raise ValueError(f"{path} has more than {MAX_FILES:,} files: join them as JSON Lines")
        files.append(file)
    if not files:
        raise ValueError(f"the folder {path} has no files: put the text in it")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(path for path in folder.iterdir() if not _NOT_DATA.fullmatch(path.name)):
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path)
        elif path.is_file():
            yield path
        else:
            raise ValueError(f"{path} is neither a file nor a plain folder: move it, or pass the files one by one")


def _only_text_field(record: Record, default: str, flags: str) -> str:
    names = [name for name, value in record.fields.items() if isinstance(value, str) and not _NUMBER.fullmatch(value)]
    if len(names) > 1:
        raise ValueError(f"{name_of(record.path)} has several text fields, {names!r:.300}: choose one with {flags}")
    # One that reads like a sentence is more likely a title, or the first row of a table that has no header.
    # A completion with no prompt is half of an example.
    return names[0] if names and names[0].isidentifier() and names[0].lower() != "completion" else default


def _line(path: Path, number: int, line: str, field: str | None) -> Record:
    """With no `field` to put it in, the line is a JSON object."""
    try:
        line = check_text(path, number, line).removesuffix("\n")
        return _object(path, number, _decode(path, number, line, 0, whole=True)[0] if field is None else {field: line})
    except ValueError as error:
        return Record(path, number, error)


def _object(path: Path, number: int, value: Any) -> Record:
    if isinstance(value, dict):
        return Record(path, number, value)
    return Record(path, number, at_line(path, number, f"expected an object with named fields, got {value!r:.40}"))


def _decode(path: Path, first_line: int, source: str, start: int, *, whole: bool = False) -> tuple[Any, int]:
    """A JSON value, and where it ends."""
    try:
        return (json.loads(source), len(source)) if whole else json.JSONDecoder().raw_decode(source, start)
    except json.JSONDecodeError as error:
        number, cause = first_line + error.lineno - 1, f"{error.msg}, at column {error.colno}"
    except (RecursionError, ValueError):
        number, cause = first_line + source.count("\n", 0, start), "too deep, or a number is too long"
    raise at_line(path, number, f"not JSON ({cause}): write one whole object on each line, or one array of objects")


def _json(path: Path, lines: Lines, default: str) -> Iterator[Record]:
    may_be_array = True
    for number, line in lines:
        if may_be_array and line.lstrip().startswith("["):
            yield from _array(path, number, _joined(path, itertools.chain([(number, line)], lines)), default)
        elif line.strip():
            may_be_array = False
            yield _line(path, number, line, None)


def _joined(path: Path, lines: Lines) -> str:
    held, size = [], 0
    for number, line in lines:
        held.append(check_text(path, number, line))
        if (size := size + len(line)) > text.MAX_CHARACTERS:
            raise ValueError(f"{name_of(path)} has more than {text.MAX_CHARACTERS:,} characters: save it as JSON Lines")
    return "".join(held)


def _array(path: Path, first_line: int, source: str, default: str) -> Iterator[Record]:
    """Decodes an element at a time, so as to know its line. One that is a string is the field `default`."""

    def after_space(at: int) -> int:
        return _JSON_SPACE.match(source, at).end()  # type: ignore[union-attr]

    line, counted, at = first_line, 0, after_space(source.index("[") + 1)
    while not source.startswith("]", at):
        line, counted = line + source.count("\n", counted, at), at
        value, end = _decode(path, first_line, source, at)
        yield _object(path, line, {default: value} if isinstance(value, str) else value)
        if source.startswith(",", at := after_space(end)):
            at = after_space(at + 1)
        elif not source.startswith("]", at):
            raise at_line(path, line + source.count("\n", counted, end), "not JSON: a ',' or a ']' must follow this")
    if (rest := after_space(at + 1)) < len(source):
        raise at_line(path, line + source.count("\n", counted, rest), "not JSON: the array has ended, so remove this")


def _table(path: Path, lines: Lines, delimiter: str) -> Iterator[Record]:
    header: list[str] = []
    for number, cells in _rows(path, lines, delimiter):
        while not cells[-1].strip() and len(cells) > len(header):
            cells.pop()
        if not header:
            header = [name.strip() for name in cells]
            if len(set(header)) < len(header):
                raise at_line(path, number, f"the header, {header!r:.200}, has a name twice: give each column its own")
        elif len(cells) > len(header):
            cause = f"{len(cells)} cells, but the header is {header!r:.200}"
            remedy = "make the columns' names the first row, and put quotes around a cell that holds the separator"
            yield Record(path, number, at_line(path, number, f"{cause}: {remedy}"))
        else:
            yield Record(path, number, dict(itertools.zip_longest(header, cells, fillvalue="")))


def _rows(path: Path, lines: Lines, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, and the line that it begins on."""
    first, header = next(((number, line) for number, line in lines if line.strip()), (1, ""))
    # Where a comma is the decimal mark, a spreadsheet's "CSV" has semicolons.
    delimiter = next((mark for mark in (delimiter, *";\t,") if mark in header), delimiter)
    if header.strip("\n") == f"sep={delimiter}":  # a hint for Excel
        first, header = next(lines, (first, ""))
    is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0  # typed as "a, b, c"
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_LINE_CHARACTERS))
    checked = (check_text(path, *line) for line in itertools.chain([(first, header)], lines))
    reader, number = csv.reader(checked, delimiter=delimiter, skipinitialspace=is_spaced, strict=True), first
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        remedy = 'a cell that begins with " must end with one, and have each " inside it doubled'
        raise at_line(path, number, f"cannot read this row ({error}): {remedy}") from None
