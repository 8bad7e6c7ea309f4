"""Rounds of overlapping faults. After each round, every view must agree again."""

import json
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from random import Random

from bayplan.sandbox import boot
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.options import PATIENCE
from chaos import ending
from chaos.checker import Checker, Evictions
from chaos.faults import FAULTS, KUBERNETES, possible_nodes
from chaos.stage import DEPLOYED_KINDS, KINDS, PODS, STATE, churn, new_pod
from chaos.views import differing_views, unready

MOST_AT_ONCE = 16
GIVE_UP_SECONDS = 100 * PATIENCE
"""Kubelet's longest wait before it tries a pod again is 90 s."""
ROUNDS_OF_A_DEPLOYMENT = 15
"""Eviction's back-off doubles each time, so an old Deployment would hardly be evicted at all."""
RESTARTS = """\
Restarted: what a fault stopped, and a process that exits, after half a second as under systemd.
Nothing else is restarted, neither of bayplan nor of Kubernetes."""


@dataclass
class Outcome:
    faults: Counter = field(default_factory=Counter)
    seconds: float = 0
    """Spent in rounds."""
    settle_seconds: list = field(default_factory=list)
    containers: Counter = field(default_factory=Counter)
    evictions: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)


def rounds(random, count, node_names, kinds=tuple(FAULTS)):
    """Each is a list of faults with their nodes. The first deck has every kind of fault once."""
    deck = random.sample(kinds, len(kinds))
    cards = [name for name in kinds for _ in range(FAULTS[name].cards)]
    if count > len(deck):
        deck += random.sample(cards, len(cards))
    while count:
        chosen, taken = [], set()
        size = min(count, random.randint(MOST_AT_ONCE // 2, MOST_AT_ONCE))
        for name in deck[: 2 * MOST_AT_ONCE]:
            claims = {node: FAULTS[name].claims(node) for node in possible_nodes(name, node_names)}
            free = [node for node, wanted in claims.items() if not wanted & taken]
            if free and len(chosen) < size:
                chosen.append((name, node := random.choice(free)))
                taken |= claims[node]
                deck.remove(name)
        count -= len(chosen)
        if len(deck) < min(count, 2 * MOST_AT_ONCE):
            deck += random.sample(cards, len(cards))
        yield chosen


@contextmanager
def repeating(step, every):
    """Run `step` in a thread until the block is left. An error in it is raised here."""
    done, errors = threading.Event(), []

    def loop():
        try:
            while not done.wait(every):
                step()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    if errors:
        raise errors[0]


def run(
    stage, *, seed, count, kinds=tuple(FAULTS), minutes=float("inf"), keep_going=False, say=print
):
    """The seed fixes the faults, their order and their nodes. A violation ends the run."""
    checker, evictions, outcome = Checker(stage), Evictions(stage), Outcome()
    pods = Random(seed)

    def tell(text):
        stage.note(text)
        say(f"{time.strftime('%T')} {text}")

    def note(violations):
        if new := [each for each in violations if each not in outcome.violations]:
            outcome.violations += new
            tell("; ".join(f"VIOLATION: {each}" for each in new))
            _keep_evidence(stage, f"violation-{len(outcome.violations)}")

    for name in [stage.cluster.create_pod(new_pod(kind))["metadata"]["name"] for kind in KINDS]:
        stage.cluster.wait_running(name, within=120)
    began = time.monotonic()
    schedule = rounds(Random(seed), count, [node.name for node in stage.nodes], kinds)
    with repeating(lambda: note(checker.violations()), 0.2):
        with repeating(lambda: note(evictions.violations()), 1):
            for number, targets in enumerate(schedule):
                if number % ROUNDS_OF_A_DEPLOYMENT == 0:
                    stage.deploy(DEPLOYED_KINDS)
                tell("; ".join(f"{name} ({node})" for name, node in targets))
                with repeating(lambda: churn(stage, pods), 0.4):
                    _strike(checker, targets, f"{seed}/{number}")
                seconds, left = _settle(checker)
                note(left)
                for name, _ in targets:
                    outcome.faults[name] += 1
                    if undo := FAULTS[name].undo:
                        undo(stage)
                outcome.settle_seconds.append(seconds)
                outcome.seconds = time.monotonic() - began
                tell(
                    f"  agreed in {seconds:.1f} s; so far "
                    f"{outcome.faults.total()} faults and {len(checker.seen)} containers"
                )
                if (outcome.violations and not keep_going) or outcome.seconds > 60 * minutes:
                    break
        if keep_going or not outcome.violations:
            note(ending.needless_evictions(stage))
            note(ending.leaks(stage))
    outcome.containers.update(container.kind for container in checker.seen.values())
    for (name, _), times in evictions.times.items():
        outcome.evictions[name.partition("-")[0]] += len(times)
    return outcome


def _strike(checker, targets, seed):
    """Returns when every fault is over. Each begins at its own moment in the first two seconds."""
    stage = checker.stage

    def strike(name, node):
        random = Random(f"{seed}/{name}/{node}")
        time.sleep(random.uniform(0, 2))
        stage.note(f"{node}: {name} begins")
        checker.struck |= {(node, each) for each in FAULTS[name].touches}
        FAULTS[name].strike(stage, stage.cluster.on(node), random)
        stage.note(f"{node}: {name} ends")

    with ThreadPoolExecutor(len(targets)) as threads:
        for each in [threads.submit(strike, *target) for target in targets]:
            each.result()
    # A restart of one of Kubernetes' own daemons lasts until it answers.
    for name, node in targets:
        for daemon in FAULTS[name].touches.intersection(KUBERNETES):
            boot.wait_for_daemon(stage.cluster.on(node), daemon)


def _settle(checker):
    """Seconds until every service was ready and the views agreed, and what is left if never.

    A new pod must also start on each node. Otherwise the next round could strike a node on which
    nothing runs, or nothing is seen.
    """
    stage, healed = checker.stage, time.monotonic()
    probes = [new_pod("shared", node.name) for node in stage.nodes]
    for each in probes:
        each["metadata"]["labels"] = {"probe": "true"}
    names = {stage.cluster.create_pod(each)["metadata"]["name"] for each in probes}

    def unstarted():
        started = {each.pod for each in list(checker.seen.values())}
        return [f"{name} does not start" for name in names - started]

    def outlasting(complaints):
        deadline, said = time.monotonic() + GIVE_UP_SECONDS, None
        while (left := complaints()) and time.monotonic() < deadline:
            if left != said:
                stage.note(f"waiting: {'; '.join(said := left)}")
            time.sleep(0.4)
        return [f"after {GIVE_UP_SECONDS:.0f} s, {each}" for each in left]

    left = outlasting(lambda: unready(stage)) or outlasting(lambda: differing_views(checker))
    seconds = time.monotonic() - healed
    checker.close_window()
    left += outlasting(unstarted)
    stage.cluster.cluster.call("DELETE", f"{PODS}?labelSelector=probe")
    return seconds, left


def _keep_evidence(stage, name):
    """The cluster's objects and the services' files, as they are now, beside the logs."""
    folder = stage.logs / name
    folder.mkdir(exist_ok=True)
    paths = [PODS, "/api/v1/events", "/apis/resource.k8s.io/v1/resourceslices"]
    for path in [*paths, "/apis/resource.k8s.io/v1/resourceclaims"]:
        found = stage.cluster.cluster.read(path)
        (folder / f"{path.rpartition('/')[2]}.json").write_text(json.dumps(found, indent=1))
    for node in stage.nodes:
        for inside, copy in ((STATE, "state"), ("/run/cdi", "cdi")):
            with suppress(SandboxError, OSError):  # The node is down, or a file has just gone.
                shutil.copytree(node.path(inside), folder / node.name / copy)
