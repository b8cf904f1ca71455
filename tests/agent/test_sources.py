"""Of the engine and the agent exactly one binds, for every way to write an endpoint."""

import json

import psutil
import pytest
import zmq
import zmq.asyncio

from harness.processes import free_port, until
from kvhome.engines.client import Engines
from kvhome.plumbing.tasks import in_background
from kvhome_workers.agent.sources import Source, discover
from kvhome_workers.agent.stream import Stream
from tests.agent.publisher import Publisher, answering, stored


async def discovered(fleet, path, answer):
    engine, client = await fleet.engine(), Engines()
    fleet.push_async_callback(client.close)
    engine.meddle = answering(path, answer)
    return await discover(client, engine.url)


async def from_vllm(fleet, host, port):
    answer = {"0": {"endpoint": f"tcp://{host}:{port}"}}
    return await discovered(fleet, "/kv_event_sources", answer)


async def from_sglang(fleet, host, port, ports=None, **config):
    ports = {"endpoint_host": host, "endpoint_port_base": port} | (ports or {})
    answer = {"kv_events": ports, "kv_events_config": json.dumps(config)}
    return await discovered(fleet, "/server_info", answer)


async def from_flag(_, host, port):
    return [Source.parse(f"tcp://{host}:{port}", 0)]


@pytest.mark.parametrize(
    ("find", "host", "config", "engine_binds"),
    [
        (from_vllm, "*", {}, True),
        (from_vllm, "0.0.0.0", {}, False),
        (from_vllm, "127.0.0.1", {}, False),
        (from_vllm, "localhost", {}, False),
        pytest.param(from_vllm, "127.0.0.1", {}, True, id="vllm-given-port-0"),
        (from_sglang, "*", {}, True),
        (from_sglang, "0.0.0.0", {}, True),
        (from_sglang, "127.0.0.1", {}, False),
        (from_sglang, "127.0.0.1", {"bind": True}, True),
        (from_sglang, "0.0.0.0", {"bind": False}, False),
        (from_flag, "*", {}, True),
        (from_flag, "0.0.0.0", {}, True),
        (from_flag, "0.0.0.0", {}, False),
        (from_flag, "127.0.0.1", {}, True),
        (from_flag, "127.0.0.1", {}, False),
    ],
)
async def test_events_arrive_and_the_agent_listens_only_on_loopback(
    fleet, find, host, config, engine_binds
):
    publisher = await fleet.enter_async_context(Publisher(replay=False, binds=engine_binds))
    [source], heard = await find(fleet, host, publisher.port, **config), []
    async with in_background(Stream(source, "http://127.0.0.1:1", heard.extend, print).run()):
        await publisher.subscribed()
        await publisher.send(stored([1]))
        await until(lambda: heard)
        sockets = [s for s in psutil.Process().net_connections() if s.laddr.port == publisher.port]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize("find", [from_vllm, from_sglang, from_flag])
@pytest.mark.parametrize("host", ["[::]", "[::1]"])
async def test_both_engines_bind_an_address_with_two_colons(fleet, find, host):
    assert [source.engine_binds for source in await find(fleet, host, 5557)] == [True]


async def test_port_held_by_another_subscriber_is_an_error_and_not_taken_for_the_engine():
    source = Source(f"tcp://127.0.0.1:{free_port()}")
    with zmq.asyncio.Context.instance().socket(zmq.SUB) as other:
        other.bind(source.endpoint)
        with pytest.raises(zmq.ZMQError, match="in use"):
            await Stream(source, "http://127.0.0.1:1", print, print).run()


async def test_each_rank_of_sglang_has_its_own_ports_and_replays_keep_their_host(fleet):
    ports = {"replay_endpoint_port_base": 6000, "dp_size": 2}
    assert await from_sglang(fleet, "*", 5000, ports, replay_endpoint="tcp://127.0.0.2:6000") == [
        Source("tcp://*:5000", "tcp://127.0.0.2:6000", 0, engine_binds=True),
        Source("tcp://*:5001", "tcp://127.0.0.2:6001", 1, engine_binds=True),
    ]


async def test_sglang_with_an_unreadable_setting_names_no_source(fleet):
    assert await from_sglang(fleet, "*", 5000, bind=[]) == []
