"""The steps of a run, with its validations and checkpoints."""

import functools
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from gpt2_jax import devices
from gpt2_jax.training import memory
from gpt2_jax.training.data import Data
from gpt2_jax.training.progress import Record
from gpt2_jax.training.recipe import Recipe
from gpt2_jax.training.state import TrainState
from gpt2_jax.training.step import COMPILER_OPTIONS, Batch, Metrics, compile_step, evaluate

# Steps in a row that a smaller loss scale could not have saved, after which a run gives up.
PATIENCE = 10

_evaluate = jax.jit(evaluate, static_argnames=("accumulate", "mesh"), compiler_options=COMPILER_OPTIONS)


class DivergenceError(FloatingPointError, ValueError):
    """The loss or its gradient stays infinite or NaN."""


class Loop:
    """`report` gets a record for each step and each validation. `save` is given only states with a finite loss."""

    def __init__(
        self,
        recipe: Recipe,
        data: Data,
        mesh: Mesh | None,
        report: Callable[[Record], None],
        save: Callable[[int, TrainState], None] | None,
    ) -> None:
        self._recipe, self._data, self._mesh, self._report, self._save = recipe, data, mesh, report, save
        self._hopeless_steps = self._saved_step = 0
        self._clock = time.perf_counter()

    def run(self, state: TrainState, optimizer: optax.GradientTransformation) -> TrainState:
        recipe, first = self._recipe, int(state.step)
        if first == recipe.steps:
            return state
        self._saved_step = first
        program = self._compile(state, optimizer)
        memory.check_fits(program, list(state.step.sharding.addressable_devices))
        if not first:
            self._validate(0, state)

        unread: list[Callable[[], None]] = []
        self._clock = time.perf_counter()
        for step in range(first + 1, recipe.steps + 1):
            state, metrics = program(state, self._batch(step - 1))
            unread.append(functools.partial(self._read, step, metrics))
            validates = step == recipe.steps or _is_due(step, recipe.validate_every)
            saves = step == recipe.steps or (self._save is not None and _is_due(step, recipe.checkpoint_every))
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
        recipe, batch = self._recipe, self._batch(0)
        options: dict[str, Any] = {"accumulate": recipe.accumulate, "mesh": self._mesh}
        step = compile_step(optimizer, **options, dropout=recipe.dropout, remat=recipe.remat).lower(state, batch)
        with ThreadPoolExecutor(1) as pool:
            program = pool.submit(step.compile)
            _evaluate.lower(state, batch, **options).compile()
            return program.result()

    def _batch(self, step: int) -> Batch:
        return devices.put(self._data.batch(step), self._mesh, devices.BY_ROWS)

    def _read(self, step: int, metrics: Metrics) -> None:
        record = {name: value.item() for name, value in jax.device_get(metrics)._asdict().items()}
        started, self._clock = self._clock, time.perf_counter()
        speed = self._recipe.batch_size * self._recipe.sequence_length / (self._clock - started)
        self._report({"step": step, **record, "tokens_per_second": speed})
        hopeless = record["skipped"] and (record["loss_scale"] == 1 or not math.isfinite(record["loss"]))
        self._hopeless_steps = self._hopeless_steps + 1 if hopeless else 0
        if self._hopeless_steps == PATIENCE:
            raise self._diverged(f"the loss or its gradient was not finite from step {step - PATIENCE + 1} to {step}")

    def _validate(self, step: int, state: TrainState) -> None:
        if len(self._data.validation) > 1:
            self._report({"step": step, "validation_loss": self._mean_loss(state, self._data.validation_batches())})

    def _keep(self, step: int, state: TrainState) -> None:
        """A step's own loss is from before its update, so it cannot vouch for the weights that it leaves."""
        if math.isfinite(self._mean_loss(state, [self._data.batch(step)])):
            if self._save:
                self._save(step, state)
                self._saved_step = step
        elif step == self._recipe.steps:
            raise self._diverged(f"the loss is not finite after the last step, {step}")

    def _mean_loss(self, state: TrainState, batches: Iterable[Batch]) -> float:
        placed = (devices.put(batch, self._mesh, devices.BY_ROWS) for batch in batches)
        sums = [_evaluate(state, batch, accumulate=self._recipe.accumulate, mesh=self._mesh) for batch in placed]
        loss, tokens = np.sum(jax.device_get(sums), 0, np.float64)
        return float(loss / tokens)

    def _diverged(self, cause: str) -> DivergenceError:
        kept = f", and resume from the checkpoint of step {self._saved_step}, which is kept" if self._saved_step else ""
        return DivergenceError(f"{cause}: lower learning_rate, or use dtype bfloat16 if it was float16{kept}")


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
