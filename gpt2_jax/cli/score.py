"""gpt2-jax score"""

import bisect
import codecs
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from gpt2_jax.cli import reading, terminal
from gpt2_jax.cli.options import LOADING, Options, with_flags

if TYPE_CHECKING:
    from gpt2_jax.scoring import Score
    from gpt2_jax.tokenizer import Tokenizer

# A token's surprise is -log2 of its probability. Each of these numbers of bits begins the next style.
_BITS = (2, 5, 9, 14)
_STYLES = ("black on #b7e4c7", "black on #f1f5b5", "black on #ffd9a0", "black on #ffa98a", "black on #ff7373")


@with_flags(loading=LOADING)
def score(
    text: Annotated[str | None, typer.Argument(help="The text to score. By default, standard input.")] = None,
    *,
    file: Annotated[Path | None, typer.Option(help="Score this file, of any length.")] = None,
    stride: Annotated[
        int | None, typer.Option(help="Tokens from one window to the next. By default, the context length.")
    ] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Show each token, coloured by its surprise.")] = False,
    context: Annotated[str, typer.Option(help="With --tokens, what comes before the text.")] = "",
    loading: Options,
) -> None:
    """Print a text's perplexity, or each token's surprise."""
    if tokens and stride is not None:
        raise ValueError("--stride is for perplexity: drop it, or drop --tokens")
    if context and not tokens:
        raise ValueError("--context is for scoring tokens: pass --tokens too")
    if text and file is None and os.path.isfile(text):
        terminal.note(f"scoring the name {text!r}: to score that file, pass --file")
    text = reading.read_text(text, file)

    from gpt2_jax.cli import models

    lm = models.load(loading)
    if not tokens:
        terminal.write(f"perplexity {lm.perplexity(text, stride=stride):.2f}\n")
        return
    surprises = _surprises(lm.tokenizer, lm.score(text, context=context))
    console = terminal.console()
    if console.color_system is None or console.no_color:
        terminal.write("".join(f"{bits:.2f}\t{piece!r}\n" for piece, bits in surprises))
    else:
        console.print(_coloured(surprises), _legend(), sep="\n\n", soft_wrap=True)


def _surprises(tokenizer: "Tokenizer", scored: "Score") -> Iterator[tuple[str, float]]:
    """Each token's text and bits. Tokens that share a character are given as one."""
    decoder, piece, bits = codecs.getincrementaldecoder("utf-8")(), "", 0.0
    for token, logprob in zip(scored.tokens, scored.logprobs, strict=True):
        piece, bits = piece + decoder.decode(tokenizer.token_bytes(token)), bits - logprob / math.log(2)
        if not decoder.getstate()[0]:
            yield piece, bits
            piece, bits = "", 0.0


def _coloured(surprises: Iterator[tuple[str, float]]) -> Text:
    return Text.assemble(*((terminal.visible(piece), _STYLES[bisect.bisect(_BITS, bits)]) for piece, bits in surprises))


def _legend() -> Text:
    labels = [*(f" under {bits} " for bits in _BITS), " more "]
    return Text.assemble("bits of surprise: ", *zip(labels, _STYLES, strict=True))
