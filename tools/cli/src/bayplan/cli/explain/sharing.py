"""Why a pod that the ORM has not placed runs on shared CPUs, and what would change that."""

from bayplan.cli.explain.lookup import PodFacts
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.kube.objects import Pod
from bayplan.placement import pod_request
from bayplan.placement.grants import CLAIMS_DRIVER
from bayplan.placement.kubernetes import EXCLUSIVE_CPUS_ANNOTATION as ANNOTATION
from bayplan.placement.kubernetes import asks_for_exclusive_cpus
from bayplan.scheduling import pod_requests


def why_not_placed(facts: PodFacts, node: NodeReports) -> str:
    pod = facts.pod
    if pod.finished:
        return "it has finished, and holds nothing any more"
    if not node.name or node.unknown:
        return ""
    named = ANNOTATION in pod.metadata.annotations | pod.metadata.labels
    if pod.spec.containers and not (named or "cpu" in pod_requests(pod)):
        return ""
    mode = node.orm.mode
    if not mode:
        silent = (
            "on its node gives no report" if "orm" in node.stale else "does not run on its node"
        )
        return f"the ORM {silent}"
    if mode == "observe":
        return "the ORM only observes on its node"
    if not pod.spec.containers:
        return ""
    if lacks := _lacks(facts, mode):
        return f"it shares CPUs: {', and '.join(lacks)}"
    if pod.status.phase == "Pending":
        return "the ORM has not placed it yet"
    return "it shares CPUs: it started before the ORM placed such pods, and moves when it restarts"


def _lacks(facts: PodFacts, mode: str) -> list[str]:
    pod = facts.pod
    if mode == "claims":
        if any(each.device_class_name == CLAIMS_DRIVER for each in facts.new.claimed):
            return []
        return [f"in mode claims it takes a claim on {CLAIMS_DRIVER}, which `bayplan align` adds"]
    lacks = []
    if mode == "annotated" and not asks_for_exclusive_cpus(pod):
        lacks.append(f'it lacks the annotation {ANNOTATION}: "true"{_near_miss(pod)}')
    if pod.qos_class != "Guaranteed":
        lacks.append(f"exclusive ones are for Guaranteed pods, and it is {pod.qos_class}")
    elif pod.spec.resources and pod.spec.resources.requested:
        lacks.append("it sets pod-level resources, and such a pod gets no exclusive CPUs")
    elif not any(each.cpus for each in pod_request(pod).containers):
        lacks.append("it asks for no whole CPU")
    return lacks


def _near_miss(pod: Pod) -> str:
    if ANNOTATION in pod.metadata.annotations:
        return f' (it has the value "{pod.metadata.annotations[ANNOTATION][:20]}")'
    if ANNOTATION in pod.metadata.labels:
        return " (it has a label of that name)"
    if pod.controller:
        return " (it belongs in the workload's spec.template.metadata)"
    return ""
