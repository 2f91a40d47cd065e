"""Fine-tuning: a pure `train_step`, and `finetune`, which runs it over a corpus.

On the device: `state` and `step`. On the host: `config` checks the options, `corpus`, `examples` and `batches` prepare
the data, `loop` runs the steps, `folder`, `checkpoints` and `chart` keep the run on disk, and `run` joins those.
"""

from gpt2_jax.training.batches import LeftOutWarning
from gpt2_jax.training.config import TrainingOptions, adamw
from gpt2_jax.training.corpus import tokenize
from gpt2_jax.training.loop import DivergenceError
from gpt2_jax.training.run import finetune
from gpt2_jax.training.state import TrainState
from gpt2_jax.training.step import Batch, Metrics, compile_step, evaluate, train_step

__all__ = [
    "Batch",
    "DivergenceError",
    "LeftOutWarning",
    "Metrics",
    "TrainState",
    "TrainingOptions",
    "adamw",
    "compile_step",
    "evaluate",
    "finetune",
    "tokenize",
    "train_step",
]
