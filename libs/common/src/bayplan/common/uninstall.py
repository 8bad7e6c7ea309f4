"""Has every node undo what bayplan did to it. The chart runs this before `helm uninstall`.

deploy/uninstall takes the same steps with kubectl.
"""

import asyncio
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from bayplan.common.aio.retry import retrying
from bayplan.common.errors import ConfigError
from bayplan.common.flags import flag, parse_flags
from bayplan.common.kube.client import ApiError, KubeClient, is_transient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.objects import AnyObject
from bayplan.common.kube.resources import Resource
from bayplan.common.logs import configure_logging

DAEMON_SETS = Resource("apps", "v1", "daemonsets")
DRA_GROUP = "resource.k8s.io"
SERVICES = ("device-plugin", "dra-driver", "orm")
"""Those that have a --cleanup."""
DRIVERS = {"dra-driver": "devices.bayplan.dev", "orm": "cpus.bayplan.dev"}
"""The default names of their DRA drivers."""
POLL_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Runs the services' --cleanup on every node, and deletes their DeviceClasses."""

    patch: str = flag("", "The JSON patch that has a DaemonSet run `python -m MODULE --cleanup`.")
    namespace: str = flag("", "Where the DaemonSets are. Without it: the pod's own namespace.")
    kubeconfig: Path | None = flag(None, "Without it: $KUBECONFIG, else the pod's own account.")


class ClaimsHeldError(Exception):
    pass


class _DaemonSet(AnyObject, frozen=True):
    @property
    def rolled_out(self) -> bool:
        counts = ("desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable")
        seen = self.status.get("observedGeneration") == self.metadata.generation
        return seen and len({self.status.get(count, 0) for count in counts}) == 1

    def driver_names(self) -> Iterator[str]:
        """Those that its flags or variables set in place of the default."""
        container = self.spec["template"]["spec"]["containers"][0]
        words = [part for word in container.get("args", []) for part in word.split("=", 1)]
        yield from (name for word, name in pairwise(words) if word == "--driver-name")
        for variable in container.get("env", []):
            if variable["name"] == "BAYPLAN_DRIVER_NAME":
                yield variable.get("value", "")


async def uninstall(kube: KubeClient, settings: Settings) -> None:
    namespace = settings.namespace or kube.credentials.namespace

    async def find(service: str) -> _DaemonSet | None:
        return await kube.find(DAEMON_SETS, f"bayplan-{service}", _DaemonSet, namespace=namespace)

    present = {service: found for service in SERVICES if (found := await find(service))}
    drivers = {name for service, name in DRIVERS.items() if service in present}
    drivers.update(name for found in present.values() for name in found.driver_names())
    version = next(iter(await kube.served_versions(DRA_GROUP)), None)
    if version and (held := await _claims_on(kube, version, drivers)):
        raise ClaimsHeldError(
            "Without their driver, the pods that hold these claims could never end. "
            f"Delete them first: {', '.join(held)}"
        )

    for service, found in present.items():
        patch = json.loads(settings.patch.replace("MODULE", f"bayplan.{service.replace('-', '_')}"))
        await kube.patch(DAEMON_SETS, found.metadata.name, patch, kind="json", namespace=namespace)
    for service in present:
        while (now := await find(service)) and not now.rolled_out:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)

    if version:
        await _delete_classes(kube, version)


async def _claims_on(kube: KubeClient, version: str, drivers: set[str]) -> list[str]:
    claims = await kube.list_all(Resource(DRA_GROUP, version, "resourceclaims"), AnyObject)
    return [
        f"{claim.metadata.namespace}/{claim.metadata.name}"
        for claim in claims.items
        if any(
            result["driver"] in drivers
            for result in claim.status.get("allocation", {}).get("devices", {}).get("results", [])
        )
    ]


async def _delete_classes(kube: KubeClient, version: str) -> None:
    classes = Resource(DRA_GROUP, version, "deviceclasses")
    try:
        ours = await kube.list_all(
            classes, AnyObject, labels="app.kubernetes.io/managed-by=bayplan"
        )
    except ApiError as error:
        if error.status == 404:  # Kubernetes 1.30's DRA has no classes of this kind.
            return
        raise
    for each in ours.items:
        await kube.delete(classes, each.metadata.name)


async def _run(settings: Settings) -> None:
    async with KubeClient(load_credentials(settings.kubeconfig)) as kube:
        await retrying("clean the nodes", when=is_transient, attempts=10)(uninstall, kube, settings)


def main() -> None:
    configure_logging("uninstall")
    try:
        asyncio.run(_run(parse_flags(Settings, program="bayplan.common.uninstall")))
    except (ConfigError, ApiError, ClaimsHeldError) as error:
        print(f"uninstall: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
