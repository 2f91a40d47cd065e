"""Reading a model's files, with errors that name the file."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def read_json(path: Path) -> dict[str, Any]:
    """Call it inside `reading`."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ValueError(f"it must hold a JSON object, not a {type(content).__name__}")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


@contextlib.contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turns whatever goes wrong with a file's contents into a ValueError that names the file."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(f"cannot load {path}: it is cut short, or is not strict JSON ({error})") from None
    except KeyError as error:
        raise ValueError(f"cannot load {path}: it has no {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError, re.error) as error:
        raise ValueError(f"cannot load {path}: {error}") from None
