"""Forwarding a request that has no prompt to remember, such as an embedding or a token count."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from functools import partial

from kvhome.engines.client import node_headers, passed_headers
from kvhome.placement.node import Node
from kvhome.prompt.parsed import salted
from kvhome.request.admission import Ticket
from kvhome.request.attempts import Attempts
from kvhome.request.response import Answer
from kvhome.request.router import Router
from kvhome.request.watchdog import Watch

# For its time limit only, which is generous.
BYTES_PER_TOKEN = 4

# Picks a node other than those tried, or raises `Refusal`.
Chooser = Callable[[Collection[Node]], Node]


async def by_load(router: Router, ticket: Ticket, body: bytes) -> tuple[bytes, Chooser]:
    """The body as the engine is to get it, and what picks the least busy node with its model."""
    fields = await router.parser.address(body)
    if ticket.tenant.name:
        body = salted(body, fields.cache_salt, ticket.tenant.key)
    return body, partial(router.placer.idlest, fields.model)


@asynccontextmanager
async def forward_errand(
    router: Router, ticket: Ticket, method: str, target: str, body: bytes, choose: Chooser
) -> AsyncIterator[Answer]:
    attempts = Attempts(router.failover, choose, ticket.headers["x-request-id"])
    tokens = len(body) / BYTES_PER_TOKEN
    while not attempts.answered:
        node, reuse = attempts.choose(), attempts.may_reuse_connection
        headers = passed_headers(ticket.headers) | node_headers(node)
        with (
            attempts.on(node),
            node.ledger.errand(),
            await router.engines.send(method, node.url + target, headers, body, reuse) as reply,
            router.watchdog.watching(Watch(node, reply, tokens, 0, 0)) as watch,
        ):
            await reply.begun()
            attempts.judge(node, reply.status)
            yield Answer(watch, attempts)
