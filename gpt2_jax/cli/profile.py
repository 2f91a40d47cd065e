"""The time in each op, from a trace by JAX's profiler."""

import collections
import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

# Their spans hold those of the ops inside them.
_CONTROL_FLOW = ("while", "conditional", "call")
# XLA numbers its ops: each layer's "dot.35" or "loop_add_fusion_12" belongs in one row.
_NUMBERING = re.compile(r"([._](\d+|clone))+$")


class OpTime(NamedTuple):
    name: str
    calls: int
    seconds: float


def tracing(folder: Path) -> contextlib.AbstractContextManager[Any]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    return jax.profiler.trace(folder, profiler_options=options)


def op_times(folder: Path) -> list[OpTime]:
    """The totals in the folder's newest trace, slowest first."""
    path = max(folder.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime)
    durations = collections.defaultdict(list)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # from jaxlib's own iterators
        for event in _op_events(jax.profiler.ProfileData.from_file(str(path))):
            durations[_NUMBERING.sub("", event.name)].append(event.duration_ns / 1e9)
    ops = [OpTime(name, len(seconds), sum(seconds)) for name, seconds in durations.items() if name not in _CONTROL_FLOW]
    return sorted(ops, key=lambda op: -op.seconds)


def _op_events(profile: Any) -> Iterator[Any]:
    """The kernels on a GPU's streams, where the host only launches them; or with no GPU, the host's XLA ops."""
    gpus = [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]
    if gpus:
        return (event for gpu in gpus for line in gpu.lines if line.name.startswith("Stream") for event in line.events)
    events = (event for plane in profile.planes for line in plane.lines for event in line.events)
    return (event for event in events if "hlo_op" in dict(event.stats))
