import dataclasses
import io
import json
import math
import re

import pytest

from gpt2_jax import Completion
from gpt2_jax.cli.generate import covered
from gpt2_jax.cli.options import BEAMS, DECODING, RESULTS
from gpt2_jax.cli.terminal import visible
from gpt2_jax.engine.options import KNOWN
from gpt2_jax.language_model import LanguageModel
from tests.checkpoints import SINGLE, copy_of, update_json
from tests.cli.conftest import TINY, Terminal

GENERATE = ("generate", *TINY, "--max-new-tokens", 8)


def test_text_goes_to_stdout_and_speed_to_stderr(cli, lm):
    expected = lm.generate("the fox", max_new_tokens=8)
    for result in (cli(*GENERATE, "the fox"), cli(*GENERATE, stdin=b"\xef\xbb\xbfthe fox\r\n")):
        assert (result.status, result.out) == (0, visible(expected.text) + "\n")
        assert re.fullmatch(rf"{len(expected.tokens)} tokens in .* tokens/s.*\n", result.err)


def test_a_file_gives_json_lines_in_order(cli, lm, tmp_path):
    prompts = ["the lazy dog sleeps", "é\x9b"]
    (path := tmp_path / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
    result = cli(*GENERATE, "--prompts", path, "--top-p", 0.9, "--seed", 1, "--num-return-sequences", 2)
    expected = lm.generate(prompts, max_new_tokens=8, top_p=0.9, seed=1, num_return_sequences=2)
    assert result.out.isascii()
    assert [json.loads(line) | {"top_logprobs": None} for line in result.out.splitlines()] == [
        {"index": index, "prompt": prompts[index], **dataclasses.asdict(completion)}
        for index, completions in enumerate(expected)
        for completion in completions
    ]


def test_every_option_has_a_flag():
    assert {*DECODING, *BEAMS, *RESULTS} == {*KNOWN} - {"logits_processor", "pad_token_id", "penalize_prompt"}


def test_flags_become_options(cli, monkeypatch):
    calls = []
    monkeypatch.setattr(LanguageModel, "generate_iter", lambda lm, *given, **options: calls.append(options) or [])
    flags = r"--stop-strings a\nb --stop-strings c --stop-ids 1,2 --stop-ids 3 --eos-token-id 0 --do-sample --seed 0"
    cli("generate", *TINY, "x", "--json", *flags.split(), "--early-stopping", "False")
    cli("generate", *TINY, "x", "--json", "--no-do-sample", "--suppress-tokens", "1,2", "--suppress-tokens", 3)
    cli("generate", *TINY, "x", "--json")
    stops = dict(stop_strings=["a\nb", "c"], stop_ids=[[1, 2], [3]], eos_token_id=[0])
    assert calls == [
        stops | dict(do_sample=True, seed=0, early_stopping=False),
        dict(do_sample=False, suppress_tokens=[1, 2, 3]),
        {},
    ]


def test_a_checkpoints_own_settings_apply_until_a_flag_turns_them_off(cli, lm, tmp_path):
    greedy, folder = lm.generate("the fox", max_new_tokens=8).tokens, copy_of(SINGLE, tmp_path)
    update_json(folder / "generation_config.json", do_sample=True, temperature=5.0)

    def tokens(*flags):
        command = "generate", "--model", tmp_path, "--subfolder", folder.name, "--dtype", "float32", "--json"
        return json.loads(cli(*command, "the fox", "--max-new-tokens", 8, "--seed", 0, *flags).out)["tokens"]

    assert tokens() != greedy == tokens("--no-do-sample") == tokens("--no-generation-defaults")


def test_json_has_null_for_a_number_that_is_not_finite(cli, monkeypatch):
    completion = Completion(text="NaN", tokens=[1], logprobs=[-math.inf], finish_reason="length")
    monkeypatch.setattr(LanguageModel, "generate_iter", lambda *arguments, **options: [completion])
    record = json.loads(cli(*GENERATE, "x", "--json").out)
    assert (record["text"], record["logprobs"]) == ("NaN", [None])


def test_control_characters_from_the_model_are_spelt_out(cli, lm):
    (escape,) = lm.tokenizer.encode("\x1b")
    others = [part for id in range(lm.config.vocab_size) if id != escape for part in ("--bad-words-ids", id)]
    assert cli(*GENERATE, "the fox", *others).out == r"\x1b" * 8 + "\n"


def test_a_terminal_gets_the_prompt_as_plain_text(cli, monkeypatch):
    monkeypatch.setattr("sys.stdout", screen := Terminal())
    cli(*GENERATE, "[b]\x07")
    assert screen.getvalue().startswith("\x1b[2m[b]\\x07\x1b[0m")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x", "--top-p", 2], "top_p must be"),
        (["x", "--max-new-tokens", 48], "past the context of 48"),
        (["x", "--stop-ids", "1;2"], "token ids with commas"),
        (["x", "--backend", "cuda"], "unknown backend 'cuda'"),
        (["x", "--dtype", "int8"], "dtype must be one of"),
        (["x", "--model", "/no/such/\x1b[2J"], "there is no folder"),
        (["x", "--prompts", "a.txt"], "both a prompt and --prompts"),
        (["x", "--field", "text"], "pass --prompts too"),
        (["x", "--out", "a.jsonl"], "pass --prompts too"),
        (["--prompts", "a.txt", "--resume"], "pass --out too"),
        (["--prompts", "a.txt", "--out", "a.csv"], "must end in .jsonl"),
        (["--prompts", "-", "--out", "a.jsonl", "--resume"], "save the prompts as a file"),
        (["--prompts", "a.txt", "--out", "a.jsonl", "--resume", "--overwrite"], "both --resume and --overwrite"),
        (["--prompts", "/dev/zero"], "/dev/zero, line 1: not UTF-8 text"),
        (["--prompts", "no-such.txt"], "cannot read no-such.txt"),
        (["caf\udce9"], "U+DCE9, at character 3"),
        (["x", "--model", "~nobody-has-this-name/a"], "there is no folder"),
        ([], "got no text"),
    ],
)
def test_mistakes_get_one_line(cli, arguments, message):
    model = () if "--model" in arguments else TINY[:2]
    error = cli("generate", *model, *arguments, stdin=Terminal()).error
    assert message in error
    assert "\x1b" not in error


def test_a_huge_pipe_is_refused_without_reading_it_all(cli):
    pipe = io.TextIOWrapper(io.BytesIO(b"a" * 10_000_000))
    assert "more than 4,000,000 characters" in cli(*GENERATE, stdin=pipe).error
    assert pipe.buffer.tell() < 4_200_000


def test_messages_that_never_end_are_refused(cli, monkeypatch):
    monkeypatch.setattr("gpt2_jax.cli.reading.MAX_PROMPT_LINES", 50_000)
    pipe = io.TextIOWrapper(io.BytesIO(b"y\n" * 1_000_000))
    assert "more than 50,000 lines" in cli("chat", *TINY, stdin=pipe).error
    assert pipe.buffer.tell() < 200_000


def test_a_closed_input_is_an_empty_one(cli):
    assert cli(*GENERATE, stdin=None)[:2] == cli(*GENERATE, "")[:2]


def test_nested_compilation_spans_count_once():
    assert covered([(2, 3), (1, 5), (4, 6), (8, 9)]) == 6
