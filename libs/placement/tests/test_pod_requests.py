import msgspec
import pytest

from bayplan.common.kube.objects import Pod
from bayplan.placement import DeviceLocality, pod_request
from bayplan.placement.kubernetes import EXCLUSIVE_CPUS_ANNOTATION


def container(name="main", cpu="2", **fields):
    return {"name": name, "resources": {"limits": {"cpu": cpu, "memory": "1Gi"}}, **fields}


def pod(*containers, annotations=None, **spec):
    data = {
        "metadata": {"annotations": annotations or {}},
        "spec": {"containers": containers} | spec,
    }
    return msgspec.convert(data, Pod)


@pytest.mark.parametrize(
    ("cpu", "count"), [("2", 2), (2, 2), (2.0, 2), ("2000m", 2), ("1500m", 0), (0.5, 0)]
)
def test_only_whole_numbers_of_cpus_are_exclusive(cpu, count):
    [request] = pod_request(pod(container(cpu=cpu))).containers
    assert (request.cpus, request.memory) == (count, {"memory": 1 << 30})


@pytest.mark.parametrize(
    ("subject", "mode", "why"),
    [
        (pod(container(), {"name": "bare"}), "all", "the pod is Burstable, not Guaranteed"),
        (pod(container()), "annotated", "does not have the annotation"),
        (pod(container(), annotations={EXCLUSIVE_CPUS_ANNOTATION: "true"}), "observe", "observes"),
        (pod(container(), resources=container()["resources"]), "all", "pod-level resources"),
    ],
)
def test_a_pod_that_gets_nothing_is_told_why(subject, mode, why):
    request = pod_request(subject, mode=mode).containers[0]
    assert (request.cpus, request.memory) == (0, {})
    assert why in request.why_shared


def test_a_pod_asks_by_annotation():
    annotations = {EXCLUSIVE_CPUS_ANNOTATION: "true", "bayplan.dev/topology-policy": "restricted"}
    request = pod_request(pod(container(), annotations=annotations), mode="annotated")
    assert (request.containers[0].cpus, request.topology_policy) == (2, "restricted")


def test_containers_come_in_starting_order_with_their_devices():
    gpu = DeviceLocality("example.com/gpu", (1,))
    early = [container("sidecar", restartPolicy="Always"), container("init")]
    request = pod_request(pod(container(), initContainers=early), devices={"main": [gpu]})
    assert [(c.name, c.init, c.devices) for c in request.containers] == [
        ("sidecar", False, ()),
        ("init", True, ()),
        ("main", False, (gpu,)),
    ]
