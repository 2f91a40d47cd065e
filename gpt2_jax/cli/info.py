"""gpt2-jax info"""

import platform
from importlib import metadata
from typing import TYPE_CHECKING, Annotated

import typer

from gpt2_jax.cli import terminal
from gpt2_jax.cli.options import LOADING, Options, with_flags

if TYPE_CHECKING:
    from gpt2_jax.model import GPT2
    from pallas_kernels.backend import Choice

_PACKAGES = ("gpt2-jax", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "triton", "flax", "tiktoken")
_PROMPT_LENGTH = 128


@with_flags(options={name: LOADING[name] for name in ("dtype", "backend", "window", "cache_dtype")})
def info(
    *,
    size: Annotated[str, typer.Option(help="82M, 124M, 355M, 774M or 1558M.")] = "124M",
    batch_size: Annotated[int, typer.Option(min=1, help="The rows that run at once.")] = 1,
    options: Options,
) -> None:
    """Show the device, and what each op runs on it and why. Nothing is downloaded or compiled."""
    import jax

    from gpt2_jax.cli import models
    from pallas_kernels.backend import default_device

    model, device = models.shapes_only(size, options), default_device()
    capability = getattr(device, "compute_capability", None)
    facts = {
        "device": device.device_kind + (f", compute capability {capability}" if capability else ""),
        "versions": ", ".join([f"Python {platform.python_version()}", *filter(None, map(_version, _PACKAGES))]),
        "compilation cache": jax.config.values["jax_compilation_cache_dir"] or "off",
        "model": f"{size.upper()} in {model.dtype.name}, backend {model.backend}, batch {batch_size}",
    }
    stages: dict[Choice, list[str]] = {}
    for stage, choices in _choices(model, batch_size).items():
        for choice in dict.fromkeys(choices):
            stages.setdefault(choice, []).append(stage)
    table = terminal.table("op", "in", "runs", "why")
    for choice in sorted(stages, key=lambda choice: choice.op):
        table.add_row(choice.op, ", ".join(stages[choice]), choice.backend, choice.reason)
    terminal.write("".join(f"{name}: {value}\n" for name, value in facts.items()))
    terminal.console().print("", table)


def _version(package: str) -> str | None:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return None


def _choices(model: "GPT2", batch_size: int) -> dict[str, list["Choice"]]:
    """Traces the code that really runs, so this cannot disagree with it."""
    import jax
    import jax.numpy as jnp

    from gpt2_jax import persistent, steps
    from gpt2_jax.cache import KVCache
    from gpt2_jax.scoring import score_tokens
    from pallas_kernels import sample
    from pallas_kernels.backend import Preferred, record_choices

    def trace(model: "GPT2") -> None:
        tokens, lengths = jnp.zeros((batch_size, _PROMPT_LENGTH), jnp.int32), jnp.full(batch_size, _PROMPT_LENGTH)
        keys = jax.random.split(jax.random.key(0), batch_size)
        with record_choices() as choices["prefill"]:
            logits, cache = steps.fill(model, tokens, KVCache.create(model, batch_size), lengths, empty=True)
        with record_choices() as choices["decode"]:
            stack = persistent.stack_for(model, batch_size, cache)
            steps.advance(model, stack, sample(logits, keys, top_p=0.9, backend=Preferred(model.backend)), cache)
        with record_choices() as choices["score"]:
            score_tokens(model, jnp.zeros((batch_size, model.config.n_positions), jnp.int32))

    choices: dict[str, list[Choice]] = {}
    jax.eval_shape(trace, model)
    return choices
