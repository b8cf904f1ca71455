"""Spans, as a collector gets them over OTLP."""

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness.processes import until
from kvhome.app.settings import traces_are_wanted
from kvhome.plumbing.address import Address, listen
from tests.support.fleet import Conversation
from tests.support.meddling import answers
from tests.support.turns import watch_turns

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


async def test_a_request_and_its_attempts_join_the_clients_trace(fleet, monkeypatch):
    exports = []

    async def collect(request):
        exports.append(await request.read())
        return web.Response()

    (app := web.Application()).router.add_post("/v1/traces", collect)
    fleet.push_async_callback((runner := web.AppRunner(app)).cleanup)
    address = await listen(runner, Address("127.0.0.1", 0))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{address}")
    await fleet.add_engines(2)
    router, conversation = await fleet.router(), Conversation(system="hush", stream=True)
    turns = watch_turns(router)
    fleet.engines[(await fleet.say(router, conversation)).node].meddle = answers(500)
    reply = await fleet.say(router, conversation, {"traceparent": f"00-{TRACE}-{PARENT}-01"})
    await until(lambda: len(turns) == 2)
    await fleet.stop(router)

    resources = ExportTraceServiceRequest.FromString(b"".join(exports)).resource_spans
    spans = [s for r in resources for s in r.scope_spans[0].spans if s.trace_id.hex() == TRACE]
    failed, served, whole = spans
    assert (whole.name, whole.parent_span_id.hex()) == ("POST /v1/chat/completions", PARENT)
    assert {failed.parent_span_id, served.parent_span_id} == {whole.span_id}
    assert [span.status.code for span in spans] == [2, 0, 0]
    _, of_model, of_server = facts = [{a.key: a.value for a in span.attributes} for span in spans]
    assert ["gen_ai.usage.input_tokens" in each for each in facts] == [False, True, False]
    assert of_model["gen_ai.usage.input_tokens"].int_value == turns[1].prompt_tokens
    assert (served.name, of_model["gen_ai.provider.name"].string_value) == ("chat sim", "vllm")
    assert {"gen_ai.operation.name", "server.address", "server.port"} <= of_model.keys()
    assert {"http.request.method", "url.path", "url.scheme"} <= of_server.keys()
    assert of_server["http.response.status_code"].int_value == 200
    assert facts[0]["error.type"].string_value == "error"
    sent = fleet.engines[reply.node].seen[-1].headers["traceparent"]
    assert (sent.split("-")[1:3], turns[1].trace_id) == ([TRACE, served.span_id.hex()], TRACE)
    assert b"hush" not in b"".join(exports)


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"OTEL_SERVICE_NAME": "a"}, False),
        ({"OTEL_TRACES_EXPORTER": "console"}, True),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "a"}, True),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "a", "OTEL_SDK_DISABLED": "TRUE"}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "a", "OTEL_TRACES_EXPORTER": "none"}, False),
    ],
)
def test_the_standard_variables_turn_it_on(variables, wanted):
    assert traces_are_wanted(variables) is wanted
