"""Names of API resources, and the paths made from them."""

from dataclasses import dataclass
from urllib.parse import quote


@dataclass(frozen=True)
class Resource:
    """Names one kind of API object, and makes the paths at which it is served."""

    group: str
    version: str
    plural: str

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    def path(self, name: str = "", *, namespace: str = "", subresource: str = "") -> str:
        parts = ["namespaces", namespace] if namespace else []
        parts += filter(None, [self.plural, name, subresource])
        if any(part in (".", "..") for part in parts):
            raise ValueError(f"{'/'.join(parts)} is not the name of an object")
        escaped = "/".join(quote(part, safe="") for part in parts)
        return f"/{'apis' if self.group else 'api'}/{self.api_version}/{escaped}"


CONFIG_MAPS = Resource("", "v1", "configmaps")
DAEMON_SETS = Resource("apps", "v1", "daemonsets")
EVENTS = Resource("", "v1", "events")
NODES = Resource("", "v1", "nodes")
PODS = Resource("", "v1", "pods")
SERVICE_ACCOUNTS = Resource("", "v1", "serviceaccounts")
