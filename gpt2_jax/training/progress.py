"""What a person sees of a run, on standard error."""

import collections
import contextlib
import datetime
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

type Record = dict[str, Any]

_STEPS_AVERAGED = 20
_PLAIN_LINES = 20


@contextlib.contextmanager
def showing_progress(first: int, steps: int, batch_tokens: int) -> Iterator[Callable[[Record], None]]:
    """Gives a function to pass each record to. A terminal gets a bar, and a log a line now and then."""
    console, speeds = Console(stderr=True, highlight=False), collections.deque[float](maxlen=_STEPS_AVERAGED)
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, redirect_stdout=False)
    task = bar.add_task("compiling", total=steps, completed=first)

    def show(record: Record) -> None:
        step = record["step"]
        if "validation_loss" in record:
            print(f"step {step}/{steps}: validation loss {record['validation_loss']:.4f}", file=sys.stderr, flush=True)
            return
        speeds.append(record["tokens_per_second"])
        speed = statistics.median(speeds)
        left = datetime.timedelta(seconds=round((steps - step) * batch_tokens / speed))
        status = f"loss {record['loss']:.4f}, {speed:,.0f} tokens/s, {left} left"
        bar.update(task, completed=step, description=status)
        if not console.is_interactive and step % max(steps // _PLAIN_LINES, 1) == 0:
            print(f"step {step}/{steps}: {status}", file=sys.stderr, flush=True)

    if first:
        print(f"resuming from the checkpoint of step {first}", file=sys.stderr, flush=True)
    with bar if console.is_interactive else contextlib.nullcontext():
        yield show
