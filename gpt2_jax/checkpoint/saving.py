"""Writes a model, or its adapter, as a folder that `load` opens, with a model card if it was trained here."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike

from gpt2_jax.checkpoint import generation
from gpt2_jax.checkpoint.adapters import write_adapter
from gpt2_jax.checkpoint.config import write_config, write_settings
from gpt2_jax.checkpoint.folder import ADAPTER, CARD, CONFIG, GENERATION_CONFIG, MODEL, Kind, replacing_model, signed
from gpt2_jax.checkpoint.loading import BASE, Checkpoint
from gpt2_jax.checkpoint.sources import shareable_name
from gpt2_jax.checkpoint.weights import to_tensors
from gpt2_jax.models import Model, differences, has_adapter, merged
from gpt2_jax.models.dtypes import check_dtype
from gpt2_jax.models.lora import without_updates
from gpt2_jax.quantize import QuantizationConfig
from gpt2_jax.tokenization import files_to_save

_TRAINING = "training"  # in the metadata, the options that the model was trained with here
_NOT_PORTABLE = re.compile(r"_.*|.*name_or_path|auto_map|custom_pipelines|transformers_version")
_PATH = re.compile(r"(~?/|\.\.?/|[A-Z]:\\)[^/\s].*")


def derived(
    metadata: Mapping[str, Any], *, training: Mapping[str, Any] | None = None, same_base: bool = False
) -> dict[str, Any]:
    """A checkpoint's metadata once its weights have changed.

    Args:
      training: the options that it was trained with, for the model card.
      same_base: only an adapter has changed, so the source that was loaded is still its base.
    """
    result = {name: value for name, value in metadata.items() if name != CARD}
    if BASE in result and not same_base:
        result[BASE] = result[BASE]._replace(is_current=False)
    return result if training is None else result | {_TRAINING: dict(training)}


def save_checkpoint(
    checkpoint: Checkpoint, folder: str | os.PathLike[str], *, overwrite: bool = False, dtype: DTypeLike | None = None
) -> None:
    """Writes a folder from which `load_checkpoint` gives the same again. An adapter is merged into the weights.

    Args:
      dtype: of every tensor. None keeps each as the model has it.

    Raises:
      WouldOverwriteError: the folder has a model or other files in the way, or another writer is at work there.
      ValueError: the model has hooks, replaced modules or changed settings, which no folder holds.
      FloatingPointError: a weight is NaN or infinite, or too large for `dtype`.
    """
    model, tokenizer, options, metadata = checkpoint
    _check_reproducible(model := merged(model))
    fields = write_config(model, generation.without_options(_portable(metadata.get(CONFIG, {}))))
    if dtype is not None:
        if QuantizationConfig.of(model):
            raise ValueError("a quantised model is saved as it is: leave out dtype")
        fields["dtype"] = (dtype := check_dtype(dtype)).name
    ids = {name: fields[name] for name in ("bos_token_id", "eos_token_id")}
    carried = _portable(metadata.get(GENERATION_CONFIG, {})) | ids
    defaults = generation.write_options(options, carried, model.config.max_position_embeddings)
    texts = {CONFIG: _json(fields), GENERATION_CONFIG: _json(defaults)} | files_to_save(tokenizer)
    if card := _card(metadata, MODEL) if _TRAINING in metadata else metadata.get(CARD):
        texts[CARD] = card
    with replacing_model(folder, MODEL, overwrite=overwrite) as new:
        _write(new, MODEL, texts, to_tensors(model, dtype=dtype))


def save_adapter(checkpoint: Checkpoint, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Writes the model's adapter in PEFT's format, with the tokenizer. It raises as `save_checkpoint` does."""
    model, tokenizer, _, metadata = checkpoint
    if not has_adapter(model):
        raise ValueError("the model has no adapter: train one with finetune(..., lora_rank=8), or call save")
    _check_reproducible(without_updates(model))
    fields, tensors = write_adapter(model)
    name = revision = None
    if (base := metadata.get(BASE)) and base.is_current:
        name, revision = base.repository, base.revision
        if base.path:
            name = shareable_name(base.path, Path(folder).expanduser().resolve())
    fields |= {"base_model_name_or_path": name, "revision": revision} | write_settings(model)
    texts = {ADAPTER.config: _json(fields), CARD: _card(metadata, ADAPTER)} | files_to_save(tokenizer)
    with replacing_model(folder, ADAPTER, overwrite=overwrite) as new:
        _write(new, ADAPTER, texts, tensors)


def _check_reproducible(model: Model) -> None:
    if found := differences(model):
        others = f"; and {len(found) - 3} more" if len(found) > 3 else ""
        raise ValueError(
            f"cannot save the model, since its folder would load as another: {'; '.join(found[:3])}{others}. Merge such"
            " changes into the weights, or undo them"
        )


def _write(folder: Path, kind: Kind, texts: Mapping[str, str], tensors: dict[str, np.ndarray]) -> None:
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8", newline="")
    try:
        safetensors.numpy.save_file(tensors, path := folder / kind.weights[0], metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write the weights: {error}") from None
    path.chmod((folder / kind.config).stat().st_mode)  # The library lets only the owner read them.


def _card(metadata: Mapping[str, Any], kind: Kind) -> str:
    """A README.md for the hub. It names a base only if that is on the hub, since a path is private."""
    base = metadata[BASE].repository if BASE in metadata else None
    header = {"pipeline_tag": "text-generation", "base_model": base, "library_name": "peft" * (kind is ADAPTER)}
    lines = ["---", *(f"{name}: {json.dumps(value)}" for name, value in header.items() if value), "---", ""]
    title = "A LoRA adapter" if kind is ADAPTER else "A trained language model"
    lines += [f"# {title}", "", f"Made with gpt2-jax{f' from `{base}`' if base else ''}."]
    if options := _portable(metadata.get(_TRAINING, {})):
        lines += ["", "It was trained with these options:", ""]
        lines += [f"- {name}: `{value}`" for name, value in options.items() if value is not None]
    return signed("\n".join(lines) + "\n\n")


def _json(fields: Mapping[str, Any]) -> str:
    return json.dumps(fields, indent=2) + "\n"


def _portable(value: Any) -> Any:
    """JSON without what describes the machine, the program or the code that it came with, such as local paths."""
    if isinstance(value, list):
        return [_portable(item) for item in value if not _is_path(item)]
    if isinstance(value, dict):
        return {
            name: _portable(item)
            for name, item in value.items()
            if not (_NOT_PORTABLE.fullmatch(name) or _is_path(item))
        }
    return value


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(_PATH.fullmatch(value))
