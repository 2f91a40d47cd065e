"""Fine-tunes in float32 beside transformers or PEFT with torch's AdamW, and opens the result there. Needs `peers`.

usage: python -m scripts.compare_training TEXT_FILE [--model NAME] [--lora-rank RANK]
"""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import peft
import torch
import transformers
import typer

import gpt2_jax
from gpt2_jax import training
from gpt2_jax.models import add_lora, has_adapter
from gpt2_jax.training.batches import Batches
from gpt2_jax.training.config import TrainingConfig


def main(
    text_file: Path,
    model: str = "openai-community/gpt2",
    batch_size: int = 2,
    sequence_length: int = 64,
    lora_rank: int | None = None,
) -> None:
    lm = gpt2_jax.load(model, dtype="float32")
    if lora_rank:
        lm.model = add_lora(lm.model, rank=lora_rank, alpha=2 * lora_rank)
    tokens = training.tokenize(lm, text_file.read_text(encoding="utf-8"))
    options: dict[str, Any] = {"batch_size": batch_size, "sequence_length": sequence_length, "validation_fraction": 0}
    options |= {"steps": 10, "warmup_steps": 2, "learning_rate": 1e-3 if lora_rank else 1e-4, "weight_decay": 0.1}
    config = TrainingConfig(**options)
    batches = list(map(Batches(config, None, tokens, None).batch, range(config.steps)))

    theirs = _torch_losses(_in_torch(lm, model), config, batches)
    records: list[dict[str, Any]] = []
    lm = gpt2_jax.finetune(lm, tokens, **options, on_metrics=records.append, progress=False)
    ours = np.array([record["loss"] for record in records])
    print("ours:        ", ours.round(5), "\ntransformers:", theirs.round(5))
    print(f"largest difference in {config.steps} losses: {np.abs(ours - theirs).max():.2e}")
    print(f"largest difference in the saved folder's logits: {_logit_difference(lm, model, batches[0].tokens):.2e}")
    del lm
    for dtype in ("float16", "bfloat16"):
        print(f"first loss in {dtype}, less float32's: {_first_loss(model, dtype, batches[0]) - ours[0]:+.2e}")


def _in_torch(lm: gpt2_jax.LanguageModel, name: str) -> torch.nn.Module:
    """The published model with our adapter, if there is one. It has no dropout."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if has_adapter(lm.model):
        with tempfile.TemporaryDirectory() as folder:
            lm.save_adapter(folder)
            model = peft.PeftModel.from_pretrained(model, folder, is_trainable=True)
    return model.eval()


def _torch_losses(model: torch.nn.Module, config: TrainingConfig, batches: list[training.Batch]) -> np.ndarray:
    trained = [array for array in model.parameters() if array.requires_grad]
    matrices, vectors = ([array for array in trained if array.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": config.weight_decay}, {"params": vectors, "weight_decay": 0}]
    optimizer, losses = torch.optim.AdamW(groups), []
    for step, batch in enumerate(batches):
        ids = torch.tensor(batch.tokens, dtype=torch.long)
        live = torch.arange(1, ids.shape[1]) < torch.tensor(batch.lengths)[:, None]
        loss = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits[live], ids[:, 1:][live])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, config.max_grad_norm)
        for group in optimizer.param_groups:
            group["lr"] = float(config.schedule()(step))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return np.array(losses)


def _logit_difference(lm: gpt2_jax.LanguageModel, name: str, tokens: np.ndarray | jax.Array) -> float:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        if not has_adapter(lm.model):
            lm.save(name := folder)
        theirs = _in_torch(lm, name)(torch.tensor(tokens[:, :-1]).long()).logits
    return np.abs(jax.jit(type(lm.model).__call__)(lm.model, tokens[:, :-1]) - theirs.numpy()).max()


def _first_loss(name: str, dtype: str, batch: training.Batch) -> float:
    model = gpt2_jax.load(name, dtype=dtype).model
    return float(jax.jit(training.step.summed_loss)(model, batch) / batch.predicted().sum())


if __name__ == "__main__":
    typer.run(main)
