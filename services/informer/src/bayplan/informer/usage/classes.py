"""Koordinator's classes of pods."""

from bayplan.common.kube.objects import Pod
from bayplan.informer.objects import QOS_LABEL

PROD = "koord-prod"
PRIORITY_LABEL = "koordinator.sh/priority-class"
_QOS_CLASSES = ("LSE", "LSR", "LS", "BE", "SYSTEM")
_QOS_OF = {"Guaranteed": "LSR", "Burstable": "LS", "BestEffort": "BE"}
_PRIORITY_BY_THOUSAND = {9: PROD, 7: "koord-mid", 5: "koord-batch", 3: "koord-free"}


def qos_of(pod: Pod) -> str:
    labelled = pod.metadata.labels.get(QOS_LABEL, "")
    return labelled if labelled in _QOS_CLASSES else _QOS_OF[pod.qos_class]


def priority_of(pod: Pod) -> str:
    labelled = pod.metadata.labels.get(PRIORITY_LABEL, "")
    if labelled in _PRIORITY_BY_THOUSAND.values():
        return labelled
    by_default = "koord-batch" if qos_of(pod) == "BE" else PROD
    return _PRIORITY_BY_THOUSAND.get((pod.spec.priority or 0) // 1000, by_default)
