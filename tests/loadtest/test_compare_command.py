import asyncio
import json
import signal

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.processes import KVHOME, free_port, kvhome, until
from kvhome.cli.main import build_app
from kvhome.errors import UserError
from tests.loadtest.test_command import SMALL, engine, peer, report_of

NAMED = ("--model", "m", "--context", 4096)


async def answer(_request):
    return web.json_response({"choices": [{"finish_reason": "stop"}]})


async def test_routers_that_share_an_engine_get_the_same_load_and_a_cold_cache():
    async with engine() as one, engine() as other:
        routers = (f"a={one.url}", f"b={one.url}", f"rotation={one.url},{other.url}")
        flags = ("--sessions", 1, "--turns", 6, "--speed", 100_000, "--seed", 3, "--json")
        reports = json.loads((await kvhome("loadtest", "--compare", *routers, *flags)).stdout)
    a, b, rotation = (each["measured"] for each in reports.values())
    assert a["requests"] == b["requests"] == rotation["requests"] == 6
    assert b["prompt_tokens"] == pytest.approx(a["prompt_tokens"], rel=0.01)
    assert b["cold"]["hit_rate"] < 0.01 < b["warm"]["hit_rate"]
    comparison = reports["a"]["comparison"]
    assert "rotation" not in comparison["measures"]["hit_rate"]["winners"]
    assert (comparison["seed"], comparison["settings"]["load"]["model"]) == (3, "sim")


async def test_no_credential_reaches_a_report_and_a_refusing_router_fails_the_command(tmp_path):
    key = "sk-secret" + "k" * 300

    async def refuse(request):
        return web.Response(status=429, text=f"{request.path} {request.headers['authorization']}")

    app = web.Application()
    app.router.add_post("/{rest:.*}", refuse)
    async with TestServer(app) as bad, peer(answer) as good:
        routers = (f"good={good}#secret", f"bad={bad.make_url('/secret-token/v1')}")
        flags = ("--api-key", key, "--max-error-rate", 0, "--html", tmp_path / "page.html")
        reports, errors = await report_of("--compare", *routers, *NAMED, *flags, status=1)
    assert "bad: no request succeeded: HTTP 429" in errors
    assert reports["bad"]["failed_limits"] == ["--max-error-rate is 0, but it was 1.0000"]
    assert "secret" not in json.dumps(reports) + errors + (tmp_path / "page.html").read_text()


async def test_a_request_held_past_the_duration_is_waited_for_and_counts_as_failed():
    seen = []

    async def hold_the_second(request):
        seen.append(request.headers.get("x-own"))
        await request.read()
        if len(seen) == 2:
            await until(lambda: request.transport is None)
        return await answer(request)

    async with peer(answer) as good, peer(hold_the_second) as holding:
        routers = (f"good={good}", f"holding={holding},session-header=x-own")
        flags = ("--sessions", 2, "--turns", 5000, "--max-pause", 0.01, "--speed", 1, "--json")
        limits = ("--workload", "weak-prefix", "--duration", 1, "--timeout", 3)
        done = await kvhome("loadtest", "--compare", *routers, *NAMED, *flags, *limits)
    run = json.loads(done.stdout)["holding"]["measured"]
    assert run["error_counts"] == {"no whole reply in 3 s": 1}
    assert run["completed_sessions"] == 0
    assert all(seen)


async def test_ctrl_c_reports_the_routers_that_had_begun_and_ranks_none_that_was_cut():
    arrived = []

    async def hang(request):
        arrived.append(await request.read())
        await until(lambda: request.transport is None)
        return await answer(request)

    async with peer(answer) as good, peer(hang) as stuck:
        flags = map(str, ("--compare", f"a={good}", f"b={stuck}", f"c={good}", *NAMED, *SMALL))
        child = await asyncio.create_subprocess_exec(*KVHOME, "loadtest", *flags, stdout=-1)
        await until(lambda: arrived)
        child.send_signal(signal.SIGINT)
        reports = json.loads((await child.communicate())[0])
    assert (child.returncode, list(reports)) == (130, ["a", "b"])
    assert reports["a"]["comparison"]["measures"]["total_p95"]["unranked"] == ["b"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a={url}", "two routers or more"),
        ("a={url} a={url}", "names 'a' twice"),
        ("a={url} {url}", "takes NAME=URL"),
        ("a={url} b=,", "takes NAME=URL"),
        ("a={url} {url}?key=secret", "takes NAME=URL"),
        ("a={url} b=http://me:secret@127.0.0.1:1", "no password or query"),
        ("a={url} b={url},api-key=secret", "takes session-header= and node-header="),
        ("a={url} b={url} --url {url}", "cannot be given with --url"),
        ("a={url} b={url}", "cannot reach"),
    ],
)
def test_a_bad_list_of_routers_is_refused_without_quoting_a_credential(flags, message):
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(UserError, match=message) as caught:
        build_app()(["loadtest", "--compare", *flags.format(url=url).split()])
    assert "secret" not in str(caught.value)
