"""Writing text that came from a model or a file, which must never act on the terminal."""

import sys

from rich import box
from rich.console import Console
from rich.table import Column, Table

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def visible(text: str) -> str:
    """Spells out the control characters, apart from newline and tab."""
    return text.translate(_CONTROLS)


def write(text: str) -> None:
    """To standard output, at once."""
    print(visible(text), end="", flush=True)


def note(message: str) -> None:
    """A line for the person watching, on standard error."""
    print(visible(message), file=sys.stderr, flush=True)


def console() -> Console:
    """Standard output, where `[bold]` and `:smile:` are only text."""
    return Console(markup=False, emoji=False, highlight=False)


def table(*columns: str | Column) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def numbers(*headers: str) -> list[Column]:
    return [Column(header, justify="right", no_wrap=True) for header in headers]
