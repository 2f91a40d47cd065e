"""A `TrainState` on disk. Orbax writes it in the background, and it counts only once it is whole."""

import contextlib
import dataclasses
import errno
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from gpt2_jax.training.folder import RunFolder
from gpt2_jax.training.loop import Best
from gpt2_jax.training.state import LossScale, TrainState

_DISK_FAULTS = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)]


class Checkpoints:
    """Every process must make the same calls. Orbax runs in a thread of its own, where Ctrl-C cannot break into it."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._thread = folder, ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, step: int, state: TrainState, best: Best | None) -> None:
        """Returns once the arrays are copied. If the write then fails, the next call of `save` or `close` says so."""
        self._finish_writing()
        copied = threading.Event()
        self._writing = self._thread.submit(self._write, step, _stored(state) | _stored_best(best), copied)
        copied.wait()

    def restore(self, step: int, state: TrainState, best: Best | None) -> tuple[TrainState, Best | None]:
        """Onto the devices that `state` is on, which need not be those that saved it. `state` is used up."""
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), _stored(state))
        for array in jax.tree.leaves(_stored(state)):
            array.delete()  # Two states may not fit.
        stored = self._thread.submit(self._read, step, shapes | _stored_best(best)).result()
        best = Best(**stored.pop("best")) if best else None
        optimizer_state = jax.tree.unflatten(jax.tree.structure(state.optimizer_state), stored.pop("optimizer", []))
        loss_scale = LossScale(**stored.pop("loss_scale"))
        return dataclasses.replace(state, **stored, optimizer_state=optimizer_state, loss_scale=loss_scale), best

    def close(self) -> None:
        """Waits for Orbax, even through Ctrl-C: its threads cannot go on once Python begins to exit."""
        _uninterrupted(lambda: self._thread.submit(int).result())
        self._thread.shutdown()
        self._finish_writing()

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, step: int, stored: dict[str, Any], copied: threading.Event) -> None:
        try:
            with _orbax(self._folder.checkpoints) as (checkpointer, folder):
                checkpointer.save(folder / str(step), args=ocp.args.Composite(default=ocp.args.StandardSave(stored)))
                copied.set()
                checkpointer.wait_until_finished()
            self._folder.keep_checkpoint(step)
        except Exception as error:  # Orbax raises many kinds, and some are plain.
            raise OSError(
                f"cannot write the checkpoint of step {step} in {self._folder.checkpoints} ({_cause(error)}): check"
                " the disk's space and permissions, and continue with resume=True (--resume)"
            ) from error
        finally:
            copied.set()

    def _read(self, step: int, shapes: dict[str, Any]) -> dict[str, Any]:
        arguments = ocp.args.Composite(default=ocp.args.StandardRestore(shapes))
        try:
            with _orbax(self._folder.checkpoints) as (checkpointer, folder):
                return checkpointer.restore(folder / str(step), args=arguments)["default"]
        except Exception as error:
            raise ValueError(
                f"cannot resume from {self._folder.checkpoints / str(step)}, which is damaged or was made with another"
                f" optimizer ({_cause(error)}): pass the same one, or start again with overwrite=True (--overwrite)"
            ) from error


def _stored(state: TrainState) -> dict[str, Any]:
    """Plain containers, so that what is on disk does not depend on the names of our classes or of optax's."""
    stored = {"parameters": state.parameters, "step": state.step, "key": state.key}
    leaves = jax.tree.leaves(state.optimizer_state)
    return stored | {"loss_scale": state.loss_scale._asdict()} | ({"optimizer": leaves} if leaves else {})


def _stored_best(best: Best | None) -> dict[str, Any]:
    return {"best": best._asdict()} if best else {}


@contextlib.contextmanager
def _orbax(folder: Path) -> Iterator[tuple[Any, Path]]:
    """A checkpointer, and a link to the folder: Orbax reads a path as a pattern, so it gets `run[1]` wrong."""
    with contextlib.ExitStack() as stack:
        if os.name == "posix":
            link = Path(stack.enter_context(tempfile.TemporaryDirectory()), "checkpoints")
            link.symlink_to(folder)
            folder = link
        stack.enter_context(_without_repeated_errors())
        yield stack.enter_context(ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())), folder


@contextlib.contextmanager
def _without_repeated_errors() -> Iterator[None]:
    """When one array fails, Orbax raises its error, and closes its event loop while the others are under way.

    Each of those then reports a traceback of its own, from TensorStore's threads or the garbage collector, at any
    later time. So after a failure, the two filters that know those reports stay.
    """
    absl, tasks, hook = logging.getLogger("absl"), logging.getLogger("asyncio"), sys.unraisablehook

    def on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        is_native = threading.current_thread().name.startswith("Dummy-")  # a thread that Python did not start
        if not (is_native and str(unraisable.exc_value) == "Event loop is closed"):
            hook(unraisable)

    def is_anothers(record: logging.LogRecord) -> bool:
        # It is in the path of their code or of their files, in the message or only in the traceback.
        return "orbax" not in logging.Formatter().format(record)

    sys.unraisablehook = on_unraisable
    tasks.addFilter(is_anothers)
    absl.addFilter(quiet := lambda record: record.levelno < logging.WARNING)
    try:
        yield
    finally:
        absl.removeFilter(quiet)
    tasks.removeFilter(is_anothers)
    if sys.unraisablehook is on_unraisable:
        sys.unraisablehook = hook


def _uninterrupted(wait: Callable[[], object]) -> None:
    try:
        wait()
    except KeyboardInterrupt:
        _uninterrupted(wait)
        raise


def _cause(error: Exception) -> str:
    message = str(error).strip()
    return next((fault for fault in _DISK_FAULTS if fault in message), message.partition("\n")[0][:200])
