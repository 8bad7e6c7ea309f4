"""Command lines for etcd and Kubernetes' control plane."""

from pathlib import Path

from bayplan.sandbox.options import API_SERVICE_ADDRESS, SERVICE_NETWORK, Options
from bayplan.sandbox.pki import Authority

_DRA_API_BEFORE_GA = {30: "v1alpha2", 31: "v1alpha3", 32: "v1beta1", 33: "v1beta1"}
_UNHURRIED = ["--leader-elect=false", "--secure-port=0", "--kube-api-qps=200"]


def issue_certificates(authority: Authority, address: str) -> None:
    authority.issue("admin", group="system:masters")
    authority.issue("service-accounts")
    names = ["localhost", "kubernetes", "kubernetes.default", "kubernetes.default.svc"]
    authority.issue("apiserver", hosts=[*{"127.0.0.1", address, API_SERVICE_ADDRESS}, *names])


def etcd_arguments(data: Path, port: int, peer_port: int) -> list[str]:
    client, peer = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{peer_port}"
    return [
        f"--data-dir={data}",
        f"--listen-client-urls={client}",
        f"--advertise-client-urls={client}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
        "--unsafe-no-fsync",
        "--log-level=warn",
    ]


def apiserver_arguments(
    options: Options, pki: Path, *, address: str, port: int, etcd_port: int
) -> list[str]:
    arguments = [
        f"--etcd-servers=http://127.0.0.1:{etcd_port}",
        f"--bind-address={address}",
        f"--advertise-address={address}",
        f"--secure-port={port}",
        f"--service-cluster-ip-range={SERVICE_NETWORK}",
        f"--tls-cert-file={pki}/apiserver.crt",
        f"--tls-private-key-file={pki}/apiserver.key",
        f"--client-ca-file={pki}/ca.crt",
        f"--kubelet-client-certificate={pki}/admin.crt",
        f"--kubelet-client-key={pki}/admin.key",
        "--kubelet-preferred-address-types=InternalIP",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={pki}/service-accounts.key",
        f"--service-account-signing-key-file={pki}/service-accounts.key",
        "--authorization-mode=Node,RBAC",
        "--enable-admission-plugins=NodeRestriction",
        "--allow-privileged",
        # Otherwise open watches hold a stopping server for a minute.
        "--shutdown-watch-termination-grace-period=1s",
        *_gates(options),
    ]
    version = _DRA_API_BEFORE_GA.get(options.minor)
    versions = [version] if version and options.gates["DynamicResourceAllocation"] else []
    # The scheduler would wait for DeviceTaintRules for ever, and schedule nothing.
    if options.gates.get("DRADeviceTaints"):
        versions.append("v1alpha3")
    if versions:
        served = ",".join(f"resource.k8s.io/{each}=true" for each in versions)
        arguments.append(f"--runtime-config={served}")
    return arguments


def controller_manager_arguments(options: Options, pki: Path, kubeconfig: Path) -> list[str]:
    return [
        f"--kubeconfig={kubeconfig}",
        f"--root-ca-file={pki}/ca.crt",
        f"--service-account-private-key-file={pki}/service-accounts.key",
        "--flex-volume-plugin-dir=/var/lib/kubelet/volume-plugins",
        "--node-monitor-period=1s",
        *_UNHURRIED,
        *_gates(options),
    ]


def scheduler_arguments(options: Options, kubeconfig: Path) -> list[str]:
    return [f"--kubeconfig={kubeconfig}", *_UNHURRIED, *_gates(options)]


def _gates(options: Options) -> list[str]:
    return [f"--feature-gates={name}={str(on).lower()}" for name, on in options.gates.items()]
