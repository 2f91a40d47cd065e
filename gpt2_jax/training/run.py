"""`finetune`: from a model and texts to a new model."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from gpt2_jax import devices
from gpt2_jax.blueprint import parameters
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.model import GPT2
from gpt2_jax.training import corpus, memory
from gpt2_jax.training.data import Data
from gpt2_jax.training.folder import RunFolder
from gpt2_jax.training.loop import Loop
from gpt2_jax.training.progress import Record, showing_progress
from gpt2_jax.training.recipe import OF_THE_DEFAULT_OPTIMIZER, Recipe
from gpt2_jax.training.state import TrainState, check_trainable
from gpt2_jax.training.step import check_parts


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
    **options: Any,
) -> LanguageModel:
    """Trains a copy of `lm`, and returns it in float32.

    Args:
      texts: a document, many, or an array of ids such as a memory map.
      validation: the same, to validate on. By default that is the end of `texts`.
      optimizer: in place of AdamW with its schedule and clipping.
      out: a folder for the metrics, the checkpoints and, at the end, the model.
      resume: continue the run in `out` from its checkpoint, if it has one. Options left out stay as they were.
      overwrite: replace a run or a model that is in `out`.
      mesh: share each batch among these devices. Every process that has some of them makes the same call.
      on_metrics: is called with each line of metrics.jsonl, as a dictionary.
      progress: show the run on standard error.
      options: `steps`, `batch_size`, `sequence_length`, `learning_rate` and the rest in docs/fine-tuning.md.
    """
    if out is None and (resume or overwrite):
        raise ValueError("resume and overwrite are for a run's folder: pass out= too")
    folder = None if out is None else RunFolder(out, resume=resume, overwrite=overwrite)
    recipe = plan(lm, folder, mesh, options)
    if optimizer is not None and (unused := [name for name in OF_THE_DEFAULT_OPTIMIZER if name in options]):
        raise ValueError(f"{unused[0]} is an option of the default optimizer: set it in yours, or drop optimizer=")
    tokens = corpus.as_tokens(lm, texts)
    digest, held_out = corpus.checked_digest(lm.config, tokens), None
    if validation is not None:
        digest += "+" + corpus.checked_digest(lm.config, held_out := corpus.as_tokens(lm, validation))
    data = Data(recipe, lm.config.eos_token_id, tokens, held_out)
    optimizer = optimizer or recipe.optimizer()

    with contextlib.ExitStack() as stack:
        stack.enter_context(memory.explaining_exhaustion())
        state, save = _first_state(lm.model, recipe, optimizer, mesh), None
        listeners = [on_metrics] if on_metrics else []
        if folder:
            from gpt2_jax.training.checkpoints import Checkpoints  # Orbax takes seconds to import.

            folder.begin(recipe, {"model": _digest(lm.model), "corpus": digest})
            checkpoints = stack.enter_context(contextlib.closing(Checkpoints(folder.checkpoints)))
            state, save = checkpoints.restore(state), checkpoints.save if recipe.checkpoint_every else None
            folder.rewind_metrics(int(state.step))
            listeners.insert(0, folder.append_metrics)
        if progress and jax.process_index() == 0:
            batch_tokens = recipe.batch_size * recipe.sequence_length
            listeners.append(stack.enter_context(showing_progress(int(state.step), recipe.steps, batch_tokens)))

        def report(record: Record) -> None:
            for listener in listeners:
                listener(record)

        state = Loop(recipe, data, mesh, report, save).run(state, optimizer)

    tuned = LanguageModel(jax.tree.map(lambda array: array.addressable_data(0), state.model), lm.tokenizer)
    if folder:
        if jax.process_index() == 0:
            tuned.save(folder.path, overwrite=True)
        devices.wait_for_every_process("saved the model")
    return tuned


def plan(lm: LanguageModel, folder: RunFolder | None, mesh: Mesh | None, options: dict[str, Any]) -> Recipe:
    """Every check that needs no corpus, since reading one can take long."""
    if not isinstance(lm, LanguageModel):
        raise ValueError(f"finetune takes a LanguageModel, as gpt2_jax.load gives, got {type(lm).__name__}")
    check_trainable(lm.model)
    recipe = Recipe.parse(lm.config, (folder.earlier_options if folder else {}) | options)
    check_parts(recipe.batch_size, recipe.accumulate, mesh)
    if folder and len({device.process_index for device in devices.of(mesh)}) != jax.process_count():
        raise ValueError(f"all {jax.process_count()} processes write a checkpoint: pass a mesh with devices of each")
    return recipe


def _first_state(model: GPT2, recipe: Recipe, optimizer: optax.GradientTransformation, mesh: Mesh | None) -> TrainState:
    dtype = recipe.dtype or model.dtype
    if recipe.from_scratch:
        rngs = nnx.Rngs(recipe.seed)
        model = GPT2(model.config, rngs=rngs, dtype="float32", backend=model.backend, window=model.window)
    return TrainState.create(model, optimizer, dtype=dtype, seed=recipe.seed, mesh=mesh)


def _digest(model: GPT2) -> dict[str, Any]:
    """The biases and norms tell one checkpoint from another. They are small, and float32 in a model of any dtype."""
    vectors = [np.asarray(array) for _, array in sorted(parameters(model).items()) if array.ndim == 1]
    sizes = {name: getattr(model.config, name) for name in ("vocab_size", "n_positions", "n_head", "n_inner")}
    return sizes | {"window": model.window, "vectors": hashlib.sha256(np.concatenate(vectors).data).hexdigest()}
