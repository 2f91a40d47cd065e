import codecs
import tracemalloc

import pytest

from gpt2_jax.data import text
from gpt2_jax.data.records import read_texts
from gpt2_jax.data.text import read_text

SAVED_AS = {
    "clean": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.removesuffix("\n").encode(),
    "blank ends": lambda text: f"\n\n\n{text}\n\n\n".encode(),
}
# U+2028 and form feed end a line for str.splitlines, but not in a file.
PROMPTS = [" café 🙂", "a\u2028b\fc "]


def records(path, field=None):
    return [record.text for record in read_texts(path, field, "prompt")]


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("part", [1, 2, 3, 1000])
def test_files_as_people_save_them_wherever_the_parts_end(tmp_path, monkeypatch, save, part):
    monkeypatch.setattr(text, "_PART_CHARACTERS", part)
    (plain := tmp_path / "a.txt").write_bytes(save(f"{PROMPTS[0]}\n\n\n \n{PROMPTS[1]}\n"))
    (lines := tmp_path / "a.JSONL").write_bytes(save('{"prompt": " café 🙂"}\n\n{"prompt": "a\u2028b\\fc ", "n": 1}\n'))
    assert "".join(read_text(plain)) == "\n\n\n \n".join(PROMPTS)
    assert records(plain) == records(lines) == PROMPTS
    first, second = (record.line for record in read_texts(plain, None, "prompt"))
    assert second - first == 4


def test_files_that_were_joined(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes('{"prompt": "a"}\n'.encode("utf-8-sig") * 2)
    assert records(path) == ["a", "a"]


def test_a_field_makes_any_file_json_lines(tmp_path):
    (path := tmp_path / "a.txt").write_text('{"text": "one\\ntwo"}\n{"text": ""}')
    assert records(path, "text") == ["one\ntwo", ""]


@pytest.mark.parametrize(
    ("second_line", "cause"),
    [
        ('{"prompt": "café"}'.encode("cp1252"), r"not UTF-8 text \(byte 0xe9\)"),
        ('{"prompt": "b"}'.encode("utf-16-le"), r"not UTF-8 text \(byte 0x00\)"),
        (b'{"text": "b"}', r"no field 'prompt', only \['text'\].*--field"),
        (b'{"prompt": null}', "'prompt' must be a string, got null"),
        (b'{"prompt": "b",', "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'["b"]', "expected an object"),
        (b'{"prompt": "b\\ud83d"}', "'prompt' has half of a surrogate pair"),
        (b"b" * 200_001, "more than 200,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, monkeypatch, second_line, cause):
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 200_000)
    (path := tmp_path / "a.jsonl").write_bytes(codecs.BOM_UTF8 + b'{"prompt": "a"}\r\n' + second_line)
    with pytest.raises(ValueError, match=f"a.jsonl, line 2: {cause}"):
        records(path)


def test_a_missing_file_is_refused_before_its_text_is_wanted(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"cannot read .*a\.txt: No such file"):
        read_text(tmp_path / "a.txt")


def test_a_text_on_one_line_is_never_held_whole(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"word " * 1_000_000)
    tracemalloc.start()
    length, (_, peak) = sum(map(len, read_text(path))), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert length == 5_000_000 and peak < 1_000_000
