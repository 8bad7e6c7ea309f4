"""What moving a veth adds to a pod's start, with the DRA driver and with kubernetes-sigs/dranet.

Both run on one node, each with veths of its own. Pods that claim from one, from the other and from
neither take turns, and stay, so that no start competes with another pod's end. Without the peer's
binary there are no rows.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from bayplan.sandbox.services import GUARD
from benchmarks.harness import Options, Result, memory_mib
from benchmarks.pod_start import timed_start
from testkit.dra import inventory_text
from testkit.sandbox import Node, pod, running_sandbox
from testkit.veths import Veths
from testkit.waiting import wait_for

OURS, PEER, NEITHER = "bayplan", "dranet", "neither"
ORDERS = list(itertools.permutations((OURS, PEER, NEITHER)))
"""Each follows each as often."""
SANDBOXES = 4
"""A node holds only 110 pods, and the medians of one node's vary by more than they differ."""
RESOURCE = {"name": "example.com/link", "net": {"name": "lent*[02468]"}, "network": {}}
CLASSES = {OURS: "link.example.com", PEER: "dra.net"}
UPLINK = ("link add uplink up type veth", "route replace default dev uplink")
"""As on a real node. The sandbox's own default route is on the pods' bridge."""
COUNT_ADDRESSES = "ip -o address | grep -c 198.18; trap exit TERM; sleep 9999 & wait"


def measure(options: Options) -> Iterator[Result]:
    if not options.dranet:
        return
    runs = [_starts(options) for _ in range(1 if options.quick else SANDBOXES)]
    ours, peer, neither = (
        median(each for starts in runs for each in starts[kind][1:])
        for kind in (OURS, PEER, NEITHER)
    )
    shared = {"unit": "ms", "baseline_name": PEER}
    yield Result(
        name="network: start p50 of a pod with a veth", measured=ours, baseline=peer, **shared
    )
    yield Result(
        name="network: what the veth adds to that",
        measured=ours - neither,
        baseline=peer - neither,
        at_most=1,
        **shared,
    )
    guard = max(max(starts[GUARD]) for starts in runs)
    yield Result(name="network: the guard's anonymous memory", measured=guard, unit="MiB")


def _starts(options: Options) -> dict[str, list[float]]:
    """Milliseconds by kind, and the guard's MiB. The first of each kind only warms the node up."""
    starts, numbers = defaultdict(list), itertools.count()
    rounds = [ORDERS[0], *(ORDERS[:1] if options.quick else ORDERS * 5)]
    inventory = inventory_text(RESOURCE)
    with running_sandbox(inventory=inventory, services=["dra-driver"], guard=True) as node:
        Veths(node).make(*range(2 * len(rounds)))
        Veths(node).ip(*UPLINK)
        _start_peer(node, options)
        _describe_claims(node)
        for kind in itertools.chain(*rounds):
            manifest = pod(name := f"pod-{next(numbers)}", command=COUNT_ADDRESSES)
            if kind != NEITHER:
                _claim(manifest, kind)
            milliseconds, addresses = timed_start(node, manifest)
            assert int(addresses) == (kind != NEITHER), f"{kind} gave {addresses} addresses"
            starts[kind].append(milliseconds)
            node.wait_running(name)
        starts[GUARD].append(memory_mib(node.pid(GUARD), "Anonymous"))
    return starts


def _start_peer(node: Node, options: Options) -> None:
    flags = [
        f"--kubeconfig={node.environment['KUBECONFIG']}",
        f"--hostname-override={node.name}",
        "--bind-address=127.0.0.1:18080",
        # It would otherwise look for a cloud's metadata service.
        *("--cloud-provider-hint=NONE", "--profile-provider=none"),
        '--filter=attributes["dra.net/ifName"].StringValue.matches("^lent[0-9]*[13579]$")',
    ]
    node.spawn(PEER, [options.dranet.absolute(), *flags])
    wait_for(lambda: len({e["spec"]["driver"] for e in node.get("resourceslices")["items"]}) == 2)


def _describe_claims(node: Node) -> None:
    """The peer's DeviceClass, and for each driver a template of its name."""
    head = {"apiVersion": "resource.k8s.io/v1"}
    selector = {
        "cel": {
            "expression": 'device.driver == "dra.net" && "ifName" in device.attributes["dra.net"]'
        }
    }
    own = {"kind": "DeviceClass", "metadata": {"name": CLASSES[PEER]}}
    node.apply(head | own | {"spec": {"selectors": [selector]}})
    for kind, name in CLASSES.items():
        requests = [{"name": "link", "exactly": {"deviceClassName": name}}]
        template = {"kind": "ResourceClaimTemplate", "metadata": {"name": kind}}
        node.apply(head | template | {"spec": {"spec": {"devices": {"requests": requests}}}})


def _claim(manifest: dict, template: str) -> None:
    manifest["spec"]["resourceClaims"] = [{"name": "link", "resourceClaimTemplateName": template}]
    manifest["spec"]["containers"][0]["resources"]["claims"] = [{"name": "link"}]
