import dataclasses
import io
import json
import re

import pytest

from gpt2_jax.cli.options import BEAMS, DECODING, RESULTS
from gpt2_jax.cli.speed import covered
from gpt2_jax.cli.terminal import visible
from gpt2_jax.decoding.sampling import Sampling
from gpt2_jax.language_model import LanguageModel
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
    text_only = {"max_new_tokens", "seed", "bad_words", "stop_strings"}
    assert {*DECODING, *BEAMS, *RESULTS} == {field.name for field in dataclasses.fields(Sampling)} | text_only


def test_flags_become_options(cli, monkeypatch):
    calls = []
    monkeypatch.setattr(LanguageModel, "generate_iter", lambda lm, *given, **options: calls.append(options) or [])
    flags = r"--stop-strings a\nb --stop-strings c --stop-ids 1,2 --stop-ids 3 --eos-token-id 0 --do-sample --seed 0"
    cli("generate", *TINY, "x", "--json", *flags.split(), "--early-stopping", "False")
    stops = dict(stop_strings=["a\nb", "c"], stop_ids=[[1, 2], [3]], eos_token_id=[0])
    assert calls == [stops | dict(do_sample=True, seed=0, early_stopping=False)]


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
        (["--prompts", "/"], "cannot read /"),
        (["caf\udce9"], "U+DCE9, at character 3"),
        (["x", "--model", "~nobody-has-this-name/a"], "there is no folder"),
        ([], "got no text"),
    ],
)
def test_mistakes_get_one_line(cli, arguments, message):
    error = cli(*GENERATE, *arguments, stdin=Terminal()).error
    assert message in error
    assert "\x1b" not in error


def test_a_prompt_past_the_context_is_named_by_its_line(cli):
    error = cli(*GENERATE, "--prompts", "-", stdin=b"the\n\n" + b"x" * 41).error
    assert re.match("error: standard input, line 3: .* 41 tokens .* past the context of 48", error)


def test_a_huge_pipe_is_refused_without_reading_it_all(cli):
    pipe = io.TextIOWrapper(io.BytesIO(b"a" * 10_000_000))
    assert "4,000,000 bytes or more" in cli(*GENERATE, stdin=pipe).error
    assert pipe.buffer.tell() == 4_000_000


def test_a_closed_input_is_an_empty_one(cli):
    assert cli(*GENERATE, stdin=None)[:2] == cli(*GENERATE, "")[:2]


def test_nested_compilation_spans_count_once():
    assert covered([(2, 3), (1, 5), (4, 6), (8, 9)]) == 6
