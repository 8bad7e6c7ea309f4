"""Rounds of overlapping faults. After each round, every view must agree again in time."""

import os
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from random import Random

from bayplan.sandbox import boot
from bayplan.sandbox.options import PATIENCE
from chaos.checker import Checker, disagreements, running_containers
from chaos.faults import FAULTS, KUBERNETES
from chaos.stage import CLAIMED, KINDS, PLUGGED, PODS, churn, new_pod
from testkit.waiting import wait_for

SETTLE_SECONDS = 10
MOST_AT_ONCE = 8


@dataclass
class Outcome:
    faults: Counter = field(default_factory=Counter)
    settle_seconds: list = field(default_factory=list)
    containers: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)


def rounds(random, count):
    """Dealt from shuffled decks, so that even a short run has every kind of fault."""
    deck = []
    while count:
        if len(deck) < MOST_AT_ONCE:
            deck += random.sample(sorted(FAULTS), len(FAULTS))
        chosen, touched, size = [], set(), min(count, random.randint(2, MOST_AT_ONCE))
        for name in list(deck):
            if len(chosen) < size and not FAULTS[name][1] & touched:
                touched |= FAULTS[name][1]
                chosen.append(name)
                deck.remove(name)
        count -= len(chosen)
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


def run(node, *, seed, count, say=print, settle_within=SETTLE_SECONDS):
    """The seed fixes the faults and their order. Stops at the first round with a violation."""
    checker, outcome, pods = Checker(node), Outcome(), Random(seed)
    for kind in KINDS:
        node.run_pod(new_pod(kind))
    with repeating(lambda: outcome.violations.extend(checker.violations()), 0.2):
        for number, names in enumerate(rounds(Random(seed), count)):
            touched = set().union(*(FAULTS[name][1] for name in names))
            checker.orm_away = bool(touched & {"orm", "containerd"})
            with repeating(lambda: churn(node, pods), 0.5):
                _strike(node, names, Random(f"{seed}/{number}"))
            seconds, left = _settle(node, settle_within)
            checker.close_window()
            outcome.faults.update(names)
            outcome.settle_seconds.append(seconds)
            outcome.violations += [f"after {seconds:.0f} s, {each}" for each in left]
            if "apiserver" in touched:
                _reset_back_off(node)
            outcome.violations += _pods_still_start(node)
            say(
                f"{outcome.faults.total():4} faults {len(checker.seen):4} containers  "
                f"agreed in {seconds:4.1f} s  {'; '.join(names)}"
            )
            if outcome.violations:
                break
        else:
            outcome.violations += leaks(node)
    outcome.containers.update(container.kind for container in checker.seen.values())
    outcome.violations = list(dict.fromkeys(outcome.violations))
    return outcome


def _strike(node, names, random):
    # These pauses are the schedule itself: how long each fault lasts.
    with ExitStack() as faults:
        for name in names:
            time.sleep(random.uniform(0, 0.4))
            faults.enter_context(FAULTS[name][0](node, random))
        time.sleep(random.uniform(0.3, 2.5))
    # A restart of one of Kubernetes' own daemons lasts until it answers.
    for name in KUBERNETES:
        boot.wait_for_daemon(node, name)


def _settle(node, within):
    """Seconds until a reading that agreed was over, and what still differs if none did."""
    healed = time.monotonic()
    while True:
        left = disagreements(node)
        seconds = time.monotonic() - healed
        if seconds > within * PATIENCE:
            return seconds, left or ["the views have only just agreed"]
        if not left:
            return seconds, left
        time.sleep(0.3)


def _reset_back_off(node):
    """After outages in quick succession these would wait up to a minute, and no pod would move."""
    for name in ("scheduler", "controller-manager", "kubelet"):
        boot.restart(node, name)


def _pods_still_start(node):
    """Keeps the next round from striking a node where nothing runs, or nothing is seen."""
    name = node.create_pod(new_pod("shared"))["metadata"]["name"]
    try:
        wait_for(lambda: name in {c.pod for c in running_containers(node)}, within=90 * PATIENCE)
    except AssertionError:
        return [f"a new pod does not start: {node.read_pod(name)['status']}"]
    node.cluster.call("DELETE", f"{PODS}/{name}")
    return []


def leaks(node):
    """With every pod gone, nothing may be left, and new pods must be able to have it all."""
    listed = node.cluster.read(PODS)["items"]
    node.delete_pods(*(pod["metadata"]["name"] for pod in listed))
    try:
        wait_for(lambda: not _claim_specs(node), within=75)
    except AssertionError:
        return [f"CDI specs of ended claims are left: {_claim_specs(node)}"]
    kinds = ["plugged"] * len(PLUGGED) + ["claimed"] * len(CLAIMED) + ["shared"]
    try:
        for name in [node.create_pod(new_pod(kind))["metadata"]["name"] for kind in kinds]:
            node.wait_running(name)
        if any(each.cpus != os.sched_getaffinity(0) for each in running_containers(node)):
            return ["a CPU that no pod holds is missing from the shared pool"]
        node.run_pod(new_pod("pinned"))
    except AssertionError as error:
        return [f"a new pod cannot have what no pod holds: {error}"]
    if not any(each.exclusive for each in running_containers(node)):
        return ["a new Guaranteed pod got no exclusive CPU"]
    return []


def _claim_specs(node):
    return [path.name for path in node.path("/run/cdi").glob("*") if "claimed" in path.read_text()]
