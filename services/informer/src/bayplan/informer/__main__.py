"""The informer service."""

import re
import resource
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import structlog

from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import KubeClient
from bayplan.common.readiness import Readiness
from bayplan.common.rpc.server import serve_tcp
from bayplan.common.service import run_service
from bayplan.informer.cluster import open_cluster
from bayplan.informer.server.access import Access
from bayplan.informer.server.api import INFORMER_SERVICE, InformerApi
from bayplan.informer.server.intake import INTAKE_SERVICE, ReportIntake
from bayplan.informer.server.membership import Membership
from bayplan.informer.server.settings import Settings
from bayplan.informer.server.shard import Shard
from bayplan.informer.server.tls import reloading_credentials
from bayplan.informer.topology.ownership import FIELD_MANAGER

PORT = 7443
MAX_REQUEST_BYTES = 64 << 10
_FIRST_SYNC = "a lease, and this replica's nodes"
log = structlog.get_logger()


@asynccontextmanager
async def service(settings: Settings, readiness: Readiness) -> AsyncIterator[None]:
    _warn_of_risks(settings)
    _raise_file_limit()
    cert_file, key_file = settings.tls_cert_file, settings.tls_key_file
    tls = reloading_credentials(cert_file, key_file) if cert_file and key_file else None
    listen = settings.listen_address or ("" if tls else "127.0.0.1", PORT)
    host = socket.gethostname()
    address = settings.advertise_address or f"{listen[0] or host}:{listen[1]}"
    readiness.set(_FIRST_SYNC, met=False)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        cluster = await enter(
            open_cluster(
                settings,
                kubeconfig=settings.kubeconfig,
                redis_url=settings.redis_url,
                redis_password_file=settings.redis_password_file,
                only_node=settings.node_name,
            )
        )
        # Connections of its own, so that no lease or caller waits behind the nodes' work.
        control = await enter(KubeClient(cluster.client.credentials, field_manager=FIELD_MANAGER))
        namespace = settings.namespace or control.credentials.namespace
        membership = None
        if not settings.node_name:
            membership = Membership(
                control,
                namespace=namespace,
                name=settings.replica_name or _object_name(f"{host}-{listen[1]}"),
                address=address,
                duration=settings.lease_duration,
            )
        shard = Shard(cluster, membership, address)
        access = Access(control, remember=settings.auth_cache_ttl)
        intake = ReportIntake(cluster, access, namespace)
        await enter(
            serve_tcp(
                listen,
                {INFORMER_SERVICE: InformerApi(cluster, shard.hub, access), INTAKE_SERVICE: intake},
                credentials=tls,
                readiness=readiness,
                max_request_bytes=MAX_REQUEST_BYTES,
            )
        )
        if membership:
            await enter(membership.joined())

        async def become_ready() -> None:
            await shard.wait_until_started()
            readiness.set(_FIRST_SYNC, met=True)

        tasks = await enter(Supervisor())
        tasks.start("shard", shard.run)
        tasks.start("follow-peers", shard.hub.follow_peers)
        tasks.start("tidy", shard.hub.tidy)
        tasks.start("keep-reports-fresh", intake.keep_fresh)
        tasks.start("follow-hang-ups", intake.follow_hang_ups)
        if membership:
            tasks.start("spread-reports", intake.spread, membership.members)
        tasks.start("readiness", become_ready)
        yield


def _warn_of_risks(settings: Settings) -> None:
    if not settings.tls_cert_file:
        log.warning("no --tls-cert-file: callers' tokens travel in the clear")
    if not (settings.proxies_kubelets or settings.kubelet_insecure_tls):
        log.warning("kubelets are called directly, so each is sent a token that reads the others")
    if settings.report_interval:
        log.warning("--report-interval is ignored; set reportIntervalSeconds in the NodeMetric")
    if not settings.redis_url:
        log.warning("no --redis-url: there are no nodes' reports, and only one replica may run")


def _raise_file_limit() -> None:
    """Each node takes up to five connections, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _object_name(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")


def main() -> None:
    run_service("informer", Settings, service)


if __name__ == "__main__":
    main()
