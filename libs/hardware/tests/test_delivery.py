"""An edit of the inventory's ConfigMap, with the test in the place of kubelet."""

import json
import secrets
from contextlib import asynccontextmanager

import pytest

from bayplan.common.errors import ConfigError
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.objects import KubeObject
from bayplan.common.kube.resources import CONFIG_MAPS, PODS
from bayplan.common.kubelet.pod_sync import ANNOTATION
from bayplan.common.settings import NodeServiceSettings
from bayplan.hardware.inventory import delivery
from bayplan.hardware.inventory.live import live_inventory
from testkit.informer import NAMESPACE, add_node, add_pod
from testkit.waiting import eventually, stays_async


def text(name):
    resources = [{"name": f"example.com/{name}", "count": 1}]
    return json.dumps(
        {"apiVersion": "bayplan.dev/v1alpha1", "kind": "Inventory", "resources": resources}
    )


@asynccontextmanager
async def service(api_server, kube, name, file):
    await add_node(kube, name)
    spec = {"serviceAccountName": "bayplan-device-plugin"}
    await add_pod(kube, name, name, namespace=NAMESPACE, spec=spec)
    credentials = load_credentials(
        api_server.kubeconfig_for("device-plugin", pod=name), as_node=name
    )
    settings = NodeServiceSettings(
        config=file, state_dir=file.parent / "state", node_name=name, own_pod=f"{NAMESPACE}/{name}"
    )
    async with (
        KubeClient(credentials) as client,
        live_inventory("device-plugin", settings, client) as in_force,
    ):
        yield in_force


async def test_kubelet_is_asked_for_an_edit_until_the_file_has_it(
    api_server, kube, tmp_path, monkeypatch
):
    async def edit(name):
        metadata = {"name": delivery.CONFIG_MAP}
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
        body["data"] = {file.name: text(name)}
        await kube.patch(CONFIG_MAPS, delivery.CONFIG_MAP, body, kind="apply", namespace=NAMESPACE)

    async def request_besides(*earlier):
        found = await kube.get(PODS, pod, KubeObject, namespace=NAMESPACE)
        stamp = found.metadata.annotations.get(ANNOTATION)
        return stamp not in earlier and stamp

    async def no_request():
        return not await request_besides()

    def offered():
        return [each.name for each in in_force.value.inventory.resources]

    monkeypatch.setattr(delivery, "PAUSES", (0.1,) * 100)
    pod, file = f"pod-{secrets.token_hex(4)}", tmp_path / "delivered.yaml"
    file.write_text(text("old"))
    api_server.grant_rights(["device-plugin"])
    await edit("old")
    async with service(api_server, kube, pod, file) as in_force:
        await stays_async(no_request)
        await edit("new")
        first = await eventually(request_besides)
        await eventually(lambda: request_besides(first))
        assert offered() == ["example.com/old"], "the file is the only source"

        # So a ConfigMap that was read before a later edit cannot undo it.
        file.write_text(text("newest"))
        await eventually(lambda: offered() == ["example.com/newest"])


@pytest.mark.parametrize("value", ["driver", "a/b/c", "a/", "$(POD_NAMESPACE)/driver", "a/.."])
def test_a_pod_needs_its_namespace(value):
    with pytest.raises(ConfigError, match="NAMESPACE/NAME"):
        NodeServiceSettings(own_pod=value)
