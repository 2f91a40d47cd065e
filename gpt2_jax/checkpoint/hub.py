"""From a model's name to a folder that has all of its files."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from gpt2_jax.checkpoint.config import read_config
from gpt2_jax.checkpoint.files import TOKENIZER_FILES, Find, in_folder, missing_model, missing_tokenizer
from gpt2_jax.checkpoint.quantized import read_scheme

# The parts of a checkpoint that are wanted, each as the function that finds what it lacks.
type Parts = Sequence[Callable[[Find], str | None]]

_EXAMPLE = "pass a checkpoint's folder, or a hub name such as openai-community/gpt2"
_HUB_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_PICKLES = ("pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl")


def find_folder(
    source: str | os.PathLike[str], revision: str | None, parts: Parts = (missing_tokenizer, missing_model)
) -> Path:
    """A folder as it is; a cached model without touching the network; any other after downloading it."""
    name, folder = os.fspath(source), Path(os.path.expanduser(source))
    if name and folder.is_dir():
        if revision is not None:
            raise ValueError(f"revision={revision!r} is for hub models, but {name} is a folder: leave it out")
        _check_folder(name, folder, parts)
        return folder
    if folder.is_file():
        raise _pickled(name) if any(map(folder.match, _PICKLES)) else ValueError(f"{name} is a file: {_EXAMPLE}")
    try:
        return _cached(name, revision, parts) or _download(name, revision, parts)
    except errors.HFValidationError:
        raise FileNotFoundError(f"there is no folder {name!r}: {_EXAMPLE}") from None
    except errors.GatedRepoError:
        raise PermissionError(f"{name} is gated: ask for access on its hub page, then run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise FileNotFoundError(f"{name} has no revision {revision!r}: pass a branch, a tag or a commit") from None
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError):
        raise FileNotFoundError(f"{name!r} is neither a folder nor a model on the hub: {_EXAMPLE}") from None
    except (errors.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConnectionError(
            f"{name!r} is not a folder or a cached model, and it could not be downloaded ({cause}): check the name"
            " and the network, or pass a folder"
        ) from None


def _missing(find: Find, parts: Parts) -> str | None:
    return next((missing for part in parts if (missing := part(find))), None)


def _check_folder(name: str, folder: Path, parts: Parts) -> None:
    """Of several faults, names the one that mending the others would not get round."""
    if not (missing := _missing(in_folder(folder), parts)):
        return
    if missing_model in parts:
        if (folder / "config.json").is_file():
            _check_kind(folder)
        has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("*.msgpack"))
        if not has_weights and any(any(folder.glob(pattern)) for pattern in _PICKLES):
            raise _pickled(name)
        missing = missing_model(in_folder(folder)) or missing
    raise _incomplete(name, missing)


def _check_kind(folder: Path) -> None:
    """Refuses another architecture, or another library's quantised weights."""
    read_config(folder)
    read_scheme(folder)


def _cached(name: str, revision: str | None, parts: Parts) -> Path | None:
    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(config, str) and not _missing(in_folder(Path(config).parent), parts):
        return Path(config).parent
    return None


def _download(name: str, revision: str | None, parts: Parts) -> Path:
    @functools.cache
    def fetch(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(name, file, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None

    # With no network this fails at once, where a download would retry for half a minute.
    hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=revision))
    folder = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent
    if missing_model in parts:
        _check_kind(folder)  # before its gigabytes are fetched
    missing = _missing(fetch, parts)
    if missing == "model.safetensors" and any(hub.file_exists(name, file, revision=revision) for file in _HUB_PICKLES):
        raise _pickled(name)
    if missing:
        raise _incomplete(name, missing)
    return folder


def _pickled(name: str) -> ValueError:
    return ValueError(
        f"{name} has only pickled weights, which can run code when they are read. If you trust them, convert them"
        " with transformers: AutoModelForCausalLM.from_pretrained(old_folder).save_pretrained(new_folder), and the"
        " same with AutoTokenizer"
    )


def _incomplete(name: str, missing: str) -> FileNotFoundError:
    if missing == TOKENIZER_FILES:
        remedy = "save the tokenizer there, or name one with the tokenizer option, such as openai-community/gpt2"
    else:
        remedy = "save the whole model there with save_pretrained, after merging any adapter into it"
    return FileNotFoundError(f"{name} has no {missing}: {remedy}")
