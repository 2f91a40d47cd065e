"""gpt2-jax generate"""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpt2_jax.cli import reading, terminal
from gpt2_jax.cli.options import BEAMS, DECODING, ENGINE, LOADING, RESULTS, Options, with_flags
from gpt2_jax.data.text import json_line

if TYPE_CHECKING:
    from gpt2_jax.engine.stream import Completion
    from gpt2_jax.language_model import LanguageModel


def _rows(help: str, *spellings: str) -> Any:
    return typer.Option(*spellings, help=help, rich_help_panel="A file of prompts")


@with_flags(loading=LOADING | ENGINE, options=DECODING | BEAMS | RESULTS)
def generate(
    prompt: Annotated[str | None, typer.Argument(help="The text to continue. By default, standard input.")] = None,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Write JSON Lines, as --prompts does.")] = False,
    prompts: Annotated[Path | None, _rows("Continue each row of this file: CSV, TSV, JSON or lines of text.")] = None,
    field: Annotated[str | None, _rows("The column that holds the prompt. By default, prompt.")] = None,
    out: Annotated[Path | None, _rows("Write each row to this .jsonl file as soon as it finishes.")] = None,
    resume: Annotated[bool, _rows("Keep the rows that --out has, and do the rest.", "--resume")] = False,
    overwrite: Annotated[bool, _rows("Replace --out if it exists.", "--overwrite")] = False,
    loading: Options,
    options: Options,
) -> None:
    """Continue a prompt, or a file of prompts."""
    if out is None and (resume or overwrite):
        raise ValueError(f"--{'resume' if resume else 'overwrite'} is for an output file: pass --out too")
    if prompts is not None:
        if prompt is not None:
            raise ValueError("got both a prompt and --prompts: pass one of them")
        _generate_rows(prompts, field, out, resume, overwrite, loading, options)
        return
    if field is not None or out is not None:
        raise ValueError(f"--{'out' if out else 'field'} is for a file of prompts: pass --prompts too")
    text = reading.read_prompt(prompt)

    from gpt2_jax.cli import models

    lm, writes_json = models.load(loading), as_json or options.keys() & RESULTS.keys()
    with _reporting_speed() as token_counts:
        token_counts.extend(_write_json_lines(lm, text, options) if writes_json else [_stream(lm, text, options)])


def _generate_rows(
    prompts: Path,
    field: str | None,
    out: Path | None,
    resumes: bool,
    overwrite: bool,
    loading: Options,
    options: Options,
) -> None:
    from gpt2_jax.cli import models, resume
    from gpt2_jax.cli.generate_rows import RowGenerator

    if out is not None:
        resume.check_out(out, prompts, resumes, overwrite)
    earlier = resume.Run.behind(out) if out and resumes else None
    rows = RowGenerator(models.load(loading), prompts, field, options, earlier.seed if earlier else None)
    with _reporting_speed() as token_counts:
        rows.run(out, resumes, overwrite)
        token_counts.append(rows.tokens)
    if rows.failures:
        raise ValueError(f"{rows.failures:,} of the rows failed")


def _stream(lm: "LanguageModel", prompt: str, options: Options) -> int:
    """Returns the number of new tokens. A terminal gets the prompt too, dimmed, and a pipe only what follows it."""
    stream = lm.stream(prompt, **options)
    if sys.stdout.isatty():
        terminal.console().out(terminal.visible(prompt), style="dim", end="")
    try:
        for piece in stream:
            terminal.write(piece)
    finally:
        terminal.write("\n")
    if stream.completion.finish_reason == "banned":
        terminal.note("stopped early: the rules left no token to choose")
    return len(stream.completion.tokens)


def _write_json_lines(lm: "LanguageModel", prompt: str, options: Options) -> Iterator[int]:
    """Yields each completion's number of tokens."""
    for result in lm.generate_iter(prompt, **options):
        for completion in result if isinstance(result, list) else [result]:
            print(json_line({"index": 0, "prompt": prompt, **fields_of(completion)}), flush=True)
            yield len(completion.tokens)


def fields_of(completion: "Completion") -> dict[str, Any]:
    return {name: value for name, value in vars(completion).items() if value is not None}


@contextlib.contextmanager
def _reporting_speed() -> Iterator[list[int]]:
    """Append each completion's token count to the list. Compilation, which can take most of the time, is set apart."""
    from jax import monitoring

    counts: list[int] = []
    spans: list[tuple[float, float]] = []

    def listen(event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    monitoring.register_event_time_span_listener(listen)
    start = time.perf_counter()
    try:
        yield counts
    finally:
        monitoring.unregister_event_time_span_listener(listen)
    compiling = covered(spans)
    tokens, running = sum(counts), time.perf_counter() - start - compiling
    terminal.note(
        f"{tokens:,} tokens in {running:.2f} s, {tokens / running:,.1f} tokens/s; {compiling:.1f} s to compile"
    )


def covered(spans: list[tuple[float, float]]) -> float:
    """The length of the spans' union: tracing a function includes tracing those that it calls."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
