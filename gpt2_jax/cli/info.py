"""gpt2-jax info"""

import platform
from importlib import metadata
from typing import TYPE_CHECKING, Annotated

import typer

from gpt2_jax.cli import terminal
from gpt2_jax.cli.bench import MOST_ROWS, Size
from gpt2_jax.cli.options import LOADING, Options, with_flags

if TYPE_CHECKING:
    from gpt2_jax.models import Model
    from pallas_kernels.common.backend import Choice

_PACKAGES = ("gpt2-jax", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "triton", "flax", "tiktoken")
_PROMPT_LENGTH, _SCORED_LENGTH = 128, 1024


@with_flags(loading=LOADING)
def info(
    *,
    size: Size = None,
    batch_size: Annotated[int, typer.Option(min=1, max=MOST_ROWS, help="The rows that run at once.")] = 1,
    loading: Options,
) -> None:
    """Show the device, and what each op runs on it and why. Nothing is compiled, and only --model is downloaded."""
    import jax

    from gpt2_jax.cli import models
    from pallas_kernels.common import ptxas
    from pallas_kernels.common.backend import default_device

    (name, model), device = models.named(size, loading), default_device()
    capability = getattr(device, "compute_capability", None)
    facts = {
        "device": device.device_kind + (f", compute capability {capability}" if capability else ""),
        "versions": ", ".join([f"Python {platform.python_version()}", *filter(None, map(_version, _PACKAGES))]),
        **({"assembler": str(ptxas.in_use() or "no ptxas found")} if capability else {}),
        "compilation cache": jax.config.values["jax_compilation_cache_dir"] or "off",
        "model": f"{name} in {model.dtype.name}, backend {model.backend}, batch {batch_size}",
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


def _choices(model: "Model", batch_size: int) -> dict[str, list["Choice"]]:
    """Traces the code that really runs, so this cannot disagree with it."""
    import jax
    import jax.numpy as jnp

    from gpt2_jax.cache import KVCache
    from gpt2_jax.runner import Runner
    from gpt2_jax.scoring import score_tokens
    from pallas_kernels import sample
    from pallas_kernels.common.backend import Preferred, record_choices

    def trace(model: "Model") -> None:
        context = model.config.max_position_embeddings
        prompt, scored = min(_PROMPT_LENGTH, context), min(_SCORED_LENGTH, context)
        tokens, lengths = jnp.zeros((batch_size, prompt), jnp.int32), jnp.full(batch_size, prompt)
        keys, cache = jax.random.split(jax.random.key(0), batch_size), KVCache.create(model, batch_size, scored)
        with record_choices() as choices["prefill"]:
            logits, cache = Runner.of(model).prefill(tokens, cache, lengths, empty=True)
        with record_choices() as choices["decode"]:
            token = sample(logits, keys, top_p=0.9, backend=Preferred(model.backend))
            predict, _, _ = Runner.for_decoding(model, batch_size).decode(token, cache)
            predict()
        with record_choices() as choices["score"]:
            score_tokens(model, jnp.zeros((batch_size, scored), jnp.int32))

    choices: dict[str, list[Choice]] = {}
    jax.eval_shape(trace, model)
    return choices
