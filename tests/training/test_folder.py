"""What a run does to its folder. Most of these tests start from one that the first release wrote."""

import gc
import json
import resource
import shutil
import signal
import time
from threading import main_thread

import numpy as np
import pytest

import gpt2_jax
from gpt2_jax.training.folder import RunFolder
from tests.checkpoints import update_json
from tests.conftest import GOLDEN

# `gpt2-jax finetune --model base --data data.jsonl --out run --steps 2`, with the options in its run.json.
STORED = GOLDEN / "runs" / "version-1"
TEXTS = [json.loads(line)["text"] for line in (STORED / "data.jsonl").read_text().splitlines()]
SHAPE = dict(steps=2, batch_size=2, sequence_length=8)


@pytest.fixture(scope="module")
def base():
    return gpt2_jax.load(STORED / "base", dtype="float32")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run", copy_function=shutil.copyfile)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def add(folder, name, text="mine"):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_a_stored_run_goes_on_as_it_would_have_and_only_its_own_files_go(base, run):
    names = "training/checkpoints/best/a", "training/data-0-raw.txt", f"training/data-0-{'0' * 16}.bin"
    users = [add(run, name) for name in (*names, "metrics.partial", "training/discarded/a", "pytorch_model.bin.bak")]
    gpt2_jax.finetune(base, TEXTS, out=run, resume=True, steps=5)
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    losses = [record["loss"] for record in records if "loss" in record]
    np.testing.assert_allclose(losses, [5.770779, 5.591623, 5.511041, 5.650842, 5.231711], atol=1e-3)
    assert [path.read_text() for path in users] == ["mine"] * 6
    assert list(run.glob("training/*.bin")) == [users[2]]
    assert {path.name for path in run.glob("training/checkpoints/*")} == {"5", "best"}

    # With no checkpoint, the model is all that is left of a finished run.
    gpt2_jax.finetune(base, TEXTS, out=run, overwrite=True, checkpoint_every=0, **SHAPE)
    assert [path.read_text() for path in users] == ["mine"] * 6
    assert {path.name for path in run.glob("training/checkpoints/*")} == {"best"}
    before = contents(run)
    for texts, options, message in [
        (TEXTS[1:], {}, "another corpus"),
        (TEXTS, dict(learning_rate=1), "would replace that model"),
        (TEXTS, dict(steps=1), "would replace that model"),
    ]:
        with pytest.raises(ValueError, match=message):
            gpt2_jax.finetune(base, texts, out=run, resume=True, **options)
    assert contents(run) == before
    base.save(run, overwrite=True)
    with pytest.raises(FileExistsError, match="not one that its run saved"):
        gpt2_jax.finetune(base, TEXTS, out=run, resume=True)


def test_a_stored_run_knows_its_activation_and_keeps_ids_that_it_is_given(base, run, tmp_path):
    other = shutil.copytree(STORED / "base", tmp_path / "other", copy_function=shutil.copyfile)
    update_json(other / "config.json", activation_function="relu")
    with pytest.raises(ValueError, match="another model"):
        gpt2_jax.finetune(gpt2_jax.load(other, dtype="float32"), TEXTS, out=run, resume=True)
    (ids,) = run.glob("training/*.bin")
    gpt2_jax.finetune(base, np.memmap(ids, "<u2", "r"), out=run, resume=True)
    assert ids.exists()
    assert [path.read_text() for path in run.rglob("commit_success.txt")] == ["", ""]


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"overwrite": True}], ids=str)
@pytest.mark.parametrize(
    ("is_a_run", "name", "text"),
    [
        (False, "training", "mine"),
        (False, "training/run.json", '{"recipe": "soup"}'),
        (False, "training/checkpoints/100/default/a", "mine"),
        (False, "metrics.jsonl", '{"step": 1, "loss": 2.0}\n'),
        (False, "config.json", '{"mine": 1}'),
        (True, "training/checkpoints/7/model.pt", "mine"),
        (True, "training/checkpoints/2/notes.txt", "mine"),
        (True, "metrics.jsonl", "mine\n"),
    ],
)
def test_a_users_file_that_is_in_the_way_is_refused_and_nothing_changes(base, run, is_a_run, name, text, options):
    out = run if is_a_run else run / "other"
    add(out, name, text)
    before = contents(out)
    with pytest.raises(FileExistsError, match="is in the way"):
        gpt2_jax.finetune(base, TEXTS, out=out, **SHAPE, **options)
    assert contents(out) == before


def test_a_saved_model_is_not_trained_over(base, tmp_path):
    base.save(tmp_path)
    for resume in (False, True):
        with pytest.raises(FileExistsError, match="--overwrite"):
            gpt2_jax.finetune(base, TEXTS, out=tmp_path, resume=resume)


def test_a_name_that_cannot_work_is_refused_before_training(base, tmp_path):
    for out in (tmp_path / ("a" * 300), add(tmp_path, "file") / "run"):
        with pytest.raises(OSError):
            gpt2_jax.finetune(base, TEXTS, out=out, **SHAPE, on_metrics=pytest.fail)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_a_write_that_fails_or_is_interrupted_says_little_and_loses_nothing(base, run, monkeypatch, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(record):
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))

    try:
        with pytest.raises(OSError, match=r"^cannot write the checkpoint of step 3 .*\(File too large\).*--resume\)$"):
            gpt2_jax.finetune(base, TEXTS, out=run, resume=True, steps=3, on_metrics=fill_the_disk, progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (run / "training/checkpoints/2").exists()

    def keep_checkpoint(self, step, keep=RunFolder.keep_checkpoint):
        for _ in range(2 * (step == 3)):
            signal.pthread_kill(main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
        keep(self, step)

    monkeypatch.setattr(RunFolder, "keep_checkpoint", keep_checkpoint)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores Ctrl-C
    with pytest.raises(KeyboardInterrupt):
        gpt2_jax.finetune(base, TEXTS, out=run, resume=True)
    signal.signal(signal.SIGINT, inherited)
    assert [path.name for path in run.glob("training/checkpoints/*")] == ["3"]
    gc.collect()
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
