"""Checks of the services' accounts: that they have this release's rights, and how wide."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator
from itertools import product
from typing import Any, NamedTuple

import yaml

from bayplan.cli.doctor.findings import Finding
from bayplan.common.kube.callers import ACCESS_REVIEWS
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.objects import KubeObject
from bayplan.common.kube.resources import SERVICE_ACCOUNTS
from bayplan.common.reports.view import NODE_SERVICES
from bayplan.dra.api import minor_version
from bayplan.sandbox.cluster import manifests_dir
from bayplan.sandbox.options import SERVICES


class _Right(NamedTuple):
    account: str
    verb: str
    group: str
    resource: str
    namespace: str
    name: str

    @property
    def action(self) -> str:
        if self.verb == "impersonate:associated-node":
            return "act as its node"
        return f"{self.verb.removeprefix('impersonate-on:associated-node:')} {self.resource}"


async def check_rbac(
    kube: KubeClient, namespace: str, deployed: Collection[str]
) -> AsyncIterator[Finding]:
    listing = await kube.list_all(SERVICE_ACCOUNTS, KubeObject, namespace=namespace)
    accounts = {account.metadata.name for account in listing.items}
    sound = []
    for service in SERVICES:
        fix = f"apply this release again, by kustomize or Helm; see deploy/base/{service}/rbac.yaml"
        if f"bayplan-{service}" not in accounts:
            if service in deployed:
                yield Finding("rbac", "fault", f"there is no account bayplan-{service}", fix)
            continue
        rights = list(dict.fromkeys(_shipped_rights(service, namespace)))
        allowed = await asyncio.gather(*(_is_allowed(kube, namespace, right) for right in rights))
        lacking = [right for right, ok in zip(rights, allowed, strict=True) if not ok]
        for account in dict.fromkeys(right.account for right in lacking):
            what = ", ".join(each.action for each in lacking if each.account == account)
            yield Finding("rbac", "fault", f"{account} may not {what}", fix)
        if not lacking:
            sound.append(service)
    if sound:
        yield Finding("rbac", "ok", f"these have the rights that they need: {', '.join(sound)}")
    else:
        yield Finding("rbac", "skipped", f"no service has an account in {namespace}")


async def check_confinement(
    kube: KubeClient, namespace: str, deployed: Collection[str]
) -> AsyncIterator[Finding]:
    """Says whether the node services see only their own nodes' pods, or the whole cluster's."""
    if not (accounts := [f"bayplan-{name}" for name in NODE_SERVICES if name in deployed]):
        yield Finding("confinement", "skipped", "no node service is deployed")
        return
    possible = await minor_version(kube) >= 36
    listing = (_Right(account, "list", "", "pods", "", "") for account in accounts)
    wide = any(await asyncio.gather(*(_is_allowed(kube, namespace, each) for each in listing)))
    if wide and possible:
        fix = (
            "drop the component before-1.36, or upgrade the Helm release; after kubectl apply, "
            "run: kubectl delete -k deploy/base/before-1.36"
        )
        yield Finding("confinement", "warning", "every node can read every pod in the cluster", fix)
    elif wide:
        yield Finding("confinement", "ok", "every node can read every pod, as it must before 1.36")
    elif possible:
        yield Finding("confinement", "ok", "each node's services see only that node's pods")
    else:
        problem = "before Kubernetes 1.36 a service cannot act as its node, so these see no pods"
        fix = "add the component before-1.36 to your overlay, or unset actAsNode in the chart"
        yield Finding("confinement", "fault", problem, fix)


def _shipped_rights(service: str, installed_in: str) -> Iterator[_Right]:
    text = (manifests_dir() / service / "rbac.yaml").read_text()
    objects: list[dict[str, Any]] = list(filter(None, yaml.safe_load_all(text)))
    rules = {(each["kind"], each["metadata"]["name"]): each.get("rules", ()) for each in objects}
    for binding in (each for each in objects if "roleRef" in each):
        namespace = installed_in if binding["kind"] == "RoleBinding" else ""
        accounts = [each for each in binding["subjects"] if each["kind"] == "ServiceAccount"]
        for subject, rule in product(
            accounts, rules[binding["roleRef"]["kind"], binding["roleRef"]["name"]]
        ):
            for verb, group, resource, name in product(
                rule["verbs"], rule["apiGroups"], rule["resources"], rule.get("resourceNames", [""])
            ):
                yield _Right(subject["name"], verb, group, resource, namespace, name)


async def _is_allowed(kube: KubeClient, namespace: str, right: _Right) -> bool:
    resource, _, subresource = right.resource.partition("/")
    attributes = {
        "verb": right.verb,
        "group": right.group,
        "resource": resource,
        "subresource": subresource,
        "namespace": right.namespace,
        "name": right.name,
    }
    spec = {
        "user": f"system:serviceaccount:{namespace}:{right.account}",
        "groups": ["system:serviceaccounts", f"system:serviceaccounts:{namespace}"],
        "resourceAttributes": attributes,
    }
    return bool((await kube.create(ACCESS_REVIEWS, {"spec": spec}))["status"]["allowed"])
