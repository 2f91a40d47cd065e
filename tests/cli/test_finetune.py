import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax.models import adapter_parameters
from gpt2_jax.training import folder
from tests.cli.conftest import TINY
from tests.training.conftest import small_lm

LINES = ["the cat sat", "on the 🙂 mat", "the end"] * 20
RUN = ("--steps", 60, "--batch-size", 2, "--sequence-length", 8, "--dropout", 0.1, "--checkpoint-every", 10)


def losses(out):
    records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [(record["step"], record.get("loss"), record.get("validation_loss")) for record in records]


@pytest.mark.slow
def test_after_kill_9_and_ctrl_c_a_run_resumes_to_the_same_bits(cli, tmp_path, monkeypatch):
    (data := tmp_path / "data.txt").write_text("\n".join(LINES), encoding="utf-8")
    model, broken, whole = (tmp_path / name for name in ("model", "run[1] 100%", "whole"))
    small_lm("llama", n_embd=64, n_head=1, intermediate_size=64).save(model)
    command = "finetune", "--model", model, "--data", data, "--out"
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": str(jax.default_backend() == "cpu")}
    environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "programs")
    arguments = [sys.executable, "-m", "gpt2_jax.cli", *map(str, (*command, broken, *RUN))]
    with subprocess.Popen(arguments, env=environment) as process:
        try:
            # Until a checkpoint after the first begins to be written.
            while process.poll() is None and not list(broken.glob("training/checkpoints/[2-4]0*")):
                time.sleep(0.002)
            process.send_signal(signal.SIGSTOP)
            assert "another run or save is writing" in cli(*command, broken, "--overwrite").error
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

    assert sorted(os.listdir(broken / "training")) == ["checkpoints", "run.json"]
    ids = np.array(small_lm().tokenizer.encode("\n".join(LINES[:3])), "<u2").tobytes()
    private = [ids, LINES[0].encode(), os.fsencode(tmp_path), os.fsencode(tempfile.gettempdir() + os.sep)]
    for path in filter(Path.is_file, broken.rglob("*")):
        assert not any(secret in path.read_bytes() for secret in private), path


def test_an_adapter_from_a_table_of_questions_and_answers(cli, tmp_path):
    rows = ["Question,Answer", *["the cat, sat", "the dog, ran"] * 20, "the owl,", f"the hen,{'x' * 40}"]
    (data := tmp_path / "data.csv").write_text("\n".join(rows))
    small_lm().save(model := tmp_path / "model")
    flags = "--prompt-field question --completion-field answer --lora-rank 2 --lora-targets c_attn,c_fc --epochs 2"
    status, out, err = cli("finetune", "--model", model, "--data", data, "--out", tmp_path / "out", *flags.split())
    assert status == 0 and out.startswith(("the cat", "the dog"))
    first, second, third, *_ = err.splitlines()
    assert first.startswith("warning: 1 of 42 examples have nothing to learn from, the first at line 42: ")
    assert second.startswith("warning: 1 of 42 examples do not fit a row of 32 tokens, the first at line 43: ")
    assert third.startswith("3 steps of 8 x 32 tokens")
    assert len(adapter_parameters(gpt2_jax.load(tmp_path / "out").model)) == 4


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.txt", b"", (), "the corpus is empty"),
        ("a.txt", b"the cat", (), "add text, or lower batch_size"),
        ("a.txt", "the\ncafé".encode("latin-1"), (), "a.txt, line 2: not UTF-8 text (byte 0xe9)"),
        ("a.txt", "the".encode("utf-16-le"), (), "save it as UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', (), "a.jsonl, line 3: "),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', (), "a.jsonl, line 2: "),
        ("a.csv", b"id,question,answer\n1,a,b", (), "['question', 'answer']: choose one with --field, or two with"),
        ("a.csv", b"q,a\na,b", ("--prompt-field", "q"), "line 2: no field 'completion', only ['q', 'a']"),
        ("a.csv", b"", ("--field", "q", "--prompt-field", "q"), "pass one kind"),
        ("a.csv", b"messages\nhello", (), "line 2: 'messages' must be a list of messages"),
        ("a.json", b'[{"prompt": "a", "completion": "b"},\n{"prompt": "a"}]', (), "a.json, line 2: "),
        ("a.jsonl", b'\n{"messages": [{"role": "bot", "content": "a"}]}', (), "line 2: message 0 has the unknown role"),
        ("a.bin", b"abc", (), "not a whole number of uint16 ids"),
        ("a.bin", np.arange(999, dtype="<i4").clip(0, 289).tobytes(), (), "looks like int32 ids"),
        ("a.npy", b"abc", (), "write the ids with numpy.save"),
        ("a.txt", b"", ("--data", "absent.txt"), "there is no file absent.txt"),
        ("a.txt", b"", ("--process-id", 0), "pass all three"),
        ("a.txt", b"", ("--data", "-", "--validation", "-"), "only once"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_leaves_nothing_behind(cli, tmp_path, name, content, flags, message):
    (tmp_path / name).write_bytes(content)
    assert message in cli("finetune", *TINY, "--data", tmp_path / name, "--out", tmp_path / "out", *flags).error
    assert os.listdir(tmp_path) == [name]
