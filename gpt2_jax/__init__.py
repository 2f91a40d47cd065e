"""GPT-2 and the Llama family in Flax, with Pallas GPU kernels and a functional KV cache. Start with `load`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpt2_jax.cache import KVCache as KVCache
    from gpt2_jax.engine.request import Request as Request
    from gpt2_jax.engine.stream import Completion as Completion
    from gpt2_jax.engine.stream import Stream as Stream
    from gpt2_jax.generation.arrays import beam_search as beam_search
    from gpt2_jax.generation.arrays import generate as generate
    from gpt2_jax.generation.program import Generation as Generation
    from gpt2_jax.generation.sampling import Sampling as Sampling
    from gpt2_jax.generation.stops import FinishReason as FinishReason
    from gpt2_jax.language_model import LanguageModel as LanguageModel
    from gpt2_jax.language_model import load as load
    from gpt2_jax.models import GPT2 as GPT2
    from gpt2_jax.models import GPT2Config as GPT2Config
    from gpt2_jax.models import Llama as Llama
    from gpt2_jax.models import LlamaConfig as LlamaConfig
    from gpt2_jax.models import Model as Model
    from gpt2_jax.models import Trace as Trace
    from gpt2_jax.models import trace as trace
    from gpt2_jax.models import with_hooks as with_hooks
    from gpt2_jax.runner import decode_step as decode_step
    from gpt2_jax.runner import prefill as prefill
    from gpt2_jax.scoring import Score as Score
    from gpt2_jax.scoring import Word as Word
    from gpt2_jax.tokenization import Tokenizer as Tokenizer
    from gpt2_jax.training import finetune as finetune

# Each name is imported on first use, so that `gpt2-jax --help` need not wait for JAX.
_MODULES = {
    "Completion": "engine.stream",
    "FinishReason": "generation.stops",
    "GPT2": "models",
    "GPT2Config": "models",
    "Generation": "generation.program",
    "KVCache": "cache",
    "LanguageModel": "language_model",
    "Llama": "models",
    "LlamaConfig": "models",
    "Model": "models",
    "Request": "engine.request",
    "Sampling": "generation.sampling",
    "Score": "scoring",
    "Stream": "engine.stream",
    "Tokenizer": "tokenization",
    "Trace": "models",
    "Word": "scoring",
    "beam_search": "generation.arrays",
    "decode_step": "runner",
    "finetune": "training",
    "generate": "generation.arrays",
    "load": "language_model",
    "prefill": "runner",
    "trace": "models",
    "with_hooks": "models",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
