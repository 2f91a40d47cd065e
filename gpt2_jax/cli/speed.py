"""The tokens/s that `generate` reports."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from gpt2_jax.cli.terminal import note


@contextlib.contextmanager
def reporting_speed() -> Iterator[list[int]]:
    """Append each completion's token count to the list. Compilation, which can take most of the time, is set apart."""
    from jax import monitoring

    counts: list[int] = []
    spans: list[tuple[float, float]] = []

    def listen(event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    monitoring.register_event_time_span_listener(listen)
    start = time.perf_counter()
    try:
        yield counts
    finally:
        monitoring.unregister_event_time_span_listener(listen)
    compiling = covered(spans)
    tokens, running = sum(counts), time.perf_counter() - start - compiling
    note(f"{tokens:,} tokens in {running:.2f} s, {tokens / running:,.1f} tokens/s; {compiling:.1f} s to compile")


def covered(spans: list[tuple[float, float]]) -> float:
    """The length of the spans' union: tracing a function includes tracing those that it calls."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
