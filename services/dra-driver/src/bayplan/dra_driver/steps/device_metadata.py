"""The step that writes Kubernetes' device metadata file, by which KubeVirt finds a PCI device."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from bayplan.dra.publish.slices import typed_value
from bayplan.dra_driver.offer import Offer
from bayplan.dra_driver.state.records import Additions, Grant
from bayplan.dra_driver.steps.step import Step, Target
from bayplan.hardware.inventory.resource import Resource
from bayplan.hardware.sources.pci import Pci
from bayplan.node.claims import claims_by_entry

IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"
API_VERSION = "metadata.resource.k8s.io/v1alpha1"
"""The only one that KubeVirt reads."""


class DeviceMetadata(Step):
    """Mounts a file for each request of a claim, which lists its devices with their attributes."""

    name = "metadata"

    def __init__(self, folder: Path, *, driver: str, pool: str) -> None:
        """The host and this process must know `folder` by the same path."""
        self._folder = folder
        self._driver = driver
        self._pool = pool

    def applies(self, resource: Resource) -> bool:
        return isinstance(resource.source, Pci)

    async def plan(self, target: Target) -> Any:
        request = target.grant.request.partition("/")[0]
        return {"file": f"{target.claim.uid}_{request}.json", "podClaimName": _entry(target)}

    async def apply(self, target: Target, saved: Any) -> Additions:
        claim, grant, path = target.claim, target.grant, self._folder / saved["file"]
        attributes = {key: typed_value(value) for key, value in target.offered.attributes.items()}
        device = {"driver": self._driver, "pool": self._pool, "name": grant.device}
        devices = [*_others(path, grant), device | {"attributes": attributes}]
        request, entry = grant.request.partition("/")[0], saved["podClaimName"]
        document = {
            "apiVersion": API_VERSION,
            "kind": "DeviceMetadata",
            "metadata": {"name": claim.name, "namespace": claim.namespace, "uid": claim.uid},
            **({"podClaimName": entry} if entry else {}),
            "requests": [{"name": request, "devices": sorted(devices, key=lambda d: d["name"])}],
        }
        self._folder.mkdir(parents=True, exist_ok=True)
        # In place, since a running container's mount would not follow a rename.
        path.write_text(json.dumps(document) + "\n")
        path.chmod(0o644)
        of_claim = f"resourceclaimtemplates/{entry}" if entry else f"resourceclaims/{claim.name}"
        inside = f"{IN_CONTAINER}/{of_claim}/{request}/{self._driver}-metadata.json"
        mount = {"hostPath": str(path), "containerPath": inside, "options": ["bind", "ro"]}
        return Additions(edits={"mounts": [mount]})

    async def undo(self, grant: Grant, saved: Any, offer: Offer) -> None:
        if saved:
            (self._folder / saved["file"]).unlink(missing_ok=True)


def _entry(target: Target) -> str:
    """The pod's own name for a claim that was made from a template; empty for any other."""
    if not (pod := target.pod):
        return ""
    made = {each.name for each in pod.status.resource_claim_statuses}
    entries = claims_by_entry(pod).items()
    return next(
        (entry for entry, name in entries if name == target.claim.name and entry in made), ""
    )


def _others(path: Path, grant: Grant) -> list[dict[str, Any]]:
    """The request's other devices, as far as they have been written."""
    with suppress(FileNotFoundError, ValueError):
        [request] = json.loads(path.read_bytes())["requests"]
        return [each for each in request["devices"] if each["name"] != grant.device]
    return []
