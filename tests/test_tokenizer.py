import itertools
import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_jax.checkpoint import merges
from gpt2_jax.checkpoint.hub import find_folder
from gpt2_jax.checkpoint.vocabulary import read_tokenizer
from gpt2_jax.tokenizer import MAX_WHITESPACE_RUN, AddedToken, Tokenizer
from tests.checkpoints import FLAX, SHARDED, SINGLE, copy_of, read_json, update_json

BYTES = {bytes([byte]): byte for byte in range(256)}
TINY = read_tokenizer(SHARDED)


def test_golden_ids(real_lm, golden):
    for case in golden["tokenize"]:
        assert real_lm.tokenizer.encode(case["text"]) == case["ids"]
        assert real_lm.tokenizer.decode(case["ids"]) == case["text"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text() | st.sampled_from(["<pad>", " the", "\0", "\r\n", "  "])).map("".join), st.booleans())
def test_any_text_comes_back(text, special):
    assert TINY.decode(TINY.encode(text, special=special)) == text


def test_merges_apply_in_their_own_order_not_that_of_the_ids():
    vocab = BYTES | {b"ab": 256, b"bc": 257}
    assert Tokenizer(vocab, [b"ab", b"bc"]).encode("abc") == [256, ord("c")]
    assert Tokenizer(vocab, [b"bc", b"ab"]).encode("abc") == [ord("a"), 257]


def merged_by_pairs(text, pairs):
    """BPE as transformers defines it."""
    parts = [bytes([byte]) for byte in text]
    while found := [(pairs.index(pair), at) for at, pair in enumerate(itertools.pairwise(parts)) if pair in pairs]:
        at = min(found)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


def test_merges_in_any_order_join_only_the_pairs_that_are_listed():
    rng = random.Random(0)
    for _ in range(100):
        tokens, pairs = [b"a", b"b", b"c"], []
        for _ in range(12):
            pairs.append(pair := (rng.choice(tokens), rng.choice(tokens[:6])))
            tokens.append(b"".join(pair))
        pairs = rng.sample(sorted(set(pairs)), len(set(pairs)))
        tokenizer = Tokenizer({token: id for id, token in enumerate(tokens)}, merges.reachable_tokens(pairs))
        for text in (b"".join(rng.sample(tokens, count)) for count in (1, 2, 3) * 5):
            assert list(map(tokenizer.token_bytes, tokenizer.encode(text.decode()))) == merged_by_pairs(text, pairs)


def test_gpt2s_own_merges_all_apply(real_lm, gpt2_source, monkeypatch):
    monkeypatch.setattr(merges, "_GPT2_SHA256", "")
    assert read_tokenizer(find_folder(gpt2_source, None)).merges == real_lm.tokenizer.merges


def test_normalized_tokens_take_only_what_the_others_leave():
    tokenizer = Tokenizer(BYTES, added=[AddedToken(256, "<s>"), AddedToken(257, " <", normalized=True)])
    assert tokenizer.encode(" <s> <") == [ord(" "), 256, 257]


def test_ids_that_spell_nothing():
    tokenizer = Tokenizer({b"a": 0, b"b": 2}, added=[AddedToken(4, "<s>")])
    assert (tokenizer.unused_ids(7), tokenizer.unused_ids(3)) == ([1, 3, 5, 6], [1])


def test_only_special_tokens_can_be_switched_off():
    tokenizer = Tokenizer(BYTES, added=[AddedToken(256, "<s>", special=True), AddedToken(257, "JAX")])
    assert tokenizer.encode("<s>JAX") == [256, 257]
    assert tokenizer.encode("<s>JAX", special=False) == [*b"<s>", 257]


@pytest.mark.parametrize(
    ("flags", "text", "ids"),
    [
        ({}, "a xx b", [*b"a ", 257, *b" b"]),
        ({"lstrip": True}, "a  x b", [*b"a", 256, *b" b"]),
        ({"rstrip": True}, "a x \u3000\x1c", [*b"a ", 256, 0x1C]),
        ({"single_word": True}, "ax x.", [*b"ax ", 256, *b"."]),
    ],
)
def test_added_token_matching(flags, text, ids):
    assert Tokenizer(BYTES, added=[AddedToken(256, "x", **flags), AddedToken(257, "xx")]).encode(text) == ids


def test_prefix_space():
    tokenizer = Tokenizer(BYTES, add_prefix_space=True)
    assert [tokenizer.encode(text) for text in ("a", " a", "")] == [[*b" a"], [*b" a"], []]


def test_half_a_character_keeps_its_bytes():
    first = TINY.encode("🙂")[0]
    assert (TINY.token_bytes(first), TINY.decode([first])) == (b"\xf0", "\ufffd")


def test_the_longest_run_of_spaces():
    assert TINY.encode(" " * MAX_WHITESPACE_RUN + "!") == TINY.encode(" ") * MAX_WHITESPACE_RUN + TINY.encode("!")


@pytest.mark.parametrize("unit", ["the", " the", "<pad>"], ids=["one word", "words", "added tokens"])
def test_ten_times_the_text_takes_ten_times_the_memory(unit):
    def peak_bytes(count):
        text = unit * count
        tracemalloc.start()
        try:
            assert TINY.encode(text) == TINY.encode(unit) * count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(20_000) < 12 * peak_bytes(2_000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TINY.encode("ab\ud83d"), r"U\+D83D, at character 2"),
        (lambda: TINY.encode("a" + " " * 1_000_000), "500,000 white-space characters in a row, from character 1"),
        (lambda: TINY.encode(b"bytes"), "must be a str, got bytes"),
        (lambda: TINY.decode([291]), "291 is outside the vocabulary: ids run from 0 to 290"),
        (lambda: TINY.decode([-1]), "-1 is outside"),
        (lambda: Tokenizer({b"a": 0}).encode("ab"), "no token for b'b'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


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
    lines = ["#version: 0.2", *map(" ".join, model["merges"]), ""]
    (tmp_path / "merges.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_tokenizer(tmp_path).encode(expected["text"] + "<|endoftext|>") == [*expected["ids"], 0]
    (tmp_path / "merges.txt").write_bytes(b"")
    with pytest.raises(ValueError, match=r"merges\.txt: it is empty"):
        read_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("source", "file", "fields", "text", "ids"),
    [
        (SINGLE, "tokenizer_config.json", {"add_prefix_space": True}, "a", [221, 65]),
        (SINGLE, "tokenizer_config.json", {"add_prefix_space": True, "tokenizer_class": "Other"}, "a", [65]),
        (SINGLE, "tokenizer_config.json", {"added_tokens_decoder": {"290": {"content": "<s>"}}}, "<s>", [290]),
        (SINGLE, "added_tokens.json", {"<s>": 290}, "<s>", [290]),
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
    assert read_tokenizer(folder).encode_prompt(text) == ids


def test_merges_as_strings(tmp_path):
    saved, expected = read_json(SINGLE / "tokenizer.json"), read_json(SINGLE / "expected.json")
    saved["model"]["merges"] = [" ".join(pair) for pair in saved["model"]["merges"]]
    update_json(tmp_path / "tokenizer.json", **saved)
    assert read_tokenizer(tmp_path).encode(expected["text"]) == expected["ids"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "normalizer has type 'Lowercase'"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "pre_tokenizer has type 'Metaspace'"),
        ({"model": {"type": "WordPiece"}}, "model has type 'WordPiece'"),
        ({"model": {"vocab": {"a": 0}}}, "has no 'merges'"),
        ({"model": {"vocab": {"a": 0}, "merges": ["a a"]}}, "the merge 'a a'"),
        ({"model": {"vocab": {"a": "0"}, "merges": []}}, "the id of 'a'"),
    ],
)
def test_other_tokenizers_are_refused_by_name(tmp_path, fields, message):
    folder = copy_of(SINGLE, tmp_path)
    update_json(folder / "tokenizer.json", **fields)
    with pytest.raises(ValueError, match=f"tokenizer.json: .*{message}"):
        read_tokenizer(folder)
