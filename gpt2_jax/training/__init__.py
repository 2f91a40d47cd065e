"""Fine-tuning: a pure `train_step`, and `finetune`, which runs it over a corpus.

On the device: `state`, `step` and `optimizer`. On the host: `recipe` checks the options, `corpus` and `data` make the
batches, `loop` runs them, `folder` and `checkpoints` keep the run on disk, and `run` puts those together.
"""

from gpt2_jax.training.corpus import tokenize
from gpt2_jax.training.loop import DivergenceError
from gpt2_jax.training.optimizer import adamw
from gpt2_jax.training.run import finetune
from gpt2_jax.training.state import TrainState
from gpt2_jax.training.step import Batch, Metrics, compile_step, evaluate, train_step

__all__ = [
    "Batch",
    "DivergenceError",
    "Metrics",
    "TrainState",
    "adamw",
    "compile_step",
    "evaluate",
    "finetune",
    "tokenize",
    "train_step",
]
