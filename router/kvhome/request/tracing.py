"""OpenTelemetry spans for each request. They hold counts, names and hashes, and no prompt text.

This is imported only if the standard OTEL_* variables ask for traces.
"""

import os
import time

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode

from kvhome.errors import Refusal, UserError
from kvhome.plumbing import clock
from kvhome.scheduling.request import Attempt, Request


class Tracing:
    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "kvhome"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in os.environ.get("OTEL_TRACES_EXPORTER", "").split(","):
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name.strip())))
        self._tracer = self._provider.get_tracer("kvhome")
        self._open: dict[Request | Attempt, Span] = {}

    def close(self) -> None:
        self._provider.shutdown()

    def begin(self, request: Request) -> None:
        parent = propagate.extract(request.headers)
        span = self._open[request] = self._tracer.start_span("request", parent, SpanKind.SERVER)
        request.trace_id = trace.format_trace_id(span.get_span_context().trace_id)

    def begin_attempt(self, attempt: Attempt) -> None:
        parent = trace.set_span_in_context(self._open[attempt.request])
        name = "prefill" if attempt.is_prefill else "attempt"
        self._open[attempt] = self._tracer.start_span(name, parent, SpanKind.CLIENT)

    def headers(self, attempt: Attempt) -> dict[str, str]:
        """With these, the engine's own spans become children of the attempt's."""
        headers: dict[str, str] = {}
        propagate.inject(headers, trace.set_span_in_context(self._open[attempt]))
        return headers

    def end(self, request: Request, refusal: Refusal | None) -> None:
        span = self._open.pop(request)
        for attempt in request.attempts:
            if child := self._open.pop(attempt, None):
                _end_attempt(child, attempt)
        if request.wait_reason and request.ready_at:
            parent, began = trace.set_span_in_context(span), _nanoseconds(request.ready_at)
            queue = self._tracer.start_span("queue", parent, start_time=began)
            queue.set_attribute("kvhome.wait_reason", request.wait_reason.value)
            queue.end(began + int(request.wait_seconds * 1e9))

        if request.route:
            span.update_name(f"{request.method} {request.route}")
        facts = {
            "kvhome.request_id": request.id,
            "kvhome.tenant": request.tenant.name,
            "kvhome.rewrites": [rewrite.value for rewrite in request.edited.rewrites],
            "gen_ai.request.model": request.attempts and request.edited.asked_model,
            "http.response.status_code": refusal and refusal.status,
        }
        if request.attempts:
            facts |= _facts(request.attempts[-1])
        span.set_attributes({name: value for name, value in facts.items() if value})
        if refusal and refusal.status >= 500:
            span.set_status(StatusCode.ERROR, refusal.loggable)
        elif request.attempts and request.attempts[-1].fault:
            span.set_status(StatusCode.ERROR, request.attempts[-1].evidence)
        span.end()


def _end_attempt(span: Span, attempt: Attempt) -> None:
    span.set_attributes({k: v for k, v in _facts(attempt).items() if v is not None})
    if first_token_at := attempt.reservation.first_token_at:
        span.add_event("first token", timestamp=_nanoseconds(first_token_at))
    if attempt.fault:
        span.set_status(StatusCode.ERROR, attempt.evidence)
    span.end(_nanoseconds(attempt.ended_at))


def _facts(attempt: Attempt) -> dict[str, str | int | None]:
    return {
        "kvhome.node": attempt.node.name,
        "kvhome.reason": attempt.reason.value,
        "kvhome.outcome": attempt.outcome.value,
        "kvhome.session": attempt.decision.session if attempt.decision else None,
        "gen_ai.usage.input_tokens": attempt.usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": attempt.shown_usage.cached_tokens,
        "gen_ai.usage.output_tokens": attempt.usage.output_tokens,
    }


def _nanoseconds(moment: float) -> int:
    """By the system's clock, which spans go by."""
    return time.time_ns() - int((clock.now() - moment) * 1e9)


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    if name not in ("", "otlp"):
        raise UserError(f"OTEL_TRACES_EXPORTER may name otlp, console or none, but not {name!r}")
    variables = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
    protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf")
    if protocol not in ("grpc", "http/protobuf"):
        raise UserError(f"the OTLP protocol may be grpc or http/protobuf, but not {protocol!r}")
    return over_grpc.OTLPSpanExporter() if protocol == "grpc" else over_http.OTLPSpanExporter()
