"""Builds cases in parallel processes, since compiling is slow, and then times them one at a time."""

import contextlib
import dataclasses
import importlib
import multiprocessing
import os
import queue
import statistics
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

_RUNS = 5
_SECONDS_TO_SETTLE = 0.3  # A card's clock follows its power, so at first a case runs at the clock of the one before.
_SECONDS_TO_EXIT = 5


class Case(NamedTuple):
    workload: str
    who: str
    builder: str  # "module.function" in this package. By name, so that a process imports JAX or torch, not both.
    arguments: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True)
class Timed:
    """What a builder returns. Both functions must wait for the device."""

    run: Callable[[], object]
    units: int = 1  # the steps or calls in one run
    baseline: Callable[[], object] | None = None  # the part of a run that does not count
    facts: dict[str, float] = dataclasses.field(default_factory=dict)


def measure(cases: Sequence[Case], processes: int, patience: float) -> Iterator[dict[str, Any]]:
    """A result for each case, with "microseconds" a unit or an "error". Building may take `patience` seconds."""
    context, processes = multiprocessing.get_context("spawn"), min(processes, len(cases))
    waiting, results, built, turn = context.Queue(), context.Queue(), context.Barrier(processes), context.Lock()
    for case in [*cases, *[None] * processes]:
        waiting.put(case)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    workers = [context.Process(target=_work, args=(waiting, results, built, turn, patience)) for _ in range(processes)]
    for worker in workers:
        worker.start()
    missing = {(case.workload, case.who) for case in cases}
    while missing and (any(worker.is_alive() for worker in workers) or not results.empty()):
        with contextlib.suppress(queue.Empty):
            result = results.get(timeout=1)
            missing.remove((result["workload"], result["who"]))
            yield result
    for workload, who in missing:
        yield {"workload": workload, "who": who, "error": "its process died"}
    for worker in workers:
        worker.join(_SECONDS_TO_EXIT)
        worker.kill()


def _work(waiting: Any, results: Any, built: Any, turn: Any, patience: float) -> None:
    ready = []
    for case in iter(waiting.get, None):
        label = {"workload": case.workload, "who": case.who}
        module, function = case.builder.split(".")
        try:
            timed = getattr(importlib.import_module(f"{__package__}.{module}"), function)(*case.arguments)
            for warm_up in filter(None, (timed.run, timed.baseline)):
                warm_up()
            ready.append((label, timed))
        except Exception:
            results.put(label | {"error": traceback.format_exc()})
    try:
        built.wait(patience)
    except threading.BrokenBarrierError:
        for label, _ in ready:
            results.put(label | {"error": "another case was still being built, and would have disturbed this one"})
        return
    with turn:
        for label, timed in ready:
            seconds = _median(timed.run) - (_median(timed.baseline) if timed.baseline else 0)
            results.put(label | {"microseconds": seconds / timed.units * 1e6} | timed.facts)
    with contextlib.suppress(threading.BrokenBarrierError):
        built.wait(patience)  # a process that leaves the GPU holds up the one being timed


def _median(run: Callable[[], object]) -> float:
    seconds, settled = [], time.perf_counter() + _SECONDS_TO_SETTLE
    while time.perf_counter() < settled:
        run()
    for _ in range(_RUNS):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
