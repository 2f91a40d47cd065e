"""A run's folder: the trained model or adapter, metrics.jsonl, loss.svg, and under training/ all that resuming needs.

The folder may hold the user's files too. One that a run did not write is never changed: if it is in the way, the run is
refused before any work.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from gpt2_jax import devices
from gpt2_jax.checkpoint import WouldOverwriteError, check_free, writing_lock
from gpt2_jax.data.text import json_line
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.models import has_adapter
from gpt2_jax.training import chart
from gpt2_jax.training.config import FIXED, TrainingConfig

_METRICS_LINE = re.compile(rb'\{"step": (\d+), ("validation_loss": [^,]+|"loss": [^,]+, "grad_norm": .+)\}\r?\n')
_INCOMPLETE_CHECKPOINT = re.compile(r"\d+\.orbax-checkpoint-tmp.*")
_ORBAX_MARKER = "commit_success.txt"
_START_AGAIN = "or start again with overwrite=True (--overwrite)"


@contextlib.contextmanager
def open_run(path: str | os.PathLike[str], *, resume: bool, overwrite: bool) -> Iterator["RunFolder"]:
    """Keeps other writers out. A run that is refused before it begins leaves no ids of its text behind."""
    if resume and overwrite:
        raise ValueError("resume continues a run, and overwrite starts it again: pass one of them")
    with writing_lock(path) if _is_writer() else contextlib.nullcontext():
        folder = RunFolder(Path(os.path.expanduser(path)).resolve(), resume=resume, overwrite=overwrite)
        was_unfinished = folder.scratch.exists()
        try:
            yield folder
        finally:
            if not (was_unfinished or folder.has_begun):
                folder.remove_scratch()


class RunFolder:
    """Nothing that is in the folder changes before `begin`. Process 0 does the writing."""

    def __init__(self, path: Path, *, resume: bool, overwrite: bool) -> None:
        self.path, self._resume, self.has_begun = path, resume, False
        self._work, self._metrics = path / "training", path / "metrics.jsonl"
        self._run_json, self.checkpoints = self._work / "run.json", self._work / "checkpoints"
        self.scratch = self._work / "gpt2-jax-scratch"  # the corpus's ids, until the run has finished
        self._earlier = self._read_run_json()
        self._check_nothing_is_in_the_way(overwrite)

        saved_step = max((int(path.name) for path in self._checkpoints() if path.name.isdigit()), default=0)
        if saved_step and not (resume or overwrite):
            raise WouldOverwriteError(
                f"{path} has a run's checkpoint: continue it with resume=True (--resume), {_START_AGAIN}"
            )
        continues = resume and bool(self._earlier)
        self._may_replace = overwrite or continues
        self._saved_model = self._digest_saved_model()
        if continues and self._saved_model and self._earlier.get("saved_model", self._saved_model) != self._saved_model:
            raise WouldOverwriteError(f"the model in {path} is not one that its run saved: move it, {_START_AGAIN}")
        self.first_step = saved_step if resume else 0
        self.earlier_options: dict[str, Any] = self._earlier["recipe"] if continues else {}
        # A run that has neither a checkpoint nor a model has nothing to lose, so anything about it may change.
        self._must_match = continues and bool(saved_step or self._saved_model)
        self._record: dict[str, Any] = {}

    def check_run(self, config: TrainingConfig, model: dict[str, Any], *, adapter: bool) -> None:
        """Takes the run's options and the description of its model, and checks that a resumed run may have them."""
        check_free(self.path, overwrite=self._may_replace, adapter=adapter)
        self._record = {"model": model}
        if not self._must_match:
            return
        if not self._began_with(model):
            raise ValueError(f"the run in {self.path} began with another model: pass the same one, {_START_AGAIN}")
        for name in FIXED:
            if (was := getattr(TrainingConfig(**self.earlier_options), name)) != (now := getattr(config, name)):
                raise ValueError(f"the run in {self.path} has {name}={was}, got {now}: leave it out, {_START_AGAIN}")

    def check_corpus(self, config: TrainingConfig, digest: str) -> None:
        """The same, for the digest of its ids, and for the options that depend on them."""
        self._record |= {"recipe": dataclasses.asdict(config), "corpus": digest}
        if not self._must_match:
            return
        if self._earlier["corpus"] != digest:
            raise ValueError(f"the run in {self.path} began with another corpus: pass the same one, {_START_AGAIN}")
        if config.steps < self.first_step:
            raise ValueError(
                f"the run in {self.path} is at step {self.first_step}, past steps={config.steps}: raise it"
            )
        is_extended = config.steps > self.earlier_options["steps"]
        if not (self.first_step or is_extended or config == TrainingConfig(**self.earlier_options)):
            raise WouldOverwriteError(
                f"the run in {self.path} has a model and no checkpoint, so other options would replace that model:"
                f" leave them out, {_START_AGAIN}"
            )

    def begin(self, inputs: Sequence[Path]) -> None:
        """Records the run, and clears away what it replaces. `inputs` are the files that its ids are mapped from."""
        devices.wait_for_every_process("checked the folder")
        self.has_begun = True
        if _is_writer():
            self.keep_checkpoint(self.first_step)
            self._remove_old_ids(inputs)
            self._write_run_json(saved_model=self._saved_model)
            self.checkpoints.mkdir(exist_ok=True)
            self._rewind_metrics()
        devices.wait_for_every_process("prepared the folder")

    def append_metrics(self, record: dict[str, Any]) -> None:
        if _is_writer():
            with self._metrics.open("a") as file:
                print(json_line(record), file=file)

    def draw_chart(self) -> None:
        """Of the metrics so far. A loss.svg that a run did not draw stays, and then there is none."""
        path = self.path / "loss.svg"
        is_own = path.is_file() and not path.is_symlink() and path.read_bytes().startswith(chart.HEADER.encode())
        if _is_writer() and (is_own or not os.path.lexists(path)):
            records = [json.loads(line) for line in self._metrics_lines() if _METRICS_LINE.fullmatch(line)]
            with contextlib.suppress(OSError):  # A full disk must not hide the error that ended the run.
                self._write(path, chart.loss_chart(records))

    def keep_checkpoint(self, step: int) -> None:
        """Removes the run's other checkpoints, and empties Orbax's markers, which hold a local path."""
        for path in self._checkpoints() if _is_writer() else []:
            if path.name == str(step):
                for marker in path.rglob(_ORBAX_MARKER):
                    marker.write_text("")
            else:  # Renamed first, so that no crash leaves a part of one to resume from.
                shutil.rmtree(path.rename(f"{path}.orbax-checkpoint-tmp-old") if path.name.isdigit() else path)

    def finish(self, tuned: LanguageModel) -> None:
        if _is_writer():
            self._write_run_json()  # After a crash in the save, either model may be there.
            (tuned.save_adapter if has_adapter(tuned.model) else tuned.save)(self.path, overwrite=True)
            self._write_run_json(saved_model=self._digest_saved_model())
        self.remove_scratch()
        devices.wait_for_every_process("saved the model")

    def remove_scratch(self) -> None:
        if _is_writer() and self.scratch.exists():
            shutil.rmtree(self.scratch, ignore_errors=True)  # On NFS, a file that is mapped goes only later.
            with contextlib.suppress(OSError):
                self._work.rmdir()

    def _read_run_json(self) -> dict[str, Any]:
        """Empty unless a run wrote it."""
        with contextlib.suppress(OSError, ValueError, RecursionError):
            match record := json.loads(self._run_json.read_bytes()):
                case {"recipe": {"steps": int(), "sequence_length": int()}, "model": dict(), "corpus": str()}:
                    return record
        return {}

    def _check_nothing_is_in_the_way(self, overwrite: bool) -> None:
        is_a_run, own = bool(self._earlier), self._checkpoints()
        foreign = [path for path in (self._work, self.checkpoints) if not path.is_dir()]
        foreign += [path for path in self.checkpoints.glob("*") if _is_checkpoint_name(path) and path not in own]
        foreign += [] if is_a_run else [self._run_json]
        # A crash may have cut the last line short.
        lines = (_METRICS_LINE.fullmatch(line) or (is_a_run and line[-1:] != b"\n") for line in self._metrics_lines())
        if not ((is_a_run or overwrite) and self._metrics.is_file() and all(lines)):
            foreign.append(self._metrics)
        for path in filter(os.path.lexists, foreign):
            raise WouldOverwriteError(f"{path} is in the way, and is not from a run: move it, or choose another folder")

    def _checkpoints(self) -> list[Path]:
        """Those that the run wrote, whole or not. The incomplete ones come first."""

        def is_own(path: Path) -> bool:
            if not _is_checkpoint_name(path) or path.is_symlink() or not path.is_dir():
                return False
            names = {name for name in os.listdir(path) if name[0] not in "._"} - {_ORBAX_MARKER}
            return names == {"default"} or not path.name.isdigit()

        found = filter(is_own, self.checkpoints.glob("*")) if self._earlier else []
        return sorted(found, key=lambda path: path.name.isdigit())

    def _began_with(self, model: dict[str, Any]) -> bool:
        earlier = dict(self._earlier["model"])
        if "weights" not in earlier and self._saved_model:  # Version 0.1 recorded few settings. config.json has them.
            earlier = json.loads((self.path / "config.json").read_bytes()) | earlier
            earlier = {
                name: value for name, value in earlier.items() if name in model or name in self._earlier["model"]
            }
        if earlier.get("weights_dtype") != model["weights_dtype"]:  # Rounded another way, only their signs must agree.
            earlier = {name: value for name, value in earlier.items() if not name.startswith("weights")}
        return all(model.get(name) == value for name, value in earlier.items())

    def _digest_saved_model(self) -> str | None:
        names = "model.safetensors", "adapter_model.safetensors", "config.json"
        found = [path for name in names if (path := self.path / name).is_file()]
        return _digest(found[0]) if found else None

    def _remove_old_ids(self, inputs: Sequence[Path]) -> None:
        """Version 0.1 left the corpus's ids here. The run's record has their digest, which proves them its own."""
        for path in self._work.glob("*-*-*.bin") if self._earlier else []:
            is_named_so = re.fullmatch(r"(data|validation)-\d+-[0-9a-f]{16}\.bin", path.name)
            if is_named_so and not any(map(path.samefile, inputs)) and _digest(path) in self._earlier["corpus"]:
                path.unlink()

    def _write_run_json(self, **fields: Any) -> None:
        self._write(self._run_json, json.dumps(self._record | fields, indent=2) + "\n")
        self._earlier = self._record

    def _write(self, path: Path, text: str) -> None:
        self.scratch.mkdir(parents=True, exist_ok=True)
        (partial := self.scratch / path.name).write_text(text)
        partial.replace(path)

    def _metrics_lines(self) -> list[bytes]:
        return self._metrics.read_bytes().splitlines(keepends=True) if self._metrics.is_file() else []

    def _rewind_metrics(self) -> None:
        """Drops the lines of the steps that are about to run again, and one that a crash cut short."""
        lines = filter(None, map(_METRICS_LINE.fullmatch, self._metrics_lines() if self.first_step else []))
        with self._metrics.open("ab") as file:
            file.truncate(sum(len(line[0]) for line in lines if int(line[1]) <= self.first_step))


def _is_writer() -> bool:
    return jax.process_index() == 0


def _is_checkpoint_name(path: Path) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]*", path.name) or _INCOMPLETE_CHECKPOINT.fullmatch(path.name))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
