"""Finds the pods that wait for bayplan's hardware, or that kubelet refused for it. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

import msgspec

from bayplan.cli.cluster.facts import ClusterFacts
from bayplan.cli.cluster.fits import schedulers_refusal
from bayplan.cli.nodes.attention import Item
from bayplan.cli.nodes.figures import physical_devices
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.output import some
from bayplan.common.kube.client import Json
from bayplan.common.kube.objects import Key, Pod
from bayplan.dra.classes import IMPLICIT_RESOURCE
from bayplan.node.claims import claim_names, claims_by_entry
from bayplan.placement.grants import CLAIMS_DRIVER
from bayplan.scheduling import Lack, NewPod, Node, NodeRules, Scheduler, pod_requests

PATIENCE_SECONDS = 30


class StuckPods:
    """The cluster's pods that want bayplan's hardware and do not run."""

    def __init__(
        self,
        scheduler: Scheduler,
        places: Mapping[str, Node],
        reports: Sequence[NodeReports],
        facts: ClusterFacts,
    ) -> None:
        self._scheduler, self._places, self._facts = scheduler, places, facts
        self._reports = {node.name: node for node in reports}
        self._resources = {each.resource for each in facts.snapshot.classes.values()} - {""}
        for door in (door for node in reports for door in (node.plugin, node.dra)):
            self._resources.update(door.unmatched, (each.resource for each in door.devices))
        self._claims = {claim.key: claim for claim in facts.snapshot.claims}
        self._obstacles: dict[bytes, str | None] = {}
        self.items: list[Item] = [*self._failed()]
        queues = defaultdict(list)
        for since, pod, spec in sorted(self._pending(), key=lambda each: (each[0], each[1].key)):
            new, name = self._new_pod(pod, spec), "/".join(pod.key)
            if facts.time - since < PATIENCE_SECONDS or not (wanted := self._wanted(new)):
                continue
            if why := self._unprepared(new) if pod.spec.node_name else self._obstacle(new):
                self.items.append(Item("pod-waiting", pod.spec.node_name, why, name))
            elif why is not None:
                queues[wanted].append(name)
        self.queues = dict(sorted(queues.items()))
        """By resources: the pods that wait only for others to let go of them, the oldest first."""

    def _failed(self) -> Iterator[Item]:
        for pod in msgspec.convert(self._facts.failed_pods, list[Pod]):
            refused = pod.status.reason.startswith(("UnexpectedAdmissionError", "OutOf"))
            said = pod.status.reason + pod.status.message
            own = [name for name in pod_requests(pod) if name in self._resources and name in said]
            if refused and own and not pod.metadata.deletion_timestamp:
                advice = "delete it" if pod.controller else "nothing replaces it, so create it anew"
                message = f"kubelet refused it, since {some(own)} was not to be had; {advice}"
                yield Item("pod-failed", pod.spec.node_name, message, "/".join(pod.key))

    def _pending(self) -> Iterator[tuple[float, Pod, Json]]:
        """Each with the time at which the scheduler bound it, or first could not."""
        for found in self._facts.pending_pods:
            pod = msgspec.convert(found, Pod)
            for each in found["status"].get("conditions", ()):
                is_gated = each.get("reason") == "SchedulingGated"
                if each["type"] == "PodScheduled" and not (
                    is_gated or pod.metadata.deletion_timestamp
                ):
                    since = each.get("lastTransitionTime") or found["metadata"]["creationTimestamp"]
                    yield datetime.fromisoformat(since).timestamp(), pod, found["spec"]

    def _new_pod(self, pod: Pod, spec: Json) -> NewPod:
        keys = {e: Key(pod.metadata.namespace, name) for e, name in claims_by_entry(pod).items()}
        claims = {entry: self._claims[key] for entry, key in keys.items() if key in self._claims}
        return NewPod(pod, claims, msgspec.convert(spec, NodeRules))

    def _wanted(self, new: NewPod) -> tuple[str, ...]:
        """Which of bayplan's resources it asks for. Claimed CPUs are "cpu"."""
        classes = {each.device_class_name for each in new.claimed}
        classes |= {name.removeprefix(IMPLICIT_RESOURCE) for name in new.requests}
        known = self._facts.snapshot.classes
        names = {*new.requests, *(known[name].resource for name in classes if name in known)}
        return (*["cpu"] * (CLAIMS_DRIVER in classes), *sorted(names.intersection(self._resources)))

    def _unprepared(self, new: NewPod) -> str | None:
        """For a pod that has its node: whether the DRA driver still owes it a device."""
        node = self._reports.get(new.pod.spec.node_name)
        if not node or node.ready is False or new.pod.started:
            return None
        report = node.dra
        prepared, namespace = {each.uid for each in report.claims}, new.pod.metadata.namespace
        claims = (self._claims.get(Key(namespace, name)) for name in claim_names(new.pod))
        for claim in filter(None, claims):
            ours = any(result.driver == report.driver for result in claim.results)
            if ours and claim.metadata.uid not in prepared:
                return f"its claim {claim.metadata.name} is not prepared; its Events say why"
        return None

    def _obstacle(self, new: NewPod) -> str | None:
        """Why waiting will not help. Empty if it will, and None if hardware is not the cause."""
        claims = [(c.spec, c.status.allocation) for c in filter(None, new.claims.values())]
        rules = msgspec.structs.replace(new.rules, volumes=(), containers=())
        alike = msgspec.json.encode([str(new.requests), claims, rules])
        if alike not in self._obstacles:
            self._obstacles[alike] = self._try_everywhere(new)
        return self._obstacles[alike]

    def _try_everywhere(self, new: NewPod) -> str | None:
        lacking: list[tuple[str, Sequence[Lack]]] = []
        is_busy = False
        for name, node in self._places.items():
            verdict = self._scheduler.fit(new, node)
            if any(lack.kind == "node" for lack in verdict.lacks):
                continue
            if not (lacks := self._of_hardware(verdict.lacks)):
                return None if verdict.lacks else _disagreement(new.pod, name)
            idle = self._scheduler.idle.fit(new, replace(node, pods=[])).lacks
            lasting = [each for each in self._of_hardware(idle) if not self._returns(each, name)]
            is_busy |= not lasting
            lacking.append((name, lasting or lacks))
        if is_busy:
            return ""
        if not lacking:
            return "none of the nodes that it may run on is Ready and open to it"
        name, nearest = max(lacking, key=lambda each: sum(lack.total for lack in each[1]))
        why = "; ".join(dict.fromkeys(lack.message for lack in nearest))
        return f"no node could take it, even with nothing held; nearest is {name}: {why}"

    def _returns(self, lack: Lack, node: str) -> bool:
        """Whether enough comes back from holders of what an edit dropped, which no slice shows."""
        own = [d for d in physical_devices(self._reports[node]) if d.resource == lack.resource]
        ruled = {d.readable_id for d in lack.tainted if any(taint.rule for taint in d.taints)}
        usable = [d for d in own if d.withheld or not (d.fault or d.cordoned or d.id in ruled)]
        hidden = sum(d.replicas if d.withheld else d.taken for d in usable)
        return 0 < lack.needed <= min(lack.free + hidden, sum(d.replicas for d in usable))

    def _of_hardware(self, lacks: Sequence[Lack]) -> list[Lack]:
        return [
            each
            for each in lacks
            if each.by_dra or each.kind in ("class", "claim") or each.resource in self._resources
        ]


def _disagreement(pod: Pod, node: str) -> str | None:
    """For a pod that seems to fit: the scheduler's words, if it could not allocate its devices."""
    said = schedulers_refusal(pod) or ""
    why = f"{node} has the hardware for it, but the scheduler last said: {said}"
    return why if "allocate" in said else None
