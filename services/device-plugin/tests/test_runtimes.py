"""What a container is given where runtimes differ. tests/e2e/test_cri_o.py runs the real one."""

import pytest

from bayplan.device_plugin.host_files import HostFiles
from bayplan.device_plugin.listing import container_response


@pytest.mark.parametrize(
    ("runtime", "plain", "by_cdi"),
    [("containerd", ["/dev/ttyUSB0", "/dev/ttyUSB0.1"], 0), ("cri-o", ["/dev/ttyUSB0.1"], 1)],
)
def test_cri_o_gets_a_renamed_node_by_cdi_unless_its_path_moves(machine, runtime, plain, by_cdi):
    machine.touch("/dev/ttyUSB0", "/dev/ttyUSB1", "/dev/ttyUSB2")
    files = HostFiles(machine.root, "/run/cdi", machine.path("/sockets"), always_cdi=False)
    files.runtime = lambda: runtime
    found = machine.devices("paths: {path: '/dev/ttyUSB[12]', containerPath: /dev/ttyUSB0}")
    response = container_response(list(files.write("a.io/b", found, {}, (), ()).values()))
    assert [each.container_path for each in response.devices] == plain
    assert len(response.cdi_devices) == by_cdi
    assert len(list(machine.path("/run/cdi").glob("*.json"))) == 2 * by_cdi
