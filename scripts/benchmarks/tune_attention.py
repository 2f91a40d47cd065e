"""Measures the attention kernels' table of tile sizes again, on a Hopper GPU."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import typer

from pallas_kernels.ops.attention import backward, forward
from pallas_kernels.ops.attention.reference import Mask, Operands, Result
from pallas_kernels.ops.attention.schedule import SPANS, TABLE, Tuning
from scripts.benchmarks import arrays, timing

# For each of SPANS: (batch, length, heads x dim), and the right side of the window. A call must outlast its dispatch.
_SHAPES = dict(zip(SPANS, [((64, 1024, 768), 0), ((4, 4096, 1536), 0), ((2, 4096, 1536), None)], strict=True))
_CALLS = 20
# Those that fit in shared memory and spill few registers. The table's other rows have only one such.
CANDIDATES = {
    "forward 64": [(4, 64, 4), (3, 128, 3)],
    "forward 128": [(2, 128, 2), (2, 64, 4)],
    "fp8 64": [(2, 128, 4), (3, 128, 4)],
    "dq 64": [(2, 128, 3), (3, 64, 4)],
    "dkv 64": [(2, 64, 4), (3, 64, 4)],
}


def program(row: str, span: int, tuning: Tuning) -> tuple[Any, jax.ShapeDtypeStruct]:
    """A function of (q, k, v) that runs the row's kernel, and the shape of each."""
    kernel, dim = row.split()[0], int(row.split()[1])
    (batch, length, width), right = _SHAPES[span]
    lengths, heads = jnp.full(batch, length), width // dim
    mask, options = Mask(lengths, lengths, None, (None, right)), dict[str, Any](scale=dim**-0.5, interpret=False)

    def attend(*qkv: jax.Array) -> Any:
        operands = Operands(qkv, heads, heads)
        return forward.forward(operands, mask, None, with_lse=False, out_dtype=jnp.bfloat16, tuning=tuning, **options)

    def gradient(*qkv: jax.Array) -> Any:
        """XLA drops the kernel whose result is not used."""
        operands, result = Operands(qkv, heads, heads), Result(qkv[0], jnp.full((batch, heads, length), 8.0))
        tunings: dict[str, Any] = {f"{kernel}_tuning": tuning}
        dq, *dkv = backward.backward(operands, mask, result, Result(qkv[2], None), **tunings, **options).arrays
        return dq if kernel == "dq" else dkv

    shape = jax.ShapeDtypeStruct((batch, length, heads, dim), jnp.float8_e4m3fn if kernel == "fp8" else jnp.bfloat16)
    return jax.jit(gradient if kernel in ("dq", "dkv") else attend), shape


@functools.cache
def _operands(shape: jax.ShapeDtypeStruct) -> list[jax.Array]:
    return [arrays.normal(shape.shape, shape.dtype) for _ in "qkv"]


def build(row: str, span: int, tuning: Tuning) -> timing.Timed:
    function, shape = program(row, span, tuning)

    def run() -> None:
        for _ in range(_CALLS):
            result = function(*_operands(shape))
        jax.block_until_ready(result)

    return timing.Timed(run, _CALLS)


def main(
    only: Annotated[str, typer.Option(help="A pattern for the rows to measure, such as 'forward 64'.")] = "",
    out: Annotated[Path, typer.Option(help="Where to write the table.")] = TABLE,
) -> None:
    """Times every candidate, prints the times, and keeps the fastest."""
    cases = {
        (f"{row}, span {span}", str(sizes)): (row, span, Tuning(*sizes))
        for row, candidates in CANDIDATES.items()
        if re.search(only, row)
        for span in SPANS
        for sizes in candidates
    }
    builds = [timing.Case(*label, "tune_attention.build", arguments) for label, arguments in cases.items()]
    results = list(timing.measure(builds, os.cpu_count() or 1, patience=900))
    table = json.loads(TABLE.read_text(encoding="utf-8"))
    for result in sorted(results, key=lambda result: (result["workload"], -result.get("microseconds", 0))):
        print(*result.values(), sep=": ")
        if "error" not in result:  # the fastest comes last
            row, span, tuning = cases[result["workload"], result["who"]]
            table[row][SPANS.index(span)] = tuning
    rows = ",\n".join(f'  "{row}": {json.dumps(tunings)}' for row, tunings in table.items())
    out.write_text(f"{{\n{rows}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
