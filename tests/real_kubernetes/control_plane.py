"""A real kube-apiserver and controller manager, and Helm and kubectl pointed at them."""

import asyncio
import json
import os
import secrets
import ssl
import subprocess
from contextlib import AsyncExitStack, suppress

import aiohttp
import trustme

from harness.etcd import Member
from harness.processes import Process, until
from harness.programs import program
from tests.real_kubernetes.network import HOST

API_SERVER = program("kube-apiserver", "kubernetes-server")
CONTROLLER_MANAGER = program("kube-controller-manager", "kubernetes-server")
HELM = program("helm", "kubernetes-helm")
KUBECTL = program("kubectl", "kubernetes-client")

PORT = 6443
CONTROLLERS = (
    "deployment,replicaset,statefulset,job,endpointslice,serviceaccount,garbagecollector,"
    "namespace,disruption,pvc-protection,horizontalpodautoscaling"
)
# The suite shares its machine with some twenty processes of its own.
PATIENCE_SECONDS = 240


class ControlPlane(AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.url = folder, f"https://{HOST}:{PORT}"
        self.authority = trustme.CA()
        self._token = secrets.token_hex()

    async def __aenter__(self):
        pair = self.authority.issue_cert(HOST)
        pair.private_key_and_cert_chain_pem.write_to_path(self.folder / "server.pem")
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        self.authority.cert_pem.write_to_path(self.folder / "ca.crt")
        self.admin_config = self.kubeconfig("admin", self._token)
        trust = ssl.create_default_context(cafile=self.folder / "ca.crt")
        self._http = aiohttp.ClientSession(
            self.url,
            connector=aiohttp.TCPConnector(ssl=trust),
            headers={"Authorization": f"Bearer {self._token}"},
        )
        await self.enter_async_context(self._http)
        self._etcd = await self.enter_async_context(Member())
        await self.start_api_server()
        self.enter_context(
            Process(
                *(CONTROLLER_MANAGER, f"--kubeconfig={self.admin_config}", "--secure-port=0"),
                *("--leader-elect=false", f"--controllers={CONTROLLERS}"),
            )
        )
        return self

    async def start_api_server(self):
        pem = self.folder / "server.pem"
        self.api_server = Process(
            *(API_SERVER, f"--etcd-servers={self._etcd.url}", f"--secure-port={PORT}"),
            *(f"--bind-address={HOST}", f"--advertise-address={HOST}"),
            *(f"--tls-cert-file={pem}", f"--tls-private-key-file={pem}"),
            *(f"--token-auth-file={self.folder}/tokens.csv", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={pem}", f"--service-account-signing-key-file={pem}"),
            *(f"--service-account-issuer={self.url}", "--service-cluster-ip-range=198.51.100.0/24"),
        )
        self.enter_context(self.api_server)

        async def ready():
            assert self.api_server.popen.poll() is None, self.api_server.output
            await asyncio.sleep(0.5)
            with suppress(aiohttp.ClientError):
                async with self._http.get("/readyz") as reply:
                    return reply.ok

        await until(ready, PATIENCE_SECONDS)

    def kubeconfig(self, name, token):
        cluster = {"server": self.url, "certificate-authority": str(self.folder / "ca.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
            "current-context": "test",
        }
        path = self.folder / f"{name}.kubeconfig"
        path.write_text(json.dumps(config))
        path.chmod(0o600)
        return path

    async def call(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers, data = {"Content-Type": f"application/{kind}"}, body and json.dumps(body)
        async with self._http.request(method, path, data=data, headers=headers) as reply:
            answer = await reply.json()
            if not reply.ok:
                raise aiohttp.ClientError(f"{method} {path}: {answer['message']}")
            return answer

    async def token(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return (await self.call("POST", path, {"spec": {}}))["status"]["token"]

    async def run(self, *command, stdin=None):
        """Runs Helm or kubectl, which must succeed with no warning from the API server."""
        own = {"KUBECONFIG": self.admin_config, "HOME": self.folder, "PATH": os.environ["PATH"]}
        done = await asyncio.to_thread(
            subprocess.run, command, env=own, input=stdin, capture_output=True, text=True
        )
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr + done.stdout
        return done.stdout
