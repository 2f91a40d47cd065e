import ast
import csv
import json
import math
from unittest import mock

import pytest

from gpt2_jax.scoring import windows
from tests.checkpoints import read_json
from tests.cli.conftest import TINY, Terminal
from tests.conftest import GOLDEN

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


def test_a_huge_perplexity_stays_short(cli, monkeypatch):
    for value, shown in [(3e200, "3.00e+200"), (math.inf, "inf")]:
        monkeypatch.setattr("gpt2_jax.scoring.perplexity", lambda *_, value=value, **options: value)
        assert cli("score", *TINY, TEXT).out == f"perplexity {shown}\n"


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
        ([TEXT, "--no-bos"], "--bos is for scoring tokens"),
        ([TEXT, "--per", "word"], "--per is for a file of texts"),
        ([TEXT, "--texts", "a.csv"], "a text is not for --texts"),
        (["--texts", "a.csv", "--per", "line"], "--per must be"),
        (["--texts", "a.csv", "--boundary-correction"], "pass --per word too"),
        (["--texts", "a.csv", "--context", "a", "--context-field", "b"], "pass one of them"),
        (["--texts", "a.csv", "--out", "b.xlsx"], "--out must end in"),
        (["--texts", "-"], "standard input has no texts"),
        ([""], "at least 2 tokens"),
    ],
)
def test_mistakes_get_one_line(cli, arguments, message):
    assert message in cli("score", *TINY, *arguments).error


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wordpiece", "metaspace"])
def test_tokens_whose_text_depends_on_their_neighbours_add_up_to_the_text(cli, name):
    folder = GOLDEN / "reports" / name
    text = read_json(folder / "expected.json")["text"]
    rows = cli("score", "--model", folder, "--dtype", "float32", "--tokens", text).out.splitlines()
    assert "".join(ast.literal_eval(row.split("\t")[1]) for row in rows) == text


def test_a_file_and_its_rows_show_their_progress(cli, tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_text(TEXT)
    for flag, done in (("--file", f"{len(TEXT) - len('the')}/{len(TEXT)}"), ("--texts", "2/2")):
        monkeypatch.setattr("sys.stderr", screen := Terminal())
        assert cli("score", *TINY, flag, path).status == 0
        assert done in screen.getvalue()


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def csv_rows(path, delimiter=","):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


@pytest.fixture
def items(tmp_path):
    (path := tmp_path / "items.csv").write_text(
        'id,lead,sentence,word\n1,the," lazy  fox, é",fox\n2,,=A1 -2,-1.5\n', "utf-8"
    )
    return "--texts", path, "--field", "sentence", "--context-field", "lead"


def test_each_row_is_scored_alone_and_keeps_its_columns(cli, lm, items):
    scores = lm.score([" lazy  fox, é", "=A1 -2"], context=["the", ""])
    rows = json_lines(cli("score", *TINY, *items).out)
    assert list(rows[0]) == ["id", "lead", "sentence", "word", "tokens", "logprob", "surprisal"]
    assert [(row["id"], row["sentence"], row["tokens"]) for row in rows] == [
        (id, score.text, len(score.tokens)) for id, score in zip("12", scores, strict=True)
    ]
    assert [row["logprob"] for row in rows] == pytest.approx([sum(score.logprobs) for score in scores], abs=1e-4)
    assert [row["surprisal"] for row in rows] == pytest.approx([-math.log2(math.exp(row["logprob"])) for row in rows])

    rows = json_lines(cli("score", *TINY, *items, "--per", "token").out)[: len(scores[0].tokens)]
    assert "".join(row["token"] for row in rows) == scores[0].text
    assert [(row["token_id"], row["rank"]) for row in rows] == list(zip(scores[0].tokens, scores[0].ranks, strict=True))
    assert [row["entropy"] for row in rows] == pytest.approx(scores[0].entropies, abs=1e-4)

    rows = json_lines(cli("score", *TINY, *items, "--per", "word", "--boundary-correction", "--no-bos").out)
    words = lm.score("=A1 -2", bos=False).words(boundary_correction=True)
    assert [(row["word"], row["model_word"], row["start"]) for row in rows[3:]] == [
        ("-1.5", "=A1", 0),
        ("-1.5", "-2", 4),
    ]
    assert [row["logprob"] for row in rows[3:]] == pytest.approx([word.logprob for word in words], abs=1e-4)


@pytest.mark.parametrize(("name", "delimiter"), [("words.csv", ","), ("words.tsv", "\t")])
def test_a_table_keeps_formulas_as_text_and_numbers_as_numbers(cli, items, tmp_path, name, delimiter):
    assert cli("score", *TINY, *items, "--per", "word", "--out", tmp_path / name) == (0, "", "")
    rows = csv_rows(tmp_path / name, delimiter)
    assert [row["model_word"] for row in rows] == ["lazy", "fox,", "é", "'=A1", "-2"]
    assert (rows[-1]["sentence"], rows[-1]["word"]) == ("'=A1 -2", "-1.5") and float(rows[-1]["logprob"]) < 0


def test_a_table_has_every_rows_columns(cli, tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "", "@tags": ["é"], "Logprob": true}\n', "utf-8")
    cli("score", *TINY, "--texts", path, "--out", tmp_path / "out.csv")
    first, second = csv_rows(tmp_path / "out.csv")
    assert list(first) == ["text", "'@tags", "Logprob", "tokens", "model_logprob", "surprisal"]
    assert list(second.values()) == ["", '["é"]', "true", "0", "0.0", "0.0"]


def test_out_is_replaced_only_when_asked_and_never_when_it_is_the_input(cli, items, tmp_path, monkeypatch):
    (out := tmp_path / "out.jsonl").write_text("mine")
    (link := tmp_path / "link.csv").symlink_to(items[1])
    assert "--overwrite" in cli("score", *TINY, *items, "--out", out).error
    assert "is the input" in cli("score", *TINY, *items, "--out", link, "--overwrite").error
    with monkeypatch.context() as patch:
        patch.setattr("gpt2_jax.scoring.windows.predict_windows", mock.Mock(side_effect=FloatingPointError("NaN")))
        assert "NaN" in cli("score", *TINY, *items, "--out", out, "--overwrite").error
    assert out.read_text() == "mine" and len(list(tmp_path.iterdir())) == 3
    cli("score", *TINY, *items, "--out", out, "--overwrite")
    assert out.read_text() == cli("score", *TINY, *items).out


def test_a_file_that_takes_outs_name_during_the_run_is_kept_and_so_are_the_rows(cli, items, tmp_path, monkeypatch):
    out, predict = tmp_path / "out.jsonl", windows.predict_windows
    monkeypatch.setattr(windows, "predict_windows", lambda *a, **k: out.write_text("mine") and predict(*a, **k))
    error = cli("score", *TINY, *items, "--out", out).error
    (kept,) = tmp_path.glob("out.jsonl.*")
    assert out.read_text() == "mine" and str(kept) in error
    assert kept.read_text() == cli("score", *TINY, *items).out


def test_a_bad_row_stops_a_file_before_any_work_and_fails_alone_in_a_pipe(cli, tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(
        lines := b'nonsense\n{"text": "a"}\n{"text": 3}\n{"text": "b", "n": 1}\n'
    )
    assert "a.jsonl, line 1: not JSON" in cli("score", *TINY, "--texts", path).error
    status, out, err = cli("score", *TINY, "--texts", "-", "--field", "text", stdin=lines)
    assert (status, [row["text"] for row in json_lines(out)]) == (1, ["a", "b"])
    assert "line 1: not JSON" in err and "line 3: 'text' must be a string" in err and "2 of the rows" in err
    result = cli("score", *TINY, "--texts", "-", "--field", "text", "--out", tmp_path / "out.csv", stdin=lines)
    assert "line 4: the table has no column for ['n']" in result.err
    assert [row["text"] for row in csv_rows(tmp_path / "out.csv")] == ["a"]
