"""Fine-tunes in float32 beside transformers and torch's AdamW, and opens the saved folder there. Needs `peers`.

usage: python -m scripts.compare_training TEXT_FILE [--model NAME]
"""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers
import typer

import gpt2_jax
from gpt2_jax import training
from gpt2_jax.training.data import Data
from gpt2_jax.training.recipe import Recipe


def main(text_file: Path, model: str = "openai-community/gpt2", batch_size: int = 2, sequence_length: int = 64) -> None:
    lm = gpt2_jax.load(model, dtype="float32")
    tokens = training.tokenize(lm, text_file.read_text(encoding="utf-8"))
    options: dict[str, Any] = {"batch_size": batch_size, "sequence_length": sequence_length, "validation_fraction": 0}
    options |= {"steps": 10, "warmup_steps": 2, "learning_rate": 1e-4, "weight_decay": 0.1}
    recipe = Recipe(**options)
    data = Data(recipe, lm.config.eos_token_id, tokens, None)
    batches = [data.batch(step) for step in range(recipe.steps)]

    theirs = _torch_losses(model, recipe, batches)
    records: list[dict[str, Any]] = []
    lm = gpt2_jax.finetune(lm, tokens, **options, on_metrics=records.append, progress=False)
    ours = np.array([record["loss"] for record in records])
    print("ours:        ", ours.round(5), "\ntransformers:", theirs.round(5))
    print(f"largest difference in {recipe.steps} losses: {np.abs(ours - theirs).max():.2e}")
    print(f"largest difference in the saved folder's logits: {_logit_difference(lm, batches[0].tokens):.2e}")
    del lm
    for dtype in ("float16", "bfloat16"):
        print(f"first loss in {dtype}, less float32's: {_first_loss(model, dtype, batches[0]) - ours[0]:+.2e}")


def _torch_losses(name: str, recipe: Recipe, batches: list[training.Batch]) -> np.ndarray:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()  # no dropout
    matrices, vectors = ([array for array in model.parameters() if array.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": recipe.weight_decay}, {"params": vectors, "weight_decay": 0}]
    optimizer, losses = torch.optim.AdamW(groups), []
    for step, batch in enumerate(batches):
        ids = torch.tensor(batch.tokens, dtype=torch.long)
        live = torch.arange(1, ids.shape[1]) < torch.tensor(batch.lengths)[:, None]
        loss = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits[live], ids[:, 1:][live])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.max_grad_norm)
        for group in optimizer.param_groups:
            group["lr"] = float(recipe.schedule()(step))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return np.array(losses)


def _logit_difference(lm: gpt2_jax.LanguageModel, tokens: np.ndarray) -> float:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        lm.save(folder)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(tokens[:, :-1]).long()).logits
    return np.abs(jax.jit(gpt2_jax.GPT2.__call__)(lm.model, tokens[:, :-1]) - theirs.numpy()).max()


def _first_loss(name: str, dtype: str, batch: training.Batch) -> float:
    model = gpt2_jax.load(name, dtype=dtype).model
    return float(jax.jit(training.step.summed_loss)(model, batch) / batch.predicted().sum())


if __name__ == "__main__":
    typer.run(main)
