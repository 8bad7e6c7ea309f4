"""What all the nodes of one process share: clients, cluster-wide watches and Redis."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import structlog

from bayplan.common.aio.tasks import Supervisor
from bayplan.common.errors import ConfigError
from bayplan.common.files import FileIdentity, identify
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.list_watch import ListWatch
from bayplan.common.kube.objects import KubeObject
from bayplan.common.kube.resources import Resource
from bayplan.common.kubelet.proxy import KubeletProxy
from bayplan.common.kubelet.stub import kubelet_tls
from bayplan.informer.cache import Cache
from bayplan.informer.config import Config
from bayplan.informer.kubelet_token import KubeletToken
from bayplan.informer.objects import VOLUME_CLAIMS, VolumeClaim
from bayplan.informer.signals import Signals
from bayplan.informer.topology.ownership import FIELD_MANAGER

T = TypeVar("T", bound=KubeObject)
log = structlog.get_logger()


class Cluster:
    """The clients and watches that all nodes share. `open_cluster` makes one."""

    def __init__(
        self, config: Config, client: KubeClient, tasks: Supervisor, only_node: str
    ) -> None:
        self.config = config
        self.client = client
        self.only_node = only_node
        self.signals = Signals()
        self.cache: Cache | None = None
        self._tasks = tasks
        self._watches: dict[Resource, ListWatch[Any]] = {}
        self.kubelet_proxy = KubeletProxy(
            client.credentials,
            as_user=config.kubelet_proxy_user,
            timeout=config.kubelet_sync_timeout,
        )
        self.kubelet_auth = client.credentials.auth
        if config.kubelet_service_account and not config.kubelet_insecure_tls:
            token = self.kubelet_auth = KubeletToken(client, config.kubelet_service_account)
            tasks.start("kubelet-token", token.run)
        self._ca_file = self._identify_ca_file()
        self._kubelet_tls = self._load_kubelet_tls()

    def watch(
        self, resource: Resource, schema: type[T], *, by_node: bool = True, gather: float = 0.0
    ) -> ListWatch[T]:
        """One watch of a kind for all nodes, started on first use.

        With `by_node`, objects are named after nodes, and a change is signalled to that node under
        the resource's plural. So is the arrival or removal of its CRD.
        """
        if resource in self._watches:
            return self._watches[resource]

        def changed(old: T | None, new: T | None) -> None:
            if by_node and (either := new or old):
                self.signals.send(resource.plural, either.metadata.name)

        async def announce() -> None:
            await watch.synced.until(bool)
            async for served in watch.served.watch():
                if resource.group:
                    log.info("CRD found" if served else "CRD absent", resource=resource.plural)
                self.signals.broadcast(resource.plural)

        watch = self._watches[resource] = ListWatch(
            self.client,
            resource,
            schema,
            fields=f"metadata.name={self.only_node}" if by_node and self.only_node else "",
            on_change=changed,
            absent_poll=self.config.crd_poll_interval,
            gather=gather,
        )
        self._tasks.start(f"watch-{resource.plural}", watch.run)
        self._tasks.start(f"announce-{resource.plural}", announce)
        return watch

    def volume_claims(self) -> ListWatch[VolumeClaim] | None:
        """None where the BlkIOReconcile gate is off."""
        if not self.config.feature_gates.blkio_reconcile:
            return None
        return self.watch(VOLUME_CLAIMS, VolumeClaim, by_node=False)

    def volume_name(self, namespace: str, name: str) -> str:
        claims = self.volume_claims()
        claim = claims and claims.get(name, namespace)
        return claim.spec.volume_name if claim else ""

    def kubelet_tls(self) -> ssl.SSLContext:
        """Follows a change of the CA file. An unusable file leaves the last good one in force."""
        if (found := self._identify_ca_file()) != self._ca_file:
            self._ca_file = found
            try:
                self._kubelet_tls = self._load_kubelet_tls()
            except ConfigError as error:
                log.warning("keeping the previous kubelet CA", error=str(error))
        return self._kubelet_tls

    def _identify_ca_file(self) -> FileIdentity | None:
        return identify(path) if (path := self.config.kubelet_ca_file) else None

    def _load_kubelet_tls(self) -> ssl.SSLContext:
        ca_file, verify = self.config.kubelet_ca_file, not self.config.kubelet_skip_tls_verify
        # Kubelet would take a client certificate of ours before the other account's token.
        as_user = not self.config.kubelet_service_account
        return kubelet_tls(self.client.credentials, ca_file=ca_file, verify=verify, as_user=as_user)


@asynccontextmanager
async def open_cluster(
    config: Config | None = None,
    *,
    kubeconfig: Path | None = None,
    redis_url: str | None = None,
    redis_password_file: Path | None = None,
    only_node: str = "",
) -> AsyncIterator[Cluster]:
    """Waits for nothing. `only_node` narrows the watches, for a program that follows one node."""
    async with (
        KubeClient(load_credentials(kubeconfig), field_manager=FIELD_MANAGER) as client,
        Supervisor() as tasks,
    ):
        cluster = Cluster(config or Config(), client, tasks, only_node)
        if redis_url:
            cluster.cache = Cache(redis_url, redis_password_file, cluster.signals)
            tasks.start("redis", cluster.cache.run)
        try:
            yield cluster
        finally:
            await cluster.kubelet_proxy.close()
