"""The ORM: places containers on CPUs and memory beside their devices, and enforces it.

async with running_manager(Settings(config=path)) as manager:
    record = await manager.allocate(pod)
"""

from bayplan.orm.manager import Manager
from bayplan.orm.plugins.protocol import (
    MAIN_CONTAINER_ANNOTATION,
    container_type_and_index,
    hint_message,
    parse_hints,
)
from bayplan.orm.plugins.registration import SELINUX_LABEL
from bayplan.orm.plugins.registry import HANDLER_TYPE, PluginError, validate_plugin
from bayplan.orm.service import COMPONENT, running_manager
from bayplan.orm.settings import Settings
from bayplan.orm.state.records import Allocation, PlacementRefusedError, PodRecord

__all__ = [
    "COMPONENT",
    "HANDLER_TYPE",
    "MAIN_CONTAINER_ANNOTATION",
    "SELINUX_LABEL",
    "Allocation",
    "Manager",
    "PlacementRefusedError",
    "PluginError",
    "PodRecord",
    "Settings",
    "container_type_and_index",
    "hint_message",
    "parse_hints",
    "running_manager",
    "validate_plugin",
]
