"""Downloads, with the real client against a hub on the loopback interface."""

import hashlib
import http.server
import threading

import pytest
from huggingface_hub import constants

from gpt2_jax.checkpoint.files import missing_tokenizer
from gpt2_jax.checkpoint.hub import find_folder
from tests.checkpoints import SHARDED, copy_of, update_json

NAME = "someone/tiny"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.downloads.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        path = self.server.folder / file
        found = {"Repo": name == NAME, "Revision": revision in ("main", "v2"), "Entry": path.is_file()}
        missing = next((kind for kind in found if not found[kind]), None)
        body = b"" if missing else path.read_bytes()
        self.send_response(404 if missing else 200)
        if missing:
            self.send_header("X-Error-Code", f"{missing}NotFound")
        self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.server.requests += 1
        return body

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.downloads, server.requests = copy_of(SHARDED, tmp_path), [], 0
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_downloads_only_what_it_reads_and_only_once(hub):
    for spare in ("pytorch_model.bin", "flax_model.msgpack", "vocab.json"):
        (hub.folder / spare).write_text("spare")
    folder = find_folder(NAME, None)
    assert sorted(hub.downloads) == sorted({path.name for path in SHARDED.iterdir()} - {"expected.json"})
    assert all((folder / file).read_bytes() == (SHARDED / file).read_bytes() for file in hub.downloads)
    hub.requests = 0
    assert (find_folder(NAME, None), hub.requests) == (folder, 0)


def test_a_tokenizer_comes_without_its_weights(hub):
    find_folder(NAME, None, [missing_tokenizer])
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json", "tokenizer_config.json"]


def test_a_download_that_was_cut_short_goes_on(hub):
    shard = find_folder(NAME, None) / "model-00003-of-00003.safetensors"
    shard.unlink()
    assert find_folder(NAME, None) == shard.parent
    assert shard.is_file()


def test_revisions(hub):
    assert find_folder(NAME, "v2") != find_folder(NAME, None)
    with pytest.raises(FileNotFoundError, match="has no revision 'v3'"):
        find_folder(NAME, "v3")


def test_unknown_model(hub):
    with pytest.raises(FileNotFoundError, match=r"^'someone/typo' is neither a folder nor a model on the hub: .*$"):
        find_folder("someone/typo", None)


def test_no_network(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ConnectionError, match=r"^'someone/tiny' is not a folder or a cached model.*$"):
        find_folder(NAME, None)


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match="offline mode"):
        find_folder(NAME, None)


@pytest.mark.parametrize(("field", "value"), [("model_type", "llama"), ("quantization_config", {"bits": 4})])
def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(hub, field, value):
    update_json(hub.folder / "config.json", **{field: value})
    with pytest.raises(ValueError, match=field):
        find_folder(NAME, None)
    assert hub.downloads == ["config.json"]


def test_pickles_are_not_fetched(hub):
    (hub.folder / "model.safetensors.index.json").rename(hub.folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="only pickled weights"):
        find_folder(NAME, None)
    assert "pytorch_model.bin" not in hub.downloads
