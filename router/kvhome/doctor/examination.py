"""All the checks in order: those that cost nothing on every node, and the rest on a few."""

import asyncio
import random
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from kvhome.admin.client import Admin
from kvhome.app.settings import Settings
from kvhome.doctor.caching import Caching, check_caching, measure_caching
from kvhome.doctor.engines import Engine, check_descriptions, meet
from kvhome.doctor.etcd import EtcdChecks
from kvhome.doctor.finding import Check, Finding
from kvhome.doctor.fleet import Fleet, attach, check_workers, is_named, named_fleet, routers_fleet
from kvhome.doctor.pool import check_pool
from kvhome.doctor.probe import Probe
from kvhome.doctor.queueing import check_queueing
from kvhome.engines.client import EngineError, Engines
from kvhome.errors import UserError
from kvhome.placement.node import Node

# Prompts go to so many nodes of each of so many models, drawn by lot, and to one at a time.
MEASURED_NODES = 4
MEASURED_MODELS = 3
MET_AT_ONCE = 32


async def examine(settings: Settings, admin: Admin) -> AsyncIterator[Finding]:
    access = settings.etcd_access(needs_secret=False)
    if is_named(settings):
        fleet = named_fleet(settings)
    else:
        try:
            fleet = await routers_fleet(admin)
        except UserError as error:
            fleet = Fleet([], settings.pool)
            yield Finding("fleet", "fail", "", str(error), "Or name the engines with --node.")
        else:
            if not fleet.nodes:
                advice = "Check its --kubernetes-service, or that the workers share its etcd."
                yield Finding("fleet", "fail", "", "the router knows no engine", advice)

    if fleet.etcd_fault:
        advice = "Run doctor where the router runs, with its --etcd settings."
        yield Finding("etcd", "fail", "", f"the router cannot reach it: {fleet.etcd_fault}", advice)
    if access:
        async for finding in (etcd := EtcdChecks(settings, access)).run():
            yield finding
        attach(etcd.workers, fleet.nodes)
    else:
        yield Finding("etcd", "skip", "", "no --etcd is given")
    for finding in check_workers(fleet.nodes):
        yield finding

    client = Engines(settings.engine_key, settings.client_context())
    try:
        async for finding in _check_engines(
            client, fleet.nodes, replace(settings, pool=fleet.pool)
        ):
            yield finding
    finally:
        await client.close()


async def _check_engines(
    client: Engines, nodes: Sequence[Node], settings: Settings
) -> AsyncIterator[Finding]:
    by_model: dict[str, list[Engine]] = {}
    for start in range(0, len(nodes), MET_AT_ONCE):
        batch, has_key = nodes[start : start + MET_AT_ONCE], bool(settings.engine_key)
        for met in await asyncio.gather(*(meet(client, node, has_key) for node in batch)):
            if isinstance(met, Finding):
                yield met
            else:
                by_model.setdefault(met.model, []).append(met)

    drawn = random.sample(sorted(by_model), min(MEASURED_MODELS, len(by_model)))
    for model, engines in by_model.items():
        fit = [e for e in engines if e.metrics.prefix_caching is not False and not e.node.draining]
        measured = random.sample(fit, min(MEASURED_NODES, len(fit))) if model in drawn else []
        measured.sort(key=lambda engine: engine.node.name)
        yield Finding(
            "engines", "ok", model, f"{len(engines)} answering, {len(measured)} to measure"
        )
        for finding in check_descriptions(engines):
            yield finding
        async for finding in _measure(client, measured, settings):
            yield finding


async def _measure(
    client: Engines, engines: Sequence[Engine], settings: Settings
) -> AsyncIterator[Finding]:
    """These serve one model."""
    usable: list[Caching] = []
    for engine in engines:
        try:
            caching = await measure_caching(Probe(client, engine))
        except EngineError as error:
            yield _broken("engines", engine.node.name, error)
            continue
        for finding in check_caching(caching):
            yield finding
        usable += [caching] if caching.works is not False else []

    random.shuffle(usable)
    try:
        if usable:
            yield await check_queueing(usable[0])
    except EngineError as error:
        yield _broken("queueing", usable[0].probe.name, error)
    try:
        if len(usable) > 1:
            source, target = sorted(usable[:2], key=lambda caching: caching.reports)
            async for finding in check_pool(
                source, target, settings.pool, settings.pool_client(client)
            ):
                yield finding
        elif engines and settings.pool != "none":
            yield Finding("pool", "skip", engines[0].model, "it takes two engines that cache")
    except EngineError as error:
        yield _broken("pool", engines[0].model, error)


def _broken(check: Check, subject: str, error: EngineError) -> Finding:
    return Finding(check, "fail", subject, f"a prompt failed: {error}", "See the engine's log.")
