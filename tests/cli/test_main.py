"""What all the commands share."""

import gc
import json
import signal
import time

import pytest

from gpt2_jax import language_model
from gpt2_jax.cli.options import DECODING
from tests.checkpoints import read_json
from tests.conftest import GOLDEN

LLAMA = GOLDEN / "families" / "llama"


@pytest.mark.parametrize(
    "arguments",
    [
        "generate x --temperature 1 --temperature=2",
        "generate x --do-sample --no-do-sample",
        "score x --stride 1 --stride 2",
        "chat --system a --system b",
        "finetune --data a --data b --out c --field question --field answer",
        "quantize --out a --out b",
        "info --size 82M --size 124M",
        "bench --steps 1 --steps 2",
    ],
)
def test_a_flag_with_one_value_may_be_given_once(cli, arguments):
    status, out, err = cli(*arguments.split())
    assert (status, out) == (2, "") and "was given more than once" in err and "--data" not in err


def test_flags_become_the_apis_values(tmp_path):
    (file := tmp_path / "schema.json").write_text(schema := '{"type": "integer"}', "utf-8-sig")
    assert DECODING["json_schema"].parse(str(file)) == DECODING["json_schema"].parse(schema) == {"type": "integer"}
    assert DECODING["logit_bias"].parse(["198=-5", "0=-inf"]) == {198: -5, 0: float("-inf")}
    for flag, value in (("json_schema", "{type}"), ("logit_bias", ["198"]), ("logit_bias", ["1=2", "1=3"])):
        with pytest.raises(ValueError, match=flag.replace("_", "-")):
            DECODING[flag].parse(value)


@pytest.mark.parametrize(
    ("error", "message"), [(FloatingPointError("wte holds NaN"), "wte holds NaN"), (MemoryError(), "out of memory")]
)
def test_bad_numbers_and_a_lack_of_memory_get_one_line(cli, monkeypatch, error, message):
    def load(*arguments, **options):
        raise error

    monkeypatch.setattr(language_model, "load", load)
    assert message in cli("generate", "x", "--json").error


def test_ctrl_c_inside_a_callback_of_the_garbage_collector_ends_the_command(cli, monkeypatch):
    def interrupted(*_):
        gc.callbacks.remove(interrupted)
        signal.raise_signal(signal.SIGINT)

    def load(*arguments, **options):
        gc.callbacks.append(interrupted)
        gc.collect(0)
        time.sleep(30)

    monkeypatch.setattr(language_model, "load", load)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores Ctrl-C
    try:
        assert cli("score", "x") == (130, "", "")
    finally:
        signal.signal(signal.SIGINT, inherited)


@pytest.mark.slow
def test_every_command_takes_a_llama(cli, tmp_path):
    """test_finetune.py trains one."""
    model, expected = ("--model", LLAMA, "--dtype", "float32"), read_json(LLAMA / "expected.json")
    count = len(expected["greedy_ids"])
    generated = cli("generate", *model, expected["text"], "--max-new-tokens", count, "--json")
    assert json.loads(generated.out)["tokens"] == expected["greedy_ids"]
    assert cli("score", *model, expected["text"]).out.startswith("perplexity ")
    assert cli("chat", *model, "--max-new-tokens", 2, stdin=b"the")[::2] == (0, "")
    assert "in int8" in cli("quantize", LLAMA, "--out", tmp_path).out
