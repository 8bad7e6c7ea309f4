"""The scheduler's checks that need no arithmetic: labels, node affinity and taints."""

from collections.abc import Iterator, Mapping, Sequence

from bayplan.cli.workloads.values import get, items, mapping, text, texts
from bayplan.common.documents import Value
from bayplan.common.kube.client import Json

_REQUIRED = ("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


def objections(pod_spec: Value, name: str, labels: Mapping[str, str], spec: Json) -> Iterator[str]:
    """Why the pod may not go to a node with this name, these labels and this Node spec."""
    if (named := text(get(pod_spec, "nodeName"))) not in ("", name):
        yield f"the pod's nodeName is {named}"
    for key, value in mapping(get(pod_spec, "nodeSelector")).items():
        if labels.get(key) != text(value):
            yield f"it lacks the label {key}={text(value)}"
    terms = items(get(pod_spec, *_REQUIRED, "nodeSelectorTerms"))
    if terms and not any(_matches(term, name, labels) for term in terms):
        yield "it does not match the pod's node affinity"
    tolerations = items(get(pod_spec, "tolerations"))
    if spec.get("unschedulable") and not any(_tolerates(each, _CORDON) for each in tolerations):
        yield "it is cordoned"
    for taint in spec.get("taints") or ():
        binding = taint["effect"] != "PreferNoSchedule" and taint["key"] != _CORDON["key"]
        if binding and not any(_tolerates(each, taint) for each in tolerations):
            yield f"the pod does not tolerate its taint {taint['key']}:{taint['effect']}"


def _matches(term: Value, name: str, labels: Mapping[str, str]) -> bool:
    parts = (("matchExpressions", labels), ("matchFields", {"metadata.name": name}))
    verdicts = [
        _holds(facts.get(text(get(r, "key"))), text(get(r, "operator")), texts(get(r, "values")))
        for key, facts in parts
        for r in items(get(term, key))
    ]
    return bool(verdicts) and all(verdicts)


def _holds(found: str | None, operator: str, values: Sequence[str]) -> bool:
    if operator in ("Gt", "Lt"):
        try:
            difference = int(found or "") - int(values[0])
        except (ValueError, IndexError):
            return False
        return difference > 0 if operator == "Gt" else difference < 0
    verdicts = {
        "In": found in values,
        "NotIn": found not in values,
        "Exists": found is not None,
        "DoesNotExist": found is None,
    }
    return verdicts.get(operator, False)


def _tolerates(toleration: Value, taint: Json) -> bool:
    key, effect, operator, value = (
        text(get(toleration, field)) for field in ("key", "effect", "operator", "value")
    )
    same_value = operator == "Exists" or value == taint.get("value", "")
    return key in ("", taint["key"]) and effect in ("", taint["effect"]) and same_value
