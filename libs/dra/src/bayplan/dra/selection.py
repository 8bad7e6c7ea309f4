"""Taints, tolerations and node selectors, which pods and claims write alike. No I/O."""

from collections.abc import Iterable, Mapping

from bayplan.common.kube.objects import Fields


class Taint(Fields, frozen=True):
    """Keeps pods off a node, or claims off a device, unless they tolerate it."""

    key: str = ""
    value: str = ""
    effect: str = ""
    rule: str = ""
    """The DeviceTaintRule that it comes from, if any."""

    def __str__(self) -> str:
        return f"{self.key}:{self.effect}" + f" (DeviceTaintRule {self.rule})" * bool(self.rule)


class Toleration(Fields, frozen=True):
    """Lets a pod or a request disregard the taints that it matches."""

    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        same_value = self.operator == "Exists" or self.value == taint.value
        return self.key in ("", taint.key) and self.effect in ("", taint.effect) and same_value


def untolerated(taints: Iterable[Taint], tolerations: Iterable[Toleration]) -> list[Taint]:
    binding = (taint for taint in taints if taint.effect in ("NoSchedule", "NoExecute"))
    return [taint for taint in binding if not any(each.tolerates(taint) for each in tolerations)]


class _Requirement(Fields, frozen=True):
    key: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()

    def holds(self, facts: Mapping[str, str]) -> bool:
        found = facts.get(self.key)
        if self.operator in ("In", "NotIn"):
            return (found in self.values) == (self.operator == "In")
        if self.operator in ("Exists", "DoesNotExist"):
            return (found is not None) == (self.operator == "Exists")
        try:
            return (int(found or "") - int(self.values[0])) * {"Gt": 1, "Lt": -1}[self.operator] > 0
        except (ValueError, LookupError):
            return False


class _Term(Fields, frozen=True):
    match_expressions: tuple[_Requirement, ...] = ()
    match_fields: tuple[_Requirement, ...] = ()


class NodeSelector(Fields, frozen=True):
    """Selects the nodes that meet every requirement of any one term."""

    node_selector_terms: tuple[_Term, ...] = ()

    @classmethod
    def of_node(cls, name: str) -> "NodeSelector":
        return cls((_Term(match_fields=(_Requirement("metadata.name", "In", (name,)),)),))

    def selects(self, name: str, labels: Mapping[str, str]) -> bool:
        return any(
            (term.match_expressions or term.match_fields)
            and all(each.holds(labels) for each in term.match_expressions)
            and all(each.holds({"metadata.name": name}) for each in term.match_fields)
            for term in self.node_selector_terms
        )
