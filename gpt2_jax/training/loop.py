"""The steps of a run, with its validations, its checkpoints and what a person sees of it."""

import collections
import contextlib
import datetime
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from gpt2_jax import devices
from gpt2_jax.progress import ProgressBar
from gpt2_jax.training import memory
from gpt2_jax.training.batches import Batches
from gpt2_jax.training.config import TrainingConfig
from gpt2_jax.training.state import TrainState
from gpt2_jax.training.step import Batch, Metrics, compile_step, evaluate

type Record = dict[str, Any]  # a line of metrics.jsonl

# Steps in a row that a smaller loss scale could not have saved, after which a run gives up.
_MAX_BAD_STEPS = 10
_STEPS_AVERAGED = 20
_PLAIN_LINES = 20

_evaluate = jax.jit(evaluate, static_argnames=("accumulate", "mesh"), compiler_options=devices.NO_AUTOTUNING)


class DivergenceError(FloatingPointError, ValueError):
    """The loss or its gradient stays infinite or NaN."""


class Best(NamedTuple):
    """The step that has validated best, on the host. Until one has, it is step 0 with an infinite loss."""

    step: np.ndarray
    loss: np.ndarray
    parameters: dict[str, np.ndarray]

    @classmethod
    def of(cls, state: TrainState, step: int = 0, loss: float = math.inf) -> "Best":
        copies = {name: np.array(array.addressable_data(0)) for name, array in state.parameters.items()}
        return cls(np.array(step), np.array(loss), copies)


class Loop:
    """`listeners` get a record for each step and each validation. `save` gets only states with a finite loss.

    If there is a `best`, each validation may replace it.
    """

    def __init__(
        self,
        config: TrainingConfig,
        batches: Batches,
        mesh: Mesh | None,
        listeners: Sequence[Callable[[Record], None]],
        save: Callable[[int, TrainState, Best | None], None] | None,
        best: Best | None,
    ) -> None:
        self.best = best
        self._config, self._batches, self._mesh, self._listeners, self._save = config, batches, mesh, listeners, save
        self._bad_steps = self._saved_step = 0
        self._clock = time.perf_counter()

    def run(self, state: TrainState, optimizer: optax.GradientTransformation) -> TrainState:
        config, first = self._config, int(state.step)
        if first == config.steps:
            return state
        self._saved_step = first
        program = self._compile(state, optimizer)
        memory.check_fits(program, list(state.step.sharding.addressable_devices))
        if not first:
            self._validate(0, state)

        unread: list[Callable[[], None]] = []
        self._clock = time.perf_counter()
        for step in range(first + 1, config.steps + 1):
            state, metrics = program(state, self._batch(step - 1))
            unread.append(functools.partial(self._read, step, metrics))
            validates = step == config.steps or _is_due(step, config.validate_every)
            saves = step == config.steps or (self._save is not None and _is_due(step, config.checkpoint_every))
            # Reading a step behind keeps the device busy meanwhile.
            while len(unread) > (0 if validates or saves else 1):
                unread.pop(0)()
            if validates:
                self._validate(step, state)
            if saves:
                self._keep(step, state)
            if validates or saves:
                self._clock = time.perf_counter()
        return state

    def _compile(self, state: TrainState, optimizer: optax.GradientTransformation) -> jax.stages.Compiled:
        """The step. Meanwhile, validation's program goes into jit's cache."""
        config, batch = self._config, self._batch(0)
        options: dict[str, Any] = {"accumulate": config.accumulate, "mesh": self._mesh}
        step = compile_step(optimizer, **options, dropout=config.dropout, remat=config.remat).lower(state, batch)
        with ThreadPoolExecutor(1) as pool:
            program = pool.submit(step.compile)
            _evaluate.lower(state, batch, **options).compile()
            return program.result()

    def _batch(self, step: int) -> Batch:
        return devices.put(self._batches.batch(step), self._mesh, devices.BATCH_SHARDED)

    def _read(self, step: int, metrics: Metrics) -> None:
        record = {name: value.item() for name, value in jax.device_get(metrics)._asdict().items() if name != "aux"}
        started, self._clock = self._clock, time.perf_counter()
        speed = self._config.batch_size * self._config.sequence_length / (self._clock - started)
        self._report({"step": step, **record, "tokens_per_second": speed})
        bad = record["skipped"] and (record["loss_scale"] == 1 or not math.isfinite(record["loss"]))
        self._bad_steps = self._bad_steps + 1 if bad else 0
        if self._bad_steps == _MAX_BAD_STEPS:
            first = step - _MAX_BAD_STEPS + 1
            raise self._diverged(f"the loss or its gradient was not finite from step {first} to {step}")

    def _report(self, record: Record) -> None:
        for listener in self._listeners:
            listener(record)

    def _validate(self, step: int, state: TrainState) -> None:
        if self._batches.validation:
            loss = self._mean_loss(state, self._batches.validation_batches())
            self._report({"step": step, "validation_loss": loss})
            if self.best and step and loss < self.best.loss:
                self.best = Best.of(state, step, loss)

    def _keep(self, step: int, state: TrainState) -> None:
        """A step's own loss is from before its update, so it cannot vouch for the weights that it leaves."""
        if math.isfinite(self._mean_loss(state, [self._batches.batch(step)])):
            if self._save:
                self._save(step, state, self.best)
                self._saved_step = step
        elif step == self._config.steps:
            raise self._diverged(f"the loss is not finite after the last step, {step}")

    def _mean_loss(self, state: TrainState, batches: Iterable[Batch]) -> float:
        placed = (devices.put(batch, self._mesh, devices.BATCH_SHARDED) for batch in batches)
        sums = [_evaluate(state, batch, accumulate=self._config.accumulate, mesh=self._mesh) for batch in placed]
        loss, tokens = np.sum(jax.device_get(sums), 0, np.float64)
        return float(loss / tokens)

    def _diverged(self, cause: str) -> DivergenceError:
        kept = f", and resume from the checkpoint of step {self._saved_step}, which is kept" if self._saved_step else ""
        return DivergenceError(f"{cause}: lower learning_rate, or use dtype bfloat16 if it was float16{kept}")


@contextlib.contextmanager
def showing_progress(config: TrainingConfig, first: int, rows: int) -> Iterator[Callable[[Record], None]]:
    """Gives a listener that writes to standard error. A terminal gets a bar, and a log a line now and then."""
    steps, speeds = config.steps, collections.deque[float](maxlen=_STEPS_AVERAGED)

    def show(record: Record) -> None:
        step = record["step"]
        if "validation_loss" in record:
            print(f"step {step}/{steps}: validation loss {record['validation_loss']:.4f}", file=sys.stderr, flush=True)
            return
        speeds.append(record["tokens_per_second"])
        speed = statistics.median(speeds)
        left = datetime.timedelta(seconds=round((steps - step) * config.batch_size * config.sequence_length / speed))
        status = f"loss {record['loss']:.4f}, {speed:,.0f} tokens/s, {left} left"
        bar.add(description=status)
        if not bar.is_shown and step % max(steps // _PLAIN_LINES, 1) == 0:
            print(f"step {step}/{steps}: {status}", file=sys.stderr, flush=True)

    shape, epochs = f"{config.batch_size} x {config.sequence_length}", steps * config.batch_size / rows
    print(f"{steps:,} steps of {shape} tokens: {epochs:,.2f} epochs of {rows:,} rows", file=sys.stderr, flush=True)
    if first:
        print(f"resuming from the checkpoint of step {first}", file=sys.stderr, flush=True)
    with ProgressBar("compiling", steps, done=first) as bar:
        yield show


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
