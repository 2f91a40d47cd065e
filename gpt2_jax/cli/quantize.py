"""gpt2-jax quantize"""

import os
from pathlib import Path
from typing import Annotated

import typer

from gpt2_jax.cli import terminal
from gpt2_jax.cli.options import DEFAULT_MODEL, LOADING, Options, with_flags
from gpt2_jax.data.text import STDIN, read_text

_EVALUATED_TOKENS = 4096
_LOADING = ("revision", "subfolder", "adapter", "tokenizer", "dtype", "backend", "generation_defaults")


@with_flags(loading={name: LOADING[name] for name in _LOADING})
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
    if calibration == evaluate == STDIN:
        raise ValueError("standard input can be read only once: pass a file to --calibration or to --evaluate")
    calibration_text, evaluated_text = (read_text(path) if path else None for path in (calibration, evaluate))

    from gpt2_jax.checkpoint import check_free, writing_lock
    from gpt2_jax.cli import models
    from gpt2_jax.quantize import QuantizationConfig, quality
    from gpt2_jax.quantize.calibration import windows

    # Whatever can be refused is refused before the minutes that calibrating takes.
    QuantizationConfig.parse(f"int{bits}", group_size)
    source = Path(os.path.expanduser(model), loading.get("subfolder", "")).resolve()
    if Path(os.path.expanduser(out)).resolve() == (source.parent if source.is_file() else source):
        raise ValueError(f"--out {out} is the model's own folder, whose float weights would be lost: choose another")
    with writing_lock(out):
        check_free(out, overwrite=overwrite)
        lm, tokens = models.load(loading | {"model": model}), None
        if evaluated_text is not None:
            tokens = windows(lm.model, lm.tokenizer, evaluated_text, _EVALUATED_TOKENS, "to evaluate on")
        result = lm.quantize(f"int{bits}", group_size=group_size, calibration=calibration_text)
        result.save(out, overwrite=overwrite)

    before, after, half = quality.size(lm.model), quality.size(result.model), quality.float16_size(lm.model)
    terminal.write(
        f"{before / 1e6:,.1f} MB in {lm.model.dtype.name} -> {after / 1e6:,.1f} MB in int{bits}, {after / half:.1%} of"
        " its size in float16\n"
    )
    if tokens is not None:
        terminal.write(f"on {tokens.size:,} tokens: {quality.compare(result.model, lm.model, tokens)}\n")
    if bits == 4 and calibration is None:
        terminal.note("rounded with no --calibration text, which would bring it closer to the original")
    terminal.note(f"saved the model in {out}")
