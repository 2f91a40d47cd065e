"""generate --prompts, with --out and --resume."""

import json
import random
import signal
import subprocess
import sys
import time

import filelock
import jax
import pytest

from gpt2_jax import LanguageModel, Request
from tests.cli.conftest import TINY

SAMPLE = ("generate", *TINY, "--max-new-tokens", 8, "--temperature", 1)


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


def by_index(out):
    """Log-probabilities are left out: their last digits depend on the size of the batch."""
    return sorted((row | {"logprobs": None} for row in rows_of(out.read_text())), key=lambda row: row["index"])


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "in.csv").write_text("id,prompt\n" + "".join(f"r{n},the fox {n}\n" for n in range(4)))
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def test_a_row_keeps_its_fields_and_may_have_options(cli, lm, tmp_path):
    own = [{}, {"seed": 5, "max_new_tokens": 3}, {"choices": ["x"]}, {"logit_bias": {"7": 99}, "top_k": None}]
    rows = [{"id": [index], "q": "the", "text": "mine", **options} for index, options in enumerate(own)]
    (path := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = cli(*SAMPLE, "--prompts", path, "--field", "q", "--seed", 1)
    requests = [Request("the", **options) for options in [*own[:3], {"logit_bias": {7: 99}}]]
    expected = lm.generate(requests, max_new_tokens=8, temperature=1, seed=1)
    assert [(row["id"], row["prompt"], row["text"], row["model_text"]) for row in rows_of(result.out)] == [
        ([index], "the", "mine", completion.text) for index, completion in enumerate(expected)
    ]
    assert "own options: seed, max_new_tokens, choices" in result.err


def test_a_tables_cell_may_be_a_seed(cli, lm, tmp_path):
    (path := tmp_path / "in.csv").write_text("prompt,seed,choices\nthe,,a\nthe,5,b\n")
    expected = lm.generate(["the", Request("the", seed=5)], max_new_tokens=8, temperature=1, seed=1)
    rows = rows_of(cli(*SAMPLE, "--prompts", path, "--seed", 1).out)
    assert [row["tokens"] for row in rows] == [completion.tokens for completion in expected]


def test_a_bad_row_stops_a_file_before_any_work_and_fails_alone_in_a_pipe(cli, tmp_path, out):
    data = b'{"p": "a"}\n\n{"p": "%s"}\n{"p"\n{"p": "b", "top_p": 7}\n{"p": "c"}\n' % (b"x" * 41)
    (path := tmp_path / "in.jsonl").write_bytes(data)
    assert "line 3: the prompt of 41 tokens" in cli(*SAMPLE, "--prompts", path, "--field", "p", "--out", out).error
    assert not out.exists()
    result = cli(*SAMPLE, "--prompts", "-", "--field", "p", stdin=data)
    assert (result.status, [row["index"] for row in rows_of(result.out)]) == (1, [0, 4])
    for message in ("error: standard input, line 3: the prompt", "line 4: not JSON", "line 5: top_p", "3 of the rows"):
        assert message in result.err
    assert "has no prompts" in cli(*SAMPLE, "--prompts", "-", stdin=b"\n \n").error


def test_a_run_cut_anywhere_resumes_to_the_same_lines(cli, prompts, out, monkeypatch):
    """With no --seed, and two lines a row, which may be torn apart."""
    monkeypatch.setattr("gpt2_jax.cli.generate_rows._KEPT_ROWS", 2)
    command = *SAMPLE, "--prompts", prompts, "--out", out, "--resume", "--num-return-sequences", 2
    assert cli(*command)[:2] == (0, "")
    whole, expected = out.read_bytes(), by_index(out)
    assert [row["id"] for row in expected] == [f"r{n // 2}" for n in range(8)]
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for size, kept in [(1, 0), (ends[0], 0), (ends[3] - 1, ends[1]), (ends[3] + 9, ends[3]), (ends[7], ends[7])]:
        out.write_bytes(whole[:size])
        assert cli(*command).status == 0
        assert by_index(out) == expected
        assert out.read_bytes().startswith(whole[:kept])
    assert cli(*command).err.startswith("0 tokens")


def test_the_users_own_files_beside_the_output_stay(cli, lm, prompts, out, monkeypatch):
    command, record = (*SAMPLE, "--prompts", prompts, "--out", out), out.with_name("out.jsonl.run")
    record.write_text('{"model": "mine"}')
    for flags in [], ["--overwrite"], ["--resume"]:
        assert "out.jsonl.run is in the way" in cli(*command, *flags).error
    assert record.read_text() == '{"model": "mine"}'
    record.unlink()

    monkeypatch.setattr("gpt2_jax.cli.models.load", lambda _: (out.write_text("written meanwhile"), lm)[1])
    assert "out.jsonl exists" in cli(*command).error
    assert out.read_text() == "written meanwhile"
    assert cli(*command, "--overwrite").status == 0
    assert {*out.parent.iterdir()} == {prompts, out, record}


def test_another_run_is_not_resumed_and_nothing_is_replaced_unasked(cli, lm, prompts, out, monkeypatch):
    command = *SAMPLE, "--prompts", prompts, "--out", out
    cli(*command)
    written, text = out.read_bytes(), prompts.read_text()
    assert "--resume" in cli(*command).error
    assert "another --seed, --top-k" in cli(*command, "--resume", "--top-k", 3, "--seed", 1).error
    with filelock.FileLock(out.with_name(".out.jsonl.gpt2-jax.lock")):
        assert "another run is writing" in cli(*command, "--overwrite").error
    with monkeypatch.context() as patch:
        other = jax.tree.map(lambda array: array, lm.model)
        other.ln_f.bias[...] = other.ln_f.bias[...][::-1]
        patch.setattr("gpt2_jax.cli.models.load", lambda _: LanguageModel(other, lm.tokenizer))
        assert "another model" in cli(*command, "--resume").error
    prompts.write_text(text.replace("r3", "r9"))
    assert "other prompts" in cli(*command, "--resume").error
    assert "--out is the input" in cli(*SAMPLE, "--prompts", out, "--out", out, "--overwrite").error
    assert out.read_bytes() == written

    prompts.write_text(text)
    out.write_bytes(written * 2)
    assert "out.jsonl, line 5: this run did not write" in cli(*command, "--resume").error
    out.with_name("out.jsonl.run").unlink()
    assert "without out.jsonl.run" in cli(*command, "--resume").error
    assert cli(*command, "--overwrite").status == 0
    assert len(by_index(out)) == 4


@pytest.mark.slow
def test_a_run_that_is_killed_five_times_ends_with_the_same_lines(cli, tmp_path, out):
    (prompts := tmp_path / "in.txt").write_text("".join(f"the fox {n}\n" for n in range(1500)))
    flags, rng = (
        [*map(str, SAMPLE), "--seed", "1", "--prompts", str(prompts), "--max-batch-size", "4"],
        random.Random(0),
    )
    flags += ["--cache-tokens", "256"]
    cli(*flags, "--out", unbroken := tmp_path / "unbroken.jsonl")
    command = [sys.executable, "-m", "gpt2_jax.cli", *flags, "--out", out, "--resume"]
    for kill in range(5):
        size = unbroken.stat().st_size * (kill + rng.random()) / 7
        with subprocess.Popen(command) as child:
            while child.poll() is None and not (out.exists() and out.stat().st_size > size):
                time.sleep(0.002)
            child.kill()
        assert child.returncode == -signal.SIGKILL
    assert cli(*flags, "--out", out, "--resume").status == 0
    assert by_index(out) == by_index(unbroken)
