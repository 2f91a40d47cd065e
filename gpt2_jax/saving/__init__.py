"""Writes a model and its tokenizer as a folder that `load` and transformers both open."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import safetensors.numpy

from gpt2_jax.model import GPT2
from gpt2_jax.saving import vocabulary, weights
from gpt2_jax.tokenizer import Tokenizer

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
# Whatever we or transformers would read as part of a model. One left over from another model would be mixed with it.
_MODEL_FILES = (
    *(_CONFIG, "generation_config.json", _WEIGHTS, "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("flax_model*.msgpack*", "pytorch_model*.bin*", "tokenizer.json", "tokenizer_config.json", "vocab.json"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json"),
)


class WouldOverwriteError(FileExistsError, ValueError):
    """The folder already holds something that the call would replace."""


def save(model: GPT2, tokenizer: Tokenizer, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Everything is written aside and then renamed, so that no crash leaves half a model that opens."""
    folder = Path(folder).expanduser().resolve()
    check_free(folder, overwrite=overwrite)
    config = model.config
    eos = config.eos_token_ids if config.other_eos_token_ids else config.eos_token_id
    documents = {
        _CONFIG: weights.config_json(model),
        "generation_config.json": {"bos_token_id": config.bos_token_id, "eos_token_id": eos},
        "tokenizer.json": vocabulary.tokenizer_json(tokenizer),
        "tokenizer_config.json": vocabulary.tokenizer_config_json(tokenizer, config),
    }
    folder.parent.mkdir(parents=True, exist_ok=True)
    # A folder that exists may be a mount point, and a rename cannot cross file systems.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder if folder.exists() else folder.parent) as aside:
        written = Path(aside) / "model"
        _write(written, documents, weights.tensors(model))
        if folder.exists():
            _move_into(written, folder)
        else:
            written.rename(folder)


def check_free(folder: Path, *, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise WouldOverwriteError(f"{folder} is a file: give a folder to save in")
    if not overwrite and (found := _model_files(folder)):
        raise WouldOverwriteError(
            f"{folder} already has a model's {found[0].name}: choose another folder, or replace that model with"
            " overwrite=True (--overwrite)"
        )


def _model_files(folder: Path) -> list[Path]:
    return [path for pattern in _MODEL_FILES for path in folder.glob(pattern)]


def _write(folder: Path, documents: dict[str, Any], tensors: dict[str, Any]) -> None:
    folder.mkdir()
    for name, content in documents.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    try:
        safetensors.numpy.save_file(tensors, folder / _WEIGHTS, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write the weights: {error}") from None
    (folder / _WEIGHTS).chmod((folder / _CONFIG).stat().st_mode)  # The library lets only the owner read them.
    for path in folder.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _move_into(written: Path, folder: Path) -> None:
    """New weights for the same model take one rename. Otherwise config.json, which opening needs, is away meanwhile."""
    old, names = _model_files(folder), sorted(os.listdir(written), key=lambda name: name == _CONFIG)
    same_model = {path.name for path in old} == set(names) and all(
        (folder / name).read_bytes() == (written / name).read_bytes() for name in names if name != _WEIGHTS
    )
    if same_model:
        (written / _WEIGHTS).replace(folder / _WEIGHTS)
        return
    moves = [(path, written.parent / path.name) for path in old] + [(written / name, folder / name) for name in names]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
