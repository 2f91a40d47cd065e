"""From a model's name to a folder that has all of its files."""

import functools
import os
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from gpt2_jax.checkpoint.config import read_config
from gpt2_jax.checkpoint.files import PICKLES, in_folder, missing_file

_EXAMPLE = "pass a checkpoint's folder, or a hub name such as openai-community/gpt2"


def find_folder(source: str | os.PathLike[str], revision: str | None) -> Path:
    """A folder as it is; a cached model without touching the network; any other after downloading it."""
    name, folder = os.fspath(source), Path(source).expanduser()
    if name and folder.is_dir():
        if revision is not None:
            raise ValueError(f"revision={revision!r} is for hub models, but {name} is a folder: leave it out")
        if missing := missing_file(in_folder(folder)):
            raise _incomplete(name, missing, pickled=any(map(in_folder(folder), PICKLES)))
        return folder
    if folder.is_file():
        raise ValueError(f"{name} is a file: {_EXAMPLE}")
    try:
        return _cached(name, revision) or _download(name, revision)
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


def _cached(name: str, revision: str | None) -> Path | None:
    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(config, str) and not missing_file(in_folder(Path(config).parent)):
        return Path(config).parent
    return None


def _download(name: str, revision: str | None) -> Path:
    @functools.cache
    def fetch(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(name, file, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None

    # With no network this fails at once, where a download would retry for half a minute.
    hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=revision))
    folder = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent
    read_config(folder)  # Refuses another architecture before its gigabytes are fetched.
    if missing := missing_file(fetch):
        raise _incomplete(
            name, missing, pickled=any(hub.file_exists(name, file, revision=revision) for file in PICKLES)
        )
    return folder


def _incomplete(name: str, missing: str, *, pickled: bool) -> Exception:
    if pickled and missing == "model.safetensors":
        return ValueError(
            f"{name} has only pickled weights, which can run code when they are read. If you trust them, convert"
            f" them with transformers: AutoModelForCausalLM.from_pretrained({name!r}).save_pretrained(folder), and"
            " the same with AutoTokenizer"
        )
    return FileNotFoundError(f"{name} has no {missing}: save both the model and its tokenizer with save_pretrained")
