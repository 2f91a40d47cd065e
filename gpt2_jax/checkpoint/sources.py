"""Where a checkpoint's files come from: a folder, or a repository on the Hugging Face Hub."""

import contextlib
import functools
import glob
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

_EXAMPLE = "pass a checkpoint's folder, or a hub name such as openai-community/gpt2"
_BUSY = (429, 500, 502, 503, 504)
_RETRY_SECONDS = (1, 2, 4)
_TIMEOUT_SECONDS = 10
# Few models have these. A cache that has no list of the model's files, and no word on one of them, is taken to be right
# not to have it while the hub is out of reach.
_RARE_FILES = ("adapter_config.json", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja")


class Origin(NamedTuple):
    """Where weights were loaded from, for an adapter to name as its base."""

    repository: str | None
    revision: str | None
    path: Path | None
    is_current: bool = True  # whether loading that again gives the weights that the model now has


class Folder:
    """A checkpoint's files on disk. `file` is the one to take the weights from, if the caller chose one."""

    def __init__(self, path: Path, file: str | None = None) -> None:
        self.name, self.path, self.file = str(path), path, file
        self.origin = Origin(None, None, path.resolve() / (file or ""))

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def find(self, name: str) -> Path | None:
        """A file's path, or None if the checkpoint has no such file."""
        return self.path / name if (self.path / name).is_file() else None


class Repository(Folder):
    """One commit of a hub model, so that a push during a download changes nothing. `find` downloads a file, once."""

    def __init__(self, repository: str, revision: str | None, subfolder: str) -> None:
        self._repository, self._revision, self._subfolder = repository, revision, PurePosixPath(subfolder)
        with self._explaining_errors():
            snapshot = self._snapshot()
        self.name, self.path, self.file = str(repository / self._subfolder), snapshot / subfolder, None
        self.origin = Origin(repository, revision, None, is_current=not subfolder)  # PEFT cannot name a subfolder.
        self._commit, self._files = snapshot.name, self._listed(snapshot)

    def names(self) -> list[str]:
        return super().names() if self._files is None else self._files

    def find(self, name: str) -> Path | None:
        if path := super().find(name):
            return path
        file = str(self._subfolder / name)
        if self._files is None:
            if name in _RARE_FILES or hub.try_to_load_from_cache(self._repository, file, revision=self._commit):
                return None  # The second is true of a file that is known not to exist.
        elif name not in self._files:
            return None
        with self._explaining_errors(), contextlib.suppress(errors.RemoteEntryNotFoundError):
            return Path(_retrying(lambda: hub.hf_hub_download(self._repository, file, revision=self._commit)))
        return None

    def _snapshot(self) -> Path:
        """The commit's folder in the cache. This caches its list of files, which tells a whole download from a part."""
        smallest = [str(self._subfolder / name) for name in ("config.json", "tokenizer_config.json")]
        options: dict[str, Any] = {"revision": self._revision, "tqdm_class": _Quiet}
        download = functools.partial(
            hub.snapshot_download, self._repository, allow_patterns=list(map(glob.escape, smallest)), **options
        )
        cached = None
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            cached = Path(download(local_files_only=True))
        if cached and self._revision in (None, cached.name) and self._listed(cached) is not None:
            return cached
        try:
            # Asked apart, since snapshot_download has no time limit, and settles for the cache at the first error.
            _retrying(
                lambda: hub.HfApi().model_info(self._repository, revision=self._revision, timeout=_TIMEOUT_SECONDS)
            )
        except (errors.HTTPError, errors.OfflineModeIsEnabled):
            if cached:
                return cached
            raise
        # A mirror may name a newer commit than the one whose files it has. So the commit is the one a file comes from.
        with contextlib.suppress(errors.RemoteEntryNotFoundError):
            first = Path(_retrying(lambda: hub.hf_hub_download(self._repository, smallest[0], **options)))
            download = functools.partial(download, revision=first.parents[len(self._subfolder.parts)].name)
        return Path(_retrying(download))

    def _listed(self, snapshot: Path) -> list[str] | None:
        """The names of the files in the subfolder, or None if the cache has no list."""
        try:
            paths = [
                PurePosixPath(file.path) for file in hub.get_cached_repo_tree(self._repository, revision=snapshot.name)
            ]
        except errors.CachedRepoTreeNotFoundError:
            return None
        return sorted(path.name for path in paths if path.parent == self._subfolder)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        name = self._repository
        try:
            yield
        except errors.HFValidationError:
            raise FileNotFoundError(f"there is no folder {name!r}: {_EXAMPLE}") from None
        except errors.GatedRepoError:
            raise PermissionError(
                f"{name} is gated: ask for access on its hub page, then run `hf auth login`"
            ) from None
        except errors.RevisionNotFoundError:
            raise FileNotFoundError(
                f"{name} has no revision {self._revision or 'that matches its cached files'!r}: pass a branch such as"
                " main, a tag or a commit as the revision"
            ) from None
        except (errors.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
            cause = _cause(error)
            # To a request with no token, the hub answers 401 for a model that does not exist.
            if _status(cause) in (401, 403) and hub.get_token():
                raise PermissionError(
                    f"the hub refused your token for {name}: it is invalid, has expired or lacks access. Run `hf auth"
                    " login`, or correct or unset HF_TOKEN"
                ) from None
            if isinstance(cause, errors.RepositoryNotFoundError) or _status(cause) == 404:
                raise FileNotFoundError(f"{name!r} is neither a folder nor a model on the hub: {_EXAMPLE}") from None
            reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
            raise ConnectionError(
                f"{name!r} is not a folder or a wholly cached model, and it could not be downloaded ({reason}): check"
                " the name and the network, or pass a folder"
            ) from None


class _Quiet(tqdm):
    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": True})


def _retrying[T](request: Callable[[], T]) -> T:
    """The library tries only some of its requests again when the hub is busy."""
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            if _status(_cause(error)) not in _BUSY:
                raise
        time.sleep(seconds)
    return request()


def _cause(error: Exception) -> BaseException:
    """The library reports a failed request as a file that is not in the cache."""
    return error.__cause__ or error if isinstance(error, errors.LocalEntryNotFoundError) else error


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def shareable_name(path: Path, folder: Path) -> str:
    """What a file in `folder` may call `path`, and still be uploaded: it tells of no folder that `path` lies in.

    That is a relative path if one will do, and otherwise an alias, which this user's `resolve_alias` knows.
    """
    relative = os.path.relpath(path, folder)
    if sum(part != ".." for part in Path(relative).parts) <= 1:
        return relative
    alias = f"{path.name[:40]}@{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"  # No hub name has an @.
    with contextlib.suppress(OSError):  # With no home to write in, it must be named when loading.
        _aliases().mkdir(parents=True, exist_ok=True)
        (_aliases() / alias).symlink_to(path)
    return alias


def resolve_alias(name: str) -> Path:
    """The path that `shareable_name` called this, or else the name itself."""
    return link.readlink() if "/" not in name and os.path.islink(link := _aliases() / name) else Path(name)


def _aliases() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"), "gpt2-jax", "bases")


def locate(source: str | os.PathLike[str], revision: str | None = None, subfolder: str | None = None) -> Folder:
    """A folder or file on disk if there is one. Otherwise a str is a hub name, but a Path never is."""
    name, path = os.fspath(source), Path(os.path.expanduser(source))
    if subfolder and (os.path.isabs(subfolder) or ".." in Path(subfolder).parts):
        raise ValueError(f"subfolder must be a path within the model, such as checkpoint-500, got {subfolder!r}")
    if name and os.path.exists(path):
        if revision is not None:
            raise ValueError(f"revision={revision!r} is for hub models, but {name} is on disk: leave it out")
        if not (path := path / (subfolder or "")).exists():
            raise FileNotFoundError(f"{name} has no subfolder {subfolder!r}")
        return Folder(path) if path.is_dir() else Folder(path.parent, path.name)
    if not isinstance(source, str):
        raise FileNotFoundError(f"there is no folder {name!r}: check the path, or pass a hub name as a str")
    return Repository(name, revision, subfolder or "")
