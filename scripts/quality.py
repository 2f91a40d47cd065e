"""How far the default dtype, the kernels and the quantised forms are from float32, and the perplexity of a text.

usage: python -m scripts.quality TEXT_FILE [--calibration OTHER_TEXT_FILE] [--model NAME] [--only PATTERN]
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import typer

import gpt2_jax
from gpt2_jax import KVCache, LanguageModel, Model
from gpt2_jax.quantize.quality import Comparison, float16_size, size

_ROWS, _LENGTH = 4, 1024
_NO_CHANGE = {"embed": lambda x, _: x}


def main(
    text_file: Path,
    calibration: Annotated[Path | None, typer.Option(help="Also calibrate int4 weights, on this text.")] = None,
    model: str = "openai-community/gpt2",
    only: Annotated[str, typer.Option(help="A pattern that a line's name must contain.")] = "",
) -> None:
    text, lm = text_file.read_text(encoding="utf-8"), gpt2_jax.load(model)
    # Hugging Face's recipe joins the rows of its copy of WikiText, in which a blank line is empty.
    joined = "\n\n".join(line if line.strip() else "" for line in text.splitlines(keepends=True))
    for stride in (_LENGTH, _LENGTH // 2):
        if re.search(only, name := f"perplexity at stride {stride}"):
            print(f"{name}: {lm.perplexity(joined, stride=stride):.3f}", flush=True)

    tokens = np.array(lm.tokenizer.encode(text)[: _ROWS * _LENGTH]).reshape(_ROWS, _LENGTH)
    truth = _forward(gpt2_jax.load(model, dtype="float32", backend="reference").model, tokens)
    for weights, make in _variants(lm, calibration).items():
        paths = {path: run for path, run in _PATHS.items() if re.search(only, f"{weights}, {path}")}
        if paths:
            variant = make().model
            print(f"{weights}: {size(variant) / float16_size(lm.model):.1%} of the size in float16")
        for path, run in paths.items():
            logits = run(variant, tokens)
            print(f"{weights}, {path}: {Comparison.of(logits, truth[: len(logits)])}", flush=True)
    for dtype in ("int8", "int4"):
        if re.search(only, name := f"{dtype} cache"):
            ours, half = (KVCache.create(lm.model, 1, dtype=kind).keys for kind in (dtype, "float16"))
            comparison = Comparison.of(_scan_through(lm.model, tokens, dtype), truth)
            print(f"{name}: {comparison}, {size(ours) / size(half):.1%} of the size in float16", flush=True)


def _variants(lm: LanguageModel, calibration: Path | None) -> dict[str, Callable[[], LanguageModel]]:
    variants = {"float weights": lambda: lm, "int8 weights": lambda: lm.quantize("int8")}
    variants["int4 weights in groups of 32, rounded"] = lambda: lm.quantize("int4")
    if calibration:
        fit = functools.partial(lm.quantize, "int4", calibration=calibration.read_text(encoding="utf-8"))
        for group_size in (32, 128):
            variants[f"int4 weights in groups of {group_size}, calibrated"] = functools.partial(
                fit, group_size=group_size
            )
    return variants


_forward = jax.jit(Model.__call__)


@functools.partial(jax.jit, static_argnames="cache_dtype")
def _scan_through(model: Model, tokens: jax.Array, cache_dtype: str | None = None) -> jax.Array:
    cache = KVCache.create(model, len(tokens), tokens.shape[1], dtype=cache_dtype)
    _, logits = jax.lax.scan(lambda cache, token: gpt2_jax.decode_step(model, token, cache)[::-1], cache, tokens.T)
    return logits.swapaxes(0, 1)


_PATHS: dict[str, Callable[..., jax.Array]] = {
    "prefill": _forward,
    # A hook that does nothing keeps a model off the persistent kernel.
    "decode, op by op": lambda model, tokens: _scan_through(gpt2_jax.with_hooks(model, _NO_CHANGE), tokens),
    f"decode, batch {_ROWS}": _scan_through,
    "decode, batch 1": lambda model, tokens: _scan_through(model, tokens[:1]),
}

if __name__ == "__main__":
    typer.run(main)
