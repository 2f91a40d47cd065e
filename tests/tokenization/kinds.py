"""A tiny tokenizer of each kind that checkpoints come with."""

import json
import string

import tokenizers

from gpt2_jax.tokenization import Tokenizer, read_tokenizer
from tests.checkpoints import FLAX, SHARDED, read_json
from tests.conftest import GOLDEN

REPORTS = GOLDEN / "reports"
_LETTERS = [*string.ascii_letters, *string.digits, *".,<>/|_-"]
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}


def added(id, content, **options):
    flags = dict.fromkeys(["special", "single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": id, "content": content, **flags, **options}


def numbered(tokens):
    return {token: id for id, token in enumerate(tokens)}


def library(definition):
    """The tokenizers library on its own: what the ids are held to."""
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _llama3():
    """Its own pattern, which takes digits in threes, and a word that no merge makes."""
    definition = read_json(SHARDED / "tokenizer.json")
    pattern = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    steps = [split, definition["pre_tokenizer"] | {"use_regex": False}]
    definition["model"]["vocab"] |= {"Ġboats": 290, "000": 291}
    definition["model"]["ignore_merges"] = True
    definition["added_tokens"] = [added(0, "<|endoftext|>", special=True), added(292, "</s>", special=True)]
    return definition | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _sentencepiece(**parts):
    """Llama 2's: no splitting into words, and a token for each byte of any other character."""
    merges = ["▁ ▁", "▁ t", "h e", "▁t he", "▁▁ ▁▁", "- -", "-- --", "a a"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *_LETTERS]
    vocab = numbered([*tokens, *(merge.replace(" ", "") for merge in merges)])
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return {
        "version": "1.0",
        "added_tokens": [added(id, token, special=True) for id, token in enumerate(tokens[:3])],
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": "<unk>", "byte_fallback": True},
        **parts,
    }


def _unigram():
    """T5's. Its model would find "</s>" in plain text."""
    words = [["▁the", -2.0], ["▁boat", -3.0], ["he", -3.0], *([letter, -4.0] for letter in ["▁", *_LETTERS])]
    return {
        "version": "1.0",
        "added_tokens": [added(0, "</s>", special=True), added(1, "<unk>", special=True)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, _METASPACE]},
        "decoder": _METASPACE,
        "model": {"type": "Unigram", "unk_id": 1, "vocab": [["</s>", 0.0], ["<unk>", 0.0], *words]},
    }


def _wordpiece():
    definition = json.loads(read_tokenizer(REPORTS / "wordpiece").json)
    vocab = definition["model"]["vocab"]
    tokens = dict.fromkeys([*vocab, "the", *_LETTERS, *(f"##{letter}" for letter in _LETTERS), "</s>"])
    definition["model"]["vocab"] = numbered(tokens)
    definition["added_tokens"].append(added(len(tokens) - 1, "</s>", special=True, normalized=True))
    return definition


_PREPEND = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
DEFINITIONS = {
    "byte-level": read_json(SHARDED / "tokenizer.json"),
    "stripping tokens": json.loads(read_tokenizer(FLAX).json),
    "prefix space": read_json(REPORTS / "prefix-space-scoring" / "tokenizer.json"),
    "normalizer": read_json(REPORTS / "normalizer" / "tokenizer.json"),
    "ignore_merges": _llama3(),
    "prepending normalizer": _sentencepiece(normalizer={"type": "Sequence", "normalizers": _PREPEND}),
    "metaspace": _sentencepiece(pre_tokenizer=_METASPACE | {"prepend_scheme": "first", "split": False}),
    "unigram": _unigram(),
    "wordpiece": _wordpiece(),
}
KINDS = {name: Tokenizer(definition) for name, definition in DEFINITIONS.items()}
