"""What `bayplan plan` reads: kubectl's and jq's output, charts, and other projects' workloads."""

import cProfile
import json

import pytest
import yaml

from bayplan.common.errors import ConfigError
from testkit.devices import inventory_text
from testkit.workloads import (
    claim_template,
    claiming,
    cpus,
    invoke,
    planned,
    pod,
    replicated,
    request,
    workload,
)

TEMPLATE = {"spec": pod()["spec"]}


def complaints(text):
    return invoke("plan", "-f", "-", "--sysroot", "example", stdin=text).stderr


def owned(child, name, kind, owner, **labels):
    reference = {"kind": kind, "name": owner, "controller": True}
    return child | {"metadata": {"name": name, "labels": labels, "ownerReferences": [reference]}}


def test_what_a_controller_in_the_files_owns_is_counted_once():
    replica = owned(pod(), "w-abc-1", "ReplicaSet", "w-abc", **{"pod-template-hash": "abc"})
    replica_set = owned(workload("ReplicaSet", replicas=2), "w-abc", "Deployment", "w")
    deployment = workload("Deployment", replicas=2)
    everything = json.dumps({"kind": "List", "items": [replica, deployment, replica_set]})
    assert list(planned(everything)) == list(planned([replica, deployment])) == ["w-0", "w-1"]
    assert "a controller in the files: Pod w-abc-1, ReplicaSet w-abc" in complaints(everything)
    assert list(planned([replica, replica_set])) == ["w-abc-0", "w-abc-1"]
    assert list(planned([replica])) == ["w-abc-1"]


def test_a_pod_that_owns_pods_does_not_stand_for_them():
    driver, executor = owned(pod(), "a", "Pod", "b"), owned(pod(), "b", "Pod", "a")
    assert list(planned([driver, executor])) == ["a", "b"]


def test_what_has_finished_holds_nothing():
    done = pod("done", 14) | {"status": {"phase": "Succeeded"}}
    job = workload("Job") | {"status": {"conditions": [{"type": "Complete", "status": "True"}]}}
    assert cpus(planned([done, job, pod("live", 2)])) == {"live": [1, 17]}
    assert "left out as finished: Pod done, Job w" in complaints(json.dumps([done, job]))


def test_a_repeated_key_is_taken_as_kubectl_takes_it():
    service = "kind: Service\nmetadata:\n  labels:\n    a: x\n    a: x\n---\n"
    assert complaints(service + yaml.safe_dump(pod())) == ""
    twice = yaml.safe_dump(pod()).replace("cpu: 1", "cpu: 1\n        cpu: 2")
    assert cpus(planned(twice)) == {"p": [1, 17]}
    assert "'cpu' is already set on line 11; the later value counts" in complaints(twice)
    with pytest.raises(ConfigError, match="'apiVersion' is already set on line 1"):
        planned(yaml.safe_dump(pod("a")) + yaml.safe_dump(pod("b")))


@pytest.mark.parametrize(
    ("indent", "between"), [(2, "\n"), (None, "\n"), (None, ""), ("\t", "\r\n")]
)
def test_a_stream_of_json_objects_is_read(indent, between):
    assert list(planned(between.join(json.dumps(pod(n), indent=indent) for n in "abc"))) == [*"abc"]


def test_an_error_in_a_stream_names_its_own_line():
    with pytest.raises(ConfigError, match="standard input:3: cpu: "):
        planned("\n".join(json.dumps(each) for each in (pod("a"), pod("b"), pod("c", "many"))))


def test_a_folder_stands_for_its_manifests(tmp_path):
    for name in ("b.yml", "a.json", "README.md"):
        (tmp_path / name).write_text(json.dumps(pod(name[0])))
    done = invoke("plan", "-f", tmp_path, "--sysroot", "example", "-o", "json")
    assert [each["name"] for each in json.loads(done.stdout)["pods"]] == ["a", "b"]


def counted(replicas, **fields):
    return {"replicas": replicas, "template": TEMPLATE, **fields}


GROUP = {"size": 2, "workerTemplate": TEMPLATE}


@pytest.mark.parametrize(
    ("kind", "spec", "names"),
    [
        (
            "PyTorchJob",
            {"pytorchReplicaSpecs": {"Master": counted(1), "Worker": counted(2)}},
            "master-0 worker-0 worker-1",
        ),
        ("LeaderWorkerSet", {"replicas": 2, "leaderWorkerTemplate": GROUP}, "0 1 2 3"),
        (
            "LeaderWorkerSet",
            {"replicas": 2, "leaderWorkerTemplate": GROUP | {"leaderTemplate": TEMPLATE}},
            "leader-0 leader-1 worker-0 worker-1",
        ),
        (
            "JobSet",
            {"replicatedJobs": [{"replicas": 2, "template": workload("Job", parallelism=2)}]},
            "0 1 2 3",
        ),
        (
            "RayCluster",
            {"headGroupSpec": counted(None), "workerGroupSpecs": [counted(2, groupName="gpu")]},
            "head-0 gpu-0 gpu-1",
        ),
        ("Job", {"tasks": [counted(1, name="ps"), counted(1, name="run")]}, "ps-0 run-0"),
        ("Service", {"template": {"spec": {"containers": [{"image": "x"}]}}}, "0"),
    ],
)
def test_pod_templates_are_found_in_other_kinds(kind, spec, names):
    custom = {"apiVersion": "example.com/v1", "kind": kind, "metadata": {"name": "w"}, "spec": spec}
    assert list(planned([custom])) == [f"w-{name}" for name in names.split()]


def custom(group, kind, **spec):
    return {"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": "x"}, "spec": spec}


def strictly(*objects):
    options = "--sysroot", "example", "--strict", "-o", "json"
    done = invoke("plan", "-f", "-", *options, stdin=json.dumps(objects))
    return [each["name"] for each in json.loads(done.stdout)["pods"]], done.exit_code, done.stderr


@pytest.mark.parametrize(
    "hidden",
    [
        custom("kubevirt.io", "VirtualMachine", template={"spec": {"domain": {"cpu": {}}}}),
        custom("trainer.kubeflow.org", "TrainJob", trainer={"numNodes": 4}),
        custom("serving.kserve.io", "InferenceService", predictor={"model": {"name": "m"}}),
        custom("sparkoperator.k8s.io", "SparkApplication", executor={"template": TEMPLATE}),
        custom("argoproj.io", "Rollout", workloadRef={"kind": "Deployment"}),
        custom("postgresql.cnpg.io", "Cluster", instances=3),
        custom("example.com", "TrainingJob", **pod()["spec"]),
    ],
    ids=lambda each: each["kind"],
)
def test_a_workload_that_cannot_be_counted_is_named_and_fails_a_strict_plan(hidden):
    names, status, said = strictly(pod(), hidden)
    assert (names, status) == (["p"], 1)
    assert f"{hidden['kind']} x is left out: its pods cannot be counted" in said
    assert strictly(hidden)[:2] == ([], 1)


@pytest.mark.parametrize(
    "blueprint",
    [
        custom("trainer.kubeflow.org", "ClusterTrainingRuntime", template=TEMPLATE),
        custom("kyverno.io", "ClusterPolicy", rules=[{"validate": {"pattern": TEMPLATE}}]),
        custom("kueue.x-k8s.io", "Workload", podSets=[{"template": TEMPLATE}]),
        custom("cert-manager.io", "Certificate", secretName="s"),
    ],
    ids=lambda each: each["kind"],
)
def test_what_starts_no_pods_is_named_and_gives_none(blueprint):
    names, status, said = strictly(pod(), blueprint)
    assert (names, status, f"{blueprint['kind']} x" in said) == (["p"], 0, True)


def test_a_misspelled_kind_is_not_taken_for_another_projects():
    with pytest.raises(ConfigError, match="Kubernetes has no kind Deploymnet"):
        planned([replicated(1, pod()) | {"kind": "Deploymnet"}])


def test_pods_that_are_guessed_from_an_unknown_kind_are_said_to_be():
    search = custom("k8s.elastic.co", "Search", nodeSets=[{"count": 3, "podTemplate": TEMPLATE}])
    assert "Search x is of an unknown kind, and is taken to start 3 pods" in strictly(search)[2]


def test_a_ray_group_counts_as_at_least_its_minimum_and_may_have_empty_metadata():
    group = counted(0, groupName="g", minReplicas=2) | {"template": TEMPLATE | {"metadata": None}}
    assert strictly(custom("ray.io", "RayCluster", workerGroupSpecs=[group])) == (
        ["x-0", "x-1"],
        0,
        "",
    )


def test_the_work_grows_linearly_with_pods_and_devices(tmp_path):
    def calls(count):
        config = tmp_path / "inventory.yaml"
        resources = [{"name": "example.com/slot", "count": count}]
        head = {"apiVersion": "bayplan.dev/v1alpha1", "kind": "Inventory"}
        config.write_text(json.dumps(head | {"resources": resources}))
        manifest = replicated(count, pod(cpu="1m", limits={"memory": "1Mi", "example.com/slot": 1}))
        with cProfile.Profile() as profile:
            found = planned([manifest], "--config", config)
        assert len({each["containers"][0]["devices"][0]["id"] for each in found.values()}) == count
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # Imports.
    assert calls(200) < 4.2 * calls(50)


def claim_and_pod(**exactly):
    asked = request("gpu", "gpu.example.com")
    asked["exactly"] |= exactly
    return [claim_template("t", asked), claiming("p", "t")]


def plan_with(tmp_path, manifests, keys=""):
    resource = f"name: example.com/gpu, expose: dra, count: 2{keys}"
    (config := tmp_path / "inventory.yaml").write_text(inventory_text(resource))
    options = "--sysroot", "example", "--config", config, "--strict"
    return invoke("plan", "-f", "-", *options, stdin=yaml.safe_dump_all(manifests))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("count", "cuont"),
        ("count", "counts"),
        ("selectors", "selector"),
        ("constraints", "constraint"),
        ("exactly", "exatcly"),
    ],
)
def test_a_near_miss_of_a_claims_key_is_an_error(tmp_path, right, wrong):
    text = yaml.safe_dump_all(claim_and_pod(selectors=[])).replace(f"{right}:", f"{wrong}:")
    with pytest.raises(ConfigError, match=f"there is no '{wrong}' here; did you mean {right}"):
        plan_with(tmp_path, yaml.safe_load_all(text))


def test_a_selector_that_cannot_be_tried_here_is_no_refusal(tmp_path):
    selector = {"cel": {"expression": "cel.bind(a, device.driver, a != '')"}}
    done = plan_with(tmp_path, claim_and_pod(selectors=[selector]))
    assert (done.exit_code, "refused" in done.output) == (1, False)
    assert "cannot tell" in done.output


def test_a_resource_that_needs_a_claim_is_not_given_for_a_limit(tmp_path):
    done = plan_with(tmp_path, [pod(limits={"example.com/gpu": 1})], ", extendedResource: false")
    assert "refused: p" in done.output


GPU = request("gpu", "gpu.example.com")
ALL = {"name": "gpu", "deviceClassName": "gpu.example.com", "allocationMode": "All"}
SAME_ID = {"matchAttribute": "devices.bayplan.dev/id"}


@pytest.mark.parametrize(
    ("requests", "constraints", "why"),
    [
        ([GPU, GPU], [], "two requests are called gpu"),
        ([{"name": "a", "firstAvailable": [ALL, ALL]}], [], "two requests are called a/gpu"),
        ([GPU], [SAME_ID | {"requests": ["gpus"]}], "a constraint names gpus, which is no request"),
        ([{"name": "a", "firstAvailable": [ALL | {"count": 1}]}], [], "takes no count"),
        ([GPU | {"exactly": GPU["exactly"] | {"allocationMode": "All"}}], [], "takes no count"),
        ([GPU | {"exactly": GPU["exactly"] | {"allocationMode": "all"}}], [], "ExactCount or All"),
        ([request("gpu", "gpu.example.com", -1)], [], "count"),
    ],
)
def test_a_claim_that_the_api_server_would_reject_is_an_error(tmp_path, requests, constraints, why):
    template = claim_template("t", *requests, constraints=constraints)
    with pytest.raises(ConfigError, match=f"ResourceClaimTemplate t: .*{why}"):
        plan_with(tmp_path, [template, claiming("p", "t")])


def test_a_constraint_may_name_a_request_or_one_of_its_choices(tmp_path):
    one = {"name": "one", "deviceClassName": "gpu.example.com", "count": 0}  # 0 stands for 1.
    constraints = [SAME_ID | {"requests": ["a", "a/one"]}]
    asked = {"name": "a", "firstAvailable": [one, ALL]}
    template = claim_template("t", asked, constraints=constraints)
    assert plan_with(tmp_path, [template, claiming("p", "t")]).exit_code == 0
