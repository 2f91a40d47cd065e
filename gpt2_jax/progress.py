"""The progress bar that long jobs show on standard error."""

import sys
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn


class ProgressBar:
    """Shown inside `with`, which may be entered again, and gone after it. `shown=None` is only on a terminal."""

    def __init__(self, description: str, total: int | None, *, done: int = 0, shown: bool | None = None) -> None:
        self._bar, self.is_shown = None, sys.stderr.isatty() if shown is None else shown
        if self.is_shown:
            columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
            console = Console(stderr=True, highlight=False, force_terminal=shown, force_interactive=shown)
            self._bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
            self._task = self._bar.add_task(description, total=total, completed=done)

    def add(self, count: int = 1, description: str | None = None) -> None:
        if self._bar:
            self._bar.update(self._task, advance=count, description=description)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
