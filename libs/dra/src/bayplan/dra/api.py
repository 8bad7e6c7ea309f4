"""The versions of resource.k8s.io, and which of them a cluster serves."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.resources import Resource

GROUP = "resource.k8s.io"
KUBERNETES_1_30 = "v1alpha2"
KUBERNETES_1_31 = "v1alpha3"
"""Later releases may serve it too, but for other kinds than claims and slices."""
VERSIONS = ("v1", "v1beta2", "v1beta1", KUBERNETES_1_31, KUBERNETES_1_30)
"""Best first."""


@dataclass(frozen=True)
class ResourceApi:
    """Names the kinds of one version of resource.k8s.io, and says what it can do."""

    version: str

    @property
    def kubelet_publishes(self) -> bool:
        """In 1.30 kubelet writes the slices, and there are no DeviceClasses."""
        return self.version == KUBERNETES_1_30

    @property
    def has_drivers(self) -> bool:
        """Whether the kit's drivers work with it. Other drivers' objects can be read in any."""
        return self.version != KUBERNETES_1_31

    @property
    def claims(self) -> Resource:
        return Resource(GROUP, self.version, "resourceclaims")

    @property
    def slices(self) -> Resource:
        return Resource(GROUP, self.version, "resourceslices")

    @property
    def classes(self) -> Resource:
        return Resource(GROUP, self.version, "deviceclasses")


def best_of(served: Collection[str]) -> ResourceApi | None:
    return next((ResourceApi(version) for version in VERSIONS if version in served), None)


async def discover(kube: KubeClient) -> ResourceApi | None:
    """The best version that the cluster serves; None where DRA is off. Raises ApiError."""
    return best_of(await kube.served_versions(GROUP))


async def server_version(kube: KubeClient) -> tuple[int, int]:
    """The API server's minor and patch version. Raises ApiError."""
    version = msgspec.json.decode(await kube.request("GET", "/version"), type=Json)
    return minor_and_patch(str(version.get("gitVersion", "")))


async def minor_version(kube: KubeClient) -> int:
    return (await server_version(kube))[0]


def minor_and_patch(version: str) -> tuple[int, int]:
    """(34, 3) for v1.34.3, and (0, 0) where the text is no version."""
    found = re.match(r"v1\.([0-9]+)\.([0-9]+)", version)
    return (int(found[1]), int(found[2])) if found else (0, 0)
