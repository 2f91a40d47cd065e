"""gpt2-jax score"""

import bisect
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from gpt2_jax.cli import reading, tables, terminal
from gpt2_jax.cli.options import LOADING, Options, with_flags
from gpt2_jax.data.records import kind_of
from gpt2_jax.data.text import MAX_CHARACTERS
from gpt2_jax.progress import ProgressBar

if TYPE_CHECKING:
    from gpt2_jax.language_model import LanguageModel
    from gpt2_jax.scoring import Score

# A token's surprise is -log2 of its probability. Each of these numbers of bits begins the next style.
_BITS = (2, 5, 9, 14)
_STYLES = ("black on #b7e4c7", "black on #f1f5b5", "black on #ffd9a0", "black on #ffa98a", "black on #ff7373")


def _rows(help: str, *spellings: str) -> Any:
    return typer.Option(*spellings, help=help, rich_help_panel="A file of texts")


@with_flags(loading={name: flag for name, flag in LOADING.items() if name != "generation_defaults"})
def score(
    text: Annotated[str | None, typer.Argument(help="The text to score. By default, standard input.")] = None,
    *,
    file: Annotated[Path | None, typer.Option(help="Score this file as one text, of any length.")] = None,
    stride: Annotated[
        int | None, typer.Option(help="Tokens from one window to the next. By default, the context length.")
    ] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Show each token, coloured by its surprise.")] = False,
    context: Annotated[str, typer.Option(help="With --tokens or --texts, what comes before the text.")] = "",
    bos: Annotated[
        bool | None, typer.Option(help="With --tokens or --texts, start from BOS. By default, if there is no context.")
    ] = None,
    texts: Annotated[Path | None, _rows("Score each row of this file alone: CSV, TSV, JSON or lines of text.")] = None,
    field: Annotated[str | None, _rows("The column that holds the text. By default, text.")] = None,
    context_field: Annotated[str | None, _rows("The column that holds what comes before the text.")] = None,
    per: Annotated[str | None, _rows("Write a row for each text, word or token. By default, text.")] = None,
    boundary_correction: Annotated[
        bool, _rows("Count the space after a word, not that before it.", "--boundary-correction")
    ] = False,
    out: Annotated[
        Path | None, _rows("A .csv, .tsv or .jsonl file. By default, JSON Lines on standard output.")
    ] = None,
    overwrite: Annotated[bool, _rows("Replace --out if it exists.", "--overwrite")] = False,
    loading: Options,
) -> None:
    """Print a text's perplexity or each token's surprise, or score each row of a file."""
    if texts is not None:
        _refuse("is not for --texts: drop one of them", text=text, file=file, stride=stride, tokens=tokens)
        if per not in (None, "text", "word", "token"):
            raise ValueError(f"--per must be text, word or token, got {per!r}")
        if boundary_correction and per != "word":
            raise ValueError("--boundary-correction is for words: pass --per word too")
        if context and context_field:
            raise ValueError("got both --context and --context-field: pass one of them")
        if out is not None:
            tables.check_out(out, texts, overwrite)

        from gpt2_jax.cli.score_rows import RowScorer

        scorer = RowScorer(
            _load(loading), texts, field, context, context_field, bos, per or "text", boundary_correction
        )
        if failures := scorer.run(out, overwrite):
            raise ValueError(f"{failures:,} of the rows could not be scored")
        return

    for_rows = dict(field=field, context_field=context_field, per=per, boundary_correction=boundary_correction)
    _refuse("is for a file of texts: pass --texts too", **for_rows, out=out, overwrite=overwrite)
    if tokens:
        _refuse("is for perplexity: drop it, or drop --tokens", stride=stride)
    else:
        _refuse("is for scoring tokens: pass --tokens too", context=context or None, bos=bos is not None)
    if text and file is None and os.path.isfile(text):
        terminal.note(f"scoring the name {text!r}: to score that file, pass --file")
    if file is not None and kind_of(file) != "text":
        terminal.note(f"scoring {file} as one text: to score each of its rows, pass it as --texts")
    parts = reading.read_text(text, file, max_characters=MAX_CHARACTERS if tokens else math.inf)
    lm = _load(loading)
    if tokens:
        _print_tokens(lm.score("".join(parts), context=context, bos=bos))
    else:
        _print_perplexity(lm, parts, stride, file)


def _refuse(reason: str, **flags: object) -> None:
    for name, value in flags.items():
        if value is not None and value is not False:
            raise ValueError(f"{'a text' if name == 'text' else '--' + name.replace('_', '-')} {reason}")


def _load(loading: Options) -> "LanguageModel":
    from gpt2_jax.cli import models

    return models.load(loading | {"generation_defaults": {}})


def _print_perplexity(lm: "LanguageModel", parts: Iterator[str], stride: int | None, file: Path | None) -> None:
    from gpt2_jax import scoring

    is_sized = file is not None and file.is_file() and file.suffix.lower() != ".gz"
    with ProgressBar("bytes", file.stat().st_size if file and is_sized else None) as bar:

        def advance(ids: Iterable[int]) -> None:
            bar.add(sum(len(lm.tokenizer.token_bytes(id)) for id in ids))

        value = scoring.perplexity(
            lm.model, lm.tokenizer, parts, stride=stride, on_progress=advance if bar.is_shown else None
        )
    assert isinstance(value, float)  # An iterator is one text.
    terminal.write(f"perplexity {value:{'.2f' if value < 1e15 else '.2e'}}\n")


def _print_tokens(scored: "Score") -> None:
    """Tokens that share a character start at the same place, and are shown as one."""
    surprises = []
    for start, group in itertools.groupby(zip(scored.offsets, scored.logprobs, strict=True), lambda pair: pair[0][0]):
        offsets, logprobs = zip(*group, strict=True)
        surprises.append((scored.text[start : offsets[-1][1]], abs(sum(logprobs)) / math.log(2)))
    console = terminal.console()
    if console.color_system is None or console.no_color:
        terminal.write("".join(f"{bits:.2f}\t{piece!r}\n" for piece, bits in surprises))
    else:
        console.print(_coloured(surprises), _legend(), sep="\n\n", soft_wrap=True)


def _coloured(surprises: list[tuple[str, float]]) -> Text:
    return Text.assemble(*((terminal.visible(piece), _STYLES[bisect.bisect(_BITS, bits)]) for piece, bits in surprises))


def _legend() -> Text:
    labels = [*(f" under {bits} " for bits in _BITS), " more "]
    return Text.assemble("bits of surprise: ", *zip(labels, _STYLES, strict=True))
