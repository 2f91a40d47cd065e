"""Our side of the training workload."""

from typing import Any

import jax

from gpt2_jax import GPT2Config, training
from gpt2_jax.cli import models
from gpt2_jax.models import abstract_model, add_lora
from gpt2_jax.training.memory import peak_bytes
from scripts.benchmarks import arrays
from scripts.benchmarks.timing import Timed

_STEPS = 4


def step(rows: int, length: int, lora_rank: int | None = None, layers: int = 12, **options: Any) -> Timed:
    """The step that `finetune` runs. Its peak memory is the state and all of XLA's temporaries."""
    config, optimizer = GPT2Config(n_layer=layers), training.adamw(1e-4)
    model = models.with_random_weights(abstract_model(config)).model
    model = add_lora(model, rank=lora_rank) if lora_rank else model
    state, batch = training.TrainState.create(model, optimizer), training.Batch(arrays.ids((rows, length + 1)))
    program = training.compile_step(optimizer, **options).lower(state, batch).compile()

    def run() -> None:
        nonlocal state
        for _ in range(_STEPS):
            state, metrics = program(state, batch)
        if jax.block_until_ready(metrics).skipped:
            raise RuntimeError(f"a step was skipped: {metrics}")

    return Timed(run, _STEPS, facts={"GB at peak": peak_bytes(program) / 1e9})
