import ast
import math

import pytest

from tests.cli.conftest import TINY, Terminal

TEXT = "the lazy fox\nsleeps"


def test_perplexity_of_an_argument_a_pipe_and_a_file(cli, lm, tmp_path):
    (path := tmp_path / "a.txt").write_text(TEXT + "\n")
    expected = f"perplexity {lm.perplexity(TEXT):.2f}\n"
    assert cli("score", *TINY, TEXT).out == expected
    assert cli("score", *TINY, stdin=TEXT.encode()).out == expected
    assert cli("score", *TINY, "--file", path).out == expected
    assert "pass --file" in cli("score", *TINY, path).err


def test_a_pipe_gets_bits_for_each_token_and_whole_characters(cli, lm):
    rows = [line.split("\t") for line in cli("score", *TINY, "--tokens", "--context", "a", "the🙂\n").out.splitlines()]
    bits = [-logprob / math.log(2) for logprob in lm.score("the🙂\n", context="a").logprobs]
    assert [ast.literal_eval(piece) for _, piece in rows] == ["the", "🙂", "\n"]
    assert [float(number) for number, _ in rows] == pytest.approx([bits[0], sum(bits[1:5]), bits[5]], abs=0.006)


def test_a_terminal_gets_colours(cli, monkeypatch):
    monkeypatch.setattr("sys.stdout", screen := Terminal())
    cli("score", *TINY, "--tokens", "\x07🙂")
    text, _, legend = screen.getvalue().splitlines()
    most_surprising = legend[legend.rindex("\x1b[30") : legend.rindex(" more")]
    assert f"{most_surprising}🙂" in text
    assert r"\x07" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([TEXT, "--stride", 49], "stride must be"),
        ([TEXT, "--stride", 4, "--tokens"], "--stride is for perplexity"),
        ([TEXT, "--context", "a"], "pass --tokens too"),
        ([TEXT, "--file", "a.txt"], "both a text and a file"),
        ([""], "at least 2 tokens"),
    ],
)
def test_mistakes_get_one_line(cli, arguments, message):
    assert message in cli("score", *TINY, *arguments).error
