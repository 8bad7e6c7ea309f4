"""The driver's flags."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from bayplan.common.flags import Interval, flag, matching
from bayplan.common.settings import NodeServiceSettings

DEFAULT_DRIVER_NAME = "devices.bayplan.dev"
_LABEL = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"


def _driver_name(text: str) -> str:
    # It is also a CDI vendor, which must start with a letter.
    if len(text) > 63 or not re.fullmatch(rf"(?=[a-z]){_LABEL}(\.{_LABEL})*", text):
        raise ValueError(
            f"{text!r} must be a lower-case DNS name of at most 63 characters that starts with a "
            f"letter, like {DEFAULT_DRIVER_NAME}"
        )
    return text


_instance_id = matching(
    "[A-Za-z0-9_-]{0,64}", "may hold at most 64 letters, digits, dashes and underscores"
)


@dataclass(frozen=True, kw_only=True)
class Settings(NodeServiceSettings):
    """Offers the inventory's devices as ResourceSlices, and prepares claims through CDI."""

    driver_name: Annotated[str, _driver_name] = flag(
        DEFAULT_DRIVER_NAME, "The name in slices, classes and claims."
    )
    cdi_root: Path = flag(Path("/var/run/cdi"), "Each claim's CDI spec is written here.")
    node_root: Path | None = flag(
        None, "Where the node's cgroups can be written, for GPUs' limits. Without it: --sysroot."
    )
    instance_id: Annotated[str, _instance_id] = flag(
        "", "The pod's UID, so that two instances can overlap in a rolling update."
    )
    hook_timeout: Interval = flag(30.0, "The time limit of each step of a device's set-up.")
    reclaim_after: Interval = flag(
        30.0, "How long a claim and its pods must be gone before its devices are taken back."
    )
    cleanup: bool = flag(False, "Remove this node's slices, sockets and VFs, then exit.")
