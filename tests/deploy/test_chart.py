"""The chart, rendered by the real Helm: the overlays' own objects, and what its values add."""

import json
import re
import sys

import pytest
import yaml

from bayplan.common.version import VERSION
from bayplan.hardware.inventory import load_inventory
from bayplan.sandbox.errors import SandboxError, run
from bayplan.sandbox.options import NAMESPACE, SERVICES
from testkit.manifests import (
    DEPLOY,
    NAME_HASH,
    by_kind_and_name,
    helm,
    images_of,
    pod_specs,
    render,
    write_overlay,
)

CHART = DEPLOY / "chart"
KEYS = dict(
    zip(SERVICES, ["devicePlugin", "draDriver", "orm", "podresources", "informer"], strict=True)
)
AS_TEXT = "inventory: |\n  apiVersion: bayplan.dev/v1alpha1\n  kind: Inventory\n"
FULL = [
    "orm.enabled=true",
    "podresources.enabled=true",
    "informer.enabled=true",
    "redis.enabled=true",
]
NOT_PRUNED = {
    "kustomize.toolkit.fluxcd.io/prune": "disabled",
    "argocd.argoproj.io/sync-options": "Prune=false",
}
COMPONENTS = {
    "jaeger": "jaeger.enabled=true",
    "monitoring": "monitoring.enabled=true",
    "informer-hpa": "informer.autoscaling=true",
    "crds": "informer.crds=true",
    "before-1.36": "actAsNode=false",
    "network": "network=true",
    "gpu": "gpu=true",
    "open-devices": "openDevices=true",
    "talos": "distribution=talos",
    "openshift": "distribution=openshift",
    "k0s": "kubeletDir=/var/lib/k0s/kubelet",
    "microk8s": "kubeletDir=/var/snap/microk8s/common/var/lib/kubelet/",
}


def chart(*settings, flags=("--no-hooks",), namespace=NAMESPACE, kubernetes="1.36.0"):
    chosen = [f"--kube-version={kubernetes}", *(f"--set={setting}" for setting in settings)]
    return by_kind_and_name(helm("template", CHART, f"--namespace={namespace}", *flags, *chosen))


def with_values(tmp_path, text, *settings):
    (tmp_path / "values.yaml").write_text(text)
    return chart(*settings, flags=[f"--values={tmp_path}/values.yaml"])


def comparable(objects):
    """Without each tool's own means of removal, its hashes, and the order of unordered lists."""

    def plain(value, key=""):
        if isinstance(value, dict):
            own = ("checksum/", *NOT_PRUNED)
            kept = {k: plain(v, k) for k, v in value.items() if not k.startswith(own)}
            return {k: v for k, v in kept.items() if (k, v) != ("annotations", {})}
        if isinstance(value, list):
            items = list(map(plain, value))
            unordered = key in ("env", "volumes", "volumeMounts", "rules")
            return sorted(items, key=json.dumps) if unordered else items
        if key == "image":  # An overlay names no registry until `make push` has run.
            return value.removeprefix("localhost/")
        return NAME_HASH.sub("", value) if key == "name" else value

    found = (plain(each) for (_, name), each in objects.items() if name != "bayplan-uninstaller")
    return {(e["kind"], e["metadata"]["name"]): e for e in found if e["kind"] != "Namespace"}


def test_the_generated_parts_are_current(tmp_path):
    run([sys.executable, DEPLOY.parent / "build-support/chart.py", tmp_path])
    fresh, kept = (
        {f.name: f.read_text() for f in d.iterdir()} for d in (tmp_path, CHART / "generated")
    )
    assert fresh == kept, "run `make chart`"


def test_the_defaults_are_the_devices_only_overlay():
    assert comparable(chart()) == comparable(render(DEPLOY / "overlays/devices-only"))
    about = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert about["version"] == about["appVersion"] == VERSION


def test_only_an_older_cluster_gets_the_wider_rights():
    older = chart(kubernetes="1.35.6-eks-1")
    assert older == chart("actAsNode=false") != chart()
    assert chart("actAsNode=true", kubernetes="1.35.6") == chart(kubernetes="1.37.0+k3s1")


@pytest.mark.parametrize("service", SERVICES)
def test_each_service_alone_is_its_overlay(service):
    alone = [f"{key}.enabled={json.dumps(name == service)}" for name, key in KEYS.items()]
    assert comparable(chart(*alone)) == comparable(render(DEPLOY / "services" / service))
    images = images_of(chart(*alone, flags=()))
    cleans_up = service not in ("podresources", "informer")
    assert images.get("bayplan-uninstall") == (images[f"bayplan-{service}"] if cleans_up else None)


@pytest.mark.parametrize("others", [(), ("talos", "k0s"), ("openshift", "microk8s")], ids=str)
def test_the_values_are_the_components(others, deploy):
    shipped = {each.name for each in (DEPLOY / "components").iterdir()}
    assert shipped - {"redis", "redis-client", "kubelet-dir"} == COMPONENTS.keys()
    names = [*[*COMPONENTS][:-4], *others] if others else []
    overlay = render(write_overlay(deploy, "x", resources=["overlays/full"], components=names))
    assert comparable(chart(*FULL, *map(COMPONENTS.get, names))) == comparable(overlay)


def test_another_namespace_leaves_nothing_in_the_usual_one_and_renders_the_same_each_time():
    settings = [*FULL, *[*COMPONENTS.values()][:-4], "monitoring.podMonitor=true"]
    objects = chart(*settings, namespace="123", flags=())
    assert [key for key, each in objects.items() if NAMESPACE in json.dumps(each)] == []
    assert {each["metadata"].get("namespace") for each in objects.values()} == {None, "123"}
    assert chart(*settings, namespace="123", flags=()) == objects


def test_every_workload_takes_its_values_and_is_valid(tmp_path, api_server):
    own = {
        "resources": {"limits": {"memory": "2Gi"}},
        "nodeSelector": {"pool": "a"},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "podLabels": {"team": "a"},
        "podAnnotations": {"note": "b"},
        "extraArgs": ["--log-level=debug"],
        "extraEnv": [{"name": "POD_NAMESPACE", "value": "mine"}],
        "extraVolumes": [{"name": "mine", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "mine", "mountPath": "/mine"}],
    }
    values = dict.fromkeys([*KEYS.values(), "redis", "jaeger"], own)
    values["image"] = {"registry": "example.com:5000/a/", "tag": "1.10", "pullSecrets": ["pull"]}
    more = ["jaeger.enabled=true", "informer.replicas=3", "redis.image=example.com/valkey:9"]
    objects = with_values(tmp_path, json.dumps(values), *FULL, *more)

    api_server.apply((DEPLOY / "base/common/namespace.yaml").read_text())
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": [*objects.values()]})
    flags = ["--dry-run=server", "--server-side", "--force-conflicts", "--validate=strict"]
    api_server.kubectl("apply", *flags, "--warnings-as-errors", "-f", "-", stdin=listed)

    images = images_of(objects)
    assert images["bayplan-redis"] == "example.com/valkey:9"
    assert images["bayplan-redis-credentials"] == "example.com:5000/a/bayplan-informer:1.10"
    assert images["bayplan-uninstall"] == "example.com:5000/a/bayplan-dra-driver:1.10"
    assert objects["Deployment", "bayplan-informer"]["spec"]["replicas"] == 3
    for name, spec in pod_specs(objects).items():
        assert spec["imagePullSecrets"] == [{"name": "pull"}], name
        assert spec["tolerations"] == own["tolerations"], name
        if ("Job", name) not in objects:
            [container] = spec["containers"]
            assert spec["nodeSelector"] == {"kubernetes.io/os": "linux", "pool": "a"}
            assert container["resources"]["limits"] == {"memory": "2Gi"}
            assert container["resources"]["requests"].keys() == {"cpu", "memory"}
            assert [e for e in container["env"] if e["name"] == "POD_NAMESPACE"] == own["extraEnv"]
            assert container["args"][-1] == "--log-level=debug"
            assert container["volumeMounts"][-1]["name"] == spec["volumes"][-1]["name"] == "mine"


@pytest.mark.parametrize(
    "values",
    [
        'inventory: {resources: [{name: a.com/b, usb: {vendor: "0403", product: "6001"}}]}',
        "inventory: |\n  apiVersion: bayplan.dev/v1alpha1\n  kind: Inventory\n"
        "  resources: [{name: a.com/b, usb: {vendor: 0403, product: 6001}}]\n",
    ],
    ids=["keys", "text"],
)
def test_the_inventory_is_a_value_that_changes_nothing_else(values, tmp_path):
    before, after = chart(flags=()), with_values(tmp_path, values)
    [changed] = [key for key in after if after[key] != before[key]]
    (tmp_path / "inventory.yaml").write_text(after[changed]["data"]["inventory.yaml"])
    expected = "resources: [{name: a.com/b, usb: {vendor: 0403, product: 6001}}]"
    header = "apiVersion: bayplan.dev/v1alpha1\nkind: Inventory\n"
    (tmp_path / "expected.yaml").write_text(header + expected)
    assert load_inventory(tmp_path / "inventory.yaml") == load_inventory(tmp_path / "expected.yaml")


def test_the_chart_takes_every_inventory_that_the_project_shows(tmp_path):
    """Their resources in one, with a source from another package among them."""
    root = DEPLOY.parent
    texts = [file.read_text() for file in root.glob("examples/**/*inventory*.yaml")]
    for page in [root / "README.md", *root.glob("docs/**/*.md")]:
        texts += re.findall(r"```yaml\n(apiVersion: bayplan.*?)```", page.read_text(), re.DOTALL)
    listed = [r for text in texts for r in yaml.safe_load(text).get("resources") or ()]
    assert len(listed) > 20
    listed.append({"name": "a.com/b", "mine": {"any": "key"}, "replicas": 2})
    objects = with_values(tmp_path, f"{AS_TEXT}  resources: {json.dumps(listed)}")
    assert "mine" in objects["ConfigMap", "bayplan-inventory"]["data"]["inventory.yaml"]


def test_argo_cd_gets_hooks_that_it_can_finish():
    """It renders as for an install, and 3.3 waits for ever on a cluster-scoped pre-delete hook."""
    hooks = {
        key: (each["metadata"].get("annotations", {}).get("helm.sh/hook"), each["metadata"])
        for key, each in chart(flags=()).items()
    }
    before_deletion = [metadata for on, metadata in hooks.values() if on == "pre-delete"]
    assert before_deletion
    assert all("namespace" in each for each in before_deletion)
    assert "pre-upgrade" in hooks["Job", "bayplan-turn-off"][0]


@pytest.mark.parametrize("service", ["device-plugin", "dra-driver", "orm"])
def test_only_the_chart_lets_a_service_that_changes_its_node_be_pruned(service):
    in_the_chart = chart("orm.enabled=true")
    for key, each in render(DEPLOY / "base" / service).items():
        assert each["metadata"].get("annotations", {}).items() >= NOT_PRUNED.items(), key
        assert not in_the_chart[key]["metadata"].get("annotations", {}).keys() & NOT_PRUNED.keys()


def test_a_redis_and_a_collector_of_ones_own(tmp_path):
    def rendered(host):
        urls = {"informerUrl": f"redis+cluster://i@{host}:7000,b:7001"}
        values = {"redis": {"external": urls}, "tracing": {"endpoint": "http://otel:4319"}}
        return with_values(tmp_path, json.dumps(values), "informer.enabled=true")

    objects = rendered("a")
    assert objects["ConfigMap", "bayplan-redis"]["data"] == {
        "informer-url": "redis+cluster://i@a:7000,b:7001"
    }
    assert ("Deployment", "bayplan-redis") not in objects
    opened = objects["NetworkPolicy", "bayplan-informer"]["spec"]["egress"][-1]["ports"]
    assert [each["port"] for each in opened] == [7000, 7001, 4319]
    for key in (("DaemonSet", "bayplan-dra-driver"), ("Deployment", "bayplan-informer")):
        template = objects[key]["spec"]["template"]
        variables = {e["name"]: e.get("value") for e in template["spec"]["containers"][0]["env"]}
        assert variables["OTEL_EXPORTER_OTLP_ENDPOINT"] == "http://otel:4319"
        is_informer = key[0] == "Deployment"
        assert ("BAYPLAN_REDIS_URL" in variables) == is_informer
        assert (rendered("c")[key]["spec"]["template"] != template) == is_informer


def test_the_prometheus_operators_objects_come_on_request():
    wanted = ["podMonitor=true", "prometheusRule=true", "labels.release=mine"]
    objects = chart(*(f"monitoring.{each}" for each in wanted))
    files = DEPLOY / "components/monitoring"
    rule, monitor = objects["PrometheusRule", "bayplan"], objects["PodMonitor", "bayplan"]
    assert rule["metadata"]["labels"] == monitor["metadata"]["labels"] == {"release": "mine"}
    assert rule["spec"] == yaml.safe_load((files / "alerts.yaml").read_text())
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    targets = [each.get("targetLabel") for each in endpoint["relabelings"]]
    assert targets == [None, "__address__", "__address__", "job", "node"]
    assert all(each["sourceLabels"] for each in endpoint["relabelings"])
    assert ("ConfigMap", "bayplan-dashboard") in objects


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("deviceplugin: {enabled: true}", "deviceplugin"),
        ("orm: {enable: true}", "enable"),
        ("informer: {replica: 2}", "replica"),
        ("orm: {enabled: 'no'}", "orm/enabled"),
        ("image: {tag: 1.10}", "image/tag"),
        ("image: {registry: 'https://example.com'}", "image/registry"),
        ("redis: {enabled: true, external: {informerUrl: 'redis://a'}}", "not both"),
        ("redis: {enabled: true}", "only the informer uses Redis"),
        ("informer: {enabled: true, replicas: 2}", "needs redis.enabled or redis.external"),
        (
            "inventory: {resources: [{usb: {vendor: 0403}}]}",
            "resources.0.usb.vendor must be quoted",
        ),
        ("inventory: {resources: [{pci: {class: [0302]}}]}", "pci.class.0 must be quoted"),
        (
            "inventory: {resources: [{name: a.com/b, paths: [/dev/a], replica: 2}]}",
            r'inventory.resources\[0\]: unknown key "replica"; use one of .* replicas',
        ),
        (f"{AS_TEXT}  resources: [{{name: a.com/b, count: 1, replica: 2}}]", 'key "replica"'),
        (f"{AS_TEXT}  resources: [{{name: a.com/b, usb: {{vendr: 0403}}}}]", 'usb: .* "vendr"'),
        (f"{AS_TEXT}  resources: [{{name: a.com/b}}]", "needs a source"),
        (f"{AS_TEXT}  placement: {{mode: claim}}", 'mode: "claim" is not known'),
        (f"{AS_TEXT}  resources: [", "inventory: .*line 3"),
        (f"{AS_TEXT}  resources: [{{name: a.com/b, path: /dev/a}}]", 'unknown key "path"'),
        (f"{AS_TEXT}  resources: [{{name: a.com/b, cuont: 2}}]", 'unknown key "cuont"'),
        ("inventory: ''", "the file is empty"),
        ("inventory: {resources: [{name: null, count: 1}]}", 'add the key "name"'),
        ("inventory: 'resources: []'", 'add the key "apiVersion"'),
    ],
)
def test_a_bad_value_is_named(values, message, tmp_path):
    with pytest.raises(SandboxError, match=message):
        with_values(tmp_path, values)
