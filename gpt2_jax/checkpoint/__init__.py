"""Reads and writes a model with its tokenizer and settings. docs/loading.md and docs/adapters.md have the formats."""

from gpt2_jax.checkpoint.folder import WouldOverwriteError, check_free, writing_lock
from gpt2_jax.checkpoint.loading import Checkpoint, load_checkpoint
from gpt2_jax.checkpoint.saving import derived, save_adapter, save_checkpoint

__all__ = [
    "Checkpoint",
    "WouldOverwriteError",
    "check_free",
    "derived",
    "load_checkpoint",
    "save_adapter",
    "save_checkpoint",
    "writing_lock",
]
