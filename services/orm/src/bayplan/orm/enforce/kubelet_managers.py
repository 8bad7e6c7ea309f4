"""Whether kubelet sets cpusets itself, in which case the ORM must write none."""

from contextlib import suppress

import msgspec

from bayplan.orm.settings import Settings

_KUBELET_MANAGERS = {"cpu_manager_state": "CPU", "memory_manager_state": "memory"}


class _ManagerState(msgspec.Struct, rename="camel"):
    policy_name: str = ""


def static_kubelet_manager(settings: Settings) -> str:
    """Says which of kubelet's own managers sets cpusets; blank if neither does. Blocks."""
    for file, manager in _KUBELET_MANAGERS.items():
        with suppress(OSError, msgspec.MsgspecError):
            content = (settings.kubelet_dir / file).read_bytes()
            if msgspec.json.decode(content, type=_ManagerState).policy_name.lower() == "static":
                return f"kubelet's static {manager} manager is on"
    return ""
