import base64
import json
import ssl
import subprocess

import pytest
import yaml

from harness.programs import ROOT, program
from kvhome.admin.price_file import load_prices
from tests.kubernetes.commands import parse

HELM = program("helm", "kubernetes-helm")
CHART = ROOT / "deploy/helm/kvhome"
GATEWAY = [{"podSelector": {"matchLabels": {"app": "gateway"}}}]
ENGINE_AUTOSCALING = {
    "enabled": True,
    "deployment": "vllm",
    "model": 'a "b"',
    "prometheus": "http://prometheus:9090",
}
EVERYTHING = {
    "engines": {"workers": True},
    "settings": {"max-requests": 2_000_000, "session_header": ["x-chat", "x-{{ run }}"]},
    "prices": {"models": {"*": {"hit": 0.3, "miss": 3, "output": 15}}},
    "tenantsSecret": "tenants",
    "tlsSecret": "tls",
    "router": {"env": [{"name": "A", "value": "b"}], "podAnnotations": {"a": "true"}},
    "autoscaling": {"enabled": True},
    "engineAutoscaling": ENGINE_AUTOSCALING,
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"a": "b"}},
    "inferencePool": {"enabled": True, "gatewayPeers": GATEWAY},
    "simulated": {"enabled": True, "poolClaim": "pool"},
    "loadtest": {"enabled": True},
}


def helm(*arguments, values):
    command = [HELM, *arguments, "--values=-", "--namespace=llm", "--kubeconfig=/dev/null"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values, release="kvhome"):
    """By kind and name."""
    done = helm("template", release, CHART, values=values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}


def container(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


def files(secret):
    return {name: base64.b64decode(text).decode() for name, text in secret["data"].items()}


def settings_of(objects, folder):
    """As the router reads them, with the chart's files in the folder."""
    for volume, source in {
        "config": objects["ConfigMap/kvhome"]["data"],
        "etcd": files(objects.get("Secret/kvhome-etcd-client", {"data": {}})),
    }.items():
        (folder / volume).mkdir()
        for name, text in source.items():
            (folder / volume / name).write_text(text)
    router = container(objects["Deployment/kvhome"])
    words = [
        word.replace("/run/kvhome", str(folder)) for word in router["command"] + router["args"]
    ]
    settings = parse(words[1:], files(objects["Secret/kvhome"]))["settings"]
    settings.check()
    return settings


@pytest.fixture(scope="module")
def defaults():
    return render({})


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_the_chart_passes_lint(values):
    done = helm("lint", "--strict", CHART, values=values)
    assert done.returncode == 0, done.stdout


def test_the_chart_has_the_packages_version():
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert f'\nversion = "{version}"' in (ROOT / "pyproject.toml").read_text()


def test_by_default_routers_find_vllm_and_three_members_over_mutual_tls(defaults, tmp_path):
    settings = settings_of(defaults, tmp_path)
    assert (
        settings.kubernetes_service == "vllm"
        and defaults["Deployment/kvhome"]["spec"]["replicas"] == 2
    )
    access = settings.etcd_access()
    assert len(set(access.endpoints)) == 3 and access.tls
    ssl.create_default_context().load_cert_chain(settings.etcd_cert, settings.etcd_key)


def test_the_grace_period_outlasts_the_hook_and_the_streams(defaults, tmp_path):
    routers = defaults["Deployment/kvhome"]
    hook = container(routers)["lifecycle"]["preStop"]["sleep"]["seconds"]
    grace = routers["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
    assert grace > hook + settings_of(defaults, tmp_path).shutdown_seconds


def test_two_installs_share_no_secret(defaults, everything):
    for name in ("Secret/kvhome", "Secret/kvhome-etcd-client", "Secret/kvhome-etcd-member"):
        assert not set(files(defaults[name]).values()) & set(files(everything[name]).values())


def test_every_option_reaches_the_routers_settings(everything, tmp_path):
    settings = settings_of(everything, tmp_path)
    assert (settings.max_requests, settings.session_header) == (
        2_000_000,
        ("x-chat", "x-{{ run }}"),
    )
    assert (settings.kubernetes_service, settings.pool) == ("kvhome-simulated", "lmcache")
    assert settings.workers and settings.picker_listen and settings.tls_cert and settings.tenants
    assert load_prices(settings.prices).rate("any", 0).miss == 3


def test_the_trials_commands_are_accepted(everything):
    assert parse(["sim-engine", *container(everything["Deployment/kvhome-simulated"])["args"]])
    assert parse(["loadtest", *container(everything["Job/kvhome-loadtest-1"])["args"]])


def test_the_examples_values_are_accepted(tmp_path):
    values = yaml.safe_load((ROOT / "deploy/examples/values.yaml").read_text())
    assert settings_of(render(values), tmp_path).pool == "grpc"


def test_the_monitor_selects_only_the_admin_service_and_has_its_token(everything):
    monitor = everything["ServiceMonitor/kvhome"]["spec"]
    wanted = monitor["selector"]["matchLabels"].items()
    services = {name: each for name, each in everything.items() if each["kind"] == "Service"}
    assert [
        name for name, each in services.items() if wanted <= each["metadata"]["labels"].items()
    ] == ["Service/kvhome-admin"]
    token = monitor["endpoints"][0]["authorization"]["credentials"]
    assert token["key"] in everything[f"Secret/{token['name']}"]["data"]


def test_the_alerts_and_the_dashboard_are_shipped_unchanged(everything):
    rules = yaml.safe_load((CHART / "monitoring/alerts.yaml").read_text())
    assert everything["PrometheusRule/kvhome"]["spec"] == rules
    shipped = everything["ConfigMap/kvhome-dashboard"]["data"]["kvhome.json"]
    assert shipped == (CHART / "monitoring/dashboard.json").read_text()


def test_the_inference_pool_has_the_engines_and_the_routers_picker(everything, tmp_path):
    pool = everything["InferencePool/kvhome"]["spec"]
    assert pool["selector"] == everything["Deployment/kvhome-simulated"]["spec"]["selector"]
    [port] = everything[f"Service/{pool['endpointPickerRef']['name']}"]["spec"]["ports"]
    ports = {
        p["name"]: p["containerPort"] for p in container(everything["Deployment/kvhome"])["ports"]
    }
    assert port["port"] == pool["endpointPickerRef"]["port"]["number"]
    assert settings_of(everything, tmp_path).picker_listen.endswith(f":{ports[port['targetPort']]}")


def test_engines_scale_on_the_nodes_that_their_model_needs(everything):
    spec = everything["ScaledObject/kvhome-engines"]["spec"]
    assert spec["scaleTargetRef"] == {"name": "vllm"}
    query = spec["triggers"][0]["metadata"]["query"]
    assert r'kvhome_nodes_needed{namespace="llm", model="a \"b\""}' in query


def test_only_the_gateway_may_reach_the_picker(everything):
    policy = everything["NetworkPolicy/kvhome-picker"]["spec"]
    assert policy["podSelector"] == everything["Deployment/kvhome"]["spec"]["selector"]
    assert all(rule["from"] and rule["ports"] for rule in policy["ingress"])
    allowed = [rule["from"] for rule in policy["ingress"] if {"port": "picker"} in rule["ports"]]
    assert allowed == [GATEWAY]


def test_with_an_outside_etcd_none_is_made_and_the_secret_outlives_the_release(tmp_path):
    objects = render({"etcd": {"endpoints": ["a:2379", "b:2379"]}})
    assert not [name for name in objects if "etcd" in name]
    assert settings_of(objects, tmp_path).etcd_access().endpoints == ["a:2379", "b:2379"]
    assert objects["Secret/kvhome"]["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"


def test_with_its_secrets_named_the_chart_renders_the_same_every_time():
    values = {"existingSecret": "own", "etcd": {"clientSecret": "client", "memberSecret": "member"}}
    assert render(values) == render(values)


def test_engines_in_another_namespace_get_the_role_there():
    objects = render({"engines": {"service": "gpus/vllm:http"}})
    binding = objects["RoleBinding/kvhome.llm"]
    assert objects["Role/kvhome.llm"]["metadata"]["namespace"] == "gpus"
    assert (binding["metadata"]["namespace"], binding["subjects"][0]["namespace"]) == (
        "gpus",
        "llm",
    )


def test_the_longest_release_name_gives_names_that_kubernetes_takes():
    names = [each["metadata"]["name"] for each in render(EVERYTHING, "1." + "x" * 51).values()]
    assert all(len(name) <= 52 and name[0].isalpha() for name in names)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"router": {"replica": 3}}, "replica"),
        ({"router": {"replicas": 0}}, "replicas"),
        ({"engines": {"service": "http://vllm:8000"}}, "service"),
        ({"engines": {"service": ""}}, "no engines"),
        ({"settings": {"engine-key": "k"}}, "set KVHOME_ENGINE_KEY from a Secret"),
        ({"settings": {"admin_listen": ":1"}}, "set by the chart"),
        ({"etcd": {"clientSecret": "client"}}, "go together"),
        ({"autoscaling": {"enabled": True, "maxReplicas": 1}}, "below router.replicas"),
        ({"engineAutoscaling": {"enabled": True}}, "engineAutoscaling"),
        ({"inferencePool": {"enabled": True}}, "gatewayPeers must select"),
        ({"inferencePool": EVERYTHING["inferencePool"]}, "matchLabels must select"),
        ({"inferencePool": {"enabled": True}, "engines": {"service": "a/b"}}, "own namespace"),
    ],
)
def test_wrong_values_are_refused_by_name(values, words):
    done = helm("template", "kvhome", CHART, values=values)
    assert done.returncode == 1 and words in done.stderr
