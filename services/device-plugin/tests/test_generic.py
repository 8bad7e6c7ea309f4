"""In place of generic-device-plugin: the same names, ids and answers.

stored/generic-device-plugin-179b1fe.json is what that program answered on the machine below. To
check it again, as root, name a static build in $BAYPLAN_TEST_GENERIC_DEVICE_PLUGIN.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml
from structlog.testing import capture_logs

from bayplan.common.errors import ConfigError
from testkit.device_manager import device_manager
from testkit.processes import running

PEER = os.environ.get("BAYPLAN_TEST_GENERIC_DEVICE_PLUGIN")
CONFIG = Path(__file__).parent / "stored/generic-device-plugin.yaml"
DEVICES = yaml.safe_load(CONFIG.read_text())["devices"]
ANSWERS = CONFIG.with_name("generic-device-plugin-179b1fe.json")


@pytest.fixture(autouse=True)
def _devices(machine):
    machine.touch("/dev/ttyUSB0", "/dev/ttyUSB10", "/dev/ttyUSB2", "/dev/ttyACM0", "/dev/fuse")
    machine.touch("/dev/snd/controlC0", "/dev/snd/controlC1", "/dev/snd/timer", "/usr/share/alsa/a")
    machine.link("/dev/serial/by-id/stick", "../../ttyACM0")
    machine.plug("1-1", 7, serial="A1")
    machine.plug("1-2", 19, serial="B2")
    machine.plug("1-3", 120, ids="046d:0825")


async def answers(kubelet):
    """By resource and id, each node and mount that Allocate gives."""
    found = {}
    for name in (f"squat.ai/{each['name']}" for each in DEVICES):
        plugin, found[name] = await kubelet.plugin(name), {}
        for id_ in sorted(plugin.health):
            given = await plugin.allocate(id_)
            found[name][id_] = [
                *(f"{d.host_path}:{d.container_path}:{d.permissions}" for d in given.devices),
                *(f"{m.host_path}:{m.container_path}:ro={m.read_only}" for m in given.mounts),
            ]
    return found


@pytest.mark.skipif(not PEER, reason="set BAYPLAN_TEST_GENERIC_DEVICE_PLUGIN to its binary")
async def test_the_stored_answers_are_the_real_programs(machine):
    shutil.copy(PEER, machine.path("/peer"))
    shutil.copy(CONFIG, machine.path("/config.yaml"))
    flags = ["--config=/config.yaml", "--plugin-directory=/device-plugins", "--listen=127.0.0.1:0"]
    async with device_manager(machine.root) as kubelet:
        with running(["chroot", machine.root, "/peer", *flags], log=machine.path("/log")):
            assert await answers(kubelet) == json.loads(ANSWERS.read_text())


@pytest.mark.parametrize(
    "flags",
    [
        [f"--config={CONFIG}"],
        ["--config=", *(f"--device={json.dumps(each)}" for each in DEVICES)],
        ["--config=", "--log-level=warn", *(f"--device={yaml.dump(each)}" for each in DEVICES)],
    ],
    ids=["file", "json", "yaml"],
)
async def test_it_answers_as_the_real_program_does(kubelet, service, flags):
    with capture_logs() as logs:
        async with service.running(*flags):
            assert await answers(kubelet) == json.loads(ANSWERS.read_text())
    assert any("both claim /dev/" in line.get("problem", "") for line in logs)


async def test_the_domain_comes_from_the_flag_or_else_the_file(kubelet, service):
    service.config.write_text("domain: devic.es\ndevices: [{name: none}]")
    for flags, name in [([], "devic.es/none"), (["--domain=a.io"], "a.io/none")]:
        async with service.running(*flags):
            await kubelet.sees(name, {})


async def test_with_cdi_a_folder_becomes_its_nodes(kubelet, machine, service):
    device = "{name: sound, groups: [{paths: [{path: /dev/snd, mountPath: /snd}]}]}"
    async with service.running("--cdi", f"--device={device}"):
        await kubelet.plugin("squat.ai/sound")
    [spec] = machine.path("/var/run/cdi").iterdir()
    nodes = json.loads(spec.read_text())["devices"][0]["containerEdits"]["deviceNodes"]
    assert [node["path"] for node in nodes] == ["/snd/controlC0", "/snd/controlC1", "/snd/timer"]


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("{name: a.io/b}", "the domain goes in --domain"),
        ("{name: ab, groups: [{paths: [{path: /a, mountpath: /b}]}]}", "mean 'mountPath'"),
        ("{name: ab, groups: [{paths: {path: /a}, usb: {vendor: 1, product: 1}}]}", "two groups"),
        ("{name: ab, groups: [{count: 1000000000}]}", "at most 100,000"),
        ("{name: ab", "not valid YAML or JSON"),
    ],
)
async def test_a_bad_flag_is_named(service, device, message):
    with pytest.raises(ConfigError, match=rf"--device\[1\]:\d: .*{message}"):
        async with service.running(f"--device={device}"):
            pass


async def test_a_device_that_is_rewritten_in_the_inventory_waits_for_its_holder(kubelet, service):
    name = "squat.ai/fuse"
    async with service.running("--device={name: fuse, groups: [{paths: [{path: /dev/fuse}]}]}"):
        [old] = (await kubelet.plugin(name)).health
        await kubelet.admit("holder", name, old)
    service.edit(f"name: {name}, paths: /dev/fuse")
    async with service.running():
        await kubelet.sees(name, {"fuse": False, old: False})
        kubelet.end_pod("holder")
        await kubelet.sees(name, {"fuse": True})
