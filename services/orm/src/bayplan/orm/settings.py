"""The ORM's flags. What to place, and how, is in the inventory's `placement` section."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from bayplan.common.errors import ConfigError
from bayplan.common.flags import Interval, flag
from bayplan.common.settings import NodeServiceSettings


def _parse_alias(text: str) -> tuple[str, str]:
    alias, _, name = (part.strip() for part in text.partition("="))
    if not alias or not name or alias == name:
        raise ValueError(
            f"{text!r} is not a pair of names; write it like example.com/batch-cpu=cpu"
        )
    return alias, name


Alias = Annotated[tuple[str, str], _parse_alias]


@dataclass(frozen=True, kw_only=True)
class Settings(NodeServiceSettings):
    """Places containers on CPUs and memory beside their devices, and enforces it."""

    nri_socket: Path | None = flag(None, "Without it: <sysroot>/run/nri/nri.sock.")
    cgroup_root: Path | None = flag(None, "Without it: <sysroot>/sys/fs/cgroup.")
    irq_root: Path | None = flag(None, "For steering interrupts. Without it: <sysroot>/proc/irq.")
    cdi_root: Path | None = flag(None, "For mode claims. Without it: <sysroot>/var/run/cdi.")
    reconcile_period: Interval = flag(3.0, "How often drift and resource plugins are checked.")
    handler_budget: Interval = flag(0.5, "The longest that the runtime waits for a decision.")
    devices_provider: Literal["kubelet", "none"] = flag(
        "kubelet", "Who says which devices a container has; none ignores devices."
    )
    resource_plugin_socket: Path | None = flag(
        None, "Serves Register. Without it: <run-dir>/resource-plugins/kubelet.sock."
    )
    plugin_watch_dir: Path | None = flag(
        None, "Watched for resource plugins' sockets. Without it: <run-dir>/plugin-socks."
    )
    resource_name_map: tuple[Alias, ...] = flag(
        (), "ALIAS=NAME sends requests for ALIAS to the plugin for NAME. Repeatable."
    )
    cleanup: bool = flag(
        False, "Give every container its CPUs back, remove sockets and state, and exit."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(dict(self.resource_name_map)) != len(set(self.resource_name_map)):
            raise ConfigError("--resource-name-map: an alias is mapped to two names")
        if not self.registration_socket.is_absolute():
            raise ConfigError(f"{self.registration_socket} is not an absolute path")
        if self.registration_socket.parent.name != "resource-plugins":
            raise ConfigError(
                "--resource-plugin-socket: its folder must be named resource-plugins, since every "
                "socket there is deleted to make plugins register again"
            )

    @property
    def runtime_socket(self) -> Path:
        return self.nri_socket or self.sysroot / "run/nri/nri.sock"

    @property
    def cdi_folder(self) -> Path:
        return self.cdi_root or self.sysroot / "var/run/cdi"

    @property
    def claims_marker(self) -> Path:
        """Exists on a node that has offered CPUs to claims, so that kubelet may hold some."""
        return self.state_dir / "orm/serves-claims"

    @property
    def cgroups(self) -> Path:
        return self.cgroup_root or self.sysroot / "sys/fs/cgroup"

    @property
    def interrupts(self) -> Path:
        return self.irq_root or self.sysroot / "proc/irq"

    @property
    def systemd_socket(self) -> Path:
        return self.sysroot / "run/systemd/private"

    @property
    def transient_units(self) -> Path:
        return self.sysroot / "run/systemd/transient"

    @property
    def registration_socket(self) -> Path:
        return self.resource_plugin_socket or self.run_dir / "resource-plugins/kubelet.sock"

    @property
    def registration_folder(self) -> Path:
        return self.plugin_watch_dir or self.run_dir / "plugin-socks"
