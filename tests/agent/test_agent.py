"""The agent with a real etcd, routers and simulated engines."""

import asyncio

import pytest
from aiohttp import web

from harness.processes import KVHOME, Process, until
from kvhome.errors import UserError
from kvhome.plumbing.tasks import in_background
from kvhome.v1.state_pb2 import DrainReport, NodeState, Replica
from kvhome_workers.agent import leaving
from kvhome_workers.agent.watch import NO_EVENTS, SILENT
from kvhome_workers.simulated.pool import SharedPool
from tests.agent.publisher import BLOCK_TOKENS, Publisher, answering, removed, stored, tag
from tests.support.fleet import SECRET, Conversation, state_of


async def worker_of(router, engine):
    def find():
        node = state_of(router).nodes.get(engine.name)
        return node and node.health.usable and node.worker

    return await until(find)


async def test_registered_engine_serves_and_only_its_own_restart_is_a_new_epoch(
    fleet, etcd, start_agent
):
    router = await fleet.router(etcd=etcd.endpoint, workers=True)
    engine, state = await fleet.engine(), state_of(router)
    agent = await start_agent(engine)
    first = await worker_of(router, engine)
    assert (await fleet.say(router, Conversation())).node == engine.name

    await agent.stop()
    await until(lambda: not state.store.workers)
    assert (await fleet.say(router, Conversation())).node == engine.name
    await start_agent(engine)
    await until(lambda: state.nodes[engine.name].worker.version > first.version)
    assert state.nodes[engine.name].state.epoch == 0
    await until(lambda: state.nodes[engine.name].worker.events_fault == NO_EVENTS)

    await engine.__aexit__(None, None, None)
    await fleet.engine(port=engine.port)
    await until(lambda: state.nodes[engine.name].state.uid != first.uid)
    assert state.nodes[engine.name].state.epoch > 0


async def test_restart_of_an_engine_that_gives_no_start_time_shows_in_its_counters(
    fleet, etcd, start_agent
):
    engine, counts = await fleet.engine(), [50]

    async def meddle(request, handler):
        if request.path == "/metrics":
            return web.Response(text=f"sglang:generation_tokens_total {counts[-1]}\n")
        return await handler(request)

    engine.meddle = meddle
    router = await fleet.router(etcd=etcd.endpoint)
    await start_agent(engine)
    first = await worker_of(router, engine)
    counts.append(0)
    await until(lambda: state_of(router).store.workers[engine.name].uid != first.uid)


async def test_agent_registers_again_in_an_etcd_that_was_wiped(fleet, etcd, start_agent):
    agent = await start_agent(await fleet.engine())
    await until(lambda: agent.registration.is_current)
    etcd.kill()
    etcd.wipe()
    await etcd.start()
    await until(lambda: etcd.ctl("get", "--prefix", "--keys-only", "/kvhome/v1/default/workers/"))


async def test_agent_with_another_secret_stops(fleet, etcd, start_agent):
    engine = await fleet.engine()
    await fleet.router(etcd=etcd.endpoint)
    agent = await start_agent(engine, secret="another secret, and as long")
    with pytest.raises(UserError, match="KVHOME_SECRET is not the one"):
        await agent.loops.beside(asyncio.sleep(30))


async def test_router_expects_only_what_the_events_say_is_left(fleet, etcd, start_agent):
    engine, publisher = await fleet.engine(), await fleet.enter_async_context(Publisher())
    engine.meddle = answering("/kv_event_sources", {"0": publisher.source._asdict()})
    router, conversation = await fleet.router(etcd=etcd.endpoint), Conversation(turn_bytes=8000)
    await start_agent(engine)
    await publisher.subscribed()
    reply = await fleet.say(router, conversation)
    blocks = range(1, reply.tokens // BLOCK_TOKENS)

    await publisher.send(stored(blocks, None, engine.seen[-1].headers["x-session-id"]))
    await publisher.send(removed(blocks[:19:-1]), lost=True)
    await publisher.send()
    await until(lambda: state_of(router).store.evictions)
    await fleet.say(router, conversation)

    session = await fleet.request("GET", router.admin, f"/api/v1/session?id={reply.session}")
    expected = session.json["turns"][-1]["expected_cached_tokens"]
    assert expected == pytest.approx(20 * BLOCK_TOKENS, rel=0.1)
    assert (await worker_of(router, engine)).events_fault == ""


async def test_each_rank_reports_as_its_own_node(fleet, etcd, start_agent):
    engine = await fleet.engine()
    ranks = [await fleet.enter_async_context(Publisher()) for _ in range(2)]
    router = await fleet.router(etcd=etcd.endpoint)
    await start_agent(engine, events=tuple(rank.source.endpoint for rank in ranks))
    await ranks[1].subscribed()
    await ranks[1].send(stored([1], None, tag(5)), removed([1]))
    assert list(await until(lambda: state_of(router).store.evictions)) == [
        (5, 1, f"{engine.name}@1")
    ]


async def test_sglangs_events_are_found_and_said_not_to_be_tied(fleet, etcd, start_agent):
    engine, publisher = await fleet.engine(), await fleet.enter_async_context(Publisher(binds=True))
    live, replay = (int(endpoint.rpartition(":")[2]) for endpoint in publisher.source[:2])
    ports = {"endpoint_host": "*", "endpoint_port_base": live, "replay_endpoint_port_base": replay}
    engine.meddle = answering("/server_info", {"kv_events": ports | {"dp_size": 1}})
    await publisher.send(*(stored([-number]) for number in range(20)), lost=True)
    router = await fleet.router(etcd=etcd.endpoint)
    await start_agent(engine)
    await worker_of(router, engine)
    await until(
        lambda: "cannot be tied" in state_of(router).store.workers[engine.name].events_fault
    )


async def test_source_that_stays_silent_while_the_engine_computes_is_a_fault(
    fleet, etcd, start_agent
):
    engine, router = await fleet.engine(), await fleet.router(etcd=etcd.endpoint)
    await start_agent(engine, events=(Publisher().source.endpoint,))
    assert (await worker_of(router, engine)).events_fault == ""
    await fleet.say(router, Conversation(turn_bytes=60_000))
    await until(lambda: state_of(router).store.workers[engine.name].events_fault == SILENT)


async def test_turn_shows_joules_only_on_a_node_with_a_meter(driver, fleet, etcd, start_agent):
    engine, conversation = await fleet.engine(), Conversation()
    router = await fleet.router(etcd=etcd.endpoint)
    first = await fleet.say(router, conversation)
    await start_agent(engine, gpus="all")

    async def is_metered():
        driver.millijoules[0] += 100_000
        await fleet.say(router, Conversation())
        return (await worker_of(router, engine)).joules_per_output_token

    await until(is_metered)
    await fleet.say(router, conversation)
    session = await fleet.request("GET", router.admin, f"/api/v1/session?id={first.session}")
    assert [turn["joules"] is not None for turn in session.json["turns"]] == [False, True]


async def test_sigterm_carries_sessions_and_waits_for_a_turn_in_flight(fleet, etcd):
    engines = await fleet.add_engines(2, pool=SharedPool(10**6))
    routers = [await fleet.router(etcd=etcd.endpoint, pool="lmcache") for _ in range(2)]
    idle, talking = Conversation(turn_bytes=4000), Conversation()
    old = fleet.engines[(await fleet.say(routers[0], idle)).node]
    while (await fleet.say(routers[1], talking)).node != old.name:
        talking = Conversation()
    release = asyncio.Event()

    async def hold(request, handler):
        if request.method == "POST":
            await release.wait()
        return await handler(request)

    old.meddle, seen = hold, len(old.seen)
    environment = {"KVHOME_ENGINE": old.url, "KVHOME_ETCD": etcd.endpoint, "KVHOME_SECRET": SECRET}
    with Process(*KVHOME, "worker", "--listen=127.0.0.1:0", env=environment) as worker:
        await worker_of(routers[0], old)
        turn = asyncio.create_task(fleet.say(routers[1], talking))
        await until(lambda: len(old.seen) > seen)
        worker.popen.terminate()
        await until(lambda: all(state_of(router).nodes[old.name].closed for router in routers))
        await asyncio.sleep(3 * leaving.POLL_SECONDS)
        assert "safe to stop" not in worker.output
        release.set()
        await turn
        assert await asyncio.to_thread(worker.popen.wait, 30) == 0, worker.output
        assert "is safe to stop" in worker.output

    await until(lambda: not state_of(routers[1]).store.workers)
    reply = await fleet.say(routers[1], idle)
    assert reply.node == next(engine.name for engine in engines if engine is not old)
    assert reply.cached > 0


async def test_drain_that_no_router_begins_is_an_error(fleet, etcd, start_agent, monkeypatch):
    monkeypatch.setattr(leaving, "BEGIN_SECONDS", 0.1)
    agent = await start_agent(await fleet.engine())
    await until(lambda: agent.registration.is_current)
    with pytest.raises(UserError, match="no router drains a node named 127"):
        await agent.drain(30)
    etcd.kill()
    with pytest.raises(UserError, match="not known to be safe to stop: etcd"):
        await agent.drain(0)


def test_drain_waits_for_every_replica_on_every_rank_and_no_other_node():
    done = DrainReport(drain=7, closed=True, carried=2)
    records = [
        *(NodeState(name=name, drain=7) for name in ("a@0", "a@1", "ab")),
        Replica(id="done", drains={"a@0": done, "a@1": done}),
        Replica(id="half", drains={"a@0": done}),
        Replica(id="old", drains={"a@0": done, "a@1": DrainReport(drain=5, closed=True)}),
    ]
    assert leaving.progress_of("a", records) == leaving.Progress(True, 8, ("half", "old"))
    assert not leaving.progress_of("a", records[:3]).begun


async def test_roles_from_workers_split_a_cold_turn(fleet, etcd):
    router = await fleet.router(etcd=etcd.endpoint, workers=True, handoff="nixl")
    prefill, decode = await fleet.add_engines(2, handoff="nixl")
    worker = *KVHOME, "worker", "--listen=127.0.0.1:0", f"--etcd={etcd.endpoint}"
    environment = {"KVHOME_SECRET": SECRET}
    with (
        Process(*worker, f"--engine={prefill.url}", "--role=prefill", env=environment),
        Process(*worker, f"--engine={decode.url}", "--role=decode", env=environment),
    ):
        for engine in (prefill, decode):
            await worker_of(router, engine)
        reply = await fleet.say(router, Conversation(system="Be brief. " * 4000))
    assert reply.node == decode.name
    await until(lambda: prefill.handoff.counters.pulled == 1)


async def test_with_no_pool_it_waits_for_live_sessions_and_says_so(
    fleet, etcd, start_agent, monkeypatch, caplog
):
    monkeypatch.setattr(leaving, "TELL_SECONDS", 0)
    caplog.set_level("INFO")
    await fleet.add_engines(2)
    router, conversation = await fleet.router(etcd=etcd.endpoint), Conversation(turn_bytes=4000)
    home = fleet.engines[(await fleet.say(router, conversation)).node]
    agent = await start_agent(home)
    await worker_of(router, home)
    async with in_background(agent.drain(600)) as draining:
        await until(lambda: "(live sessions: 1, requests in flight: 0)" in caplog.text)
        assert (await fleet.say(router, conversation)).node == home.name
        assert not draining.done()


def test_sessions_that_went_cold_are_counted_in_the_outcome():
    report = DrainReport(drain=7, closed=True, recomputed=3)
    records = [NodeState(name="a", drain=7), Replica(id="one", drains={"a": report})]
    assert leaving.progress_of("a", records).outcome.endswith("computed again elsewhere: 3")
