"""Running out of memory, as a message that says what to change."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from gpt2_jax import devices

_REMEDY = (
    "raise accumulate, which runs the same batch in parts, or turn on remat; or lower batch_size or sequence_length, or"
    " use a smaller model"
)


class OutOfMemoryError(MemoryError, ValueError):
    """A step does not fit on the device."""


def peak_bytes(program: jax.stages.Compiled) -> int:
    """What a compiled step holds on one device: the state, and all of XLA's temporaries."""
    sizes: Any = program.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def check_fits(program: jax.stages.Compiled, local_devices: list[Any]) -> None:
    """A GPU refuses what it cannot hold. A CPU takes it, and the system then kills the process without a word."""
    if local_devices[0].platform == "cpu":
        needed, total = len(local_devices) * peak_bytes(program), devices.memory_bytes()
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
