"""Asking the other replicas' admin ports, for views that cover the whole cluster."""

import asyncio
import ssl
from typing import Generic, NamedTuple, TypeVar

import aiohttp
import msgspec

from kvhome.placement.state import FleetState

# A page should not hang for one replica.
ANSWER_SECONDS = 2

T = TypeVar("T")


class Gathered(NamedTuple, Generic[T]):
    answers: list[T]
    # The ids of the replicas that gave none.
    silent: list[str]


class Peers:
    def __init__(
        self, state: FleetState, token: str | None = None, tls: ssl.SSLContext | None = None
    ) -> None:
        self._state, self._tls = state, tls
        self._headers = {"authorization": f"Bearer {token}"} if token else {}

    async def gather(self, path: str, shape: type[T]) -> Gathered[T]:
        """GETs a path, such as `/api/v1/nodes`, from every replica but this one."""
        others = [
            each for each in self._state.store.replicas.values() if each.id != self._state.replica
        ]
        answers = await asyncio.gather(
            *(self._ask(each.admin_url + path, shape) for each in others)
        )
        return Gathered(
            [answer for answer in answers if answer is not None],
            [each.id for each, answer in zip(others, answers, strict=True) if answer is None],
        )

    async def _ask(self, url: str, shape: type[T]) -> T | None:
        timeout = aiohttp.ClientTimeout(ANSWER_SECONDS)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session,
                session.get(url, headers=self._headers, ssl=self._tls or True) as reply,
            ):
                return msgspec.json.decode(await reply.read(), type=shape)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return None
