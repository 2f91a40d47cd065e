"""GPT-2 in Flax, with Pallas GPU kernels and a functional KV cache. Start with `load`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpt2_jax.cache import KVCache as KVCache
    from gpt2_jax.config import GPT2Config as GPT2Config
    from gpt2_jax.decoding.arrays import Generation as Generation
    from gpt2_jax.decoding.arrays import beam_search as beam_search
    from gpt2_jax.decoding.arrays import generate as generate
    from gpt2_jax.decoding.sampling import Sampling as Sampling
    from gpt2_jax.decoding.stops import FinishReason as FinishReason
    from gpt2_jax.decoding.text import Completion as Completion
    from gpt2_jax.language_model import LanguageModel as LanguageModel
    from gpt2_jax.language_model import load as load
    from gpt2_jax.model import GPT2 as GPT2
    from gpt2_jax.scoring import Score as Score
    from gpt2_jax.steps import decode_step as decode_step
    from gpt2_jax.steps import prefill as prefill
    from gpt2_jax.tokenizer import Tokenizer as Tokenizer
    from gpt2_jax.training import finetune as finetune

# Each name is imported on first use, so that `gpt2-jax --help` need not wait for JAX.
_MODULES = {
    "Completion": "decoding.text",
    "FinishReason": "decoding.stops",
    "GPT2": "model",
    "GPT2Config": "config",
    "Generation": "decoding.arrays",
    "KVCache": "cache",
    "LanguageModel": "language_model",
    "Sampling": "decoding.sampling",
    "Score": "scoring",
    "Tokenizer": "tokenizer",
    "beam_search": "decoding.arrays",
    "decode_step": "steps",
    "finetune": "training",
    "generate": "decoding.arrays",
    "load": "language_model",
    "prefill": "steps",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
