import asyncio
from contextlib import asynccontextmanager

import aiohttp
import pytest

from harness.programs import ROOT
from kvhome.plumbing.tasks import in_background
from tests.real_kubernetes.control_plane import KUBECTL, ControlPlane
from tests.real_kubernetes.kubelet import Kubelet
from tests.real_kubernetes.network import make_bridge
from tests.real_kubernetes.release import Release

LOGS = ROOT / ".cache" / "kubernetes-logs"


@pytest.fixture(scope="session")
async def plane(tmp_path_factory):
    await make_bridge()
    async with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        yield plane


@pytest.fixture(scope="session")
async def namespace(plane):
    """Opens a release's namespace. Afterwards the pods' logs are under .cache/."""
    kubelet = Kubelet(plane)

    @asynccontextmanager
    async def open_namespace(name, security="restricted"):
        await plane.run(KUBECTL, "create", "namespace", name)
        labels = [f"pod-security.kubernetes.io/{mode}={security}" for mode in ("enforce", "warn")]
        await plane.run(KUBECTL, "label", "namespace", name, *labels)
        release = Release(plane, kubelet, http, name)
        try:
            yield release
        finally:
            LOGS.mkdir(parents=True, exist_ok=True)
            for pod in kubelet.pods.values():
                text = "\n".join(pod.log(each["name"]) for each in pod.spec["containers"])
                (LOGS / f"{pod.namespace}.{pod.name}.log").write_text(f"{text}\n{pod.exits}\n")
            await plane.run(KUBECTL, "delete", "namespace", name, "--wait=false")

    async with (
        aiohttp.ClientSession(raise_for_status=True) as http,
        in_background(kubelet.run()) as running,
    ):
        running.add_done_callback(_stop_if_failed)
        yield open_namespace


def _stop_if_failed(task: asyncio.Task):
    if not task.cancelled():
        pytest.exit(f"the kubelet's stand-in failed: {task.exception()!r}", 1)
