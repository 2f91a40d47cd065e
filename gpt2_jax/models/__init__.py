"""The models. Read gpt2.py first, and then llama.py, which changes four of its parts."""

from gpt2_jax.models.config import LLAMA_TYPES, SIZES, Config, GPT2Config, LlamaConfig
from gpt2_jax.models.gpt2 import GPT2, Block
from gpt2_jax.models.layers import Linear, stored
from gpt2_jax.models.llama import Llama
from gpt2_jax.models.lora import AdapterParam, adapter_parameters, add_lora, has_adapter, merged
from gpt2_jax.models.model import Model, not_finite
from gpt2_jax.models.rope import RopeConfig
from gpt2_jax.models.structure import (
    Parameters,
    abstract_model,
    astype,
    differences,
    family,
    parameters,
    with_hooks,
    with_parameters,
)
from gpt2_jax.models.tracing import Trace, trace

__all__ = [
    "GPT2",
    "LLAMA_TYPES",
    "SIZES",
    "AdapterParam",
    "Block",
    "Config",
    "GPT2Config",
    "Linear",
    "Llama",
    "LlamaConfig",
    "Model",
    "Parameters",
    "RopeConfig",
    "Trace",
    "abstract_model",
    "adapter_parameters",
    "add_lora",
    "astype",
    "differences",
    "family",
    "has_adapter",
    "merged",
    "not_finite",
    "parameters",
    "stored",
    "trace",
    "with_hooks",
    "with_parameters",
]
