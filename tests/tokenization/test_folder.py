import json

import pytest

from gpt2_jax.tokenization import TOKENIZER_FILES, Tokenizer, files_to_save, has_tokenizer, read_tokenizer
from tests.checkpoints import FLAX, SHARDED, SINGLE, copy_of, read_json, update_json
from tests.conftest import GOLDEN
from tests.tokenization.kinds import DEFINITIONS, REPORTS, added, library

WORDPIECE = REPORTS / "wordpiece"
TOKENIZER_REPORTS = "chat-template resave-roles wordpiece metaspace normalizer prefix-space-scoring".split()  # noqa: SIM905
FOLDERS = [FLAX, SHARDED, *(REPORTS / name for name in TOKENIZER_REPORTS), *sorted(GOLDEN.glob("families/*"))]


def saved(tokenizer, folder):
    (folder := folder / "saved").mkdir()
    for name, text in files_to_save(tokenizer).items():
        assert name in TOKENIZER_FILES
        (folder / name).write_text(text, encoding="utf-8")
    return folder


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_transformers_ids_before_and_after_a_save(folder, tmp_path):
    expected, tokenizer = read_json(folder / "expected.json"), read_tokenizer(folder)
    again = read_tokenizer(saved(tokenizer, tmp_path))
    assert tokenizer.encode(expected["text"]) == again.encode(expected["text"]) == expected["ids"]
    assert again.fingerprint == tokenizer.fingerprint
    whole = library(read_json(tmp_path / "saved" / "tokenizer.json")).encode(expected["text"]).ids
    assert whole == expected.get("ids_with_special_tokens", expected["ids"])
    if "decoded" in expected:
        assert tokenizer.decode(expected["ids"]) == expected["decoded"]


def test_a_save_keeps_the_roles_and_the_template_but_no_path(tmp_path):
    source = copy_of(REPORTS / "resave-roles", tmp_path)
    update_json(source / "tokenizer_config.json", name_or_path="/home/me", tokenizer_file="/home/me/tokenizer.json")
    expected, files = read_json(source / "expected.json"), files_to_save(read_tokenizer(source))
    assert files["chat_template.jinja"] == expected["chat_template"]
    assert json.loads(files["tokenizer_config.json"])["pad_token"] == expected["pad_token"]
    assert "/home/me" not in files["tokenizer_config.json"]
    config = json.loads(files_to_save(read_tokenizer(WORDPIECE))["tokenizer_config.json"])
    assert all(config[f"{role}_token"] == f"[{role.upper()}]" for role in ("pad", "unk", "sep", "cls", "mask"))


def test_a_folder_that_version_0_1_saved():
    tokenizer, expected = read_tokenizer(GOLDEN / "quantized" / "version-1-int8"), read_json(SINGLE / "expected.json")
    assert tokenizer.encode_prompt(expected["text"] + "<|endoftext|>") == [*expected["ids"], tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("folder", "bos", "eos", "start"),
    [(SINGLE, 0, 0, []), (FLAX, 0, 0, []), (REPORTS / "bos-scoring", 0, 0, [0]), (WORDPIECE, 2, 3, [2])],
)
def test_the_tokens_that_begin_and_end_a_text(folder, bos, eos, start):
    tokenizer = read_tokenizer(folder)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.prompt_start) == (bos, eos, start)


def test_any_post_processor_gives_the_start_of_a_prompt():
    roberta = {"type": "RobertaProcessing", "cls": ["<pad>", 290], "sep": ["<|endoftext|>", 0]}
    roberta |= {"trim_offsets": True, "add_prefix_space": False}
    tokenizer = Tokenizer(DEFINITIONS["byte-level"] | {"post_processor": {"type": "Sequence", "processors": [roberta]}})
    assert tokenizer.encode_prompt("a") == tokenizer.encode_prompt("<pad>a") == [290, 65]


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("added_tokens.json", {"<pad>": 290}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"290": {"content": "<pad>", "normalized": False}}}),
    ],
)
def test_vocab_and_merges_files(tmp_path, file, fields):
    model, expected = read_json(SHARDED / "tokenizer.json")["model"], read_json(SHARDED / "expected.json")
    update_json(tmp_path / "vocab.json", **model["vocab"])
    update_json(tmp_path / file, **fields)
    assert not has_tokenizer(tmp_path)
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    (tmp_path / "merges.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert has_tokenizer(tmp_path)
    assert read_tokenizer(tmp_path).encode(expected["text"] + "<|endoftext|>") == [*expected["ids"], 0]
    (tmp_path / "merges.txt").write_bytes(b"")
    with pytest.raises(ValueError, match=r"merges\.txt: it is empty"):
        read_tokenizer(tmp_path)


def test_qwen2s_vocab_and_merges_split_digits_and_compose_accents(tmp_path):
    update_json(tmp_path / "vocab.json", **{"1": 0, "11": 1, "Ã": 2, "©": 3})
    update_json(tmp_path / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    (tmp_path / "merges.txt").write_text("1 1\n")
    assert read_tokenizer(tmp_path).encode("11e\u0301") == [0, 0, 2, 3]


def test_a_bare_vocab_txt_as_windows_saves_it(tmp_path):
    lines = ["[UNK]", "\u2028", "", "boat ", "##s", "Boat", ""]
    (tmp_path / "vocab.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_tokenizer(tmp_path).encode_prompt("Boats ship") == [3, 4, 0]
    update_json(tmp_path / "tokenizer_config.json", do_lower_case=False)
    assert read_tokenizer(tmp_path).encode("Boats") == [5, 4]


@pytest.mark.parametrize(
    ("source", "file", "fields", "text", "ids"),
    [
        (SINGLE, "tokenizer_config.json", {"add_prefix_space": True}, "a", [221, 65]),
        (SINGLE, "tokenizer_config.json", {"add_prefix_space": True, "tokenizer_class": "Other"}, "a", [65]),
        (SINGLE, "tokenizer_config.json", {"added_tokens_decoder": {"290": {"content": "<s>"}}}, "<s>", [290]),
        (SINGLE, "added_tokens.json", {"<s>": 290}, "<s>", [290]),
        (SINGLE, "added_tokens.json", {"<s>": 300, "two words, 天": 295}, "<s>two words, 天", [300, 295]),
        (FLAX, "added_tokens.json", {"<s>": 293}, "<s>", [28, 83, 30]),  # tokenizer_config.json has its own list
        (SHARDED, "tokenizer_config.json", {"split_special_tokens": True}, "<pad>", [28, 80, 65, 68, 30]),
        (FLAX, "tokenizer_config.json", {"add_bos_token": True}, "a", [0, 65]),
        (FLAX, "tokenizer_config.json", {"add_bos_token": True}, "<|endoftext|>a", [0, 65]),
        (SINGLE, "special_tokens_map.json", {"cls_token": {"content": "a", "lstrip": True}}, " a", [65]),
        (SINGLE, "tokenizer_config.json", {"extra_special_tokens": ["h"]}, "the", [84, 72, 69]),
        (FLAX, "special_tokens_map.json", {"cls_token": "h"}, "the", [258]),
    ],
)
def test_the_files_beside_the_vocabulary(tmp_path, source, file, fields, text, ids):
    folder = copy_of(source, tmp_path)
    update_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    update_json(folder / file, **fields)
    tokenizer = read_tokenizer(folder)
    assert tokenizer.encode_prompt(text) == read_tokenizer(saved(tokenizer, tmp_path)).encode_prompt(text) == ids


@pytest.mark.parametrize(
    ("source", "file", "fields", "message"),
    [
        (SINGLE, "added_tokens.json", {"<s>": 10**9}, "added_tokens.json: the id of '<s>' .* to 2,000,000"),
        (SINGLE, "added_tokens.json", {"<s>": 65}, "'<s>' has the id 65 of 'a'"),
        (SINGLE, "tokenizer.json", {"added_tokens": [added(290, "")]}, "tokenizer.json: .* non-empty string"),
        (SINGLE, "tokenizer.json", {"normalizer": {"type": "Unheard"}}, "tokenizer.json: the tokenizers library"),
        (SINGLE, "tokenizer.json", {"model": {"vocab": {"a": 1}, "merges": ["a a"]}}, "tokenizer.json: the tokenizers"),
        (SINGLE, "tokenizer.json", {"model": {"vocab": {"a": "0"}, "merges": []}}, "tokenizer.json: the id of 'a'"),
        (SINGLE, "tokenizer_config.json", {"chat_template": 3}, "tokenizer_config.json: "),
        (WORDPIECE, "tokenizer_config.json", {"tokenizer_class": "PhobertTokenizer"}, "vocab.txt: .*PhobertTokenizer"),
        (WORDPIECE, "tokenizer_config.json", {"unk_token": "<unk>"}, "vocab.txt: it has no line <unk>"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, source, file, fields, message):
    update_json(copy_of(source, tmp_path) / file, **fields)
    with pytest.raises(ValueError, match=message):
        read_tokenizer(tmp_path / "checkpoint")
