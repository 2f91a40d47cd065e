"""The gpt2-jax command. Each command imports JAX only once it runs, so `--help` answers at once."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from gpt2_jax.cli import bench, chat, finetune, generate, info, quantize, score, serve
from gpt2_jax.cli.terminal import note

_INTERRUPTED = 130


class _Command(typer.core.TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses a flag with one value that is given twice. The parser would keep the last, and say nothing."""
        seen = set()
        for flag in self.make_parser(ctx).parse_args(list(args))[2]:
            if flag in seen and not flag.multiple:
                ctx.fail(f"{'/'.join(flag.opts + flag.secondary_opts)} was given more than once: pass it once.")
            seen.add(flag)
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="GPT-2 and the Llama family in JAX, with Pallas kernels on Hopper GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    generate.generate,
    score.score,
    chat.chat,
    serve.serve,
    finetune.finetune,
    quantize.quantize,
    info.info,
    bench.bench,
):
    app.command(cls=_Command)(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command, and exits. A user's mistake ends in one line, and a bug in a traceback."""
    _keep_compiled_programs()
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The shell closed it.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The model can write what the terminal cannot.
    sys.unraisablehook = _on_unraisable
    try:
        app(arguments, prog_name="gpt2-jax")
    except SystemExit as ended:
        if ended.code == _INTERRUPTED and arguments is None:  # A caller that passes its own keeps its process.
            _exit_at_once()
        raise
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        note(f"error: {str(error) or 'out of memory: use a smaller model, batch or length'}")
        sys.exit(1)
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        note(f"error: out of memory: use a smaller model, batch or length ({str(error).splitlines()[0]})")
        sys.exit(1)


def _exit_at_once() -> None:
    """The command has cleaned up by now. Python's own exit would wait for any thread that is compiling."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # Ctrl-C has also ended the other end of a pipe.
            stream.flush()
    os._exit(_INTERRUPTED)


def _on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Gets what Python cannot raise, since it came from a callback, such as JAX's in the garbage collector."""
    if unraisable.exc_type is KeyboardInterrupt:
        # Ctrl-C is sent again after a moment, since inside this hook it would be lost too.
        timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
        timer.daemon = True
        timer.start()
    else:
        sys.__unraisablehook__(unraisable)


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, which reads these when it is imported. The user's own settings win."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(caches / "gpt2-jax"))
    # By default JAX keeps only what took a second to compile, but a dozen quick programs add up.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
