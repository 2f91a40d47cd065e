import json
import os
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from gpt2_jax.cli import corpus
from gpt2_jax.training import folder
from tests.cli.conftest import TINY
from tests.training.conftest import small_lm

LINES = ["the cat sat", "on the 🙂 mat", "the end"] * 20
RUN = ("--steps", 60, "--batch-size", 2, "--sequence-length", 8, "--dropout", 0.1, "--checkpoint-every", 10)


def losses(out):
    records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [(record["step"], record.get("loss"), record.get("validation_loss")) for record in records]


def test_after_kill_9_and_ctrl_c_a_run_resumes_to_the_same_bits(cli, tmp_path, monkeypatch):
    (data := tmp_path / "data.txt").write_text("\n".join(LINES), encoding="utf-8")
    model, broken, whole = (tmp_path / name for name in ("model", "broken", "whole"))
    small_lm(n_embd=64, n_head=1, n_inner=64).save(model)
    command = "finetune", "--model", model, "--data", data, "--out"
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": str(jax.default_backend() == "cpu")}
    environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "programs")
    arguments = [sys.executable, "-m", "gpt2_jax.cli", *map(str, (*command, broken, *RUN))]
    with subprocess.Popen(arguments, env=environment) as process:
        try:
            # Until a checkpoint after the first begins to be written.
            while process.poll() is None and not list(broken.glob("training/checkpoints/[2-4]0*")):
                time.sleep(0.002)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "--resume" in cli(*command, broken).error

    def append_metrics(self, record, append=folder.RunFolder.append_metrics):
        append(self, record)
        if record["step"] == 55:
            signal.raise_signal(signal.SIGINT)

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores Ctrl-C
    with monkeypatch.context() as patch:
        patch.setattr(folder.RunFolder, "append_metrics", append_metrics)
        interrupted = cli(*command, broken, "--resume")
    signal.signal(signal.SIGINT, inherited)
    assert interrupted.status == 130 and "--resume continues" in interrupted.err
    resumed = cli(*command, broken, "--resume")
    assert resumed.status == 0 and "resuming from the checkpoint of step 50" in resumed.err

    unbroken = cli(*command, whole, *RUN)
    assert resumed.out == unbroken.out != ""  # the sample
    assert losses(broken) == losses(whole)
    assert (broken / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_files_give_their_documents_ids_however_they_were_saved(lm, tmp_path, ending):
    (text := tmp_path / "a.txt").write_text("\nthe\n\ncat\n\n", encoding="utf-8-sig", newline=ending)
    records = '{"text": "the\\nend", "id": 1}\n\n{"text": ""}\n{"text": "🙂"}'
    (lines := tmp_path / "b.JSONL").write_text(records, encoding="utf-8-sig", newline=ending)
    tokens = corpus.read_tokens(lm, [text, lines], None, tmp_path / "kept")
    assert lm.tokenizer.decode(tokens.tolist()) == "the\n\ncat<|endoftext|>the\nend<|endoftext|>🙂<|endoftext|>"


def test_a_file_is_tokenized_once_until_it_changes_and_ids_are_mapped(lm, tmp_path, monkeypatch):
    def read(path):
        return corpus.read_tokens(lm, [path], None, tmp_path / "kept" / "data")

    (text := tmp_path / "a.txt").write_text("the cat")
    first = read(text).tolist()
    with monkeypatch.context() as patch:
        patch.delattr(corpus.corpus, "tokenize")
        assert read(text).tolist() == first
    text.write_text("the other cat")
    second = read(text).tolist()
    assert second != first
    (kept,) = (tmp_path / "kept").iterdir()
    np.save(tmp_path / "ids.npy", second)
    for path in (kept, tmp_path / "ids.npy"):
        assert isinstance(read(path), np.memmap) and read(path).tolist() == second


def test_kept_ids_are_not_reused_once_special_tokens_are_plain_text(lm, tmp_path, monkeypatch):
    (text := tmp_path / "a.txt").write_text("the<|endoftext|>cat")
    special = corpus.read_tokens(lm, [text], None, tmp_path / "kept").tolist()
    monkeypatch.setattr(lm.tokenizer, "split_special_tokens", True)
    plain = corpus.read_tokens(lm, [text], None, tmp_path / "kept").tolist()
    assert [ids.count(lm.config.eos_token_id) for ids in (special, plain)] == [2, 1]


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.txt", b"", (), "the corpus is empty"),
        ("a.txt", b"the cat", (), "add text, or lower batch_size"),
        ("a.txt", "the\ncafé".encode("latin-1"), (), "a.txt, line 2: not UTF-8 text (byte 0xe9)"),
        ("a.txt", "the".encode("utf-16-le"), (), "save it as UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', (), "a.jsonl, line 3: "),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', (), "a.jsonl, line 2: "),
        ("a.bin", b"abc", (), "not a whole number of uint16 ids"),
        ("a.npy", b"abc", (), "write the ids with numpy.save"),
        ("a.txt", b"", ("--data", "absent.txt"), "there is no file absent.txt"),
        ("a.txt", b"", ("--process-id", 0), "pass all three"),
    ],
)
def test_bad_input(cli, tmp_path, name, content, flags, message):
    (tmp_path / name).write_bytes(content)
    assert message in cli("finetune", *TINY, "--data", tmp_path / name, "--out", tmp_path / "out", *flags).error
