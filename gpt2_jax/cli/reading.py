"""Text and prompts from files and standard input. A path of "-" is standard input."""

import json
import sys
from pathlib import Path

from gpt2_jax.tokenizer import MAX_PROMPT_CHARACTERS, checked_prompt

STDIN = Path("-")
_MAX_PROMPT_BYTES = 4 * MAX_PROMPT_CHARACTERS
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_text(argument: str | None, file: Path | None = None, *, limit: int = -1) -> str:
    """The argument as it is; or else the file, or standard input, less any empty lines at its two ends."""
    if argument is not None and file is not None:
        raise ValueError("got both a text and a file: pass one of them")
    if argument is not None and argument != str(STDIN):
        return argument
    if argument is None and file is None and sys.stdin.isatty():
        raise ValueError('got no text: pass it in quotes, such as "Alan Turing was", or pipe it in')
    return _decode(file or STDIN, limit).strip("\n")


def read_prompt(argument: str | None) -> str:
    """A pipe may never end, so it is read only as far as a prompt could go."""
    return checked_prompt(read_text(argument, limit=_MAX_PROMPT_BYTES))


def read_prompts(path: Path, field: str | None) -> list[str]:
    return list(prompts_by_line(path, field).values())


def prompts_by_line(path: Path, field: str | None) -> dict[int, str]:
    """A prompt from each line that is not blank: the line itself or, in JSON Lines, its `field`."""
    if field is None and path.suffix.lower() in JSON_SUFFIXES:
        field = "prompt"
    prompts = {}
    for number, line in enumerate(_decode(path).split("\n"), start=1):
        line = line.removeprefix("\ufeff")  # Files that were joined each bring their BOM.
        try:
            if line.strip():
                prompts[number] = checked_prompt(line if field is None else json_field(line, field))
        except ValueError as error:
            raise at_line(path, number, error) from None
    if not prompts:
        raise ValueError(f"{_name(path)} has no prompts: put one on each line")
    return prompts


def json_field(line: str, field: str) -> str:
    try:
        record = json.loads(line)
    except (json.JSONDecodeError, RecursionError) as error:
        cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep"
        raise ValueError(f"not JSON ({cause}): JSON Lines has one whole object on each line") from None
    if not isinstance(record, dict):
        raise ValueError(f'expected an object such as {{"{field}": "Hello"}}, got {line.strip()[:40]}')
    if field not in record:
        raise ValueError(f"no field {field!r}, only {list(record)!r:.200}: name the right one with --field")
    if not isinstance(record[field], str):
        raise ValueError(f"{field!r} must be a string, got {json.dumps(record[field]):.40}")
    return record[field]


def _decode(path: Path, limit: int = -1) -> str:
    """UTF-8, with or without a BOM, and with any kind of line ending turned into "\\n"."""
    try:
        data = sys.stdin.buffer.read(limit) if path == STDIN else path.read_bytes()
    except OSError as error:
        raise type(error)(f"cannot read {_name(path)}: {error.strerror}") from None
    if len(data) == limit:
        raise ValueError(f"{_name(path)} has {limit:,} bytes or more: cut it to fit the context")
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        # UTF-16 can pass for UTF-8 with a NUL after each letter.
        if b"\0" in data:
            raise UnicodeDecodeError("utf-8", data, data.index(0), data.index(0) + 1, "NUL")
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise at_line(path, line, f"not UTF-8 text (byte 0x{byte:02x}): save it as UTF-8") from None


def at_line(path: Path, number: int, cause: str | Exception) -> ValueError:
    return ValueError(f"{_name(path)}, line {number}: {cause}")


def _name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)
