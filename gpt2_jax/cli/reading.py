"""The texts and prompts that commands take from an argument, a file or standard input."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

from gpt2_jax.data import text
from gpt2_jax.data.records import read_texts

# A chat's messages are all read before the first is answered, and a pipe may never end.
MAX_PROMPT_LINES = 5_000_000
_MAX_PIPED_PROMPT_CHARACTERS = 4_000_000


def read_text(argument: str | None, file: Path | None = None, *, max_characters: float = math.inf) -> Iterator[str]:
    """In parts: the argument as it is, or else the file, or else standard input."""
    if argument is not None and file is not None:
        raise ValueError("got both a text and a file: pass one of them")
    if argument is not None and argument != str(text.STDIN):
        return iter([argument])
    if argument is None and file is None and sys.stdin.isatty():
        raise ValueError('got no text: pass it in quotes, such as "Alan Turing was", or pipe it in')
    return text.read_text(file or text.STDIN, max_characters=max_characters)


def read_prompt(argument: str | None) -> str:
    return "".join(read_text(argument, max_characters=_MAX_PIPED_PROMPT_CHARACTERS))


def read_prompts(path: Path, field: str | None) -> list[tuple[int, str]]:
    """The line number and the prompt of each record."""
    records = read_texts(path, field, "prompt", max_characters=text.MAX_CHARACTERS, max_lines=MAX_PROMPT_LINES)
    prompts = [(record.line, record.text) for record in records]
    if not prompts:
        raise ValueError(f"{text.name_of(path)} has no prompts: put one on each line")
    return prompts
