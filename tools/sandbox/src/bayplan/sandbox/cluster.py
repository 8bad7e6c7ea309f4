"""An administrator's hold on a running API server."""

import json
import ssl
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx2 as httpx

from bayplan.sandbox.errors import SandboxError, run
from bayplan.sandbox.options import NAMESPACE, PATIENCE
from bayplan.sandbox.pki import LIFETIME


def manifests_dir() -> Path:
    """deploy/base: inside the package in a wheel, at the top of a checkout."""
    here = Path(__file__).parent
    return here / "manifests" if (here / "manifests").is_dir() else here.parents[4] / "deploy/base"


class Cluster:
    """Talks to a sandbox's API server as its administrator."""

    def __init__(self, *, kubectl: Path, kubeconfig: Path, pki: Path) -> None:
        self.kubeconfig = kubeconfig
        self.pki = pki
        self.server: str = json.loads(kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
        self._kubectl = [
            str(kubectl),
            f"--kubeconfig={kubeconfig}",
            f"--cache-dir={pki.parent}/kubectl",
        ]
        self._tls = ssl.create_default_context(cafile=pki / "ca.crt")
        self._tls.load_cert_chain(pki / "admin.crt", pki / "admin.key")

    def kubectl(self, *arguments: str | Path, stdin: str | None = None) -> str:
        return run([*self._kubectl, *arguments], stdin=stdin, timeout=300 * PATIENCE)

    def apply(self, manifests: str | Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> None:
        """YAML text, one object, or several."""
        if not isinstance(manifests, str):
            items = [manifests] if isinstance(manifests, Mapping) else list(manifests)
            manifests = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        self.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=manifests)

    def call(self, method: str, path: str, body: object = None) -> httpx.Response:
        """Much cheaper than kubectl, for polling."""
        try:
            return httpx.request(
                method,
                self.server + path,
                json=body,
                verify=self._tls,
                trust_env=False,
                timeout=10 * PATIENCE,
            )
        except httpx.HTTPError as error:
            raise SandboxError(f"{method} {path}: {error}") from None

    def read(self, path: str) -> Any:
        """The decoded answer; None while the server is away or has no such thing."""
        try:
            reply = self.call("GET", path)
        except SandboxError:
            return None
        if not reply.is_success:
            return None
        return reply.json() if "json" in reply.headers.get("content-type", "") else reply.text

    @cached_property
    def confines_nodes(self) -> bool:
        """Whether a service can act as its own node here, as it can from Kubernetes 1.36."""
        return int(self.call("GET", "/version").json()["minor"].rstrip("+")) >= 36

    def grant_rights(self, services: Iterable[str]) -> None:
        """Give the services the accounts and the rights that the chart would give them here."""
        files = ["common/namespace.yaml", "common/cli-rbac.yaml", "common/own-pod-policy.yaml"]
        files += [] if self.confines_nodes else ["before-1.36/rbac.yaml"]
        files += [f"{service}/rbac.yaml" for service in services]
        self.apply("\n---\n".join((manifests_dir() / file).read_text() for file in files))

    def let_kubelets_read_claims(self) -> None:
        """Spare pods a wait of over a minute, which a busy machine otherwise causes now and then.

        Kubelet can hear of a new pod before the Node authorizer has. It is then denied the pod's
        ResourceClaim, and tries again only at its next periodic sync.
        """
        rbac, name = "rbac.authorization.k8s.io", "sandbox-claim-reader"
        rule = {"apiGroups": ["resource.k8s.io"], "resources": ["resourceclaims"], "verbs": ["get"]}
        binding = {
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": name},
            "subjects": [{"apiGroup": rbac, "kind": "Group", "name": "system:nodes"}],
        }
        head = {"apiVersion": f"{rbac}/v1", "metadata": {"name": name}}
        role = head | {"kind": "ClusterRole", "rules": [rule]}
        self.apply([role, head | {"kind": "ClusterRoleBinding", **binding}])

    def token(self, service: str, *, node: str = "", pod: str = "", audience: str = "") -> str:
        """Bound to `node`, if given, as the token of a pod there would be; or to `pod` itself."""
        spec: dict[str, object] = {"expirationSeconds": int(LIFETIME.total_seconds())}
        if audience:
            spec["audiences"] = [audience]
        if pod or node:
            kind = "Pod" if pod else "Node"
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": kind, "name": pod or node}
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/bayplan-{service}/token"
        reply = self.call("POST", path, {"spec": spec})
        if not reply.is_success:
            raise SandboxError(f"no token for {service}: {reply.text}")
        return str(reply.json()["status"]["token"])
