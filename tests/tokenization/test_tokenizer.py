import json
import pickle
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_jax.tokenization import Tokenizer, byte_tokenizer, pieces
from gpt2_jax.tokenization.encoders import is_gpt2
from gpt2_jax.tokenization.tokenizer import MAX_WHITESPACE_RUN
from tests.tokenization.kinds import DEFINITIONS, KINDS, added, library

TINY = KINDS["byte-level"]
WORDS = ["the", " the", " boats", "Boat", "s", " ", "  ", "\n", "\r\n", "\0", ", ", "'s", "0000", "12", "é", "e\u0301"]
WORDS += ["天", "🙂", "\uff46", "<pad>", "</s>", "<|endoftext|>", " [SEP] ", "JAX", "-----"]
each_kind = pytest.mark.parametrize("kind", KINDS)


def texts(count, words, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(WORDS, k=rng.randint(1, words))) for _ in range(count)]


def spelled(tokenizer, ids):
    return b"".join(map(tokenizer.token_bytes, ids)).decode()


def with_added(*tokens):
    return Tokenizer(json.loads(byte_tokenizer().json) | {"added_tokens": tokens})


def test_golden_ids(real_lm, golden):
    for case in golden["tokenize"]:
        assert real_lm.tokenizer.encode(case["text"]) == case["ids"]
        assert real_lm.tokenizer.decode(case["ids"]) == case["text"]


def test_tiktoken_runs_only_where_it_gives_the_librarys_ids(real_lm):
    gpt2 = json.loads(real_lm.tokenizer.json)
    assert is_gpt2(gpt2)
    padded = gpt2 | {"added_tokens": [*gpt2["added_tokens"], added(50257, "<pad>", special=True)]}
    assert is_gpt2(padded)
    ours, theirs = Tokenizer(padded), library(padded)
    for text in texts(200, 12):
        assert ours.encode(text) == theirs.encode(text).ids
        assert ours.special_ids.isdisjoint(ours.encode(text, special=False))
    for change in [
        {"normalizer": {"type": "NFKC"}},
        {"pre_tokenizer": gpt2["pre_tokenizer"] | {"add_prefix_space": True}},
        {"pre_tokenizer": gpt2["pre_tokenizer"] | {"use_regex": False}},
        {"post_processor": {"type": "RobertaProcessing", "cls": ["!", 0], "sep": ["!", 0]}},
        {"added_tokens": [added(50256, "<|endoftext|>", special=True, lstrip=True)]},
        {"model": gpt2["model"] | {"merges": gpt2["model"]["merges"][::-1]}},
        {"model": gpt2["model"] | {"vocab": gpt2["model"]["vocab"] | {"!": 1, '"': 0}}},
    ]:
        assert not is_gpt2(gpt2 | change)


@each_kind
def test_ids_are_the_librarys(kind):
    theirs = library(DEFINITIONS[kind])
    for text in texts(100, 8):
        assert KINDS[kind].encode(text) == theirs.encode(text, add_special_tokens=False).ids


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text() | st.sampled_from(["<pad>", " the", "\0", "\r\n", "  "])).map("".join), st.booleans())
def test_any_text_comes_back(text, special):
    assert TINY.decode(TINY.encode(text, special=special)) == text


@each_kind
def test_tokens_bytes_are_what_they_add_to_the_text_before_them(kind):
    tokenizer, theirs = KINDS[kind], library(DEFINITIONS[kind])
    prompt = tokenizer.encode("the boat")
    for ids in map(tokenizer.encode, texts(100, 8)):
        whole = theirs.decode(prompt + ids, skip_special_tokens=False)
        assert tokenizer.decode(prompt + ids) == whole == tokenizer.decode(prompt) + spelled(tokenizer, ids)


def test_a_word_that_ends_in_a_suffix_is_followed_by_a_space():
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "a</w>": 2}, "merges": [], "end_of_word_suffix": "</w>"}
    parts = {"pre_tokenizer": {"type": "Whitespace"}, "decoder": {"type": "BPEDecoder", "suffix": "</w>"}}
    tokenizer = Tokenizer({"version": "1.0", "model": model, **parts})
    assert [tokenizer.token_bytes(id) for id in tokenizer.encode("ba a")] == [b"b", b"a ", b"a "]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "wordpiece"])
@pytest.mark.parametrize("text", ["the", " the boats", ", the", "12", "he the", ""])
def test_a_continuation_gains_no_space_and_loses_none(kind, text):
    assert spelled(KINDS[kind], KINDS[kind].encode(text, continuation=True)) == text


def test_wordpiece_continues_with_whole_words():
    tokenizer = KINDS["wordpiece"]
    for text in ("boats", " boats", "天", ", the", " "):
        assert tokenizer.encode(text, continuation=True) == tokenizer.encode(text)


@each_kind
def test_special_tokens_can_stay_plain_text(kind):
    tokenizer = KINDS[kind]
    text = "the </s><pad><|endoftext|></S> boat"
    assert tokenizer.special_ids & set(tokenizer.encode(text))
    assert tokenizer.special_ids.isdisjoint(ids := tokenizer.encode(text, special=False))
    assert "".join(tokenizer.decode(ids).lower().split()) == "".join(text.lower().split())


def test_only_special_tokens_can_be_switched_off():
    tokenizer = with_added(added(ord("!"), "!", special=True), added(256, "<s>", special=True), added(257, "JAX"))
    assert tokenizer.encode("<s>JAX!") == [256, 257, ord("!")]
    assert tokenizer.encode("<s>JAX!", special=False) == [*b"<s>", 257, ord("!")]


@pytest.mark.parametrize(
    ("flags", "text", "ids"),
    [
        ({}, "a xyz b", [*b"a ", 257, *b" b"]),
        ({"lstrip": True}, "a  xy b", [*b"a", 256, *b" b"]),
        ({"rstrip": True}, "a xy \u3000\x1c", [*b"a ", 256, 0x1C]),
        ({"single_word": True}, "axy xy.", [*b"axy ", 256, *b"."]),
    ],
)
def test_added_token_matching(flags, text, ids):
    assert with_added(added(256, "xy", **flags), added(257, "xyz")).encode(text) == ids


def test_merges_apply_in_their_own_order_not_that_of_the_ids():
    vocab, merges = {b"a": 0, b"b": 1, b"c": 2, b"ab": 3, b"bc": 4}, [(b"a", b"b"), (b"b", b"c")]
    assert byte_tokenizer(vocab, merges).encode("abc") == [3, 2]
    assert byte_tokenizer(vocab, merges[::-1]).encode("abc") == [0, 4]


def test_ignore_merges_takes_a_whole_word_and_no_part_of_one():
    tokenizer = KINDS["ignore_merges"]
    assert tokenizer.encode(" boats") == [290] and 290 not in tokenizer.encode(" boatswain")


def test_truncation_padding_and_dropout_are_off():
    definition = DEFINITIONS["byte-level"]
    padding = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 290, "pad_type_id": 0, "pad_token": "<pad>"}
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    changes = {"padding": padding, "truncation": truncation, "model": definition["model"] | {"dropout": 0.9}}
    assert Tokenizer(definition | changes).encode_prompt("the lazy fox") == TINY.encode("the lazy fox")


def test_ids_that_spell_nothing():
    tokenizer = byte_tokenizer({b"a": 0, b"b": 2}, special={"<s>": 4})
    assert (tokenizer.unused_ids(7), tokenizer.unused_ids(3)) == ([1, 3, 5, 6], [1])
    assert tokenizer.encode("b<s>") == [2, 4] and tokenizer.decode(np.arange(5)) == "ab<s>"


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
def test_half_a_character_keeps_its_bytes(kind):
    first = KINDS[kind].encode("🙂")[-4]
    assert (KINDS[kind].token_bytes(first), KINDS[kind].decode([first])) == (b"\xf0", "\ufffd")


def test_the_longest_run_of_spaces(real_lm):
    encode = real_lm.tokenizer.encode
    assert encode(" " * MAX_WHITESPACE_RUN + "!") == encode(" ") * (MAX_WHITESPACE_RUN - 1) + encode(" !")


def test_the_fingerprint_tells_tokenizers_apart_and_survives_a_copy():
    tokenizers = [*KINDS.values(), Tokenizer(DEFINITIONS["byte-level"], {"split_special_tokens": True})]
    assert len({tokenizer.fingerprint for tokenizer in tokenizers}) == len(tokenizers)
    copy = pickle.loads(pickle.dumps(TINY))
    assert (copy.fingerprint, copy.encode("the<pad>")) == (TINY.fingerprint, TINY.encode("the<pad>"))


@each_kind
def test_pieces_have_the_ids_of_the_whole_and_a_bounded_size(kind, monkeypatch):
    monkeypatch.setattr(pieces, "CHARACTERS_AT_ONCE", 701)
    monkeypatch.setattr(pieces, "OVERLAP", 256)
    runs = [f"x{unit * (3000 // len(unit))}y" for unit in ("a", "-", "0", "the", "天", "</s>", "<pad>", "\n", " ")]
    if kind == "stripping tokens":
        runs.append("a [SEP] " * 400)
    for index, text in enumerate([*texts(6, 2000), *runs]):
        step, special = (1, 97, 10**6)[index % 3], bool(index % 2)
        parts = (text[start : start + step] for start in range(0, len(text), step))
        got = list(KINDS[kind].encode_pieces(parts, special=special))
        assert np.concatenate(got).tolist() == KINDS[kind].encode(text, special=special)
        assert max(map(len, got)) <= 3 * 2 * 701  # up to three bytes a character, and a part on top of the limit
    assert list(KINDS[kind].encode_pieces(["", ""])) == []


def test_pieces_that_cannot_be_exact_are_refused():
    text = "a" + " " * (pieces.CHARACTERS_AT_ONCE + 10) + "[SEP]"  # which takes in all the spaces before it
    with pytest.raises(ValueError, match="cannot be tokenised in pieces"):
        list(KINDS["stripping tokens"].encode_pieces([text]))


@pytest.mark.parametrize(("kind", "unit"), [("byte-level", "the"), ("byte-level", " the"), ("wordpiece", "unknown")])
def test_ten_times_the_text_takes_no_more_memory_in_pieces(kind, unit, monkeypatch):
    monkeypatch.setattr(pieces, "CHARACTERS_AT_ONCE", 8192)

    def peak_bytes(count):
        expected = len(KINDS[kind].encode(unit * 1000 * count))
        tracemalloc.start()
        try:
            assert sum(map(len, KINDS[kind].encode_pieces([unit * 1000] * count))) == expected
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(100) < 1.5 * peak_bytes(10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TINY.encode("ab\ud83d"), r"U\+D83D, at character 2"),
        (lambda: list(TINY.encode_pieces(["ab", "c\ud83d"])), r"U\+D83D, at character 3"),
        (lambda: TINY.encode("a" + " " * 1_000_000), "500,000 white-space characters in a row, from character 1"),
        (lambda: TINY.encode(b"bytes"), "must be a str, got bytes"),
        (lambda: TINY.decode([291]), "291 is outside the vocabulary: ids run from 0 to 290"),
        (lambda: KINDS["wordpiece"].decode([-1]), "-1 is outside"),
        (lambda: byte_tokenizer({b"a": 0}).encode("ab"), "no token for 'b'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
