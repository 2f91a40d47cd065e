import csv
import gzip
import io
import json
import tracemalloc

import pytest

from gpt2_jax.data.records import read_texts
from tests.data.test_text import SAVED_AS

ROWS = [{"id": "1", "text": 'who said "go"?\n\nthe gulls, all;\tof them'}, {"id": "2", "text": " café 🙂 "}]


def table(delimiter):
    writer = csv.DictWriter(file := io.StringIO(), list(ROWS[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return file.getvalue()


FILES = {
    "a.csv": (table(","), [2, 5]),
    "semicolons.CSV": (table(";"), [2, 5]),
    "a.tsv": (table("\t"), [2, 5]),
    "a.json": (json.dumps(ROWS, indent=1) + "\n", [2, 6]),
    "one-line.json": (json.dumps(ROWS), [1, 1]),
    "lines.json": ("\n".join(map(json.dumps, ROWS)), [1, 2]),
    "a.jsonl": ("\n\n".join(map(json.dumps, ROWS)), [1, 3]),
}


def read(folder, name, content, field=None):
    (path := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_texts(path, field, "text"))


@pytest.mark.parametrize("name", FILES)
def test_each_kind_as_people_save_it(tmp_path, name):
    content, lines = FILES[name]
    assert [record.line for record in read(tmp_path, name, content)] == lines
    for save in SAVED_AS.values():
        for found in read(tmp_path, name, save(content)), read(tmp_path, f"{name}.gz", gzip.compress(save(content))):
            assert [(record.fields, record.text) for record in found] == [(row, row["text"]) for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.csv", "id, Text ,note,,\n1,a,x,,\n,,,,\n2,b\n", None),
        ("a.csv", ",sentence\n0,a\n1,b\n", None),
        ("a.csv", "text,my words\nx,a\ny,b\n", "my words"),
        ("a.csv", 'id, text\n1, a\n2, "b"', None),
        ("a.csv", "sep=;\nid;text\n1;a\n2;b", None),
        ("a.tsv", "id,text\n1,a\n2,b", None),
        ("a.json", '["a", "b"]', None),
        ("a.jsonl", '[{"text": "a"},\n{"text": "b"}]', None),
        ("a.jsonl", '{"n": 1, "body": "a"}\n{"body": "b", "n": 2}', None),
    ],
)
def test_the_field_with_the_text(tmp_path, name, content, field):
    assert [record.text for record in read(tmp_path, name, content, field)] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,title,body\n1,,b\n", r"several text fields, \['title', 'body'\]: choose one with --field"),
        ("a.csv", "when is the ferry?\nat seven\n", r"line 2: no field 'text', only \['when is the ferry\?'\]"),
        ("a.csv", 'text\n"a\nb"\nc, d\n', "line 4: 2 cells, but the header is"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3: cannot read this row"),
        ("a.csv", "id,completion\n1,b\n", "line 2: no field 'text'"),
        ("a.csv", "text,text\na,b\n", "line 1: the header.*has a name twice"),
        ("a.csv", "text\na\ncafé\n".encode("cp1252"), "line 3: not UTF-8"),
        ("a.json", '\n[{"text": "a"},\n{"text":\nb}]', "line 4: not JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: not JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: not JSON"),
        ("a.json", '[{"text": "a"},\n3]', "line 2: expected an object"),
        ("a.jsonl", '{"id": "a"}\n{"id": "b", "text": "c"}', "line 2: its fields.*differ"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n')[:-9], "not a whole gzip file"),
        ("a.csv.gz", "text\na\n", "not a whole gzip file"),
        ("a.bin", "text", "token ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        [record.text for record in read(tmp_path, name, content)]


def test_reading_goes_on_past_a_bad_line(tmp_path):
    bad, not_text, good = read(tmp_path, "a.jsonl", b'{"text"\n{"text": "\xe9"}\n{"text": "a"}')
    assert good.text == "a" and "line 1: not JSON" in str(bad.content) and "line 2: not UTF-8" in str(not_text.content)


def test_a_folder_has_a_record_in_each_text_file(tmp_path):
    files = {"b.txt": "two\nlines\n", "a/c.md": "one", "empty.txt": "\n", ".git/config": "no", ".DS_Store": "\0"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    found = [record.fields for record in read_texts(tmp_path, None, "text")]
    assert found == [{"file": "a/c.md", "text": "one"}, {"file": "b.txt", "text": "two\nlines"}]
    (tmp_path / "index.csv").touch()
    with pytest.raises(ValueError, match=r"several kinds.*index\.csv"):
        next(read_texts(tmp_path, None, "text"))


@pytest.mark.parametrize(
    ("name", "header", "row"), [("a.csv", "text\n", "{}\n"), ("a.jsonl", "", '{{"text": "{}"}}\n')]
)
def test_a_table_is_never_held_whole(tmp_path, name, header, row):
    (path := tmp_path / name).write_text(header + row.format("word " * 1000) * 1000)
    tracemalloc.start()
    length, (_, peak) = sum(len(r.text) for r in read_texts(path, None, "text")), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert length == 5_000_000 and peak < 500_000


def test_a_cell_may_be_long(tmp_path):
    assert len(read(tmp_path, "a.csv", "text\n" + "a" * 200_000)[0].text) == 200_000
