"""Fine-tuning: a pure `train_step`, and `finetune`, which runs it over a corpus."""

from gpt2_jax.training.optimizer import adamw
from gpt2_jax.training.state import TrainState
from gpt2_jax.training.step import Batch, Metrics, compile_step, train_step

__all__ = ["Batch", "Metrics", "TrainState", "adamw", "compile_step", "train_step"]
