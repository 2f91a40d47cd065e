"""A tokenizer's files. Each version of transformers saved other ones: we read them all, and write today's."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gpt2_jax.files import read_json, read_optional_json, reading
from gpt2_jax.tokenization.definition import (
    END_OF_TEXT,
    Definition,
    added_token,
    byte_level_bpe,
    vocabulary,
    with_added_in_vocabulary,
)
from gpt2_jax.tokenization.tokenizer import Tokenizer

# The files that may hold the vocabulary. The first set that a folder has is the one that counts.
_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("vocab.txt",))
TOKENIZER_FILES = (
    *(name for names in _VOCABULARIES for name in names),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)

# What transformers' classes supply in code, and so their older files leave out.
_GPT2_ROLES = dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT)
_BERT_ROLES = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Settings that the saved tokenizer.json takes over, or that name code and paths on the machine of an earlier save.
_NOT_SAVED = ("added_tokens_decoder", "add_bos_token", "add_eos_token", "auto_map", "name_or_path", "_file")


def has_tokenizer(folder: Path) -> bool:
    return bool(_vocabulary_files(folder))


def read_tokenizer(folder: Path, *, split_special_tokens: bool | None = None) -> Tokenizer:
    """`split_special_tokens`, unless it is None, replaces the saved setting."""
    if not (files := _vocabulary_files(folder)):
        raise FileNotFoundError(f"{folder} has no tokenizer.json, vocab.json with merges.txt, or vocab.txt")
    config = _read_config(folder)
    if split_special_tokens is not None:
        config["split_special_tokens"] = split_special_tokens
    kind = str(config.get("tokenizer_class") or ("Bert" if files[0].name == "vocab.txt" else "GPT2"))
    kind = kind.removesuffix("Fast").removesuffix("Tokenizer")

    read = {"tokenizer.json": _read_whole, "vocab.json": _read_bpe, "vocab.txt": _read_wordpiece}[files[0].name]
    definition = read(files[0], kind, config)
    with reading(files[0]):
        vocab = vocabulary(definition)
        listed = {token["content"]: added_token(token["id"], token) for token in definition.get("added_tokens", ())}
    is_wordpiece = "max_input_chars_per_word" in definition["model"]  # Old files name no type.
    roles = _BERT_ROLES if is_wordpiece else _GPT2_ROLES if kind == "GPT2" else {}
    defaults = {role: token for role, token in roles.items() if token in vocab or token in listed}
    config = defaults | config
    definition["added_tokens"] = _read_added_tokens(folder, config, vocab, listed)
    # A role may come with its token's options, which are now in the definition.
    config |= {name: token["content"] for name, token in _special_tokens(config) if name.endswith("_token")}

    new_ids = [token["id"] for token in definition["added_tokens"] if token["content"] not in vocab]
    if new_ids != list(range(len(vocab), len(vocab) + len(new_ids))):
        definition = with_added_in_vocabulary(definition)
    if files[0].name != "tokenizer.json":
        definition["post_processor"] = _post_processor(definition, config)
    with reading(files[-1]):
        return Tokenizer(definition, config)


def files_to_save(tokenizer: Tokenizer) -> dict[str, str]:
    """Each file's text, by its name."""
    config = {name: value for name, value in tokenizer.config.items() if not name.endswith(_NOT_SAVED)}
    config |= {
        # This class takes tokenizer.json as it is. The others rebuild parts of it, which can change the ids.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": tokenizer.split_special_tokens,
    }
    files = {"tokenizer.json": tokenizer.json}
    if isinstance(config.get("chat_template"), str):
        files["chat_template.jinja"] = config.pop("chat_template")
    return files | {"tokenizer_config.json": json.dumps(config, indent=2, sort_keys=True) + "\n"}


def _vocabulary_files(folder: Path) -> list[Path]:
    sets = ([folder / name for name in names] for names in _VOCABULARIES)
    return next((files for files in sets if all(file.is_file() for file in files)), [])


def _read_config(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with the settings that have files of their own."""
    with reading(path := folder / "tokenizer_config.json"):
        config = read_optional_json(path)
        if not isinstance(template := config.get("chat_template"), str | None):
            config["chat_template"] = [{"name": named["name"], "template": named["template"]} for named in template]
    if "added_tokens_decoder" not in config:  # which replaced this file and added_tokens.json
        with reading(path := folder / "special_tokens_map.json"):
            config |= read_optional_json(path)
    if (path := folder / "chat_template.jinja").is_file():
        with reading(path):
            config["chat_template"] = path.read_text(encoding="utf-8-sig")
    return config


def _read_whole(path: Path, kind: str, config: Mapping[str, Any]) -> Definition:
    with reading(path):
        definition = read_json(path)
        splitter = definition.get("pre_tokenizer") or {}
        # transformers' GPT2Tokenizer takes this setting from its config, whatever tokenizer.json says.
        if kind == "GPT2" and splitter.get("type") == "ByteLevel" and "add_prefix_space" in config:
            splitter["add_prefix_space"] = bool(config["add_prefix_space"])
    return definition


def _read_bpe(path: Path, kind: str, config: Mapping[str, Any]) -> Definition:
    with reading(path):
        vocab = read_json(path)
    with reading(path := path.with_name("merges.txt")):
        if not (lines := path.read_text(encoding="utf-8-sig").splitlines()):
            raise ValueError("it is empty: copy or download it again")
        merges = [" ".join(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    definition = byte_level_bpe(vocab, merges)
    splitter = definition["pre_tokenizer"] | {"add_prefix_space": bool(config.get("add_prefix_space"))}
    if kind == "Qwen2":
        split = {"type": "Split", "pattern": {"Regex": _QWEN2_PATTERN}, "behavior": "Isolated", "invert": False}
        splitter = {"type": "Sequence", "pretokenizers": [split, splitter | {"use_regex": False}]}
        definition["normalizer"] = {"type": "NFC"}
    return definition | {"pre_tokenizer": splitter}


def _read_wordpiece(path: Path, kind: str, config: Mapping[str, Any]) -> Definition:
    """vocab.txt has a token on each line, and a token's id is the number of its line."""
    with reading(path):
        if kind not in ("Bert", "DistilBert", "Electra"):
            raise ValueError(f"it is for a {kind}Tokenizer, which is not BERT's: save that one as tokenizer.json")
        # Not splitlines, which also breaks at U+2028: Chinese vocabularies have that as a token.
        lines = [line.strip(" \t") for line in path.read_text(encoding="utf-8-sig").split("\n")]
        vocab = {token: id for id, token in enumerate(lines) if token}
        unknown = dict(_special_tokens(config)).get("unk_token", {"content": "[UNK]"})["content"]
        if unknown not in vocab:
            raise ValueError(
                f"it has no line {unknown}, and so is not a WordPiece vocabulary with a token on each line"
            )
    return {
        "version": "1.0",
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocab,
        },
    }


def _read_added_tokens(
    folder: Path, config: Mapping[str, Any], vocab: Mapping[str, int], listed: Mapping[str, dict[str, Any]]
) -> list[dict[str, Any]]:
    """Those `listed` in tokenizer.json, and those in the other files, in the order of their ids."""
    with reading(path := folder / "added_tokens.json"):
        ids = {} if "added_tokens_decoder" in config else read_optional_json(path)
        added = {content: added_token(id, {"content": content}) for content, id in ids.items()}
    with reading(folder / "tokenizer_config.json"):
        special = {END_OF_TEXT: {"content": END_OF_TEXT}} | {
            token["content"]: token for _, token in _special_tokens(config)
        }
        for content, fields in special.items():
            if (id := ids.get(content, vocab.get(content))) is not None:
                added[content] = added_token(id, fields | {"special": True})
        added |= listed
        for id, fields in config.get("added_tokens_decoder", {}).items():
            added[fields["content"]] = added_token(int(id), fields)

    spellings = {id: spelling for spelling, id in vocab.items()}
    for content, token in added.items():
        token |= {"id": vocab.get(content, token["id"]), "special": token["special"] or content in special}
        if (other := spellings.setdefault(token["id"], content)) != content:
            raise ValueError(
                f"cannot load the tokenizer in {folder}: the added token {content!r:.60} has the id {token['id']} of"
                f" {other!r:.60}. Its files may come from different tokenizers: save it again in an empty folder"
            )
    return sorted(added.values(), key=lambda token: token["id"])


def _special_tokens(config: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name of the setting and the fields of each token that has a role, such as pad_token, or is in a list."""
    for name, value in config.items():
        tokens = [value] if name.endswith("_token") else []
        if name in ("additional_special_tokens", "extra_special_tokens") and isinstance(value, dict | list):
            tokens = list(value.values()) if isinstance(value, dict) else value
        for token in tokens:
            if isinstance(token, str | dict):
                yield name, {"content": token} if isinstance(token, str) else token


def _post_processor(definition: Definition, config: Mapping[str, Any]) -> dict[str, Any]:
    """Puts special tokens around a text, as the class of a tokenizer that has no tokenizer.json does."""
    ids = {token["content"]: token["id"] for token in definition["added_tokens"]}
    if definition["model"]["type"] == "WordPiece":
        first, last = config.get("cls_token"), config.get("sep_token")
    else:
        first, last = (config.get(role) if config.get(f"add_{role}") else None for role in ("bos_token", "eos_token"))
    before, after = ([{"SpecialToken": {"id": name, "type_id": 0}}] if name in ids else [] for name in (first, last))
    one, two = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*before, one, *after],
        "pair": [*before, one, *after, two, *after],
        "special_tokens": {
            name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in ids if name in (first, last)
        },
    }
