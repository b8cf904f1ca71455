"""The endpoint picker of the Gateway API Inference Extension: a gateway forwards, and we choose."""

from kvhome.edge.grpc_reading import MessageReader
from kvhome.edge.grpc_server import GrpcServer
from kvhome.edge.picker.service import PickerService
from kvhome.request.router import Router

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"


def picker_server(router: Router, with_fallback: bool = False) -> GrpcServer:
    methods = {"Process": PickerService(router, with_fallback).Process}
    return GrpcServer(SERVICE, methods, MessageReader(2), ("liveness", "readiness"))
