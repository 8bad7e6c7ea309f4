"""Places pods one after another on a live cluster."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace

from bayplan.cli.access import Access
from bayplan.cli.cluster.live import LiveCluster, read_cluster
from bayplan.cli.nodes.reading import read_nodes
from bayplan.cli.output import warn
from bayplan.cli.plan.placing import PlannedPod
from bayplan.cli.workloads.manifests import Manifest
from bayplan.cli.workloads.objects import Object
from bayplan.cli.workloads.values import from_json
from bayplan.common.errors import ConfigError
from bayplan.common.kube.client import ApiError, Json, KubeClient
from bayplan.common.kube.resources import Resource
from bayplan.dra.api import GROUP
from bayplan.placement import Decision
from bayplan.scheduling.admission import Outcome


def on_cluster(cluster: LiveCluster, manifests: Sequence[Manifest]) -> Iterator[PlannedPod]:
    """Each pod goes to the fitting node that has had the fewest so far."""
    placed: Counter[str] = Counter()
    known: dict[str, Outcome] = {}
    for index, manifest in enumerate(manifests):
        # The next replica fares as the last did, except on the node that the last one took.
        new, again = manifest.new_pod, index and manifests[index - 1].pod is manifest.pod
        outcomes = cluster.try_everywhere(new, known if again else None)
        known = dict(outcomes)
        if fitting := [name for name, each in outcomes.items() if each.decision.admitted]:
            name = min(fitting, key=lambda each: (not outcomes[each].fits, placed[each]))
            placed[name] += 1
            del known[name]
            if any(entry.resource_claim_name for entry in new.pod.spec.resource_claims):
                known.clear()  # The claim that the replicas share is now tied to this node.
            outcome = cluster.nodes[name].place(new, keep=True)
            decision = replace(outcome.decision, flags=tuple(outcomes[name].notes))
            yield PlannedPod(manifest, decision, outcome.devices, (), name, outcomes)
        else:
            unsure = any(each.fits is None for each in outcomes.values())
            reason = "whether it fits cannot be told" if unsure else "it fits on no node"
            refusal = Decision(admitted=False, reason=reason, topology_policy="")
            yield PlannedPod(manifest, refusal, outcomes=outcomes, undecided=unsure)


async def look_at(access: Access, namespaces: set[str]) -> tuple[LiveCluster, list[Object]]:
    """The cluster, and those of its claims, templates and RuntimeClasses that pods may name."""
    if not (credentials := access.credentials()):
        raise ConfigError("no cluster is configured; pass --kubeconfig or set $KUBECONFIG")
    async with KubeClient(credentials) as kube, aclosing(read_nodes(access)) as looks:
        cluster = await read_cluster(kube, await anext(looks))
        wanted = [("RuntimeClass", Resource("node.k8s.io", "v1", "runtimeclasses"), "")]
        if api := cluster.scheduler.snapshot.api:
            wanted += [
                (kind, Resource(GROUP, api.version, f"{kind.lower()}s"), namespace)
                for kind in ("ResourceClaim", "ResourceClaimTemplate")
                for namespace in sorted(namespaces)
            ]
        found = []
        for kind, resource, namespace in wanted:
            try:
                listed = (await kube.list_all(resource, Json, namespace=namespace)).items
            except ApiError as error:
                warn(f"{error}; put the {resource.plural} that the pods name in the files")
            else:
                found += [Object(from_json(o | {"kind": kind}, "the cluster"), ()) for o in listed]
    return cluster, found
