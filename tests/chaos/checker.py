"""The rules that hold at every moment. Nothing here asks bayplan."""

import time
from collections import defaultdict
from itertools import combinations

from chaos import cards
from chaos.containers import allocated_by_kubelet, running_containers
from chaos.stage import CPU_KINDS, RESOURCE_OF, is_deployed
from chaos.sticks import TWIN
from testkit.sandbox import RUNTIME_DAEMON

LOOP_EVICTIONS, LOOP_SECONDS = 5, 40
"""More than eviction's back-off allows, even if its checkpoint is damaged once on the way."""


class Checker:
    def __init__(self, stage):
        self.stage = stage
        self.struck = set()
        """The node and the daemon of each fault that has begun in this round."""
        self.seen = {}
        self.own_stick = {}
        """By pod: those that it may have been given, going by the numbers of its containers."""
        self._excused = set()
        """The pods that may share an exclusive CPU until the round has been judged."""

    def violations(self):
        containers = running_containers(*self.stage.nodes)
        found = list(cards.violations(containers))
        for now in containers:
            before = self.seen.get(now.id)
            if not before:
                self.stage.note(f"{now.node}: {now}")
                found += self._wrong_stick(now)
                if self._may_start_unconfined(now):
                    self._excused.add(now.pod_uid)
            elif before.exclusive and before.cpus != now.cpus:
                found.append(f"{now.pod} lost its CPUs: {set(before.cpus)} became {set(now.cpus)}")
            if len(now.minors) != (now.kind in RESOURCE_OF):
                found.append(f"{now.pod} has the device numbers {set(now.minors)}")
            if now.wired != (now.kind == "wired"):
                found.append(
                    f"{now.pod} runs {'with an' if now.wired else 'without its'} interface"
                )
            self.seen[now.id] = now
        for a, b in combinations(sorted(containers, key=lambda each: each.pod), 2):
            if a.node != b.node:
                continue
            if both := a.minors & b.minors:
                found.append(f"{a.pod} and {b.pod} both reach device number {set(both)}")
            both = a.exclusive & b.cpus | b.exclusive & a.cpus
            if both and not {a.pod_uid, b.pod_uid} & self._excused:
                found.append(f"{a.pod} and {b.pod} both run on exclusive CPU {set(both)}")
        return found

    def _may_start_unconfined(self, new):
        """No slice confines a new Guaranteed pod while the ORM is away, nor any pod at boot."""
        struck = {each for node, each in self.struck if node == new.node}
        is_first = all(each.pod_uid != new.pod_uid for each in self.seen.values())
        is_new_and_guaranteed = is_first and new.kind in CPU_KINDS
        return "power" in struck or (
            is_new_and_guaranteed and bool(struck & {"orm", RUNTIME_DAEMON})
        )

    def _wrong_stick(self, new):
        """It must start on the stick that its pod was given."""
        sticks = self.stage.sticks[new.node]
        for minor in new.minors:
            resource = RESOURCE_OF[new.kind]
            fitting = {name for name in sticks.names if name.startswith(resource)}
            fitting = self.own_stick.get(new.pod, fitting)
            if resource == "plugged":
                # A restarted kubelet allocates anew for a pod whose refusal it could not report.
                fitting = allocated_by_kubelet(new) or fitting
            there = sticks.at(minor, since=new.created)
            # A pod that had no container before a twin came may be given that, under the same id.
            earlier = [each.created for each in self.seen.values() if each.pod == new.pod]
            first = min(earlier, default=new.created)
            twins = {each for each in there if each.endswith(TWIN)}
            allowed = {each.removesuffix(TWIN) for each in twins if sticks.plugged_at[each] < first}
            if own := fitting & (there | allowed):
                self.own_stick[new.pod] = own
            else:
                names = " or ".join(sorted(there)) or "a number that no stick has"
                yield f"{new.pod} started on {names}, which is not its own"

    def close_window(self):
        """The services are back and have resynchronised: nothing is excused any more."""
        self.struck = set()
        self._excused.clear()


class Evictions:
    """Counts the Deployments' pods that are deleted. The harness deletes none that count."""

    def __init__(self, stage):
        self.stage = stage
        self.times = defaultdict(list)
        """By Deployment and node."""
        self._living = {}

    def violations(self):
        if (pods := self.stage.pods()) is None:
            return []
        # Kubelet's own refusal, after a reboot, is no eviction.
        failed = {p["metadata"]["uid"] for p in pods if p["status"].get("reason")}
        living = {
            each["metadata"]["uid"]: (each["metadata"]["labels"]["app"], node)
            for each in filter(is_deployed, pods)
            if (node := each["spec"].get("nodeName"))
            and "deletionTimestamp" not in each["metadata"]
            and each["metadata"]["uid"] not in failed
        }
        for uid in self._living.keys() - living.keys() - failed:
            name, node = self._living[uid]
            if name in self.stage.deployments:
                self.stage.note(f"{node}: a pod of {name} was evicted")
                self.times[name, node].append(time.monotonic())
        self._living = living
        return [
            f"{name} is evicted in a loop on {node}"
            for (name, node), times in self.times.items()
            if sum(time.monotonic() - each < LOOP_SECONDS for each in times) >= LOOP_EVICTIONS
        ]
