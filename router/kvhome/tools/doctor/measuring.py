"""The checks that send prompts, in order, on a few engines of one model and one at a time."""

from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from dataclasses import dataclass

from kvhome.app.settings import Settings
from kvhome.engines.client import EngineError, Engines
from kvhome.fleet.node import Role
from kvhome.prompt.rewrites import Rewrites
from kvhome.request.handoffs import rules_of
from kvhome.tools.doctor.caching import Caching, check_caching, measure_caching
from kvhome.tools.doctor.engines import Engine
from kvhome.tools.doctor.finding import Check, Finding
from kvhome.tools.doctor.handoff import check_handoff, check_sglang_handoff, pairs_of_roles
from kvhome.tools.doctor.hybrids import check_hybrid
from kvhome.tools.doctor.pool import check_pool
from kvhome.tools.doctor.probe import Probe
from kvhome.tools.doctor.progress import Progress
from kvhome.tools.doctor.queueing import check_queueing
from kvhome.tools.doctor.sharing import check_tenants, check_weights
from kvhome.tools.doctor.templates import (
    LATER_ROLES,
    check_billing_line,
    check_system_messages,
    made_up_history,
)


@dataclass
class Measuring:
    client: Engines
    settings: Settings
    rewrites_by_tenant: Mapping[str, Rewrites]
    progress: Progress
    has_tenants: bool

    async def check_sharing(
        self, engines: Sequence[Engine], drawn: Sequence[Engine]
    ) -> AsyncIterator[Finding]:
        """Checks weights and salts on the drawn engines, and on one engine of each other build."""
        by_build = {(each.node.engine, each.node.version): each for each in (*engines, *drawn)}
        for engine in dict.fromkeys([*drawn, *by_build.values()]):
            self.progress.begin(f"asking {engine.node.name} about its weights")
            yield await check_weights(self.client, engine, self.settings.shares_kv)
            if self.has_tenants:
                self.progress.begin(f"trying two salts on {engine.node.name}")
                yield await check_tenants(self.client, engine)

    async def run(self, engines: Sequence[Engine]) -> AsyncIterator[Finding]:
        """Where a check takes one node or one pair, the earliest in `engines` are preferred."""
        probes = [Probe(self.client, each) for each in engines if not each.started_as]
        for pair in self._sglang_pairs(engines):
            self.progress.begin(f"handing a prompt from {pair.name}")
            finding = await check_sglang_handoff(pair)
            yield finding
            if finding.verdict == "ok":
                probes.append(pair)

        measured: list[Caching] = []
        for probe in probes:
            self.progress.begin(f"measuring the cache of {probe.name}")
            try:
                measured.append(await measure_caching(probe))
            except EngineError as error:
                yield _broken("engines", probe.name, error)
                continue
            for finding in check_caching(measured[-1]):
                yield finding

        usable = [each for each in measured if each.works is not False]
        for part in (self._handoffs(measured), self._templates(usable), self._queueing(usable)):
            async for finding in part:
                yield finding
        if engines:
            async for finding in self._pool(usable, engines[0].model):
                yield finding

    def _sglang_pairs(self, engines: Sequence[Engine]) -> list[Probe]:
        """SGLang's prefill and decode engines answer only together, so each is put in a pair."""
        prefills = [each for each in engines if each.started_as is Role.PREFILL]
        decodes = [each for each in engines if each.started_as is Role.DECODE]
        count = max(len(prefills), len(decodes)) if prefills and decodes else 0
        return [
            Probe(self.client, decodes[n % len(decodes)], prefills[n % len(prefills)])
            for n in range(count)
        ]

    async def _handoffs(self, measured: Sequence[Caching]) -> AsyncIterator[Finding]:
        if (handoff := self.settings.handoff) and not rules_of(handoff).is_mandatory:
            for source, target in pairs_of_roles(measured, handoff):
                pair = f"{source.probe.name} to {target.probe.name}"
                self.progress.begin(f"handing a prompt from {pair}")
                yield await check_handoff(source, target, handoff)

    async def _templates(self, usable: Sequence[Caching]) -> AsyncIterator[Finding]:
        """Checks one engine of each build, and each engine whose drain is held."""
        by_build: dict[object, Caching] = {}
        for each in usable:
            engine, node = each.probe.engine, each.probe.engine.node
            build = engine.dialect.name, node.version
            by_build.setdefault(node if node.state.held else build, each)
        for caching in by_build.values():
            name, history = caching.probe.name, made_up_history(caching)
            self.progress.begin(f"editing a prompt on {name}")
            check = check_hybrid(caching, self.rewrites_by_tenant.values())
            yield await _unless_broken("hybrid", name, check)
            self.progress.begin(f"trying a billing line on {name}")
            check = check_billing_line(caching.probe, self.settings.rewrites())
            yield await _unless_broken("billing-line", name, check)
            for api in LATER_ROLES:
                self.progress.begin(f"trying later system messages on {name}, at {api.path}")
                check = check_system_messages(caching, api, history, self.rewrites_by_tenant)
                yield await _unless_broken("system-messages", name, check)

    async def _queueing(self, usable: Sequence[Caching]) -> AsyncIterator[Finding]:
        answering = [each for each in usable if each.probe.engine.node.role is not Role.PREFILL]
        for caching in answering[:1]:
            self.progress.begin(f"sending warm requests beside a long one to {caching.probe.name}")
            yield await _unless_broken("queueing", caching.probe.name, check_queueing(caching))

    async def _pool(self, usable: Sequence[Caching], model: str) -> AsyncIterator[Finding]:
        kind = self.settings.pool
        alone = [each for each in usable if not each.probe.prefill]
        if len(alone) > 1:
            # The target should be the engine that counts cached tokens, if only one does.
            source, target = sorted(alone[:2], key=lambda caching: caching.reports)
            self.progress.begin(f"trying a pool from {source.probe.name} to {target.probe.name}")
            pool = self.settings.pool_client(self.client)
            try:
                async for finding in check_pool(source, target, kind, pool):
                    yield finding
            except EngineError as error:
                yield _broken("pool", model, error)
        elif kind != "none":
            yield Finding("pool", "skip", model, "it takes two engines that cache and answer alone")


async def _unless_broken(check: Check, subject: str, checking: Awaitable[Finding]) -> Finding:
    try:
        return await checking
    except EngineError as error:
        return _broken(check, subject, error)


def _broken(check: Check, subject: str, error: EngineError) -> Finding:
    return Finding(check, "fail", subject, f"a prompt failed: {error}", "See the engine's log.")
