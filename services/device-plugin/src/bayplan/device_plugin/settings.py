"""The device plugin's flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, cast

from bayplan.common.flags import Address, Interval, flag
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.settings import NodeServiceSettings
from bayplan.hardware.inventory.resource import parse_domain

LogLevel = Literal["debug", "info", "warning", "error"]
_GENERIC_LOG_LEVELS = {"all": "debug", "warn": "warning", "none": "error"}


def _parse_log_level(text: str) -> LogLevel:
    level = _GENERIC_LOG_LEVELS.get(text, text)
    if level not in ("debug", "info", "warning", "error"):
        raise ValueError(f"{text!r} is not one of 'debug', 'info', 'warning', 'error'")
    return cast(LogLevel, level)


@dataclass(frozen=True, kw_only=True)
class Settings(NodeServiceSettings):
    """Offers the inventory's devices to kubelet as extended resources."""

    log_level: Annotated[LogLevel, _parse_log_level] = flag("info", "The least to log.")
    cdi: bool = flag(False, "Give device nodes through CDI, so that restarts follow a replug.")
    cdi_root: Path = flag(Path("/var/run/cdi"), "CDI specs are written here, under the sysroot.")
    cleanup: bool = flag(False, "Remove the files that it has left on the node, then exit.")
    check_interval: Interval = flag(30.0, "Look at the sockets this often, in case inotify fails.")
    plugin_directory: Path | None = flag(None, "In place of <kubelet-dir>/device-plugins.")
    device: tuple[str, ...] = flag((), "A device in generic-device-plugin's form. Repeatable.")
    domain: Annotated[str, parse_domain] = flag("", "The domain of those; squat.ai if not given.")
    listen: Address | None = flag(None, "generic-device-plugin's name for --http-address.")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "http_address", self.http_address or self.listen)

    @property
    def socket_dir(self) -> Path:
        return self.plugin_directory or KubeletLayout(self.kubelet_dir).device_plugins
