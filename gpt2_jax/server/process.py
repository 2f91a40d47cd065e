"""Listening, warming up and shutting down."""

import gc
import ipaddress
import signal
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Future

import uvicorn

from gpt2_jax.checks import check_integer
from gpt2_jax.engine.executor import Worker
from gpt2_jax.server.app import Service
from gpt2_jax.server.guards import Access

# The GPU stands idle while the engine's thread waits to take the interpreter from the server's, by default for 5 ms.
_SWITCH_INTERVAL = 0.0003


def bind(host: str, port: int, api_key: str | None) -> tuple[socket.socket, Access]:
    """Takes the port, so that one in use is found before the model loads. Nobody can connect until `run`."""
    check_integer("port", port, 0, 65535)
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found, key=lambda one: one[0])  # IPv4, if the name has both
        is_local = ipaddress.ip_address(address[0]).is_loopback
        if not is_local and not api_key:
            raise ValueError(f"other machines can reach {address[0]}: set GPT2_JAX_API_KEY, or pass --api-key")
        # asyncio sends small writes at once only on a socket whose protocol is named.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host} port {port} ({error.strerror}): change --host or --port") from None
    names = {*(Access.hosts or ()), _in_url(host.lower()), _in_url(str(address[0]))}
    return listener, Access(frozenset(names) if is_local else None, api_key or None)


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{_in_url(host)}:{port}"


def run(service: Service, listener: socket.socket, on_warm: Callable[[], object]) -> None:
    """Serves until SIGTERM or Ctrl-C. Then it takes no new connections, and lets the requests that it has finish."""
    # A load balancer keeps a connection for 60 seconds, and may lose a request if we close it first.
    config = uvicorn.Config(service.app, log_level="warning", access_log=False, ws="none", timeout_keep_alive=75)
    server, worker = uvicorn.Server(config), Worker()

    def stop(*_: object) -> None:
        server.should_exit = True

    def warm_up() -> None:
        service.warm_up()
        gc.freeze()  # A full collection would otherwise walk all of JAX, while every request waits.
        sys.setswitchinterval(_SWITCH_INTERVAL)
        on_warm()

    listener.listen(config.backlog)
    signal.signal(signal.SIGTERM, stop)  # uvicorn raises the signal again when it is done, which would kill us.
    warming: Future[None] = worker.submit(warm_up)
    warming.add_done_callback(lambda _: stop() if warming.exception() else None)
    server.run([listener])
    if warming.done():
        warming.result()


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
