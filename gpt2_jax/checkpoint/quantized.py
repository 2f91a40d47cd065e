"""A quantised model's folder, both ways. docs/quantising.md defines the format, which every later release must open."""

import dataclasses
import functools
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from gpt2_jax.blueprint import parameters
from gpt2_jax.checkpoint.files import read_json, reading
from gpt2_jax.model import GPT2
from gpt2_jax.quantize import Scheme, quantize

METHOD, FORMAT_VERSION = "gpt2-jax", 1
_CHECKSUM = "crc32"
# Codes are saved as "weight". transformers then refuses their shape, where it would make up a weight that is missing.
_PARTS = {"codes": "weight", "pairs": "weight"}
_VOCABULARY_AXES = {"codes": 0, "scales": 0, "outliers": 1}
_TABLES = ("wte", "lm_head")


def config_entry(scheme: Scheme) -> dict[str, Any]:
    return {
        "quantization_config": {"quant_method": METHOD, "format_version": FORMAT_VERSION} | dataclasses.asdict(scheme)
    }


def tensors(model: GPT2) -> dict[str, np.ndarray]:
    saved = {}
    for name, array in parameters(model).items():
        real = tuple(map(slice, _saved_shape(name, array.shape, model.config.vocab_size)))
        saved[_saved_name(name)] = np.ascontiguousarray(np.asarray(array)[real])
    return saved | {_CHECKSUM: _checksum(saved)}


def read_scheme(folder: Path) -> Scheme | None:
    """None if the model is not quantised."""
    with reading(path := folder / "config.json"):
        if not (entry := read_json(path).get("quantization_config")):
            return None
        if not isinstance(entry, dict) or entry.get("quant_method") != METHOD:
            raise ValueError(
                "another library's quantization_config is not supported: load the weights that it was made from"
            )
        if type(version := entry["format_version"]) is not int or version < 1:
            raise ValueError(f"format_version must be an integer from 1 up, got {version!r}")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade gpt2-jax"
            )
        return Scheme.parse(f"int{entry['bits']}", entry["group_size"])


def read_quantized(shapes: GPT2, scheme: Scheme, folder: Path) -> GPT2:
    """Gives a model of float shapes the folder's packed matrices, and its other values."""
    packed = jax.eval_shape(functools.partial(quantize, scheme=scheme), shapes)
    with reading(path := folder / "model.safetensors"):
        saved = safetensors.numpy.load_file(path)
        if _CHECKSUM not in saved:
            raise ValueError("it is not quantised as config.json says: check that the two come from the same model")
        if not np.array_equal(saved.pop(_CHECKSUM), _checksum(saved)):
            raise ValueError("it is damaged, since its tensors do not match their checksum: copy or download it again")
        arrays = []
        for name, leaf in parameters(packed).items():
            array, shape = saved.pop(_saved_name(name)), _saved_shape(name, leaf.shape, shapes.config.vocab_size)
            if array.shape != shape or array.dtype.kind != leaf.dtype.kind:
                raise ValueError(
                    f"the tensor {_saved_name(name)} is {array.dtype}{list(array.shape)}, but config.json implies"
                    f" {leaf.dtype}{list(shape)}: check that the two come from the same model"
                )
            padding = [(0, padded - real) for padded, real in zip(leaf.shape, shape, strict=True)]
            arrays.append(jax.device_put(np.pad(array.astype(leaf.dtype, copy=False), padding)))
    return jax.tree.unflatten(jax.tree.structure(packed), arrays)


def _saved_name(name: str) -> str:
    """ "h.0.mlp.c_fc.weight.scales" -> "transformer.h.0.mlp.c_fc.scales"."""
    module, _, part = name.replace(".weight.", ".").rpartition(".") if "." in name else (name, "", "weight")
    return f"{'' if module == 'lm_head' else 'transformer.'}{module}.{_PARTS.get(part, part)}"


def _saved_shape(name: str, shape: tuple[int, ...], vocab_size: int) -> tuple[int, ...]:
    """The vocabulary is saved without its padding."""
    table, _, part = name.partition(".")
    padded = _VOCABULARY_AXES.get(part) if table in _TABLES else None
    return tuple(vocab_size if axis == padded else size for axis, size in enumerate(shape))


def _checksum(saved: Mapping[str, np.ndarray]) -> np.ndarray:
    """Any byte is a valid code, so nothing else would show that one had changed."""
    return np.array(
        [functools.reduce(lambda crc, name: zlib.crc32(saved[name].data, crc), sorted(saved), 0)], np.uint32
    )
