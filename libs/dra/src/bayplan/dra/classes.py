"""DeviceClasses as the scheduler reads them. No I/O."""

import json
import re
from dataclasses import dataclass

from bayplan.common.kube.objects import AnyObject

IMPLICIT_RESOURCE = "deviceclass.resource.kubernetes.io/"
"""With a class's name after it, asks for its devices in a container's limits."""
EXTENDED_RESOURCES_SINCE = 36
"""The minor version of Kubernetes from which DRA serves limits by default."""


def zero_removal(node: str, resource: str) -> str:
    """The command that takes a plugin's leftover zero off a Node, where it misleads 1.34."""
    patch = json.dumps({"status": {"capacity": {resource: None}, "allocatable": {resource: None}}})
    return f"kubectl patch node {node} --subresource=status --type=merge -p '{patch}'"


@dataclass(frozen=True)
class DeviceClass:
    """The name under which a claim asks for a kind of device."""

    name: str
    selectors: tuple[str, ...] = ()
    """CEL expressions, all of which a device must meet."""
    extended_resource: str = ""
    """The name under which a pod may ask for its devices in `resources.limits`."""

    @classmethod
    def of(cls, found: AnyObject) -> "DeviceClass":
        listed = found.spec.get("selectors") or ()
        selectors = tuple(each["cel"]["expression"] for each in listed if "cel" in each)
        return cls(found.metadata.name, selectors, found.spec.get("extendedResourceName", ""))

    @property
    def resource(self) -> str:
        """The inventory's resource, if the class is one of bayplan's."""
        found = re.search(r'\.resource == "([^"]+)"', " ".join(self.selectors))
        return found[1] if found else ""
