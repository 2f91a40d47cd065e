"""config.json, with the further EOS ids in generation_config.json, as a `GPT2Config`."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gpt2_jax.checkpoint.added_tokens import END_OF_TEXT
from gpt2_jax.checkpoint.files import read_json, read_optional_json, reading
from gpt2_jax.checkpoint.tensors import Tensor
from gpt2_jax.config import GPT2Config
from gpt2_jax.tokenizer import Tokenizer

# transformers takes these names too.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_TOKEN_IDS = ("bos_token_id", "eos_token_id")


def read_config(folder: Path) -> GPT2Config:
    """Fields that `GPT2Config` lacks, such as the dropout rates, do not change a language model's output."""
    path = folder / "config.json"
    with reading(path):
        saved = read_json(path)
        if (kind := saved.get("model_type", "gpt2")) != "gpt2":
            raise ValueError(f"its model_type is {kind!r}, and only 'gpt2' is supported")
        if saved.get("is_causal") is False:
            raise ValueError("is_causal is false, and only a model that reads from left to right is supported")
        saved |= {name: saved[alias] for alias, name in _ALIASES.items() if alias in saved}
        names = [field.name for field in dataclasses.fields(GPT2Config) if "_token_id" not in field.name]
        fields = {name: _checked(name, saved[name]) for name in names if name in saved}
        config = _with_token_ids(
            GPT2Config(**fields), {name: _ids(saved, name) for name in _TOKEN_IDS if name in saved}
        )
    # A model tuned to end its turns with a token of its own lists that here, beside its EOS. Where the two files
    # disagree instead, config.json is the one that describes the model.
    with reading(path := folder / "generation_config.json"):
        listed = [id for id in _ids(read_optional_json(path), "eos_token_id") if 0 <= id < config.vocab_size]
    if config.eos_token_id not in listed:
        return config
    return _with_token_ids(config, {"eos_token_id": list(dict.fromkeys([*config.eos_token_ids, *listed]))})


def _ids(saved: Mapping[str, Any], name: str) -> list[int]:
    value = saved.get(name)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(id) is not int for id in ids):
        raise ValueError(f"{name} must be an id, a list of ids or null, got {value!r}")
    return ids


def _with_token_ids(config: GPT2Config, ids: Mapping[str, list[int]]) -> GPT2Config:
    changes: dict[str, Any] = {name: next(iter(ids[name]), None) for name in ids}
    if "eos_token_id" in ids:
        changes["other_eos_token_ids"] = tuple(ids["eos_token_id"][1:])
    return dataclasses.replace(config, **changes)


def _checked(name: str, value: Any) -> Any:
    """Checks the fields that `GPT2Config` takes on trust."""
    default = getattr(GPT2Config, name)
    if type(default) is bool and type(value) is not bool:
        raise ValueError(f"{name} must be true or false, got {value!r}")
    if type(default) is float and not (type(value) in (int, float) and 0 <= value < math.inf):
        raise ValueError(f"{name} must be a number from 0 up, got {value!r}")
    return value


def fit_to_files(config: GPT2Config, tokenizer: Tokenizer, tensors: Mapping[str, Tensor]) -> GPT2Config:
    """Corrects the two defaults that people leave in config.json when their model has moved on from them."""
    changes: dict[str, Any] = {}
    # A smaller vocabulary, with GPT-2's 50256 still given as its BOS and EOS.
    end_of_text = tokenizer.added.get(END_OF_TEXT)
    for name in _TOKEN_IDS:
        if (id := getattr(config, name)) is not None and not 0 <= id < config.vocab_size:
            changes[name] = end_of_text.id if end_of_text and end_of_text.id < config.vocab_size else None
    # A head that was trained apart from the embedding.
    head, embedding = tensors.get("lm_head"), tensors.get("wte")
    if config.tie_word_embeddings and head and embedding and head is not embedding:
        changes["tie_word_embeddings"] = np.array_equal(head.read(), embedding.read())
    return dataclasses.replace(config, **changes)
