"""OpenTelemetry spans for each request. They hold counts, names and hashes, and no prompt text.

They follow its conventions for HTTP and gRPC servers, and for clients of generative models. This is
imported only if the standard OTEL_* variables ask for traces.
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
from yarl import URL

from kvhome.errors import Refusal, UserError
from kvhome.plumbing import clock
from kvhome.prompt.api import Api
from kvhome.scheduling.attempt import Attempt
from kvhome.scheduling.billing import shown_usage
from kvhome.scheduling.request import Request

GRPC_SERVICE = "kvhome.v1.Router"
# By path, the conventions' name for what a model is asked to do.
OPERATIONS = {
    Api.CHAT.path: "chat",
    Api.MESSAGES.path: "chat",
    Api.RESPONSES.path: "chat",
    Api.COMPLETIONS.path: "text_completion",
    "/v1/embeddings": "embeddings",
}

# A span's attributes. Those that are None are left out.
Facts = dict[str, str | int | list[str] | None]


class Tracing:
    def __init__(self, scheme: str) -> None:
        """`scheme` is that of the traffic port."""
        self._scheme = scheme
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

        if request.rpc_method:
            span.update_name(f"{GRPC_SERVICE}/{request.rpc_method}")
            _set(
                span,
                {"rpc.system.name": "grpc", "rpc.method": f"{GRPC_SERVICE}/{request.rpc_method}"},
            )
        else:
            span.update_name(f"{request.method} {request.route}".strip())
            _set(span, self._http_facts(request, refusal))
        facts: Facts = {
            "kvhome.request_id": request.id,
            "kvhome.tenant": request.tenant.name or None,
            "kvhome.rewrites": [rewrite.value for rewrite in request.edited.rewrites] or None,
        }
        last = request.attempts[-1] if request.attempts else None
        _set(span, facts | _routing_facts(last) if last else facts)
        # A client's own mistake is no error of the server's.
        if refusal and refusal.status >= 500:
            _set_error(span, str(refusal.status), refusal.loggable)
        elif last and last.fault and not 400 <= request.status < 500:
            _set_error(span, last.fault.name.lower(), last.evidence)
        span.end()

    def _http_facts(self, request: Request, refusal: Refusal | None) -> Facts:
        """A path may hold a client's own text, so its route stands in for it."""
        return {
            "http.request.method": request.method,
            "http.route": request.route or None,
            "http.response.status_code": request.status or (refusal.status if refusal else None),
            "url.path": request.route or "/",
            "url.scheme": self._scheme,
        }


def _end_attempt(span: Span, attempt: Attempt) -> None:
    request, url = attempt.request, URL(attempt.node.url)
    _set(span, _routing_facts(attempt) | {"server.address": url.host, "server.port": url.port})
    if operation := OPERATIONS.get(request.path):
        model = request.edited.asked_model or request.model
        if not attempt.is_prefill:
            span.update_name(f"{operation} {model}")
        facts: Facts = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": attempt.node.engine or "openai",
            "gen_ai.request.model": model,
        }
        _set(span, facts)
    # Backends add up the counts of all spans, so only the attempt that answered has them.
    if attempt is request.attempts[-1]:
        usage = shown_usage(attempt)
        counts: Facts = {
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
        }
        _set(span, counts)
    if first_token_at := attempt.reservation.first_token_at:
        span.add_event("first token", timestamp=_nanoseconds(first_token_at))
    if attempt.fault:
        _set_error(span, attempt.fault.name.lower(), attempt.evidence)
    span.end(_nanoseconds(attempt.ended_at))


def _routing_facts(attempt: Attempt) -> Facts:
    return {
        "kvhome.node": attempt.node.name,
        "kvhome.reason": attempt.reason.value,
        "kvhome.outcome": attempt.outcome.value,
        "kvhome.session": attempt.decision.session if attempt.decision else None,
    }


def _set(span: Span, facts: Facts) -> None:
    span.set_attributes({name: value for name, value in facts.items() if value is not None})


def _set_error(span: Span, kind: str, description: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, description)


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
