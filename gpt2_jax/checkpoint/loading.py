"""From a folder, a file or a hub name to a model with its tokenizer and settings."""

import contextlib
import os
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from gpt2_jax.checkpoint import adapters, generation, sources
from gpt2_jax.checkpoint.config import Description, fit_token_ids, read_config, read_settings, token_ids
from gpt2_jax.checkpoint.folder import (
    ADAPTER,
    CARD,
    CONFIG,
    GENERATION_CONFIG,
    MODEL,
    own_card,
    read_one_model,
    weight_files,
)
from gpt2_jax.checkpoint.pickles import ZIP_MAGIC, read_pickle
from gpt2_jax.checkpoint.sources import Folder, locate
from gpt2_jax.checkpoint.tensors import LLMC_MAGIC, Tensor, Weights, read_llmc, read_msgpack, read_safetensors
from gpt2_jax.checkpoint.weights import fill_parameters, fit_to_tensors
from gpt2_jax.files import read_json, reading
from gpt2_jax.models import Config, GPT2Config, Model, abstract_model
from gpt2_jax.models.dtypes import matmul_dtype
from gpt2_jax.quantize import quantize
from gpt2_jax.tokenization import TOKENIZER_FILES, Tokenizer, has_tokenizer, read_tokenizer

_GPT2 = "openai-community/gpt2"
_GPT2_VOCAB_SIZES = (50257, *range(50264, 51200 + 1, 8))  # as it is, and padded to a multiple of 8 up to one of 1,024
# What nanoGPT and llm.c call their files, which hold the config too.
_WHOLE_MODELS = re.compile(r"ckpt\.pt|model_\d+\.bin|gpt2_(?!tokenizer|.*debug_state).*\.bin")
BASE = "base"  # in the metadata, the `Origin` of the weights


class Checkpoint(NamedTuple):
    """All that a model's folder holds."""

    model: Model
    tokenizer: Tokenizer
    generation_defaults: Mapping[str, Any]  # options of `lm.generate`
    metadata: Mapping[str, Any]  # what changes no output, for the next save: files as they came, by name, and `BASE`


def load_checkpoint(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    window: int | None = None,
    cache_dtype: DTypeLike | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    split_special_tokens: bool | None = None,
    generation_defaults: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Loads a folder, a file of weights, or a hub model, which is downloaded once. The options are `load`'s.

    Raises:
      FileNotFoundError: there is no such model, or it lacks a file.
      ConnectionError: the model is not cached and the hub cannot be reached.
      PermissionError: the model is gated, or the hub refuses the token.
      ValueError: a file is damaged, or asks for something that is not supported.
      FloatingPointError: a weight is NaN or infinite, or too large for `dtype`.
    """
    if not isinstance(generation_defaults, Mapping | None):
        raise ValueError(f"generation_defaults must be a dict of generate's options, got {generation_defaults!r}")
    dtype, given = matmul_dtype(dtype, backend), locate(source, revision, subfolder)
    adapter_folder = locate(adapter) if adapter is not None else given if given.find(ADAPTER.config) else None

    def read_vocabulary(config: Config) -> Tokenizer:
        if tokenizer is not None:
            path = _tokenizer_folder(locate(tokenizer))
        else:
            # An adapter may bring tokens of its own. A trainer's subfolders often leave the tokenizer to the one above.
            above = locate(source, revision) if subfolder and not _tokenizer_files(given) else given
            places = (place for place in (adapter_folder, above) if place and _tokenizer_files(place))
            path = _tokenizer_folder(next(places, folder), config)
        return read_tokenizer(path, split_special_tokens=split_special_tokens)

    with contextlib.ExitStack() as files:
        folder, lora = given, None
        if adapter_folder:
            lora = read_one_model(adapter_folder.path, lambda: _open_adapter(adapter_folder, files))
            if adapter is None and not _has_weights(given):
                folder = _base_of(given, lora.fields)
        opened = read_one_model(folder.path, lambda: _open(folder, files, read_vocabulary, generation_defaults))
        config, quantization, settings = opened.description
        with reading(folder.name):
            config, saved = fit_to_tensors(config, opened.tensors)
        name, metadata = folder.name, opened.metadata | {BASE: folder.origin}
        if adapter_folder and lora:
            with reading(adapter_folder.name):
                config, saved = adapters.replace_whole(lora, config, saved)
                settings |= read_settings(lora.fields)
            name += f" with the adapter {adapter_folder.name}"
        elif card := own_card(folder.path):
            metadata[CARD] = card
        chosen = {"window": window, "cache_dtype": cache_dtype}
        settings |= {key: value for key, value in chosen.items() if value is not None}
        shapes = abstract_model(config, dtype=dtype, backend=backend, **settings)
        if quantization:
            shapes = jax.eval_shape(lambda model: quantize(model, quantization), shapes)
        with reading(name):
            model = fill_parameters(shapes, saved)
            model = adapters.apply_adapter(lora, model) if lora else model
    return Checkpoint(model, opened.tokenizer, opened.options, metadata)


def _open_adapter(folder: Folder, files: contextlib.ExitStack) -> adapters.Adapter:
    with reading(path := _required(folder, ADAPTER.config)):
        adapters.check_fields(fields := read_json(path))
    return adapters.read_adapter(fields, _read_weights(folder, weight_files(folder, ADAPTER), files).tensors)


def _has_weights(folder: Folder) -> bool:
    """Whether a folder with an adapter has its base too."""
    if folder.file:
        return folder.file not in ADAPTER.weights
    return any(name in MODEL.weights or _WHOLE_MODELS.fullmatch(name) for name in folder.names())


def _base_of(adapter: Folder, fields: Mapping[str, Any]) -> Folder:
    remedy = "pass the base model as the source, and the adapter with adapter= (--adapter)"
    if not (name := fields.get("base_model_name_or_path")) or not isinstance(name, str):
        raise FileNotFoundError(f"{adapter.name} is an adapter that does not name its base model: {remedy}")
    try:
        for path in (adapter.path / name, sources.resolve_alias(name)):
            if os.path.exists(path):
                return locate(path)
        return locate(name, fields.get("revision"))
    except FileNotFoundError:
        raise FileNotFoundError(f"{adapter.name} is an adapter for {name!r}, which cannot be found: {remedy}") from None


class _Opened(NamedTuple):
    """A checkpoint that has been read, but for the values of its tensors."""

    description: Description
    tokenizer: Tokenizer
    options: dict[str, Any]
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def _open(
    folder: Folder,
    files: contextlib.ExitStack,
    read_vocabulary: Callable[[Config], Tokenizer],
    own_options: Mapping[str, Any] | None,
) -> _Opened:
    """The small files come first, so that what they ask for is refused before the weights are downloaded."""
    file = folder.file or _whole_model(folder)
    weights = _read_weights(folder, [file], files) if file else None
    if file and weights and weights.fields:
        path, fields, saved = folder.path / file, weights.fields, {}
        with reading(path):
            description = read_config(fields)
    else:
        with reading(path := _required(folder, CONFIG)):
            description = read_config(fields := read_json(path))
        with reading(path := folder.find(GENERATION_CONFIG) or path):
            saved = read_json(path) if path.name == GENERATION_CONFIG else generation.legacy_options(fields)
    with reading(path):
        stops, context = token_ids(saved, "eos_token_id"), description.config.max_position_embeddings
        if own_options is not None:
            saved = generation.without_options(saved)
        options = generation.read_options(saved, context)

    tokenizer = read_vocabulary(description.config)
    config, stops = fit_token_ids(description.config, tokenizer, stops)
    if set(stops) != set(config.eos_token_ids):
        options.setdefault("eos_token_id", stops)
    weights = weights or _read_weights(folder, weight_files(folder, MODEL), files)
    options = options if own_options is None else dict(own_options)
    metadata = {CONFIG: fields, GENERATION_CONFIG: saved}
    return _Opened(description._replace(config=config), tokenizer, options, metadata, weights.tensors)


def _whole_model(folder: Folder) -> str | None:
    """The file of nanoGPT's or llm.c's to load, if the folder has no weights of transformers'."""
    names = folder.names()
    found = [] if set(names) & set(MODEL.weights) else [name for name in names if _WHOLE_MODELS.fullmatch(name)]
    if len(found) > 1:
        raise ValueError(f"{folder.name} has {len(found)} models, from {found[0]} to {found[-1]}: pass one's file")
    return next(iter(found), None)


def _read_weights(folder: Folder, names: list[str], files: contextlib.ExitStack) -> Weights:
    """Lists the tensors of one file, or of the shards after an index. The files stay open until `files` closes."""
    found: dict[str, Tensor] = {}
    for name in names[1:] or names:
        with reading(path := _required(folder, name)):
            file = files.enter_context(path.open("rb"))
            if path.suffix in (".safetensors", ".msgpack"):
                read = read_msgpack if path.suffix == ".msgpack" else read_safetensors
            elif (magic := file.peek(4)[:4]) == LLMC_MAGIC:
                read = read_llmc
            elif magic == ZIP_MAGIC or magic.startswith(pickle.PROTO) or path.suffix in (".bin", ".pt"):
                read = read_pickle
            else:
                raise ValueError("it is not a file of weights: pass the model's folder")
            weights = read(file)
            found |= weights.tensors
    return weights._replace(tensors=found)


def _required(folder: Folder, name: str) -> Path:
    if path := folder.find(name):
        return path
    raise FileNotFoundError(
        f"{folder.name} has no {name}: save the whole model there with save_pretrained, or pass its subfolder or file"
    )


def _tokenizer_files(folder: Folder) -> list[str]:
    return [name for name in folder.names() if name in TOKENIZER_FILES or name.endswith(".model")]


def _tokenizer_folder(folder: Folder, config: Config | None = None) -> Path:
    """Downloads what is read. With `config`, a GPT-2 that came with no tokenizer gets GPT-2's, if that has its size."""
    unread = ("vocab.json", "merges.txt", "vocab.txt") if folder.find("tokenizer.json") else ()
    for name in TOKENIZER_FILES:
        if name not in unread:
            folder.find(name)
    if has_tokenizer(folder.path):
        return folder.path
    if isinstance(config, GPT2Config) and config.vocab_size in _GPT2_VOCAB_SIZES and not _tokenizer_files(folder):
        return _tokenizer_folder(sources.Repository(_GPT2, None, ""))
    raise FileNotFoundError(
        f"{folder.name} has no tokenizer.json, vocab.json with merges.txt, or vocab.txt: save the tokenizer there, or"
        f" name one with the tokenizer option, such as {_GPT2}"
    )
