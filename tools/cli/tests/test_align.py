"""`bayplan align`: what it adds, and that it changes nothing else."""

import difflib
import json
import random

import pytest
import yaml

from testkit.workloads import claim_template, claiming, invoke, planned, pod, replicated, request

INVENTORY = """
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement: {mode: claims}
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

    def run(text, *options):
        text = text if isinstance(text, str) else yaml.safe_dump_all(text)
        done, again = None, text
        for _ in range(2):
            latest = invoke("align", "-f", "-", "--config", config, *options, stdin=again)
            assert latest.exit_code == 0, latest.output
            done, again = done or latest, latest.stdout_bytes
        assert again == done.stdout_bytes, "running it twice changes nothing"
        run.warnings = done.stderr
        return again.decode()

    run.config = config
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
    template, deployment, service = documents(text)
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
    assert service["kind"] == "Service"
    assert align.warnings.startswith("bayplan: no machine is known, so check")
    assert align.warnings.count("\n") == 1
    assert align(WRITTEN.replace("\n", "\r\n")) == text.replace("\n", "\r\n")
    assert template["metadata"]["name"] not in align(WRITTEN.replace("4000m", "2"))


def custom(group, kind, **spec):
    return {"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": "p"}, "spec": spec}


def sized(requests, limits):
    return pod(containers=[{"name": "main", "resources": {"requests": requests, "limits": limits}}])


def with_metadata(one, **metadata):
    return one | {"metadata": one["metadata"] | metadata}


OTHER_DRIVER = claim_template("cores", request("cores", "dra.cpu", **{"dra.cpu/cpu": "1"}))
RESIZER = custom(
    "autoscaling.k8s.io", "VerticalPodAutoscaler", targetRef={"kind": "Deployment", "name": "p"}
)
GREEDY = pod(limits={"example.com/vf": 2})["spec"]["containers"][0] | {"name": "init"}


@pytest.mark.parametrize(
    ("objects", "reason"),
    [
        ([pod(cpu="1500m")], "requests no whole number of CPUs"),
        ([sized({"cpu": 2}, {"cpu": 4, "memory": "1Gi"})], "make the two equal"),
        ([sized({"cpu": 2}, {})], "say how much it needs"),
        ([pod() | {"status": {"phase": "Succeeded"}}], "it has finished"),
        ([claiming("p", "elsewhere")], "is not in the file, and may have CPUs"),
        ([OTHER_DRIVER, claiming("p", "cores")], "has its CPUs from the claim own"),
        ([pod(nodeName="n1")], "bypasses the scheduler"),
        ([pod(schedulerName="volcano")], "its scheduler, volcano,"),
        ([with_metadata(pod(), labels={"kueue.x-k8s.io/queue-name": "q"})], "Kueue"),
        (
            [
                with_metadata(
                    pod(), ownerReferences=[{"kind": "A", "name": "b", "controller": True}]
                )
            ],
            "it belongs to A b",
        ),
        ([RESIZER, replicated(1, pod())], "VerticalPodAutoscaler p changes its requests"),
        ([pod(limits={"example.com/vf": 1}, initContainers=[GREEDY])], "init needs more of"),
        ([pod(limits={"example.com/vf": 8})], "may not fit on one NUMA node"),
        ([replicated(1, pod()) | {"kind": "DaemonSet"}], "must fit on every node"),
        ([pod(cpu=64)], "may not fit on one NUMA node"),
        ([custom("serving.kserve.io", "InferenceService", predictor=pod()["spec"])], "no pod temp"),
        ([custom("serving.knative.dev", "Service", template=pod())], "pass --kind Service"),
        ([custom("trainer.kubeflow.org", "TrainingRuntime", template=pod())], "starts no pods"),
    ],
)
def test_what_might_not_run_afterwards_is_left_alone_and_named(align, objects, reason):
    *_, _, other = found = documents(align([*objects, pod("other")]))
    assert (found[:-2], "resourceClaims" in other["spec"]) == (objects, True)
    [line] = [each for each in align.warnings.splitlines() if "left alone" in each]
    assert f"{objects[-1]['kind']} p is left alone: " in line
    assert reason in line


def test_nothing_is_aligned_where_no_node_offers_its_cpus(align):
    align.config.write_text(INVENTORY.replace("claims", "all"))
    assert documents(align([pod()])) == [pod()]
    assert "set placement.mode: claims" in align.warnings


def test_another_kind_is_aligned_on_the_users_word(align):
    mine = custom("example.com", "Mine", template={"spec": pod()["spec"]})
    assert len(documents(align([mine], "--kind=Mine"))) == 2


def test_the_pod_need_not_be_guaranteed(align):
    beside_a_logger = pod(cpu=2)
    beside_a_logger["spec"]["containers"].append({"name": "log"})
    unlimited = sized({"cpu": 2, "memory": "512Mi"}, {"memory": "1Gi"})
    for one in (beside_a_logger, unlimited):
        template, _ = documents(align([replicated(1, one) | {"kind": "StatefulSet"}]))
        [cpus] = devices_of(template)["requests"]
        assert cpus["exactly"]["capacity"]["requests"] == {"cpu": "2", "memory": "1Gi"}
    assert "has no cpu limit, and is held to the CPUs that it requests" in align.warnings


def test_a_capture_says_what_fits(align):
    gpus = "  - {name: example.com/gpu, expose: dra, pci: {vendor: fff0, device: 0001}}\n"
    align.config.write_text(INVENTORY + gpus)

    def parts(one):
        *templates, _ = documents(align([one], "--sysroot=example"))
        requests = [each for template in templates for each in devices_of(template)["requests"]]
        return [r["exactly"]["capacity"]["requests"] for r in requests if "cpus" in r["name"]]

    assert len(parts(pod(cpu=16, limits={"example.com/gpu": 2}, nodeSelector={"a": "b"}))) == 1
    assert align.warnings == ""
    half = {"cpu": "12", "hugepages_2Mi": "4Mi", "memory": "512Mi"}
    assert parts(pod(cpu=24, limits={"hugepages-2Mi": "6Mi"})) == [
        half,
        half | {"hugepages_2Mi": "2Mi"},
    ]
    assert parts(pod(cpu=24, limits={"example.com/gpu": 2})) == []
    assert "left alone: aligned, it would not fit on machine: " in align.warnings
    assert parts(pod(cpu=33)) == []
    assert "left alone: no node could run it, as it is or aligned" in align.warnings


def sizes(found):
    """How many parts each claim template has."""
    made = [each for each in found if each["kind"] == "ResourceClaimTemplate"]
    return [len(devices_of(each)["requests"]) for each in made]


def test_the_workloads_of_a_file_still_fit_beside_one_another(align):
    """The example's NUMA nodes give 14 and 16 CPUs to claims, of the 32 that requests may have."""
    found = documents(align([pod(name, 9) for name in "abc"], "--sysroot=example"))
    assert sizes(found) == [1, 1, 2]
    assert len(planned(found, "--config", align.config, "--strict")) == 3

    found = documents(align([pod("a", 14), pod("b", 16), pod("c", 2)], "--sysroot=example"))
    assert (sizes(found), found[-1]) == ([1, 1], pod("c", 2))
    assert "Pod c is left alone: beside the workloads before it, there is room" in align.warnings

    # These never ran at the same time.
    found = documents(align([pod("a", 16), pod("b", 14), pod("c", 16)], "--sysroot=example"))
    assert sizes(found) == [1, 1, 1]


@pytest.mark.parametrize(
    ("kind", "most"),
    [("HorizontalPodAutoscaler", "maxReplicas"), ("ScaledObject", "maxReplicaCount")],
)
def test_there_is_room_for_what_an_autoscaler_adds(align, kind, most):
    for target, parts in (("p", 2), ("other", 1)):
        reference = {"kind": "Deployment", "name": target}
        scaler = custom("autoscaling", kind, scaleTargetRef=reference, **{most: 3})
        found = documents(align([replicated(1, pod(cpu=9)), scaler], "--sysroot=example"))
        assert sizes(found) == [parts]


@pytest.mark.parametrize(
    ("replicas", "cpu", "strategy", "is_aligned"),
    [
        (2, 10, None, False),
        (2, 10, {"rollingUpdate": {"maxUnavailable": "49%"}}, False),
        (2, 10, {"rollingUpdate": {"maxUnavailable": "50%"}}, True),
        (2, 10, {"rollingUpdate": {"maxUnavailable": 1}}, True),
        (2, 10, {"rollingUpdate": {"maxSurge": 0}}, True),
        (2, 10, {"type": "Recreate"}, True),
        (2, 12, None, True),  # It had no room for a third pod before, either.
        (1, 10, None, True),
    ],
)
def test_a_rolling_update_keeps_room_for_its_new_pod(align, replicas, cpu, strategy, is_aligned):
    deployment = replicated(replicas, pod(cpu=cpu))
    deployment["spec"]["strategy"] = strategy
    assert sizes(documents(align([deployment], "--sysroot=example"))) == [1] * is_aligned
    assert ("maxUnavailable: 1" in align.warnings) != is_aligned


@pytest.mark.parametrize(
    "key",
    [
        "count/resourceclaims.resource.k8s.io",
        "cpus.bayplan.dev.deviceclass.resource.k8s.io/devices",
    ],
)
def test_a_quota_in_the_file_has_room_for_the_new_claims(align, key):
    def aligned(hard, **metadata):
        quota = with_metadata(custom("", "ResourceQuota", hard={key: hard}), **metadata)
        return sizes(documents(align([quota | {"apiVersion": "v1"}, replicated(3, pod())])))

    assert (aligned("1k"), aligned(0, namespace="other"), aligned(2)) == ([1], [1], [])
    assert f"ResourceQuota p allows 2 of {key}, and it would need 3" in align.warnings


@pytest.mark.parametrize("options", [[], ["--sysroot=example"]])
def test_a_share_is_aligned_and_a_pair_across_numa_nodes_is_not_tied_to_one(align, options):
    align.config.write_text(
        INVENTORY
        + "  - {name: a.io/gpu, expose: dra, pci: {vendor: fff0, device: 0001}, "
        + "memory: 80Gi, shares: [10Gi]}\n"
        + "  - {name: a.io/nic, expose: dra, pci: {vendor: fff0, device: 0002}}\n"
        + "  - {name: a.io/both, expose: dra, together: [a.io/gpu, a.io/nic]}\n"
    )
    for name, constraints in (("gpu-10gi", [MATCH]), ("both", None)):
        template, _ = documents(align([pod(limits={f"a.io/{name}": 1})], *options))
        assert devices_of(template)["requests"][1]["exactly"] == {"deviceClassName": f"{name}.a.io"}
        assert devices_of(template).get("constraints") == constraints


def test_a_moved_limit_leaves_its_toleration_behind(align):
    _, changed = documents(align([pod(limits={"example.com/vf": 1})]))
    toleration = {"key": "example.com/vf", "operator": "Exists", "effect": "NoSchedule"}
    assert changed["spec"]["tolerations"] == [toleration]
    weak = toleration | {"effect": "PreferNoSchedule"}
    _, changed = documents(align([pod(limits={"example.com/vf": 1}, tolerations=[weak])]))
    assert changed["spec"]["tolerations"] == [weak, toleration]
    anything = [{"operator": "Exists"}]
    _, changed = documents(align([pod(limits={"example.com/vf": 1}, tolerations=anything)]))
    assert changed["spec"]["tolerations"] == anything


@pytest.mark.parametrize(("given", "expected"), [(None, "2"), ({}, "2"), ({"num-gpus": "1"}, "1")])
def test_ray_still_knows_that_a_group_has_gpus(align, given, expected):
    align.config.write_text(INVENTORY + "  - {name: a.com/gpu, expose: dra, cdi: a.com/gpu}\n")
    group = {"groupName": "g", "replicas": 0, "rayStartParams": given}
    group["template"] = {"metadata": None, "spec": pod(limits={"a.com/gpu": 2})["spec"]}
    _, changed = documents(align([custom("ray.io", "RayCluster", workerGroupSpecs=[group])]))
    assert changed["spec"]["workerGroupSpecs"][0]["rayStartParams"] == {"num-gpus": expected}


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({"note": "mine", "argocd.argoproj.io/tracking-id": "x"}, None),
        (
            {"helm.sh/hook": "pre-install", "helm.sh/hook-delete-policy": "hook-succeeded"},
            {"helm.sh/hook": "pre-install", "helm.sh/hook-weight": "-1"},
        ),
        ({"argocd.argoproj.io/sync-wave": "-5"}, {"argocd.argoproj.io/sync-wave": "-6"}),
        (
            {"argocd.argoproj.io/hook": "PreSync"},
            {"argocd.argoproj.io/hook": "PreSync", "argocd.argoproj.io/sync-wave": "-1"},
        ),
    ],
)
def test_the_template_is_applied_wherever_its_workload_is_and_first(align, annotations, expected):
    labels = {"app": "p", "version": "1.10"}
    one = with_metadata(pod(), namespace=None, labels=labels, annotations=annotations)
    template, _ = documents(align([one]))
    assert template["metadata"].keys() - {"annotations"} == {"name", "labels"}
    assert template["metadata"]["labels"] == labels
    assert template["metadata"].get("annotations") == expected


def test_an_mpi_launcher_keeps_the_limit_that_its_operator_reads(align):
    one = {"template": {"spec": pod(limits={"example.com/vf": 1})["spec"]}}
    job = custom("kubeflow.org", "MPIJob", mpiReplicaSpecs={"Launcher": one, "Worker": one})
    *_, changed = documents(align(json.dumps([job])))[0]
    roles = changed["spec"]["mpiReplicaSpecs"]
    assert [role for role in roles if "example.com/vf': 1" in str(roles[role])] == ["Launcher"]


def test_a_merged_template_keeps_its_configuration_and_its_claims_labels(align):
    ours = claim_template("vf", request("dev", "vf.example.com"))
    config = {"opaque": {"driver": "devices.bayplan.dev", "parameters": {"vlan": 7}}}
    devices_of(ours)["config"], ours["spec"]["metadata"] = [config], {"labels": {"team": "a"}}
    _, template, _ = documents(align([ours, claiming("a", "vf")]))
    assert template["spec"]["metadata"] == {"labels": {"team": "a"}}
    assert devices_of(template)["config"] == [config | {"requests": ["dev"]}]


def test_escaped_characters_stay_escaped_in_json(align):
    odd = {"note": "\x1b[0m \x7f \x85 \x9b \u2028 \ufeff \ufffe é 😀"}
    text = align(json.dumps([with_metadata(pod(), annotations=odd)]))
    assert json.loads(text)[1]["metadata"]["annotations"] == odd
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("opening", ["", "# a\n", "---\n# Source: a\n", "%YAML 1.1\n---\n"])
def test_a_template_comes_before_its_workload(align, opening):
    text = align(opening + yaml.safe_dump(pod()))
    assert [each["kind"] for each in documents(text)] == ["ResourceClaimTemplate", "Pod"]
    assert f"{opening}apiVersion: v1\nkind: Pod" in text


def test_only_devices_on_numa_nodes_are_matched_and_only_dra_ones_move(align):
    limits = {"example.com/vf": 1, "example.com/stick": 1, "example.com/fuse": 1}
    template, changed = documents(align([pod(limits=limits)]))
    kept = changed["spec"]["containers"][0]["resources"]["limits"]
    assert kept.keys() == {"cpu", "memory", "example.com/fuse"}
    assert [each["name"] for each in devices_of(template)["requests"]] == ["cpus", "stick", "vf"]
    assert devices_of(template)["constraints"] == [{"requests": ["cpus", "vf"], **MATCH}]
    assert "example.com/fuse is not a DRA resource" in align.warnings
    assert "example.com/stick is not known to be on a NUMA node" in align.warnings


def test_a_containers_own_claim_on_a_device_of_bayplans_joins_the_new_one(align):
    ours, theirs = (claim_template(n, request("dev", f"{n}.example.com")) for n in ("vf", "gpu"))
    found = documents(align([ours, theirs, claiming("a", "vf"), claiming("b", "gpu")]))
    assert found[:2] == [ours, theirs]
    for_a, a, for_b, b = found[2:]
    assert [len(each["spec"]["resourceClaims"]) for each in (a, b)] == [1, 2]
    assert [len(devices_of(each)["requests"]) for each in (for_a, for_b)] == [2, 1]
    assert "its claim own stays apart" in align.warnings


def test_a_sidecar_gets_its_own_claim_and_an_init_container_shares_the_device(align):
    init, sidecar = (
        pod(limits=each)["spec"]["containers"][0] for each in ({"example.com/vf": 1}, {})
    )
    others = [init | {"name": "init"}, sidecar | {"name": "side", "restartPolicy": "Always"}]
    *templates, changed = documents(
        align([pod(limits={"example.com/vf": 1}, initContainers=others)])
    )
    init, sidecar = (each["resources"] for each in changed["spec"]["initContainers"])
    assert init["claims"] == [{"name": "main-aligned", "request": "vf"}]
    assert "example.com/vf" not in init["limits"]
    assert (sidecar["claims"], len(templates)) == ([{"name": "side-aligned"}], 2)


def test_an_app_container_that_always_restarts_is_no_sidecar(align):
    original = pod(limits={"example.com/vf": 1})
    [main] = original["spec"]["containers"]
    original["spec"]["initContainers"] = [main | {"name": "init"}]
    main["restartPolicy"] = "Always"
    *_, changed = documents(align([original]))
    [init] = changed["spec"]["initContainers"]
    assert init["resources"].get("claims") == [{"name": "main-aligned", "request": "vf"}]


def test_json_stays_json_and_a_list_gains_an_item(align):
    listed = json.loads(align(json.dumps({"kind": "List", "items": [pod()]})))
    assert [each["kind"] for each in listed["items"]] == ["ResourceClaimTemplate", "Pod"]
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
    *templates, changed = documents(align(ANCHORS))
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
    (original,), (*_, changed) = documents(SHARED_TEMPLATE), documents(text)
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
    template, changed = documents(align([pod(containers=[{"name": "a"}], resources=whole)]))
    assert changed["spec"]["containers"][0]["resources"] == {"claims": [{"name": "a-aligned"}]}
    (request,) = devices_of(template)["requests"]
    assert request["exactly"]["capacity"]["requests"] == {"cpu": "4", "memory": "2Gi"}
    two = [pod(containers=[{"name": "a"}, {"name": "b"}], resources=whole)]
    assert documents(align(two)) == two
    assert "say in its containers which has the pod's CPUs" in align.warnings


def test_a_real_api_server_takes_the_result(align, api_server):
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
        assert found == expected, text
