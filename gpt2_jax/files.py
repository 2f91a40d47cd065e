"""Reading a file, with errors that name it, and keeping other writers away from one."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock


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


@contextlib.contextmanager
def locked(path: Path, if_taken: Exception) -> Iterator[None]:
    """Holds the lock file `path`, and then removes it. The system drops the lock of a process that is killed."""
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise if_taken from None
    try:
        yield
    finally:
        # Unlinked while still held: filelock turns down a lock that it wins on a file with no name.
        path.unlink(missing_ok=True)
        lock.release()
