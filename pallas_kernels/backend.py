"""The one place that decides whether an op runs its kernel or its reference."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

BACKENDS = ("auto", "pallas", "triton", "reference", "interpret")
_H100_SM_COUNT = 132


@dataclasses.dataclass(frozen=True)
class Preferred:
    """A back end to use where its kernel takes the arguments and is the faster; elsewhere the reference runs."""

    name: str


type Backend = str | Preferred


@dataclasses.dataclass(frozen=True)
class Choice:
    """What one call of an op runs ("pallas", "interpret" or "reference"), and why."""

    op: str
    backend: str
    reason: str

    @property
    def is_reference(self) -> bool:
        return self.backend == "reference"

    @property
    def interpret(self) -> bool:
        return self.backend == "interpret"


_recording: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("recording", default=None)


def default_device() -> Any:
    """The device that a computation with uncommitted inputs lands on."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def on_hopper() -> bool:
    # wgmma exists on compute capability 9.0 alone: later cards reject it at compile time.
    return getattr(default_device(), "compute_capability", None) == "9.0"


def sm_count() -> int:
    """The multiprocessors that a persistent grid fills. With no GPU, kernels lower for an H100."""
    return getattr(default_device(), "core_count", _H100_SM_COUNT) if on_hopper() else _H100_SM_COUNT


def check_name(backend: str) -> None:
    """Raises ValueError unless `backend` names a back end that has kernels or a reference."""
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}: use one of {', '.join(BACKENDS)}")
    if backend == "triton":
        raise ValueError("backend 'triton' has no kernels in this release: use 'auto' or 'reference'")


def check_hardware(backend: str) -> None:
    """Raises ValueError unless `backend` can run on this machine. Ops skip this, so that they lower anywhere."""
    check_name(backend)
    device = default_device()
    if backend == "pallas" and not on_hopper():
        raise ValueError(
            f"backend 'pallas' needs a Hopper GPU (H100, H200), but JAX runs on {device.device_kind}: use 'auto'"
        )
    if backend == "interpret" and device.platform != "cpu":
        raise ValueError(
            f"backend 'interpret' needs a CPU, but JAX runs on {device.device_kind}: set JAX_PLATFORMS=cpu"
        )


def choose(op: str, backend: Backend, *, unsupported: str | None = None, slower: str | None = None) -> Choice:
    """Resolves `backend` for one call of `op`.

    Args:
      unsupported: why the kernel cannot take this call's arguments, if it cannot. A named back end raises.
      slower: why the reference is the faster for them, if it is. A named back end runs the kernel anyway.
    """
    name = backend.name if isinstance(backend, Preferred) else backend
    check_name(name)
    if name == "reference":
        choice = Choice(op, name, "asked for")
    elif name == "auto" and not on_hopper():
        choice = Choice(op, "reference", f"the kernels need a Hopper GPU, not {default_device().device_kind}")
    elif (name == "auto" or isinstance(backend, Preferred)) and (obstacle := unsupported or slower):
        choice = Choice(op, "reference", obstacle)
    elif unsupported:
        raise ValueError(f"{op} cannot run on backend {name!r}: {unsupported}; use 'auto' or 'reference'")
    elif name == "auto":
        choice = Choice(op, "pallas", f"{default_device().device_kind} is a Hopper GPU")
    else:
        choice = Choice(op, name, "asked for")
    if (choices := _recording.get()) is not None:
        choices.append(choice)
    return choice


@contextlib.contextmanager
def record_choices() -> Iterator[list[Choice]]:
    """Collects the choice of every op traced inside the block. A cached `jax.jit` trace makes none."""
    choices: list[Choice] = []
    token = _recording.set(choices)
    try:
        yield choices
    finally:
        _recording.reset(token)
