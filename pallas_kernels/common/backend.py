"""The one place that decides whether an op runs a kernel, and which, or its reference."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import jax

from pallas_kernels.common import ptxas

BACKENDS = ("auto", "pallas", "triton", "reference", "interpret")
_H100_SM_COUNT = 132
_NO_TRITON_KERNEL = "it has no Triton kernel"


@dataclasses.dataclass(frozen=True)
class Preferred:
    """A back end to use where its kernel takes the arguments and is the faster; elsewhere the reference runs."""

    name: str


type Backend = str | Preferred


@dataclasses.dataclass(frozen=True)
class Choice:
    """What one call of an op runs ("pallas", "triton", "interpret" or "reference"), and why."""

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


def compute_capability() -> int:
    """As NVIDIA's sm_ names give it: 86 for sm_86. It is 0 on any other maker's device."""
    major, _, minor = getattr(default_device(), "compute_capability", "").partition(".")
    return 10 * int(major) + int(minor) if major.isdigit() else 0


def triton_obstacle() -> str | None:
    """Why this machine cannot run the Triton kernels, if it cannot."""
    if compute_capability() < 80:
        return f"the kernels need an NVIDIA GPU from sm_80 on, not {default_device().device_kind}"
    if find_spec("jax_triton") is None:
        return "the Triton kernels need jax-triton, which the cuda12 and cuda13 extras install"
    return ptxas.obstacle("is too old for the Triton kernels")


def attention_obstacle() -> str | None:
    """Why this machine must not run the Pallas attention kernels, if it must not."""
    return ptxas.obstacle("miscompiles this kernel", since=(12, 8)) if on_hopper() else None


def sm_count() -> int:
    """The multiprocessors that a grid should fill. With no GPU, kernels lower for an H100."""
    return getattr(default_device(), "core_count", _H100_SM_COUNT) if compute_capability() else _H100_SM_COUNT


def name_of(backend: Backend) -> str:
    return backend.name if isinstance(backend, Preferred) else backend


def check_name(backend: str) -> None:
    """Raises ValueError unless `backend` names a back end that has kernels or a reference."""
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}: use one of {', '.join(BACKENDS)}")


def check_hardware(backend: str) -> None:
    """Raises ValueError unless `backend` can run on this machine. Ops skip this, so that they lower anywhere."""
    check_name(backend)
    device = default_device()
    if backend == "pallas" and not on_hopper():
        raise ValueError(
            f"backend 'pallas' needs a Hopper GPU (H100, H200), but JAX runs on {device.device_kind}: use 'auto'"
        )
    if backend == "triton" and (obstacle := triton_obstacle()):
        raise ValueError(f"backend 'triton' cannot run here: {obstacle}; use 'auto'")
    if backend == "interpret" and device.platform != "cpu":
        raise ValueError(
            f"backend 'interpret' needs a CPU, but JAX runs on {device.device_kind}: set JAX_PLATFORMS=cpu"
        )


def choose(
    op: str,
    backend: Backend,
    *,
    unsupported: str | None = None,
    slower: str | None = None,
    triton_unsupported: str | None = _NO_TRITON_KERNEL,
) -> Choice:
    """Resolves `backend` for one call of `op`.

    Args:
      unsupported: why the Pallas kernel cannot take this call's arguments, if it cannot. A named back end raises.
      slower: why the reference is faster than that kernel for them, if it is. A named back end runs it anyway.
      triton_unsupported: the same as `unsupported`, for the Triton kernel.
    """
    name = name_of(backend)
    check_name(name)
    if name != "reference" and compute_capability():
        ptxas.in_use()
    obstacle, drawback = (triton_unsupported, None) if name == "triton" else (unsupported, slower)
    if name == "reference":
        choice = Choice(op, name, "asked for")
    elif name == "auto":
        choice = Choice(op, *_best(unsupported, slower, triton_unsupported))
    elif isinstance(backend, Preferred) and (reason := obstacle or drawback):
        choice = Choice(op, "reference", reason)
    elif obstacle:
        raise ValueError(f"{op} cannot run on backend {name!r}: {obstacle}; use 'auto' or 'reference'")
    else:
        choice = Choice(op, name, "asked for")
    if (choices := _recording.get()) is not None:
        choices.append(choice)
    return choice


def _best(unsupported: str | None, slower: str | None, triton_unsupported: str | None) -> tuple[str, str]:
    """What "auto" runs, and why: Pallas, or else Triton, or else the reference."""
    device = default_device().device_kind
    if on_hopper() and slower:
        return "reference", unsupported or slower
    if on_hopper() and not unsupported:
        return "pallas", f"{device} is a Hopper GPU"
    past_pallas = unsupported if on_hopper() else None
    if past_triton := triton_obstacle() or triton_unsupported:
        return "reference", past_pallas or past_triton
    return "triton", past_pallas or f"{device} is not a Hopper GPU"


@contextlib.contextmanager
def record_choices() -> Iterator[list[Choice]]:
    """Collects the choice of every op traced inside the block. A cached `jax.jit` trace makes none."""
    choices: list[Choice] = []
    token = _recording.set(choices)
    try:
        yield choices
    finally:
        _recording.reset(token)
