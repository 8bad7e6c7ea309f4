"""Has every node undo what a service did to it.

The chart runs this before Helm removes a service, by an uninstall, an upgrade or a rollback.
deploy/uninstall takes the same steps with kubectl.
"""

import asyncio
import gzip
import json
import sys
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from bayplan.common.aio.retry import retrying
from bayplan.common.errors import ConfigError
from bayplan.common.flags import flag, parse_flags
from bayplan.common.kube.client import ApiError, Json, KubeClient, is_transient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.objects import AnyObject
from bayplan.common.kube.resources import DAEMON_SETS, Resource
from bayplan.common.logs import configure_logging
from bayplan.dra.api import ResourceApi, discover
from bayplan.dra.claims import ResourceClaim
from bayplan.dra.classes import DeviceClass

SECRETS = Resource("", "v1", "secrets")
JOBS = Resource("batch", "v1", "jobs")
SERVICES = ("device-plugin", "dra-driver", "orm")
"""Those that have a --cleanup."""
DRIVERS = {"bayplan-dra-driver": "devices.bayplan.dev", "bayplan-orm": "cpus.bayplan.dev"}
"""The default names of their DRA drivers."""
POLL_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Runs the services' --cleanup on every node, and deletes their DaemonSets and classes."""

    service: tuple[str, ...] = flag((), "A service that is about to be removed.")
    release: str = flag("", "The Helm release that is being uninstalled.")
    patch: str = flag("", "The JSON patch that has a DaemonSet run `python -m MODULE --cleanup`.")
    namespace: str = flag("", "Where the DaemonSets are. Without it: the pod's own namespace.")
    kubeconfig: Path | None = flag(None, "Without it: $KUBECONFIG, else the pod's own account.")


class ClaimsHeldError(Exception):
    """Pods hold claims that only a driver which is to be removed can release."""


class _DaemonSet(AnyObject, frozen=True):
    @property
    def rolled_out(self) -> bool:
        counts = ("desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable")
        seen = self.status.get("observedGeneration") == self.metadata.generation
        return seen and len({self.status.get(count, 0) for count in counts}) == 1

    @property
    def container(self) -> Json:
        return dict(self.spec["template"]["spec"]["containers"][0])

    @property
    def is_cleaning(self) -> bool:
        return "--cleanup" in "".join(self.container.get("command", ()))

    @property
    def driver(self) -> str:
        """The name of its DRA driver, if it is one. A flag wins over a variable."""
        variables = {each["name"]: each.get("value") for each in self.container.get("env", ())}
        words = [part for word in self.container.get("args", ()) for part in word.split("=", 1)]
        flagged = dict(pairwise(words)).get("--driver-name")
        return (
            flagged or variables.get("BAYPLAN_DRIVER_NAME") or DRIVERS.get(self.metadata.name, "")
        )


async def uninstall(kube: KubeClient, settings: Settings) -> None:
    namespace = settings.namespace or kube.credentials.namespace
    if settings.release:
        await _keep_upgradable(kube, namespace, settings.release)

    async def find(service: str) -> _DaemonSet | None:
        return await kube.find(DAEMON_SETS, f"bayplan-{service}", _DaemonSet, namespace=namespace)

    staying = {service: found for service in SERVICES if (found := await find(service))}
    leaving = {service: staying.pop(service) for service in settings.service if service in staying}
    api = await discover(kube) if leaving else None
    if api and (held := await _claims_on(kube, api, _drivers(leaving.values()))):
        raise ClaimsHeldError(
            "Without their driver, the pods that hold these claims could never end. "
            f"Delete them first: {', '.join(held)}"
        )

    # Left by a removal that did not finish. Helm makes it anew, but would not take the patch back.
    for found in staying.values():
        if found.is_cleaning:
            await kube.delete(DAEMON_SETS, found.metadata.name, namespace=namespace)

    for service, found in leaving.items():
        patch = json.loads(settings.patch.replace("MODULE", f"bayplan.{service.replace('-', '_')}"))
        await kube.patch(DAEMON_SETS, found.metadata.name, patch, kind="json", namespace=namespace)
    for service, found in leaving.items():
        while (now := await find(service)) and not now.rolled_out:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        # After a refused rollback, Helm's last revision lacks the service, so Helm would not.
        await kube.delete(DAEMON_SETS, found.metadata.name, namespace=namespace)

    if api and not api.kubelet_publishes:
        await _delete_classes(kube, api, sparing=_drivers(staying.values()))
    if settings.release:
        # Helm leaves a hook's Job that failed, and deletes it only to run the same hook again.
        await kube.delete(JOBS, "bayplan-turn-off", namespace=namespace)


def _drivers(daemon_sets: Iterable[_DaemonSet]) -> set[str]:
    return {each.driver for each in daemon_sets if each.driver}


async def _keep_upgradable(kube: KubeClient, namespace: str, release: str) -> None:
    """Takes back the status `uninstalling`, in which Helm leaves a release whose hook fails.

    Helm upgrades no such release. It sets that status again once the hook has succeeded.
    """
    labels = f"owner=helm,name={release},status in (deployed,uninstalling)"
    records = (await kube.list_all(SECRETS, Json, namespace=namespace, labels=labels)).items
    by_status = {each["metadata"]["labels"]["status"]: each for each in records}
    if not (secret := by_status.get("uninstalling")):
        return
    status = "failed" if "deployed" in by_status else "deployed"
    record = json.loads(gzip.decompress(b64decode(b64decode(secret["data"]["release"]))))
    record["info"] |= {"status": status, "description": "An uninstall began, and did not finish"}
    record["info"].pop("deleted", None)
    packed = b64encode(b64encode(gzip.compress(json.dumps(record).encode()))).decode()
    change = {"metadata": {"labels": {"status": status}}, "data": {"release": packed}}
    await kube.patch(SECRETS, secret["metadata"]["name"], change, namespace=namespace)


async def _claims_on(kube: KubeClient, api: ResourceApi, drivers: set[str]) -> list[str]:
    claims = (await kube.list_all(api.claims, ResourceClaim)).items
    return [str(claim.ref) for claim in claims if any(map(claim.allocated_devices, drivers))]


async def _delete_classes(kube: KubeClient, api: ResourceApi, *, sparing: set[str]) -> None:
    ours = await kube.list_all(
        api.classes, AnyObject, labels="app.kubernetes.io/managed-by=bayplan"
    )
    for each in map(DeviceClass.of, ours.items):
        if not any(f'"{driver}"' in selector for driver in sparing for selector in each.selectors):
            await kube.delete(api.classes, each.name)


async def _run(settings: Settings) -> None:
    async with KubeClient(load_credentials(settings.kubeconfig)) as kube:
        await retrying("clean the nodes", when=is_transient, attempts=10)(uninstall, kube, settings)


def main() -> None:
    configure_logging("uninstall")
    try:
        asyncio.run(_run(parse_flags(Settings, program="bayplan.dra.uninstall")))
    except (ConfigError, ApiError, ClaimsHeldError) as error:
        print(f"uninstall: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
