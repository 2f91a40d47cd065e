"""config.json as a `GPT2Config`."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gpt2_jax.checkpoint.files import read_json, reading
from gpt2_jax.checkpoint.tensors import Tensor
from gpt2_jax.checkpoint.vocabulary import END_OF_TEXT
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
        if saved.get("quantization_config"):
            raise ValueError("quantization_config is not supported: load the weights that it was made from")
        saved |= {name: saved[alias] for alias, name in _ALIASES.items() if alias in saved}
        names = [field.name for field in dataclasses.fields(GPT2Config)]
        return GPT2Config(**{name: _checked(name, saved[name]) for name in names if name in saved})


def _checked(name: str, value: Any) -> Any:
    """Checks the fields that `GPT2Config` takes on trust."""
    default = getattr(GPT2Config, name)
    if name in _TOKEN_IDS:
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if value is not None and type(value) is not int:
            raise ValueError(f"{name} must be one id or null, got {value!r}")
    elif type(default) is bool and type(value) is not bool:
        raise ValueError(f"{name} must be true or false, got {value!r}")
    elif type(default) is float and not (type(value) in (int, float) and 0 <= value < math.inf):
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
