"""The chart's options, on a real API server."""

import yaml

from harness.processes import until
from harness.programs import ROOT
from tests.kubernetes.test_chart import EVERYTHING, WITHOUT_ETCD, render
from tests.real_kubernetes.control_plane import PATIENCE_SECONDS
from tests.real_kubernetes.release import agent

# Their definitions come with the Prometheus Operator, the Inference Extension and KEDA.
CUSTOM = ("ServiceMonitor", "PrometheusRule", "InferencePool", "ScaledObject")
TENANTS = """
team:
  keys: [the-teams-key]
  requests-per-minute: 600
  models: [sim]
  rewrite: [tool-order]
"""


async def test_the_api_server_accepts_what_every_option_renders(namespace):
    objects = [each for each in render(EVERYTHING).values() if each["kind"] not in CUSTOM]
    async with namespace("llm") as release:
        command = "apply", "--dry-run=server", "--validate=strict", "--filename=-"
        accepted = await release.kubectl(*command, stdin=yaml.dump_all(objects))
    assert len(accepted.splitlines()) == len(objects)


async def test_the_load_test_passes_with_tls_and_a_tenants_key(namespace):
    async with namespace("guarded") as release:
        authority = release.plane.authority
        pair = authority.issue_cert("kvhome.guarded.svc")
        files = {
            "ca.crt": authority.cert_pem.bytes().decode(),
            "tls.crt": pair.cert_chain_pems[0].bytes().decode(),
            "tls.key": pair.private_key_pem.bytes().decode(),
            "tenants.yaml": TENANTS,
        }
        literals = [f"--from-literal={name}={text}" for name, text in files.items()]
        await release.kubectl("create", "secret", "generic", "own", *literals)
        await release.deploy(
            {
                "tlsSecret": "own",
                "tenantsSecret": "own",
                "simulated": {"enabled": True, "replicas": 1, "drainSeconds": 1},
                "loadtest": {
                    "enabled": True,
                    "args": ["--sessions=2", "--turns=2", "--speed=100", "--max-error-rate=0"],
                    "env": [{"name": "KVHOME_API_KEY", "value": "the-teams-key"}],
                },
            }
        )
        [job] = release.pods("loadtest")
        await until(lambda: job.exits, PATIENCE_SECONDS)
        assert job.exits == [("loadtest", 0)], job.log("loadtest")


async def test_the_api_server_accepts_the_example_with_roles(namespace):
    example = ROOT / "deploy/examples/vllm-prefill-decode.yaml"
    async with namespace("example-roles", security="baseline") as release:
        command = "apply", "--dry-run=server", "--validate=strict", f"--filename={example}"
        assert "deployment.apps/vllm-prefill" in await release.kubectl(*command)


async def test_labels_give_roles_and_a_router_with_no_etcd_keeps_a_drain(namespace):
    claim = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "pool"},
        "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}},
    }
    engines = {"replicas": 1, "prefillReplicas": 1, "poolClaim": "pool", "drainSeconds": 1}
    async with namespace("roles") as release:
        await release.kubectl("apply", "--filename=-", stdin=yaml.dump(claim))
        values = WITHOUT_ETCD | {"simulated": {"enabled": True} | engines}
        await release.deploy(values)
        for name in ("kvhome", "kvhome-simulated", "kvhome-prefill"):
            await release.rolled_out(name)
        pods = {pod.labels["kvhome.io/role"]: pod for pod in release.pods("simulated")}
        await release.routing_to(pods.values())
        assert {(await release.say(agent())).node for _ in range(4)} == {pods["decode"].name}

        [router] = release.pods("router")
        status, said = await router.execute("router", "kvhome", "doctor")
        assert status == 0 and "prefill to decode: a prompt computed on one" in said, said

        status, said = await router.execute("router", "kvhome", "drain", pods["prefill"].name)
        assert status == 0, said
        router.crash("router")
        await until(lambda: router.exits, PATIENCE_SECONDS)

        async def is_back():
            return (await router.execute("router", "kvhome", "nodes"))[0] == 0

        await until(is_back, PATIENCE_SECONDS)
        await release.routers_read(f'kvhome_node_draining{{node="{pods["prefill"].name}"}}', 1)
