import ctypes
from contextlib import AsyncExitStack

import pynvml
import pytest

from kvhome_workers.agent import watch
from kvhome_workers.agent.agent import running
from kvhome_workers.agent.settings import WorkerSettings
from tests.support.fleet import SECRET


class Driver:
    """The C functions of NVML that the meter uses. A GPU with None has no energy counter."""

    def __init__(self):
        self.millijoules = [0]

    def nvmlInitWithFlags(self, flags):
        return pynvml.NVML_SUCCESS

    def nvmlShutdown(self):
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.millijoules)
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetHandleByIndex_v2(self, index, device):
        if index.value >= len(self.millijoules):
            return pynvml.NVML_ERROR_INVALID_ARGUMENT
        ctypes.c_void_p.from_buffer(device._obj).value = index.value + 1
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetHandleByUUID(self, uuid, device):
        return self.nvmlDeviceGetHandleByIndex_v2(ctypes.c_uint(int(uuid.value[4:])), device)

    def nvmlDeviceGetUUID(self, device, uuid, size):
        uuid.value = b"GPU-%d" % self._index(device)
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetTotalEnergyConsumption(self, device, energy):
        if self.millijoules[self._index(device)] is None:
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        energy._obj.value = self.millijoules[self._index(device)]
        return pynvml.NVML_SUCCESS

    def _index(self, device):
        return ctypes.cast(device, ctypes.c_void_p).value - 1


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(pynvml, "nvmlLib", driver)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return driver


@pytest.fixture
def start_agent(etcd, fleet, monkeypatch):
    """Starts one in this process. `agent.stop()` ends it with no drain."""
    monkeypatch.setattr(watch, "READ_SECONDS", 0.1)

    async def start(engine, **settings):
        defaults = {"engine": engine.url, "etcd": etcd.endpoint, "secret": SECRET}
        settings = WorkerSettings(**defaults | {"listen": "127.0.0.1:0"} | settings)
        stack = await fleet.enter_async_context(AsyncExitStack())
        agent = await stack.enter_async_context(running(settings))
        agent.stop = stack.aclose
        return agent

    return start
