"""The chart's routers in front of simulated engines that come and go."""

import asyncio
from contextlib import suppress

import aiohttp
import pytest

from harness.processes import kvhome, until
from kvhome.plumbing.tasks import in_background
from tests.real_kubernetes.control_plane import PATIENCE_SECONDS
from tests.real_kubernetes.load import hit_rate, moves, replay, talking
from tests.real_kubernetes.release import agent, finish

ENGINES = "kvhome-simulated"
SIMULATED = {"enabled": True, "replicas": 3, "poolClaim": "pool", "drainSeconds": 15}


@pytest.fixture(scope="module")
async def installed(namespace):
    async with namespace("fleet") as release:
        claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        path = "/api/v1/namespaces/fleet/persistentvolumeclaims"
        await release.plane.call("POST", path, {"metadata": {"name": "pool"}, "spec": claim})
        await release.deploy({"simulated": SIMULATED})
        yield release


@pytest.fixture
async def release(installed):
    await installed.rolled_out(ENGINES)
    await installed.routing_to(installed.pods("simulated"))
    yield installed
    assert not any(pod.exits for pod in installed.pods("router"))


async def scale(release, engines):
    await release.kubectl("scale", f"deploy/{ENGINES}", f"--replicas={engines}")
    await release.rolled_out(ENGINES)


async def count_loads_on_demand(release, tokens):
    """An engine's counter goes with it, so all are read as they go."""
    while True:
        for pod in [pod for pod in release.pods("simulated") if pod.address]:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(5):
                    tokens[pod.uid] = await release.loaded_on_demand(pod)
        await asyncio.sleep(1)


async def test_engines_are_added_rolled_and_removed_with_no_failure_and_no_lost_cache(release):
    first, waited_tokens = {pod.name for pod in release.pods("simulated")}, {}
    async with in_background(count_loads_on_demand(release, waited_tokens)):
        async with talking(release) as sessions:
            await scale(release, 4)
            await release.kubectl("rollout", "restart", f"deploy/{ENGINES}")
            await release.rolled_out(ENGINES)
            await scale(release, 3)
        await asyncio.sleep(2)  # one more count
    steady = await replay(release, sessions)

    moved = moves(sessions)
    moved_tokens = sum(turn.prompt_tokens for turn in moved)
    waited_share = sum(waited_tokens.values()) / moved_tokens
    print(
        f"\n{sum(map(len, sessions))} turns, {len(moved)} moved, none failed. Hit rate "
        f"{hit_rate(sessions):.2%}, and {hit_rate(steady):.2%} on a steady fleet. Turns waited "
        f"for the pool to load {waited_share:.0%} of what moved."
    )
    assert all(turns[0].node in first and turns[-1].node not in first for turns in sessions)
    assert abs(hit_rate(sessions) - hit_rate(steady)) < 0.01
    assert all(turn.cached_tokens > 0.9 * turn.prompt_tokens for turn in moved)
    assert waited_share < 0.5


async def test_a_terminating_pod_gets_no_new_session_and_its_stream_finishes(release):
    conversation = agent()
    leaving = (await release.say(conversation)).node
    # About six seconds of tokens.
    async with release.stream(conversation, max_tokens=5000, ignore_eos=True) as reply:
        await release.kubectl("delete", "pod", leaving, "--wait=false")
        await release.routers_read(f'kvhome_node_draining{{node="{leaving}"}}', 1)
        homes = {(await release.say(agent())).node for _ in range(12)}
        await finish(reply)
    assert await release.node_of(reply) == leaving and leaving not in homes

    await release.routers_read(f'kvhome_node_up{{node="{leaving}"}}', None)
    turn = await release.say(conversation)
    assert turn.node != leaving and turn.cached_tokens > 0.9 * turn.prompt_tokens


async def test_a_pod_that_fails_its_probes_but_answers_keeps_its_sessions(release):
    conversation = agent()
    home = (await release.say(conversation)).node
    [pod] = [pod for pod in release.pods() if pod.name == home]
    pod.probes_fail = True
    await until(lambda: pod.address not in release.kubelet.addresses("fleet", ENGINES))
    assert {(await release.say(conversation)).node for _ in range(10)} == {home}
    pod.probes_fail = False


async def test_the_fleet_is_kept_through_an_api_outage_and_followed_after_it(release):
    async with talking(release) as sessions:
        release.plane.api_server.kill()
        await release.routers_read("kvhome_kubernetes_up", 0)
        before = sum(map(len, sessions))
        await until(lambda: sum(map(len, sessions)) > before + len(sessions), PATIENCE_SECONDS)
        await release.routing_to(release.pods("simulated"))
        await release.plane.start_api_server()
        await release.routers_read("kvhome_kubernetes_up", 1)

    await scale(release, 4)
    await release.routing_to(release.pods("simulated"))


@pytest.mark.parametrize("verb", ["list", "watch"])
async def test_an_account_with_half_the_rights_is_told_what_it_needs(release, verb):
    await release.kubectl("create", "serviceaccount", verb)
    await release.kubectl("create", "role", verb, f"--verb={verb}", "--resource=endpointslices")
    await release.kubectl(
        "create", "rolebinding", verb, f"--role={verb}", f"--serviceaccount=fleet:{verb}"
    )
    config = release.plane.kubeconfig(verb, await release.plane.token("fleet", verb))
    done = await kvhome(
        "serve", f"--kubernetes-service=fleet/{ENGINES}", env={"KUBECONFIG": config}
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "`list` and `watch` on `endpointslices`" in done.stderr


async def test_the_routers_account_may_read_endpoint_slices_and_list_pods_and_nothing_else(release):
    async def rights(account):
        listed = await release.kubectl(
            "auth", "can-i", "--list", f"--as=system:serviceaccount:fleet:{account}"
        )
        return {" ".join(line.split()) for line in listed.splitlines()}

    extra = await rights("kvhome") - await rights("default")
    assert extra == {"endpointslices.discovery.k8s.io [] [] [list watch]", "pods [] [] [list]"}
