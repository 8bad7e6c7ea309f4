"""Where the work is cut short, or something cannot be known, the answer is never that it fits."""

import msgspec
import pytest

from bayplan.common.kube.objects import AnyObject, Pod
from bayplan.dra.claims import ResourceClaim
from bayplan.dra.classes import DeviceClass
from bayplan.dra.slices import pools_of
from bayplan.dra.snapshot import Snapshot
from bayplan.scheduling import NewPod, Node, NodeRules, Scheduler

pytestmark = pytest.mark.timeout(60)


def scheduler(devices, counters=(), **snapshot):
    pool = {"name": "n", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "d", "pool": pool, "devices": devices, "sharedCounters": counters}
    classes = {"c": DeviceClass("c")}
    return Scheduler(Snapshot(pools=pools_of([AnyObject(spec=spec)]), classes=classes, **snapshot))


def claiming(*requests, rules=None, **devices):
    listed = [{"name": f"r{n}", "deviceClassName": "c"} | each for n, each in enumerate(requests)]
    claim = ResourceClaim.of({"devices": {"requests": listed, **devices}})
    return NewPod(Pod(), {"e": claim}, msgspec.convert(rules or {}, NodeRules))


def selecting(expression):
    return {"selectors": [{"cel": {"expression": expression}}]}


TEN = str(list(range(10)))


@pytest.mark.parametrize(
    "expression",
    [
        "".join(f"{TEN}.all(x{n}, " for n in range(30)) + "true" + ")" * 30,
        "".join(f"{TEN}.all // a comment\n(x{n}, " for n in range(30)) + "true" + ")" * 30,
        '["a"]' + ".map(x, x + x + x + x)" * 30 + ".size() > 0",
        "true && " * 5000 + "true",
        "cel.bind(a, 1, a == 1)",
        "device.driver",
    ],
    ids=["nested", "commented", "doubling", "long", "unsupported", "no boolean"],
)
def test_a_selector_that_cannot_be_tried_is_a_doubt(expression):
    verdict = scheduler([{"name": "a"}]).fit(claiming(selecting(expression)), Node("n"))
    assert (verdict.fits, verdict.allocations) == (None, None)
    assert "selector" in verdict.reason


def test_a_search_that_would_not_end_is_a_doubt_and_leaves_nothing_taken():
    """Twenty requests for different values, among nineteen values."""
    devices = [{"name": f"d{n}", "attributes": {"a": {"int": n % 19}}} for n in range(38)]
    asked = scheduler(devices)
    verdict = asked.fit(claiming(*[{}] * 20, constraints=[{"distinctAttribute": "d/a"}]), Node("n"))
    assert (verdict.fits, verdict.allocations) == (None, None)
    assert len(asked.free_devices(Node("n"), "c")) == 38


def numbered(count):
    return scheduler([{"name": f"d{n}", "attributes": {"n": {"int": n}}} for n in range(count)])


@pytest.mark.parametrize(("count", "fits"), [(3, True), (8, None)])
def test_a_fit_that_the_scheduler_would_time_out_before_is_a_doubt(count, fits):
    """It tries every choice with the first device before it leaves that to the next request."""
    new = claiming({"count": count}, selecting('device.attributes["d"].n == 0'))
    assert numbered(40).fit(new, Node("n")).fits is fits


def test_a_fallback_after_a_request_that_nearly_fits_is_a_doubt():
    choices = [{"name": f"s{n}", "deviceClassName": "c", "count": n} for n in (32, 1)]
    claim = ResourceClaim.of({"devices": {"requests": [{"name": "r", "firstAvailable": choices}]}})
    assert numbered(8).fit(NewPod(Pod(), {"e": claim}), Node("n")).fits is True
    assert numbered(31).fit(NewPod(Pod(), {"e": claim}), Node("n")).fits is None


def test_a_pod_that_lists_one_claim_twice_is_a_doubt():
    entries = [{"name": name, "resourceClaimName": "c"} for name in "ab"]
    pod = msgspec.convert({"spec": {"resourceClaims": entries}}, Pod)
    new = NewPod(pod, dict.fromkeys("ab", claiming({"count": 3}).claims["e"]))
    verdict = numbered(4).fit(new, Node("n"))
    assert (verdict.fits, "lists claim c twice" in verdict.reason) == (None, True)


def test_an_attribute_that_devices_lack_is_named():
    failing = selecting('device.attributes["d"].n == 0 || device.attributes["d"].m == 1')
    verdict = numbered(4).fit(claiming({"count": 2} | failing), Node("n"))
    assert "reads an attribute that device d1 lacks" in verdict.reason
    new = claiming({"count": 2}, constraints=[{"distinctAttribute": "d/m"}])
    assert "none of its devices has d/m" in numbered(4).fit(new, Node("n")).reason


def shares(cards, each):
    one = {"memory": {"value": "10Gi"}}
    devices = [
        {"name": f"s{card}-{n}", "consumesCounters": [{"counterSet": f"g{card}", "counters": one}]}
        for card in range(cards)
        for n in range(8)
    ]
    total = {"memory": {"value": f"{each * 10}Gi"}}
    return scheduler(devices, [{"name": f"g{card}", "counters": total} for card in range(cards)])


def test_one_share_too_many_is_refused_with_figures_and_no_search():
    asked, node = shares(cards=8, each=3), Node("n")
    assert asked.fit(claiming({"count": 12}, {"count": 12}), node).fits
    verdict = asked.fit(claiming({"count": 12}, {"count": 13}), node)
    assert verdict.reason == "needs 25 of class c; it has 24 free"


def test_what_is_bound_is_no_longer_free():
    asked, node, new = shares(cards=2, each=3), Node("n"), claiming({"count": 4})
    asked.bind(new, node, asked.fit(new, node))
    assert [each.id.name for each in asked.free_devices(node, "c")] == ["s1-1", "s1-2"]


@pytest.mark.parametrize(
    "rules",
    [
        {"volumes": [{"persistentVolumeClaim": {}}]},
        {"containers": [{"ports": [{"hostPort": 80}]}]},
        {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{}]}}},
        {"topologySpreadConstraints": [{"whenUnsatisfiable": "DoNotSchedule"}]},
        {"schedulingGates": [{"name": "queue"}]},
        {"schedulerName": "volcano"},
    ],
)
def test_what_only_the_scheduler_checks_is_a_doubt_but_hides_no_lack(rules):
    asked = scheduler([{"name": "a"}])
    assert asked.fit(claiming({}, rules=rules), Node("n")).fits is None
    assert asked.fit(claiming({"count": 2}, rules=rules), Node("n")).fits is False


@pytest.mark.parametrize("kind", ["resourceslices", "resourceclaims", "devicetaintrules"])
def test_what_could_not_be_listed_is_a_doubt(kind):
    verdict = scheduler([{"name": "a"}], unreadable=[kind]).fit(claiming({}), Node("n"))
    assert (verdict.fits, verdict.reason) == (None, f"you may not list {kind}")
