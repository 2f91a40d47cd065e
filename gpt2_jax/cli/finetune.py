"""gpt2-jax finetune"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpt2_jax.cli import reading, terminal
from gpt2_jax.cli.options import LOADING, Flag, Options, with_flags

if TYPE_CHECKING:
    from jax.sharding import Mesh

_SAMPLE_TOKENS = 64

RECIPE = {
    "steps": Flag(int, "Batches to train on. By default 200.", "Training"),
    "batch_size": Flag(int, "Rows in a step, over all devices. By default 8.", "Training"),
    "sequence_length": Flag(int, "Tokens in a row. By default 256.", "Training"),
    "learning_rate": Flag(float, "At its peak. By default 3e-5.", "Training"),
    "warmup_steps": Flag(int, "Steps up to the peak. By default a twentieth of them.", "Training"),
    "weight_decay": Flag(float, "Of the matrices. By default 0.01.", "Training"),
    "max_grad_norm": Flag(float, "Clip gradients to this norm. By default 1; 0 is off.", "Training"),
    "dropout": Flag(float, "On the embeddings and the residuals. By default 0.", "Training"),
    "from_scratch": Flag(bool, "Start from random weights, with --model's sizes and tokenizer.", "Training"),
    "separate_documents": Flag(bool, "No attention from one document to another.", "Training"),
    "seed": Flag(int, "For the rows' order, dropout and random weights. By default 0.", "Training"),
    "accumulate": Flag(int, "Run each batch in this many parts, in less memory.", "Memory"),
    "remat": Flag(bool, "Compute activations again instead of keeping them.", "Memory"),
    "validation_fraction": Flag(float, "Hold out this much of --data, at its end. By default 0.05.", "Validation"),
    "validation_batches": Flag(int, "Validate on at most this many batches. By default 20.", "Validation"),
    "validate_every": Flag(int, "Steps between validations. By default 100.", "Validation"),
    "checkpoint_every": Flag(int, "Steps between checkpoints. By default 100; 0 is none.", "Options"),
}
DEVICES = {
    "all_devices": Flag(bool, "Share each batch among all the devices, not just the first.", "Devices"),
    "coordinator": Flag(str, "To train on several hosts: where process 0 listens.", "Devices", "HOST:PORT"),
    "num_processes": Flag(int, "With --coordinator: one for each host.", "Devices"),
    "process_id": Flag(int, "With --coordinator: this one's number, from 0.", "Devices"),
}


@with_flags(loading=LOADING, options=RECIPE, cluster=DEVICES)
def finetune(
    *,
    data: Annotated[list[Path], typer.Option(help="Text, JSON Lines (.jsonl) or token ids (.bin, .npy). Repeatable.")],
    out: Annotated[Path, typer.Option(help="A folder for the model, the metrics and the checkpoints.")],
    field: Annotated[
        str | None, typer.Option(help="Read the files as JSON Lines, with the text in this field, not 'text'.")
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
    """Train a model on your own text, and save it."""
    for path in (*data, *(validation or ())):
        if path.is_dir():
            raise ValueError(f"{path} is a folder: pass each file with a flag of its own, or use JSON Lines")
        if path != reading.STDIN and not path.exists():
            raise FileNotFoundError(f"there is no file {path}: check its name")
    mesh = connect(cluster)

    import jax

    from gpt2_jax import dtypes
    from gpt2_jax.cli import corpus, models
    from gpt2_jax.training import run
    from gpt2_jax.training.folder import RunFolder

    folder = RunFolder(out, resume=resume, overwrite=overwrite)
    # The master weights start from the checkpoint's own, whatever the steps multiply in.
    dtype = loading.get("dtype", folder.earlier_options.get("dtype"))
    options |= {"dtype": dtypes.matmul_dtype(dtype, loading.get("backend", "auto"))}
    lm = models.load(loading | {"dtype": "float32"})
    run.plan(lm, folder, mesh, options)
    tokens = corpus.read_tokens(lm, data, field, folder.work / "data")
    held_out = corpus.read_tokens(lm, validation, field, folder.work / "validation") if validation else None
    try:
        run.finetune(lm, tokens, validation=held_out, out=out, resume=resume, overwrite=overwrite, mesh=mesh, **options)
    except KeyboardInterrupt:
        terminal.note("interrupted: the same command with --resume continues from the last checkpoint")
        raise
    if jax.process_index() == 0:
        terminal.note(f"saved the model in {out}")
        if sample:
            _print_sample(loading | {"model": folder.path, "revision": None, "dtype": options["dtype"]})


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


def _print_sample(loading: Options) -> None:
    """From the saved folder, as `generate` would run it."""
    from gpt2_jax.cli import models

    lm = models.load(loading)
    prompt = "" if lm.config.bos_token_id is not None else "\n"
    length = min(_SAMPLE_TOKENS, lm.config.n_positions // 2)
    completion = lm.generate(prompt, max_new_tokens=length, min_new_tokens=1, top_p=0.9, seed=0)
    terminal.write(completion.text + "\n")
