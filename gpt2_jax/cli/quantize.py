"""gpt2-jax quantize"""

from pathlib import Path
from typing import Annotated

import typer

from gpt2_jax.cli import reading, terminal
from gpt2_jax.cli.options import DEFAULT_MODEL, LOADING, Options, with_flags

_EVALUATED_TOKENS = 4096


@with_flags(loading={name: LOADING[name] for name in ("revision", "tokenizer", "dtype", "backend")})
def quantize(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")] = DEFAULT_MODEL,
    *,
    out: Annotated[Path, typer.Option(help="A folder for the quantised model.")],
    bits: Annotated[int, typer.Option(help="8 or 4, for the blocks' matrices. The head has 8.")] = 8,
    group_size: Annotated[
        int | None, typer.Option(help="With --bits 4, the weights that share a scale: 32, 64 or 128. By default 32.")
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="A text file to fit the rounding to (GPTQ). Use one with --bits 4.")
    ] = None,
    evaluate: Annotated[
        Path | None, typer.Option(help="Another text file, to compare the model before and after on.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model in --out.")] = False,
    loading: Options,
) -> None:
    """Save a model with 8-bit or 4-bit weights, which is smaller and decodes faster."""
    if bits not in (8, 4):
        raise ValueError(f"--bits must be 8 or 4, got {bits}")
    if calibration == evaluate == reading.STDIN:
        raise ValueError("standard input can be read only once: pass a file to --calibration or to --evaluate")
    calibration_text, evaluated_text = (
        reading.read_text(None, path) if path else None for path in (calibration, evaluate)
    )

    from gpt2_jax import saving
    from gpt2_jax.cli import models
    from gpt2_jax.quantize import Scheme, quality
    from gpt2_jax.quantize.calibration import windows

    # Whatever can be refused is refused before the minutes that calibrating takes.
    Scheme.parse(f"int{bits}", group_size)
    if Path(model).expanduser().resolve() == out.expanduser().resolve():
        raise ValueError(f"--out {out} is the model's own folder, whose float weights would be lost: choose another")
    saving.check_free(out.expanduser(), overwrite=overwrite)
    lm = models.load(loading | {"model": model})
    tokens = (
        None
        if evaluated_text is None
        else windows(lm.model, lm.tokenizer, evaluated_text, _EVALUATED_TOKENS, "to evaluate on")
    )
    result = lm.quantize(f"int{bits}", group_size=group_size, calibration=calibration_text)
    result.save(out, overwrite=overwrite)

    before, after, half = quality.size(lm.model), quality.size(result.model), quality.float16_size(lm.model)
    terminal.write(
        f"{before / 1e6:,.1f} MB in {lm.model.dtype.name} -> {after / 1e6:,.1f} MB in int{bits}, {after / half:.1%} of"
        " its size in float16\n"
    )
    if tokens is not None:
        terminal.write(f"on {tokens.size:,} tokens: {quality.closeness(result.model, lm.model, tokens)}\n")
    if bits == 4 and calibration is None:
        terminal.note("rounded with no --calibration text, which would bring it closer to the original")
    terminal.note(f"saved the model in {out}")
