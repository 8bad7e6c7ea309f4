from contextlib import asynccontextmanager

import pytest

from bayplan.common.files import write_atomically
from bayplan.common.flags import parse_flags
from bayplan.common.readiness import Readiness
from bayplan.device_plugin import holders
from bayplan.device_plugin.service import device_plugin
from bayplan.device_plugin.settings import Settings
from bayplan.node import departures
from testkit.cgroups import FakeCgroups
from testkit.device_manager import device_manager, device_plugin_arguments
from testkit.devices import Sysroot, inventory_text


@pytest.fixture(autouse=True)
def _no_cluster_and_short_waits(monkeypatch):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(departures, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(holders, "POLL_SECONDS", 0.05)


@pytest.fixture
async def kubelet(short_tmp):
    async with device_manager(short_tmp / "kubelet") as manager:
        yield manager


@pytest.fixture
def machine(short_tmp):
    return Sysroot(short_tmp / "host")


@pytest.fixture
def cgroups(machine):
    return FakeCgroups(machine.root)


class Service:
    """The whole service, in the test's own process."""

    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "inventory.yaml"
        self.edit()

    def edit(self, *resources):
        write_atomically(self.config, inventory_text(*resources).encode(), durable=False)

    def settings(self, *arguments):
        own = [f"--config={self.config}", f"--sysroot={self.folder}/host", *arguments]
        return parse_flags(Settings, [*device_plugin_arguments(self.folder), *own], environment={})

    @asynccontextmanager
    async def running(self, *arguments):
        readiness = Readiness()
        async with device_plugin(self.settings(*arguments), readiness):
            yield readiness


@pytest.fixture
def service(short_tmp, machine):
    return Service(short_tmp)
