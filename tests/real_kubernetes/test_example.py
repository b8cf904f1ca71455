"""deploy/examples as it is, with the real agent and stand-ins for `vllm` and `lmcache`."""

import yaml

from harness.processes import until
from harness.programs import ROOT
from tests.real_kubernetes.control_plane import PATIENCE_SECONDS
from tests.real_kubernetes.load import moves, talking
from tests.real_kubernetes.release import agent, finish

EXAMPLES = ROOT / "deploy/examples"


async def test_rolling_the_examples_engines_cuts_no_stream_and_carries_the_sessions(namespace):
    async with namespace("example", security="baseline") as release:
        await release.deploy(yaml.safe_load((EXAMPLES / "values.yaml").read_text()))
        await release.kubectl("apply", "--filename", EXAMPLES / "vllm-lmcache.yaml")
        await release.rolled_out("vllm")
        old = engines(release)
        await release.routing_to(old)

        idle = agent()
        await release.say(idle)
        async with talking(release) as sessions:
            streaming = agent()
            home = (await release.say(streaming)).node
            # About forty seconds of tokens, so only the preStop hook keeps its engine up.
            async with release.stream(streaming, max_tokens=30_000, ignore_eos=True) as reply:
                await release.kubectl("delete", "pod", home, "--wait=false")
                await finish(reply)
            assert await release.node_of(reply) == home
            await release.kubectl("rollout", "restart", "deploy/vllm")
            await release.rolled_out("vllm")

        assert all(sorted(pod.exits) == [("agent", 0), ("engine", 0)] for pod in old)
        moved = moves(sessions)
        assert len(moved) >= len(sessions)
        assert all(turn.cached_tokens > 0.9 * turn.prompt_tokens for turn in moved)

        before = await loaded_on_demand(release)
        turn = await release.say(idle)
        assert turn.cached_tokens > 0.9 * turn.prompt_tokens
        assert await loaded_on_demand(release) == before, "the idle session was not carried"

        # Before etcd goes, or the agents cannot learn that they may stop.
        await release.kubectl("delete", "deploy/vllm")
        await until(lambda: not engines(release), PATIENCE_SECONDS)


def engines(release):
    return [pod for pod in release.pods() if pod.labels["app.kubernetes.io/name"] == "vllm"]


async def loaded_on_demand(release):
    return sum([await release.loaded_on_demand(pod) for pod in engines(release)])
