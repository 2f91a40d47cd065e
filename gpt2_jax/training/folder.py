"""A run's folder: the model once it is trained, metrics.jsonl, and under training/ all that resuming needs."""

import dataclasses
import json
import math
import os
import shutil
from pathlib import Path
from typing import Any

import jax

from gpt2_jax import devices, saving
from gpt2_jax.checkpoint.files import read_json, reading
from gpt2_jax.training.recipe import FIXED, Recipe


class RunFolder:
    """Making one changes nothing on disk, and only checks that the run may use it. Process 0 does the writing."""

    def __init__(self, path: str | os.PathLike[str], *, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise ValueError("resume continues a run, and overwrite starts it again: pass one of them")
        self.path, self._resume = Path(path).expanduser().resolve(), resume
        self.work, self._metrics = self.path / "training", self.path / "metrics.jsonl"
        self.checkpoints, self._description = self.work / "checkpoints", self.work / "run.json"
        self._saved_step = max(
            (int(path.name) for path in self.checkpoints.glob("*") if path.name.isdigit()), default=0
        )
        is_a_run = self._description.exists()
        if self._saved_step and not (overwrite or (resume and is_a_run)):
            raise saving.WouldOverwriteError(
                f"{self.path} has a run's checkpoint: continue it with resume=True (--resume), or start again with"
                " overwrite=True (--overwrite)"
            )
        saving.check_free(self.path, overwrite=overwrite or (resume and is_a_run))
        if self._metrics.exists() and not (is_a_run or overwrite):
            raise saving.WouldOverwriteError(f"{self._metrics} is not from a run of ours: choose another folder")
        with reading(self._description):
            self._earlier = read_json(self._description) if resume and is_a_run else {"recipe": {}}
            self.earlier_options: dict[str, Any] = dict(self._earlier["recipe"])

    def begin(self, recipe: Recipe, sources: dict[str, Any]) -> None:
        """Records the run. `sources` tell its model and its corpus from any other."""
        if self._resume and self._saved_step:
            self._check_same_run(recipe, sources)
        devices.wait_for_every_process("checked the folder")
        if jax.process_index() == 0:
            if self.checkpoints.exists() and not self._resume:
                # Renamed first, so that no crash leaves a part of one to resume from.
                shutil.rmtree(discarded := self.work / "discarded", ignore_errors=True)
                shutil.rmtree(self.checkpoints.rename(discarded))
            self.work.mkdir(parents=True, exist_ok=True)
            _replace(self._description, json.dumps({"recipe": dataclasses.asdict(recipe), **sources}, indent=2) + "\n")
        devices.wait_for_every_process("prepared the folder")

    def rewind_metrics(self, step: int) -> None:
        """Drops the lines of the steps that are about to run again, and one that a crash cut short."""
        if jax.process_index() == 0:
            with reading(self._metrics):
                lines = self._metrics.read_text().splitlines(keepends=True) if step and self._metrics.exists() else []
                kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
            _replace(self._metrics, "".join(kept))

    def append_metrics(self, record: dict[str, Any]) -> None:
        if jax.process_index() == 0:
            with self._metrics.open("a") as file:  # JSON has no NaN.
                print(json.dumps({name: x if math.isfinite(x) else None for name, x in record.items()}), file=file)

    def _check_same_run(self, recipe: Recipe, sources: dict[str, Any]) -> None:
        start_again = "or start again with overwrite=True (--overwrite)"
        for name, value in sources.items():
            if self._earlier.get(name) != value:
                raise ValueError(f"the run in {self.path} began with another {name}: pass the same one, {start_again}")
        for name in FIXED:
            if (was := self.earlier_options.get(name)) != (now := getattr(recipe, name)):
                raise ValueError(f"the run in {self.path} has {name}={was}, got {now}: leave it out, {start_again}")
        if recipe.steps < self._saved_step:
            raise ValueError(
                f"the run in {self.path} is at step {self._saved_step}, past steps={recipe.steps}: raise it"
            )


def _replace(path: Path, text: str) -> None:
    (partial := path.with_suffix(".partial")).write_text(text)
    partial.replace(path)
