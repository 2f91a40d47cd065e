"""Refusals, limits, and clients that go away."""

import contextlib
import itertools
import json
import logging
import random
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import gpt2_jax
from gpt2_jax.server import process
from gpt2_jax.server.guards import MOST_BYTES
from gpt2_jax.server.protocol import ChatBody, CompletionBody
from tests.server.conftest import JSON, MODEL, Client, serving, wait_until
from tests.server.test_api import HELLO, Pet

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
LONG = {"prompt": "a", "max_tokens": 60, "eos_token_id": []}
MISTAKES = [
    (TEXT, b'{"model": "tiny", "prompt": ', 400, "not JSON"),
    (TEXT, b'{"model": "tiny", "temperature": NaN}', 400, "not JSON"),
    (TEXT, b'{"model": "tiny", "prompt": "\xff"}', 400, "not JSON"),
    (TEXT, b"[]", 400, "JSON object"),
    (TEXT, b"{}", 400, "model: Field required"),
    (TEXT, b"[" * 65 + b"]" * 65, 400, "nested more than 64"),
    (TEXT, b"[" * 100_000, 400, "nested more than 64"),
    (TEXT, {"model": "gpt-4"}, 404, "no model 'gpt-4'"),
    (TEXT, {"prompt": "\ud800"}, 400, "not JSON"),
    (TEXT, {"prompt": [5] * 60}, 400, "past the context of 64: shorten it, or lower max_tokens to 4"),
    (TEXT, {"prompt": [5] * 65, "max_tokens": 0}, 400, "past the context of 64"),
    (TEXT, {"prompt": [10**30]}, 400, "ids run from 0"),
    (TEXT, {"prompt": [-1], "max_tokens": 0}, 400, "ids run from 0"),
    (TEXT, {"prompt": ["a", {}]}, 400, "index 1"),
    (TEXT, {"prompt": [[1, "a"]], "max_tokens": 0}, 400, "each prompt"),
    (TEXT, {"prompt": []}, 400, "prompt must be"),
    (TEXT, {"prompt": ["a"] * 257}, 400, "256 prompts"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, 400, "1,024 prompts times n"),
    (TEXT, {"n": 129}, 400, "n: .* 128"),
    (TEXT, {"temperature": 2.5}, 400, "temperature: .* 2"),
    (TEXT, {"max_tokens": True}, 400, "max_tokens: .* integer"),
    (TEXT, {"top_k": 10**30}, 400, "top_k must be"),
    (TEXT, {"stop": ["a", ""]}, 400, "stop.1: .* at least 1"),
    (TEXT, {"logit_bias": {"9999": 1}}, 400, "logit_bias holds the id 9999"),
    (TEXT, {"logit_bias": {"a": 1}}, 400, "logit_bias"),
    (TEXT, {"bad_words": ["é" * 31]}, 400, "60 bytes"),
    (TEXT, {"suffix": "end"}, 400, "suffix is not supported"),
    (TEXT, {"best_of": 3}, 400, "best_of is not supported"),
    (TEXT, {"temprature": 0}, 400, "temprature is not supported"),
    (TEXT, {"stream_options": {"include_usage": True}}, 400, "set stream"),
    (TEXT, {"regex": "(", "stream": True}, 400, "regex cannot be compiled"),
    (TEXT, {"json_schema": {"description": "x" * 100_000}}, 400, "more than 100,000 characters"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, 400, "unknown role"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "content.0.type: .* 'text'"),
    (CHAT, {"messages": [{"role": "user", "content": "x" * 99}]}, 400, "past the context"),
    (CHAT, {"messages": HELLO, "tools": [{"type": "function"}]}, 400, "tools is not supported"),
    (CHAT, {"messages": HELLO, "top_logprobs": 2}, 400, "needs logprobs"),
    (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema"}}, 400, "json_schema"),
    (
        CHAT,
        {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}},
        400,
        "cannot be compiled.* cat",
    ),
    ("/v1/embeddings", {}, 404, "there is no POST /v1/embeddings"),
    ("/docs", None, 404, "there is no GET"),
    (TEXT, None, 405, "there is no GET"),
]


JUNK = [True, -1, 10**30, 1e300, "", "x", [], [[]], [None], [10**30], [[-1]], ["x"], {}, {"x": []}]


@contextlib.contextmanager
def device_held(lm):
    """Nothing that is launched meanwhile runs."""
    held, release = threading.Event(), threading.Event()
    threading.Thread(target=lm.engine.run, args=(lambda: (held.set(), release.wait(120)),)).start()
    held.wait(120)
    try:
        yield
    finally:
        release.set()


def is_idle(lm):
    return lm.engine.stats.running == lm.engine.stats.waiting == lm.engine.stats.pages_in_use == 0


@pytest.mark.parametrize(("path", "body", "status", "cause"), MISTAKES, ids=[case[3] for case in MISTAKES])
def test_a_mistake_is_named(client, path, body, status, cause):
    found, reply = client.ask(path, body)
    assert (found, list(reply["error"])) == (status, ["message", "type", "param", "code"])
    assert re.search(cause, reply["error"]["message"]), reply


def test_no_value_of_any_field_is_a_server_error(client):
    for path, kind, valid in ((TEXT, CompletionBody, {}), (CHAT, ChatBody, {"messages": HELLO})):
        for name, value in itertools.product(kind.model_fields, JUNK):
            assert client.ask(path, valid | {"max_tokens": 1, name: value})[0] in (200, 400, 404), (name, value)


def test_too_large_a_body_is_refused_whether_or_not_its_length_is_declared(client):
    assert client.ask(TEXT, b"", JSON | {"content-length": str(2**40)})[0] == 413
    assert client.ask(TEXT, iter([b" " * MOST_BYTES, b"{}"]))[0] == 413


def test_a_web_page_cannot_use_it(client):
    assert client.ask("/v1/models", headers={"host": "localhost:1", "origin": "null"})[0] == 200
    assert client.ask("/v1/models", headers={"host": "localhost.example"})[0] == 403
    assert client.ask(TEXT, LONG, {"content-type": "text/plain"})[0] == 400


def test_other_addresses_need_a_key():
    for host in ("0.0.0.0", ""):
        with pytest.raises(ValueError, match="GPT2_JAX_API_KEY"):
            process.bind(host, 0, "")


def test_a_port_in_use_is_named(client):
    with pytest.raises(OSError, match=f"port {client.port} .*--port"):
        process.bind("127.0.0.1", client.port, None)


def test_the_key_guards_all_but_health_which_waits_for_the_warm_up(lm, monkeypatch):
    with serving(lm, api_key="secret") as client:
        for path, body in (("/metrics", None), ("/v1/models", None), (TEXT, LONG)):
            keys = "", "Bearer secre", "Bearer sécret", "Basic secret", "Bearer secret"
            assert [client.ask(path, body, JSON | {"authorization": key})[0] for key in keys] == [401] * 4 + [200]
        assert client.ask("/health")[0] == 503
        monkeypatch.setattr(lm, "warm_up", lambda: None)
        client.service.warm_up()
        assert client.ask("/health")[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_goes_away(lm, stream):
    lm.generate("a")
    before = lm.engine.stats.generated_tokens
    with serving(lm, max_queue=7) as client:
        with device_held(lm):
            first = client.send(TEXT, LONG | {"n": 8, "stream": stream})
            wait_until(lambda: lm.engine.stats.running)
            assert client.ask(TEXT, LONG)[0] == 429
            first.close()
            wait_until(lambda: client.ask(TEXT, {"max_tokens": 0})[0] == 200)
        wait_until(lambda: is_idle(lm))
        assert client.metrics()['gpt2_jax_requests_total{status="499"}'] == 1
    assert lm.engine.stats.generated_tokens - before < 60


def test_no_further_beam_search_begins_once_its_client_has_gone(lm, monkeypatch):
    batches, release = [], threading.Event()

    def run(source, batch, mesh):
        batches.append(batch)
        release.wait(120)
        for sequence in batch:
            sequence.publish("length")
        return [[sequence] for sequence in batch]

    monkeypatch.setattr("gpt2_jax.engine.static.run", run)
    with serving(lm) as client:
        first = client.send(TEXT, {"prompt": ["a"] * 20, "num_beams": 2})
        wait_until(lambda: batches)
        first.close()
        wait_until(lambda: 'gpt2_jax_requests_total{status="499"}' in client.metrics())
        release.set()
        assert (
            client.ask(TEXT, {"prompt": "a", "num_beams": 2})[0] == 200
        )  # It waits for whatever the first still does.
    assert len(batches) == 2


def test_a_failure_is_reported_and_logged_without_the_prompt(client, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    body = {"prompt": "private words", "max_tokens": 2}
    with monkeypatch.context() as patch:
        patch.setattr("gpt2_jax.engine.sequence.Sequence.extend", lambda *_: RuntimeError("the device is gone"))
        assert client.ask(TEXT, body)[0] == 500
        assert '"type": "server_error"' in client.ask(TEXT, body | {"stream": True})[1]
    assert client.ask(TEXT, body)[0] == 200
    assert "the device is gone" in caplog.text
    assert "private" not in caplog.text


@pytest.fixture(scope="module")
def real():
    """The command, in a process of its own."""
    flags = ["--model", str(MODEL), "--name", "tiny", "--port", "0", "--max-batch-size", "4", "--dtype", "float32"]
    with subprocess.Popen(
        [sys.executable, "-m", "gpt2_jax.cli", "serve", *flags], stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            port = next(found[1] for line in child.stderr if (found := re.search(r"127.0.0.1:(\d+)/v1", line)))
            client = Client(int(port))
            assert "ready\n" in child.stderr
            client.child = child
            yield client
        finally:
            child.kill()


@pytest.mark.slow
def test_the_real_process_gives_the_librarys_results(real, lm):
    assert real.ask("/health")[0] == 200
    api, fields, options = real.openai, dict(model="tiny", seed=3, max_tokens=9), dict(temperature=1, seed=3)
    text, chat = lm.generate("a", max_new_tokens=9, **options).text, lm.chat(HELLO, max_new_tokens=9, **options).text
    assert api.completions.create(prompt="a", **fields).choices[0].text == text
    assert "".join(one.choices[0].text for one in api.completions.create(prompt="a", stream=True, **fields)) == text
    assert api.chat.completions.create(messages=HELLO, **fields).choices[0].message.content == chat
    chunks = api.chat.completions.create(messages=HELLO, stream=True, **fields)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == chat
    reply = api.chat.completions.parse(model="tiny", seed=3, messages=HELLO[1:], response_format=Pet)
    expected = lm.chat(
        HELLO[1:], json_schema=Pet.model_json_schema() | {"additionalProperties": False}, max_length=64, **options
    )
    assert reply.choices[0].message.parsed == Pet.model_validate_json(expected.text)


@pytest.mark.slow
def test_dropped_and_malformed_requests_disturb_no_other(real, lm):
    prompts = [f"the fox {number} " * (1 + number % 3) for number in range(40)]
    options = dict(temperature=1, eos_token_id=[])
    expected = lm.generate([gpt2_jax.Request(text, seed=7) for text in prompts], max_new_tokens=12, **options)

    def one(number):
        rng = random.Random(number)
        which, stream = rng.randrange(len(prompts)), rng.random() < 0.5
        if number % 10 == 0:
            path, body, status, _ = rng.choice(MISTAKES)
            assert real.ask(path, body)[0] == status
        elif number % 10 <= 2:
            with contextlib.closing(real.send(TEXT, LONG | {"n": 4, "stream": stream})) as connection:
                if stream:
                    with connection.getresponse() as response:
                        assert response.readline().startswith(b"data: ")
        else:
            status, reply = real.ask(TEXT, dict(prompt=prompts[which], seed=7, max_tokens=12, stream=stream, **options))
            replies = [json.loads(event[6:]) for event in reply.split("\n\n")[:-2]] if stream else [reply]
            assert (status, "".join(part["choices"][0]["text"] for part in replies)) == (200, expected[which].text)

    memory = []
    with ThreadPoolExecutor(16) as pool:
        for numbers in (range(1000), range(1000, 2000)):
            list(pool.map(one, numbers))
            memory.append(psutil.Process(real.child.pid).memory_info().rss)
    wait_until(lambda: not any(real.metrics()[f"gpt2_jax_{name}"] for name in ("pages_in_use", "running", "waiting")))
    assert 'gpt2_jax_requests_total{status="500"}' not in real.metrics()
    assert memory[1] - memory[0] < 8 * 2**20


@pytest.mark.slow
def test_sigterm_lets_a_running_request_finish(real):
    """This ends the process, so it comes last."""
    with contextlib.closing(real.send(TEXT, LONG | {"n": 128, "stream": True})) as connection:
        response = connection.getresponse()
        real.child.send_signal(signal.SIGTERM)
        events = response.read().decode()
    assert (events.count('"finish_reason": "length"'), events[-14:]) == (128, "data: [DONE]\n\n")
    assert (real.child.wait(60), real.child.stderr.read()) == (0, "")
