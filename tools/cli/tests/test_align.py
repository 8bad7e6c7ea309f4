"""`bayplan align`: what it adds, and that it changes nothing else."""

import difflib
import json
import random

import pytest
import yaml

from testkit.workloads import claim_template, claiming, invoke, pod, replicated, request

INVENTORY = """
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
resources:
  - {name: example.com/vf, expose: dra, pci: {vendor: 8086, device: 1520}}
  - {name: example.com/stick, expose: dra, usb: {vendor: 10c4, product: ea60}}
  - {name: example.com/fuse, paths: [/dev/fuse]}
"""
MATCH = {"matchAttribute": "resource.kubernetes.io/numaNode"}
WRITTEN = """\
# The user plane.
apiVersion: apps/v1
kind: Deployment
metadata: {name: upf, namespace: ran}
spec:
  replicas: 010
  template:
    spec:
      containers:
      - name: dpdk   # Café ☕
        resources:
          limits:
            cpu: 4000m
            example.com/vf: 2  # Up and down.
            memory: "4Gi"
            hugepages-1Gi: 2Gi
        args:
        - |
          run

          --fast
      - name: log
        resources: {limits: {cpu: 100m, memory: 64Mi}}

# Its address.
---
kind: Service
metadata: {name: 'upf', labels: {on: no}}
"""


@pytest.fixture
def align(tmp_path):
    (config := tmp_path / "inventory.yaml").write_text(INVENTORY)

    def run(text):
        text = text if isinstance(text, str) else yaml.safe_dump_all(text)
        done, again = None, text
        for _ in range(2):
            latest = invoke("align", "-f", "-", "--config", config, stdin=again)
            assert latest.exit_code == 0, latest.output
            done, again = done or latest, latest.stdout_bytes
        assert again == done.stdout_bytes, "running it twice changes nothing"
        run.warnings = done.stderr
        return again.decode()

    return run


def documents(text):
    return list(yaml.safe_load_all(text))


def devices_of(template):
    return template["spec"]["spec"]["devices"]


def test_it_adds_a_claim_moves_the_device_and_keeps_every_other_line(align):
    text = align(WRITTEN)
    changes = difflib.ndiff(WRITTEN.splitlines(), text.splitlines())
    assert [line for line in changes if line[0] == "-"] == [
        "-             example.com/vf: 2  # Up and down."
    ]
    deployment, template, service = documents(text)
    spec = deployment["spec"]["template"]["spec"]
    (entry,), (dpdk, log) = spec["resourceClaims"], spec["containers"]
    assert template["metadata"] == {"name": entry["resourceClaimTemplateName"], "namespace": "ran"}
    assert dpdk["resources"]["claims"] == [{"name": entry["name"]}]
    assert "claims" not in log["resources"]
    amounts = {"cpu": "4", "hugepages_1Gi": "2Gi", "memory": "4Gi"}
    assert devices_of(template) == {
        "requests": [
            {
                "name": "cpus",
                "exactly": {
                    "deviceClassName": "cpus.bayplan.dev",
                    "capacity": {"requests": amounts},
                },
            },
            {"name": "vf", "exactly": {"deviceClassName": "vf.example.com", "count": 2}},
        ],
        "constraints": [MATCH],
    }
    assert (service["kind"], align.warnings) == ("Service", "")
    assert align(WRITTEN.replace("\n", "\r\n")) == text.replace("\n", "\r\n")
    assert template["metadata"]["name"] not in align(WRITTEN.replace("4000m", "2"))


def test_what_kubelet_would_not_pin_is_left_alone(align):
    burstable = pod("b", 2, initContainers=[{"name": "init"}])
    finished = pod("c", 2) | {"status": {"phase": "Succeeded"}}
    text = yaml.safe_dump_all([pod("a", "1500m"), burstable, finished, claiming("d", "elsewhere")])
    assert align(text) == text
    assert "nothing changed" in align.warnings
    assert "its pod is Burstable, not Guaranteed" in align.warnings
    assert "elsewhere is not in the file, and may have CPUs" in align.warnings


def test_only_devices_on_numa_nodes_are_matched_and_only_dra_ones_move(align):
    limits = {"example.com/vf": 1, "example.com/stick": 1, "example.com/fuse": 1}
    changed, template = documents(align([pod(limits=limits)]))
    kept = changed["spec"]["containers"][0]["resources"]["limits"]
    assert kept.keys() == {"cpu", "memory", "example.com/fuse"}
    assert [each["name"] for each in devices_of(template)["requests"]] == ["cpus", "stick", "vf"]
    assert devices_of(template)["constraints"] == [{"requests": ["cpus", "vf"], **MATCH}]
    assert "example.com/fuse is not known as a DRA resource" in align.warnings
    assert "example.com/stick is not known to be on a NUMA node" in align.warnings


def test_a_containers_own_claim_on_a_device_of_bayplans_joins_the_new_one(align):
    ours, theirs = (claim_template(n, request("dev", f"{n}.example.com")) for n in ("vf", "gpu"))
    found = documents(align([ours, theirs, claiming("a", "vf"), claiming("b", "gpu")]))
    assert found[:2] == [ours, theirs]
    a, for_a, b, for_b = found[2:]
    assert [len(each["spec"]["resourceClaims"]) for each in (a, b)] == [1, 2]
    assert [len(devices_of(each)["requests"]) for each in (for_a, for_b)] == [2, 1]
    assert "its claim own stays apart" in align.warnings


def test_a_sidecar_gets_its_own_claim_and_an_init_container_shares_the_device(align):
    init, sidecar = (
        pod(limits=each)["spec"]["containers"][0] for each in ({"example.com/vf": 1}, {})
    )
    others = [init | {"name": "init"}, sidecar | {"name": "side", "restartPolicy": "Always"}]
    changed, *templates = documents(
        align([pod(limits={"example.com/vf": 1}, initContainers=others)])
    )
    init, sidecar = (each["resources"] for each in changed["spec"]["initContainers"])
    assert init["claims"] == [{"name": "main-aligned", "request": "vf"}]
    assert "example.com/vf" not in init["limits"]
    assert (sidecar["claims"], len(templates)) == ([{"name": "side-aligned"}], 2)


def test_json_stays_json_and_a_list_gains_an_item(align):
    listed = json.loads(align(json.dumps({"kind": "List", "items": [pod()]})))
    assert [each["kind"] for each in listed["items"]] == ["Pod", "ResourceClaimTemplate"]
    assert align(json.dumps(pod("a")) + json.dumps(pod("b"))).count("\n{") == 3


ANCHORS = """\
kind: Pod
metadata: {name: p}
spec:
  initContainers:
    - name: early
      resources: &before {limits: {cpu: 2, memory: 1Gi}}
  containers:
    - &first
      name: a
      resources: &size
        limits: {cpu: 2, memory: 1Gi, example.com/vf: 1}
    - name: b
      resources: *size
    - {<<: *first, name: c}
    - {name: d, resources: *before}
    - name: e
      resources:
        <<: *before
        claims:
x-spare: *size
"""


def test_anchors_change_only_what_is_aligned(align):
    changed, *templates = documents(align(ANCHORS))
    (original,) = documents(ANCHORS)
    claims = [each["resources"]["claims"] for each in changed["spec"]["containers"]]
    assert claims == [[{"name": f"{name}-aligned"}] for name in "abcde"]
    assert changed["x-spare"] == original["x-spare"]
    assert changed["spec"]["initContainers"] == original["spec"]["initContainers"]
    assert [len(devices_of(each)["requests"]) for each in templates] == [2, 2, 2, 1, 1]


SHARED_TEMPLATE = """\
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: j, namespace: "1e3"}
spec:
  pytorchReplicaSpecs:
    Master:
      template: &pod
        spec:
          volumes: [{name: "y", secret: {defaultMode: 0644, optional: yes}}]
          containers:
            - name: main
              resources: {limits: {cpu: 2, memory: 1Gi}}
              args:
                - "0644"
                - |+
                  run

    Worker:
      template: *pod
"""


def test_what_is_written_out_again_means_the_same_to_kubectl(align):
    text = align(SHARED_TEMPLATE)
    (original,), (changed, *_) = documents(SHARED_TEMPLATE), documents(text)
    for role, each in changed["spec"]["pytorchReplicaSpecs"].items():
        spec = each["template"]["spec"]
        assert spec.pop("resourceClaims")[0]["resourceClaimTemplateName"].startswith(
            f"j-{role.lower()}-main-"
        )
        del spec["containers"][0]["resources"]["claims"]
    assert changed == original
    # PyYAML reads these two as text even without quotes, but kubectl does not.
    assert ("name: 'y'" in text, "namespace: '1e3'" in text) == (True, True)


def test_a_pods_only_container_claims_the_pod_level_resources(align):
    whole = {"limits": {"cpu": 4, "memory": "2Gi"}}
    changed, template = documents(align([pod(containers=[{"name": "a"}], resources=whole)]))
    assert changed["spec"]["containers"][0]["resources"] == {"claims": [{"name": "a-aligned"}]}
    (request,) = devices_of(template)["requests"]
    assert request["exactly"]["capacity"]["requests"] == {"cpu": "4", "memory": "2Gi"}
    two = [pod(containers=[{"name": "a"}, {"name": "b"}], resources=whole)]
    assert documents(align(two)) == two
    assert "say in its containers which has the pod's CPUs" in align.warnings


def test_a_real_api_server_takes_the_result_and_its_classes_do_for_an_inventory(align, api_server):
    ours = claim_template("vf", request("dev", "vf.example.com"))
    devices = {"example.com/vf": 2, "example.com/stick": 1, "hugepages-2Mi": "4Mi"}
    init = {"name": "init", "resources": pod(limits=devices)["spec"]["containers"][0]["resources"]}
    pods = [
        pod("a" * 200, 2, devices, initContainers=[init]),
        claiming("b", "vf"),
        pod("c", containers=[{"name": "c" * 63}], resources={"limits": {"cpu": 2, "memory": 1e9}}),
    ]
    for each in pods:
        for container in each["spec"]["containers"] + each["spec"].get("initContainers", []):
            container["image"] = "busybox"
    text = json.dumps([ours | {"apiVersion": "resource.k8s.io/v1"}, *pods])
    text = yaml.safe_dump_all(json.loads(text))
    create = "create", "--dry-run=server", "--validate=strict", "-o", "name", "-f", "-"
    made = api_server.kubectl(*create, stdin=align(text))
    assert (made.count("pod/"), made.count("resourceclaimtemplate")) == (3, 4)

    head, driver = {"apiVersion": "resource.k8s.io/v1"}, "devices.bayplan.dev"
    objects = []
    for name, place in (("vf", {MATCH["matchAttribute"]: {"int": 1}}), ("stick", {})):
        selector = f'device.attributes["{driver}"].resource == "example.com/{name}"'
        attributes = {"resource": {"string": f"example.com/{name}"}, **place}
        specs = {
            "DeviceClass": {"selectors": [{"cel": {"expression": selector}}]},
            "ResourceSlice": {
                "driver": driver,
                "nodeName": "aligned",
                "pool": {"name": name, "generation": 1, "resourceSliceCount": 1},
                "devices": [{"name": name, "attributes": attributes}],
            },
        }
        metadata = {"name": f"{name}.example.com"}
        objects += [head | {"kind": k, "metadata": metadata, "spec": s} for k, s in specs.items()]
    api_server.apply(objects)
    try:
        done = invoke("align", "-f", "-", "--kubeconfig", api_server.kubeconfig, stdin=text)
    finally:
        api_server.kubectl("delete", "-f", "-", stdin=yaml.safe_dump_all(objects))
    assert done.stdout == align(text)


def test_any_layout_gives_the_same_objects(align):
    ours = claim_template("vf", request("dev", "vf.example.com"))
    items = [replicated(2, pod("a", 2, {"example.com/vf": 1})), ours, claiming("b", "vf")]
    expected = json.loads(align(json.dumps(items)))
    for seed in range(40):
        draw = random.Random(seed)
        options = {
            "default_flow_style": draw.choice([None, False, False, True]),
            "default_style": draw.choice([None, None, '"']),
            "indent": draw.choice([2, 4]),
            "width": draw.choice([20, 200]),
            "sort_keys": draw.random() < 0.5,
            "explicit_start": True,
            "explicit_end": draw.random() < 0.3,
        }
        layout = draw.choice([items, [items], [{"kind": "List", "items": items}]])
        text = yaml.safe_dump_all(layout, **options).removesuffix(draw.choice(["", "\n"]))
        found = documents(align(text))
        found = found if layout is items else found[0] if layout == [items] else found[0]["items"]
        assert sorted(found, key=_identity) == sorted(expected, key=_identity), text


def _identity(found):
    return found["kind"], found["metadata"]["name"]
