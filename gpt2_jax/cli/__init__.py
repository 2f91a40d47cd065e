"""The gpt2-jax command. Each command imports JAX only once it runs, so `--help` answers at once."""

import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from gpt2_jax.cli import bench, chat, finetune, generate, info, quantize, score
from gpt2_jax.cli.terminal import note

app = typer.Typer(
    help="GPT-2 in JAX, with Pallas kernels on Hopper GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    generate.generate,
    score.score,
    chat.chat,
    finetune.finetune,
    quantize.quantize,
    info.info,
    bench.bench,
):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command, and exits. A user's mistake ends in one line, and a bug in a traceback."""
    _keep_compiled_programs()
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The shell closed it.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The model can write what the terminal cannot.
    try:
        app(arguments, prog_name="gpt2-jax")
    except (ValueError, OSError) as error:
        note(f"error: {error}")
        sys.exit(1)
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        note(f"error: out of memory: use a smaller model, batch or length ({str(error).splitlines()[0]})")
        sys.exit(1)


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, which reads these when it is imported. The user's own settings win."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(caches / "gpt2-jax"))
    # By default JAX keeps only what took a second to compile, but a dozen quick programs add up.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
