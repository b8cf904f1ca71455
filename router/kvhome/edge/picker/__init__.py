"""The endpoint picker of the Gateway API Inference Extension: a gateway forwards, and we choose."""

from envoy.service.ext_proc.v3 import external_processor_pb2_grpc

from kvhome.edge.grpc_server import GrpcServer
from kvhome.edge.picker.service import PickerService
from kvhome.request.router import Router

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"


def picker_server(router: Router, with_fallback: bool = False) -> GrpcServer:
    edge = GrpcServer(SERVICE, ("liveness", "readiness"))
    service = PickerService(router, with_fallback)
    external_processor_pb2_grpc.add_ExternalProcessorServicer_to_server(service, edge.server)
    return edge
