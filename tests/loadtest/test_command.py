import asyncio
import json
import signal
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.processes import KVHOME, free_port, kvhome, until
from kvhome.app.replica import running
from kvhome.app.settings import Settings
from kvhome.cli.main import build_app
from kvhome.errors import UserError
from kvhome_workers.simulated.server import SimulatedEngine
from kvhome_workers.simulated.settings import EngineSettings

FAST = {"speed": 1000, "max_model_len": 16_384, "block_size": 16, "max_output_tokens": 8}
SMALL = ("--sessions", 4, "--turns", 6, "--speed", 100_000, "--json")


def engine(**settings):
    return SimulatedEngine(EngineSettings(**FAST | settings))


async def report_of(*arguments, status=0):
    done = await kvhome("loadtest", *SMALL, *arguments)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout), done.stderr


@asynccontextmanager
async def peer(handler):
    """An endpoint that lists no models."""
    app = web.Application()
    app.router.add_post("/v1/chat/completions", handler)
    async with TestServer(app) as server:
        yield str(server.make_url(""))


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_totals_equal_the_engines_own_counts(api):
    async with engine() as one, engine() as other:
        urls = ("--url", one.url, "--url", f"{other.url}/v1/")
        report, _ = await report_of(*urls, "--api", api, "--inject", "all", "--control")
    counters = [each.ranks[0].model.counters for each in (one, other)]
    assert [each.finished_requests for each in counters] == [24, 24]
    assert (report["requests"], report["errors"]) == (48, 0)
    assert report["prompt_tokens"] == sum(each.prompt_tokens for each in counters)
    assert report["cached_tokens"] == sum(each.local_tokens for each in counters) > 0
    assert report["output_tokens"] == sum(each.generated_tokens for each in counters)
    assert report["hit_rate"] == report["cached_tokens"] / report["prompt_tokens"]
    assert report["control"]["hit_rate"] < 0.03


@pytest.mark.parametrize(
    "workload", [("--inject", "all", "--inject-rate", 0.5), ("--workload", "mixed")]
)
async def test_one_ample_engine_reaches_the_ideal_and_a_second_run_finds_it_cold(workload):
    async with engine(max_model_len=64_000) as only:
        for _ in range(2):
            report, _ = await report_of("--url", only.url, *workload)
            assert report["hit_rate"] == pytest.approx(report["ideal_hit_rate"], abs=0.01)
            assert report["hit_rate"] > 0.3


@pytest.mark.parametrize("edge", ["http", "grpc"])
async def test_through_either_edge_of_the_router_nodes_are_told_apart(edge):
    ports = dict.fromkeys(("listen", "grpc_listen", "admin_listen"), "127.0.0.1:0")
    async with (
        engine() as one,
        engine() as other,
        running(Settings(node=(one.url, other.url), **ports)) as router,
    ):
        url = f"{edge}://{getattr(router, edge)}"
        report, _ = await report_of("--url", url, "--model", "sim", "--context", 16_384)
    # The router sends each engine one prompt of its own, to see whether it has a KV connector.
    served = {str(e.address): e.ranks[0].model.counters.finished_requests - 1 for e in (one, other)}
    by_node = report["measured"]["by_node"]
    assert {name: by_node.get(name, {"requests": 0})["requests"] for name in served} == served
    assert report["errors"] == 0
    assert report["measured"]["home_turn_share"] > 0.5


async def test_an_unknown_hit_rate_is_null_and_fails_a_limit_after_the_page_is_written(tmp_path):
    async with engine(report_cached=False) as silent:
        flags = ("--min-hit-rate", 0, "--html", tmp_path / "report.html")
        report, errors = await report_of("--url", silent.url, *flags, status=1)
    assert report["hit_rate"] is None
    assert "--min-hit-rate is 0, but it was unknown" in errors
    assert "<svg" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("flag", ["--ids", "--no-ids"])
async def test_a_failing_peer_is_counted_and_sessions_go_on_with_or_without_ids(flag):
    ids = []

    async def handler(request):
        ids.append(request.headers.get("x-session-id"))
        if len(ids) % 4 == 0:
            return web.json_response({"error": {"message": "no room for sk-1"}}, status=503)
        return web.json_response({"choices": [{"finish_reason": "stop"}]})

    async with peer(handler) as url:
        flags = ("--model", "m", "--context", 4096, "--api-key", "sk-1", "--max-error-rate", 0.25)
        report, _ = await report_of("--url", url, flag, *flags)
    assert report["measured"]["error_counts"] == {"HTTP 503: no room for [key]": 6}
    assert len(set(ids) - {None}) == (4 if flag == "--ids" else 0)


async def test_a_broken_line_ends_a_replay_and_what_was_measured_is_printed(tmp_path):
    lines = [
        {"timestamp": at, "input_length": 1024, "output_length": 1, "hash_ids": [1, 2]}
        for at in (0, 0)
    ]
    (trace := tmp_path / "a.jsonl").write_text("\n".join([*map(json.dumps, lines), "oops"]))
    async with engine() as only:
        flags = ("--url", only.url, "--trace", trace, "--concurrency", 1)
        report, errors = await report_of(*flags, status=1)
    assert "a.jsonl, line 3" in errors
    assert (report["requests"], report["errors"]) == (2, 0)


async def test_ctrl_c_prints_what_was_measured():
    arrived = []

    async def handler(request):
        arrived.append(await request.read())
        if len(arrived) > 2:
            await until(lambda: request.transport is None)
        return web.json_response({"choices": [{"finish_reason": "stop"}]})

    async with peer(handler) as url:
        flags = f"--url {url} --model m --context 4096 --sessions 1 --speed 100000 --json".split()
        child = await asyncio.create_subprocess_exec(*KVHOME, "loadtest", *flags, stdout=-1)
        await until(lambda: len(arrived) == 3)
        child.send_signal(signal.SIGINT)
        output, _ = await child.communicate()
    assert (child.returncode, json.loads(output)["requests"]) == (130, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give the endpoint with --url"),
        ("--url ftp://127.0.0.1", "is not like http://"),
        ("--url http://127.0.0.1:{port}", "cannot reach"),
        ("--dry-run --inject effort,typo", "not 'typo'"),
        ("--dry-run --trace missing.jsonl", "cannot read missing.jsonl"),
        ("--dry-run --gap-sweep --gaps soon", "--gaps takes seconds"),
        ("--dry-run --input-price 1", "costs need all of"),
        ("--dry-run --html missing/report.html", "folder that exists"),
    ],
)
def test_bad_flags_are_refused_with_their_cause(flags, message):
    with pytest.raises(UserError, match=message):
        build_app()(["loadtest", *flags.format(port=free_port()).split()])


async def test_requests_left_in_flight_are_counted_in_a_note_and_name_the_tester():
    agents, ended = [], asyncio.Event()

    async def handler(request):
        agents.append(request.headers["user-agent"])
        if len(agents) > 1:
            await ended.wait()
        return web.json_response({"choices": [{"finish_reason": "stop"}]})

    async with peer(handler) as url:
        flags = map(str, ("--url", url, "--model", "m", "--context", 4096, *SMALL))
        process = await asyncio.create_subprocess_exec(
            *KVHOME, "loadtest", *flags, stdout=asyncio.subprocess.PIPE
        )
        await until(lambda: len(agents) == 5)
        process.send_signal(signal.SIGINT)
        report = json.loads((await process.communicate())[0])
        ended.set()
    assert report["requests"] == 1
    assert any(note.startswith("4 requests were still in flight") for note in report["notes"])
    assert set(agents) == {"kvhome-loadtest"}


async def test_a_run_that_ends_within_its_warmup_fails():
    async with engine() as only:
        _, errors = await report_of("--url", only.url, "--warmup", 1000, status=1)
    assert "the run ended within --warmup 1000" in errors


def test_gaps_without_a_sweep_are_refused():
    with pytest.raises(UserError, match="--gaps needs --gap-sweep"):
        build_app()(["loadtest", "--dry-run", "--gaps", "1,2"])
