"""The out-of-band resource manager (ORM): gives containers exclusive CPUs beside their devices.

The container runtime asks it, over NRI, before it creates or resizes a container. `Engine.admit`
answers, in four steps:

1. `state` notes the container, and holds each pod's *record*: its CPUs and memory, and why.
2. `decide` plans the pod if it has no record yet, with hints from resource `plugins`. In mode
   claims the scheduler has chosen the NUMA node, and `claims` has made the record beforehand.
3. The record is saved, and `enforce` moves the *shared pool* (every other container) off its CPUs.
4. The answer is the container's cpuset, or a refusal.

The `reconciler` does the same for containers that started without the ORM, and frees what ended
pods held. To run all of it inside another program:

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
