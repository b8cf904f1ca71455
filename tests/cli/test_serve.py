"""`kvhome serve` as a process: bad settings, reloads, signals, and what it writes."""

import asyncio
import json
import resource
import signal
import socket
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from harness.processes import KVHOME, Process, free_port, kvhome, until
from kvhome.cli.config_file import misspelt_variables
from kvhome.cli.serve import serve
from kvhome.errors import UserError
from kvhome.plumbing.address import Address
from kvhome.v1 import router_pb2 as pb
from kvhome_workers.simulated.pool import SharedPool
from tests.support.fleet import PATHS, SECRET, Conversation
from tests.support.meddling import Holding, dies_after
from tests.support.mirrors import stored

NODE = "--node=http://127.0.0.1:1"


async def start(fleet, *flags, prefix=()):
    http, grpc, admin = (Address("127.0.0.1", free_port()) for _ in range(3))
    listen = f"--listen={http}", f"--grpc-listen={grpc}", f"--admin-listen={admin}"
    command = *prefix, *KVHOME, "serve", *listen, *flags
    process = fleet.enter_context(Process(*command, env={"KVHOME_SECRET": SECRET}))
    await until(lambda: "serving" in process.output or process.popen.poll() is not None)
    assert process.popen.poll() is None, process.output
    return SimpleNamespace(http=http, grpc=grpc, admin=admin, process=process)


def settings_from(*flags):
    return serve.parse_args(flags, exit_on_error=False, print_error=False)[1].arguments["settings"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "no engines"),
        ((NODE, "--pool=redis"), "redis"),
        ((NODE, "--etcd=127.0.0.1:1"), "KVHOME_SECRET"),
        (("--node=ftp://a",), "is not a URL"),
    ],
)
async def test_a_bad_flag_gets_its_cause_and_no_traceback(flags, cause):
    result = await kvhome("serve", *flags)
    assert result.returncode in (1, 2)
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("taken", ["listen", "grpc_listen", "admin_listen"])
async def test_a_port_in_use_is_named(fleet, taken):
    await fleet.engine()
    with socket.create_server(("127.0.0.1", port := free_port())):  # noqa: SIM117
        with pytest.raises(UserError, match=f"127.0.0.1:{port}: Address already in use"):
            await fleet.router(**{taken: f"127.0.0.1:{port}"})


def test_flags_win_over_variables_and_those_over_the_file(tmp_path, monkeypatch):
    text = (
        "node: http://a:1\ncluster: 007\nidle_seconds: 1\nmax-requests: 1\nworkers: true\nprices:\n"
    )
    (path := tmp_path / "c.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.setenv("KVHOME_IDLE_SECONDS", "2")
    monkeypatch.setenv("KVHOME_MAX_REQUESTS", "2")
    settings = settings_from(f"--config={path}", "--max-requests=3")
    assert (settings.node, settings.cluster, settings.workers) == (("http://a:1",), "007", True)
    assert (settings.idle_seconds, settings.max_requests) == (2, 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nodes: [a]", "no setting 'nodes'"),
        ("secret: [s3cret", "c.yaml:1: not valid YAML"),
        ("secret: [s3cret, b]", "one value"),
        ("- s3cret", "holds a list"),
        ("node: [{url: s3cret}]", "node takes a plain value"),
        ("a:\n\tb: s3cret", r"c.yaml:2: .* '\\t'"),
    ],
)
def test_a_bad_file_gets_its_cause_and_never_its_secrets(tmp_path, text, cause):
    (path := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=cause) as raised:
        settings_from(f"--config={path}")
    assert "s3cret" not in str(raised.value)


def test_a_list_of_etcd_members_and_a_home_folder_read_as_people_write_them(tmp_path):
    (path := tmp_path / "c.yaml").write_text("etcd: [a:1, b:2]\nprices: ~/p.yaml")
    settings = settings_from(f"--config={path}")
    assert (settings.etcd, settings.prices) == ("a:1,b:2", Path.home() / "p.yaml")


def test_a_misspelt_variable_is_noticed_and_those_of_kubernetes_are_not(monkeypatch):
    for name in ("TENANT", "NODES", "PORT", "SERVICE_HOST", "ETCD_PORT", "ADMIN"):
        monkeypatch.setenv(f"KVHOME_{name}", "a")
    assert dict(misspelt_variables()) == {
        "KVHOME_TENANT": "KVHOME_TENANTS",
        "KVHOME_NODES": "KVHOME_NODE",
    }


async def test_nodes_tenants_and_prices_reload_and_a_bad_file_changes_nothing(fleet, tmp_path):
    old, new = await fleet.add_engines(2)
    config, tenants, prices = (tmp_path / name for name in ("config", "tenants", "prices"))
    tenants.write_text("a: {keys: [old]}")
    prices.write_text("models: {sim: {hit: 1, miss: 2, output: 3}}")
    files = f"tenants: {tenants}\nprices: {prices}\n"
    config.write_text(f"{files}node: [{old.url}]")
    router = await start(fleet, f"--config={config}")
    old.meddle = holding = Holding(1)
    stream = await fleet.stream(router, Conversation(), {"x-api-key": "old"})

    async def is_served_by(engine):
        before, body = len(engine.seen), Conversation().next_body()
        reply = await fleet.post(router, "/v1/chat/completions", body, {"x-api-key": "new"})
        return reply.status == 200 and len(engine.seen) > before

    config.write_text(f"{files}node: [{new.url}]")
    tenants.write_text("a: {keys: [new]}")
    prices.write_text("currency: NOK\nmodels: {sim: {hit: 1, miss: 2, output: 3}}")
    await until(lambda: "reloaded" in router.process.output)
    holding.release()
    assert (await stream.read()).endswith(b"[DONE]\n\n")
    assert (await fleet.stream(router, Conversation(), {"x-api-key": "old"})).status == 401
    assert await is_served_by(new)
    assert "NOK" in (await kvhome("report", "--json", f"--admin={router.admin}")).stdout

    bad = [
        (config, f"{files}node: [{old.url}]\npool: redis"),
        (config, f"node: [{old.url}]"),
        (tenants, "a: {keys: [new, newer], weight: heavy}"),
    ]
    for count, (path, text) in enumerate(bad, 1):
        config.write_text(f"{files}node: [{old.url}]")
        path.write_text(text)
        router.process.popen.send_signal(signal.SIGHUP)
        await until(lambda: router.process.output.count("reload refused") >= count)  # noqa: B023
        assert await is_served_by(new)
    assert b"kvhome_reload_refused 1" in (await fleet.request("GET", router.admin, "/metrics")).body


@pytest.mark.parametrize("in_time", [True, False])
async def test_sigterm_fails_readiness_waits_for_streams_and_flushes(fleet, etcd, in_time):
    engine = await fleet.engine()
    engine.meddle = holding = Holding(1)
    deadline = f"--shutdown-seconds={60 if in_time else 0.2}"
    router = await start(fleet, f"--node={engine.url}", f"--etcd={etcd.endpoint}", deadline)
    stream = await fleet.stream(router, Conversation())
    router.process.popen.terminate()
    if in_time:
        await until(lambda: "stopping" in router.process.output)
        assert (await fleet.request("GET", router.http, "/readyz")).status == 503
        holding.release()
        assert (await stream.read()).endswith(b"[DONE]\n\n")
    else:
        with pytest.raises(Exception, match="not completed"):
            await stream.read()
    await until(lambda: router.process.popen.poll() is not None)
    assert router.process.popen.returncode == 0, router.process.output
    kinds = {key.partition("/")[0] for key in await stored(etcd)}
    assert "branches" in kinds
    assert "replicas" not in kinds


async def test_1000_slow_streams_all_reach_the_engine_under_the_usual_file_limit(fleet):

    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    engine = await fleet.engine()
    engine.meddle = holding = Holding(1)
    limited = "sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "-"
    router = await start(fleet, f"--node={engine.url}", prefix=limited)
    streams = await asyncio.gather(*(fleet.stream(router, Conversation()) for _ in range(1000)))
    assert holding.open == 1000, router.process.output[:2000]
    holding.release()
    assert all([(await stream.read()).endswith(b"[DONE]\n\n") for stream in streams])


async def test_a_canary_in_prompts_keys_and_broken_requests_is_found_nowhere(fleet, etcd, tmp_path):
    canary, log = "CANARY7f3a", tmp_path / "turns.jsonl"
    engines = await fleet.add_engines(2, pool=SharedPool())
    nodes = [f"--node={engine.url},pool={engine.url}" for engine in engines]
    flags = (
        f"--etcd={etcd.endpoint}",
        "--pool=lmcache",
        f"--turn-log={log}",
        f"--engine-key={canary}",
    )
    router, said = await start(fleet, *nodes, *flags), []
    headers = {"authorization": f"Bearer {canary}", "x-request-id": "the-id"}

    for api, path in PATHS.items():
        tools = [
            {"type": "function", "name": canary, "function": {"name": canary}, "input_schema": {}}
        ]
        conversation = Conversation(api, f"{canary} " * 500, tools=tools, cache_salt=canary)
        for _ in range(2):
            await fleet.say(router, conversation, headers)
            conversation.system += canary
        for broken in (
            *('{"model":"sim","messages":[{"content":"X"', '{"model":"sim","messages":"X"}', "X"),
            *(
                '{"model":"X","messages":[],"prompt":"X","input":"X"}',
                '{"model":"sim","prompt":[{"X":1}]}',
            ),
            *(
                '{"model":"sim","messages":[{"X":"X\\ud800"}]}',
                '{"model":"sim","metadata":{"X":1e999}}',
            ),
        ):
            reply = await fleet.post(router, path, broken.replace("X", canary).encode(), headers)
            assert 400 <= reply.status < 500
            said.append(reply.body)
    with suppress(grpc.aio.AioRpcError):
        call = (await fleet.stub(router)).Locate(pb.Request(json_body=canary.encode()))
        said.append((await call.details()).encode())
    for framing in (
        b"transfer-encoding: chunked",
        b"content-length: 2",
        b"content-encoding: gzip\r\ncontent-length: 12",
    ):
        reader, writer = await asyncio.open_connection(*router.http)
        writer.write(
            b"POST /v1/messages HTTP/1.1\r\nhost: a\r\n%b\r\n\r\n{}%b\r\n\r\n"
            % (framing, canary.encode())
        )
        said.append(await reader.read(9999))
        writer.close()
    await fleet.admin(router, f"nodes/{engines[0].name}/drain", "PUT")
    engines[0].meddle = engines[1].meddle = dies_after(None)
    said.append((await fleet.post(router, path, conversation.next_body(), headers)).body)

    said.append((await fleet.request("GET", router.admin, "/metrics")).body)
    for command in ("sessions", "report"):
        said.append((await kvhome(command, "--json", f"--admin={router.admin}")).stdout.encode())
    router.process.popen.terminate()
    await until(lambda: router.process.popen.poll() is not None)
    said += [
        await etcd.ctl("get", "--prefix", ""),
        log.read_bytes(),
        router.process.output.encode(),
    ]
    assert all(said)
    assert [each for each in said if canary.encode() in each] == []
    lines = [json.loads(line) for line in router.process.output.splitlines()]
    assert sum(line.get("request_id") == "the-id" for line in lines) > 30
