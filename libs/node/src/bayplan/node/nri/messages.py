"""Reads from NRI's messages what runtimes spell in different ways."""

from bayplan.wire import nri_pb2 as nri


def network_namespace(pod: nri.PodSandbox) -> str:
    """The host's path of the pod's network namespace. It may be blank for the host's own."""
    return next((each.path for each in pod.linux.namespaces if each.type == "network"), "")


def cgroup_of(container: nri.Container) -> str:
    """The container's cgroup, from the root of a hierarchy. It exists from StartContainer on."""
    path = container.linux.cgroups_path
    if path.count(":") != 2:
        return path
    parent, prefix, name = path.split(":")
    return f"{slice_path(parent)}/{prefix}-{name}.scope"


def slice_path(name: str) -> str:
    """Where systemd puts a slice: `a-b.slice` is `/a.slice/a-b.slice`."""
    parts = name.rpartition("/")[2].removesuffix(".slice").split("-")
    return "".join(f"/{'-'.join(parts[: n + 1])}.slice" for n in range(len(parts)))
