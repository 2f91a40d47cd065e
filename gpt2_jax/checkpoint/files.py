"""Which files make up a checkpoint."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# A file's path by its name, or None if the checkpoint has no such file. For a hub model, asking downloads it.
type Find = Callable[[str], Path | None]

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "flax_model.msgpack", "flax_model.msgpack.index.json")
TOKENIZER_FILES = "tokenizer.json, or vocab.json with merges.txt"


def in_folder(folder: Path) -> Find:
    return lambda name: folder / name if (folder / name).is_file() else None


def missing_tokenizer(find: Find) -> str | None:
    """Asks for each file that loading reads, and for no other. Returns the first that is missing, if one is.

    The optional files come first, so a download that has the rest is complete.
    """
    find("tokenizer_config.json")
    if find("tokenizer.json"):
        return None
    for optional in ("added_tokens.json", "special_tokens_map.json"):
        find(optional)
    return None if find("vocab.json") and find("merges.txt") else TOKENIZER_FILES


def missing_model(find: Find) -> str | None:
    """The same, for the config and the weights."""
    if not find("config.json"):
        return "config.json"
    find("generation_config.json")
    return next((name for name in weight_files(find) if not find(name)), None)


def weight_files(find: Find) -> list[str]:
    """The names of the files that should hold the tensors: one file, or the shards that an index lists."""
    name = next((name for name in _WEIGHTS if find(name)), _WEIGHTS[0])
    if not name.endswith(".json") or not (index := find(name)):
        return [name]
    with reading(index):
        return sorted({Path(shard).name for shard in read_json(index)["weight_map"].values()})


def read_json(path: Path) -> dict[str, Any]:
    """Call it inside `reading`."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ValueError(f"it must hold a JSON object, not a {type(content).__name__}")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with a file's contents into a ValueError that names the file."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(f"cannot load {path}: it is cut short, or is not strict JSON ({error})") from None
    except KeyError as error:
        raise ValueError(f"cannot load {path}: it has no {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None
