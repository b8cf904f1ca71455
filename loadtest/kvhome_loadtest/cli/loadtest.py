"""`kvhome loadtest`."""

import math
import re
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Annotated, Literal

from cyclopts import Parameter

from kvhome.errors import UserError
from kvhome_loadtest.cli.bounds import Amount, Count, within
from kvhome_loadtest.cli.dry_run import describe
from kvhome_loadtest.cli.report_options import ReportOptions
from kvhome_loadtest.cli.running import INTERRUPTED_STATUS, run_interruptibly, with_progress
from kvhome_loadtest.cli.workload_options import DEFAULT_SESSIONS, WorkloadOptions
from kvhome_loadtest.live.apis import APIS
from kvhome_loadtest.live.endpoints import NODE_HEADER, Access, Endpoint, connect
from kvhome_loadtest.live.player import SESSION_HEADER, Client, Player
from kvhome_loadtest.report.result import Result
from kvhome_loadtest.report.summary import summarize
from kvhome_loadtest.workloads.session import Shape, unshareable

HOPELESS_REQUESTS = 10  # if this many fail before one succeeds, the set-up is wrong


@Parameter(name="*", group="Target")
@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    url: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = ()
    """The endpoint: http://HOST:PORT, with or without /v1, or grpc://HOST:PORT. Several stand for
    replicas, and take requests in rotation."""
    api: Literal["chat", "messages"] = "chat"
    """OpenAI's chat completions, or Anthropic's Messages."""
    model: str | None = None
    """The default is the first in /v1/models."""
    api_key: Annotated[str | None, Parameter(env_var="KVHOME_API_KEY")] = field(
        default=None, repr=False
    )
    """The key to send."""
    session_header: str = SESSION_HEADER
    """The request header that carries a session's id."""
    node_header: str = NODE_HEADER
    """The reply header that names the node."""
    concurrency: Count = None
    """Sessions live at once. The default is all of them, or 16 of a Claude Code trace."""
    duration: Amount = None
    """Stop after this many seconds."""
    timeout: Annotated[float, Parameter(validator=within(0.001))] = 600.0
    """Seconds to wait for one whole reply."""
    control: bool = False
    """Then send the same load with unshareable prefixes, to measure what the cache saves."""

    def __post_init__(self) -> None:
        for header in (self.session_header, self.node_header):
            if not re.fullmatch(r"[\w.-]+", header, re.ASCII):
                raise UserError(f"{header!r} is not a header's name")
        if not re.fullmatch(r"[ -~]*", (self.api_key or "").strip()):
            raise UserError("--api-key has characters that a header cannot carry")


def loadtest(
    *,
    target: TargetOptions | None = None,
    workload: WorkloadOptions | None = None,
    output: ReportOptions | None = None,
    dry_run: bool = False,
) -> None:
    """Measure what a router, or any OpenAI or Anthropic endpoint, does for cache hits.

    Example: `kvhome loadtest --url http://127.0.0.1:8080 --sessions 32 --turns 20 --speed 10`

    Parameters
    ----------
    dry_run
        Send nothing: print the workload's size and ideal hit rate.
    """
    test = _Test(target or TargetOptions(), workload or WorkloadOptions())
    output = output or ReportOptions()
    if dry_run:
        return describe(test.workload, as_json=output.json)
    if not test.target.url:
        raise UserError("give the endpoint with --url, such as --url http://127.0.0.1:8080")

    failure, whole = None, True
    try:
        whole = run_interruptibly(test.run())
    except UserError as error:  # such as a broken line, deep in a trace
        if not test.results:
            raise
        failure = error
    report = summarize(
        test.results,
        warmup_seconds=output.warmup,
        prices=output.prices,
        gap_sweep=test.workload.gap_sweep,
    )
    if failure or not whole:
        report.notes.append("The run was cut short.")
    if test.unanswered:
        report.notes.append(
            f"{test.unanswered:,} requests were still in flight at the end, and are in no figure."
        )
    if oversized := test.shape.oversized_turns:
        report.notes.append(f"{oversized:,} requests were left out: they exceed the context.")
    if report.errors and test.shape.max_tokens == math.inf and not test.workload.gap_sweep:
        report.notes.append(
            "The endpoint states no context. If prompts were too long, set --context."
        )
    output.publish(report, f"{test.workload.name} against {', '.join(test.target.url)}")
    if failure:
        raise failure
    if not whole:
        sys.exit(INTERRUPTED_STATUS)
    if report.errors == report.requests:
        cause = test.results[0].error if test.results else "none was sent and answered"
        raise UserError(f"no request succeeded: {cause}")
    if not report.measured.requests:
        raise UserError(f"nothing was measured: the run ended within --warmup {output.warmup:g}")
    return output.enforce(report)


class _Test:
    def __init__(self, target: TargetOptions, workload: WorkloadOptions) -> None:
        self.target = target
        self.workload = workload
        self.shape = Shape()
        self._players: list[Player] = []

    @property
    def results(self) -> list[Result]:
        return [result for player in self._players for result in player.results]

    @property
    def unanswered(self) -> int:
        return sum(player.in_flight for player in self._players)

    async def run(self) -> None:
        target = self.target
        access = Access(APIS[target.api], (target.api_key or "").strip(), target.node_header)
        async with AsyncExitStack() as stack:
            endpoints = [await stack.enter_async_context(connect(u, access)) for u in target.url]
            model, context_tokens = await self._model(endpoints)
            client = Client(access, model, target.session_header.lower(), target.timeout)
            await self._play(endpoints, client, context_tokens)
            if target.control and not all(result.error for result in self.results):
                await self._play(endpoints, replace(client, control=True), context_tokens)

    async def _model(self, endpoints: list[Endpoint]) -> tuple[str, int | None]:
        listed = [model for endpoint in endpoints for model in await endpoint.models()]
        if not (name := self.target.model or (listed and listed[0].id)):
            raise UserError(f"{self.target.url[0]} lists no models, so name one with --model")
        stated_tokens = next((model.max_model_len for model in listed if model.id == name), None)
        return name, self.workload.context or stated_tokens

    async def _play(self, endpoints: list[Endpoint], client: Client, context: int | None) -> None:
        workload, player = self.workload, Player(endpoints, client)
        self._players.append(player)
        self.shape = workload.shape(context)
        sessions = workload.build(self.shape, context)
        live = self.target.concurrency or (None if workload.trace else workload.session_count)
        began, limit_seconds = monotonic(), self.target.duration

        def give_up() -> bool:
            if limit_seconds is not None and monotonic() - began > limit_seconds:
                return True
            results = player.results
            return len(results) >= HOPELESS_REQUESTS and all(result.error for result in results)

        await with_progress(
            player.play(
                unshareable(sessions) if client.control else sessions, live or DEFAULT_SESSIONS
            ),
            player,
            "Control" if client.control else "Requests",
            workload.request_count,
            give_up,
        )
