"""A real API server on loopback, with no nodes or controllers. It needs no root."""

from contextlib import contextmanager

from bayplan.sandbox import control_plane, toolchain
from bayplan.sandbox.cluster import Cluster
from bayplan.sandbox.options import Options
from bayplan.sandbox.pki import Authority, certificate_user, write_kubeconfig
from testkit.processes import free_port, running, short_folder
from testkit.waiting import wait_for

# With no controllers, nothing would make default accounts or lift a new node's taint.
NO_CONTROLLERS = [
    "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    "--endpoint-reconciler-type=none",
]


class ApiServer(Cluster):
    confines_nodes = False
    """Most tests have a claim and no pod, or no Node, so accounts also get the wider rights."""

    def kubeconfig_for(self, service, *, node="", pod=""):
        """The service's own account, with its shipped rights. `node` or `pod` must exist."""
        self.grant_rights([service])
        return write_kubeconfig(
            self.pki / f"{service}-{node}{pod}.kubeconfig",
            server=self.server,
            pki=self.pki,
            user={"token": self.token(service, node=node, pod=pod)},
        )


@contextmanager
def running_api_server(*, kubernetes=toolchain.NEWEST_KUBERNETES, feature_gates=None, arguments=()):
    options = Options(kubernetes=kubernetes, feature_gates=feature_gates or {})
    etcd, apiserver, kubectl = (
        toolchain.program(name, kubernetes=kubernetes)
        for name in ("etcd", "kube-apiserver", "kubectl")
    )
    with short_folder() as folder:
        pki, port, etcd_port = folder / "pki", free_port(), free_port()
        authority = Authority(pki)
        control_plane.issue_certificates(authority, "127.0.0.1")
        kubeconfig = write_kubeconfig(
            folder / "kubeconfig",
            server=f"https://127.0.0.1:{port}",
            pki=pki,
            user=certificate_user(pki, "admin"),
        )
        store = [etcd, *control_plane.etcd_arguments(folder / "etcd", etcd_port, free_port())]
        serve = control_plane.apiserver_arguments(
            options, pki, address="127.0.0.1", port=port, etcd_port=etcd_port
        )
        log = folder / "apiserver.log"
        with (
            running(store, log=folder / "etcd.log"),
            running([apiserver, *serve, *NO_CONTROLLERS, *arguments], log=log) as process,
        ):
            server = ApiServer(kubectl=kubectl, kubeconfig=kubeconfig, pki=pki)
            server.process, server.authority = process, authority
            wait_for(lambda: process.poll() is not None or _is_ready(server), within=180)
            assert process.poll() is None, log.read_text()[-3000:]
            yield server


def _is_ready(server):
    return server.read("/readyz") and server.read("/api/v1/namespaces/default")
