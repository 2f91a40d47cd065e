"""Running out of memory, as a message that says what to change."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

_REMEDY = (
    "raise accumulate, which runs the same batch in parts, or turn on remat; or lower batch_size or sequence_length, or"
    " use a smaller model"
)


class OutOfMemoryError(MemoryError, ValueError):
    """A step does not fit on the device."""


def peak_bytes(program: Any) -> int:
    """What a compiled step holds on one device: the state, and all of XLA's temporaries."""
    sizes = program.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def check_fits(program: Any, local_devices: list[Any]) -> None:
    """A GPU refuses what it cannot hold. A CPU takes it, and the system then kills the process without a word."""
    if local_devices[0].platform == "cpu" and os.name == "posix":
        needed = len(local_devices) * peak_bytes(program)
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > total:
            raise OutOfMemoryError(
                f"out of memory: a step needs {needed / 1e9:,.1f} GB, and this machine has {total / 1e9:,.1f}:"
                f" {_REMEDY}"
            )


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OutOfMemoryError(f"out of memory: {_REMEDY} ({str(error).splitlines()[0]})") from error
