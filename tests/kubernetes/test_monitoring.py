"""Real Prometheus scrapes a real router, and answers the dashboard's and the alerts' queries."""

import asyncio
import json
import re

import pytest
import yaml
from aiohttp import web

from harness.processes import Process, free_port, until
from harness.programs import ROOT, program
from tests.kubernetes.api_server import endpoint_slice, pod
from tests.support.fleet import Conversation

PROMETHEUS = program("prometheus")
FOLDER = ROOT / "deploy/helm/kvhome/monitoring"
ALERTS = {
    rule["alert"]: rule["expr"]
    for group in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]
}
PANELS = [
    re.sub(r"\$(namespace|job)", ".*", target["expr"]).replace("$__rate_interval", "1m")
    for panel in json.loads((FOLDER / "dashboard.json").read_text())["panels"]
    for target in panel["targets"]
]
SELECTORS = set(re.findall(r"kvhome_\w+(?:\{.*?\})?", " ".join(ALERTS.values())))
# These have no series until a request has gone wrong.
OF_FAULTS = {each for each in SELECTORS if re.search("failed|rejected", each)}


@pytest.fixture
async def scraped(fleet, etcd, api, tmp_path):
    """A router, and a function that asks Prometheus about it."""
    engine = await fleet.engine()
    api.put(endpoint_slice(pod("engine", "127.0.0.1"), ports={"http": engine.port}))
    token = "the admin token of the tests"
    router = await fleet.router(
        node=(), kubernetes_service="vllm", etcd=etcd.endpoint, admin_token=token
    )
    job = {
        "job_name": "kvhome",
        "static_configs": [{"targets": [str(router.admin)]}],
        "authorization": {"credentials": token},
    }
    config = {
        "global": {"scrape_interval": "500ms"},
        "scrape_configs": [job],
        "rule_files": [str(FOLDER / "alerts.yaml")],
    }
    (tmp_path / "prometheus.yaml").write_text(yaml.dump(config))
    port = free_port()

    async def ask(query):
        url = f"http://127.0.0.1:{port}/api/v1/query"
        async with fleet.http.get(url, params={"query": query}) as reply:
            assert reply.ok, await reply.text()
            found = (await reply.json())["data"]["result"]
        return [each for each in found if each["value"][1] != "NaN"]

    with Process(
        *(PROMETHEUS, f"--config.file={tmp_path}/prometheus.yaml"),
        *(f"--storage.tsdb.path={tmp_path}/data", f"--web.listen-address=127.0.0.1:{port}"),
    ) as server:
        await until(lambda: "Server is ready" in server.output or server.popen.poll())
        assert server.popen.poll() is None, server.output
        yield router, engine, ask


async def eventually(read, expected, meanwhile=None):
    for _ in range(100):
        if (found := await read()) == expected:
            break
        await asyncio.gather(asyncio.sleep(0.5), *([meanwhile()] if meanwhile else []))
    assert found == expected


async def test_every_query_finds_data_and_alerts_fire_only_on_faults(fleet, etcd, api, scraped):
    router, engine, ask = scraped

    async def empty(queries=(*PANELS, *SELECTORS - OF_FAULTS)):
        return [query for query in queries if not await ask(query)]

    async def firing():
        return {name for name, query in ALERTS.items() if await ask(query)}

    async def talk_and_break_a_prefix():
        conversation = Conversation(turn_bytes=8000)
        for system in ("Be brief.", "Be brief.", "Be brief.", "Be thorough."):
            conversation.system = system
            await fleet.say(
                router, conversation, stream=True, stream_options={"include_usage": True}
            )

    async def fail():
        for _ in range(5):
            await fleet.post(router, "/v1/chat/completions", Conversation().next_body())

    await eventually(empty, [], talk_and_break_a_prefix)
    assert await firing() == set()

    async def erring(request, handler):
        """Its health checks and the router's probes pass, so it stays in the fleet."""
        if request.method == "POST" and b"Be brief." in await request.read():
            return web.Response(status=500)
        return await handler(request)

    async def are_failing():
        return {"KvhomeNodeFails", "KvhomeTurnsFail"} <= await firing()

    await fleet.post(router, "/v1/chat/completions", Conversation(max_tokens=-1).next_body())
    engine.meddle = erring
    await eventually(are_failing, True, fail)
    await eventually(lambda: empty(OF_FAULTS), [])

    await engine.__aexit__(None, None, None)
    etcd.kill()
    api.status = 503
    api.send(None)
    faults = {"NoEngine", "EngineDown", "RequestsFail", "EtcdDown", "DiscoveryDown"}
    faults |= {"ModelHasNoNode", "NodeFails", "TurnsFail"}
    await eventually(firing, {f"Kvhome{fault}" for fault in faults}, fail)

    api.status, api.slices = 200, {}
    await until(lambda: not router.state.nodes)

    async def pod_is_forgotten():
        return not await ask("kvhome_node_up")

    await eventually(pod_is_forgotten, True)
    assert "KvhomeModelHasNoNode" in await firing()

    await fleet.stop(router)
    await until(lambda: ask(ALERTS["KvhomeNoRouter"]))
