"""Puts a question to every replica's memory, for views that cover the whole cluster."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, get_type_hints

import aiohttp
from aiohttp import web
from msgspec import DecodeError, msgpack

from kvhome.admin.memory import Memory, Question
from kvhome.errors import Refusal
from kvhome.placement.state import FleetState

# A page should not hang for one replica.
ANSWER_SECONDS = 2
PATH = "/api/v1/memory/"

T = TypeVar("T")
Asking = Callable[[Memory, Question], Awaitable[T]]

QUESTIONS: tuple[Asking[Any], ...] = (
    *(Memory.sums, Memory.bill, Memory.timeline, Memory.top_sessions, Memory.sessions),
    *(Memory.turns, Memory.children, Memory.named_sessions, Memory.sessions_starting),
    Memory.requests,
)
_DECODERS = {each: msgpack.Decoder(get_type_hints(each)["return"]) for each in QUESTIONS}


class Peers:
    def __init__(
        self, state: FleetState, token: str | None = None, tls: ssl.SSLContext | None = None
    ) -> None:
        self._state, self._tls = state, tls
        self._headers = {"authorization": f"Bearer {token}"} if token else {}

    def urls(self) -> dict[str, str]:
        """The admin port of every replica but this one."""
        replicas, own = self._state.store.replicas, self._state.replica
        return {id: each.admin_url for id, each in replicas.items() if id != own}

    @property
    def cut_off(self) -> bool:
        return self._state.cut_off

    async def ask(self, url: str, asking: Asking[T], question: Question) -> T | None:
        """None if it does not answer, or is of a version that cannot."""
        timeout = aiohttp.ClientTimeout(ANSWER_SECONDS)
        try:
            async with aiohttp.request(
                "POST",
                url + PATH + asking.__name__,
                data=msgpack.encode(question),
                headers=self._headers,
                ssl=self._tls or True,
                timeout=timeout,
                raise_for_status=True,
            ) as reply:
                answer: T = _DECODERS[asking].decode(await reply.read())
                return answer
        except (aiohttp.ClientError, TimeoutError, DecodeError):
            return None


class Inquiry:
    """The questions behind one view. A replica that fails to answer one is not asked the rest."""

    def __init__(self, memory: Memory, peers: Peers) -> None:
        self._memory, self._peers, self._urls = memory, peers, peers.urls()
        self.silent: list[str] = []

    async def ask(self, asking: Asking[T], question: Question) -> list[T]:
        urls = {id: url for id, url in self._urls.items() if id not in self.silent}
        own, others = await asyncio.gather(
            asking(self._memory, question),
            asyncio.gather(*(self._peers.ask(url, asking, question) for url in urls.values())),
        )
        self.silent += [id for id, answer in zip(urls, others, strict=True) if answer is None]
        return [own, *(answer for answer in others if answer is not None)]

    def gaps(self, since: float | None) -> list[str]:
        """What the answers are known to lack, of the time from `since`."""
        departures = self._memory.events.departures
        stopped = [id for id, at in departures.items() if at > (since or 0)]
        gaps = []
        if self.silent:
            why = "did not answer, or runs another version"
            gaps.append(f"Replica {_listed(self.silent)} {why}, so its turns are missing.")
        if stopped:
            gaps.append(f"Replica {_listed(stopped)} has stopped, so its turns are missing.")
        if self._peers.cut_off:
            gaps.append("This replica cannot use etcd, so it may not know of every other replica.")
        return gaps


def answering(memory: Memory) -> list[web.RouteDef]:
    """The routes on which other replicas ask this one."""

    def route(asking: Asking[Any]) -> web.RouteDef:
        async def answer(request: web.Request) -> web.Response:
            try:
                question = msgpack.decode(await request.read(), type=Question)
            except DecodeError as error:
                raise Refusal(400, f"not a replica's question: {error}") from None
            return web.Response(body=msgpack.encode(await asking(memory, question)))

        return web.post(PATH + asking.__name__, answer)

    return [route(asking) for asking in QUESTIONS]


def _listed(ids: list[str]) -> str:
    return ", ".join(ids[:3]) + (f" and {len(ids) - 3} more" if len(ids) > 3 else "")
