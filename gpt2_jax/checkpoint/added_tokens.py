"""The tokens that are matched whole, before any merge. Each version of transformers listed them in another file."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpt2_jax.checkpoint.files import read_optional_json, reading
from gpt2_jax.tokenizer import AddedToken

END_OF_TEXT = "<|endoftext|>"


def read_added_tokens(folder: Path, ids: Mapping[str, int], listed: Sequence[AddedToken]) -> list[AddedToken]:
    """`ids` is the vocabulary as its file spells it, and `listed` tokenizer.json's."""
    with reading(path := folder / "added_tokens.json"):
        extra = read_optional_json(path)
        added = {content: added_token({"id": id, "content": content}) for content, id in extra.items()}
    ids = {**ids, **extra}
    with reading(config := folder / "tokenizer_config.json"):
        settings = read_optional_json(config)
    # The older file counts only where the newer has no list of its own.
    for path in [config] if "added_tokens_decoder" in settings else [config, folder / "special_tokens_map.json"]:
        with reading(path):
            for fields in _special_tokens(read_optional_json(path)):
                if (content := fields["content"]) in ids:
                    added[content] = added_token(fields | {"id": ids[content], "special": True})
    added |= {token.content: token for token in listed}
    with reading(config):
        for id, fields in settings.get("added_tokens_decoder", {}).items():
            added[fields["content"]] = added_token(fields | {"id": int(id)})
    if END_OF_TEXT in ids:
        added.setdefault(END_OF_TEXT, AddedToken(ids[END_OF_TEXT], END_OF_TEXT, special=True))
    return list(added.values())


def _special_tokens(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The tokens that have a role, such as pad_token, and the lists of others. Each is a string, or its fields."""
    tokens = [value for name, value in settings.items() if name.endswith("_token")]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        others = settings.get(name) or []
        tokens += others.values() if isinstance(others, dict) else others
    for token in tokens:
        if isinstance(token, str | dict):
            yield {"content": token} if isinstance(token, str) else token


def added_token(fields: Mapping[str, Any]) -> AddedToken:
    names = {field.name for field in dataclasses.fields(AddedToken)}
    defaults: dict[str, Any] = {"normalized": not fields.get("special")}
    token = AddedToken(**defaults | {name: value for name, value in fields.items() if name in names})
    if not token.content:
        raise ValueError(f"the added token {token.id} is empty")
    checked_id(token.content, token.id)
    return token


def checked_id(token: str, id: Any) -> int:
    if type(id) is not int or id < 0:
        raise ValueError(f"the id of {token!r:.60} must be an integer from 0 up, got {id!r:.60}")
    return id
