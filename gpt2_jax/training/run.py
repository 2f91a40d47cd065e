"""`finetune`: from a model and texts to a new model."""

import contextlib
import copy
import dataclasses
import hashlib
import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Unpack

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from gpt2_jax import devices
from gpt2_jax.checkpoint import derived
from gpt2_jax.checkpoint.loading import BASE
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.models import (
    Model,
    abstract_model,
    add_lora,
    differences,
    family,
    has_adapter,
    parameters,
    with_parameters,
)
from gpt2_jax.models.lora import without_updates
from gpt2_jax.training import corpus, memory
from gpt2_jax.training.batches import Batches, fitting_length
from gpt2_jax.training.config import MOST_EPOCHS_BY_DEFAULT, OF_THE_DEFAULT_OPTIMIZER, TrainingConfig, TrainingOptions
from gpt2_jax.training.examples import is_examples
from gpt2_jax.training.folder import RunFolder, open_run
from gpt2_jax.training.loop import Best, Loop, Record, showing_progress
from gpt2_jax.training.state import TrainState, check_trainable, trainable
from gpt2_jax.training.step import check_parts

_VALIDATIONS_TO_CHOOSE_FROM = 10


def finetune(
    lm: LanguageModel,
    texts: corpus.Texts,
    *,
    validation: corpus.Texts | None = None,
    optimizer: optax.GradientTransformation | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    mesh: Mesh | None = None,
    on_metrics: Callable[[Record], None] | None = None,
    progress: bool = True,
    **options: Unpack[TrainingOptions],
) -> LanguageModel:
    """Trains a copy of `lm`, and returns it in float32, with any modules, settings and hooks that you gave it.

    With `lora_rank`, or if `lm` has an adapter, only that is trained, and the result shares `lm`'s other weights.

    Args:
      texts: a document, many, or an array of ids such as a memory map. Or examples, each a dict with `prompt` and
        `completion` or with `messages`, of which the loss counts only the completion or the assistant's turns.
      validation: the same, to validate on. By default that is the end of `texts`.
      optimizer: in place of AdamW with its schedule and clipping.
      out: a folder for the metrics, the checkpoints and, at the end, the model or its adapter.
      resume: continue the run in `out` from its checkpoint, if it has one. Options left out stay as they were.
      overwrite: replace a run or a model that is in `out`.
      mesh: share each batch among these devices. Every process that has some of them makes the same call.
      on_metrics: is called with each line of metrics.jsonl, as a dictionary.
      progress: show the run on standard error.
      options: `steps` or `epochs`, `batch_size`, `sequence_length`, `lora_rank` and the rest in docs/fine-tuning.md.
    """
    if out is None and (resume or overwrite):
        raise ValueError("resume and overwrite are for a run's folder: pass out= too")
    if optimizer is not None and (unused := [name for name in OF_THE_DEFAULT_OPTIMIZER if name in options]):
        raise ValueError(f"{unused[0]} is an option of the default optimizer: set it in yours, or drop optimizer=")
    with contextlib.nullcontext() if out is None else open_run(out, resume=resume, overwrite=overwrite) as folder:
        run = Run(lm, folder, mesh, options)
        tokens, held_out = corpus.as_tokens(lm, texts), None if validation is None else corpus.as_tokens(lm, validation)
        return run.train(run.prepare(tokens, held_out), optimizer, on_metrics, progress)


class Run:
    """Making one does every check that needs no corpus, since reading a corpus can take long."""

    def __init__(
        self, lm: LanguageModel, folder: RunFolder | None, mesh: Mesh | None, options: Mapping[str, Any]
    ) -> None:
        if not isinstance(lm, LanguageModel):
            raise ValueError(f"finetune takes a LanguageModel, as gpt2_jax.load gives, got {type(lm).__name__}")
        earlier = dict(folder.earlier_options if folder else {})
        if options.get("epochs") is not None:
            earlier.pop("steps", None)
        self._options = {name: value for name, value in {**earlier, **options}.items() if value is not None}
        config = TrainingConfig.parse(lm.config, {**earlier, **options}, has_adapter=has_adapter(model := lm.model))
        if config.lora_rank:
            model = add_lora(
                model, rank=config.lora_rank, alpha=config.lora_alpha, targets=config.lora_targets, seed=config.seed
            )
        check_trainable(model)
        check_parts(config.batch_size, config.accumulate, mesh)
        if config.separate_documents and corpus.end_of_document(lm) is None:
            raise ValueError("separate_documents needs an EOS token to find them by, and this model has none: drop it")
        if config.from_scratch and _shapes(lm.model) - _shapes(abstract_model(lm.config)):
            raise ValueError(
                "from_scratch cannot initialise a module of your own: drop it, and set the weights yourself"
            )
        if folder:
            if len({device.process_index for device in devices.of(mesh)}) != (count := jax.process_count()):
                raise ValueError(f"all {count} processes write a checkpoint: pass a mesh with devices of each")
            if changes := differences(without_updates(lm.model)):
                raise ValueError(
                    f"out= saves the model, and a folder cannot hold this one ({'; '.join(changes)}): drop it"
                )
            folder.check_run(config, _describe(lm.model), adapter=has_adapter(model))
        self._lm, self._model, self._config, self._folder, self._mesh = lm, model, config, folder, mesh
        self._mapped_files: list[Path] = []

    def prepare(self, tokens: np.ndarray, validation: np.ndarray | None, place: str = "index") -> Batches:
        """Checks the corpus, and settles the options whose defaults depend on it."""
        lm, config, given = self._lm, self._config, self._options
        arrays = [tokens] if validation is None else [tokens, validation]
        digest = "+".join(corpus.checked_digest(lm.config, array) for array in arrays)
        if is_examples(tokens) and "sequence_length" not in given:
            length = fitting_length(arrays, lm.config.max_position_embeddings)
            config = dataclasses.replace(config, sequence_length=length)
        batches = Batches(config, corpus.end_of_document(lm), tokens, validation, place)

        steps, rows = config.steps, len(batches.training)
        if config.epochs:
            steps = math.ceil(config.epochs * rows / config.batch_size)
        elif is_examples(tokens) and "steps" not in given:
            steps = min(steps, math.ceil(MOST_EPOCHS_BY_DEFAULT * rows / config.batch_size))
        settled = dataclasses.asdict(config) | {"steps": steps, "epochs": None}
        if config.keep == "best":
            if not batches.validation:
                raise ValueError("keep='best' needs data to validate on: pass some, or raise validation_fraction")
            if "validate_every" not in given:
                settled["validate_every"] = min(config.validate_every, math.ceil(steps / _VALIDATIONS_TO_CHOOSE_FROM))
        self._config = TrainingConfig.parse(lm.config, settled)
        if self._folder:
            self._folder.check_corpus(self._config, digest)
        self._mapped_files = [Path(name) for array in arrays if (name := getattr(array, "filename", None))]
        return batches

    def train(
        self,
        batches: Batches,
        optimizer: optax.GradientTransformation | None = None,
        on_metrics: Callable[[Record], None] | None = None,
        progress: bool = True,
    ) -> LanguageModel:
        config, folder, is_shown = self._config, self._folder, progress and jax.process_index() == 0
        unused, optimizer = OF_THE_DEFAULT_OPTIMIZER if optimizer else (), optimizer or config.optimizer()
        with memory.explaining_exhaustion(), contextlib.ExitStack() as stack:
            state, save, listeners = self._first_state(optimizer), None, [on_metrics] if on_metrics else []
            best = Best.of(state) if config.keep == "best" else None
            if folder:
                from gpt2_jax.training.checkpoints import Checkpoints  # Orbax takes seconds to import.

                checkpoints = stack.enter_context(contextlib.closing(Checkpoints(folder)))
                if folder.first_step:
                    state, best = checkpoints.restore(folder.first_step, state, best)
                folder.begin(self._mapped_files)
                stack.callback(folder.draw_chart)  # A run that diverged or was stopped has one too.
                save = checkpoints.save if config.checkpoint_every else None
                listeners.insert(0, folder.append_metrics)
            if is_shown:
                listeners.append(stack.enter_context(showing_progress(config, int(state.step), len(batches.training))))
            loop = Loop(config, batches, self._mesh, listeners, save, best)
            state = loop.run(state, optimizer)

        card = {name: value for name, value in dataclasses.asdict(config).items() if name not in unused}
        if (best := loop.best) and best.step:
            state = dataclasses.replace(state, parameters=jax.device_put(best.parameters))
            card["saved_step"] = int(best.step)
            if is_shown:
                print(f"keeping step {best.step}, whose validation loss is {best.loss:.4f}", file=sys.stderr)
        tuned = self._tuned(jax.tree.map(lambda array: array.addressable_data(0), state), card)
        if folder:
            folder.finish(tuned)
        return tuned

    def _first_state(self, optimizer: optax.GradientTransformation) -> TrainState:
        model, config = self._model, self._config
        if config.from_scratch:
            fresh = parameters(family(model.config)(model.config, rngs=nnx.Rngs(config.seed), dtype="float32"))
            model = with_parameters(model, {name: fresh[name] for name in trainable(model)})
        return TrainState.create(model, optimizer, dtype=config.dtype, seed=config.seed, mesh=self._mesh)

    def _tuned(self, state: TrainState, card: dict[str, Any]) -> LanguageModel:
        tuned, is_adapter = copy.copy(self._lm), has_adapter(self._model)
        tuned.model = with_parameters(self._model, state.parameters) if is_adapter else state.model
        tuned._metadata = derived(tuned._metadata, training=card, same_base=is_adapter)
        if self._config.from_scratch:  # It owes the model that was loaded nothing but its sizes.
            tuned._metadata.pop(BASE, None)
        return tuned


def _shapes(model: Model) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, array.shape) for name, array in trainable(model).items()}


def _describe(model: Model) -> dict[str, Any]:
    """What tells this model from any other, as JSON. Only `weights` depends on the dtype that it was loaded in."""
    digests = {name: hashlib.sha256() for name in ("vectors", "signs", "weights")}
    for name, parameter in sorted(parameters(model).items()):
        array = np.asarray(parameter)[: model.config.vocab_size if name in ("wte", "lm_head") else None]
        if array.ndim == 1:  # Biases and norms are float32 in a model of any dtype.
            digests["vectors"].update(array.tobytes())
        else:
            digests["signs"].update(np.packbits(np.signbit(array)).tobytes())
            digests["weights"].update(array.tobytes())
    settings = {name: value for name, value in dataclasses.asdict(model.config).items() if "_token_id" not in name}
    settings |= {"window": model.window, "weights_dtype": model.dtype.name}
    return json.loads(json.dumps(settings)) | {name: digest.hexdigest() for name, digest in digests.items()}
