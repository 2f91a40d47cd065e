"""A model as transformers stores it: config.json, and tensors under PyTorch's names and in its layout."""

import dataclasses
from typing import Any

import numpy as np

from gpt2_jax.blueprint import parameters
from gpt2_jax.checkpoint import quantized
from gpt2_jax.model import GPT2
from gpt2_jax.quantize import Scheme


def config_json(model: GPT2) -> dict[str, Any]:
    # Biases and norms are always float32, so that is the one dtype that holds every tensor exactly.
    kind = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "dtype": "float32"}
    fields = dataclasses.asdict(model.config)
    if fields.pop("other_eos_token_ids"):
        fields["eos_token_id"] = list(model.config.eos_token_ids)
    return kind | fields | (quantized.config_entry(scheme) if (scheme := Scheme.of(model)) else {})


def tensors(model: GPT2) -> dict[str, np.ndarray]:
    """Each in the dtype that the model has it in. The blocks' matrices become [in, out], and padding is dropped."""
    if Scheme.of(model):
        return quantized.tensors(model)
    saved = {}
    for name, array in parameters(model).items():
        if name in ("wte", "lm_head"):
            array = array[: model.config.vocab_size]
        elif name.startswith("h."):
            array = array.T
        prefix, suffix = "" if name == "lm_head" else "transformer.", "" if "." in name else ".weight"
        saved[prefix + name + suffix] = np.ascontiguousarray(array)
    return saved
