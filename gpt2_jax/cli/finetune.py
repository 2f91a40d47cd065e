"""gpt2-jax finetune"""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpt2_jax.cli import terminal
from gpt2_jax.cli.options import LOADING, Flag, Options, with_flags
from gpt2_jax.data.text import STDIN

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from gpt2_jax.language_model import LanguageModel
    from gpt2_jax.training import Batch

_SAMPLE_TOKENS = 64


def _targets(values: list[str]) -> list[str]:
    """Commas part plain names. In a regular expression they stay."""
    return [name for value in values for name in (value.split(",") if re.fullmatch(r"[\w.,]+", value) else [value])]


TRAINING = {
    "steps": Flag(int, "Batches to train on. By default 200, or 20 epochs of examples if that is fewer.", "Training"),
    "epochs": Flag(float, "Passes over the data, in place of --steps.", "Training"),
    "batch_size": Flag(int, "Rows in a step, over all devices. By default 8.", "Training"),
    "sequence_length": Flag(int, "Tokens in a row. By default 256, or what the longest example needs.", "Training"),
    "learning_rate": Flag(float, "At its peak. By default 3e-5, or 5e-4 for an adapter.", "Training"),
    "warmup_steps": Flag(int, "Steps up to the peak. By default a twentieth of them.", "Training"),
    "weight_decay": Flag(float, "Of the matrices. By default 0.01.", "Training"),
    "max_grad_norm": Flag(float, "Clip gradients to this norm. By default 1; 0 is off.", "Training"),
    "dropout": Flag(float, "On the embeddings and the residuals. By default 0.", "Training"),
    "from_scratch": Flag(bool, "Start from random weights, with --model's sizes and tokenizer.", "Training"),
    "separate_documents": Flag(bool, "No attention from one document to another.", "Training"),
    "seed": Flag(int, "For the rows' order, dropout and random weights. By default 0.", "Training"),
    "lora_rank": Flag(int, "Train an adapter of this rank, such as 8, and leave the weights as they are.", "LoRA"),
    "lora_alpha": Flag(float, "An update is scaled by alpha / rank. By default the rank.", "LoRA"),
    "lora_targets": Flag(
        list[str], "The matrices to adapt. Repeatable. By default all of the blocks'.", "LoRA", "NAME,NAME", _targets
    ),
    "accumulate": Flag(int, "Run each batch in this many parts, in less memory.", "Memory"),
    "remat": Flag(bool, "Compute activations again instead of keeping them.", "Memory", spelling="--remat/--no-remat"),
    "validation_fraction": Flag(float, "Hold out this much of --data, at its end. By default 0.05.", "Validation"),
    "validation_batches": Flag(int, "Validate on at most this many batches. By default 20.", "Validation"),
    "validate_every": Flag(int, "Steps between validations. By default 100.", "Validation"),
    "keep": Flag(str, "Save the last step, by default, or the one that validated best.", "Validation", "last|best"),
    "checkpoint_every": Flag(int, "Steps between checkpoints. By default 100; 0 is none.", "Options"),
}
DEVICES = {
    "all_devices": Flag(bool, "Share each batch among all the devices, not just the first.", "Devices"),
    "coordinator": Flag(str, "To train on several hosts: where process 0 listens.", "Devices", "HOST:PORT"),
    "num_processes": Flag(int, "With --coordinator: one for each host.", "Devices"),
    "process_id": Flag(int, "With --coordinator: this one's number, from 0.", "Devices"),
}


@with_flags(loading=LOADING, options=TRAINING, cluster=DEVICES)
def finetune(
    *,
    data: Annotated[
        list[Path], typer.Option(help="Text, CSV, TSV, JSON, JSON Lines, token ids, or a folder of them. Repeatable.")
    ],
    out: Annotated[Path, typer.Option(help="A folder for the model or adapter, the metrics and the checkpoints.")],
    field: Annotated[str | None, typer.Option(help="The column with the documents or the chats.")] = None,
    prompt_field: Annotated[str | None, typer.Option(help="The column with the prompts, if not 'prompt'.")] = None,
    completion_field: Annotated[
        str | None, typer.Option(help="The column with their completions, if not 'completion'.")
    ] = None,
    validation: Annotated[
        list[Path] | None, typer.Option(help="Validate on this file. Repeatable.", rich_help_panel="Validation")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out from its checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a run or a model in --out.")] = False,
    sample: Annotated[bool, typer.Option(help="Print a sample of the model's text at the end.")] = True,
    loading: Options,
    options: Options,
    cluster: Options,
) -> None:
    """Train a model on your own documents, examples or chats, and save it."""
    paths = [*data, *(validation or ())]
    for path in paths:
        if path.is_dir() and out.expanduser().resolve().is_relative_to(path.resolve()):
            raise ValueError(f"--out {out} is inside {path}, so its files would be read as data: choose another")
        if path != STDIN and not path.exists():
            raise FileNotFoundError(f"there is no file {path}: check its name")
    if paths.count(STDIN) > 1:
        raise ValueError("standard input can be read only once: pass the other text as a file")
    if field is not None and (prompt_field, completion_field) != (None, None):
        raise ValueError("--field names one column, and --prompt-field and --completion-field two: pass one kind")
    mesh = connect(cluster)

    import jax

    from gpt2_jax.cli import models
    from gpt2_jax.models import dtypes, has_adapter
    from gpt2_jax.training import LeftOutWarning
    from gpt2_jax.training.corpus import Fields, tokenize_files
    from gpt2_jax.training.folder import open_run
    from gpt2_jax.training.run import Run

    with open_run(out, resume=resume, overwrite=overwrite) as folder:
        if any(path.resolve().is_relative_to(folder.scratch) for path in paths):
            raise ValueError(f"{folder.scratch} is emptied when the run ends: move your data out of it")
        chosen, fields = folder.earlier_options | options | loading, Fields(field, prompt_field, completion_field)
        dtype = dtypes.matmul_dtype(chosen.get("dtype"), loading.get("backend", "auto"))
        # Master weights start from the checkpoint's own, whatever the steps multiply in. Frozen ones have none.
        lm = models.load(loading | {"dtype": dtype if chosen.get("lora_rank") else "float32"})
        run, process = Run(lm, folder, mesh, options | {"dtype": dtype}), jax.process_index()
        tokens = tokenize_files(lm, data, fields, folder.scratch / f"data-{process}")
        held_out = (
            tokenize_files(lm, validation, fields, folder.scratch / f"held-out-{process}") if validation else None
        )
        with warnings.catch_warnings(record=True, action="always", category=LeftOutWarning) as caught:
            batches = run.prepare(tokens, held_out, "line")
        for warning in caught:
            terminal.note(f"warning: {warning.message}")
        try:
            tuned = run.train(batches)
        except KeyboardInterrupt:
            terminal.note("interrupted: the same command with --resume continues from the last checkpoint")
            raise
    if process == 0:
        terminal.note(f"saved the {'adapter' if has_adapter(tuned.model) else 'model'} in {out}")
        if sample:
            _print_sample(tuned.astype(dtype), next(batches.validation_batches(), batches.batch(0)))


def connect(cluster: Options) -> "Mesh | None":
    """Hosts must find one another before JAX first looks for its devices."""
    import jax

    address, count, index = settings = [cluster.get(name) for name in ("coordinator", "num_processes", "process_id")]
    if settings != [None] * 3:
        if address is None or count is None or index is None:
            raise ValueError("several hosts need --coordinator, --num-processes and --process-id: pass all three")
        if not 0 <= index < count:
            raise ValueError(f"--process-id must be at least 0 and below --num-processes, {count}, got {index}")
        if not address.rpartition(":")[2].isdigit() or ":" not in address:
            raise ValueError(f"--coordinator must be a host and a port, such as node0:1234, got {address!r}")
        jax.distributed.initialize(address, count, index, cluster_detection_method="deactivate")
    return jax.sharding.Mesh(jax.devices(), ("data",)) if cluster else None


def _print_sample(lm: "LanguageModel", batch: "Batch") -> None:
    """From the prompt of the batch's first example. For documents, from BOS, or with none from its first token."""
    ids, context = batch.tokens[0].tolist(), lm.config.max_position_embeddings
    prompt, ends = ids[: 1 if lm.config.bos_token_id is None else 0], None
    if batch.loss_mask is not None:
        counts = [*batch.loss_mask[0].tolist(), False]
        start = counts.index(True)
        prompt, ends = ids[:start], [ids[counts.index(False, start) - 1]]
    text = lm.tokenizer.decode(prompt)
    if (room := min(_SAMPLE_TOKENS, context - 1 - len(lm.tokenizer.encode_prompt(text)))) > 0:
        lm.generation_defaults = {}  # The checkpoint's own may ask for beams, or for more tokens than these.
        completion = lm.generate(text, max_new_tokens=room, min_new_tokens=1, eos_token_id=ends, top_p=0.9, seed=0)
        terminal.write(text + completion.text + "\n")
