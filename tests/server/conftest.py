import contextlib
import http.client
import json
import threading
import time

import openai
import pytest
import uvicorn

import gpt2_jax
from gpt2_jax.server import process
from gpt2_jax.server.app import Service
from tests.conftest import GOLDEN

MODEL = GOLDEN / "reports" / "chat-template"  # with a context of 64, and a token for each byte
JSON = {"content-type": "application/json"}


class Client:
    """Plain HTTP, for what the official client would not send."""

    def __init__(self, port):
        self.port = port
        self.openai = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)

    def send(self, path, body=None, headers=JSON):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps({"model": "tiny"} | body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, headers=JSON):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            assert not any(name.lower().startswith("access-control") for name in response.headers)
            data = response.read()
        return response.status, json.loads(data) if "json" in response.headers["content-type"] else data.decode()

    def metrics(self):
        lines = self.ask("/metrics")[1].splitlines()
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(lm, api_key=None, max_queue=2048):
    """On a thread of this process, and not warmed up."""
    listener, access = process.bind("127.0.0.1", 0, api_key)
    listener.listen()
    client, service = Client(listener.getsockname()[1]), Service(lm, "tiny", access, max_queue)
    server = uvicorn.Server(uvicorn.Config(service.app, log_config=None, ws="none"))
    (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
    client.service = service
    try:
        yield client
    finally:
        client.openai.close()
        server.should_exit = True
        thread.join(60)


@pytest.fixture(scope="session")
def lm():
    """With a batch of one there is one decode program to compile, and no rounding that depends on neighbours."""
    return gpt2_jax.load(MODEL, dtype="float32", max_batch_size=1)


@pytest.fixture(scope="session")
def client(lm):
    with serving(lm) as client:
        yield client
