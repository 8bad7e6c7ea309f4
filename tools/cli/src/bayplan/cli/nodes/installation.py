"""bayplan's own pods in a cluster, and the way to ask one of them for a page.

`bayplan.common.inspection` is the other end, and says how a caller is checked.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import httpx2 as httpx

from bayplan.cli.access import list_if_allowed
from bayplan.common.errors import CommandError, describe
from bayplan.common.inspection.pages import node_audience
from bayplan.common.kube.accounts import CLI_ACCOUNT, TOKEN_SECONDS, request_token, system_namespace
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.objects import AnyObject
from bayplan.common.kube.port_forward import port_forward
from bayplan.common.kube.resources import DAEMON_SETS, PODS
from bayplan.common.reports.view import NODE_SERVICES

NAME_LABEL = "app.kubernetes.io/name"
PORT_ANNOTATION = "bayplan.dev/metrics-port"
_NODE_SERVICES = f"{NAME_LABEL} in ({','.join(f'bayplan-{name}' for name in NODE_SERVICES)})"
CONCURRENT_FORWARDS = 16
DEADLINE_SECONDS = 20.0


class NoAnswerError(CommandError):
    """One service on one node gave no page. The others still may."""


class ServicePod(AnyObject, frozen=True):
    """The pod of one of bayplan's node services, and what its status says of it."""

    @property
    def service(self) -> str:
        return self.metadata.labels[NAME_LABEL].removeprefix("bayplan-")

    @property
    def node(self) -> str:
        return str(self.spec.get("nodeName", ""))

    @property
    def container(self) -> dict[str, Any]:
        return dict(self.spec["containers"][0])

    @property
    def trouble(self) -> str:
        """Why its container does not run; empty if it does."""
        state = self.container_status.get("state", {})
        if "running" in state:
            return ""
        reason = next((each.get("reason") for each in state.values()), None)
        reason = reason or self.status.get("phase", "Pending")
        return f"its pod {self.metadata.name} is not running: {reason}{self.last_words}"

    @property
    def last_words(self) -> str:
        """To append to a sentence: the last line of a container that failed and is not ready."""
        status = self.container_status
        ends = (status.get(each, {}).get("terminated") for each in ("state", "lastState"))
        if status.get("ready") or not (end := next(filter(None, ends), None)):
            return ""
        line = end.get("message", "").strip().rpartition("\n")[2][:500] or end.get("reason", "")
        return f"; it exited {end['exitCode']}: {line}" if end.get("exitCode") else ""

    @property
    def container_status(self) -> dict[str, Any]:
        return dict((self.status.get("containerStatuses") or [{}])[0])


class Installation:
    """Finds the pods of bayplan's node services, and asks them for pages by port-forward."""

    def __init__(self, kube: KubeClient, namespace: str) -> None:
        self.kube = kube
        self.namespace = namespace
        self._forwards = asyncio.Semaphore(CONCURRENT_FORWARDS)
        self._tokens: dict[str, tuple[float, str]] = {}

    @classmethod
    async def find(cls, kube: KubeClient) -> "Installation":
        return cls(kube, await system_namespace(kube))

    async def service_pods(self, node: str = "") -> dict[str, dict[str, ServicePod]]:
        """By node, then by service. Of two that overlap in an update, one that runs."""
        listing = await self.kube.list_all(
            PODS,
            ServicePod,
            namespace=self.namespace,
            labels=_NODE_SERVICES,
            fields=f"spec.nodeName={node}" if node else "spec.nodeName!=",
        )
        found: dict[str, dict[str, ServicePod]] = {}
        for pod in sorted(listing.items, key=_preference):
            found.setdefault(pod.node, {})[pod.service] = pod
        return found

    async def missing_pods(self) -> dict[str, int]:
        """How many pods each service's DaemonSet lacks. Empty for a user who may not list them."""
        listed = await list_if_allowed(
            self.kube, DAEMON_SETS, AnyObject, namespace=self.namespace, labels=_NODE_SERVICES
        )
        return {
            each.metadata.labels[NAME_LABEL].removeprefix("bayplan-"): (
                each.status.get("desiredNumberScheduled", 0)
                - each.status.get("currentNumberScheduled", 0)
            )
            for each in listed or ()
        }

    async def ask(self, pod: ServicePod, page: str, *, within: float = DEADLINE_SECONDS) -> bytes:
        """Raises NoAnswerError for that service's trouble, else CommandError or ApiError."""
        if pod.trouble:
            raise NoAnswerError(pod.trouble)
        if not (port := pod.metadata.annotations.get(PORT_ANNOTATION, "")).isdecimal():
            raise NoAnswerError(f"its pod names no port in the annotation {PORT_ANNOTATION}")
        headers = {"Authorization": f"Bearer {await self._token(pod.node)}"}
        async with (
            self._forwards,
            port_forward(self.kube.credentials, pod.key, int(port)) as tunnel,
            httpx.AsyncClient(trust_env=False, verify=False, timeout=within) as http,
        ):
            try:
                url = f"http://127.0.0.1:{tunnel.port}/inspect/{page}"
                reply = await http.get(url, headers=headers)
            except httpx.HTTPError as error:
                kind = CommandError if tunnel.forbidden else NoAnswerError
                raise kind(tunnel.error or describe(error)) from None
        if not reply.is_success:
            raise NoAnswerError(reply.text[:500].strip())
        return reply.content

    async def ask_node(self, node: str, page: str, *, services: Sequence[str]) -> bytes:
        """The page, from the first of `services` on that node that gives it."""
        pods = (await self.service_pods(node)).get(node, {})
        failures = []
        for pod in filter(None, map(pods.get, services)):
            try:
                return await self.ask(pod, page, within=3 * DEADLINE_SECONDS)
            except NoAnswerError as error:
                failures.append(f"{pod.service} on {node} gave no answer: {error}")
        wanted = " or ".join(f"bayplan-{service}" for service in services)
        absent = f"namespace {self.namespace} has no pod of {wanted} on a node named {node}"
        raise CommandError("; ".join(failures) or absent)

    async def _token(self, node: str) -> str:
        """Good for that node's services alone: the user's own credentials never reach them."""
        renew_at, token = self._tokens.get(node, (0.0, ""))
        if time.time() >= renew_at:
            token = await request_token(
                self.kube, self.namespace, CLI_ACCOUNT, [node_audience(node)]
            )
            self._tokens[node] = time.time() + TOKEN_SECONDS / 2, token
        return token


def _preference(pod: ServicePod) -> tuple[bool, bool]:
    return not pod.trouble, not pod.metadata.deletion_timestamp
