"""gpt2-jax generate"""

import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpt2_jax.cli import reading, terminal
from gpt2_jax.cli.options import BEAMS, DECODING, LOADING, RESULTS, Options, with_flags
from gpt2_jax.cli.speed import reporting_speed

if TYPE_CHECKING:
    from gpt2_jax.language_model import LanguageModel

_ERASE_LINE = "\r\x1b[K"


@with_flags(loading=LOADING, options=DECODING | BEAMS | RESULTS)
def generate(
    prompt: Annotated[str | None, typer.Argument(help="The text to continue. By default, standard input.")] = None,
    *,
    prompts: Annotated[
        Path | None, typer.Option(help="A file with a prompt on each line: text, or JSON Lines if it ends in .jsonl.")
    ] = None,
    field: Annotated[
        str | None, typer.Option(help="Read --prompts as JSON Lines, with the prompt in this field, not 'prompt'.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write JSON Lines, as --prompts does.")] = False,
    loading: Options,
    options: Options,
) -> None:
    """Continue a prompt, or a file of prompts."""
    if prompts is None and field is not None:
        raise ValueError("--field is for a file of prompts: pass --prompts too")
    if prompts is not None and prompt is not None:
        raise ValueError("got both a prompt and --prompts: pass one of them")
    lines = reading.prompts_by_line(prompts, field) if prompts else {1: reading.read_prompt(prompt)}
    texts = list(lines.values())

    from gpt2_jax.cli import models
    from gpt2_jax.decoding.request import PromptError

    lm = models.load(loading)
    try:
        with reporting_speed() as token_counts:
            if as_json or prompts or options.keys() & RESULTS.keys():
                token_counts.extend(_write_json_lines(lm, texts, options))
            else:
                token_counts.append(_stream(lm, texts[0], options))
    except PromptError as error:
        raise (reading.at_line(prompts, list(lines)[error.index], error) if prompts else error) from None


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


def _write_json_lines(lm: "LanguageModel", prompts: list[str], options: Options) -> Iterator[int]:
    """Writes each completion as soon as those before it are written, and yields its number of tokens."""
    # On a terminal the progress bar has the last line. It draws itself again below ours.
    start = _ERASE_LINE if len(prompts) > 1 and sys.stdout.isatty() else ""
    for index, result in enumerate(lm.generate_iter(prompts, **options)):
        for completion in result if isinstance(result, list) else [result]:
            fields = {name: value for name, value in dataclasses.asdict(completion).items() if value is not None}
            print(start + json.dumps({"index": index, "prompt": prompts[index], **fields}), flush=True)
            yield len(completion.tokens)
