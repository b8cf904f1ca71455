"""The pool that the settings name."""

from kvhome.engines.client import Engines
from kvhome.pools import Pool
from kvhome.pools.grpc import GrpcPool
from kvhome.pools.lmcache import LMCache
from kvhome.pools.warmup import Warmup
from kvhome.settings import Settings


def pool_for(settings: Settings, engines: Engines) -> Pool | None:
    match settings.pool:
        case "lmcache":
            return LMCache(engines)
        case "warmup":
            return Warmup(engines)
        case "grpc":
            credentials = settings.grpc_channel_credentials()
            return GrpcPool(settings.secret or "", settings.cluster, credentials)
    return None
