"""HTTP towards the engines, for clients' requests and for the router's own."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec
from yarl import URL

# These describe one hop, or a body as it was before the server decoded it.
HOP_HEADERS = frozenset(
    {
        *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te"),
        *("trailer", "transfer-encoding", "upgrade", "expect", "host", "date", "server"),
        *("content-length", "content-encoding", "accept-encoding"),
    }
)
CONNECT_SECONDS = 3
# uvicorn closes an idle connection after 5 s. Leaving first avoids sending into that close.
KEEP_ALIVE_SECONDS = 3


class EngineError(Exception):
    """An engine or a pool did not answer as it should. The message never quotes what it sent."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unreachable(EngineError):
    """No connection was made, so the engine has seen nothing of the request."""


class Reply:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.streamed = response.content_type == "text/event-stream"
        self.headers = [(k, v) for k, v in response.headers.items() if k.lower() not in HOP_HEADERS]
        self._content = response.content

    async def chunks(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._content.readany():
                yield chunk
        except aiohttp.ClientError:
            raise EngineError("the reply was cut short") from None


class Engines:
    def __init__(self, key: str | None = None) -> None:
        self._own_headers = {"authorization": f"Bearer {key}"} if key else {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept-encoding", "user-agent"),
        )

    async def close(self) -> None:
        await self._session.close()

    def may_act_for(self, headers: Mapping[str, str]) -> bool:
        """The router's key does no work for a client that brought none."""
        return not self._own_headers or "authorization" in headers or "x-api-key" in headers

    @asynccontextmanager
    async def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None
    ) -> AsyncIterator[Reply]:
        """Sends with the caller's credentials alone. Leaving early hangs up on the engine."""
        passed = {k.lower(): v for k, v in headers.items() if k.lower() not in HOP_HEADERS}
        if "x-api-key" in passed:  # Anthropic's SDK sends this, and vLLM reads only the other
            passed.setdefault("authorization", f"Bearer {passed['x-api-key']}")
        if body:
            passed["content-type"] = "application/json"
        try:
            response = await self._session.request(
                method, URL(url, encoded=True), headers=passed, data=body, allow_redirects=False
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise Unreachable("cannot connect") from None
        except aiohttp.ClientError:
            raise EngineError("the connection ended with no reply") from None
        async with response:
            yield Reply(response)

    @asynccontextmanager
    async def ask(
        self, url: str, body: bytes | None = None, with_key: bool = True
    ) -> AsyncIterator[Reply]:
        """A call of the router's own, which must succeed."""
        method, headers = "POST" if body else "GET", self._own_headers if with_key else {}
        async with self.send(method, url, headers, body) as reply:
            if reply.status >= 300:
                raise EngineError(f"{URL(url).path} answered {reply.status}", reply.status)
            yield reply

    async def read(self, url: str, body: bytes | None = None, with_key: bool = True) -> bytes:
        async with self.ask(url, body, with_key) as reply:
            return b"".join([chunk async for chunk in reply.chunks()])

    async def read_json(
        self, url: str, shape: Any, body: bytes | None = None, with_key: bool = True
    ) -> Any:
        try:
            return msgspec.json.decode(await self.read(url, body, with_key), type=shape)
        except msgspec.DecodeError:
            raise EngineError(f"{URL(url).path} answered in an unknown format") from None
