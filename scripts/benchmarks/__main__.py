"""python -m scripts.benchmarks"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from scripts.benchmarks import cases, chart, timing


def main(
    only: Annotated[str, typer.Option(help="A pattern that 'workload: who' must contain.")] = "",
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results here.")] = None,
    chart_file: Annotated[Path | None, typer.Option("--chart", help="Draw the decode steps here, as SVG.")] = None,
    patience: Annotated[float, typer.Option(help="Seconds that a built case waits for the others.")] = 900,
) -> None:
    """Times ours, each peer and the hardware floor, on this machine's GPU or else on its CPU."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    device = jax.devices()[0]
    every = cases.on_a_cpu() if device.platform == "cpu" else cases.on_a_gpu()
    chosen = [case for case in every if re.search(only, f"{case.workload}: {case.who}")]
    if not chosen:
        raise typer.BadParameter(f"no case matches {only!r}")
    results = [row for some in cases.rounds(chosen) for row in timing.measure(some, os.cpu_count() or 1, patience)]
    results = sorted(results + _floors(results), key=lambda row: (row["workload"], row.get("microseconds", 0)))
    Console(width=140, markup=False).print(_table(results, device.device_kind))
    if json_file:
        report = {"device": device.device_kind, "jax": jax.__version__, "results": results}
        json_file.write_text(json.dumps(report, indent=1) + "\n")
    if chart_file:
        chart_file.write_text(chart.draw(results, device.device_kind))
    if failures := [f"{row['workload']}: {row['who']}: {row['error']}" for row in results if "error" in row]:
        sys.exit("\n".join(failures))


def _floors(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    workloads = {row["workload"] for row in results}
    return [
        {"workload": workload, "who": cases.FLOOR, "microseconds": size / copy["bytes"] * copy["microseconds"]}
        for copy in results
        if copy["workload"] == cases.COPY and "error" not in copy
        for workload, size in cases.bytes_that_must_move().items()
        if workload in workloads
    ]


def _table(results: list[dict[str, Any]], device: str) -> Table:
    table = Table("workload", "who", "microseconds", "over ours", "", title=device, box=None)
    timed = [row for row in results if "error" not in row]
    ours = {row["workload"]: row["microseconds"] for row in timed if row["who"] == cases.OURS}
    for row in timed:
        workload, who, microseconds, *_ = row.values()
        ratio = f"{microseconds / ours[workload]:.2f}" if workload in ours else ""
        facts = ", ".join(f"{value:.3g} {name}" for name, value in list(row.items())[3:])
        table.add_row(workload, who, f"{microseconds:,.1f}", ratio, facts)
    return table


if __name__ == "__main__":
    typer.run(main)
