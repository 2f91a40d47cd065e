"""The routes, and the life of one request."""

import asyncio
import contextlib
import functools
import json
import logging
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gpt2_jax.checks import check_integer
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.server import guards, tokens
from gpt2_jax.server.guards import Access
from gpt2_jax.server.jobs import Job, Piece
from gpt2_jax.server.metrics import Metrics
from gpt2_jax.server.protocol import ApiError, Body, ChatBody, CompletionBody
from gpt2_jax.server.replies import ChatReply, CompletionReply, Json, Reply

_QUICK_BYTES = 8192  # A body up to this size is checked sooner than another thread could be woken for it.
_CLIENT_WENT_AWAY = 499  # as nginx counts it
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]

_log = logging.getLogger(__name__)


class Service:
    """Serves `lm` as the model `name`. Its `app` is an ASGI application, which is healthy once `warm_up` has run.

    Args:
      max_queue: the completions that may wait beside a full batch. Past that, a request gets a 429.
    """

    def __init__(self, lm: LanguageModel, name: str, access: Access, max_queue: int) -> None:
        self._lm, self._name, self._access, self._metrics = lm, name, access, Metrics(lm.engine)
        batch_size = lm.engine.sizes(lm.call({}, 1).source).rows[-1]
        self._room = batch_size + check_integer("max_queue", max_queue, 0)
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "gpt2-jax"}
        self._warm = threading.Event()
        # Scores and beam searches use the device beside the engine, so they take turns.
        self._device_thread = ThreadPoolExecutor(1)

        self.app = FastAPI(openapi_url=None, redirect_slashes=False)
        self.app.add_exception_handler(HTTPException, self._no_such_route)
        self._route("GET", "/health", self._health, needs_key=False)
        self._route("GET", "/metrics", self._report)
        self._route("GET", "/v1/models", self._models)
        self._route("GET", "/v1/models/{name:path}", self._models)
        self._route("POST", "/v1/completions", functools.partial(self._complete, CompletionBody))
        self._route("POST", "/v1/chat/completions", functools.partial(self._complete, ChatBody))
        self._route("GET", "/tokenizer_info", self._describe_tokenizer)
        self._route("POST", "/tokenize", functools.partial(self._convert, tokens.Tokenize))
        self._route("POST", "/detokenize", functools.partial(self._convert, tokens.Detokenize))

    def warm_up(self) -> None:
        self._lm.warm_up()
        self._lm.call({"regex": ".*"}, 1)  # The first grammar indexes the vocabulary.
        self._warm.set()

    def _route(
        self, method: str, path: str, handle: Callable[[Request], Awaitable[Response]], needs_key: bool = True
    ) -> None:
        async def guarded(request: Request) -> Response:
            try:
                self._access.check_host(request)
                if needs_key:
                    self._access.check_key(request)
                return await handle(request)
            except Exception as error:
                return self._refusal(error)

        self.app.add_route(path, guarded, [method])

    async def _no_such_route(self, request: Request, error: Any) -> Response:
        return self._refusal(ApiError(error.status_code, f"there is no {request.method} {request.scope['path']:.200}"))

    async def _health(self, _: Request) -> Response:
        return _json({"status": "ok"}) if self._warm.is_set() else _json({"status": "warming up"}, 503)

    async def _report(self, _: Request) -> Response:
        report = prometheus_client.generate_latest(self._metrics.registry)
        return Response(report, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        if "name" not in request.path_params:
            return _json({"object": "list", "data": [self._card]})
        self._check_model(request.path_params["name"])
        return _json(self._card)

    async def _describe_tokenizer(self, _: Request) -> Response:
        return _json(tokens.describe(self._lm.tokenizer))

    async def _convert(self, kind: type[tokens.Tokenize | tokens.Detokenize], request: Request) -> Response:
        def convert() -> Response:
            body = kind.parse(guards.parse_json(data))
            self._check_model(body.model or self._name)
            return _json(body.answer(self._lm.tokenizer))

        data = await guards.read_body(request)
        return await _run(convert, len(data) <= _QUICK_BYTES)

    def _check_model(self, name: str) -> None:
        if name != self._name:
            message = f"there is no model {name!r:.200} here: ask for {self._name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    async def _complete(self, kind: type[Body], request: Request) -> Response:
        arrived, data = time.perf_counter(), await guards.read_body(request)
        is_small = len(data) <= _QUICK_BYTES
        body = await _run(lambda: kind.parse(guards.parse_json(data)), is_small)
        self._check_model(body.model)
        return _UntilDisconnect(functools.partial(self._answer, body, is_small, arrived), self._count)

    async def _answer(self, body: Body, is_small: bool, arrived: float, send: Send) -> int:
        """Sends the whole response, and returns its status."""
        if self._room <= 0:
            full = ApiError(429, "the queue is full: try again shortly", code="queue_full")
            return await _send(_json(full.body, full.status), send)
        self._room -= body.choice_count
        try:
            has_grammar = body.response_format or body.json_schema is not None or body.regex or body.choices
            job = await _run(functools.partial(Job, self._lm, body), is_small and not has_grammar)
            reply = await self._begin_reply(body, job)
            async with contextlib.aclosing(self._pieces(job, arrived)) as pieces:
                if body.stream:
                    return await _stream(reply, pieces, send)
                whole = [piece async for some in pieces for piece in some]
            response = await _run(lambda: _json(reply.whole(whole)), is_small and body.ranked is None)
        except Exception as error:
            failure = _as_api_error(error)
            response = _json(failure.body, failure.status)
        finally:
            self._room += body.choice_count
        return await _send(response, send)

    async def _begin_reply(self, body: Body, job: Job) -> Reply:
        if not isinstance(body, CompletionBody):
            return ChatReply(self._lm, body, job.prompts)
        begin = functools.partial(CompletionReply, self._lm, body, job.prompts)
        if body.echo and body.ranked is not None:
            return await asyncio.wrap_future(self._device_thread.submit(begin))
        return await _run(begin, not body.echo and body.ranked is None)

    def _pieces(self, job: Job, arrived: float) -> AsyncGenerator[list[Piece]]:
        async def search() -> AsyncGenerator[list[Piece]]:
            found = job.search()  # A prompt at a time, so that no further batch runs once the client has gone.
            while pieces := await asyncio.wrap_future(self._device_thread.submit(lambda: next(found, None))):
                yield pieces

        if job.is_search:
            return search()
        return job.pieces(lambda: self._metrics.first_token.observe(time.perf_counter() - arrived))

    def _refusal(self, error: Exception) -> Response:
        failure = _as_api_error(error)
        self._count(failure.status)
        return _json(failure.body, failure.status)

    def _count(self, status: int) -> None:
        self._metrics.requests.labels(status).inc()


class _UntilDisconnect(Response):
    """Runs `answer`, and cancels it if the client goes away, whether or not anything has been sent."""

    def __init__(self, answer: Callable[[Send], Awaitable[int]], count: Callable[[int], None]) -> None:
        super().__init__()
        self._answer, self._count = answer, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left to receive is the disconnect.
        answer, gone = asyncio.ensure_future(self._answer(send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            self._count(answer.result() if answer.done() else _CLIENT_WENT_AWAY)
        finally:
            answer.cancel()
            gone.cancel()


async def _run[T](function: Callable[[], T], is_quick: bool) -> T:
    return function() if is_quick else await asyncio.to_thread(function)


async def _stream(reply: Reply, pieces: AsyncGenerator[list[Piece]], send: Send) -> int:
    """Once the status has been sent, an error can only be an event."""
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for some in pieces:
            await send({"type": "http.response.body", "body": _events(reply.chunks(some)), "more_body": True})
        status, last = 200, reply.last_chunks()
    except Exception as error:
        failure = _as_api_error(error)
        status, last = failure.status, [failure.body]
    await send({"type": "http.response.body", "body": _events(last) + b"data: [DONE]\n\n"})
    return status


async def _send(response: Response, send: Send) -> int:
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body})
    return response.status_code


def _events(chunks: list[Json]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


def _json(content: Json, status: int = 200) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(status)
    return Response(json.dumps(content), status, headers, "application/json")


def _as_api_error(error: Exception) -> ApiError:
    """The library raises ValueError for a caller's mistake."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValueError):
        return ApiError(400, f"{error!s:.1000}".replace("max_new_tokens", "max_tokens"))
    if isinstance(error, ClientDisconnect):
        return ApiError(_CLIENT_WENT_AWAY, "the body was cut short")
    _log.error("a request failed", exc_info=error)
    return ApiError(500, f"the server failed with a {type(error).__name__}: its log has the details")
