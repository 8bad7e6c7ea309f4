"""Everything in deploy/ renders, is valid on a real API server, and keeps its promises."""

import importlib
import json
import re
from pathlib import Path, PurePosixPath

import pytest
import yaml

from bayplan.common.flags import parse_flags
from bayplan.common.version import VERSION
from bayplan.hardware.inventory import load_inventory
from bayplan.sandbox.isolation import COVERED, LAYERED
from bayplan.sandbox.options import NAMESPACE, SERVICES
from testkit.manifests import DEPLOY, copy_of_deploy, images_of, pod_specs, render, write_overlay

NODE_SERVICES = [name for name in SERVICES if name != "informer"]
BASES = ["base/common", *(f"base/{name}" for name in SERVICES)]
# These two are used through others.
COMPONENTS = {each.name for each in (DEPLOY / "components").iterdir()} - {
    "kubelet-dir",
    "redis-client",
}
SETTINGS = {
    "device-plugin": "bayplan.device_plugin.settings",
    "dra-driver": "bayplan.dra_driver.settings",
    "orm": "bayplan.orm.settings",
    "podresources": "bayplan.podresources.service",
    "informer": "bayplan.informer.server.settings",
}


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    deploy = copy_of_deploy(tmp_path_factory.mktemp("everything"))
    components = sorted(
        COMPONENTS - {"gpu", "k0s", "microk8s", "network", "open-devices", "openshift", "talos"}
    )
    return render(write_overlay(deploy, "everything", resources=BASES, components=components))


@pytest.fixture(autouse=True)
def _in_a_pod(monkeypatch):
    monkeypatch.setenv("POD_NAMESPACE", NAMESPACE)


@pytest.fixture(scope="module")
def validate(api_server):
    api_server.apply((DEPLOY / "base/common/namespace.yaml").read_text())

    def validate(objects):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": [*objects.values()]})
        flags = ["--dry-run=server", "--server-side", "--force-conflicts", "--validate=strict"]
        api_server.kubectl("apply", *flags, "--warnings-as-errors", "-f", "-", stdin=listed)
        assert_complete(objects)

    return validate


def assert_complete(objects):
    """Whatever a pod refers to is in the same apply."""
    for name, spec in pod_specs(objects).items():
        needed = {("Namespace", NAMESPACE), *references(spec)}
        if not spec["priorityClassName"].startswith("system-"):
            needed.add(("PriorityClass", spec["priorityClassName"]))
        assert needed <= objects.keys(), name


def references(value):
    kinds = {"configMap": "ConfigMap", "configMapKeyRef": "ConfigMap"}
    kinds |= {"secret": "Secret", "secretKeyRef": "Secret"}
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if key == "serviceAccountName":
            yield "ServiceAccount", inner
        elif key in kinds and not inner.get("optional"):
            yield kinds[key], inner.get("name") or inner["secretName"]
        elif isinstance(inner, dict | list):
            yield from references(inner)


def variables(objects, spec):
    """A container's environment, as kubelet would work it out."""
    found = {}
    for each in spec["containers"][0].get("env", []):
        if source := each.get("valueFrom", {}).get("configMapKeyRef"):
            found[each["name"]] = objects["ConfigMap", source["name"]]["data"][source["key"]]
        else:
            found[each["name"]] = expanded(each.get("value", "from-the-pod"), found)
    return found


def expanded(text, known):
    return re.sub(r"\$\((\w+)\)", lambda match: known[match[1]], text)


def settings_of(objects, service):
    spec = pod_specs(objects)[f"bayplan-{service}"]
    known = variables(objects, spec)
    arguments = [expanded(argument, known) for argument in spec["containers"][0]["args"]]
    settings = importlib.import_module(SETTINGS[service]).Settings
    return parse_flags(settings, arguments, environment=known)


def on_the_host(spec, path):
    """Where a path in the container leads; None if that is not the host."""
    mounts = [
        m for m in spec["containers"][0]["volumeMounts"] if path.is_relative_to(m["mountPath"])
    ]
    if not mounts:
        return None
    mount = max(mounts, key=lambda each: len(each["mountPath"]))
    volume = next(each for each in spec["volumes"] if each["name"] == mount["name"])
    if "hostPath" not in volume:
        return None
    return str(PurePosixPath(volume["hostPath"]["path"]) / path.relative_to(mount["mountPath"]))


@pytest.mark.parametrize("service", SERVICES)
def test_each_service_is_complete_alone(service, validate):
    objects = render(DEPLOY / "services" / service)
    validate(objects)
    assert [n for kind, n in objects if kind in ("DaemonSet", "Deployment")] == [
        f"bayplan-{service}"
    ]
    backend = "redis_url" if service == "informer" else "informer_address"
    assert not getattr(settings_of(objects, service), backend)


@pytest.mark.parametrize(
    ("overlay", "workloads"),
    [("devices-only", ["device-plugin", "dra-driver"]), ("full", [*SERVICES, "redis"])],
)
def test_overlays_are_valid(overlay, workloads, validate):
    objects = render(DEPLOY / "overlays" / overlay)
    validate(objects)
    running = {name for kind, name in objects if kind in ("DaemonSet", "Deployment")}
    assert running == {f"bayplan-{name}" for name in workloads}


def test_the_components_are_valid_together(everything, validate):
    validate(everything)


@pytest.mark.parametrize("service", SERVICES)
def test_redis_and_jaeger_wire_up_whichever_service_is_present(service, deploy):
    resources = [f"services/{service}"]
    objects = render(
        write_overlay(deploy, "x", resources=resources, components=["redis", "jaeger"])
    )
    assert_complete(objects)
    settings, spec = settings_of(objects, service), pod_specs(objects)[f"bayplan-{service}"]
    secrets = {name for kind, name in references(spec) if kind == "Secret"}
    if service == "informer":
        assert settings.redis_url.startswith("rediss://informer@bayplan-redis.")
        assert secrets == {"bayplan-informer-tls", "bayplan-redis-informer"}
    else:
        assert settings.informer_address == "bayplan-informer.from-the-pod.svc:7443"
        assert not secrets
    assert "bayplan-jaeger" in variables(objects, spec)["OTEL_EXPORTER_OTLP_ENDPOINT"]


def test_only_the_informer_is_let_through_to_redis(everything):
    [rule] = everything["NetworkPolicy", "bayplan-redis"]["spec"]["ingress"]
    informer = everything["Deployment", "bayplan-informer"]["spec"]["selector"]
    assert rule["from"] == [{"podSelector": informer}]


def test_an_external_redis_is_a_setting(deploy):
    url = "rediss+sentinel://informer@a.example.com,b.example.com/main"
    setting = {"name": "bayplan-redis", "namespace": NAMESPACE, "behavior": "merge"}
    own = deploy / "components/my-redis"
    own.mkdir()
    generator = [setting | {"literals": [f"informer-url={url}"]}]
    (own / "kustomization.yaml").write_text(
        json.dumps({"kind": "Component", "configMapGenerator": generator})
    )
    overlay = write_overlay(deploy, "x", resources=BASES, components=["redis-client", "my-redis"])
    objects = render(overlay)
    assert settings_of(objects, "informer").redis_url == url
    assert ("Deployment", "bayplan-redis") not in objects


@pytest.mark.parametrize(
    ("component", "root"),
    [("k0s", "/var/lib/k0s/kubelet"), ("microk8s", "/var/snap/microk8s/common/var/lib/kubelet")],
)
def test_another_kubelet_folder_moves_all_but_the_device_plugins(component, root, deploy, validate):
    objects = render(write_overlay(deploy, "x", resources=BASES, components=[component]))
    validate(objects)
    uses = {
        "device-plugin": ["device-plugins", "pod-resources"],
        "dra-driver": [
            *("device-plugins", "pod-resources"),
            *("plugins_registry", "plugins/devices.bayplan.dev"),
        ],
        "orm": [
            *("device-plugins", "pod-resources"),
            *("plugins_registry", "plugins/cpus.bayplan.dev"),
        ],
        "podresources": ["device-plugins", "pod-resources"],
    }
    for service, names in uses.items():
        spec, inside = pod_specs(objects)[f"bayplan-{service}"], settings_of(objects, service)
        for name in names:
            parent = "/var/lib/kubelet" if name == "device-plugins" else root
            assert on_the_host(spec, inside.kubelet_dir / name) == f"{parent}/{name}"
    for driver in ("dra-driver", "orm"):
        assert str(settings_of(objects, driver).kubelet_dir) == root


def test_no_service_mounts_more_of_kubelets_folder_than_its_sockets(everything):
    mounted = {
        volume["hostPath"]["path"]
        for spec in pod_specs(everything).values()
        for volume in spec.get("volumes", [])
        if "hostPath" in volume
    }
    root = Path("/var/lib/kubelet")
    assert not any(root.is_relative_to(path) for path in mounted)
    assert {str(Path(p).relative_to(root)) for p in mounted if Path(p).is_relative_to(root)} == {
        *("device-plugins", "pod-resources", "plugins_registry"),
        *("plugins/devices.bayplan.dev", "plugins/cpus.bayplan.dev"),
    }


def test_on_talos_nothing_is_made_in_etc(deploy, validate):
    objects = render(write_overlay(deploy, "x", resources=BASES, components=["talos"]))
    validate(objects)
    volumes = [each for spec in pod_specs(objects).values() for each in spec.get("volumes", [])]
    paths = [each["hostPath"]["path"] for each in volumes if "hostPath" in each]
    assert "/var/run/cdi" in paths
    assert [path for path in paths if path.startswith("/etc")] == []


def test_on_openshift_a_pod_either_has_an_scc_or_leaves_its_user_open(deploy, validate):
    components = ["redis", "jaeger", "openshift"]
    objects = render(write_overlay(deploy, "x", resources=BASES, components=components))
    validate(objects)
    granted = {s["name"] for s in objects["RoleBinding", "bayplan-node-services-scc"]["subjects"]}
    for name, spec in pod_specs(objects).items():
        fixed = spec["securityContext"].keys() & {"runAsUser", "runAsGroup", "fsGroup"}
        assert bool(fixed) == (spec.get("serviceAccountName") in granted), name


def test_editing_the_inventory_changes_nothing_else(deploy):
    before = render(deploy / "overlays/full")
    inventory = deploy / "inventory/inventory.yaml"
    assert load_inventory(inventory).resources == ()
    inventory.write_text(inventory.read_text().replace("  # ", "  "))
    assert len(load_inventory(inventory).resources) == 2
    after = render(deploy / "overlays/full")
    assert [key for key in after if after[key] != before.get(key)] == [
        ("ConfigMap", "bayplan-inventory")
    ]


def test_every_pod_is_confined_bounded_and_probed(everything):
    for name, spec in pod_specs(everything).items():
        [container] = spec["containers"]
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        }, name
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}, name
        # A CPU limit would throttle a call that kubelet or the runtime is waiting for.
        assert container["resources"]["limits"].keys() == {"memory"}, name
        if ("Job", name) not in everything:
            assert {"readinessProbe", "livenessProbe"} <= container.keys(), name
        if ("DaemonSet", name) not in everything:
            assert spec["securityContext"]["runAsNonRoot"], name
            assert not any("hostPath" in volume for volume in spec.get("volumes", [])), name
            assert ("NetworkPolicy", name) in everything


def test_node_services_start_without_a_pod_network_and_can_overlap(everything):
    ports = set()
    for service in NODE_SERVICES:
        spec, settings = (
            pod_specs(everything)[f"bayplan-{service}"],
            settings_of(everything, service),
        )
        [container] = spec["containers"]
        assert spec["hostNetwork"]
        assert "ports" not in container
        assert str(settings.ready_file) in container["startupProbe"]["exec"]["command"][-1]
        assert settings.http_address[1] == container["readinessProbe"]["httpGet"]["port"]
        ports.add(settings.http_address[1])
    assert len(ports) == len(NODE_SERVICES)


def test_the_network_component_makes_only_the_dra_driver_privileged(deploy, validate):
    objects = render(write_overlay(deploy, "x", resources=BASES, components=["network"]))
    validate(objects)
    containers = {name: spec["containers"][0] for name, spec in pod_specs(objects).items()}
    privileged = {
        name for name, each in containers.items() if each["securityContext"].get("privileged")
    }
    assert privileged == {"bayplan-dra-driver"}
    [guard] = pod_specs(objects)["bayplan-dra-driver"]["initContainers"]
    assert guard["image"] == containers["bayplan-dra-driver"]["image"]
    assert guard["securityContext"]["capabilities"] == {"drop": ["ALL"]}


@pytest.mark.parametrize("component", ["gpu", "open-devices"])
def test_opening_devices_makes_only_the_device_services_privileged(deploy, validate, component):
    objects = render(write_overlay(deploy, "x", resources=BASES, components=[component]))
    validate(objects)
    privileged = {
        name
        for name, spec in pod_specs(objects).items()
        if spec["containers"][0]["securityContext"].get("privileged")
    }
    assert privileged == {"bayplan-device-plugin", "bayplan-dra-driver"}


def test_what_kubelet_makes_for_the_pods_stays_inside_a_sandbox(everything):
    made = {
        Path(volume["hostPath"]["path"].replace("/var/run/", "/run/"))
        for spec in pod_specs(everything).values()
        for volume in spec.get("volumes", [])
        if volume.get("hostPath", {}).get("type", "").endswith("OrCreate")
    }
    assert Path("/etc/cdi") in made
    assert {path for path in made if not {*COVERED, *LAYERED} & {*path.parents}} == set()


def test_alerts_and_panels_name_only_metrics_that_a_service_has(everything):
    files = everything["ConfigMap", "bayplan-prometheus"]["data"]
    [group] = yaml.safe_load(files["alerts.yaml"])["groups"]
    dashboard = json.loads(everything["ConfigMap", "bayplan-dashboard"]["data"]["bayplan.json"])
    queries = [*group["rules"], *(t for panel in dashboard["panels"] for t in panel["targets"])]
    named = {name for query in queries for name in re.findall(r"bayplan_\w+", query["expr"])}
    sources = [
        *DEPLOY.parent.glob("libs/*/src/**/*.py"),
        *DEPLOY.parent.glob("services/*/src/**/*.py"),
    ]
    defined = {n for path in sources for n in re.findall(r'"(bayplan_\w+)"', path.read_text())}
    assert len(named) > 10
    assert {re.sub("_(total|bucket)$", "", name) for name in named} - defined == set()


def test_no_credential_is_shipped(everything):
    secrets = [each for (kind, _), each in everything.items() if kind == "Secret"]
    assert len(secrets) == 4
    assert not any(each.keys() & {"data", "stringData"} for each in secrets)


def test_the_manifests_name_the_images_of_this_version_and_others_registries(everything):
    assert set(images_of(everything).values()) == {
        "docker.io/library/redis:7.2",
        "docker.io/jaegertracing/jaeger:2.12.0",
        *(f"bayplan-{name}:{VERSION}" for name in SERVICES),
    }


def test_the_stand_in_crds_match_upstream(everything, shared_data):
    upstream = [yaml.safe_load(path.read_text()) for path in shared_data.glob("crds/*.yaml")]
    upstream = {each["metadata"]["name"]: each["spec"] for each in upstream}
    ours = {n: each["spec"] for (kind, n), each in everything.items() if kind.startswith("Custom")}
    assert len(ours) == 4
    for name, spec in ours.items():
        [version], theirs = spec["versions"], upstream[name]
        [stored] = [each for each in theirs["versions"] if each["storage"]]
        assert (spec["scope"], spec["names"]["kind"]) == (theirs["scope"], theirs["names"]["kind"])
        assert version["name"] == stored["name"]
        assert version.get("subresources") == stored.get("subresources")
