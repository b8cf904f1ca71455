"""The chart's options, on a real API server."""

import yaml

from harness.processes import until
from tests.kubernetes.test_chart import EVERYTHING, render
from tests.real_kubernetes.control_plane import PATIENCE_SECONDS

# Their definitions come with the Prometheus Operator, the Inference Extension and KEDA.
CUSTOM = ("ServiceMonitor", "PrometheusRule", "InferencePool", "ScaledObject")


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
            "tenants.yaml": "team: {keys: [the-teams-key]}",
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
