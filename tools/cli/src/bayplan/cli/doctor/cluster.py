"""Checks of the API server: the APIs that bayplan uses, and its accounts' rights."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator
from itertools import product
from typing import Any, NamedTuple

import msgspec
import yaml

from bayplan.cli.access import SYSTEM_NAMESPACE
from bayplan.cli.doctor.findings import Finding, fault_if
from bayplan.cli.explain.lookup import DRA_GROUP
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.kube.objects import KubeObject
from bayplan.common.kube.resources import SERVICE_ACCOUNTS, Resource
from bayplan.sandbox.cluster import manifests_dir
from bayplan.sandbox.options import SERVICES

ACCESS_REVIEWS = Resource("authorization.k8s.io", "v1", "subjectaccessreviews")
DRA_VERSIONS = ("v1", "v1beta2", "v1beta1", "v1alpha2")
CUSTOM_RESOURCES = (
    Resource("topology.node.k8s.io", "v1alpha2", "noderesourcetopologies"),
    Resource("scheduling.koordinator.sh", "v1alpha1", "devices"),
    Resource("slo.koordinator.sh", "v1alpha1", "nodemetrics"),
    Resource("slo.koordinator.sh", "v1alpha1", "nodeslos"),
)


class _Right(NamedTuple):
    account: str
    verb: str
    group: str
    resource: str
    namespace: str
    name: str


async def check_dra_api(kube: KubeClient, *, needed: bool) -> AsyncIterator[Finding]:
    served = await kube.served_versions(DRA_GROUP)
    if usable := [version for version in DRA_VERSIONS if version in served]:
        yield Finding("dra-api", "ok", f"{DRA_GROUP}/{usable[0]} is served")
        return
    problem = f"{DRA_GROUP} is " + (
        f"served only as {', '.join(served)}" if served else "not served"
    )
    fix = (
        "use Kubernetes 1.34 or later; on 1.32 and 1.33, turn on the DynamicResourceAllocation "
        f"gate everywhere and give the API server --runtime-config={DRA_GROUP}/v1beta1=true"
    )
    yield Finding("dra-api", fault_if(needed), problem, fix)


async def check_crds(kube: KubeClient) -> AsyncIterator[Finding]:
    absent, usable = [], 0
    for resource in CUSTOM_RESOURCES:
        name = f"{resource.plural}.{resource.group}"
        versions = [
            version
            for version in await kube.served_versions(resource.group)
            if resource.plural in await _plurals(kube, f"{resource.group}/{version}")
        ]
        if resource.version in versions:
            usable += 1
        elif versions:
            problem = f"{name} is served as {', '.join(versions)}, and not as {resource.version}"
            yield Finding("crds", "fault", problem, "upgrade the CRD to its project's current one")
        else:
            absent.append(name)
    if absent:
        problem = f"the informer does without what is not installed: {', '.join(absent)}"
        fix = "install their projects' CRDs, or add deploy/components/crds to your overlay"
        yield Finding("crds", "warning", problem, fix)
    if usable == len(CUSTOM_RESOURCES):
        yield Finding("crds", "ok", "every kind that the informer uses is served")


async def _plurals(kube: KubeClient, api_version: str) -> set[str]:
    listing = msgspec.json.decode(await kube.request("GET", f"/apis/{api_version}"))
    return {each["name"] for each in listing["resources"]}


async def check_rbac(kube: KubeClient, deployed: Collection[str]) -> AsyncIterator[Finding]:
    """Each account against the rights that this release's manifests give it."""
    listing = await kube.list_all(SERVICE_ACCOUNTS, KubeObject, namespace=SYSTEM_NAMESPACE)
    accounts = {account.metadata.name for account in listing.items}
    sound = []
    for service in SERVICES:
        fix = f"kubectl apply -f deploy/base/{service}/rbac.yaml"
        if f"bayplan-{service}" not in accounts:
            if service in deployed:
                yield Finding("rbac", "fault", f"there is no account bayplan-{service}", fix)
            continue
        rights = list(dict.fromkeys(_shipped_rights(service)))
        allowed = await asyncio.gather(*(_is_allowed(kube, right) for right in rights))
        lacking = [right for right, ok in zip(rights, allowed, strict=True) if not ok]
        for account in dict.fromkeys(right.account for right in lacking):
            what = ", ".join(f"{r.verb} {r.resource}" for r in lacking if r.account == account)
            yield Finding("rbac", "fault", f"{account} may not {what}", fix)
        if not lacking:
            sound.append(service)
    if sound:
        yield Finding("rbac", "ok", f"these have the rights that they need: {', '.join(sound)}")
    else:
        yield Finding("rbac", "skipped", f"no service has an account in {SYSTEM_NAMESPACE}")


def _shipped_rights(service: str) -> Iterator[_Right]:
    text = (manifests_dir() / service / "rbac.yaml").read_text()
    objects: list[dict[str, Any]] = list(filter(None, yaml.safe_load_all(text)))
    rules = {(each["kind"], each["metadata"]["name"]): each.get("rules", ()) for each in objects}
    for binding in (each for each in objects if "roleRef" in each):
        namespace = binding["metadata"].get("namespace", "")
        for subject, rule in product(
            binding["subjects"], rules[binding["roleRef"]["kind"], binding["roleRef"]["name"]]
        ):
            for verb, group, resource, name in product(
                rule["verbs"], rule["apiGroups"], rule["resources"], rule.get("resourceNames", [""])
            ):
                yield _Right(subject["name"], verb, group, resource, namespace, name)


async def _is_allowed(kube: KubeClient, right: _Right) -> bool:
    resource, _, subresource = right.resource.partition("/")
    review = {
        "apiVersion": ACCESS_REVIEWS.api_version,
        "kind": "SubjectAccessReview",
        "spec": {
            "user": f"system:serviceaccount:{SYSTEM_NAMESPACE}:{right.account}",
            "groups": ["system:serviceaccounts", f"system:serviceaccounts:{SYSTEM_NAMESPACE}"],
            "resourceAttributes": {
                "verb": right.verb,
                "group": right.group,
                "resource": resource,
                "subresource": subresource,
                "namespace": right.namespace,
                "name": right.name,
            },
        },
    }
    return bool((await kube.create(ACCESS_REVIEWS, review))["status"]["allowed"])


async def check_api_server(kube: KubeClient) -> Finding:
    try:
        version = msgspec.json.decode(await kube.request("GET", "/version"))["gitVersion"]
    except (ApiError, msgspec.DecodeError, LookupError) as error:
        fix = "check the kubeconfig and --context; on a node, --local does without the cluster"
        return Finding("api-server", "fault", f"{kube.credentials.server}: {error}", fix)
    return Finding("api-server", "ok", f"Kubernetes {version} at {kube.credentials.server}")
