"""gpt2-jax bench"""

import contextlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpt2_jax.cli import terminal
from gpt2_jax.cli.options import LOADING, Options, with_flags

if TYPE_CHECKING:
    from gpt2_jax.cli.profile import OpTime
    from gpt2_jax.cli.workload import Workload

_MODEL = LOADING["model"]._replace(help="A hub name or a folder, in place of random weights.")
_LOADING = {"model": _MODEL} | {
    name: LOADING[name] for name in ("revision", "dtype", "backend", "window", "cache_dtype")
}
_OPS_SHOWN = 15
MOST_ROWS = 4096
Size = Annotated[
    str | None,
    typer.Option(help="The shapes of 82M, 124M (the default), 355M, 774M, 1558M, SmolLM2-135M, Llama-1B or Llama-8B."),
]


@with_flags(loading=_LOADING)
def bench(
    *,
    size: Size = None,
    batch_size: Annotated[int, typer.Option(min=1, max=MOST_ROWS, help="The rows that run at once.")] = 1,
    prompt_length: Annotated[int, typer.Option(min=1, help="Tokens in each row's prompt.")] = 128,
    steps: Annotated[int, typer.Option(min=1, help="Decode steps after the prompt.")] = 128,
    profile: Annotated[bool, typer.Option("--profile", help="Also print the time in each op.")] = False,
    trace: Annotated[
        Path | None, typer.Option(help="Profile, and keep the traces in this folder, for Perfetto or XProf.")
    ] = None,
    loading: Options,
) -> None:
    """Time prefill and greedy decoding on this machine."""
    if trace:
        trace.mkdir(parents=True, exist_ok=True)

    from gpt2_jax.cli import models
    from gpt2_jax.cli.profile import op_times
    from gpt2_jax.cli.workload import Workload, check_fits
    from gpt2_jax.quantize import QuantizationConfig
    from pallas_kernels.common.backend import default_device

    name, model = models.named(size, loading)
    check_fits(model, batch_size, prompt_length + steps + 1)
    if "model" not in loading:
        name, model = f"{name} with random weights", models.with_random_weights(model).model
    workload = Workload(model, batch_size, prompt_length, steps)
    stored_in = f"int{scheme.bits}" if (scheme := QuantizationConfig.of(model)) else model.dtype.name
    terminal.write(
        f"{name} in {stored_in} on {default_device().device_kind}, backend {model.backend}, batch {batch_size}\n"
    )
    _print_speeds(workload)
    if profile or trace:
        with contextlib.nullcontext(trace) if trace else tempfile.TemporaryDirectory() as root:
            prefill, decode = Path(root, "prefill"), Path(root, "decode")
            workload.trace(prefill, decode)
            _print_ops("prefill", op_times(prefill), 1)
            _print_ops("a decode step", op_times(decode), steps)
    if trace:
        terminal.note(f"the traces are in {trace}")


def _print_speeds(workload: "Workload") -> None:
    prefill, decode = workload.median_seconds()
    rows, step = workload.batch_size, decode / workload.steps
    terminal.write(
        f"prefill: {rows * workload.prompt_length / prefill:,.1f} tokens/s,"
        f" {prefill * 1e3:,.3f} ms for {workload.prompt_length} tokens a row\n"
        f"decode:  {rows / step:,.1f} tokens/s, {step * 1e3:,.3f} ms a step,"
        f" {workload.bytes_per_step() / step / 1e9:,.1f} GB/s of weights and cache\n"
    )


def _print_ops(stage: str, ops: list["OpTime"], repeats: int) -> None:
    """`ops`, slowest first, are totals over `repeats` runs of the stage."""
    if not ops:
        raise OSError("the profiler saw no ops: on a GPU it needs CUPTI, and the driver's permission to profile")
    total, rest = sum(op.seconds for op in ops), ops[_OPS_SHOWN:]
    others = [(f"{len(rest)} others", sum(op.calls for op in rest), sum(op.seconds for op in rest))] if rest else []
    table = terminal.table(f"op in {stage}", *terminal.numbers("calls", "microseconds", "share"))
    for name, calls, seconds in [*ops[:_OPS_SHOWN], *others]:
        table.add_row(name, f"{calls / repeats:.4g}", f"{seconds / repeats * 1e6:,.1f}", f"{seconds / total:.1%}")
    terminal.console().print("", table)
