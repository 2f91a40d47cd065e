"""Text files, read a part at a time so that none need fit in memory. "-" is standard input, and .gz is gzip."""

import contextlib
import gzip
import io
import itertools
import json
import math
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

STDIN = Path("-")
# A line that is a record, or a text that is needed whole, must fit in memory. A pipe may never end.
MAX_LINE_CHARACTERS = 100_000_000
MAX_CHARACTERS = 500_000_000

_PART_CHARACTERS = 1 << 16
# Bytes that are not UTF-8 are read as surrogates, and UTF-16 can pass for UTF-8 with a NUL after each letter.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def read_text(path: Path, *, max_characters: float = math.inf) -> Iterator[str]:
    """The text in consecutive parts, less any empty lines at its two ends. The first is read at once."""
    parts = _without_empty_ends(_read_parts(path, max_characters))
    return itertools.chain([next(parts, "")], parts)


def read_lines(path: Path, max_characters: float = math.inf, max_lines: float = math.inf) -> Iterator[tuple[int, str]]:
    """Each line with its number and its newline, as soon as a pipe has it. The caller runs `check_text` on it."""
    characters = 0
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_LINE_CHARACTERS:
                check_text(path, number, line)
                raise at_line(path, number, f"more than {MAX_LINE_CHARACTERS:,} characters: split it into several")
            _check_size(path, characters := characters + len(line), max_characters, "characters")
            _check_size(path, number, max_lines, "lines")
            yield number, line.removeprefix("\ufeff")  # Files that were joined each bring their BOM.


def check_text(path: Path, first_line: int, part: str) -> str:
    if found := _NOT_TEXT.search(part):
        number, byte = first_line + part.count("\n", 0, found.start()), ord(found[0]) % 256
        raise at_line(path, number, f"not UTF-8 text (byte 0x{byte:02x}): save it as UTF-8")
    return part


def json_line(record: object) -> str:
    """A line of strict JSON, which has no NaN or infinity: they become null."""
    try:
        return json.dumps(record, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))


def at_line(path: Path, number: int, cause: str | Exception) -> ValueError:
    return ValueError(f"{name_of(path)}, line {number}: {cause}")


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def _read_parts(path: Path, max_characters: float) -> Iterator[str]:
    characters, line = 0, 1
    with _open(path) as file:
        while part := check_text(path, line, file.read(_PART_CHARACTERS)):
            characters, line = characters + len(part), line + part.count("\n")
            _check_size(path, characters, max_characters, "characters")
            yield part


def _check_size(path: Path, count: int, most: float, unit: str) -> None:
    if count > most:
        raise ValueError(f"{name_of(path)} has more than {most:,} {unit}: pass a part of it")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    """As UTF-8, with or without a BOM, and with any kind of line ending turned into "\\n"."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else opener(path, "rb") as binary:
            file = io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape")
            try:
                yield file
            finally:
                file.detach()  # It would close standard input.
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}): copy it again, or drop its .gz") from None
    except OSError as error:
        raise type(error)(f"cannot read {name_of(path)}: {error.strerror}") from None


def _without_empty_ends(parts: Iterable[str]) -> Iterator[str]:
    """Line breaks are held back until more text follows them."""
    held, begun = 0, False
    for part in parts:
        part = part if begun else part.lstrip("\n")
        if text := part.rstrip("\n"):
            yield from itertools.repeat("\n", held)
            yield text
            held, begun = 0, True
        held += len(part) - len(text)
