import codecs

import pytest

from gpt2_jax.cli.reading import read_prompts, read_text
from gpt2_jax.tokenizer import MAX_PROMPT_CHARACTERS

SAVED_AS = {
    "clean": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.removesuffix("\n").encode(),
    "blank ends": lambda text: f"\n{text}\n\n".encode(),
}
# U+2028 and form feed end a line for str.splitlines, but not in a file.
PROMPTS = [" café 🙂", "a\u2028b\fc "]


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_people_save_them(tmp_path, save):
    (text := tmp_path / "a.txt").write_bytes(save(f"{PROMPTS[0]}\n \n{PROMPTS[1]}\n"))
    (lines := tmp_path / "a.JSONL").write_bytes(save('{"prompt": " café 🙂"}\n\n{"prompt": "a\u2028b\\fc ", "n": 1}\n'))
    assert read_text(None, text) == "\n \n".join(PROMPTS)
    assert read_prompts(text, None) == read_prompts(lines, None) == PROMPTS


def test_files_that_were_joined(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes('{"prompt": "a"}\n'.encode("utf-8-sig") * 2)
    assert read_prompts(path, None) == ["a", "a"]


def test_a_field_makes_any_file_json_lines(tmp_path):
    (path := tmp_path / "a.txt").write_text('{"text": "one\\ntwo"}\n{"text": ""}')
    assert read_prompts(path, "text") == ["one\ntwo", ""]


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
        (b'{"prompt": "b\\ud83d"}', r"the prompt has a surrogate, U\+D83D, at character 1"),
        (b'{"prompt": "%s"}' % (b"b" * (MAX_PROMPT_CHARACTERS + 1)), "the prompt has more than 1,000,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, second_line, cause):
    (path := tmp_path / "a.jsonl").write_bytes(codecs.BOM_UTF8 + b'{"prompt": "a"}\r\n' + second_line)
    with pytest.raises(ValueError, match=f"a.jsonl, line 2: {cause}"):
        read_prompts(path, None)


def test_empty_and_missing_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"cannot read .*a\.txt: No such file"):
        read_prompts(path := tmp_path / "a.txt", None)
    path.write_text("\n\n")
    with pytest.raises(ValueError, match="has no prompts"):
        read_prompts(path, None)
