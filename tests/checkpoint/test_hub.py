"""Downloads, with the real client against a hub on the loopback interface."""

import hashlib
import http.server
import json
import pathlib
import re
import shutil
import threading
import time
import urllib.parse

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

from gpt2_jax.checkpoint import load_checkpoint, save_adapter
from tests.checkpoint.common import REPORTS, assert_refused, assert_same_model, load
from tests.checkpoints import FLAX, SHARDED, SINGLE, copy_of, update_json

NAME = "someone/tiny"
ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/?]+)(?:/(revision|tree|resolve)/([^/?]+)/?([^?]*))?(?:\?.*)?")


class Hub(http.server.HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs, self.downloads, self.requests = {}, {}, [], 0
        self.before = lambda request: None  # may give a status to answer with
        self.named = None  # the commit that a model's description names, if not the one that is served

    def push(self, folder, ref="main", name=NAME):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        files = (path for path in folder.rglob("*") if path.is_file())
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        self.refs.setdefault(name, {}).update({ref: commit, commit: commit})

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.requests += 1
        status, headers, body = self.answer(*ROUTE.fullmatch(urllib.parse.unquote(self.path)).groups())
        self.send_response(status)
        for name, value in (headers | {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def answer(self, name, kind, revision, file):
        if status := self.server.before(self):
            return status, {}, b""
        if name not in self.server.refs:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if not (commit := self.server.refs[name].get(revision or "main")):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files, headers = self.server.commits[commit], {"X-Repo-Commit": commit}
        if kind != "resolve":
            tree = [{"type": "file", "path": path, "size": len(data), "oid": commit} for path, data in files.items()]
            return (
                200,
                {},
                json.dumps(tree if kind == "tree" else {"id": name, "sha": self.server.named or commit}).encode(),
            )
        if file not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        self.server.downloads += [file] * (self.command == "GET")
        return 200, headers, files[file]

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    server.push(SHARDED)
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between tries
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.stop()


def test_downloads_only_what_it_reads_and_only_once(hub, tmp_path):
    folder = copy_of(SHARDED, tmp_path)
    for spare in ("pytorch_model.bin", "flax_model.msgpack", "vocab.json"):
        (folder / spare).write_text("spare")
    hub.push(folder)
    assert_same_model(load(NAME), load(SHARDED))
    assert sorted(hub.downloads) == sorted({path.name for path in SHARDED.iterdir()} - {"expected.json"})
    hub.requests = 0
    assert_same_model(load(NAME), load(SHARDED))
    assert hub.requests == 0


def test_a_mirror_may_name_a_commit_that_it_lacks(hub):
    hub.named = "f" * 40
    assert_same_model(load(NAME), load(SHARDED))
    hub.stop()
    assert_same_model(load(NAME), load(SHARDED))


def test_a_tokenizer_comes_from_a_repository_with_nothing_else(hub, tmp_path):
    folder = copy_of(FLAX, tmp_path)
    (folder / "config.json").unlink()
    hub.push(folder)
    tokenizer = load_checkpoint(SHARDED, tokenizer=NAME).tokenizer
    assert tokenizer.fingerprint == load_checkpoint(FLAX).tokenizer.fingerprint
    assert "added_tokens.json" in hub.downloads and not any("model" in name for name in hub.downloads)


def test_a_partly_filled_cache_is_not_taken_for_a_whole_one(hub, folder, monkeypatch):
    update_json(folder / "generation_config.json", eos_token_id=7)
    hub.push(folder)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(NAME, ConnectionError, "not a folder or a wholly cached model.*offline mode")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert load_checkpoint(NAME).generation_defaults == {"eos_token_id": [7]}


@pytest.mark.parametrize("file_by_file", [False, True])
def test_a_cache_that_another_program_filled_serves_with_no_network(hub, file_by_file):
    hub.push(SINGLE)
    for path in SINGLE.iterdir() if file_by_file else ():
        huggingface_hub.hf_hub_download(NAME, path.name)
    if not file_by_file:
        huggingface_hub.snapshot_download(NAME)
    hub.stop()
    for revision in (None, "main"):
        assert_same_model(load(NAME, revision=revision), load(SINGLE))


def test_a_push_during_a_download_changes_nothing_and_a_named_revision_is_looked_up(hub):
    hub.before = lambda request: hub.push(SINGLE) if "00001" in request.path else None
    assert_same_model(load(NAME), load(SHARDED))
    assert_same_model(load(NAME), load(SHARDED))
    assert_same_model(load(NAME, revision="main"), load(SINGLE))
    assert_same_model(load(NAME), load(SINGLE))
    assert_refused(NAME, FileNotFoundError, "has no revision 'v3'", revision="v3")


@pytest.mark.parametrize("status", [429, 503])
def test_each_request_is_tried_again_when_the_hub_is_busy(hub, status):
    seen = set()

    def busy_at_first(request):
        key, count = (request.command, request.path), len(seen)
        seen.add(key)
        return status if len(seen) > count else None

    hub.before = busy_at_first
    assert_same_model(load(NAME), load(SHARDED))
    hub.before = lambda _: status
    assert_refused("someone/else", ConnectionError, str(status))


def test_names_and_tokens_that_are_wrong(hub, monkeypatch):
    assert_refused(pathlib.Path(NAME), FileNotFoundError, "there is no folder")
    assert hub.requests == 0
    assert_refused("someone/typo", FileNotFoundError, "neither a folder nor a model on the hub")
    monkeypatch.setenv("HF_TOKEN", "expired")
    hub.before = lambda request: 401 if request.headers["Authorization"] else None
    assert_refused(NAME, PermissionError, "refused your token")


def test_no_network(hub):
    hub.stop()
    assert_refused(NAME, ConnectionError, "'someone/tiny' is not a folder or a wholly cached model")


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("config.json", {"model_type": "gemma"}, "'gemma'"),
        ("config.json", {"model_type": "llama", "rope_scaling": {"type": "dynamic"}}, "'dynamic'"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("generation_config.json", {"guidance_scale": 2}, "guidance_scale"),
        ("adapter_config.json", {"peft_type": "LORA", "use_dora": True}, "use_dora"),
    ],
)
def test_what_is_not_supported_is_refused_before_the_weights_are_fetched(hub, folder, file, fields, message):
    update_json(folder / file, **fields)
    hub.push(folder)
    assert_refused(NAME, ValueError, message)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("name", ["pickled-bin", "nanogpt-ckpt"])
def test_a_subfolder(hub, tmp_path, name):
    shutil.copytree(REPORTS / name, tmp_path / "repository" / "runs" / "best[1]")
    hub.push(tmp_path / "repository")
    assert_same_model(load(NAME, subfolder="runs/best[1]"), load(REPORTS / name))
    assert_refused(NAME, FileNotFoundError, "someone/tiny/runs has no config.json", subfolder="runs")


@pytest.mark.slow
@pytest.mark.parametrize(("vocab_size", "is_gpt2s"), [(50257, True), (50304, True), (50258, False)])
def test_a_model_with_no_tokenizer_gets_gpt2s_if_it_has_that_size(hub, tmp_path, vocab_size, is_gpt2s):
    hub.push(SINGLE, name="openai-community/gpt2")
    header = np.zeros(256, np.int32)
    header[:8] = 20240326, 3, 1, vocab_size, 1, 1, 1, 50304  # llm.c's, with one of everything else
    (path := tmp_path / "gpt2_124M.bin").write_bytes(header.tobytes() + bytes(4 * (50304 + 1 + 25 + 2)))
    if is_gpt2s:
        model, tokenizer, options, _ = load_checkpoint(path)
        # The stand-in's EOS is 0, so the 50256 that llm.c implies is a left-over.
        assert (tokenizer.vocab_size, model.config.eos_token_ids, options) == (290, (0,), {})
        (tmp_path / "vocab.json").touch()  # half of a tokenizer of its own
    assert_refused(path, FileNotFoundError, "has no tokenizer.json")


def test_an_adapter_on_the_hub_finds_its_base_there_and_names_it_when_saved(hub, tmp_path):
    hub.push(REPORTS / "lora-adapter" / "base", ref="v2")
    save_adapter(load_checkpoint(NAME, revision="v2", adapter=REPORTS / "lora-adapter"), tmp_path / "adapter")
    assert f'base_model: "{NAME}"' in (tmp_path / "adapter" / "README.md").read_text()
    hub.push(tmp_path / "adapter", name="someone/adapter")
    assert_same_model(load("someone/adapter"), load(REPORTS / "lora-adapter"))
