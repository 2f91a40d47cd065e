"""Who may ask, and how much they may send."""

import asyncio
import dataclasses
import hmac
import re
from typing import Any

import pydantic_core
from fastapi import Request

from gpt2_jax.server.protocol import ApiError

MOST_BYTES = 4 * 2**20
MOST_DEPTH = 64
_BODY_SECONDS = 60  # or a client that stalls would hold up a shutdown for ever


@dataclasses.dataclass(frozen=True)
class Access:
    """Neither check applies if its field is None."""

    hosts: frozenset[str] | None = frozenset({"localhost", "127.0.0.1", "[::1]"})
    api_key: str | None = dataclasses.field(default=None, repr=False)

    def check_host(self, request: Request) -> None:
        """A web page can point its own domain at the loopback address, but its requests still name that domain."""
        host = re.sub(r":\d*\Z", "", request.headers.get("host", "")).lower()
        if self.hosts is not None and host not in self.hosts:
            raise ApiError(403, f"the Host header must name one of {', '.join(sorted(self.hosts))}")

    def check_key(self, request: Request) -> None:
        if self.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()):
            message = "the API key is missing or wrong: send the header 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key")


async def read_body(request: Request) -> bytes:
    # A browser lets any page post a form here. For JSON it would first ask, and we send no CORS headers.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(400, "the body must be JSON, with the header 'Content-Type: application/json'")
    too_large = ApiError(413, f"the body has more than {MOST_BYTES:,} bytes: send fewer or shorter prompts")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MOST_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
    return bytes(body)


def parse_json(body: bytes) -> Any:
    too_deep = ApiError(400, f"the body is nested more than {MOST_DEPTH} deep: flatten it, as with $ref in a schema")
    try:
        value = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise too_deep if "recursion" in str(error) else ApiError(400, f"the body is not JSON: {error}") from None
    level = [value] if body.count(b"[") + body.count(b"{") > MOST_DEPTH else []
    for _ in range(MOST_DEPTH):
        inside = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [one for values in inside for one in values if isinstance(one, dict | list)]):
            return value
    raise too_deep
