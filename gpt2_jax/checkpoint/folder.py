"""A model's folder: which files are the model's, and how they are replaced safely while others read or write it."""

import contextlib
import filecmp
import itertools
import os
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpt2_jax.checkpoint.sources import Folder
from gpt2_jax.files import locked, read_json, reading
from gpt2_jax.tokenization import TOKENIZER_FILES

CONFIG, GENERATION_CONFIG, CARD = "config.json", "generation_config.json", "README.md"

_LOCK, _STAGING = ".gpt2-jax.lock", ".gpt2-jax.saving"
_RENAMING_SECONDS = 5  # far longer than a save's dozen renames take
_held: set[tuple[int, int, Path]] = set()  # (process, thread, folder)


class WouldOverwriteError(FileExistsError, ValueError):
    """The folder holds something that the call would replace, or another writer is at work there."""


class Kind(NamedTuple):
    """What a folder holds: a model, or an adapter."""

    noun: str
    config: str  # Nothing opens without it.
    weights: tuple[str, ...]  # in order of preference: each is one file, or an index of shards


_FORMATS = ("model.safetensors", "flax_model.msgpack", "pytorch_model.bin")
MODEL = Kind("model", CONFIG, tuple(name + suffix for name in _FORMATS for suffix in ("", ".index.json")))
ADAPTER = Kind("adapter", "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin"))


def weight_files(folder: Folder, kind: Kind) -> list[str]:
    """The preferred weights: one file, or an index and then its shards. If there are none, the name that they lack."""
    for name in kind.weights:
        if (path := folder.find(name)) and path.suffix == ".json":
            with reading(path):
                return [name, *sorted({Path(shard).name for shard in read_json(path)["weight_map"].values()})]
        if path:
            return [name]
    return [kind.weights[0]]


def signed(card: str) -> str:
    """A model card with a last line by which we know it for ours, until somebody edits it."""
    return f"{card}<!-- gpt2-jax {zlib.crc32(card.encode()):08x} -->\n"


def own_card(folder: Path) -> str | None:
    if not (folder / CARD).is_file():
        return None
    text = (folder / CARD).read_bytes().decode(errors="replace")
    return text if text == signed(text.rpartition("<!--")[0]) else None


def check_free(folder: str | os.PathLike[str], *, overwrite: bool = False, adapter: bool = False) -> None:
    """Raises WouldOverwriteError unless a model, or an adapter, may be saved in the folder. Changes nothing."""
    _replaced_files(_resolved(folder), ADAPTER if adapter else MODEL, overwrite)


def _replaced_files(folder: Path, kind: Kind, overwrite: bool) -> list[Path]:
    """The files of the model that is there, its config first. A file that only has such a name is never removed."""
    # Whatever we or transformers would read as part of the new model.
    names = [CONFIG, ADAPTER.config, GENERATION_CONFIG, *TOKENIZER_FILES, *MODEL.weights, *ADAPTER.weights]
    card = [CARD] if own_card(folder) else []
    if not (found := [name for name in names if os.path.lexists(folder / name)]):
        return [folder / name for name in card]
    own = []
    if _is_being_renamed(folder) or _holds(folder, kind):
        weights = weight_files(Folder(folder), kind)
        shards = [name for name in weights[1:] if name.endswith((".safetensors", ".msgpack", ".bin"))]
        own = [kind.config, *[GENERATION_CONFIG] * (kind is MODEL), *TOKENIZER_FILES, *card, *shards, weights[0]]
    if foreign := [name for name in found if name not in own or (folder / name).is_dir()]:
        raise WouldOverwriteError(
            f"{folder / foreign[0]} is in the way, and may not belong to the {kind.noun} that this would replace: move"
            " it, or choose another folder"
        )
    if not overwrite:
        raise WouldOverwriteError(
            f"{folder} already has {found[0]}: choose another folder, or replace that {kind.noun} with"
            " overwrite=True (--overwrite)"
        )
    return [folder / name for name in own if os.path.lexists(folder / name)]


def _holds(folder: Path, kind: Kind) -> bool:
    """Many programs call their own settings config.json. A model's names its type or depth, and lies beside weights."""
    try:
        fields = read_json(folder / kind.config)
    except (OSError, ValueError, RecursionError):
        return False
    has_weights = any((folder / name).is_file() for name in kind.weights)
    return has_weights and not {"model_type", "n_layer", "peft_type"}.isdisjoint(fields)


def _version(folder: Path) -> tuple[int, int] | None:
    """What tells the folder's config from any that replaces it. None if it has none."""
    for name in (CONFIG, ADAPTER.config):
        with contextlib.suppress(FileNotFoundError):
            return (status := (folder / name).stat()).st_ino, status.st_ctime_ns
    return None


def _is_being_renamed(folder: Path) -> bool:
    """Whether a save is between its first rename and its last, or was killed there."""
    return (folder / _STAGING / "old").exists() and not _version(folder)


def _resolved(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser().resolve()
    if file := next((part for part in (path, *path.parents) if part.exists() and not part.is_dir()), None):
        raise WouldOverwriteError(f"{file} is a file: give a folder to save in")
    return path


@contextlib.contextmanager
def writing_lock(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Makes the folder, and keeps other writers out of it. The thread that holds the lock may take it again.

    A folder made here that stays empty is removed.

    Raises:
      WouldOverwriteError: at once, if another process or thread is writing there.
    """
    path = _resolved(folder)
    if (holder := (os.getpid(), threading.get_ident(), path)) in _held:
        yield
        return
    made = list(itertools.takewhile(lambda part: not part.exists(), (path, *path.parents)))
    path.mkdir(parents=True, exist_ok=True)
    taken = WouldOverwriteError(
        f"another run or save is writing to {path}: wait for it to end, or choose another folder"
    )
    try:
        with locked(path / _LOCK, taken):
            _held.add(holder)
            yield
    finally:
        _held.discard(holder)
        with contextlib.suppress(OSError):
            for part in made:
                part.rmdir()


@contextlib.contextmanager
def replacing_model(folder: str | os.PathLike[str], kind: Kind, *, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder to write a model in, and then renames its files into place.

    The config is the first to go and the last to come, so no crash leaves a mixture of two models that opens.
    """
    folder = _resolved(folder)
    staging = folder / _STAGING  # inside, since the folder may be a mount point
    with writing_lock(folder):
        old = _replaced_files(folder, kind, overwrite)
        while old and _is_being_renamed(folder):
            old.pop(0).unlink()
        shutil.rmtree(staging, ignore_errors=True)
        try:
            (staging / "new").mkdir(parents=True)
            yield staging / "new"
            if os.path.lexists(folder / CARD) and folder / CARD not in old:  # The user's own stays.
                (staging / "new" / CARD).unlink(missing_ok=True)
            new = sorted((staging / "new").iterdir(), key=lambda path: path.name == kind.config)
            for path in new:
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            _rename_into(folder, old, new, kind.weights[0])
        finally:
            if _version(folder) or not any(staging.glob("old/*")):  # or else they could not be put back
                shutil.rmtree(staging, ignore_errors=True)


def _rename_into(folder: Path, old: list[Path], new: list[Path], weights: str) -> None:
    if {path.name for path in old} == {path.name for path in new} and all(
        filecmp.cmp(path, folder / path.name, shallow=False) for path in new if path.name != weights
    ):
        (new[0].parent / weights).replace(folder / weights)  # New weights for the same model take one rename.
        return
    (aside := folder / _STAGING / "old").mkdir()
    moves = [(path, aside / path.name) for path in old] + [(path, folder / path.name) for path in new]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            # Before the move, or Ctrl-C just after it would lose that file.
            undo.callback(lambda source, target: os.path.lexists(source) or target.rename(source), source, target)
            source.rename(target)
        undo.pop_all()


def read_one_model[T](folder: Path, read: Callable[[], T]) -> T:
    """Calls `read` until no save has come in between. It takes no lock, so the folder may be read-only.

    A save that changes more than one file replaces config.json, so that is the one to watch. `read` must open the
    weights, but need not read them: an open file stays as it is when another takes its name.
    """
    deadline = time.monotonic() + _RENAMING_SECONDS
    while True:
        before = _version(folder)
        if before is None and _is_being_renamed(folder):
            if time.monotonic() > deadline:
                raise FileNotFoundError(
                    f"a save into {folder} was cut short: save the model again. Until then, the files that it moved"
                    f" out or had yet to move in are in {_STAGING} there"
                )
            time.sleep(0.01)
            continue
        try:
            result = read()
            if _version(folder) == before:
                return result
        except (OSError, ValueError):
            if _version(folder) == before and not _is_being_renamed(folder):
                raise
        deadline = time.monotonic() + _RENAMING_SECONDS
